//! The command, as a user runs it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn start(line: &str) -> Child {
    command(line).spawn().unwrap()
}

fn command(line: &str) -> Command {
    // `timeout` is the watchdog.
    let mut command = Command::new("timeout");
    command
        .args(["300", env!("CARGO_BIN_EXE_selvedge")])
        .args(line.split(' '))
        .env_remove("SELVEDGE_PROVIDER")
        .env_remove("SELVEDGE_TCP_KEY")
        .env_remove("SELVEDGE_TCP_INSECURE");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(line: &str) -> Output {
    start(line).wait_with_output().unwrap()
}

#[track_caller]
fn text(line: &str) -> String {
    let output = run(line);
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn rows(line: &str) -> Vec<Value> {
    text(&format!("{line} --json")).lines().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[track_caller]
fn assert_one_line(output: Output, naming: &str) {
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && error.lines().count() == 1 && error.contains(naming),
        "{error}"
    );
}

/// Starts a server on a free port, and returns the port.
fn server(line: &str) -> (Child, String) {
    let mut server = start(&format!("{line} -v -P 0"));
    let mut said = BufReader::new(server.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let announcement = said.next().unwrap();
    assert!(said.next().unwrap().contains("loopback only"));
    (server, announcement.split_whitespace().last().unwrap().to_owned())
}

#[test]
fn pingpong_checks_every_size_in_every_wait_mode_with_both_buffers() {
    for wait in ["spin", "block", "fd"] {
        for buffers in ["pool", "heap"] {
            let rows =
                rows(&format!("pingpong --local -c -S all -I 3 --wait {wait} --buffers {buffers}"));
            assert_eq!((rows.len(), &rows[45]["bytes"]), (46, &Value::from(6 << 20)));
        }
    }
}

#[test]
fn no_wake_up_of_the_fd_is_empty() {
    let row = &rows("pingpong --local --wait fd -I 100000 -S 8")[0];
    assert_eq!((&row["wakeups"], &row["empty_wakeups"]), (&Value::from(200_000), &Value::from(0)));
}

#[test]
fn every_size_crosses_tcp_and_scif_with_no_empty_wake_up() {
    for provider in ["tcp", "tcp -6", "scif -d software"] {
        let rows = rows(&format!("pingpong --local -c -S all -I 10 --wait fd -p {provider}"));
        assert!(rows.len() == 46 && rows.iter().all(|row| row["empty_wakeups"] == 0));
    }
}

#[test]
fn both_tools_run_on_every_endpoint_type_and_mode() {
    for (endpoint, sizes) in [("rdm", 6), ("msg", 6), ("dgram", 4)] {
        for tool in [
            "pingpong -I 10 -m msg",
            "pingpong -I 10 -m tagged",
            "bw -I 200 --batch 7",
            "bw -I 200 -m tagged --rx-buffers 1 --wait fd",
        ] {
            assert_eq!(rows(&format!("{tool} --local -c -e {endpoint}")).len(), sizes);
        }
    }
}

#[test]
fn both_tools_time_writes_reads_and_atomics() {
    for (tool, provider) in [("pingpong", "shm"), ("pingpong", "tcp"), ("bw", "shm"), ("bw", "tcp")]
    {
        for op in ["write", "read", "atomic"] {
            assert_eq!(
                rows(&format!("{tool} -p {provider} --local -c -I 300 -S 0,8,4k --op {op}")).len(),
                3
            );
        }
    }
}

#[test]
fn bw_writes_and_reads() {
    for op in ["write -e rdm", "read -e rdm", "write -e msg", "read -e msg"] {
        let row = &rows(&format!("bw --local -c -I 130 -S 100KiB --op {op}"))[0];
        let [megabytes, messages] =
            ["mb_per_sec", "msgs_per_sec"].map(|field| row[field].as_f64().unwrap());
        assert_eq!((megabytes * 1e6 / messages).round(), 102_400.0);
    }
}

#[test]
fn a_window_may_hold_more_bytes_than_an_endpoint_usually_allows() {
    for kind in ["rdm", "msg"] {
        assert_eq!(rows(&format!("bw --local -e {kind} -S 2m -I 64"))[0]["iterations"], 64);
    }
}

#[test]
fn a_server_and_client_both_print_the_table() {
    let (server, port) = server("pingpong -S 64 -I 10");
    let table = text(&format!("pingpong -S 64 -I 10 -P {port} 127.0.0.1"));
    assert!(table.starts_with("bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec     median        p99\n64      10      =10      1.2k "));
    assert_eq!(String::from_utf8(server.wait_with_output().unwrap().stdout).unwrap(), table);
}

#[test]
fn with_no_count_both_sides_run_and_report_the_one_that_the_client_chose() {
    for tool in ["pingpong", "pingpong -e dgram", "bw -p tcp", "bw --op read"] {
        let line = format!("{tool} -c -S 8 --json");
        let (server, port) = server(&line);
        let client = text(&format!("{line} -P {port} 127.0.0.1"));
        let server = server.wait_with_output().unwrap();
        assert!(server.status.success(), "{}", String::from_utf8_lossy(&server.stderr));
        let [here, there] = [client.as_bytes(), &server.stdout]
            .map(|row| serde_json::from_slice::<Value>(row).unwrap()["iterations"].as_u64());
        assert!(here == there && here > Some(0), "{line}: {here:?} and {there:?}");
    }
}

#[test]
fn the_warm_up_is_left_out_of_a_run_that_sizes_itself() {
    let rows = rows("pingpong --local --wait fd");
    assert_eq!(rows.len(), 6);
    for row in &rows[..4] {
        assert_eq!(row["wakeups"], 2 * row["iterations"].as_u64().unwrap());
    }
}

#[test]
fn the_server_takes_the_clients_settings_and_says_where_they_overrule_its_own() {
    let (server, port) = server("pingpong -I 5 -S 64 --json");
    let client =
        &rows(&format!("bw -p TCP -e Msg -m TAGGED --wait Fd -I 1.5k 127.0.0.1:{port}"))[0];
    let server = server.wait_with_output().unwrap();
    assert_eq!((&client["iterations"], &client["bytes"]), (&Value::from(1500), &Value::from(64)));
    assert_eq!(*client, serde_json::from_slice::<Value>(&server.stdout).unwrap());
    let said = String::from_utf8(server.stderr).unwrap();
    for naming in ["running \"bw\"", "--iterations \"1.5k\", and not \"5\"", "msg endpoint tcp://"]
    {
        assert!(said.contains(naming), "{said}");
    }
}

#[test]
fn a_flag_that_only_the_server_was_given_holds_on_both_sides() {
    let (mut server, port) = server("pingpong --wait fd");
    let row = &rows(&format!("pingpong -p shm -S 8 -I 100 127.0.0.1:{port}"))[0];
    assert!(server.wait().unwrap().success());
    assert!(row["wakeups"].as_u64().unwrap() >= 200, "{row}");
}

#[test]
fn a_server_is_reached_on_either_kind_of_address_with_no_flag() {
    for client in ["[::1]:PORT", "-P PORT [::1]", "-B PORT ::1", "LocalHost:PORT"] {
        let (mut server, port) = server("pingpong");
        assert_eq!(
            rows(&format!("pingpong -p tcp -d LO -S 8 -I 3 {}", client.replace("PORT", &port)))
                .len(),
            1
        );
        assert!(server.wait().unwrap().success());
    }
}

#[test]
fn every_tool_reports_the_median_and_the_tail() {
    for tool in ["pingpong", "pingpong --op write", "pingpong --op atomic", "bw", "bw --op read"] {
        for count in ["1", "5k"] {
            let row = &rows(&format!("{tool} --local -S 8 -I {count}"))[0];
            let [median, tail] =
                ["usec_median", "usec_p99"].map(|field| row[field].as_f64().unwrap());
            assert!(0.0 < median && median <= tail, "{tool}: {row}");
        }
    }
}

/// Runs a client whose server's `number`th message is replaced on its way.
fn run_with_message_replaced(line: &str, number: usize, replacement: &[u8]) -> Output {
    let ((server, port), relay) = (server(line), TcpListener::bind("127.0.0.1:0").unwrap());
    let client = start(&format!("{line} -P {} 127.0.0.1", relay.local_addr().unwrap().port()));
    let (near, far) =
        (relay.accept().unwrap().0, TcpStream::connect(format!("127.0.0.1:{port}")).unwrap());
    // Either side may leave at any point.
    thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &near, &mut &far), far.shutdown(Shutdown::Both)));
        let read = |len| {
            let mut bytes = vec![0; len];
            (&far).read_exact(&mut bytes).ok().map(|()| bytes)
        };
        // The handshake's greeting and verdict.
        for len in [36, 2] {
            let _ = (&near).write_all(&read(len).unwrap());
        }
        let messages =
            std::iter::from_fn(|| read(u16::from_le_bytes(read(2)?.try_into().unwrap()).into()));
        for (index, own) in messages.enumerate() {
            let message = if index == number { replacement } else { &own };
            for part in message.chunks(65_519) {
                let _ = (&near).write_all(&[&(part.len() as u16).to_le_bytes(), part].concat());
            }
        }
        let _ = near.shutdown(Shutdown::Both);
    });
    // It may be waiting for a connection.
    kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
    server.wait_with_output().unwrap();
    client.wait_with_output().unwrap()
}

