//! One single-producer ring in each direction.
//!
//! A frame starts on a cache line with a mark (its position and length) and its header, so a
//! small one crosses in that one line. The reader watches the next mark, and the writer looks at
//! the reader's position only when the ring seems full. Whatever the peer wrote is untrusted.
//!
//! A wide frame's payload lies in a bay beside the ring. The frame takes up a portion of the ring,
//! and each portion has a bay. Space comes back in whole frames, so no two in flight share one.
#![allow(unsafe_code)]

mod audit;
mod frames;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

pub(super) use frames::{Found, ShortFrame};
use selvedge_core::provider::{Mapping, Span, fence_bus};
use selvedge_core::{Error, Memory, Result};

use super::doorbell::{Bell, Doorbell};
use super::prefetch::{self, Rhythm, Spoke};
use super::uncached;
use crate::wire::{Caching, Outgoing};

pub(super) const LINE: usize = 64;
const RING: usize = 64 << 10;
/// Frames end by here, and a mark that wraps follows. With the last page untouched, a link that has
/// filled both rings holds under 128 KiB.
const LAP: usize = RING - 4096 - LINE;
/// Space goes back in portions. A writer is stuck only with nearly half in use, so it always gets some.
const PORTION: u64 = (RING / Channel::PORTIONS) as u64;
const BAYS: usize = Channel::PORTIONS * Channel::MAX_WIDE_PAYLOAD;
/// Room that only answers may use: sixteen lines, and the skip at a lap's end. Otherwise other traffic
/// could hold back the answer to a message that has been received, whose receiver may make no further call.
const RESERVE: usize = 16 * LINE + (RING - LAP);
const CONTROL: usize = 4096;
/// The mark and the header.
const LEAD: usize = 32;
/// The most payload in a short frame, which takes one line.
const SHORT: usize = LINE - LEAD;
/// Frames of up to this size come in bursts, as short ones do.
const FEW_LINES: usize = 8 * LINE;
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

#[derive(Clone, Copy)]
struct Half {
    control: *const Control,
    ring: *mut u8,
    /// Null if there are none.
    bays: *mut u8,
}

impl Half {
    fn bay(self, position: u64) -> *mut u8 {
        self.bays.wrapping_add(
            (position / PORTION) as usize % Channel::PORTIONS * Channel::MAX_WIDE_PAYLOAD,
        )
    }

    /// The ring space that a frame takes, if it can be that long.
    fn footprint(self, payload_len: usize) -> Option<usize> {
        if payload_len <= Channel::MAX_PAYLOAD {
            Some((lead(payload_len) + payload_len).next_multiple_of(LINE))
        } else {
            (payload_len <= Channel::MAX_WIDE_PAYLOAD && !self.bays.is_null())
                .then_some(PORTION as usize)
        }
    }
}

/// The bytes before a payload that lies in the ring. A long one starts on a line, which copies faster.
#[inline(always)]
fn lead(payload_len: usize) -> usize {
    if (1024..=RING / 4 - LINE).contains(&payload_len) { LINE } else { LEAD }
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
    /// The line at `written`.
    write_line: *mut u8,
    /// How far this end may write, as of its last look at the reader's position.
    write_limit: u64,
    /// Where the frame that was last refused would have ended.
    wanted: u64,
    /// Before this position, a line may still hold the last lap's payload rather than its mark.
    payload_until: u64,
    /// Before this position, a short frame needs none of those checks, and no fence across a bus.
    clear_until: u64,

    rhythm: Rhythm,
    read: u64,
    /// The line at `read`.
    read_line: *mut u8,
    published: u64,
    /// Before this position, the reader has no space to give back, no request to withdraw and no lap to end.
    calm_until: u64,
    /// Whether the peer wrote something that is no frame.
    pub(super) is_corrupt: bool,
}

// SAFETY: the pointers lead into `_pages`, which any thread may use.
unsafe impl Send for Channel {}

