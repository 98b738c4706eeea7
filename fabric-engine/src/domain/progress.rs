//! A worker's progress thread.
//!
//! One that only stands by, to answer peers, must not slow a program that polls. So it takes no lock while the program's
//! calls keep coming, and drives the worker from when they stop until the next.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use selvedge_core::provider::{Origin, spawn_without_signals};
use selvedge_core::{Error, Result};

use crate::transport::Transport;
use crate::worker::{Heartbeat, Monitor, Worker};

/// Longer than any kernel's coarse clock takes to move, which is when a polling program's heart beats.
const NAP: Duration = Duration::from_millis(12);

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
    stands_by: Arc<AtomicBool>,
}

fn run<T: Transport>(monitor: &Monitor<Worker<T>>, heartbeat: &Heartbeat, stands_by: &AtomicBool) {
    Heartbeat::ignore_this_thread();
    let stands_by = || stands_by.load(Ordering::Acquire);
    loop {
        while stands_by() && heartbeat.take() {
            thread::park_timeout(NAP);
        }
        if !monitor.drive_until(|| stands_by() && heartbeat.is_pending()) {
            return;
        }
    }
}

impl<T: Transport> Progress<T> {
    pub fn new(monitor: Monitor<Worker<T>>, serial: u64) -> Self {
        let (thread, stands_by) = (Mutex::new(Thread::Unstarted), Arc::new(AtomicBool::new(true)));
        Self { monitor: Arc::new(monitor), origin: Origin::current(), serial, thread, stands_by }
    }

    /// A thread that drives goes on doing so.
    pub fn start(&self, duty: Duty) -> Result<()> {
        self.origin.check()?;
        let mut thread = self.thread.lock();
        match (&*thread, duty) {
            (Thread::Stopped, Duty::Drive) => {
                return Err(Error::invalid("this domain's progress thread was stopped for good"));
            }
            (Thread::Stopped | Thread::Running(_), Duty::StandBy) => return Ok(()),
            (_, Duty::Drive) if self.stands_by.swap(false, Ordering::Release) => {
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
        let (monitor, stands_by) = (self.monitor.clone(), self.stands_by.clone());
        *thread = Thread::Running(spawn_without_signals("selvedge", move || {
            run(&monitor, &heartbeat, &stands_by)
        })?);
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        self.origin.check()?;
        let before = mem::replace(&mut *self.thread.lock(), Thread::Stopped);
        if let Thread::Running(thread) = before {
            self.monitor.stop();
            self.stands_by.store(false, Ordering::Release);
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
