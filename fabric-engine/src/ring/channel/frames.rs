//! Reads a ring, checking each mark that the peer wrote.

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

    /// The next frame if it is short, and taking it is all that the reader has to do.
    #[inline(always)]
    pub(in crate::ring) fn next_short_frame(&mut self) -> Option<Frame<'_>> {
        let (position, (line, len)) = (self.read, self.next_mark());
        (len <= SHORT as u64 && position < self.calm_until).then(|| {
            self.read = position + LINE as u64;
            // SAFETY: so few bytes lie within the line.
            Frame { line, payload: unsafe { Span::from_raw(line.add(LEAD), len as usize) } }
        })
    }

    /// The next frame, unless there is none, or space to [give back](Self::give_back) first.
    /// Its payload stays in the ring until then.
    #[inline(always)]
    pub(in crate::ring) fn next_frame(&mut self) -> Option<Frame<'_>> {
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
            return Some(Frame { line, payload: unsafe { Span::from_raw(payload, len) } });
        }
        None
    }
}

/// A frame in a ring.
#[derive(Clone, Copy)]
pub(in crate::ring) struct Frame<'a> {
    line: *const u8,
    pub payload: Span<'a>,
}

impl Frame<'_> {
    /// A copy of its header, which the peer may go on changing.
    #[inline(always)]
    pub fn header(self) -> FrameHeader {
        // SAFETY: the header follows the mark in the frame's first line.
        let word = |index| unsafe { self.line.cast::<u64>().add(index).read_volatile() };
        FrameHeader([word(1), word(2), word(3)])
    }

    /// Fetches ahead, for a reader that is in a run of frames.
    #[inline(always)]
    pub fn read_on(self) {
        prefetch::read_on(self.line);
    }
}
