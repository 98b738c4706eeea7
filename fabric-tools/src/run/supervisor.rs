//! Watches a job to its end: passes on signals and input, and when a rank fails, ends the rest.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, stdin};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use signal_hook::consts::{
    SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::hosts::Share;
use super::link::{Link, Report, is_printing};
use super::messages::{End, News, Order, Program};
use super::pmi::PmiServer;
use crate::stderr::say;

const PASSED_ON: [i32; 8] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
/// The time that an order needs to leave, before this process stops itself.
const LAST_WORD: Duration = Duration::from_millis(50);
/// How often a launcher in the background looks whether the terminal's input has become its own.
const FOREGROUND_PERIOD: Duration = Duration::from_millis(200);

enum Event {
    Host(usize, Report),
    Signal(i32),
    Input(Vec<u8>),
}

/// How far the ending of a job that has failed has got.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    /// The rank that is to blame may still be on its way out, behind those that saw it go.
    Settling,
    Terminating,
    Killing,
}

impl Stage {
    fn length(self) -> Duration {
        match self {
            Self::Settling => Duration::from_millis(250),
            Self::Terminating | Self::Killing => Duration::from_secs(5),
        }
    }
}

impl End {
    /// As a shell gives it.
    fn status(&self) -> u8 {
        match self {
            Self::Exited(status) => *status,
            Self::Killed(signal) => 128 + *signal as u8,
            Self::Mishap(_) => 127,
        }
    }

    /// A rank that has only lost a peer mostly returns an error from `main`, or panics.
    fn may_be_an_echo(&self) -> bool {
        matches!(self, Self::Exited(1 | 101))
    }
}

struct Supervisor {
    shares: Vec<Share>,
    links: Vec<Link>,
    running: BTreeSet<usize>,
    open_links: usize,
    pmi: PmiServer,
    /// Those that ended by themselves, in the order seen.
    failures: Vec<(usize, End)>,
    ending: Option<(Stage, Instant)>,
    was_interrupted: bool,
    /// Asks for more input.
    more: Sender<()>,
}

pub fn run(
    shares: Vec<Share>,
    program: &Program,
    launcher: &str,
    has_labels: bool,
) -> Result<ExitCode> {
    let ((events, inbox), size) = (mpsc::channel(), shares.last().map_or(0, |last| last.ranks.end));
    let open = |(index, share): (usize, &Share)| {
        let events = events.clone();
        Link::open(&share.host, launcher, has_labels, move |report| {
            drop(events.send(Event::Host(index, report)))
        })
    };
    let links = shares.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
    // Only now, so that the ranks here ignore what this process was told to.
    let is_under_nohup = is_ignored(SIGHUP);
    let passed_on = PASSED_ON.into_iter().filter(|signal| *signal != SIGHUP || !is_under_nohup);
    let (mut signals, signalled) = (Signals::new(passed_on)?, events.clone());
    thread::spawn(move || {
        signals.forever().try_for_each(|signal| signalled.send(Event::Signal(signal)).ok())
    });
    let (more, wanted) = mpsc::channel();
    thread::spawn(move || read_input(&events, &wanted));
    for (link, share) in links.iter().zip(&shares) {
        link.send(Order::Start { program: program.clone(), ranks: share.ranks.clone(), size });
    }
    let (pmi, running, open_links) = (PmiServer::new(&shares), (0..size).collect(), links.len());
    let supervisor = Supervisor {
        shares,
        links,
        running,
        open_links,
        pmi,
        failures: Vec::new(),
        ending: None,
        was_interrupted: false,
        more,
    };
    Ok(supervisor.watch(&inbox))
}

fn is_ignored(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Reading the terminal from the background would stop this process, which may be sent there at any time.
fn await_own_input() {
    while poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None).is_err()
        || tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
    {
        thread::sleep(FOREGROUND_PERIOD);
    }
}

/// Reads a chunk for rank 0 whenever it has taken the last.
fn read_input(events: &Sender<Event>, wanted: &Receiver<()>) -> Option<()> {
    let mut space = [0; 1 << 16];
    loop {
        await_own_input();
        let count = stdin().read(&mut space).unwrap_or(0);
        events.send(Event::Input(space[..count].to_vec())).ok().filter(|()| count > 0)?;
        wanted.recv().ok()?;
    }
}

