use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::Result;
use crate::sys::EventFd;

/// Something that a program can sleep on: a queue or a counter.
pub trait WaitObject: Send + Sync {
    /// Its fd, for any event loop. The first call in a domain starts that domain's progress thread.
    fn wait_fd(&self) -> Result<WaitFd>;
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
