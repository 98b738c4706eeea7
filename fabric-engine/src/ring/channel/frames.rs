//! Reads a ring, checking each mark that the peer wrote.

use std::sync::atomic::Ordering::Acquire;

use selvedge_core::provider::Span;

use super::{Channel, LEAD, LINE, RING, WRAP, is_mark_for};
use crate::wire::FrameHeader;

impl Channel {
    /// The next frame, unless there is none, or space to [give back](Self::give_back) first.
    /// Its payload stays in the ring until then.
    #[inline(always)]
    pub(in crate::ring) fn next_frame(&mut self) -> Option<(FrameHeader, Span<'_>)> {
        while !self.has_space_to_give() {
            let (position, line) = (self.read, self.line(self.theirs, self.read));
            let word = self.mark_at(self.theirs, position).load(Acquire);
            if !is_mark_for(word, position) {
                break;
            }
            let (len, at) = (word as u32 as usize, position as usize % RING);
            let mut payload = line.wrapping_add(LEAD);
            if len <= LINE - LEAD {
                self.read += LINE as u64;
            } else if word as u32 == WRAP {
                self.read += (RING - at) as u64;
                continue;
            } else if let Some(size) = self.theirs.footprint(len).filter(|size| at + size <= RING) {
                self.read += size as u64;
                if len > Channel::MAX_PAYLOAD {
                    payload = self.theirs.bay(position);
                }
            } else {
                self.is_corrupt = true;
                break;
            }
            // SAFETY: the frame was just checked to lie in the ring or its bay. Its header is copied once.
            return Some(unsafe {
                let word = |index| line.cast::<u64>().add(index).read_volatile();
                (FrameHeader([word(1), word(2), word(3)]), Span::from_raw(payload, len))
            });
        }
        None
    }
}