impl Supervisor {
    fn watch(mut self, inbox: &Receiver<Event>) -> ExitCode {
        while self.open_links > 0 {
            if self.running.is_empty() {
                // The agents now pass on the last output, for as long as that takes.
                self.links.iter_mut().for_each(|link| link.orders = None);
                self.ending = None;
            }
            let left = self.ending.map_or(Duration::MAX, |(_, until)| {
                until.saturating_duration_since(Instant::now())
            });
            match Some(left)
                .filter(|left| !left.is_zero())
                .and_then(|left| inbox.recv_timeout(left).ok())
            {
                Some(Event::Host(index, report)) => self.handle_report(index, report),
                Some(Event::Signal(signal)) => self.handle_signal(signal),
                Some(Event::Input(bytes)) => self.links[0].send(Order::Input(bytes)),
                None => self.handle_deadline(),
            }
        }
        self.verdict()
    }

    fn signal_all(&self, signal: i32) {
        self.links.iter().for_each(|link| link.send(Order::Signal(signal)));
    }

    fn reach(&mut self, stage: Stage) {
        if self.ending.is_none_or(|(reached, _)| reached < stage) {
            self.ending = Some((stage, Instant::now() + stage.length()));
            match stage {
                Stage::Settling => {}
                Stage::Terminating => {
                    [SIGTERM, SIGCONT].into_iter().for_each(|signal| self.signal_all(signal))
                }
                Stage::Killing => self.signal_all(SIGKILL),
            }
        }
    }

    fn handle_deadline(&mut self) {
        match self.ending {
            Some((Stage::Settling, _)) => self.reach(Stage::Terminating),
            Some((Stage::Terminating, _)) => self.reach(Stage::Killing),
            Some((stage, _)) if is_printing() => {
                self.ending = Some((stage, Instant::now() + stage.length()))
            }
            // Some host does not answer.
            _ => self.hang_up(),
        }
    }

    fn hang_up(&mut self) {
        self.links.iter_mut().for_each(|link| drop(link.child.kill()));
        if let Some(rank) = self.running.first().filter(|_| self.failures.is_empty()) {
            self.failures.push((*rank, End::Killed(SIGKILL)));
        }
        self.open_links = 0;
    }

    fn handle_signal(&mut self, signal: i32) {
        match signal {
            SIGINT | SIGTERM if self.running.is_empty() => self.hang_up(),
            SIGINT if std::mem::replace(&mut self.was_interrupted, true) => {
                self.reach(Stage::Killing)
            }
            _ => self.signal_all(signal),
        }
        if signal == SIGTSTP {
            thread::sleep(LAST_WORD);
            let _ = emulate_default_handler(signal);
        }
    }

    fn handle_report(&mut self, index: usize, report: Report) {
        match report {
            Report::News(News::PmiRequest { rank, line }) => self.links[index]
                .send(Order::PmiAnswer { rank, line: self.pmi.answer(rank, &line) }),
            Report::News(News::InputTaken) => drop(self.more.send(())),
            Report::News(News::Ended { rank, end }) => self.handle_end(rank, end),
            Report::News(News::Lines { .. }) => {}
            Report::Unprintable(error) => {
                let end = match error.kind() {
                    ErrorKind::BrokenPipe => End::Killed(SIGPIPE),
                    _ => End::Mishap(format!("its output could not be written: {error}")),
                };
                if self.failures.is_empty() {
                    self.failures.push((self.shares[index].ranks.start, end));
                }
                self.reach(Stage::Terminating);
            }
            Report::Closed => {
                self.open_links -= 1;
                let child = &mut self.links[index].child;
                let _ = child.kill().and_then(|()| child.wait());
                for rank in self.shares[index].ranks.clone() {
                    self.handle_end(
                        rank,
                        End::Mishap("its host could not be reached, or was lost".to_owned()),
                    );
                }
            }
        }
    }

    fn handle_end(&mut self, rank: usize, end: End) {
        if self.running.remove(&rank) && end != End::Exited(0) {
            if self.failures.is_empty()
                || self.ending.is_none_or(|(stage, _)| stage == Stage::Settling)
            {
                self.failures.push((rank, end));
            }
            self.reach(Stage::Settling);
        }
    }

    fn verdict(&self) -> ExitCode {
        let Some((rank, end)) = self.failures.iter().min_by_key(|(_, end)| end.may_be_an_echo())
        else {
            return ExitCode::SUCCESS;
        };
        let host = self
            .shares
            .iter()
            .find(|share| share.ranks.contains(rank))
            .map_or("", |share| &share.host);
        match end {
            // A reader such as `head` may stop early, which needs no comment.
            End::Killed(SIGPIPE) => {}
            End::Killed(signal) => say(format_args!(
                "selvedge: rank {rank} on {host} was killed by {}",
                signal_name(*signal).unwrap_or("a signal")
            )),
            End::Exited(status) => {
                say(format_args!("selvedge: rank {rank} on {host} exited with status {status}"))
            }
            End::Mishap(reason) => say(format_args!("selvedge: rank {rank} on {host}: {reason}")),
        }
        ExitCode::from(end.status())
    }
}
