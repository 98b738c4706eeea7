//! `selvedge run`, with shell scripts for ranks.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// No rank that should have been ended would end by itself within the test's watchdog.
const WATCHDOG: Duration = Duration::from_secs(300);

fn launcher(flags: &str, script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_selvedge"));
    command.arg("run").args(flags.split(' ')).args(["sh", "-c", script, "sh"]);
    command.env_remove("SELVEDGE_TCP_KEY").env_remove("SELVEDGE_TCP_INSECURE");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < WATCHDOG, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

fn finish(child: Child) -> Output {
    let waiter = thread::spawn(|| child.wait_with_output().unwrap());
    eventually(|| waiter.is_finished());
    waiter.join().unwrap()
}

fn output(command: &mut Command) -> Output {
    finish(command.spawn().unwrap())
}

fn sorted(bytes: &[u8]) -> Vec<String> {
    let mut lines = Vec::from_iter(String::from_utf8_lossy(bytes).lines().map(str::to_owned));
    lines.sort();
    lines
}

/// Starts two ranks that each print a line first, and returns those lines.
fn start_two(script: &str) -> (Child, Vec<String>) {
    let mut child = launcher("-n 2 --no-labels", script).spawn().unwrap();
    let lines = BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .lines()
        .take(2)
        .map(Result::unwrap)
        .collect();
    (child, lines)
}

fn await_death(pid: &str) {
    eventually(|| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .map_or(true, |status| status.contains("(zombie)"))
    });
}

/// A folder with an `ssh` that, like the real one, has a shell read its words, in another folder and with none of our variables.
fn far_side() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"while case $1 in -o) shift;; -*) ;; *) false;; esac; do shift; done
        host=$1; shift; [ $host != absent ] || exit 255; [ $host != deaf ] || exec sleep 1000
        echo "$host $*" >>calls; echo "Welcome"; cd /; exec env -i HOST=$host PATH="$PATH" sh -c "$*""#;
    // A file that this process had open for writing could be busy in another test's child.
    let write = format!("printf '#!/bin/sh\\n%s\\n' \"$0\" >{}/ssh", folder.path().display());
    assert!(Command::new("sh").args(["-c", &write, script]).status().unwrap().success());
    fs::set_permissions(folder.path().join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

fn through(folder: &TempDir, flags: &str, script: &str) -> Command {
    let mut command = launcher(flags, script);
    command
        .current_dir(folder)
        .env("PATH", format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap()));
    command
}

#[test]
fn lines_are_whole_and_labelled_and_input_goes_to_rank_0() {
    let script =
        r#"printf "rank "; sleep 0.1; echo $PMI_RANK of $PMI_SIZE; wc -c; printf unended >&2"#;
    let mut child = launcher("-n 2", script).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&[0xff; 300_000]).unwrap();
    let Output { status, stdout, stderr } = finish(child);
    assert_eq!(sorted(&stdout), ["[0] 300000", "[0] rank 0 of 2", "[1] 0", "[1] rank 1 of 2"]);
    assert_eq!(
        (sorted(&stderr).concat(), status.code()),
        ("[0] unended[1] unended".into(), Some(0))
    );
    let long = output(&mut launcher("-n 1 --no-labels", "head -c 3000000 /dev/zero")).stdout;
    assert!(long == [0; 3_000_000]);
}

#[test]
fn a_failure_ends_the_rest_and_gives_its_status() {
    for (ending, status, naming) in
        [("exit 7", 7, "exited with status 7"), ("kill -SEGV $$", 139, "was killed by SIGSEGV")]
    {
        let script =
            format!("ulimit -c 0; sleep 1000 & echo $!; [ $PMI_RANK != 2 ] || {ending}; wait");
        let ended = output(&mut launcher("-n 3 --no-labels", &script));
        assert_eq!(
            (ended.status.code(), sorted(&ended.stderr).concat()),
            (Some(status), format!("selvedge: rank 2 on localhost {naming}"))
        );
        sorted(&ended.stdout).iter().for_each(|pid| await_death(pid));
    }
}

#[test]
fn signals_are_passed_on_and_a_rank_that_ignores_its_end_is_killed() {
    let script = r#"trap '[ $PMI_RANK = 1 ] || exit 9' USR1; trap '' TERM; echo $$; while :; do sleep 0.05; done"#;
    let (child, _) = start_two(script);
    kill_process(Pid::from_child(&child), Signal::USR1).unwrap();
    assert_eq!(finish(child).status.code(), Some(9));

    let (child, _) =
        start_two("trap 'echo saved; exit 0' TERM; echo $$; while :; do sleep 0.05; done");
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let ended = finish(child);
    assert_eq!((ended.status.code(), &ended.stdout[..]), (Some(0), &b"saved\nsaved\n"[..]));
}

