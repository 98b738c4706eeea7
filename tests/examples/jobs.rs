//! The examples that are parallel jobs, under the launchers that need only Rust.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{example, output_of, program};

fn selvedge(words: &str) -> Command {
    let mut command = example("../selvedge");
    command.args(words.split(' ')).stdin(Stdio::null());
    command
}

fn expected(rank: usize, size: usize) -> String {
    format!(
        "got \"hello from rank {}\" by shm; the ranks add up to {}",
        (rank + size - 1) % size,
        size * (size - 1) / 2
    )
}

#[test]
fn a_job_runs_alone_and_under_selvedge_run() {
    assert_eq!(output_of(&mut example("job")).trim_end(), expected(0, 1));
    let output = output_of(selvedge("run -n 5").arg(program("job")));
    let mut lines = Vec::from_iter(output.lines());
    lines.sort_unstable();
    assert_eq!(lines, Vec::from_iter((0..5).map(|rank| format!("[{rank}] {}", expected(rank, 5)))));
}

#[test]
fn a_job_runs_from_three_variables() {
    // Two sockets can't listen on a port, but one that a connection holds is kept from other tests and can still be bound.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let _held =
        (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), listener.accept().unwrap());
    let start = |rank: usize| {
        let numbers = [("RANK", rank), ("WORLD_SIZE", 3), ("MASTER_PORT", usize::from(port) - 1)];
        let mut command = example("job");
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("MASTER_ADDR", "LOCALHOST");
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let refusal = String::from_utf8(start(0).wait_with_output().unwrap().stderr).unwrap();
    assert!(refusal.contains("set SELVEDGE_MASTER_PORT"), "{refusal}");
    drop(listener);
    for (rank, child) in [2, 1, 0].map(|rank| (rank, start(rank))) {
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).trim_end(),
            expected(rank, 3),
            "{output:?}"
        );
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    for absent in [0, 1] {
        let mut command = selvedge("run -n 2 -x SELVEDGE_JOIN_TIMEOUT_MS=2000 sh -c");
        let output = command
            .arg(format!("[ $PMI_RANK = {absent} ] || exec \"$0\""))
            .arg(program("job"))
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1)
                && said.contains(&format!("waiting for rank {absent} of")),
            "{said}"
        );
    }
}

#[test]
fn top_names_the_mismatch_of_a_job_that_hangs() {
    let mut job =
        selvedge("run -n 2").arg(program("wrong_tag")).stderr(Stdio::null()).spawn().unwrap();
    let wanted = [
        "waits for tag 7 from rank 1, but what came is tag 8 from rank 1, 5 bytes",
        "waits for a message of barrier from rank 0",
        "rank 1 by shm: sent 0 (0/s, 0.0 MB/s), received 1 (0/s, 0.0 MB/s)",
    ];
    loop {
        let report =
            String::from_utf8(selvedge(&format!("top {}", job.id())).output().unwrap().stdout)
                .unwrap();
        if wanted.iter().all(|line| report.contains(line)) {
            break;
        }
        assert!(job.try_wait().unwrap().is_none(), "{report}");
    }
    kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(143));
}
