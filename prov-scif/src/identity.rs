//! Tells one connection from another, so that a token is refused on any but its own.

use crate::backend::{Connected, Near};
use crate::error::errno_of;
use crate::window::register_error;
use crate::{Protection, Result, Transfer};
use rustix::io::Errno;
use rustix::param::page_size;
use selvedge_core::Memory;
use selvedge_core::provider::random_u64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A random name for one end of a connection. Ports and offsets won't do: both are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity(pub u64);

/// Each end shows its identity in a window here, which leaves the stream to the program.
pub(crate) const IDENTITY_OFFSET: u64 = 0x3fff_ffff_0000_0000;

pub(crate) struct Identities {
    pub own: Identity,
    /// The peer's, or 0 until it has been read.
    peer: AtomicU64,
}

impl Identities {
    pub fn publish(endpoint: &dyn Connected) -> Result<Self> {
        let publish = || {
            let own = random_u64().map_err(|error| errno_of(&error))? | 1;
            match endpoint.register(page_size(), IDENTITY_OFFSET, Protection::READ) {
                // What the peer sent before it went can still be received.
                Err(Errno::CONNRESET) => {}
                // The window keeps its page once that is unmapped, and ends with the connection.
                registered => Memory::over(registered?, size_of::<u64>())
                    .and_then(|page| page.copy_in(0, &own.to_le_bytes()))
                    .map_err(|error| errno_of(&error))?,
            }
            Ok(Self { own: Identity(own), peer: AtomicU64::new(0) })
        };
        publish().map_err(|errno| {
            register_error(errno, page_size(), Some(IDENTITY_OFFSET), Protection::READ)
        })
    }

    pub fn is_peer(&self, endpoint: &dyn Connected, claimed: Identity) -> Result<bool, Errno> {
        if self.peer.load(Relaxed) == 0 {
            let mut word = [0; 8];
            let near = Near::ReadToMemory(word.as_mut_slice().into());
            match endpoint.transfer(near, IDENTITY_OFFSET, Transfer::USE_CPU) {
                Err(Errno::NXIO) => return Ok(false),
                read => read?,
            }
            // Merged, so that a thread which read it too early erases nothing.
            self.peer.fetch_or(u64::from_le_bytes(word), Relaxed);
        }
        Ok(self.peer.load(Relaxed) == claimed.0)
    }
}
