//! What an iWARP link reads from its peer, to learn that its sends have arrived.
//!
//! There, a send or a write completes once TCP has it, and only a read waits for the peer. An empty one would do, but
//! the `siw` driver of Linux 6.1 can answer that with the length of an earlier send.

use std::sync::Arc;

use selvedge_core::Result;
use selvedge_core::provider::Mapping;

use crate::sys::{Action, Device, Registration, Request, Rights, Segment};

/// One byte that means nothing. Peers read it, and this side reads theirs into it.
pub(super) struct Beacon {
    // Declared first, so that the device forgets the page before it is unmapped.
    registration: Registration,
    page: Mapping,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub address: u64,
    pub key: u32,
}

/// A read of a peer's beacon.
#[derive(Clone, Copy)]
pub(super) struct Ping {
    theirs: Place,
    sink: Segment,
}

impl Beacon {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // On iWARP, a read's answer is written by the peer.
        let (page, rights) = (
            Mapping::anonymous(1)?,
            Rights { local_write: true, remote_read: true, remote_write: true },
        );
        // SAFETY: the registration is dropped first, and the page is used for nothing else.
        let registration =
            unsafe { device.register(page.span().take(1), page.as_ptr().addr() as u64, rights) }?;
        Ok(Self { registration, page })
    }

    pub fn place(&self) -> Place {
        Place { address: self.page.as_ptr().addr() as u64, key: self.registration.remote_key }
    }

    pub fn ping(&self, theirs: Place) -> Ping {
        Ping { theirs, sink: Segment::new(self.page.span().take(1), self.registration.local_key) }
    }
}

impl Ping {
    pub fn request(self) -> Request<'static> {
        Request {
            action: Action::Read { address: self.theirs.address, key: self.theirs.key },
            bytes: Some(self.sink),
        }
    }
}
