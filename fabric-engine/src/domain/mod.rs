//! The objects that programs hold. Each is a key, and a share in its worker.

mod closing;
mod endpoint;
mod open;
mod peers;
mod posts;
mod progress;
mod queues;
mod reactor;
mod regions;
mod spin;
mod workers;

use std::mem;
use std::sync::Arc;

use std::time::{Duration, Instant};

pub use open::open_domain;
use progress::Progress;
use selvedge_core::provider::Origin;
use selvedge_core::{Address, ObjectId, Result};
use workers::Workers;

use crate::auto;
use crate::transport::Transport;
use crate::util::{SharedRef, Word};
use crate::worker::{Driven, Monitor, Pace, Worker};

/// A spinning wait reads the clock this often.
const SPINS_PER_CLOCK: usize = 32;

/// Each handle's share in its worker.
struct Shared<T: Transport> {
    // Declared first, so that the progress thread has gone by the time that the worker does.
    progress: Arc<Progress<T>>,
    monitor: SharedRef<Monitor<Worker<T>>>,
    workers: Arc<Workers<T>>,
    serial: u64,
    origin: Origin,
    spin: Duration,
}

impl<T: Transport> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self {
            progress: self.progress.clone(),
            monitor: self.monitor.clone(),
            workers: self.workers.clone(),
            ..*self
        }
    }
}

impl<T: Transport> Shared<T> {
    fn object_id(&self, key: impl Word) -> ObjectId {
        ObjectId::new(self.serial, key.word())
    }

    fn own<K: Word>(&self, object: ObjectId, what: &str) -> Result<K> {
        object.index_in(self.serial, what).map(K::from_word)
    }

    /// Prepares a peer's address, with no lock held. A single provider takes its own part of an `auto` address.
    fn look_up_peer(&self, address: &Address) -> Result<Address> {
        T::look_up(auto::part(address, &self.workers.info.provider).as_ref().unwrap_or(address))
    }

    /// Runs `body` under the lock.
    #[inline(always)]
    fn with<R>(&self, body: impl FnOnce(&mut Worker<T>) -> R) -> Result<R> {
        self.origin.check()?;
        Ok(self.monitor.with(body))
    }

    /// Runs `body` under the lock, then sends whatever it queued.
    fn act<R>(&self, body: impl FnOnce(&mut Worker<T>) -> Result<R>) -> Result<R> {
        self.with(|worker| {
            let result = body(worker);
            worker.push_out();
            result
        })?
    }

    /// Makes progress, then runs `body` under the same lock.
    fn drive<R>(&self, body: impl FnOnce(&mut Worker<T>) -> R) -> Result<R> {
        let found = self.with(|worker| {
            worker.progress(Pace::Quick);
            body(worker)
        })?;
        self.monitor.give_way();
        Ok(found)
    }

    /// Drives the domain until `check` finds something: spinning at first, then asleep.
    #[inline]
    fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Worker<T>) -> Option<R>,
    ) -> Result<Option<R>> {
        let spin = timeout.map_or(self.spin, |timeout| timeout.min(self.spin));
        let tries = if spin.is_zero() || spin::is_core_shared() { 1 } else { SPINS_PER_CLOCK };
        let (mut times, mut streamed) = (None, false);
        let start = loop {
            for _ in 0..tries {
                let found = self.with(|worker| {
                    worker.progress(Pace::Quick);
                    streamed |= mem::take(&mut worker.router.cx.has_streamed);
                    let found = check(worker);
                    worker.note_look(found.is_some());
                    found
                })?;
                if found.is_some() {
                    return Ok(found);
                }
                self.monitor.give_way();
            }
            let now = Instant::now();
            let (start, spin_start) = times.get_or_insert((now, now));
            // A peer that is taking a payload in frames would have to wake this side for every few.
            if mem::take(&mut streamed) {
                *spin_start = now;
            }
            if now - *spin_start >= spin || timeout.is_some_and(|timeout| now - *start >= timeout) {
                break *start;
            }
            spin::share_core(now, now - *spin_start);
        };
        Ok(self.monitor.sleep_until(timeout.and_then(|timeout| start.checked_add(timeout)), check))
    }
}
