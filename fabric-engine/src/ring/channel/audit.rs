//! Tells a peer that has overwritten the channel from one that is only quiet.
//!
//! Garbage is seldom a mark, so a reader that only watched for the next one would wait for ever.
//! The writer therefore leaves the word after each frame vacant, and anything else there is damage.

use std::sync::atomic::Ordering::Relaxed;

use super::{Channel, RING, is_mark_for};

/// Whether `word` is fresh memory, or the mark that the last lap left at this position.
#[inline(always)]
fn is_vacant(word: u64, position: u64) -> bool {
    word == 0 || is_mark_for(word, position.wrapping_sub(RING as u64))
}

impl Channel {
    /// Clears old payload from where the reader looks next. A frame that is unread there stays,
    /// since it is the last lap's.
    #[inline(always)]
    pub(super) fn vacate(&self, next: u64) {
        let word = self.mark_at(self.ours, next);
        if !is_vacant(word.load(Relaxed), next) {
            word.store(0, Relaxed);
        }
    }

    /// Whether neither a frame nor garbage waits.
    pub(in crate::ring) fn is_quiet(&self) -> bool {
        is_vacant(self.mark_at(self.theirs, self.read).load(Relaxed), self.read)
    }

    /// Checks the words that this end waits on. Returns whether the channel is corrupt.
    pub(in crate::ring) fn audit(&mut self) -> bool {
        let next = self.mark_at(self.theirs, self.read).load(Relaxed);
        let consumed = self.theirs().consumed.0.load(Relaxed);
        let is_sound = (is_vacant(next, self.read) || is_mark_for(next, self.read))
            && (self.write_limit - RING as u64..=self.written).contains(&consumed)
            && self.theirs().closed.0.load(Relaxed) <= 1;
        self.is_corrupt |= !is_sound;
        self.is_corrupt
    }
}
