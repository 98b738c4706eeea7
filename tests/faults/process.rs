//! The processes of a run. Each is this program again: a lead for each provider, and its peers.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rustix::process::{Pid, Signal, set_parent_process_death_signal};

use crate::site::{Side, Site};
use crate::{seed, setting};

const PART: &str = "FAULTS_PART";
/// Not 0, which a program that never reached its part might also give.
const FINISHED: i32 = 42;

/// What this process is doing, and since when.
static DOING: Mutex<Option<(String, Instant)>> = Mutex::new(None);

pub fn patience() -> Duration {
    Duration::from_secs(setting("FAULTS_PATIENCE", 60))
}

/// Names what comes next, for a failure's message, and starts the watchdog's time afresh.
pub fn begin(what: String) {
    *DOING.lock().unwrap() = Some((what, Instant::now()));
}

/// Runs `lead` for each provider, in a process and folder of its own. In a process that a lead
/// started, runs `peer` with the part that it was given.
pub fn run(test: &str, lead: fn(&Site), peer: fn(&Site, &str, Line)) {
    let Ok(order) = env::var(PART) else { return supervise(test) };
    let [provider, run, part] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        panic!("{PART} is {order:?}")
    };
    prepare(format!("FAULTS_SEED={} FAULTS_PROVIDERS={provider}: the {part}", seed()));
    let provider = provider.to_owned();
    if part == "lead" {
        lead(&Site { provider, run: process::id(), side: Side::Lead });
    } else {
        let line = Line::over(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        peer(&Site { provider, run: run.parse().unwrap(), side: Side::Peer }, part, line);
    }
    process::exit(FINISHED)
}

fn supervise(test: &str) {
    for provider in setting("FAULTS_PROVIDERS", "shm,tcp,scif".to_owned()).split(',') {
        let folder = tempfile::tempdir().unwrap();
        let mut lead = command(test, format!("{provider} 0 lead"));
        lead.envs(["TMPDIR", "HOME", "XDG_RUNTIME_DIR"].map(|name| (name, folder.path())));
        let status = lead.current_dir(&folder).status().unwrap();
        assert_eq!(status.code(), Some(FINISHED), "{provider}, with seed {}: {status}", seed());
    }
}

fn command(test: &str, order: String) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env(PART, order).stdout(Stdio::null());
    command
}

/// Makes a failure in any thread, a hang or the parent's end, end this process.
fn prepare(who: String) {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let doing = DOING.lock().unwrap().take().map(|(what, _)| what);
        eprintln!("{who} failed in {}", doing.as_deref().unwrap_or("its part"));
        usual(panic);
        process::exit(1);
    }));
    // Later than a round's own time limit, whose message says more.
    let limit = patience() + Duration::from_secs(2);
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(1));
            let since = DOING.lock().unwrap().as_ref().map(|(_, since)| *since);
            assert!(since.is_none_or(|since| since.elapsed() < limit), "it hung");
        }
    });
}

/// A way to the other process that does not use the fabric.
pub struct Line(BufReader<UnixStream>);

impl Line {
    fn over(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn duplicate(&self) -> Self {
        Self::over(self.0.get_ref().try_clone().unwrap())
    }

    pub fn tell(&mut self, words: &[String]) {
        let text = words.join(" ") + "\n";
        self.0.get_mut().write_all(text.as_bytes()).expect("the other process ended early");
    }

    pub fn hear(&mut self) -> Vec<String> {
        let mut text = String::new();
        self.0.read_line(&mut text).unwrap();
        assert!(!text.is_empty(), "the other process ended early");
        text.split_whitespace().map(str::to_owned).collect()
    }
}

pub struct Peer {
    pub line: Line,
    process: Child,
}

impl Peer {
    pub fn start(test: &str, site: &Site, part: &str) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = command(test, format!("{} {} {part}", site.provider, site.run));
        let process = command.stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { line: Line::over(ours), process }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Kills it, unless that is done, and checks that nothing else had ended it.
    pub fn bury(mut self) {
        self.process.kill().unwrap();
        let status = self.process.wait().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGKILL), "a peer ended by itself: {status}");
    }

    pub fn await_finish(mut self) {
        assert_eq!(self.process.wait().unwrap().code(), Some(FINISHED), "the peer failed");
    }
}
