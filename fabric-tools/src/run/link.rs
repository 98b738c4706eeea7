//! The launcher's end of one host's agent.

use std::env;
use std::io::{self, BufRead, BufReader, Write, stderr, stdout};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::hosts::LOCAL;
use super::messages::{self, GREETING, News, Order, Stream};
use crate::stderr::say;

/// What a host has to report, apart from output.
pub enum Report {
    News(News),
    /// The launcher's own output has failed.
    Unprintable(io::Error),
    Closed,
}

pub struct Link {
    /// The agent, or the command that leads to it.
    pub child: Child,
    /// Dropping it ends the agent.
    pub orders: Option<Sender<Order>>,
}

/// What the host's `sh` reads. On a command line it would need quoting for ssh, and must have none for `docker exec`.
fn script(own: &Path) -> Vec<u8> {
    let quoted =
        Vec::from_iter(own.as_os_str().as_bytes().split(|byte| *byte == b'\'')).join(&br"'\''"[..]);
    [b"set -- '", &quoted[..], b"'; [ -x \"$1\" ] || set -- selvedge; exec \"$1\" agent\n"].concat()
}

impl Link {
    pub fn open(
        host: &str,
        launcher: &str,
        has_labels: bool,
        report: impl Fn(Report) + Send + 'static,
    ) -> Result<Self> {
        let own = env::current_exe()?;
        let (words, script) = match host {
            LOCAL => (vec![own.as_os_str(), "agent".as_ref()], Vec::new()),
            _ => (
                launcher.split_whitespace().chain([host, "sh"]).map(AsRef::as_ref).collect(),
                script(&own),
            ),
        };
        // In a group of its own, it gets the terminal's signals only from here, and so only once.
        let spawned = Command::new(words[0])
            .args(&words[1..])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut child =
            spawned.with_context(|| format!("could not start {:?}, to reach {host}", words[0]))?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("an agent has no pipes")?;
        let ((orders, queued), (greeted, greeting), host) =
            (mpsc::channel(), mpsc::channel(), host.to_owned());
        thread::Builder::new().spawn(move || {
            // The shell may read ahead, so orders wait for the agent.
            input.write_all(&script).ok().and_then(|()| greeting.recv().ok())?;
            queued.iter().try_for_each(|order: Order| messages::write(&mut input, &order)).ok()
        })?;
        thread::Builder::new().spawn(move || {
            if let Err(error) = listen(output, &host, greeted, has_labels, &report) {
                say(format_args!("selvedge: {host}: {error:#}"));
            }
            report(Report::Closed);
        })?;
        Ok(Self { child, orders: Some(orders) })
    }

    /// An agent that has gone is reported by itself.
    pub fn send(&self, order: Order) {
        drop(self.orders.as_ref().map(|orders| orders.send(order)));
    }
}

/// Output is written from here, so that a slow reader of it holds up no signal.
fn listen(
    output: ChildStdout,
    host: &str,
    greeted: Sender<()>,
    has_labels: bool,
    report: impl Fn(Report),
) -> Result<()> {
    let mut lines = BufReader::new(output).split(b'\n');
    for line in &mut lines {
        match String::from_utf8_lossy(&line?).trim() {
            GREETING => break,
            "" => {}
            other => {
                anyhow::ensure!(
                    !other.starts_with("selvedge agent"),
                    "it has another version of selvedge"
                );
                say(format_args!("[{host}] {other}"));
            }
        }
    }
    let _ = greeted.send(());
    for line in lines {
        match serde_json::from_slice(&line?).context("its agent's output is garbled")? {
            News::Lines { rank, stream, bytes } => {
                let bytes = if has_labels { labelled(rank, &bytes) } else { bytes };
                print(stream, &bytes).unwrap_or_else(|error| report(Report::Unprintable(error)));
            }
            news => report(Report::News(news)),
        }
    }
    Ok(())
}

fn labelled(rank: usize, bytes: &[u8]) -> Vec<u8> {
    let (label, lines) = (
        format!("[{rank}] "),
        bytes.strip_suffix(b"\n").unwrap_or(bytes).split(|byte| *byte == b'\n'),
    );
    Vec::from_iter(lines.flat_map(|line| [label.as_bytes(), line, b"\n"])).concat()
}

static IS_PRINTING: AtomicBool = AtomicBool::new(false);

/// Whether news may be held up behind output that has yet to be read.
pub fn is_printing() -> bool {
    IS_PRINTING.load(Ordering::Relaxed)
}

/// The two streams are often one pipe, so one lock covers both.
fn print(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    let out = stdout().lock();
    IS_PRINTING.store(true, Ordering::Relaxed);
    let written = match stream {
        Stream::Output => write_patiently(&out, bytes),
        Stream::Error => write_patiently(stderr(), bytes),
    };
    IS_PRINTING.store(false, Ordering::Relaxed);
    written
}

/// ssh makes the standard error that it inherits non-blocking, for everyone who shares it.
fn write_patiently(out: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&out, bytes) {
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None)
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
