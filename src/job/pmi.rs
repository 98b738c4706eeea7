//! A client of version 1 of the PMI wire protocol, in which each request and answer is a line of `key=value` words.
//!
//! It uses the launcher's name service. The key-value store would need a barrier, which can't say who is missing.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use selvedge_core::provider::{OsContext, copy_inherited_fd};
use selvedge_core::{Error, Result};

const LONGEST_LINE: u64 = 4096;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Each look costs the launcher a request from every rank.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Pmi {
    socket: BufReader<UnixStream>,
    timeout: Duration,
    /// The name of the job's key-value store, which is the job's alone.
    store: String,
}

struct Answer(String);

impl Answer {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// Launchers differ in which of these they send.
    fn is_success(&self) -> bool {
        self.get("rc").is_none_or(|code| code == "0")
            && self.get("info").is_none_or(|info| info == "ok")
    }
}

/// Whether a process mapping such as `(vector,(0,2,4))`, of first host, hosts and ranks on each, has only one host.
fn has_one_host(mapping: &str) -> bool {
    mapping
        .strip_prefix("(vector,(")
        .is_some_and(|blocks| blocks.split('(').all(|block| block.starts_with("0,1,")))
}

impl Pmi {
    pub fn open(fd: RawFd, timeout: Duration) -> Result<Self> {
        let action = "use the launcher's socket, which PMI_FD names";
        let socket = UnixStream::from(copy_inherited_fd(fd).os(action)?);
        socket.set_read_timeout(Some(timeout).filter(|timeout| !timeout.is_zero())).os(action)?;
        let mut pmi = Self { socket: BufReader::new(socket), timeout, store: String::new() };
        pmi.demand("init", "pmi_version=1 pmi_subversion=1")?;
        pmi.store = pmi.demand("get_my_kvsname", "")?.get("kvsname").unwrap_or_default().to_owned();
        Ok(pmi)
    }

    fn ask(&mut self, command: &str, arguments: &str) -> Result<Answer> {
        let (request, mut line) = (format!("cmd={command} {arguments}"), String::new());
        let sent = self.socket.get_mut().write_all(format!("{}\n", request.trim_end()).as_bytes());
        match sent.and_then(|()| (&mut self.socket).take(LONGEST_LINE).read_line(&mut line)) {
            Ok(1..) => Ok(Answer(line)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(Error::TimedOut("waiting for the launcher".into()))
            }
            _ => Err(Error::invalid(
                "the launcher has closed its socket; a rank can join its job only once",
            )),
        }
    }

    fn demand(&mut self, command: &str, arguments: &str) -> Result<Answer> {
        match self.ask(command, arguments)? {
            answer if answer.is_success() => Ok(answer),
            Answer(line) => Err(Error::invalid(format!(
                "the launcher refused PMI's {command}: {:?}",
                line.trim_end()
            ))),
        }
    }

    pub fn spans_hosts(&mut self) -> Result<bool> {
        let answer = self.ask("get", &format!("kvsname={} key=PMI_process_mapping", self.store))?;
        Ok(!answer.get("value").is_some_and(has_one_host))
    }

    /// `text` has no space and no `~`, which stands for the `=` that a value can't hold.
    pub fn publish(&mut self, text: &str) -> Result<()> {
        let arguments = format!("service=selvedge-{} port={}", self.store, text.replace('=', "~"));
        self.demand("publish_name", &arguments).map(drop)
    }

    /// Waits for what rank 0 publishes.
    pub fn look_up(&mut self) -> Result<String> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let answer = self.ask("lookup_name", &format!("service=selvedge-{}", self.store))?;
            match answer.get("port").filter(|_| answer.is_success()) {
                Some(text) => return Ok(text.replace('~', "=")),
                None if start.elapsed() >= self.timeout => {
                    return Err(Error::TimedOut("waiting for rank 0 of the group".into()));
                }
                None => thread::sleep(pause),
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Without this, a launcher takes the rank's exit for a crash.
    pub fn finalize(mut self) -> Result<()> {
        self.demand("finalize", "").map(drop)
    }
}

#[test]
fn a_mapping_has_one_host_only_if_all_its_blocks_do() {
    let mappings = [
        "(vector,(0,1,4))",
        "(vector,(0,1,2),(0,1,1))",
        "(vector,(0,2,2))",
        "(vector,(0,1,2),(1,1,3))",
        "",
    ];
    assert_eq!(mappings.map(has_one_host), [true, true, false, false, false]);
}
