//! One single-producer ring in each direction.
//!
//! A frame starts on a cache line with a mark (its position and length) and its header, so a
//! small one crosses in that one line. The reader watches the next mark, and the writer looks at
//! the reader's position only when the ring seems full. Whatever the peer wrote is untrusted.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use selvedge_core::provider::{Mapping, Span};
use selvedge_core::{Error, Memory, Result};

use crate::doorbell::Doorbell;
use crate::{FrameHeader, Outgoing};

const LINE: usize = 64;
const RING: usize = 64 << 10;
const CONTROL: usize = 4096;
/// The mark and the header.
const LEAD: usize = 32;
/// The length of a mark that sends the reader back to the ring's start.
const WRAP: u32 = u32::MAX;

/// Kept on cache lines of its own, even where lines are fetched in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

/// What one side writes for the other to see.
#[repr(C)]
struct Control {
    consumed: Apart<AtomicU64>,
    wants_frames: Apart<Doorbell>,
    wants_space: Apart<Doorbell>,
    closed: Apart<AtomicU64>,
}

/// Which end of a [`Channel`] this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The one that made the pages.
    Connector,
    /// The one that was given them.
    Acceptor,
}

/// The peer wrote something that is no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

#[derive(Clone, Copy)]
struct Half {
    control: *const Control,
    ring: *mut u8,
}

/// One end of a pair of rings.
pub struct Channel {
    /// What this end writes, and what the peer does.
    ours: Half,
    theirs: Half,
    /// Whether stores to the peer may be combined, and so arrive out of order.
    is_across_bus: bool,
    _pages: Box<dyn Send>,
    written: u64,
    /// How far this end may write, as of its last look at the reader's position.
    write_limit: u64,
    read: u64,
    published: u64,
}

// SAFETY: the pointers lead into `_pages`, which any thread may use.
unsafe impl Send for Channel {}

#[inline]
fn mark(position: u64, len: u32) -> u64 {
    // The top bit keeps a mark from ever equalling fresh, zeroed memory.
    ((position / LINE as u64) | (1 << 31)) << 32 | u64::from(len)
}

#[inline]
fn is_mark_for(word: u64, position: u64) -> bool {
    word >> 32 == mark(position, 0) >> 32
}

#[inline]
fn footprint(payload_len: usize) -> usize {
    (LEAD + payload_len + LINE - 1) & !(LINE - 1)
}

impl Channel {
    /// The bytes of zeroed shared memory that a channel needs.
    pub const SIZE: usize = CONTROL + 2 * RING;
    /// The bytes of zeroed memory that each end needs, [where each has its own](Self::between).
    pub const END_SIZE: usize = CONTROL + RING;
    /// The most payload in a frame: a quarter of the ring.
    pub const MAX_PAYLOAD: usize = RING / 4 - LEAD;

    /// Takes one end of the channel in `pages`.
    pub fn new(pages: Mapping, side: Side) -> Result<Self> {
        if pages.size() != Self::SIZE || !pages.is_writable() {
            return Err(Error::invalid("the shared memory is not that of a channel"));
        }
        let half = |side: usize| Half {
            control: pages.as_ptr().wrapping_add(side * size_of::<Control>()).cast(),
            ring: pages.as_ptr().wrapping_add(CONTROL + side * RING),
        };
        Ok(Self::over(half(side as usize), half(side as usize ^ 1), false, Box::new(pages)))
    }

    /// Takes one end of a channel across a bus: `near` is this end's memory, and `far` the peer's.
    ///
    /// Each end polls its own memory, and keeps its flags there. The look at the peer's flag that
    /// follows a frame is then a read across the bus, which can't overtake the frame.
    pub fn between(near: Memory, far: Memory) -> Result<Self> {
        let start = |memory: &Memory| Ok(memory.span(0, Self::END_SIZE)?.as_ptr().cast_mut());
        let (here, there): (Result<_>, Result<_>) = (start(&near), start(&far));
        let (here, there) = (here?, there?);
        if !(here.addr() | there.addr()).is_multiple_of(align_of::<Control>()) {
            return Err(Error::invalid("a channel's memory must start on a page"));
        }
        let half = |writer: *mut u8, reader: *mut u8| Half {
            control: writer.cast(),
            ring: reader.wrapping_add(CONTROL),
        };
        Ok(Self::over(half(here, there), half(there, here), true, Box::new((near, far))))
    }