impl Default for Channel {
    fn default() -> Self {
        static NO_MARK: AtomicU64 = AtomicU64::new(0);
        let (control, bays) = (std::ptr::null(), std::ptr::null_mut());
        let half = Half { control, ring: NO_MARK.as_ptr().cast(), bays };
        Self::over(half, half, false, Box::new(()))
    }
}

/// A mark's lower half. Being odd, it never equals fresh, zeroed memory.
#[inline(always)]
fn stamp(position: u64) -> u64 {
    u64::from((position as u32).wrapping_add(1))
}

#[inline(always)]
fn mark(position: u64, len: u32) -> u64 {
    u64::from(len) << 32 | stamp(position)
}

/// The length in the mark for this position. Any other word gives more than 32 bits.
#[inline(always)]
fn marked_len(word: u64, position: u64) -> u64 {
    (word ^ stamp(position)).rotate_left(32)
}

#[inline(always)]
fn is_mark_for(word: u64, position: u64) -> bool {
    word as u32 == stamp(position) as u32
}

impl Channel {
    /// The bytes of zeroed shared memory that a channel needs.
    pub const SIZE: usize = CONTROL + 2 * (RING + BAYS);
    /// The bytes of zeroed memory that each end needs, [where each has its own](Self::between).
    pub const END_SIZE: usize = CONTROL + RING;
    pub(super) const PORTIONS: usize = 8;
    /// The most payload in a frame: a quarter of the ring.
    pub const MAX_PAYLOAD: usize = RING / 4 - LEAD;

    /// The most payload in a wide frame, which only a channel made by [`new`](Self::new) takes.
    /// They move bulk data faster, but touch another 512 KiB.
    pub const MAX_WIDE_PAYLOAD: usize = 64 << 10;

    /// Takes one end of the channel in `pages`.
    pub fn new(pages: Mapping, side: Side) -> Result<Self> {
        if pages.size() != Self::SIZE || !pages.is_writable() {
            return Err(Error::invalid("the shared memory is not that of a channel"));
        }
        let half = |side: usize| Half {
            control: pages.as_ptr().wrapping_add(side * size_of::<Control>()).cast(),
            ring: pages.as_ptr().wrapping_add(CONTROL + side * RING),
            bays: pages.as_ptr().wrapping_add(CONTROL + 2 * RING + side * BAYS),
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
            bays: std::ptr::null_mut(),
        };
        Ok(Self::over(half(here, there), half(there, here), true, Box::new((near, far))))
    }

    /// Whether it has memory. The default one has none, finds no frame and is clear for none.
    pub(super) fn is_open(&self) -> bool {
        !self.ours.control.is_null()
    }

    fn over(ours: Half, theirs: Half, is_across_bus: bool, _pages: Box<dyn Send>) -> Self {
        let write_limit = RING as u64;
        Self {
            ours,
            theirs,
            is_across_bus,
            _pages,
            written: 0,
            write_line: ours.ring,
            write_limit,
            wanted: 0,
            payload_until: 0,
            clear_until: 0,

            rhythm: Rhythm::default(),
            read: 0,
            read_line: theirs.ring,
            published: 0,
            calm_until: 0,
            is_corrupt: false,
        }
    }

    #[inline]
    fn control(&self, side: Half) -> &Control {
        debug_assert!(self.is_open());
        // SAFETY: an open channel's blocks lie aligned in mapped pages, and any bits are valid atomics.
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

    /// Whether [`push_short`](Self::push_short) takes the frame.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, frame: &Outgoing<'_>) -> bool {
        frame.payload_len() <= SHORT && self.written < self.clear_until && !self.seems_closed()
    }

    /// Copies in a frame that the ring is clear for.
    #[inline(always)]
    pub(super) fn push_short(&mut self, frame: Outgoing<'_>) {
        debug_assert!(frame.payload_len() <= SHORT && self.written < self.clear_until);
        let (position, line) = (self.written, self.write_line);
        Self::write(line, line.wrapping_add(LEAD), frame);
        self.commit(line, position, frame.payload_len() as u32, LINE);
        self.write_line = line.wrapping_add(LINE);
        self.rhythm.spoke(Spoke::Briefly);
        self.claim_ahead(position);
    }

