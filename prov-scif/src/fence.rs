//! Learning that transfers have landed.

use rustix::io::Errno;

use crate::access::Access;
use crate::backend::Store;
use crate::identity::Identity;
use crate::{Connection, Error, LocalOffset, Protection, RemoteOffset, Result};

/// Whose transfers a fence covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Initiator {
    /// Those that this side started.
    This,
    /// Those that the peer started.
    Peer,
}

/// The transfers that had been started when it was [made](Connection::mark).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "wait for it"]
pub struct Mark {
    owner: Identity,
    number: i32,
}

/// Words to store once transfers have landed. Their offsets are multiples of 8.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Signal<'w> {
    local: Option<(LocalOffset<'w>, u64)>,
    remote: Option<(RemoteOffset, u64)>,
}

impl<'w> Signal<'w> {
    /// Stores `value` in a window of this side.
    pub fn local(at: LocalOffset<'w>, value: u64) -> Self {
        Self { local: Some((at, value)), remote: None }
    }

    /// Stores `value` in a window of the peer.
    pub fn remote(at: RemoteOffset, value: u64) -> Self {
        Self { local: None, remote: Some((at, value)) }
    }

    /// Stores `value` in a window of the peer as well. A driver makes the two stores one after
    /// the other, so the first stays if the second fails.
    pub fn and_remote(self, at: RemoteOffset, value: u64) -> Self {
        Self { remote: Some((at, value)), ..self }
    }
}

impl Connection {
    /// Marks the transfers that `initiator` has started so far.
    pub fn mark(&self, initiator: Initiator) -> Result<Mark> {
        let number = self.endpoint.mark(initiator).map_err(|errno| self.failed(errno, "fence"))?;
        Ok(Mark { owner: self.identities.own, number })
    }

    /// Blocks until the marked transfers have landed.
    pub fn wait(&self, mark: Mark) -> Result<()> {
        if mark.owner != self.identities.own {
            let reason = "the mark belongs to another connection";
            return Err(Error::new(Errno::XDEV, "wait for a fence", reason));
        }
        let wait = || self.endpoint.wait(mark.number);
        rustix::io::retry_on_intr(wait).map_err(|errno| self.failed(errno, "fence"))
    }

    /// Blocks until the transfers that `initiator` has started so far have landed.
    pub fn fence(&self, initiator: Initiator) -> Result<()> {
        self.wait(self.mark(initiator)?)
    }

    /// Stores the signal's words once the transfers that `initiator` has started so far have
    /// landed. It does not block; [`Window::wait_for`](crate::Window::wait_for) does.
    pub fn signal(&self, initiator: Initiator, signal: Signal<'_>) -> Result<()> {
        let access = Access {
            verb: "signal",
            len: size_of::<u64>(),
            local: signal.local.map(|(at, _)| (at, Protection::WRITE)),
            remote: signal.remote.map(|(at, _)| (at, Protection::WRITE)),
        };
        // The drivers take multiples of 4, but then a word can straddle pages and land astray.
        access.check_alignment(size_of::<u64>())?;
        access.run(self, |local, remote| {
            let local = signal.local.map(|(_, value)| Store { offset: local, value });
            let remote = signal.remote.map(|(_, value)| Store { offset: remote, value });
            self.endpoint.signal(initiator, local, remote)
        })
    }
}
