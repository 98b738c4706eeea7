//! The objects that programs hold. Each is an id, and a share in its domain.

mod domain;
mod endpoint;
mod peers;
mod queues;

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use domain::open_domain;
use parking_lot::Mutex;
use selvedge_core::provider::{Origin, spawn_without_signals};
use selvedge_core::{Error, ObjectId, Result};

use crate::Transport;
use crate::engine::Engine;
use crate::monitor::{Driven, Monitor, Pace};
use crate::table::Id;

/// A spinning wait reads the clock this often.
const SPINS_PER_CLOCK: usize = 32;

/// After this long it yields as well, since the peer may be waiting for this very core.
const SPIN_ALONE: Duration = Duration::from_micros(4);

enum ProgressThread {
    Unstarted,
    Running(JoinHandle<()>),
    Stopped,
}

/// What a domain's handles share. The last of them stops the progress thread.
struct Shared<T: Transport> {
    monitor: Arc<Monitor<Engine<T>>>,
    thread: Mutex<ProgressThread>,
    serial: u64,
    origin: Origin,
    spin: Duration,
}

impl<T: Transport> Shared<T> {
    fn object_id<O>(&self, id: Id<O>) -> ObjectId {
        ObjectId::new(self.serial, id.word())
    }

    fn own<O>(&self, object: ObjectId, what: &str) -> Result<Id<O>> {
        object.index_in(self.serial, what).map(Id::from_word)
    }

    /// Runs `body` under the lock.
    #[inline(always)]
    fn with<R>(&self, body: impl FnOnce(&mut Engine<T>) -> R) -> Result<R> {
        self.origin.check()?;
        Ok(self.monitor.with(body))
    }

    /// Runs `body` under the lock, then sends whatever it queued.
    fn act<R>(&self, body: impl FnOnce(&mut Engine<T>) -> Result<R>) -> Result<R> {
        self.with(|engine| {
            let result = body(engine);
            engine.push_out();
            result
        })?
    }

    /// Makes progress, then runs `body` under the same lock.
    #[inline(always)]
    fn drive<R>(&self, body: impl FnOnce(&mut Engine<T>) -> R) -> Result<R> {
        self.origin.check()?;
        let mut locked = self.monitor.lock();
        locked.state().progress(Pace::Quick);
        let result = body(locked.state());
        locked.release();
        Ok(result)
    }

    /// Drives the domain until `check` finds something: spinning at first, then asleep.
    #[inline]
    fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut check: impl FnMut(&mut Engine<T>) -> Option<R>,
    ) -> Result<Option<R>> {
        let spin = timeout.map_or(self.spin, |timeout| timeout.min(self.spin));
        let tries = if spin.is_zero() { 1 } else { SPINS_PER_CLOCK };
        let (mut times, mut streamed) = (None, false);
        let start = loop {
            for _ in 0..tries {
                let found = self.drive(|engine| {
                    streamed |= engine.protocol.streamed;
                    check(engine)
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

    fn start_thread(&self) -> Result<()> {
        self.origin.check()?;
        let mut thread = self.thread.lock();
        match *thread {
            ProgressThread::Unstarted => {}
            ProgressThread::Running(_) => return Ok(()),
            ProgressThread::Stopped => {
                return Err(Error::invalid("this domain's progress thread was stopped for good"));
            }
        }
        self.monitor.with(|engine| engine.honours_more = false);
        let monitor = self.monitor.clone();
        let running = spawn_without_signals("selvedge", move || monitor.drive_until_stopped())?;
        *thread = ProgressThread::Running(running);
        Ok(())
    }

    fn stop_thread(&self) -> Result<()> {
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

impl<T: Transport> Drop for Shared<T> {
    fn drop(&mut self) {
        if self.stop_thread().is_err() {
            // The state may have been half changed at the fork, and its fds are the parent's too.
            let thread = mem::replace(self.thread.get_mut(), ProgressThread::Stopped);
            let _ = ManuallyDrop::new((self.monitor.clone(), thread));
        }
    }
}
