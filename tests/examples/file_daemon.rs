use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use selvedge::scif::{Connection, Node, Ready};
use tempfile::TempDir;

use crate::output_of;

struct Daemon {
    process: Child,
    address: String,
    /// Holds the daemon's folder, `kept`, and the clients' files.
    scratch: TempDir,
}

fn program() -> Command {
    let mut command = Command::new(crate::program("scif_file_daemon"));
    command.env("SELVEDGE_SCIF_LATE", "1");
    command
}

impl Daemon {
    fn start() -> Self {
        Self::start_with(&[])
    }

    fn start_with(options: &[&str]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("kept");
        fs::create_dir(&folder).unwrap();
        let mut command = program();
        let log = File::create(scratch.path().join("log")).unwrap();
        command.arg("serve").args(options).arg(folder).stdout(Stdio::piped()).stderr(log);
        let mut process = command.spawn().unwrap();
        let address =
            BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address, scratch }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn client(&self, [verb, from, to]: [&str; 3]) -> Command {
        let mut command = program();
        command.args([verb, &self.address, from, to]).current_dir(&self.scratch);
        command
    }

    fn await_complaint(&self, text: &str) {
        eventually(text, || fs::read_to_string(self.path("log")).unwrap().contains(text));
    }

    fn connect(&self) -> Connection {
        Node::open().unwrap().connect(self.address.parse().unwrap()).unwrap()
    }

    fn refusal(&self, words: [&str; 3]) -> String {
        let output = self.client(words).output().unwrap();
        assert!(!output.status.success(), "{words:?} was allowed");
        String::from_utf8(output.stderr).unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never came about: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn await_entries(folder: &Path, count: usize) {
    eventually(&format!("{count} entries"), || fs::read_dir(folder).unwrap().count() == count);
}

#[test]
fn four_clients_at_once_get_their_own_files_back() {
    let daemon = Daemon::start();
    std::thread::scope(|scope| {
        for (seed, len) in [0, 1, (10 << 20) - 8192, 33_333_333].into_iter().enumerate() {
            let daemon = &daemon;
            scope.spawn(move || {
                let bytes: Vec<_> =
                    (0..len).map(|index: usize| (index % 251 + seed) as u8).collect();
                let (name, copy) = (format!("file{seed}"), format!("copy{seed}"));
                fs::write(daemon.path(&name), &bytes).unwrap();
                output_of(&mut daemon.client(["put", &name, &name]));
                output_of(&mut daemon.client(["get", &name, &copy]));
                assert!(fs::read(daemon.path("kept").join(name)).unwrap() == bytes);
                assert!(fs::read(daemon.path(&copy)).unwrap() == bytes);
            });
        }
    });
}

#[test]
fn nothing_outside_the_folder_is_reached() {
    let daemon = Daemon::start();
    fs::write(daemon.path("secret"), "secret").unwrap();
    std::os::unix::fs::symlink(daemon.path("secret"), daemon.path("kept/link")).unwrap();
    for name in ["../secret", daemon.path("secret").to_str().unwrap(), "..", ""] {
        assert!(daemon.refusal(["get", name, "copy"]).contains("not a plain file name"));
        assert!(daemon.refusal(["put", "secret", name]).contains("not a plain file name"));
    }
    for name in ["link", "absent"] {
        assert!(daemon.refusal(["get", name, "copy"]).contains("could not open"));
    }
    assert!(!daemon.path("copy").exists());
}

#[test]
fn a_broken_transfer_leaves_no_file() {
    let daemon = Daemon::start();
    File::create(daemon.path("endless")).unwrap().set_len(1 << 40).unwrap();
    let mut client = daemon.client(["put", "endless", "endless"]).spawn().unwrap();
    await_entries(&daemon.path("kept"), 1);
    assert!(!daemon.path("kept/endless").exists());
    client.kill().unwrap();
    client.wait().unwrap();
    await_entries(&daemon.path("kept"), 0);
}

#[test]
fn a_silent_client_is_dropped() {
    let daemon = Daemon::start_with(&["--patience", "1"]);
    let silent = daemon.connect();
    daemon.await_complaint("the peer was silent for 1s");
    eventually("a hang-up", || {
        silent.poll(Ready::empty(), Some(Duration::ZERO)) == Ok(Ready::HUNG_UP)
    });
}

#[test]
fn the_daemon_outlasts_a_lack_of_fds() {
    let daemon = Daemon::start();
    let (pid, usual) = (Some(Pid::from_child(&daemon.process)), getrlimit(Resource::Nofile));
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| daemon.connect());
        daemon.await_complaint("could not accept");
        prlimit(pid, Resource::Nofile, usual).unwrap();
        waiting.join().unwrap();
    });
    fs::write(daemon.path("file"), "text").unwrap();
    output_of(&mut daemon.client(["put", "file", "file"]));
    assert_eq!(fs::read(daemon.path("kept/file")).unwrap(), b"text");
}
