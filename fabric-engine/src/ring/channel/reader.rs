//! Reads a ring, checking each mark that the peer wrote.

use std::hint::assert_unchecked;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use selvedge_core::provider::Span;

use super::cursor::Cursor;
use super::{Channel, LEAD, LINE, PORTION, RING, SHORT, WRAP, is_mark_for, lead, marked_len};
use crate::ring::{Bell, prefetch};
use crate::transport::Arrivals;
use crate::wire::FrameHeader;

impl Channel {
    #[inline(always)]
    fn reader(&self) -> Cursor {
        Cursor { position: self.read, line: self.read_line }
    }

    #[inline(always)]
    fn move_reader(&mut self, to: Cursor) {
        (self.read, self.read_line) = (to.position, to.line);
    }

    fn skip(&mut self, size: usize) {
        self.read += size as u64;
        self.read_line = self.line(self.theirs, self.read);
        self.calm_down();
    }

    /// Starts to fetch what the look after the next will want, given the channel on which this side sends.
    #[inline(always)]
    pub(in crate::ring) fn look_ahead(&self, outgoing: &Self) {
        // The writer's own prefetcher takes the next line along, and this has both misses overlap.
        if outgoing.rhythm.awaits_short_answer() {
            prefetch::fetch(self.read_line.wrapping_add(LINE));
        }
    }

    /// Whether a frame waits.
    #[inline(always)]
    pub(in crate::ring) fn has_frames(&self) -> bool {
        is_mark_for(self.reader().mark(Relaxed), self.read)
    }

    /// Notes that frames have been taken.
    #[inline(always)]
    pub(in crate::ring) fn heard(&mut self) {
        // SAFETY: a channel that had frames is open.
        unsafe { &*self.ours.control }.taken.0.store(self.read, Relaxed);
        self.take_turn();
    }

    /// Notes that the peer has spoken, here or on another channel.
    #[inline(always)]
    pub(in crate::ring) fn take_turn(&mut self) {
        self.rhythm.heard(self.write_line);
    }

    /// How far this end has read.
    pub(in crate::ring) fn read(&self) -> u64 {
        self.read
    }

    /// Whether space must be [given back](Self::give_back) now. After one portion, that can wait for the next frame,
    /// whose lines have to be waited for anyway.
    #[inline(always)]
    pub(in crate::ring) fn has_space_to_give(&self) -> bool {
        let owed = self.read - self.published;
        owed >= PORTION && (owed >= 2 * PORTION || self.has_frames())
    }

    /// Starts to fetch the next frame, if that has come and lies in the ring.
    #[inline(always)]
    pub(in crate::ring) fn fetch_payload(&self) {
        let (cursor, len) = (self.reader(), self.reader().marked_len() as usize);
        if len <= Channel::MAX_PAYLOAD {
            prefetch::read_payload(cursor.line, lead(len) + len);
        }
    }

    fn calm_down(&mut self) {
        let last_line = self.read | (RING - LINE) as u64;
        self.calm_until = last_line.min(self.published + PORTION);
    }

    /// Gives drained space back. Returns how the peer must be woken, if it must.
    pub(in crate::ring) fn give_back(&mut self) -> Option<Bell> {
        self.published = self.read;
        self.calm_down();
        self.ours().consumed.0.store(self.read, Release);
        self.fence_if_across_bus();
        self.theirs().wants_space.0.must_ring()
    }

    /// Asks to be woken by the next frame. Check [`has_frames`](Self::has_frames) afterwards.
    pub(in crate::ring) fn listen_for_frames(&mut self, bell: Bell) {
        self.calm_until = 0;
        self.ours().wants_frames.0.listen(bell);
    }

    /// Withdraws that request.
    #[inline]
    pub(in crate::ring) fn stop_listening(&mut self) {
        self.calm_down();
        self.ours().wants_frames.0.ignore();
    }

