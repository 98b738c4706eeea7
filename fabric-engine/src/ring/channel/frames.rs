//! Reads a ring, checking each mark that the peer wrote.

use std::hint::assert_unchecked;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Acquire;

use selvedge_core::provider::Span;

use super::{Channel, LEAD, LINE, RING, SHORT, WRAP, marked_len};
use crate::ring::prefetch;
use crate::wire::FrameHeader;

impl Channel {
    /// The reader's line, and the [`marked_len`] there.
    #[inline(always)]
    fn next_mark(&self) -> (*const u8, u64) {
        let word = self.mark_at(self.theirs, self.read).load(Acquire);
        (self.line(self.theirs, self.read), marked_len(word, self.read))
    }

    /// Takes the next frame if it is short, and taking it is all that the reader has to do.
    #[inline(always)]
    pub(in crate::ring) fn look(&mut self) -> Found<'_> {
        let (position, (line, len)) = (self.read, self.next_mark());
        if len > SHORT as u64 {
            return if len > u64::from(u32::MAX) { Found::Nothing } else { Found::Other };
        }
        if position >= self.calm_until {
            return Found::Other;
        }
        self.read = position + LINE as u64;
        Found::Short(ShortFrame { line, len: len as usize, ring: PhantomData })
    }

    /// The next frame, unless there is none, or space to [give back](Self::give_back) first.
    /// Its payload stays in the ring until then.
    #[inline(always)]
    pub(in crate::ring) fn next_frame(&mut self) -> Option<(FrameHeader, Span<'_>)> {
        while !self.has_space_to_give() {
            let (position, (line, len)) = (self.read, self.next_mark());
            let (len, at) = (u32::try_from(len).ok()?, position as usize % RING);
            let mut payload = line.wrapping_add(LEAD);
            if len == WRAP {
                self.read += (RING - at) as u64;
                continue;
            }
            let len = len as usize;
            let Some(size) = self.theirs.footprint(len).filter(|size| at + size <= RING) else {
                self.is_corrupt = true;
                break;
            };
            self.read += size as u64;
            if len > Channel::MAX_PAYLOAD {
                payload = self.theirs.bay(position);
            }
            // SAFETY: the frame was just checked to lie in the ring or its bay.
            return Some(unsafe { (header_at(line), Span::from_raw(payload, len)) });
        }
        None
    }
}

/// Copies a header out once, since the peer may go on changing it.
///
/// # Safety
/// The line is in a ring.
#[inline(always)]
unsafe fn header_at(line: *const u8) -> FrameHeader {
    // SAFETY: the header follows the mark in that line.
    let word = |index| unsafe { line.cast::<u64>().add(index).read_volatile() };
    FrameHeader([word(1), word(2), word(3)])
}

/// What a [`look`](Channel::look) found.
pub(in crate::ring) enum Found<'a> {
    Nothing,
    Short(ShortFrame<'a>),
    /// A mark that is left for [`next_frame`](Channel::next_frame).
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

    /// Fetches ahead, for a reader that is in a run of frames.
    #[inline(always)]
    pub fn read_on(self) {
        prefetch::read_on(self.line);
    }
}
