//! Registered pools, and the receive buffers that are cut from them.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::provider::{Arena, Chunk, Mapping, Pool, Span};
use selvedge_core::{Buffer, Error, Result};

use crate::sys::{Device, Registration, Rights, Segment};

/// Pool memory, registered a chunk at a time. Peers can never write it.
pub(crate) struct RegisteredArena {
    device: Arc<Device>,
    remote_read: bool,
}

impl RegisteredArena {
    /// For the program's buffers, which peers read in a rendezvous.
    pub fn readable(device: &Arc<Device>) -> Self {
        Self { device: device.clone(), remote_read: true }
    }
}

impl Arena for RegisteredArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        let (pages, rights) = (
            Mapping::anonymous(len)?,
            Rights { local_write: true, remote_read: self.remote_read, remote_write: false },
        );
        // SAFETY: a chunk drops its registration before its pages.
        let registration =
            unsafe { self.device.register(pages.span(), pages.as_ptr().addr() as u64, rights) }?;
        Ok(Chunk::new(pages, registration))
    }
}

/// The registration of a buffer from one of this device's pools.
pub(crate) fn registration<'a>(
    buffer: &'a Buffer,
    device: &Arc<Device>,
) -> Option<&'a Registration> {
    buffer
        .site::<Registration>()
        .map(|site| site.registration)
        .filter(|found| Arc::ptr_eq(&found.device, device))
}

/// A transport's own buffer.
pub(crate) struct Packet {
    pub buffer: Buffer,
    pub segment: Segment,
}

/// Where a transport's own buffers come from.
pub(crate) struct Packets {
    pool: Pool,
    device: Arc<Device>,
}

impl Packets {
    pub fn new(device: &Arc<Device>) -> Self {
        let arena = RegisteredArena { device: device.clone(), remote_read: false };
        Self { pool: Pool::new(Box::new(arena), usize::MAX), device: device.clone() }
    }

    pub fn blank(&self, len: usize) -> Result<Packet> {
        let buffer = self.pool.alloc(len)?;
        let key = registration(&buffer, &self.device)
            .ok_or(Error::invalid("a packet is not registered"))?
            .local_key;
        Ok(Packet { segment: Segment::new(buffer.span_at(0), key), buffer })
    }

    /// A packet that holds `parts`, one after another.
    pub fn of(&self, parts: &[Span<'_>]) -> Result<Packet> {
        let (mut packet, mut at) = (self.blank(parts.iter().map(|part| part.len()).sum())?, 0);
        for part in parts {
            packet.buffer.write_at(at, *part);
            at += part.len();
        }
        Ok(packet)
    }
}

/// Receive buffers, each of which is with the device, or spent and about to go back.
#[derive(Default)]
pub(crate) struct Inbox {
    packets: Vec<Packet>,
    spent: Vec<usize>,
}

impl Inbox {
    /// Sets the work ids of receives apart from those of sends.
    const MARK: u64 = 1 << 63;

    pub fn grow_to(&mut self, count: usize, len: usize, packets: &Packets) -> Result<()> {
        while self.packets.len() < count {
            self.packets.push(packets.blank(len)?);
            self.spent.push(self.packets.len() - 1);
        }
        Ok(())
    }

    /// The buffer of a completed receive; `None` if `id` is that of a send.
    pub fn spend(&mut self, id: u64) -> Option<Span<'_>> {
        let index = id.checked_sub(Self::MARK)? as usize;
        self.spent.push(index);
        Some(self.packets[index].buffer.span_at(0))
    }

    /// The receives to post again.
    pub fn refills(&mut self) -> impl Iterator<Item = (u64, Segment)> {
        self.spent.drain(..).map(|index| (Self::MARK + index as u64, self.packets[index].segment))
    }
}