    #[inline(always)]
    fn claim_ahead(&self, position: u64) {
        self.rhythm.wrote(|lead| self.line(self.ours, position + (lead * LINE) as u64));
    }

    /// Copies any frame in, or returns false if the ring is too full or the peer has closed.
    ///
    /// # Panics
    /// If the payload is longer than any frame of this channel holds.
    #[inline]
    pub(super) fn push(&mut self, frame: Outgoing<'_>) -> bool {
        let len = frame.payload_len();
        let size =
            self.ours.footprint(len).expect("the frame is no larger than the transport's shape");
        let at = self.written as usize % RING;
        let skipped = if at + size > LAP { RING - at } else { 0 };
        let (position, end) =
            (self.written + skipped as u64, self.written + (skipped + size) as u64);
        let wanted = end + if frame.handling.is_answer { 0 } else { RESERVE as u64 };
        if (wanted > self.write_limit && wanted > self.refresh_limit()) || self.seems_closed() {
            self.wanted = wanted;
            return false;
        }
        if skipped > 0 {
            self.fence_if_across_bus();
            self.commit(self.line(self.ours, self.written), self.written, WRAP, skipped);
        }
        if size > LINE {
            self.payload_until = end + RING as u64;
        }
        self.vacate(end);
        let line = self.line(self.ours, position);
        let is_wide = len > Self::MAX_PAYLOAD;
        Self::write(
            line,
            if is_wide { self.ours.bay(position) } else { line.wrapping_add(lead(len)) },
            frame,
        );
        self.fence_if_across_bus();
        self.commit(line, position, len as u32, size);
        self.write_line = self.line(self.ours, end);
        if size <= FEW_LINES {
            self.rhythm.review(position);
            if self.rhythm.is_burst() {
                (position..end).step_by(LINE).for_each(|line| self.claim_ahead(line));
            }
        } else if len <= Self::MAX_PAYLOAD && !self.rhythm.awaits_answer() {
            // The next answer is likely to be as long. The reader watches its first line. The fence
            // keeps these misses from getting ahead of the mark's.
            fence(SeqCst);
            (end..end + size as u64)
                .step_by(LINE)
                .skip(1)
                .for_each(|line| prefetch::claim(self.line(self.ours, line)));
        }
        self.rhythm.spoke(match size {
            LINE => Spoke::Briefly,
            ..=FEW_LINES => Spoke::InFewLines,
            _ => Spoke::AtLength,
        });
        let lap_end = end - end % RING as u64 + LAP as u64;
        let clear = lap_end.min(self.write_limit - RESERVE as u64).min(self.rhythm.sample_end());
        self.clear_until = if self.is_across_bus || end < self.payload_until { 0 } else { clear };
        true
    }

    /// Writes all of a frame but its mark. The reader has given its lines back, and they end within the ring.
    #[inline(always)]
    fn write(line: *mut u8, payload: *mut u8, frame: Outgoing<'_>) {
        // SAFETY: the frame lies before the ring's end, or its payload in a bay, and the sources are readable.
        unsafe {
            let body = payload.add(frame.prefix.len());
            // The reader is watching the first line, and would take it back if that were written first.
            let shared = if payload == line.add(LEAD) { SHORT } else { 0 };
            let (front, back) = (frame.body.take(shared), frame.body.skip(shared));
            match frame.handling.caching {
                Caching::Usual => back.copy_to_raw(body.add(front.len())),
                Caching::Bypass => uncached::copy(back, body.add(front.len())),
            }
            for (index, word) in frame.header.0.into_iter().enumerate() {
                line.cast::<u64>().add(1 + index).write_volatile(word);
            }
            front.copy_to_raw(body);
            if !frame.prefix.is_empty() {
                Span::from(frame.prefix).copy_to_raw(payload);
            }
        }
    }

