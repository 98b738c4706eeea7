use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::Result;
use crate::sys::EventFd;

/// With no deadline there is no limit.
pub fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}

/// Something that a program can sleep on: a queue or a counter.
pub trait WaitObject: Send + Sync {
    /// Its fd, for any event loop. The first call in a domain starts that domain's progress thread.
    fn wait_fd(&self) -> Result<WaitFd>;

    /// Has `waker` woken at each edge that its fd would have, and starts no thread. The caller must then [`Drive`] its worker.
    /// On `None`, use the fd.
    #[doc(hidden)]
    fn subscribe(&self, waker: Waker) -> Result<Option<Box<dyn Subscription>>> {
        let _ = waker;
        Ok(None)
    }
}

/// It ends when it is dropped.
pub trait Subscription: Send + Sync {
    /// A number that is the same for all of one worker's objects, and for no others.
    fn worker(&self) -> u64;

    /// A new handle for driving that worker. The progress thread stands by for when it is not used.
    fn drive(&self) -> Result<Box<dyn Drive>>;
}

/// Lets an event loop sleep on a worker's transport itself. Threads that wait on the worker never depend on it.
pub trait Drive: Send {
    /// The fds whose edges must end a sleep.
    fn fds(&self) -> Result<Vec<OwnedFd>>;

    /// Makes progress, without blocking. Returns whether it is worth doing that again before a sleep.
    fn step(&mut self) -> Result<bool>;

    /// Starts a sleep, which `waker` must end too. Returns false if there is work to do first.
    fn park(&mut self, waker: &Waker) -> Result<bool>;
}

/// An fd that is readable exactly when an entry is pending.
///
/// 1. **No empty wake-up.** If it polls readable and no other thread reads the queue first, the
///    next read returns at least one entry.
/// 2. **No lost wake-up.** While an entry is pending it is readable, also when first taken. There
///    is nothing to arm and no need to drain. For edge-triggered users, once a read has come back
///    short, the next entry makes a new edge.
/// 3. **Sleeping is enough.** Posted operations, peers' RMA and connection set-up go on while every
///    thread of the program sleeps on it.
/// 4. **Idle is free.** With no traffic, and no operation that waits on a named peer, no thread
///    wakes.
///
/// Poll it; never read or write it.
#[derive(Clone, Debug)]
pub struct WaitFd(pub(crate) EventFd);

impl AsFd for WaitFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for WaitFd {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl mio::event::Source for WaitFd {
    fn register(&mut self, to: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).register(to, token, interest)
    }

    fn reregister(&mut self, to: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).reregister(to, token, interest)
    }

    fn deregister(&mut self, from: &Registry) -> io::Result<()> {
        SourceFd(&self.as_raw_fd()).deregister(from)
    }
}
