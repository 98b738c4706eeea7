//! Reads a ring, checking each mark that the peer wrote.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use selvedge_core::provider::Span;

use super::{Channel, LEAD, LINE, PORTION, RING, WRAP, is_mark_for};
use crate::FrameHeader;

/// The frames that wait in a [`Channel`].
pub(in crate::ring) struct Frames<'a> {
    channel: &'a mut Channel,
    ring: *mut u8,
    position: u64,
    stop: u64,
}

impl Channel {
    /// The frames that wait, until there is space to [give back](Self::give_back).
    #[inline(always)]
    pub(in crate::ring) fn frames(&mut self) -> Frames<'_> {
        Frames {
            ring: self.theirs.ring,
            position: self.read,
            stop: self.published + PORTION,
            channel: self,
        }
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = (FrameHeader, Span<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        while self.position < self.stop {
            let (position, at) = (self.position, self.position as usize % RING);
            let line = self.ring.wrapping_add(at);
            // SAFETY: positions are multiples of a line, so this word is aligned and in the ring.
            let word = unsafe { AtomicU64::from_ptr(line.cast()) }.load(Acquire);
            if !is_mark_for(word, position) {
                break;
            }
            let len = word as u32 as usize;
            let mut payload = line.wrapping_add(LEAD);
            if len <= LINE - LEAD {
                self.position += LINE as u64;
            } else if word as u32 == WRAP {
                self.position += (RING - at) as u64;
                continue;
            } else if let Some(size) =
                self.channel.theirs.footprint(len).filter(|size| at + size <= RING)
            {
                self.position += size as u64;
                if len > Channel::MAX_PAYLOAD {
                    payload = self.channel.theirs.bay(position);
                }
            } else {
                self.channel.is_corrupt = true;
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

impl Drop for Frames<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.channel.read = self.position;
    }
}