    /// Takes the next frame if it is short, and taking it is all that the reader has to do.
    #[inline(always)]
    pub(in crate::ring) fn look(&mut self) -> Found<'_> {
        let (cursor, found) = (self.reader(), self.reader().look());
        if let Found::Short(_) = found {
            if cursor.position >= self.calm_until {
                return Found::Other;
            }
            self.move_reader(cursor.after(1));
        }
        found
    }

    /// Shows `take` the frames that look after look would find, and takes as many as it returns.
    #[inline(always)]
    pub(in crate::ring) fn take_run(
        &mut self,
        take: impl FnOnce(ShortFrames<'_>) -> usize,
    ) -> usize {
        let (first, most) =
            (self.reader(), self.calm_until.saturating_sub(self.read) as usize / LINE);
        let taken = take(ShortFrames { first, most, ring: PhantomData }).min(most);
        self.move_reader(first.after(taken));
        taken
    }

    /// Shows the frames that this end wrote, and that the peer never read. The peer must have ended.
    pub(in crate::ring) fn unread(&self, mut show: impl FnMut(FrameHeader, Span<'_>)) {
        let mut position = self.theirs().taken.0.load(Acquire);
        if self.written.wrapping_sub(position) > RING as u64
            || !position.is_multiple_of(LINE as u64)
        {
            return;
        }
        while position < self.written {
            let (line, at) = (self.line(self.ours, position), position as usize % RING);
            let len =
                marked_len(self.mark_at(self.ours, position).load(Relaxed), position) as usize;
            let size =
                if len == WRAP as usize { Some(RING - at) } else { self.ours.footprint(len) };
            let Some(size) = size.filter(|size| at + size <= RING) else { return };
            if len <= Channel::MAX_PAYLOAD {
                // SAFETY: the frame was just checked to lie in the ring.
                unsafe { show(header_at(line), Span::from_raw(line.add(lead(len)), len)) };
            }
            position += size as u64;
        }
    }

    /// Takes any frame, or steps over a mark that wraps. The payload stays in the ring until space is
    /// [given back](Self::give_back).
    #[inline(always)]
    pub(in crate::ring) fn take_frame(&mut self) -> Option<(FrameHeader, Span<'_>)> {
        let cursor @ Cursor { position, line } = self.reader();
        let len = cursor.marked_len();
        let (len, at) = (u32::try_from(len).ok()?, position as usize % RING);
        if len == WRAP {
            self.skip(RING - at);
            return None;
        }
        let len = len as usize;
        let Some(size) = self.theirs.footprint(len).filter(|size| at + size <= RING) else {
            self.is_corrupt = true;
            return None;
        };
        self.skip(size);
        // The look at the next mark then has no miss to wait for.
        prefetch::fetch(self.read_line);
        let is_wide = len > Channel::MAX_PAYLOAD;
        let payload =
            if is_wide { self.theirs.bay(position) } else { line.wrapping_add(lead(len)) };
        // SAFETY: the frame was just checked to lie in the ring or its bay.
        Some(unsafe { (header_at(line), Span::from_raw(payload, len)) })
    }
}

/// Copies a header out once, since the peer may go on changing it.
///
/// # Safety
/// The line is in a ring.
#[inline(always)]
unsafe fn header_at(line: *const u8) -> FrameHeader {
    // SAFETY: the header follows the mark in that line.
    let word = |index| unsafe { &*line.cast::<AtomicU64>().add(index) }.load(Relaxed);
    FrameHeader([word(1), word(2), word(3)])
}

impl Cursor {
    #[inline(always)]
    fn marked_len(self) -> u64 {
        marked_len(self.mark(Acquire), self.position)
    }

    #[inline(always)]
    fn look<'a>(self) -> Found<'a> {
        let len = self.marked_len();
        if len > SHORT as u64 {
            return if len > u64::from(u32::MAX) { Found::Nothing } else { Found::Other };
        }
        Found::Short(ShortFrame { line: self.line, len: len as usize, ring: PhantomData })
    }
}

/// The frames that look after look would take.
pub(in crate::ring) struct ShortFrames<'a> {
    first: Cursor,
    most: usize,
    ring: PhantomData<&'a [u8]>,
}

impl Arrivals for ShortFrames<'_> {
    #[inline(always)]
    fn most(&self) -> usize {
        self.most
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Option<(FrameHeader, Span<'_>)> {
        let Found::Short(frame) = (index < self.most).then(|| self.first.after(index))?.look()
        else {
            return None;
        };

        Some((frame.header(), frame.payload()))
    }
}

/// What a [`look`](Channel::look) found.
pub(in crate::ring) enum Found<'a> {
    Nothing,
    Short(ShortFrame<'a>),
    /// A mark that is left for [`take_frame`](Channel::take_frame).
    Other,
}

/// A frame that lies in one line of a ring.
#[derive(Clone, Copy)]
pub(in crate::ring) struct ShortFrame<'a> {
    line: *const u8,
    /// At most [`SHORT`].
    len: usize,
    ring: PhantomData<&'a [u8]>,
}

impl<'a> ShortFrame<'a> {
    #[inline(always)]
    pub fn header(self) -> FrameHeader {
        // SAFETY: the line is in a ring.
        unsafe { header_at(self.line) }
    }

    #[inline(always)]
    pub fn payload(self) -> Span<'a> {
        // SAFETY: the length was checked, and so few bytes lie within the line.
        unsafe {
            assert_unchecked(self.len <= SHORT);
            Span::from_raw(self.line.add(LEAD), self.len)
        }
    }
}
