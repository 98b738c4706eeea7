//! The primitives of the sleep code. The loom model compiles that code against its own.

use std::os::fd::OwnedFd;
pub(crate) use std::sync::atomic::{AtomicU32, fence};
use std::time::Instant;

pub(crate) use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_core::Result;
use selvedge_core::provider::{EventFd, OsContext};

use crate::Transport;

#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar);

impl Condvar {
    pub fn wait<T>(&self, mut guard: MutexGuard<'_, T>, deadline: Option<Instant>) {
        match deadline {
            Some(deadline) => drop(self.0.wait_until(&mut guard, deadline)),
            None => self.0.wait(&mut guard),
        }
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Where one thread sleeps until the transport has news, or another thread kicks it.
pub(crate) struct Bed {
    transport: OwnedFd,
    pub kick: EventFd,
}

impl Bed {
    pub fn new(transport: &impl Transport) -> Result<Self> {
        let transport = transport.fd().try_clone_to_owned().os("copy the transport's fd")?;
        Ok(Self { transport, kick: EventFd::new()? })
    }

    pub fn sleep(&self, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let mut fds =
            [PollFd::new(&self.transport, PollFlags::IN), PollFd::new(&self.kick, PollFlags::IN)];
        // A signal only ends the sleep early, and the caller looks again anyway.
        let _ = poll(&mut fds, timeout.as_ref());
    }
}
