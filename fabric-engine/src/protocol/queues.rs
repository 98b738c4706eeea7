//! The domain's completion queues, event queues and counters.

use std::hint::cold_path;

use selvedge_core::provider::{ExactQueue, Readiness, Slot};
use selvedge_core::{Completion, CompletionKind, Event, Result, WaitFd};

use crate::table::{Id, Table};

pub(crate) struct Completions {
    entries: ExactQueue<Completion>,
    size: usize,
    /// Unread room entries. They take no room, or they could crowd out the retries that they invite.
    rooms: usize,
    /// Unread failures.
    failures: usize,
    has_fd: bool,
}

pub(crate) type Events = ExactQueue<Event>;

#[derive(Default)]
pub(crate) struct Tally {
    pub value: u64,
    pub errors: u64,
    pub threshold: Option<u64>,
    pub readiness: Readiness,
}

#[derive(Clone, Copy, PartialEq)]
enum Waitable {
    Completions(Id<Completions>),
    Events(Id<Events>),
    Tally(Id<Tally>),
}

/// What has changed since the lock was taken.
#[derive(Default)]
struct Changes {
    /// Those whose wait fd may be out of date.
    touched: Vec<Waitable>,
    news: bool,
}

impl Changes {
    #[inline(never)]
    fn touch(&mut self, waitable: Waitable) {
        if self.touched.last() != Some(&waitable) {
            self.touched.push(waitable);
        }
    }
}

/// A completion queue that has been looked up, to take plain successes.
pub(crate) struct QueueWriter<'a> {
    id: Id<Completions>,
    queue: &'a mut Completions,
    changes: &'a mut Changes,
}

impl QueueWriter<'_> {
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.queue.room()
    }

    #[inline(always)]
    pub fn slot(&mut self) -> Slot<'_, Completion> {
        self.announce();
        self.queue.entries.slot()
    }

    /// See [`ExactQueue::push_run`].
    #[inline(always)]
    pub fn push_run<S>(
        &mut self,
        sources: impl Iterator<Item = S>,
        make: impl FnMut(S) -> Option<Completion>,
    ) -> usize {
        let count = self.queue.entries.push_run(sources, make);
        if count > 0 {
            self.announce();
        }
        count
    }

    #[inline(always)]
    fn announce(&mut self) {
        self.changes.news = true;
        if self.queue.has_fd {
            cold_path();
            self.changes.touch(Waitable::Completions(self.id));
        }
    }
}

impl Completions {
    #[inline(always)]
    fn room(&self) -> usize {
        self.size.saturating_sub(self.entries.len() - self.rooms)
    }

    #[cold]
    fn discount(&mut self, taken: &[Completion]) {
        for entry in taken {
            self.rooms -= usize::from(entry.kind() == CompletionKind::Room);
            self.failures -= usize::from(entry.error().is_some());
        }
    }
}

#[derive(Default)]
pub(crate) struct Queues {
    completions: Table<Completions>,
    events: Table<Events>,
    tallies: Table<Tally>,
    changes: Changes,
    /// While this is set, entries go here instead.
    pub diverted: Option<Vec<Completion>>,
}

