use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{
    Completion, CompletionKind, CompletionQueue, Counter, Error, Event, EventKind, EventQueue,
    ObjectId, Result, WaitFd, WaitObject,
};

use super::Shared;
use crate::Transport;
use crate::protocol::{Completions, Events, Tally};
use crate::table::Id;

pub(super) struct CompletionsHandle<T: Transport> {
    pub shared: Arc<Shared<T>>,
    pub id: Id<Completions>,
}

impl<T: Transport> WaitObject for CompletionsHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.start_thread()?;
        self.shared.with(|engine| engine.protocol.queues.completions_fd(self.id))?
    }
}

impl<T: Transport> CompletionQueue for CompletionsHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.id)
    }

    fn read(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize> {
        self.shared.drive(|engine| engine.protocol.queues.take(self.id, entries, max))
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
        let taken = self.shared.wait(timeout, |engine| {
            Some(engine.protocol.queues.take(self.id, entries, max)).filter(|count| *count > 0)
        })?;
        Ok(taken.unwrap_or(0))
    }

    fn push(&self, context: u64) -> Result<()> {
        self.push_entry(Completion::new(CompletionKind::User, context, 0, None))
    }

    fn read_successes(&self, entries: &mut Vec<Completion>, max: usize) -> Result<Option<usize>> {
        self.shared.drive(|engine| engine.protocol.queues.take_successes(self.id, entries, max))
    }

    fn read_failure(&self) -> Result<Option<Completion>> {
        self.shared.drive(|engine| engine.protocol.queues.take_failure(self.id))
    }

    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let found = self
            .shared
            .wait(timeout, |engine| engine.protocol.queues.is_pending(self.id).then_some(()))?;
        Ok(found.is_some())
    }

    fn push_entry(&self, entry: Completion) -> Result<()> {
        self.shared.with(|engine| engine.protocol.queues.complete(self.id, entry))
    }
}

impl<T: Transport> Drop for CompletionsHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|engine| engine.protocol.queues.close_completions(self.id));
    }
}

pub(super) struct EventsHandle<T: Transport> {
    pub shared: Arc<Shared<T>>,
    pub id: Id<Events>,
}

impl<T: Transport> WaitObject for EventsHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.start_thread()?;
        self.shared.with(|engine| engine.protocol.queues.events(self.id).readiness().wait_fd())?
    }
}

impl<T: Transport> EventQueue for EventsHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.id)
    }

    fn read(&self) -> Result<Option<Event>> {
        self.shared.drive(|engine| engine.protocol.queues.events(self.id).pop())
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.shared.wait(timeout, |engine| engine.protocol.queues.events(self.id).pop())
    }

    fn push(&self, context: u64) -> Result<()> {
        self.shared.with(|engine| {
            engine.protocol.queues.report(self.id, Event::new(context, EventKind::User))
        })
    }

    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let found = self.shared.wait(timeout, |engine| {
            (!engine.protocol.queues.events(self.id).is_empty()).then_some(())
        })?;
        Ok(found.is_some())
    }

    fn put_back(&self, event: Event) -> Result<()> {
        self.shared.with(|engine| {
            engine.protocol.queues.stir();
            engine.protocol.queues.events(self.id).push_front(event);
        })
    }
}

impl<T: Transport> Drop for EventsHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|engine| engine.protocol.queues.close_events(self.id));
    }
}

pub(super) struct CounterHandle<T: Transport> {
    pub shared: Arc<Shared<T>>,
    pub id: Id<Tally>,
}

impl<T: Transport> CounterHandle<T> {
    /// Makes a change after which the program may wait for a new edge.
    fn reset<R>(&self, change: impl FnOnce(&mut Tally) -> R) -> Result<R> {
        self.shared.with(|engine| {
            engine.protocol.queues.stir();
            let tally = engine.protocol.queues.tally(self.id);
            tally.readiness.seen_idle();
            change(tally)
        })
    }
}

impl<T: Transport> WaitObject for CounterHandle<T> {
    fn wait_fd(&self) -> Result<WaitFd> {
        self.shared.start_thread()?;
        self.shared.with(|engine| engine.protocol.queues.tally(self.id).readiness.wait_fd())?
    }
}

impl<T: Transport> Counter for CounterHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.id)
    }

    fn value(&self) -> Result<u64> {
        self.shared.drive(|engine| engine.protocol.queues.tally(self.id).value)
    }

    fn take_errors(&self) -> Result<u64> {
        self.shared
            .drive(|engine| std::mem::take(&mut engine.protocol.queues.tally(self.id).errors))
    }

    fn add(&self, amount: u64) -> Result<()> {
        self.reset(|tally| tally.value = tally.value.wrapping_add(amount))
    }

    fn add_errors(&self, amount: u64) -> Result<()> {
        self.reset(|tally| tally.errors = tally.errors.wrapping_add(amount))
    }

    fn set(&self, value: u64) -> Result<()> {
        self.reset(|tally| tally.value = value)
    }

    fn set_threshold(&self, threshold: Option<u64>) -> Result<()> {
        self.reset(|tally| tally.threshold = threshold)
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64> {
        let mut value = 0;
        self.shared.wait(timeout, |engine| {
            let tally = engine.protocol.queues.tally(self.id);
            value = tally.value;
            (value >= threshold || tally.errors > 0).then_some(())
        })?;
        Ok(value)
    }
}

impl<T: Transport> Drop for CounterHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|engine| engine.protocol.queues.close_tally(self.id));
    }
}
