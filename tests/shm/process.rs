//! Runs parts of a test in processes of their own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use selvedge::{Address, Completion, CompletionQueue, Domain, Endpoint, EndpointOptions, Hints};

const PART: &str = "SELVEDGE_TEST_PART";
const WATCHDOG: Duration = Duration::from_secs(300);

/// What this process was started to do, if it is not the test itself.
pub fn part() -> Option<String> {
    let part = env::var(PART).ok()?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
    thread::spawn(|| {
        thread::sleep(WATCHDOG);
        std::process::abort();
    });
    Some(part)
}

/// Starts `test` again, through `launcher` if that is not empty, to play `part`.
pub fn start(launcher: &[&str], test: &str, part: &str) -> Child {
    let program = env::current_exe().unwrap();
    let words = [launcher, &[program.to_str().unwrap(), "--exact", test, "--nocapture"]].concat();
    Command::new(words[0]).args(&words[1..]).env(PART, part).stdout(Stdio::piped()).spawn().unwrap()
}

pub fn say_ready() {
    println!("\nready");
}

pub fn await_ready(child: &mut Child) {
    assert!(
        BufReader::new(child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "ready")
    );
}

pub fn await_success(child: Child) {
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed")
    );
}

/// Runs `body` in a process that no other test shares.
pub fn alone(test: &str, body: impl FnOnce()) {
    if part().is_some() { body() } else { await_success(start(&[], test, "alone")) }
}

pub struct Node {
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub endpoint: Arc<dyn Endpoint>,
}

impl Node {
    pub fn bind(address: Option<&Address>) -> selvedge::Result<Self> {
        let domain = selvedge::open(&Hints::new().provider("shm"))?;
        let queue = domain.completion_queue(1024)?;
        let options = address
            .cloned()
            .into_iter()
            .fold(EndpointOptions::new(&queue), EndpointOptions::address);
        Ok(Self { endpoint: domain.endpoint(options)?, domain, queue })
    }

    pub fn new() -> Self {
        Self::bind(None).unwrap()
    }

    pub fn next(&self) -> Completion {
        self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came")
    }
}