    #[inline(always)]
    fn commit(&mut self, line: *mut u8, position: u64, len: u32, size: usize) {
        // SAFETY: a line is aligned, and in the ring.
        unsafe { AtomicU64::from_ptr(line.cast()) }.store(mark(position, len), Release);
        self.written = position + size as u64;
    }

    #[inline(always)]
    fn fence_if_across_bus(&self) {
        if self.is_across_bus {
            fence_bus();
        }
    }

    fn refresh_limit(&mut self) -> u64 {
        let consumed = self.theirs().consumed.0.load(Acquire).min(self.written);
        self.write_limit = self.write_limit.max(consumed + RING as u64);
        self.write_limit
    }

    /// Makes [`has_space`](Self::has_space) ask about any frame, rather than the one last refused.
    pub(super) fn want_any_frame(&mut self) {
        self.wanted = self.written + (RING / 2 + (RING - LAP) + RESERVE) as u64;
    }

    /// Whether the frame that was last refused would now fit.
    pub(super) fn has_space(&mut self) -> bool {
        self.wanted <= self.refresh_limit() && !self.seems_closed()
    }

    /// Starts to fetch what the look after the next will want.
    #[inline(always)]
    pub(super) fn look_ahead(&self) {
        // The writer's own prefetcher takes the next line along, and this has both misses overlap.
        if self.rhythm.awaits_short_answer() {
            prefetch::fetch(self.read_line.wrapping_add(LINE));
        }
    }

    /// Whether a frame waits.
    #[inline(always)]
    pub(super) fn has_frames(&self) -> bool {
        is_mark_for(self.next_mark().load(Relaxed), self.read)
    }

    /// Notes that frames have been taken.
    #[inline(always)]
    pub(super) fn heard(&mut self) {
        self.rhythm.heard(self.write_line);
    }

    /// How far this end has read.
    pub(super) fn read(&self) -> u64 {
        self.read
    }

    /// Whether a portion has been read, after which its space must be [given back](Self::give_back).
    #[inline(always)]
    pub(super) fn has_space_to_give(&self) -> bool {
        self.read - self.published >= PORTION
    }

    fn calm_down(&mut self) {
        let last_line = self.read | (RING - LINE) as u64;
        self.calm_until = last_line.min(self.published + PORTION);
    }

    /// Gives drained space back. Returns how the peer must be woken, if it must.
    pub(super) fn give_back(&mut self) -> Option<Bell> {
        self.published = self.read;
        self.calm_down();
        self.ours().consumed.0.store(self.read, Release);
        self.fence_if_across_bus();
        self.theirs().wants_space.0.must_ring()
    }

    /// Whether [`must_wake_reader`](Self::must_wake_reader) has to be asked, after a short frame.
    #[inline(always)]
    pub(super) fn is_reader_listening(&self) -> bool {
        self.theirs().wants_frames.0.is_awaited()
    }

    /// The same, after any frame.
    #[inline(always)]
    pub(super) fn may_need_bell(&self) -> bool {
        self.is_across_bus || self.is_reader_listening()
    }

    /// How the peer must be woken for the frames pushed so far, if it must.
    #[inline]
    pub(super) fn must_wake_reader(&self) -> Option<Bell> {
        self.fence_if_across_bus();
        self.theirs().wants_frames.0.must_ring()
    }

    /// Asks to be woken by the next frame. Check [`has_frames`](Self::has_frames) afterwards.
    pub(super) fn listen_for_frames(&mut self, bell: Bell) {
        self.calm_until = 0;
        self.ours().wants_frames.0.listen(bell);
    }

    /// Withdraws that request.
    #[inline]
    pub(super) fn stop_listening(&mut self) {
        self.calm_down();
        self.ours().wants_frames.0.ignore();
    }

    /// Asks to be woken when space comes back. Check [`has_space`](Self::has_space) afterwards.
    pub(super) fn listen_for_space(&self, bell: Bell) {
        self.ours().wants_space.0.listen(bell);
        self.fence_if_across_bus();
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
