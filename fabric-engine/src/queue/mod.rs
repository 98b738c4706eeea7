//! A worker's completion queues, event queues and counters.
#![allow(unsafe_code)]

mod completions;

use std::hint::cold_path;
use std::mem;
use std::task::Waker;

pub(crate) use completions::Completions;
use selvedge_core::provider::{ExactQueue, Readiness, Slot};
use selvedge_core::{Buffer, Completion, Event};
use slotmap::SlotMap;
use smallvec::SmallVec;

use crate::util::{CounterKey, EventsKey, QueueKey, SlotPtr, StableMap};

pub(crate) type QueuePtr = SlotPtr<Completions>;
pub(crate) type Events = ExactQueue<Event>;

/// What to drop once the lock is free, since the code that this runs may take locks of its own.
pub(crate) type DeferredDrops = SmallVec<[Deferred; 4]>;

pub(crate) enum Deferred {
    Buffer { _dropped: Buffer },
    Wake(Waker),
}

impl Drop for Deferred {
    fn drop(&mut self) {
        if let Self::Wake(waker) = self {
            waker.wake_by_ref();
        }
    }
}

#[derive(Default)]
pub(crate) struct Counter {
    pub value: u64,
    pub errors: u64,
    pub threshold: Option<u64>,
    pub readiness: Readiness,
}

#[derive(Clone, Copy, PartialEq)]
enum Waitable {
    Completions(QueuePtr),
    Events(EventsKey),
    Counter(CounterKey),
}

/// A queue or counter that may have closed.
#[derive(Clone, Copy)]
pub(crate) enum Subscribed {
    Completions(QueueKey),
    Events(EventsKey),
    Counter(CounterKey),
}

/// What has changed since the lock was taken.
#[derive(Default)]
struct Changes {
    /// Those whose wait fd may be out of date.
    touched: Vec<Waitable>,
    /// Whether a waiter might now be satisfied.
    has_news: bool,
    /// Whether anything is to be done before the lock is released.
    is_unsettled: bool,
}

impl Changes {
    #[inline(never)]
    fn touch(&mut self, waitable: Waitable) {
        self.is_unsettled = true;
        if self.touched.last() != Some(&waitable) {
            self.touched.push(waitable);
        }
    }
}

pub(crate) struct Queues {
    completions: StableMap<QueueKey, Completions>,
    events: SlotMap<EventsKey, Events>,
    counters: SlotMap<CounterKey, Counter>,
    changes: Changes,
    drops: DeferredDrops,
}

impl Default for Queues {
    fn default() -> Self {
        // SAFETY: only a holder is given a pointer, and a queue stays until each has let go.
        let completions = unsafe { StableMap::new() };
        let (events, counters, changes, drops) = Default::default();
        Self { completions, events, counters, changes, drops }
    }
}

impl Queues {
    /// How many queues and counters there are.
    pub fn len(&self) -> usize {
        self.completions.len() + self.events.len() + self.counters.len()
    }

    /// Makes waiters look again, for a change that shows in no queue.
    #[inline(always)]
    pub fn notify(&mut self) {
        self.changes.has_news = true;
    }

