//! Moves a ring's cache lines between the cores early, while there is other work to do.
//!
//! A line that the writer has claimed costs the reader a miss to look at, so the writer claims
//! only those that the rhythm of its traffic says it is about to fill.
#![allow(unsafe_code)]

use std::mem;
use std::time::{Duration, Instant};

use super::channel::LINE;

/// Lines ahead of a writer in a burst of short frames. It claims each twice, since a reader that is close
/// behind may have taken it back. For the same reason, a reader asks for no line ahead of such a frame.
pub(super) const SHORT_LEADS: [usize; 2] = [6, 2];
/// The same for frames of a few lines, which go by faster.
pub(super) const LONGER_LEADS: [usize; 2] = [16, 4];
/// Lines of a long frame that the reader asks for before it knows where they go. More only queue up.
const PAYLOAD_LEAD: usize = 64;
/// A longer copy overwrites whole lines without fetching them, so claims would only be in its way.
const MOST_CLAIMED: usize = (6 << 10) / LINE;
/// Lines between looks at the clock.
const SAMPLE: u64 = 256;
/// A burst writes a sample within this time.
const SAMPLE_TIME: Duration = Duration::from_micros(128);

/// Who spoke last on a channel.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Spoke {
    /// This side, in one line.
    Briefly,
    InFewLines,
    AtLength,
    #[default]
    Peer,
}

#[derive(Default)]
pub(super) struct Rhythm {
    /// Whether many frames are going out in a row. The fence after each would wait for its line.
    is_burst: bool,
    /// How often the peer was heard from during this sample.
    turns: u64,
    sample_start: Option<Instant>,
    /// The position at which this sample ends.
    sample_end: u64,
    last: Spoke,
    /// The lines that the next answer is likely to take.
    expected_lines: u8,
    /// The looks that have found nothing since the last answer went, and the one at which its successor's lines are claimed.
    looks: u8,
    claim_at: u8,
    /// The running mean of such looks between answers, in sixteenths.
    usual_wait: u16,
}

impl Rhythm {
    /// Frames have come. Where the sides take turns, the next frame's line comes over while the program
    /// makes it. Claimed any sooner, or for a longer frame, the reader has taken it back by then.
    #[inline(always)]
    pub fn heard(&mut self, next_line: *mut u8) {
        if self.last == Spoke::Briefly {
            claim(next_line);
        }
        self.turns += 1;
        self.last = Spoke::Peer;
    }

    /// Whether this side spoke last, so that a lone frame is likely to come.
    #[inline(always)]
    pub fn awaits_answer(&self) -> bool {
        self.last != Spoke::Peer
    }

    #[inline(always)]
    pub fn awaits_short_answer(&self) -> bool {
        matches!(self.last, Spoke::Briefly | Spoke::InFewLines)
    }

    #[inline(always)]
    pub fn spoke(&mut self, how: Spoke) {
        self.last = how;
    }

    /// An answer of so many lines has gone, and the next is likely to be as long. Claiming those lines
    /// now would hold up the reader's fetches, which are over by two thirds of the usual wait.
    #[inline(always)]
    pub fn expect(&mut self, lines: usize) {
        if lines <= MOST_CLAIMED {
            let waited = u16::from(mem::take(&mut self.looks));
            self.usual_wait = (7 * self.usual_wait + 16 * waited) / 8;
            (self.expected_lines, self.claim_at) =
                (lines as u8, (self.usual_wait / 24).max(1) as u8);
        }
    }

    /// Counts a look that found nothing. Returns how many lines are due to be claimed.
    #[inline(always)]
    pub fn idle(&mut self) -> Option<usize> {
        self.looks = self.looks.checked_add(1)?;
        (self.looks == self.claim_at).then_some(self.expected_lines.into())
    }

    /// The leads end within the ring, since no frame lies in its last page.
    #[inline(always)]
    pub fn wrote(&self, line: *mut u8, leads: [usize; 2]) {
        if self.is_burst {
            leads.into_iter().for_each(|lead| claim(line.wrapping_add(lead * LINE)));
        }
    }

    pub fn is_burst(&self) -> bool {
        self.is_burst
    }

    pub fn sample_end(&self) -> u64 {
        self.sample_end
    }

    /// Judges the sample, if the writer has come to its end.
    #[inline]
    pub fn review(&mut self, position: u64) {
        if position < self.sample_end {
            return;
        }
        self.sample_end = position + SAMPLE * LINE as u64;
        let now = (mem::take(&mut self.turns) < SAMPLE / 2).then(Instant::now);
        let start = mem::replace(&mut self.sample_start, now);
        self.is_burst = now.zip(start).is_some_and(|(now, start)| now - start < SAMPLE_TIME);
    }
}

#[inline(always)]
pub(super) fn claim(line: *mut u8) {
    // SAFETY: a prefetch changes no memory, and faults on no address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
    let _ = line;
}

#[inline(always)]
pub(super) fn fetch(line: *const u8) {
    // SAFETY: as in `claim`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
    }
    let _ = line;
}

/// Fetches the start of a frame of `size` bytes at `line`, while its header is dealt with.
#[inline(always)]
pub(super) fn read_payload(line: *const u8, size: usize) {
    // A constant number of lines takes one instruction each.
    const AT_ONCE: usize = 16;
    let (mut next, end) = (1, size.div_ceil(LINE).min(1 + PAYLOAD_LEAD));
    while next + AT_ONCE <= end {
        (0..AT_ONCE).for_each(|index| fetch(line.wrapping_add((next + index) * LINE)));
        next += AT_ONCE;
    }
    (next..end).for_each(|index| fetch(line.wrapping_add(index * LINE)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_claimed_once_and_late_in_the_usual_wait() {
        let mut rhythm = Rhythm::default();
        for (wait, due) in [(30, 20), (150, 100), (100_000, 170), (6, 4)] {
            let mut claims = Vec::new();
            for _ in 0..100 {
                rhythm.expect(65);
                claims = (1..=wait).filter(|_| rhythm.idle() == Some(65)).collect();
            }
            assert!(
                matches!(claims[..], [at] if u32::abs_diff(at, due) <= 1),
                "{claims:?} of {wait}"
            );
        }
    }
}