#[test]
fn nothing_outlives_a_launcher_that_is_killed_or_not_listened_to() {
    let (mut child, pids) = start_two("sleep 1000 & echo $!; wait");
    child.kill().and_then(|()| child.wait()).unwrap();
    pids.iter().for_each(|pid| await_death(pid));

    let mut child = launcher("-n 2", "exec yes").spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let ended = finish(child);
    assert_eq!((ended.status.code(), ended.stderr.len()), (Some(141), 0));
}

#[test]
fn arguments_and_the_key_reach_other_hosts_unchanged_and_on_no_command_line() {
    let folder = far_side();
    let arguments = [&b"two words"[..], b"", b"$(exit) `x` \"'\\;*\n", b"-n", b"--", b"\xff"];
    let script = r#"printf '%s\0' "$@" >arguments$PMI_RANK; echo $HOST $ONE $TWO $SELVEDGE_X $SELVEDGE_TCP_KEY"#;
    let mut command = through(&folder, "--hosts East,west -x ONE -x TWO=b=c", script);
    let ended = output(
        command.args(arguments.map(OsStr::from_bytes)).envs([("ONE", "a"), ("SELVEDGE_X", "d")]),
    );
    let lines = sorted(&ended.stdout);
    let key = lines[0].strip_prefix("[0] east a b=c d ").unwrap();
    assert!(key.len() == 64 && lines[1] == format!("[1] west a b=c d {key}"), "{lines:?}");
    assert_eq!(sorted(&fs::read(folder.path().join("calls")).unwrap()), ["east sh", "west sh"]);
    assert_eq!(
        fs::read(folder.path().join("arguments1")).unwrap(),
        arguments.map(|word| [word, b"\0"].concat()).concat()
    );
    assert!(
        !sorted(&output(&mut launcher("-n 1", "echo $SELVEDGE_TCP_KEY")).stdout)[0].contains(key)
    );
}

#[test]
fn a_host_file_gives_the_same_job_however_it_was_saved() {
    let folder = far_side();
    for text in
        ["east slots=2\nwest\n", "\u{feff}# Ours\r\n\r\nEAST Slots=2 # fast\r\n\r\nWest\r\n"]
    {
        fs::write(folder.path().join("hosts"), text).unwrap();
        let ended = output(&mut through(&folder, "--hosts hosts", "echo $HOST"));
        assert_eq!(sorted(&ended.stdout), ["[0] east", "[1] east", "[2] west"]);
    }
}

#[test]
fn a_host_or_a_program_that_is_missing_is_named() {
    let ended = output(&mut through(&far_side(), "--hosts east,absent", "sleep 1000"));
    assert!(
        ended.status.code() == Some(127)
            && sorted(&ended.stderr)
                .concat()
                .contains("rank 1 on absent: its host could not be reached")
    );
    let ended = output(&mut launcher("-n 2 ./nothing", ""));
    assert!(
        ended.status.code() == Some(127)
            && sorted(&ended.stderr).concat().contains("could not start \"./nothing\"")
    );
}

#[test]
fn a_host_that_never_answers_is_not_blamed_for_a_rank_that_failed() {
    let ended = output(&mut through(&far_side(), "--hosts deaf,east", "exit 7"));
    assert_eq!(
        (ended.status.code(), sorted(&ended.stderr).pop().unwrap()),
        (Some(7), "selvedge: rank 1 on east exited with status 7".to_owned())
    );
}

/// The same launcher, after a shell has run `setup`.
fn after(setup: &str, launcher: &Command) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}; exec \"$@\""), "sh"]).arg(launcher.get_program());
    command
        .args(launcher.get_args())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

#[test]
fn output_is_whole_in_a_pipe_that_does_not_block_and_a_full_disk_is_named() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let child =
        launcher("-n 2 --no-labels", "head -c 3000000 /dev/zero").stdout(writer).spawn().unwrap();
    assert_eq!(std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 6_000_000);
    assert!(finish(child).status.success());

    let ended = output(&mut after("exec >/dev/full", &launcher("-n 1", "echo; sleep 1000")));
    assert!(
        !ended.status.success() && sorted(&ended.stderr).concat().contains("No space left"),
        "{ended:?}"
    );
}

#[test]
fn many_ranks_start_under_a_low_limit_on_files_which_they_keep() {
    let ended = output(&mut after("ulimit -Sn 64", &launcher("-n 30 --no-labels", "ulimit -Sn")));
    assert_eq!(sorted(&ended.stdout), ["64"; 30]);
}

#[test]
fn under_nohup_a_hang_up_is_not_passed_on() {
    // As under sshd, the rank does not inherit the launcher's indifference.
    let script = r#"exec env --default-signal=HUP sh -c 'trap "exit 0" TERM; echo; while :; do sleep 0.05; done'"#;
    let mut child = after("trap '' HUP", &launcher("-n 1", script)).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    for signal in [Signal::HUP, Signal::TERM] {
        kill_process(Pid::from_child(&child), signal).unwrap();
    }
    assert_eq!(finish(child).status.code(), Some(0));
}
