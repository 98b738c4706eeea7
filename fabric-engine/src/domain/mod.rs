//! The objects that programs hold. Each is a key, and a share in its domain.

mod closing;
mod endpoint;
mod open;
mod peers;
mod posts;
mod queues;

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use open::open_domain;
use parking_lot::Mutex;
use selvedge_core::provider::{Origin, spawn_without_signals};
use selvedge_core::{Address, Error, ObjectId, Result};

use crate::auto;
use crate::transport::Transport;
use crate::util::{SharedRef, Word};
use crate::worker::{Driven, Monitor, Pace, Worker};

/// A spinning wait reads the clock this often.
const SPINS_PER_CLOCK: usize = 32;

/// After this long it yields as well, since the peer may be waiting for this very core.
const SPIN_ALONE: Duration = Duration::from_micros(4);

enum ProgressThread {
    Unstarted,
    Running(JoinHandle<()>),
    Stopped,
}

/// The progress thread. The last handle stops it.
struct Progress<T: Transport> {
    monitor: Arc<Monitor<Worker<T>>>,
    thread: Mutex<ProgressThread>,
    origin: Origin,
    provider: String,
}

/// Each handle's share in its domain.
struct Shared<T: Transport> {
    // Declared first, so that the progress thread has gone by the time that the worker does.
    progress: Arc<Progress<T>>,
    monitor: SharedRef<Monitor<Worker<T>>>,
    serial: u64,
    origin: Origin,
    spin: Duration,
}

impl<T: Transport> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { progress: self.progress.clone(), monitor: self.monitor.clone(), ..*self }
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
        T::look_up(auto::part(address, &self.progress.provider).as_ref().unwrap_or(address))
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
        self.with(|worker| {
            worker.progress(Pace::Quick);
            body(worker)
        })
    }

    /// Drives the domain until `check` finds something: spinning at first, then asleep.
    #[inline]
    fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Worker<T>) -> Option<R>,
    ) -> Result<Option<R>> {
        let spin = timeout.map_or(self.spin, |timeout| timeout.min(self.spin));
        let tries = if spin.is_zero() { 1 } else { SPINS_PER_CLOCK };
        let (mut times, mut streamed) = (None, false);
        let start = loop {
            for _ in 0..tries {
                let found = self.drive(|worker| {
                    streamed |= mem::take(&mut worker.router.cx.has_streamed);
                    check(worker)
                })?;
                if found.is_some() {
                    return Ok(found);
                }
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
            if now - *spin_start >= SPIN_ALONE {
                thread::yield_now();
            }
        };
        Ok(self.monitor.sleep_until(timeout.and_then(|timeout| start.checked_add(timeout)), check))
    }
}

impl<T: Transport> Progress<T> {
    fn start(&self) -> Result<()> {
        self.origin.check()?;
        let mut thread = self.thread.lock();
        match *thread {
            ProgressThread::Unstarted => {}
            ProgressThread::Running(_) => return Ok(()),
            ProgressThread::Stopped => {
                return Err(Error::invalid("this domain's progress thread was stopped for good"));
            }
        }
        self.monitor.with(|worker| worker.honours_more = false);
        let monitor = self.monitor.clone();
        let running = spawn_without_signals("selvedge", move || monitor.drive_until_stopped())?;
        *thread = ProgressThread::Running(running);
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        self.origin.check()?;
        let before = mem::replace(&mut *self.thread.lock(), ProgressThread::Stopped);
        if let ProgressThread::Running(thread) = before {
            self.monitor.stop();
            if thread.thread().id() != thread::current().id() {
                // A panic there has already been printed.
                let _ = thread.join();
            }
        }
        Ok(())
    }
}

impl<T: Transport> Drop for Progress<T> {
    fn drop(&mut self) {
        if self.stop().is_err() {
            // The state may have been half changed at the fork, and its fds are the parent's too.
            let thread = mem::replace(self.thread.get_mut(), ProgressThread::Stopped);
            let _ = ManuallyDrop::new((self.monitor.clone(), thread));
        }
    }
}
