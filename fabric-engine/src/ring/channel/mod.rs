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
mod cursor;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

pub(super) use reader::{Found, ShortFrame};
use selvedge_core::provider::{Mapping, fence_bus};
use selvedge_core::{Error, Memory, Result};

use super::doorbell::Doorbell;
use super::prefetch::Rhythm;

pub(super) const LINE: usize = 64;
const RING: usize = 64 << 10;
/// Frames end by here, and a mark that wraps follows. With the last page untouched, a link that has
/// filled both rings holds under 128 KiB.
const LAP: usize = RING - 4096 - LINE;
/// Space goes back in portions, and a reader keeps less than two. A writer is stuck only with more in use, so it always gets some.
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
    /// How far it has read, to the frame. The other side looks only once this one has ended.
    taken: Apart<AtomicU64>,
    /// Whether it has taken back the buffers that it offered.
    revoked: Apart<AtomicU64>,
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
    #[inline]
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
    /// The bytes of that memory which a channel leaves to its provider.
    pub const SPARE: Range<usize> = 2 * size_of::<Control>()..CONTROL;
    pub(super) const PORTIONS: usize = 8;
    /// The most payload in a frame: a quarter of the ring.
    pub const MAX_PAYLOAD: usize = RING / 4 - LEAD;

    /// The most payload in a wide frame, which only a channel made by [`new`](Self::new) takes.
    /// They move bulk data faster, but touch another 512 KiB.
    pub const MAX_WIDE_PAYLOAD: usize = 64 << 10;

    /// Takes one end of the channel in `pages`.
    pub fn new(pages: impl Into<Arc<Mapping>>, side: Side) -> Result<Self> {
        let pages = pages.into();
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

    pub(super) fn odometer(&self) -> u64 {
        self.read().wrapping_add(self.written)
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

    #[inline(always)]
    fn fence_if_across_bus(&self) {
        if self.is_across_bus {
            fence_bus();
        }
    }

    /// Tells the peer that buffers offered to it may change from now on.
    pub(super) fn close(&self) {
        self.ours().closed.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Tells the peer the same, and goes on. It then copies no buffer of this end again.
    pub fn revoke(&self) {
        self.ours().revoked.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the peer has neither closed nor revoked, so that whatever was copied from it before this call is sound.
    pub fn are_offers_good(&self) -> bool {
        fence(SeqCst);
        !self.seems_closed() && self.theirs().revoked.0.load(Relaxed) == 0
    }

    #[inline]
    fn seems_closed(&self) -> bool {
        self.theirs().closed.0.load(Relaxed) != 0
    }
}
