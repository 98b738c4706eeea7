use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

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
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("kept");
        fs::create_dir(&folder).unwrap();
        let mut command = program();
        command.arg("serve").arg(folder).stdout(Stdio::piped()).stderr(Stdio::null());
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

fn await_entries(folder: &Path, count: usize) {
    let start = Instant::now();
    while fs::read_dir(folder).unwrap().count() != count {
        assert!(start.elapsed() < Duration::from_secs(120), "the folder never had {count} entries");
        std::thread::sleep(Duration::from_millis(1));
    }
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
