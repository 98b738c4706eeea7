//! Registered pools, and the receive buffers that are cut from them.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::provider::{Arena, Chunk, Mapping, Pool, Span};
use selvedge_core::{Buffer, Error, Result};

use crate::sys::{Device, Receives, Registration, Rights, Segment, WorkCompletion};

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

    fn register(&self, pages: &Mapping) -> Result<Registration> {
        let rights =
            Rights { local_write: true, remote_read: self.remote_read, remote_write: false };
        // SAFETY: both callers give it to the pages' chunk, which drops its registrations before its pages.
        unsafe { self.device.register(pages.span(), pages.as_ptr().addr() as u64, rights) }
    }
}

impl Arena for RegisteredArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        let pages = Mapping::anonymous(len)?;
        let registration = self.register(&pages)?;
        Ok(Chunk::new(pages, registration))
    }

    fn adopt(&self, chunk: &mut Chunk) {
        if let Err(error) = chunk.register(|pages| self.register(pages)) {
            tracing::warn!(%error, "some pool buffers will be registered for each transfer");
        }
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

/// A transport's own buffer.
pub(crate) struct Packet {
    buffer: Buffer,
    /// The part that is in use.
    pub segment: Segment,
}

/// Where a transport's own buffers come from.
pub(crate) struct Packets {
    /// Packets whose sends have completed, by the logarithm of their size. They skip the pool's lock.
    spare: [Vec<Packet>; u32::BITS as usize],
    pool: Pool,
    device: Arc<Device>,
}

impl Packets {
    const SMALLEST: usize = 128;
    /// Of each size. The rest go back to the pool, and from there to the system.
    const SPARE_BYTES: usize = 1 << 20;

    pub fn new(device: &Arc<Device>) -> Self {
        let arena = RegisteredArena { device: device.clone(), remote_read: false };
        let pool = Pool::new(Box::new(arena), usize::MAX);
        Self { spare: Default::default(), pool, device: device.clone() }
    }

    #[cold]
    fn blank(&self, len: usize) -> Result<Packet> {
        let buffer = self.pool.alloc(len)?;
        let key = registration(&buffer, &self.device)
            .ok_or(Error::invalid("a packet is not registered"))?
            .local_key;
        Ok(Packet { segment: Segment::new(buffer.span_at(0), key), buffer })
    }

    /// A packet that holds `parts`, one after another.
    #[inline(always)]
    pub fn of<const N: usize>(&mut self, parts: [Span<'_>; N]) -> Result<Packet> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let size = len.max(Self::SMALLEST).next_power_of_two();
        let mut packet = match self.spare[size.ilog2() as usize].pop() {
            Some(packet) => packet,
            None => self.blank(size)?,
        };
        let room = packet.buffer.room_at(0);
        assert!(len <= room.len());
        let mut to = room.cast::<u8>();
        for part in parts {
            // SAFETY: the parts fit in the room, which only this packet has.
            unsafe { part.copy_to_raw(to) };
            to = to.wrapping_add(part.len());
        }
        packet.segment = packet.segment.part(0, len);
        Ok(packet)
    }

    /// Takes back a packet made by [`of`](Self::of), once the device has done with it.
    #[inline]
    pub fn recycle(&mut self, packet: Packet) {
        let size = packet.buffer.len();
        let spare = &mut self.spare[size.ilog2() as usize];
        if spare.len() < spare.capacity() || spare.len() * size < Self::SPARE_BYTES {
            spare.push(packet);
        }
    }
}

/// Receive buffers, each of which is with the device, or spent and about to go back.
#[derive(Default)]
pub(crate) struct Inbox {
    packets: Vec<Packet>,
    pub spent: Receives,
}

impl Inbox {
    /// Sets the work ids of receives apart from those of sends.
    const MARK: u64 = 1 << 63;
    /// So many spent buffers may wait, to go back with one doorbell.
    pub const SLACK: usize = 15;

    pub fn grow_to(&mut self, count: usize, len: usize, packets: &Packets) -> Result<()> {
        while self.packets.len() < count {
            let packet = packets.blank(len)?;
            self.spent.push(Self::MARK + self.packets.len() as u64, packet.segment);
            self.packets.push(packet);
        }
        Ok(())
    }

    /// Returns whether `done` is a receive, and if so counts its buffer as spent.
    #[inline]
    pub fn spend(&mut self, done: &WorkCompletion) -> bool {
        let Some(index) = done.wr_id.checked_sub(Self::MARK) else { return false };
        self.spent.push(done.wr_id, self.packets[index as usize].segment);
        true
    }

    /// What a receive brought. It is there until the spent buffers are posted again.
    #[inline]
    pub fn bytes(&self, done: &WorkCompletion) -> Span<'_> {
        let packet = &self.packets[(done.wr_id - Self::MARK) as usize];
        packet.buffer.span_at(0).take(done.byte_len as usize)
    }

    /// Whether the spent buffers must go back now. A shallow queue can spare only a few.
    pub fn is_due(&self) -> bool {
        self.spent.len() > Self::SLACK.min(self.packets.len() / 4)
    }
}
