//! One completion queue.

use selvedge_core::provider::{ExactQueue, Readiness, Slot};
use selvedge_core::{Backpressure, Completion, CompletionKind, Result, WaitFd};

pub(crate) struct Completions {
    entries: ExactQueue<Completion>,
    size: usize,
    /// It is full at so many entries. Room entries raise it, or they could crowd out the retries
    /// that they invite.
    limit: usize,
    /// Unread entries that are failures or room entries.
    irregular: usize,
    has_fd: bool,
}

impl Completions {
    pub(super) fn new(size: usize) -> Self {
        let limit = size.min(isize::MAX as usize);
        Self { entries: ExactQueue::default(), size, limit, irregular: 0, has_fd: false }
    }

    /// What refuses posts, while the queue holds its size of unread entries.
    #[inline(always)]
    pub fn backpressure(&self) -> Option<Backpressure> {
        (self.entries.len() >= self.limit).then_some(Backpressure::QueueSize(self.size))
    }

    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        !self.entries.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_fd(&self) -> bool {
        self.has_fd
    }

    pub(super) fn wait_fd(&mut self) -> Result<WaitFd> {
        self.has_fd = true;
        self.readiness().wait_fd()
    }

    pub(super) fn readiness(&mut self) -> &mut Readiness {
        self.entries.readiness()
    }

    pub(super) fn settle(&mut self) {
        self.entries.settle();
    }

    #[inline(always)]
    pub(super) fn spare_slot(&mut self) -> Option<Slot<'_, Completion>> {
        if self.has_fd { None } else { self.entries.spare_slot() }
    }

    #[inline(always)]
    pub(super) fn slot(&mut self) -> Slot<'_, Completion> {
        self.entries.slot()
    }

    pub(super) fn take_back(&mut self) -> Option<Completion> {
        self.entries.take_back()
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Completion) {
        let is_room = entry.kind() == CompletionKind::Room;
        self.limit += usize::from(is_room);
        self.irregular += usize::from(is_room || entry.error().is_some());
        self.entries.push(entry);
    }

    #[cold]
    fn discount(&mut self, taken: &[Completion]) {
        for entry in taken {
            let is_room = entry.kind() == CompletionKind::Room;
            self.limit -= usize::from(is_room);
            self.irregular -= usize::from(is_room || entry.error().is_some());
        }
    }

    #[inline(always)]
    pub fn take(&mut self, out: &mut Vec<Completion>, max: usize) -> usize {
        if !self.is_pending() {
            return 0;
        }
        let count = self.entries.take(out, max);
        if self.irregular > 0 {
            self.discount(&out[out.len() - count..]);
        }
        count
    }

    /// Takes entries up to the first failure. `None` if that is the oldest.
    #[inline(always)]
    pub fn take_successes(&mut self, out: &mut Vec<Completion>, max: usize) -> Option<usize> {
        let max = if self.irregular == 0 { max } else { self.successes(max)? };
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
