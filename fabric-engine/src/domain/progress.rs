//! A worker's progress thread.
//!
//! One that only stands by, to answer peers, must not slow a program that polls. So it takes no lock while the program's
//! calls keep coming, and drives the worker from when they stop until the next.
//!
//! One that drives would be woken by every message, and would take the lock or the core from a program that spins. So it
//! steps aside for as long as such a program keeps finding entries by itself. Where its spins are too short for that, the
//! thread soon stops trying.

use std::iter;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use selvedge_core::provider::{Origin, spawn_without_signals};
use selvedge_core::{Error, Result};

use super::spin::Backoff;
use crate::transport::Transport;
use crate::worker::{Driven, Heartbeat, Monitor, Pace, Worker};

/// Longer than any kernel's coarse clock takes to move, which is when a polling program's heart beats.
const STANDBY_NAP: Duration = Duration::from_millis(12);
/// A program that stops spinning and sleeps on a wait fd may hear of its next entry two naps late. Each nap's end costs
/// it a thread switch, so they grow from the first to the longest.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    StandBy,
    Drive,
}

enum Thread {
    Unstarted,
    Running(JoinHandle<()>),
    Stopped,
}

/// The last handle to the worker stops its thread.
pub(super) struct Progress<T: Transport> {
    pub monitor: Arc<Monitor<Worker<T>>>,
    pub origin: Origin,
    pub serial: u64,
    thread: Mutex<Thread>,
    /// `None` once it is stopped.
    duty: Arc<Mutex<Option<Duty>>>,
}

fn run<T: Transport>(
    monitor: &Monitor<Worker<T>>,
    heartbeat: &Heartbeat,
    duty: &Mutex<Option<Duty>>,
) {
    Heartbeat::ignore_this_thread();
    let is_on = |wanted| *duty.lock() == Some(wanted);
    let mut backoff = Backoff::default();
    loop {
        while is_on(Duty::StandBy) && heartbeat.take() {
            thread::park_timeout(STANDBY_NAP);
        }
        heartbeat.take_spin();
        let should_pause = || match is_on(Duty::StandBy) {
            true => heartbeat.is_pending(),
            false => heartbeat.take_spin() && !backoff.skip(),
        };
        if !monitor.drive_until(should_pause) {
            return;
        }
        if is_on(Duty::Drive) {
            // The program may have stopped spinning before the news that woke this thread.
            monitor.with(|worker| {
                worker.progress(Pace::Thorough);
                heartbeat.take_find();
            });
            let lengths = iter::successors(Some(FIRST_NAP), |last| {
                Some(LONGEST_NAP.min(*last + FIRST_NAP / 4))
            });
            let went_on =
                |length: &Duration| nap(*length) && heartbeat.take_find() && is_on(Duty::Drive);
            // In the first nap, it may only have found what this thread had left for it.
            backoff.note_try(lengths.take_while(went_on).count() > 1);
        }
    }
}

/// Returns false if it was woken early.
fn nap(length: Duration) -> bool {
    let start = Instant::now();
    thread::park_timeout(length);
    start.elapsed() >= length
}

impl<T: Transport> Progress<T> {
    pub fn new(monitor: Monitor<Worker<T>>, serial: u64) -> Self {
        let (thread, duty) =
            (Mutex::new(Thread::Unstarted), Arc::new(Mutex::new(Some(Duty::StandBy))));
        Self { monitor: Arc::new(monitor), origin: Origin::current(), serial, thread, duty }
    }

    /// A thread that drives goes on doing so, and is called back if it has stepped aside.
    pub fn start(&self, duty: Duty) -> Result<()> {
        self.origin.check()?;
        let mut thread = self.thread.lock();
        match (&*thread, duty) {
            (Thread::Stopped, Duty::Drive) => {
                return Err(Error::invalid("this domain's progress thread was stopped for good"));
            }
            (Thread::Stopped | Thread::Running(_), Duty::StandBy) => return Ok(()),
            (_, Duty::Drive) if self.duty.lock().replace(duty) != Some(duty) => {
                self.monitor.with(|worker| worker.honours_more = false)
            }
            _ => {}
        }
        if let Thread::Running(running) = &*thread {
            running.thread().unpark();
            return Ok(());
        }
        let heartbeat = self.monitor.with(|worker| worker.heartbeat.clone());
        heartbeat.beat();
        let (monitor, duty) = (self.monitor.clone(), self.duty.clone());
        *thread = Thread::Running(spawn_without_signals("selvedge", move || {
            run(&monitor, &heartbeat, &duty)
        })?);
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        self.origin.check()?;
        let before = mem::replace(&mut *self.thread.lock(), Thread::Stopped);
        if let Thread::Running(thread) = before {
            self.monitor.stop();
            *self.duty.lock() = None;
            thread.thread().unpark();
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
            let thread = mem::replace(self.thread.get_mut(), Thread::Stopped);
            let _ = ManuallyDrop::new((self.monitor.clone(), thread));
        }
    }
}
