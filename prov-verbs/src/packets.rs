//! The registered buffers from which a transport sends what is too long to go inline.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::provider::{Arena, Chunk, Pool, Span};
use selvedge_core::{Buffer, Error, Result};

use crate::arena::registration;
use crate::sys::{Device, Segment};

/// Taken when a domain opens, so that a limit on locked memory which is too low for any use shows then.
const FIRST_BYTES: usize = 128 << 10;

struct PacketArena(Arc<Device>);

impl Arena for PacketArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        // SAFETY: the chunk drops its registration before its pages.
        let (pages, registration) = unsafe { self.0.map_local(len) }?;
        Ok(Chunk::new(pages, registration))
    }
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
    /// How many are out.
    pub lent: usize,
    pool: Pool,
    device: Arc<Device>,
}

impl Packets {
    const SMALLEST: usize = 128;
    /// Of each size. The rest go back to the pool, and from there to the system.
    const SPARE_BYTES: usize = 1 << 20;

    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let pool = Pool::new(Box::new(PacketArena(device.clone())), usize::MAX);
        drop(pool.alloc(FIRST_BYTES)?);
        Ok(Self { spare: Default::default(), lent: 0, pool, device: device.clone() })
    }

    #[cold]
    fn blank(&mut self, len: usize) -> Result<Packet> {
        let buffer = self.pool.alloc(len).or_else(|_| {
            self.spare.iter_mut().for_each(Vec::clear);
            self.pool.alloc(len)
        })?;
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
        // SAFETY: the parts fit in the room, which only this packet has.
        unsafe { Span::gather(parts, room.cast()) };
        self.lent += 1;
        packet.segment = packet.segment.part(0, len);
        Ok(packet)
    }

    /// Takes back a packet made by [`of`](Self::of), once the device has done with it.
    #[inline]
    pub fn recycle(&mut self, packet: Packet) {
        let size = packet.buffer.len();
        self.lent -= 1;
        let spare = &mut self.spare[size.ilog2() as usize];
        if spare.len() < spare.capacity() || spare.len() * size < Self::SPARE_BYTES {
            spare.push(packet);
        }
    }
}
