//! The program's pool, registered a chunk at a time. Peers can read it in a rendezvous, and can never write it.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::provider::{Arena, Chunk, HeapArena, Mapping};
use selvedge_core::{Buffer, Error, Result};

use crate::ports::ActivePort;
use crate::sys::{Device, Network, Registration, Rights};

/// It has no device if that would make no use of the registrations.
pub(crate) struct RegisteredArena(Option<Arc<Device>>);

impl RegisteredArena {
    pub fn new(active: &ActivePort) -> Self {
        Self((active.port.network != Network::Iwarp).then(|| active.device.clone()))
    }
}

impl Arena for RegisteredArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        let mut chunk = HeapArena.grow(len)?;
        self.adopt(&mut chunk);
        Ok(chunk)
    }

    /// Buffers of a chunk that stays unregistered go as heap buffers do.
    fn adopt(&self, chunk: &mut Chunk) {
        let rights = Rights { local_write: true, remote_read: true, remote_write: false };
        let register = |pages: &Mapping| {
            // SAFETY: the chunk drops its registrations before its pages.
            let register = |device: &Arc<Device>| unsafe {
                device.register_for_rdma(pages.span(), pages.as_ptr().addr() as u64, rights)
            };
            self.0.as_ref().and_then(register).ok_or(Error::unsupported("RDMA"))
        };
        let _ = chunk.register(register);
    }
}

/// The registration of a buffer from one of this device's pools.
pub(crate) fn registration<'a>(
    buffer: &'a Buffer,
    device: &Arc<Device>,
) -> Option<&'a Registration> {
    buffer
        .site_where(|found: &Registration| Arc::ptr_eq(&found.device, device))
        .map(|site| site.registration)
}