    fn over(ours: Half, theirs: Half, is_across_bus: bool, _pages: Box<dyn Send>) -> Self {
        let write_limit = RING as u64;
        Self { ours, theirs, is_across_bus, _pages, written: 0, write_limit, read: 0, published: 0 }
    }

    #[inline]
    fn control(&self, side: Half) -> &Control {
        // SAFETY: both blocks lie aligned in mapped pages, and any bits are valid atomics.
        unsafe { &*side.control }
    }

    #[inline]
    fn ours(&self) -> &Control {
        self.control(self.ours)
    }

    #[inline]
    fn theirs(&self) -> &Control {
        self.control(self.theirs)
    }

    /// The line at `position` in the ring that `side` writes.
    #[inline]
    fn line(&self, side: Half, position: u64) -> *mut u8 {
        side.ring.wrapping_add(position as usize % RING)
    }

    #[inline]
    fn mark_at(&self, side: Half, position: u64) -> &AtomicU64 {
        // SAFETY: positions are multiples of a line, so this word is aligned and in the ring.
        unsafe { AtomicU64::from_ptr(self.line(side, position).cast()) }
    }

    /// Copies a frame in, or returns false if the ring is too full or the peer has closed.
    ///
    /// # Panics
    /// If the payload is longer than [`Self::MAX_PAYLOAD`].
    #[inline(always)]
    pub(super) fn push(&mut self, frame: Outgoing<'_>) -> bool {
        let len = frame.payload_len();
        assert!(len <= Self::MAX_PAYLOAD, "the frame is larger than the transport's shape");
        let (size, to_end) = (footprint(len), RING - self.written as usize % RING);
        let skipped = if size > to_end { to_end } else { 0 };
        let end = self.written + (skipped + size) as u64;
        if (end > self.write_limit && end > self.refresh_limit()) || self.seems_closed() {
            return false;
        }
        if skipped > 0 {
            self.commit(WRAP, skipped);
        }
        let line = self.line(self.ours, self.written);
        // SAFETY: the frame's lines lie before the ring's end, and the sources are readable.
        unsafe {
            let payload = line.add(LEAD);
            ptr::copy_nonoverlapping(frame.prefix.as_ptr(), payload, frame.prefix.len());
            frame.body.copy_to_raw(payload.add(frame.prefix.len()));
            for (index, word) in frame.header.0.into_iter().enumerate() {
                line.cast::<u64>().add(1 + index).write_volatile(word);
            }
        }
        self.commit(len as u32, size);
        true
    }

    #[inline(always)]
    fn commit(&mut self, len: u32, size: usize) {
        let next = self.written + size as u64;
        // Old payload where the reader looks next could pass for a mark.
        let following = self.mark_at(self.ours, next);
        if is_mark_for(following.load(Relaxed), next) {
            following.store(0, Relaxed);
        }
        if self.is_across_bus {
            fence(SeqCst);
        }
        self.mark_at(self.ours, self.written).store(mark(self.written, len), Release);
        self.written = next;
    }

    fn refresh_limit(&mut self) -> u64 {
        self.write_limit = self.theirs().consumed.0.load(Acquire).min(self.written) + RING as u64;
        self.write_limit
    }

    /// Whether any frame would now fit.
    pub(super) fn has_space(&mut self) -> bool {
        self.written + RING as u64 / 2 <= self.refresh_limit() && !self.seems_closed()
    }

