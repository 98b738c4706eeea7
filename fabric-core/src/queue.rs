use std::time::Duration;

use crate::{Completion, Error, Event, ObjectId, Result, WaitObject};

/// Where operations end. Reading it drives its whole domain.
pub trait CompletionQueue: WaitObject {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// Appends up to `max` entries, oldest first, and returns how many. It never blocks.
    fn read(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize>;

    /// Like [`read`](Self::read), but need not drive the domain. If it takes the entry of a post that was marked `more`, it flushes that.
    #[doc(hidden)]
    fn take(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize> {
        self.read(entries, max)
    }

    /// Like [`read`](Self::read), but waits for the first entry: it spins briefly, then sleeps.
    /// Returns 0 only once `timeout` has passed.
    fn wait(
        &self,
        entries: &mut Vec<Completion>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize>;

    /// Adds an entry of the program's own, which is how to wake a sleeper. It is never refused.
    fn push(&self, context: u64) -> Result<()>;

    /// Like [`read`](Self::read), but stops before a failure, which stays pending. Returns `None`
    /// if the oldest entry is one. Stopping there makes a new edge on the wait fd.
    fn read_successes(&self, entries: &mut Vec<Completion>, max: usize) -> Result<Option<usize>> {
        let _ = (entries, max);
        Err(Error::unsupported("reading failures apart"))
    }

    /// Takes the oldest entry if it is a failure.
    fn read_failure(&self) -> Result<Option<Completion>> {
        Err(Error::unsupported("reading failures apart"))
    }

    /// Waits until an entry is pending, and leaves it there. Returns `false` once `timeout` has passed.
    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let _ = timeout;
        Err(Error::unsupported("waiting without reading"))
    }

    /// Like [`push`](Self::push), for a whole entry, such as the answer to a peek.
    fn push_entry(&self, entry: Completion) -> Result<()> {
        let _ = entry;
        Err(Error::unsupported("pushing whole entries"))
    }

    /// Waits for one entry. Loops that must not allocate use [`wait`](Self::wait).
    fn next(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let mut entries = Vec::with_capacity(1);
        self.wait(&mut entries, 1, timeout)?;
        Ok(entries.pop())
    }
}

/// Where connections and departures are reported. Reading it drives its whole domain.
pub trait EventQueue: WaitObject {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// Takes the oldest event, if there is one. It never blocks.
    fn read(&self) -> Result<Option<Event>>;

    /// Waits for an event. Returns `None` only once `timeout` has passed.
    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>>;

    /// Adds an event of the program's own, which is how to wake a sleeper.
    fn push(&self, context: u64) -> Result<()>;

    /// Waits until an event is pending, and leaves it there. Returns `false` once `timeout` has passed.
    fn wait_pending(&self, timeout: Option<Duration>) -> Result<bool> {
        let _ = timeout;
        Err(Error::unsupported("waiting without reading"))
    }

    /// Makes an event that was read the oldest again.
    fn put_back(&self, event: Event) -> Result<()> {
        let _ = event;
        Err(Error::unsupported("putting events back"))
    }
}

/// Counts operations as they end. Its wait fd is readable while the value is at or over the
/// threshold, or an error is unread.
pub trait Counter: WaitObject {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// The number of successes. Reading it drives the domain.
    fn value(&self) -> Result<u64>;

    /// Takes the number of failures since the last call.
    fn take_errors(&self) -> Result<u64>;

    /// Adds to the value.
    fn add(&self, amount: u64) -> Result<()>;

    /// Adds to the failures, which ends a wait.
    fn add_errors(&self, amount: u64) -> Result<()> {
        let _ = amount;
        Err(Error::unsupported("adding errors"))
    }

    /// Sets the value.
    fn set(&self, value: u64) -> Result<()>;

    /// Sets or clears the threshold of the wait fd.
    fn set_threshold(&self, threshold: Option<u64>) -> Result<()>;

    /// Waits until the value reaches `threshold`, an error is unread or `timeout` passes.
    /// Returns the value.
    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64>;
}
