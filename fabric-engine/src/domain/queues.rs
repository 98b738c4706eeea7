use std::hint::cold_path;
use std::task::Waker;
use std::time::Duration;

use selvedge_core::provider::Subscription;
use selvedge_core::{
    Completion, CompletionKind, CompletionQueue, Counter, Error, Event, EventKind, EventQueue,
    ObjectId, Result, WaitFd, WaitObject,
};

use super::Shared;
use crate::queue::{self, Completions, QueuePtr, Subscribed};
use crate::transport::Transport;
use crate::util::{CounterKey, EventsKey, QueueKey};
use crate::worker::{Locked, Worker};

pub(super) struct CompletionsHandle<T: Transport> {
    pub shared: Shared<T>,
    pub key: QueueKey,
    pub ptr: QueuePtr,
}

impl<T: Transport> CompletionsHandle<T> {
    /// Makes progress, then takes entries under the same lock. `take` is for all but plain ones.
    #[inline(always)]
    fn read_with<R: From<usize>>(
        &self,
        entries: &mut Vec<Completion>,
        max: usize,
        take: fn(&mut Completions, &mut Vec<Completion>, usize) -> R,
    ) -> Result<R> {
        let Some(mut locked) = self.shared.monitor.lock_if_favoured() else {
            return self.lock_and_read(entries, max, take);
        };
        let worker = locked.state();
        if worker.poll()
            && let Some(count) = worker.queues().take_plain(self.ptr, entries, max)
        {
            if count == 0 {
                self.shared.monitor.give_way();
            }
            return Ok(count.into());
        }
        cold_path();
        Ok(self.finish_read(locked, entries, max, take))
    }

    #[cold]
    #[inline(never)]
    fn lock_and_read<R>(
        &self,
        entries: &mut Vec<Completion>,
        max: usize,
        take: fn(&mut Completions, &mut Vec<Completion>, usize) -> R,
    ) -> Result<R> {
        self.shared.origin.check()?;
        let mut locked = self.shared.monitor.lock();
        locked.state().poll();
        Ok(self.finish_read(locked, entries, max, take))
    }

    #[cold]
    #[inline(never)]
    fn finish_read<R>(
        &self,
        mut locked: Locked<'_, Worker<T>>,
        entries: &mut Vec<Completion>,
        max: usize,
        take: fn(&mut Completions, &mut Vec<Completion>, usize) -> R,
    ) -> R {
        locked.state().finish_poll();
        let before = entries.len();
        let taken = take(locked.state().queues().change(self.ptr), entries, max);
        locked.state().note_look(entries.len() > before);
        if entries.len() == before {
            self.shared.monitor.give_way();
        }
        locked.release();
        taken
    }
}

impl<T: Transport> WaitObject for CompletionsHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.wait_fd(Subscribed::Completions(self.key))
    }

    fn subscribe(&self, waker: Waker) -> Result<Option<Box<dyn Subscription>>> {
        self.shared.subscribe(Subscribed::Completions(self.key), waker).map(Some)
    }
}

impl<T: Transport> CompletionQueue for CompletionsHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn read(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize> {
        self.read_with(entries, max, Completions::take)
    }

    fn take(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize> {
        self.shared.with(|worker| {
            if !worker.queues().completions(self.ptr).is_pending() {
                return 0;
            }
            let count = worker.queues().change(self.ptr).take(entries, max);
            if entries[entries.len() - count..]
                .iter()
                .any(|entry| entry.kind() != CompletionKind::Recv)
            {
                worker.push_out();
            }
            count
        })
    }

    fn wait(
        &self,
        entries: &mut Vec<Completion>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        if max == 0 {
            return Err(Error::invalid("a wait must take at least one entry"));
        }
        let taken = self.shared.wait(timeout, |worker| {
            Some(worker.queues().change(self.ptr).take(entries, max)).filter(|count| *count > 0)
        })?;
        Ok(taken.unwrap_or(0))
    }

    fn push(&self, context: u64) -> Result<()> {
        self.push_entry(Completion::new(CompletionKind::User, context, 0, None))
    }

    fn read_successes(&self, entries: &mut Vec<Completion>, max: usize) -> Result<Option<usize>> {
        self.read_with(entries, max, Completions::take_successes)
    }

    fn read_failure(&self) -> Result<Option<Completion>> {
        self.shared.drive(|worker| worker.queues().change(self.ptr).take_failure())
    }

    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let found = self.shared.wait(timeout, |worker| {
            worker.queues().completions(self.ptr).is_pending().then_some(())
        })?;
        Ok(found.is_some())
    }

    fn push_entry(&self, entry: Completion) -> Result<()> {
        self.shared.with(|worker| worker.queues().complete(self.ptr, entry))
    }
}

