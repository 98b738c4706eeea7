//! Connects on a thread of its own.
//!
//! A driver's non-blocking connects wait for each other across the whole machine, so one busy
//! listener would stall every link, and two connects within a process would deadlock.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::atomic::AtomicCell;
use rustix::io::Errno;
use selvedge_core::provider::{EventFd, Signal, spawn_without_signals};

use super::service::RETRY_DELAY;
use crate::{Connection, Error, Node, PortAddress, Result};

/// Whether a connect that failed after `elapsed` met a listener that is busy, not an absent one.
fn has_timed_out(node: &Node, to: PortAddress, error: &Error, elapsed: Duration) -> bool {
    // MPSS 4 calls that a refusal, after 10 s.
    elapsed > Duration::from_secs(5)
        || error.is(Errno::NODEV) && node.online().is_ok_and(|online| online.contains(&to.node))
}

/// Dropping it abandons the attempt, whose thread then ends when its connect does.
pub(super) struct Dial {
    outcome: Arc<AtomicCell<Option<Result<Connection>>>>,
    thread: Option<JoinHandle<()>>,
}

impl Dial {
    /// Raises `done` once there is an outcome.
    pub fn start(node: Node, to: PortAddress, done: EventFd) -> selvedge_core::Result<Self> {
        let outcome = Arc::new(AtomicCell::new(None));
        let wanted = Arc::downgrade(&outcome);
        let thread = spawn_without_signals("selvedge-dial", move || {
            loop {
                let start = Instant::now();
                let connected = node.connect(to);
                let Some(outcome) = wanted.upgrade() else { return };
                match connected {
                    Err(error) if has_timed_out(&node, to, &error, start.elapsed()) => {}
                    Err(error) if error.is(Errno::TOOMANYREFS) => thread::sleep(RETRY_DELAY),
                    _ => {
                        outcome.store(Some(connected));
                        return done.raise();
                    }
                }
            }
        })?;
        Ok(Self { outcome, thread: Some(thread) })
    }

    pub fn take_outcome(&mut self) -> Option<Result<Connection>> {
        let outcome = self.outcome.take()?;
        // It has only to return, and can't have panicked.
        let _ = self.thread.take()?.join();
        Some(outcome)
    }
}
