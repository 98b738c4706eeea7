//! Runs parts of a test in processes of their own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use std::{env, fs, thread};

use selvedge::{Address, Buffer, EndpointOptions, Hints, Message, Receive};

pub use crate::common::Node;
use crate::common::{QUEUE_SIZE, WATCHDOG};

const PART: &str = "SELVEDGE_TEST_PART";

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
    let mut command = Command::new(words[0]);
    // Only the test itself can reach a network namespace that it made.
    command.envs(launcher.contains(&"--net").then_some(("SELVEDGE_TCP_INSECURE", "1")));
    command.args(&words[1..]).env(PART, part).stdout(Stdio::piped()).spawn().unwrap()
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

pub fn count(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// A figure of this process, such as `VmRSS:`.
pub fn status(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let figure = |line: &str| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok();
    status.lines().find_map(figure).unwrap()
}

impl Node {
    pub fn bind(address: Option<&Address>) -> selvedge::Result<Self> {
        Self::open("shm", address)
    }

    pub fn open(provider: &str, address: Option<&Address>) -> selvedge::Result<Self> {
        let domain = selvedge::open(&Hints::new().provider(provider))?;
        let queue = domain.completion_queue(QUEUE_SIZE)?;
        let options = address
            .cloned()
            .into_iter()
            .fold(EndpointOptions::new(&queue), EndpointOptions::address);
        Ok(Self { endpoint: domain.endpoint(options)?, domain, queue })
    }

    pub fn new() -> Self {
        Self::bind(None).unwrap()
    }

    /// Sends `payload` to another endpoint of its domain, and checks what arrives.
    pub fn pass(&self, mut payload: Buffer) -> selvedge::Result<()> {
        payload.fill(7);
        let (other, sent) =
            (self.domain.endpoint(EndpointOptions::new(&self.queue))?, payload.to_vec());
        other.recv(Receive::new(vec![0; sent.len()]))?;
        self.endpoint
            .send(Message::new(payload).to(self.endpoint.peers().insert(other.address())?))?;
        for _ in 0..2 {
            assert!(self.next().into_result()?.bytes() == sent);
        }
        Ok(())
    }
}

/// One test on one provider.
#[derive(Clone, Copy)]
pub struct Trial {
    pub provider: &'static str,
    /// The test's path, with its crate's name.
    pub path: &'static str,
}

impl Trial {
    pub fn name(self) -> &'static str {
        self.path.split_once("::").unwrap().1
    }

    pub fn node(self) -> Node {
        Node::open(self.provider, None).unwrap()
    }
}

/// Makes a test of each `fn(Trial)` for each of shm, scif and tcp, or of the providers given.
macro_rules! on_each_provider {
    ($($test:ident),+ $(,)?) => {
        $(on_each_provider!($test: shm "shm", scif "scif", tcp "tcp");)+
    };
    ($test:ident: $($name:ident $provider:literal),+) => {
        mod $test {
            $(#[test]
            fn $name() {
                let path = concat!(module_path!(), "::", stringify!($name));
                super::$test(crate::process::Trial { provider: $provider, path });
            })+
        }
    };
}
pub(crate) use on_each_provider;
