//! Copies between the two spaces, at once or when a fence asks.
//!
//! Late ones wait in their initiator's ledger, so that the peer's fence can make them too.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::copy_file_range;
use rustix::io::{Errno, Result, retry_on_intr};
use selvedge_core::provider::Span;

use super::endpoint::write_all;
use super::space::{SCRATCH, Space};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
}

/// A transfer whose windows are held.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub direction: Direction,
    pub near: u64,
    pub far: u64,
    pub len: u64,
}

/// The two spaces, as the initiator of a transfer sees them.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub near: &'a Space,
    pub far: &'a Space,
}

fn range(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(len)
}

/// The peer can write the queue, and a copy of a stray length would fill the machine's memory.
fn checksum(words: [u64; 4]) -> u64 {
    words
        .into_iter()
        .fold(1, |sum, word| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

impl Route<'_> {
    /// Makes the copy, and releases its windows.
    pub fn land(self, job: Job) -> Result<()> {
        let outcome = self.copy(job);
        self.release(job);
        outcome
    }

    fn copy(self, job: Job) -> Result<()> {
        let ((from, mut source), (to, mut target)) = match job.direction {
            Direction::Read => ((self.far, job.far), (self.near, job.near)),
            Direction::Write => ((self.near, job.near), (self.far, job.far)),
        };
        let (mut left, mut outcome) = (job.len as usize, Ok(()));
        while left > 0 && outcome.is_ok() {
            let copy = || copy_file_range(from, Some(&mut source), to, Some(&mut target), left);
            outcome = match retry_on_intr(copy) {
                Ok(0) => Err(Errno::NXIO),
                copied => copied.map(|copied| left -= copied),
            };
        }
        outcome
    }

    fn release(self, job: Job) {
        self.near.release(range(job.near, job.len));
        self.far.release(range(job.far, job.len));
    }

    /// Keeps `job` for a fence. `bytes`, if given, are its source in place of a window.
    pub fn defer(self, mut job: Job, bytes: Option<Span<'_>>) -> Result<()> {
        let ledger = &self.near.ledger;
        let deferred = ledger.landing.with(|| {
            if ledger.late_count.load(SeqCst) >= ledger.late.len() {
                self.land_queued()?;
            }
            let index = ledger.late_count.load(SeqCst) % ledger.late.len();
            if let Some(bytes) = bytes {
                let share = (SCRATCH.end - SCRATCH.start) / ledger.late.len() as u64;
                job.near = SCRATCH.start + index as u64 * share;
                write_all(self.near, job.near, bytes)?;
            }
            let words = [job.direction as u64, job.near, job.far, job.len];
            let words = words.into_iter().chain([checksum(words)]);
            ledger.late[index].iter().zip(words).for_each(|(cell, word)| cell.store(word, SeqCst));
            ledger.late_count.store(index + 1, SeqCst);
            Ok(())
        });
        deferred.inspect_err(|_| self.release(job))
    }

    /// Lands all that the near end has deferred.
    pub fn land_late(self) -> Result<()> {
        let ledger = &self.near.ledger;
        if ledger.late_count.load(SeqCst) == 0 {
            return Ok(());
        }
        ledger.landing.with(|| self.land_queued())
    }

    fn land_queued(self) -> Result<()> {
        let ledger = &self.near.ledger;
        let mut outcome = Ok(());
        // Newest first, since DMA promises no order either.
        for (index, cells) in
            ledger.late.iter().enumerate().take(ledger.late_count.load(SeqCst)).rev()
        {
            let [words @ .., sum] = cells.each_ref().map(|cell| cell.load(SeqCst));
            if checksum(words) != sum {
                ledger.late_count.store(0, SeqCst);
                return Err(Errno::PROTO);
            }
            let [direction, near, far, len] = words;
            let is_read = direction == Direction::Read as u64;
            let direction = if is_read { Direction::Read } else { Direction::Write };
            let job = Job { direction, near, far, len };
            outcome = outcome.and(self.copy(job));
            // If this process is killed, the next may repeat a copy, but never a release.
            ledger.late_count.store(index, SeqCst);
            self.release(job);
        }
        self.near.discard(SCRATCH);
        outcome
    }
}

#[test]
fn a_queue_that_the_peer_has_overwritten_is_not_obeyed() {
    let [near, far] = [0; 2].map(|_| Space::new(crate::descriptor::OnFork::Share).unwrap());
    let route = Route { near: &near, far: &far };
    route.defer(Job { direction: Direction::Write, near: 0, far: 0, len: 1 }, None).unwrap();
    // A copy fills its target's holes, so a length like this one takes as much memory.
    near.ledger.late[0][3].store(16 << 20, SeqCst);
    assert_eq!(route.land_late(), Err(Errno::PROTO));
    assert_eq!((rustix::fs::fstat(&far).unwrap().st_blocks, route.land_late()), (0, Ok(())));
}