impl Queues {
    /// Makes waiters look again, for a change that shows in no queue.
    pub fn stir(&mut self) {
        self.changes.news = true;
    }

    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        !self.changes.touched.is_empty()
    }

    /// Brings every wait fd up to date. Returns whether anything was added since the last call.
    pub fn settle(&mut self) -> bool {
        for waitable in self.changes.touched.drain(..) {
            match waitable {
                Waitable::Completions(id) => self.completions[id].entries.settle(),
                Waitable::Events(id) => self.events[id].settle(),
                Waitable::Tally(id) => {
                    let tally = &mut self.tallies[id];
                    let reached = tally.threshold.is_some_and(|threshold| tally.value >= threshold);
                    tally.readiness.settle(reached || tally.errors > 0);
                }
            }
        }
        std::mem::take(&mut self.changes.news)
    }

    pub fn open_completions(&mut self, size: usize) -> Id<Completions> {
        self.completions.insert(Completions {
            entries: ExactQueue::default(),
            size,
            rooms: 0,
            failures: 0,
            has_fd: false,
        })
    }

    /// Returns the queue, whose unread entries must be dropped outside the lock.
    pub fn close_completions(&mut self, id: Id<Completions>) -> Option<Completions> {
        self.completions[id].entries.readiness().settle(false);
        self.completions.remove(id)
    }

    pub fn completions_fd(&mut self, id: Id<Completions>) -> Result<WaitFd> {
        self.changes.touch(Waitable::Completions(id));
        self.completions[id].has_fd = true;
        self.completions[id].entries.readiness().wait_fd()
    }

    /// The queue's size, if that many entries are unread.
    #[inline]
    pub fn full(&self, id: Id<Completions>) -> Option<usize> {
        let queue = &self.completions[id];
        (queue.room() == 0).then_some(queue.size)
    }

    pub fn complete(&mut self, id: Id<Completions>, entry: Completion) {
        if let Some(diverted) = &mut self.diverted {
            return diverted.push(entry);
        }
        let queue = &mut self.completions[id];
        queue.rooms += usize::from(entry.kind() == CompletionKind::Room);
        queue.failures += usize::from(entry.error().is_some());
        self.writer(id).slot().fill(entry);
    }

    #[inline(always)]
    pub fn writer(&mut self, id: Id<Completions>) -> QueueWriter<'_> {
        QueueWriter { id, queue: &mut self.completions[id], changes: &mut self.changes }
    }

    #[inline(always)]
    pub fn take(&mut self, id: Id<Completions>, out: &mut Vec<Completion>, max: usize) -> usize {
        let queue = &mut self.completions[id];
        if queue.entries.is_empty() {
            return 0;
        }
        let count = queue.entries.take(out, max);
        if queue.rooms + queue.failures > 0 {
            queue.discount(&out[out.len() - count..]);
        }
        if queue.has_fd {
            self.changes.touch(Waitable::Completions(id));
        }
        count
    }

    /// Takes entries up to the first failure. `None` if that is the oldest.
    #[inline]
    pub fn take_successes(
        &mut self,
        id: Id<Completions>,
        out: &mut Vec<Completion>,
        max: usize,
    ) -> Option<usize> {
        let queue = &mut self.completions[id];
        if queue.failures == 0 {
            return Some(self.take(id, out, max));
        }
        let run = queue
            .entries
            .iter()
            .take(max.max(1))
            .take_while(|entry| entry.error().is_none())
            .count();
        if run == 0 {
            return None;
        }
        if run < max {
            // The reader will take a short read to mean that it may sleep.
            queue.entries.readiness().seen_idle();
        }
        Some(self.take(id, out, run.min(max)))
    }

    pub fn take_failure(&mut self, id: Id<Completions>) -> Option<Completion> {
        self.completions[id].entries.iter().next()?.error()?;
        let mut taken = Vec::new();
        self.take(id, &mut taken, 1);
        taken.pop()
    }

    pub fn is_pending(&self, id: Id<Completions>) -> bool {
        !self.completions[id].entries.is_empty()
    }

    pub fn open_events(&mut self) -> Id<Events> {
        self.events.insert(Events::default())
    }

    /// Returns the queue, whose unread events must be dropped outside the lock.
    pub fn close_events(&mut self, id: Id<Events>) -> Option<Events> {
        self.events[id].readiness().settle(false);
        self.events.remove(id)
    }

    pub fn events(&mut self, id: Id<Events>) -> &mut Events {
        self.changes.touch(Waitable::Events(id));
        &mut self.events[id]
    }

    pub fn report(&mut self, id: Id<Events>, event: Event) {
        self.changes.news = true;
        self.events(id).push(event);
    }

    pub fn open_tally(&mut self) -> Id<Tally> {
        self.tallies.insert(Tally::default())
    }

    pub fn close_tally(&mut self, id: Id<Tally>) {
        self.tallies[id].readiness.settle(false);
        self.tallies.remove(id);
    }

    /// A counter. A change that a waiter may want needs a [`stir`](Self::stir) too.
    pub fn tally(&mut self, id: Id<Tally>) -> &mut Tally {
        self.changes.touch(Waitable::Tally(id));
        &mut self.tallies[id]
    }

    pub fn is_open(&self, id: Id<Tally>) -> bool {
        self.tallies.get(id).is_some()
    }

    pub fn count(&mut self, id: Id<Tally>, succeeded: bool, amount: u64) {
        self.changes.news = true;
        let tally = self.tally(id);
        let count = if succeeded { &mut tally.value } else { &mut tally.errors };
        *count = count.wrapping_add(amount);
    }
}
