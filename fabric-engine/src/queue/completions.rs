//! One completion queue.

use std::task::Waker;

use selvedge_core::provider::{ExactQueue, Readiness, Slot};
use selvedge_core::{Backpressure, Completion, CompletionKind};

use crate::util::QueueKey;

pub(crate) struct Completions {
    pub(super) key: QueueKey,
    /// Its handle, and the endpoints that complete on it.
    pub(super) holders: usize,
    entries: ExactQueue<Completion>,
    size: usize,
    /// Unread room entries. They don't count, or they could crowd out the retries that they invite.
    room_entries: usize,
    failures: usize,
    is_watched: bool,
    /// It is full at so many [newer](ExactQueue::newer_len) entries.
    full_at: usize,
    /// Whether it is not watched, and has no entries but newer successes.
    is_plain: bool,
}

impl Completions {
    pub(super) fn new(key: QueueKey, size: usize) -> Self {
        let (entries, room_entries, failures, is_watched) = Default::default();
        Self {
            key,
            holders: 0,
            entries,
            size,
            room_entries,
            failures,
            is_watched,
            full_at: size,
            is_plain: true,
        }
    }

    /// Follows every change but a success's coming and a trade.
    fn review(&mut self) {
        let older = self.entries.len() - self.entries.newer_len();
        self.full_at = self.size.saturating_add(self.room_entries).saturating_sub(older);
        self.is_plain = !self.is_watched && older + self.room_entries + self.failures == 0;
    }

    /// What refuses posts, while the queue holds its size of unread entries.
    #[inline(always)]
    pub fn backpressure(&self) -> Option<Backpressure> {
        (self.entries.newer_len() >= self.full_at).then_some(Backpressure::QueueSize(self.size))
    }

    /// How many more entries it takes until then.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.full_at.saturating_sub(self.entries.newer_len())
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        !self.entries.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.is_watched
    }

    /// Its readiness, which from now on has an fd or a subscriber to keep up.
    pub(super) fn watched_readiness(&mut self) -> &mut Readiness {
        self.is_watched = true;
        self.review();
        self.readiness()
    }

    pub(super) fn readiness(&mut self) -> &mut Readiness {
        self.entries.readiness()
    }

    pub(super) fn settle(&mut self) -> Option<&Waker> {
        self.entries.settle()
    }

    #[inline(always)]
    pub(super) fn spare_slot(&mut self) -> Option<Slot<'_, Completion>> {
        if self.is_watched { None } else { self.entries.spare_slot() }
    }

    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        most: usize,
        make: impl FnMut(usize) -> Option<Completion>,
    ) -> usize {
        self.entries.fill(most, make)
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Completion) {
        self.room_entries += usize::from(entry.kind() == CompletionKind::Room);
        self.failures += usize::from(entry.error().is_some());
        self.entries.push(entry);
        self.review();
    }

    /// Takes all its entries, if they are successes, are few enough and leave no fd to change.
    #[inline(always)]
    pub fn take_plain(&mut self, out: &mut Vec<Completion>, max: usize) -> Option<usize> {
        match self.entries.newer_len() {
            _ if !self.is_plain => None,
            0 => Some(0),
            _ => self.entries.trade(out, max),
        }
    }

    #[inline(never)]
    pub fn take(&mut self, out: &mut Vec<Completion>, max: usize) -> usize {
        if !self.is_pending() {
            return 0;
        }
        let count = self.entries.take(out, max);
        if self.room_entries + self.failures > 0 {
            for entry in &out[out.len() - count..] {
                self.room_entries -= usize::from(entry.kind() == CompletionKind::Room);
                self.failures -= usize::from(entry.error().is_some());
            }
        }
        self.review();
        count
    }

    /// Takes entries up to the first failure. `None` if that is the oldest.
    pub fn take_successes(&mut self, out: &mut Vec<Completion>, max: usize) -> Option<usize> {
        let max = if self.failures == 0 { max } else { self.successes(max)? };
        Some(self.take(out, max))
    }

    #[cold]
    fn successes(&mut self, max: usize) -> Option<usize> {
        let looked_at = self.entries.iter().take(max.max(1));
        let run = looked_at.take_while(|entry| entry.error().is_none()).count();
        if (1..max).contains(&run) {
            // The reader will take a short read to mean that it may sleep.
            self.readiness().seen_idle();
        }
        (run > 0).then_some(run.min(max))
    }

    pub fn take_failure(&mut self) -> Option<Completion> {
        self.entries.iter().next()?.error()?;
        let mut taken = Vec::new();
        self.take(&mut taken, 1);
        taken.pop()
    }
}