#[test]
fn bad_control_messages_give_one_line() {
    const FIGURES: usize = 7;
    let (pingpong, version) = ("pingpong -S 1 -I 1", "not this version");
    for number in 0..=FIGURES {
        assert_one_line(run_with_message_replaced(pingpong, number, b"\xff{"), version);
    }
    for (line, number, replacement, naming) in [
        (pingpong, 0, &br#"{"tool":"bw","given":{"mode":"x"}}"#[..], version),
        (pingpong, 1, b"[]", version),
        (pingpong, 0, &[b'['; 2 << 20], "longer than 1 MiB"),
        (pingpong, 2, b"\"nowhere\"", "provider://location"),
        ("pingpong -e msg", 2, b"7", version),
        ("bw --op read -S 1 -I 1", 3, b"[9]", "format 9"),
        ("bw --op write -S 1 -I 1", 3, b"[1]", "not 1"),
        (
            pingpong,
            FIGURES,
            br#"{"seconds":1,"median":1,"p99":1,"lost":-1,"wakeups":0,"empty_wakeups":0}"#,
            version,
        ),
    ] {
        assert_one_line(run_with_message_replaced(line, number, replacement), naming);
    }
    let most = format!(
        r#"{{"seconds":0,"median":0,"p99":0,"lost":{0},"wakeups":{0},"empty_wakeups":{0}}}"#,
        u64::MAX
    );
    let output =
        run_with_message_replaced(&format!("{pingpong} --wait fd"), FIGURES, most.as_bytes());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_control_port_is_on_loopback_without_a_key_and_with_one_admits_only_its_holders() {
    let keyed = |key: &str, line: &str| command(line).env("SELVEDGE_TCP_KEY", key).spawn().unwrap();
    // Any other address of loopback stands in for another interface.
    for (key, is_open) in [("", false), ("right", true)] {
        let line = "pingpong -p tcp -S 8 -I 5";
        let mut server = keyed(key, &format!("{line} -B 0 -v"));
        let mut said = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
        let port = said.next().unwrap().rsplit(' ').next().unwrap().to_owned();
        assert_eq!(TcpStream::connect(format!("127.0.0.2:{port}")).is_ok(), is_open);
        assert!(is_open || said.next().unwrap().contains("set SELVEDGE_TCP_KEY"));

        let client =
            |key| keyed(key, &format!("{line} -P {port} 127.0.0.1")).wait_with_output().unwrap();
        assert_one_line(client("wrong"), if is_open { "a different key" } else { "it has no key" });
        assert!(client(key).status.success() && server.wait().unwrap().success());
    }
}

#[test]
fn mistakes_give_one_line() {
    // Nothing listens on a connection's own port, and no other test can take it meanwhile.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let vacant = connection.local_addr().unwrap().port();
    for (line, naming) in [
        ("pingpong --nonsense", "--nonsense"),
        ("pingpong --local -p carrier-pigeon", "unknown provider"),
        ("pingpong --local -S 4x", "4KiB"),
        ("pingpong --local -S 9000g", "too large"),
        ("pingpong --local -I 0", "--iterations"),
        ("pingpong --local -e dgram -S 1m", "limit"),
        ("pingpong --local --pin 0,999", "CPU 999"),
        ("pingpong --local --pin 999,0", "CPU 999"),
        ("bw --local -e dgram --op read", "no RMA"),
        ("pingpong --local --op atomic -S 12", "8-byte words"),
        (&format!("pingpong -P {vacant} 127.0.0.1"), "no server"),
        ("pingpong host:99999", "HOST:PORT"),
        ("run ./program", "--np"),
        ("run -n 0 true", "--np"),
        ("run --hosts ./nowhere true", "host file"),
        ("top 1073741824", "no process"),
        ("info -p shm -d nowhere", "no domain \"nowhere\""),
        ("info -p shm -c FI_REMOTE_COMM", "lacks REMOTE_COMM"),
        ("info -p verbs -d nowhere", "verbs: "),
        ("info -c FI_MAGIC", "unknown capability"),
        ("conform -p shm --case nothing-like-it", "no case"),
    ] {
        assert_one_line(run(line), naming);
    }
}

#[test]
fn info_lists_filters_and_explains() {
    assert!(text("info -p shm -t FI_EP_MSG -v").contains("    type: FI_EP_MSG\n"));
    assert_eq!(
        rows("info -p shm -c FI_MSG|FI_RMA")
            .iter()
            .map(|row| &row["endpoint_type"])
            .collect::<Vec<_>>(),
        ["rdm", "msg"]
    );
    assert!(text("info -l").contains("shm:\n    version: "));
    assert!(text("info -e").contains("# SELVEDGE_SHM_DIR: Path\n"));
    assert_eq!(text("info -e").matches("# SELVEDGE_VERBS_GID_INDEX").count(), 1);
}

#[test]
fn conform_reports_each_case_and_fails_on_a_hang() {
    let rows = rows("conform -p shm -e msg --case clause2");
    assert!(
        rows.len() >= 8
            && rows.iter().all(|row| row["result"] == "pass"
                && row["endpoint_type"] == "msg"
                && row["provider"] == "shm")
    );
    assert_one_line(run("conform -p shm -e rdm --case clause4 --watchdog 0"), "2 failed");
}

#[test]
fn every_command_has_help_with_examples() {
    for tool in [
        "help",
        "run --help",
        "top --help",
        "info --help",
        "doctor --help",
        "pingpong --help",
        "bw --help",
        "conform --help",
        "completions --help",
    ] {
        assert!(text(tool).contains("\nExamples:\n  s"), "{tool}");
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = text("completions bash");
    let complete = |words: &str| {
        let call = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _selvedge selvedge "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}""#;
        let program =
            format!("{script}\nCOMP_WORDS=(selvedge {words}); {call}; echo ${{COMPREPLY[*]}}");
        String::from_utf8(Command::new("bash").args(["-c", &program]).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!(
        ["pi", "bw --rew", "info -p s", "conform -e d"].map(complete),
        ["pingpong\n", "--rewrite\n", "shm scif\n", "dgram\n"]
    );
    assert!(
        text("completions zsh").starts_with("#compdef selvedge")
            && text("completions fish").contains("complete -c selvedge")
    );
}

#[test]
fn a_mistyped_setting_is_refused() {
    for (provider, name, good) in [
        ("shm", "SELVEDGE_SHM_CROSS_MEMORY", "False"),
        ("shm", "SELVEDGE_SHM_AIO", "0"),
        ("shm", "SELVEDGE_SHM_ALLOW_USERS", "7, 1000"),
        ("scif", "SELVEDGE_SCIF_LATE", "on"),
        ("tcp", "SELVEDGE_TCP_TIMEOUT_MS", "60000"),
    ] {
        let run = |value| {
            Command::new(env!("CARGO_BIN_EXE_selvedge"))
                .args(["pingpong", "--local", "-S1", "-I10", "-p", provider])
                .env(name, value)
                .output()
                .unwrap()
        };
        assert!(run(good).status.success());
        let error = String::from_utf8(run("maybe").stderr).unwrap();
        assert!(error.contains(&format!("{name} is \"maybe\"")), "{error}");
    }
}

/// A datagram socket keeps writes apart.
#[test]
fn each_line_on_standard_error_is_one_write() {
    let (ours, theirs) = std::os::unix::net::UnixDatagram::pair().unwrap();
    let mut command = Command::new("timeout");
    command.args(["300", env!("CARGO_BIN_EXE_selvedge"), "bw", "--local", "-v", "-S8", "-I2"]);
    assert!(command.stderr(std::os::fd::OwnedFd::from(theirs)).output().unwrap().status.success());
    ours.set_nonblocking(true).unwrap();
    let mut bytes = [0; 4096];
    let writes = Vec::from_iter(std::iter::from_fn(|| {
        ours.recv(&mut bytes).ok().map(|len| String::from_utf8_lossy(&bytes[..len]).into_owned())
    }));
    assert!(writes.iter().any(|write| write.contains("retries: 0")), "{writes:?}");
    assert!(writes.iter().all(|write| write.ends_with('\n')), "{writes:?}");
}