impl<T: Transport> Drop for CompletionsHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.queues().let_go(self.ptr));
    }
}

pub(super) struct EventsHandle<T: Transport> {
    pub shared: Shared<T>,
    pub key: EventsKey,
}

impl<T: Transport> WaitObject for EventsHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.wait_fd(Subscribed::Events(self.key))
    }

    fn subscribe(&self, waker: Waker) -> Result<Option<Box<dyn Subscription>>> {
        self.shared.subscribe(Subscribed::Events(self.key), waker).map(Some)
    }
}

impl<T: Transport> EventQueue for EventsHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn read(&self) -> Result<Option<Event>> {
        self.shared.drive(|worker| worker.queues().events(self.key).pop())
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.shared.wait(timeout, |worker| worker.queues().events(self.key).pop())
    }

    fn push(&self, context: u64) -> Result<()> {
        self.shared
            .with(|worker| worker.queues().report(self.key, Event::new(context, EventKind::User)))
    }

    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let found = self
            .shared
            .wait(timeout, |worker| (!worker.queues().events(self.key).is_empty()).then_some(()))?;
        Ok(found.is_some())
    }

    fn put_back(&self, event: Event) -> Result<()> {
        self.shared.with(|worker| {
            worker.queues().notify();
            worker.queues().events(self.key).push_front(event);
        })
    }
}

impl<T: Transport> Drop for EventsHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.queues().close_events(self.key));
    }
}

pub(super) struct CounterHandle<T: Transport> {
    pub shared: Shared<T>,
    pub key: CounterKey,
}

impl<T: Transport> CounterHandle<T> {
    /// Makes a change after which the program may wait for a new edge.
    fn reset<R>(&self, change: impl FnOnce(&mut queue::Counter) -> R) -> Result<R> {
        self.shared.with(|worker| {
            worker.queues().notify();
            let counter = worker.queues().counter(self.key);
            counter.readiness.seen_idle();
            change(counter)
        })
    }
}

impl<T: Transport> WaitObject for CounterHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.wait_fd(Subscribed::Counter(self.key))
    }

    fn subscribe(&self, waker: Waker) -> Result<Option<Box<dyn Subscription>>> {
        self.shared.subscribe(Subscribed::Counter(self.key), waker).map(Some)
    }
}

impl<T: Transport> Counter for CounterHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn value(&self) -> Result<u64> {
        self.shared.drive(|worker| worker.queues().counter(self.key).value)
    }

    fn take_errors(&self) -> Result<u64> {
        self.shared.drive(|worker| std::mem::take(&mut worker.queues().counter(self.key).errors))
    }

    fn add(&self, amount: u64) -> Result<()> {
        self.reset(|counter| counter.value = counter.value.wrapping_add(amount))
    }

    fn add_errors(&self, amount: u64) -> Result<()> {
        self.reset(|counter| counter.errors = counter.errors.wrapping_add(amount))
    }

    fn set(&self, value: u64) -> Result<()> {
        self.reset(|counter| counter.value = value)
    }

    fn set_threshold(&self, threshold: Option<u64>) -> Result<()> {
        self.reset(|counter| counter.threshold = threshold)
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64> {
        let mut value = 0;
        self.shared.wait(timeout, |worker| {
            let counter = worker.queues().counter(self.key);
            value = counter.value;
            (value >= threshold || counter.errors > 0).then_some(())
        })?;
        Ok(value)
    }
}

impl<T: Transport> Drop for CounterHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.queues().close_counter(self.key));
    }
}