    /// Whether a frame waits.
    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        is_mark_for(self.mark_at(self.theirs, self.read).load(Relaxed), self.read)
    }

    /// Gives `take` the frames that wait, up to one ring's worth.
    #[inline]
    pub(super) fn drain(
        &mut self,
        mut take: impl FnMut(FrameHeader, Span<'_>),
    ) -> Result<(), Corrupt> {
        let stop = self.read + RING as u64;
        while self.read < stop {
            let word = self.mark_at(self.theirs, self.read).load(Acquire);
            if !is_mark_for(word, self.read) {
                break;
            }
            let (len, to_end) = (word as u32 as usize, RING - self.read as usize % RING);
            if word as u32 == WRAP {
                self.read += to_end as u64;
                continue;
            }
            if len > Self::MAX_PAYLOAD || footprint(len) > to_end {
                return Err(Corrupt);
            }
            let line = self.line(self.theirs, self.read);
            // SAFETY: the frame was just checked to lie in the ring. Its header is copied once.
            let (header, payload) = unsafe {
                let word = |index| line.cast::<u64>().add(index).read_volatile();
                (FrameHeader([word(1), word(2), word(3)]), Span::from_raw(line.add(LEAD), len))
            };

            take(header, payload);

            self.read += footprint(len) as u64;
        }
        Ok(())
    }

    /// Gives drained space back, a quarter of the ring at a time. A writer is stuck only with
    /// over half in use, so it always gets some. Returns whether the peer must be woken.
    #[inline]
    pub(super) fn give_back(&mut self) -> bool {
        if self.read - self.published < RING as u64 / 4 {
            return false;
        }
        self.published = self.read;
        self.ours().consumed.0.store(self.read, Release);
        self.theirs().wants_space.0.must_ring()
    }

    /// Whether the peer must be woken for the frames pushed so far.
    #[inline]
    pub(super) fn must_wake_reader(&self) -> bool {
        self.theirs().wants_frames.0.must_ring()
    }

    /// Asks to be woken by the next frame. Check [`has_frames`](Self::has_frames) afterwards.
    pub(super) fn listen_for_frames(&self) {
        self.ours().wants_frames.0.listen();
    }

    /// Withdraws that request.
    pub(super) fn stop_listening(&self) {
        self.ours().wants_frames.0.ignore();
    }

    /// Asks to be woken when space comes back. Check [`has_space`](Self::has_space) afterwards.
    pub(super) fn listen_for_space(&self) {
        self.ours().wants_space.0.listen();
    }

    /// Tells the peer that buffers offered to it may change from now on.
    pub(super) fn close(&self) {
        self.ours().closed.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the peer has closed. If not, whatever was copied from it before this call is sound.
    pub fn is_peer_closed(&self) -> bool {
        fence(SeqCst);
        self.seems_closed()
    }

    #[inline]
    fn seems_closed(&self) -> bool {
        self.theirs().closed.0.load(Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Channel, Channel) {
        let (pages, fd) = Mapping::share("test", Channel::SIZE, true).unwrap();
        let other = Channel::new(Mapping::attach(fd, true).unwrap(), Side::Acceptor).unwrap();
        (Channel::new(pages, Side::Connector).unwrap(), other)
    }

    fn push(channel: &mut Channel, number: u64, body: &[u8]) -> bool {
        channel.push(Outgoing { header: FrameHeader([number; 3]), prefix: &[], body: body.into() })
    }

    fn drain(channel: &mut Channel) -> Vec<(u64, Vec<u8>)> {
        let mut frames = Vec::new();
        channel.drain(|header, payload| frames.push((header.0[2], payload.to_vec()))).unwrap();
        channel.give_back();
        frames
    }

    #[test]
    fn frames_of_any_size_cross_in_order_and_a_full_ring_recovers() {
        let (mut writer, mut reader) = pair();
        let mut sent = Vec::new();
        for number in 0..2000 {
            let body = vec![number as u8; number as usize * 7919 % (Channel::MAX_PAYLOAD + 1)];
            if !push(&mut writer, number, &body) {
                assert!(!writer.has_space());
                assert!(drain(&mut reader) == std::mem::take(&mut sent));
                assert!(writer.has_space() && push(&mut writer, number, &body));
            }
            sent.push((number, body));
        }
    }

    #[test]
    fn old_payload_is_never_taken_for_a_mark() {
        let (mut writer, mut reader) = pair();
        let mut forged = [0; LINE];
        forged[LINE - LEAD..][..8].copy_from_slice(&mark((RING + LINE) as u64, 0).to_ne_bytes());
        assert!(push(&mut writer, 0, &forged));
        assert_eq!(drain(&mut reader).len(), 1);
        for number in 0..(RING / LINE) as u64 {
            assert!(push(&mut writer, number, &[]));
            assert_eq!(drain(&mut reader), [(number, vec![])]);
        }
    }

    #[test]
    fn an_impossible_length_is_corruption() {
        let (writer, mut reader) = pair();
        writer.mark_at(writer.ours, 0).store(mark(0, RING as u32), Release);
        assert_eq!(reader.drain(|_, _| unreachable!()), Err(Corrupt));
    }
}