    /// Asks for a [`settle`](Self::settle) before the lock is released.
    pub fn unsettle(&mut self) {
        self.changes.is_unsettled = true;
    }

    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        self.changes.is_unsettled
    }

    /// Brings every wait fd up to date. Returns whether anything was added since the last call.
    pub fn settle(&mut self) -> bool {
        for waitable in self.changes.touched.drain(..) {
            let subscriber = match waitable {
                Waitable::Completions(queue) => self.completions[queue].settle(),
                Waitable::Events(key) => self.events[key].settle(),
                Waitable::Counter(key) => {
                    let Counter { value, errors, threshold, readiness } = &mut self.counters[key];
                    readiness.settle(threshold.is_some_and(|goal| *value >= goal) || *errors > 0)
                }
            };
            if let Some(waker) = subscriber {
                self.drops.push(Deferred::Wake(waker.clone()));
            }
        }
        self.changes.is_unsettled = false;
        mem::take(&mut self.changes.has_news)
    }

    #[inline(always)]
    pub fn drop_later(&mut self, buffer: Option<Buffer>) {
        if let Some(buffer) = buffer {
            self.defer(buffer);
        }
    }

    #[inline(never)]
    fn defer(&mut self, buffer: Buffer) {
        self.drops.push(Deferred::Buffer { _dropped: buffer });
        self.unsettle();
    }

    pub fn take_drops(&mut self) -> Option<DeferredDrops> {
        (!self.drops.is_empty()).then(|| mem::take(&mut self.drops))
    }

    /// Makes a queue, which the caller holds.
    pub fn open_completions(&mut self, size: usize) -> (QueueKey, QueuePtr) {
        let key = self.completions.insert_with(|key, _| Completions::new(key, size));
        (key, self.hold(key))
    }

    pub fn is_open(&self, key: QueueKey) -> bool {
        self.completions.find(key).is_some()
    }

    /// Keeps an open queue until it is [let go](Self::let_go).
    pub fn hold(&mut self, key: QueueKey) -> QueuePtr {
        self.completions[key].holders += 1;
        self.completions.ptr(key)
    }

    /// The last holder gets the queue, whose unread entries must be dropped outside the lock.
    pub fn let_go(&mut self, ptr: QueuePtr) -> Option<Box<Completions>> {
        let queue = &mut self.completions[ptr];
        queue.holders -= 1;
        if queue.holders > 0 {
            return None;
        }
        queue.readiness().settle(false);
        self.changes.touched.retain(|waitable| *waitable != Waitable::Completions(ptr));
        let key = queue.key;
        self.completions.remove(key)
    }

    /// The readiness of a queue or counter, unless that has closed. It is kept up from now on.
    pub fn readiness(&mut self, object: Subscribed) -> Option<&mut Readiness> {
        Some(match object {
            Subscribed::Completions(key) => {
                let ptr = self.is_open(key).then(|| self.completions.ptr(key))?;
                self.changes.touch(Waitable::Completions(ptr));
                self.completions[ptr].watched_readiness()
            }
            Subscribed::Events(key) => {
                self.events.contains_key(key).then(|| self.events(key))?.readiness()
            }
            Subscribed::Counter(key) => {
                &mut self.counters.contains_key(key).then(|| self.counter(key))?.readiness
            }
        })
    }

    #[inline(always)]
    pub fn completions(&self, queue: QueuePtr) -> &Completions {
        &self.completions[queue]
    }

    /// Adds an entry of any kind.
    #[inline(never)]
    pub fn complete(&mut self, queue: QueuePtr, entry: Completion) {
        self.notify();
        self.change(queue).push(entry);
    }

    /// Room for an operation's success, which is then built in its place. There is none if the queue
    /// has to grow, or its wait fd to change.
    #[inline(always)]
    pub fn spare_slot(&mut self, queue: QueuePtr) -> Option<Slot<'_, Completion>> {
        let slot = self.completions[queue].spare_slot()?;
        self.changes.has_news = true;
        Some(slot)
    }

    /// Adds successes as [`ExactQueue::fill`] does.
    #[inline(always)]
    pub fn fill(
        &mut self,
        queue: QueuePtr,
        most: usize,
        make: impl FnMut(usize) -> Option<Completion>,
    ) -> usize {
        let count = self.completions[queue].fill(most, make);
        if count > 0 {
            self.notify();
            self.change(queue);
        }
        count
    }

    #[inline(always)]
    pub fn take_plain(
        &mut self,
        queue: QueuePtr,
        out: &mut Vec<Completion>,
        max: usize,
    ) -> Option<usize> {
        self.completions[queue].take_plain(out, max)
    }

    /// A queue whose entries the caller is about to change.
    #[inline(always)]
    pub fn change(&mut self, ptr: QueuePtr) -> &mut Completions {
        let queue = &mut self.completions[ptr];
        if queue.is_watched() {
            cold_path();
            self.changes.touch(Waitable::Completions(ptr));
        }
        queue
    }

    pub fn open_events(&mut self) -> EventsKey {
        self.events.insert(Events::default())
    }

    /// Returns the queue, whose unread events must be dropped outside the lock.
    pub fn close_events(&mut self, key: EventsKey) -> Option<Events> {
        self.events[key].readiness().settle(false);
        self.events.remove(key)
    }

    pub fn events(&mut self, key: EventsKey) -> &mut Events {
        self.changes.touch(Waitable::Events(key));
        &mut self.events[key]
    }

    pub fn report(&mut self, key: EventsKey, event: Event) {
        self.notify();
        self.events(key).push(event);
    }

    pub fn open_counter(&mut self) -> CounterKey {
        self.counters.insert(Counter::default())
    }

    pub fn close_counter(&mut self, key: CounterKey) {
        self.counters[key].readiness.settle(false);
        self.counters.remove(key);
    }

    /// A change that a waiter may want needs a [`notify`](Self::notify) too.
    pub fn counter(&mut self, key: CounterKey) -> &mut Counter {
        self.changes.touch(Waitable::Counter(key));
        &mut self.counters[key]
    }

    /// Counts operations, if the counter is still open.
    pub fn count(&mut self, key: CounterKey, operations: usize, succeeded: bool) {
        if self.counters.contains_key(key) {
            self.notify();
            let Counter { value, errors, .. } = self.counter(key);
            let count = if succeeded { value } else { errors };
            *count = count.wrapping_add(operations as u64);
        }
    }
}
