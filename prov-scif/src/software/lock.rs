//! A lock among threads and processes, which holds its holder's pid so as to outlive it.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};

use crate::backend::poll;

#[repr(transparent)]
pub(super) struct Lock(AtomicU64);

/// A pid beside its complement, so that a stray write by the peer names no process.
fn word_of(holder: Pid) -> u64 {
    let pid = holder.as_raw_pid() as u32;
    u64::from(!pid) << 32 | u64::from(pid)
}

fn holder_of(word: u64) -> Option<Pid> {
    Pid::from_raw((word as i32).max(0)).filter(|holder| word_of(*holder) == word)
}

/// A zombie still takes signals, and its parent may be the one who waits for the lock.
fn has_ended(process: Pid) -> bool {
    match pidfd_open(process, PidfdFlags::empty()) {
        Ok(fd) => poll(fd.as_fd(), PollFlags::IN, Some(Duration::ZERO))
            .is_ok_and(|shown| !shown.is_empty()),
        // It is gone, or there is no fd to spare.
        Err(_) => test_kill_process(process) == Err(Errno::SRCH),
    }
}

/// Sleeps that grow, since a lock can be held for as long as a call blocks.
pub(super) struct Naps(Duration);

impl Naps {
    pub fn new() -> Self {
        Self(Duration::from_micros(20))
    }

    pub fn take(&mut self) {
        thread::sleep(self.0);
        self.0 = (self.0 * 5 / 4).min(Duration::from_millis(2));
    }
}

fn is_held(word: u64) -> bool {
    holder_of(word).is_some_and(|holder| !has_ended(holder))
}

pub(super) struct Guard<'a>(&'a Lock);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0.0.store(0, SeqCst);
    }
}

impl Lock {
    pub fn is_held(&self) -> bool {
        is_held(self.0.load(SeqCst))
    }

    pub fn try_lock(&self) -> Option<Guard<'_>> {
        let take = |word| (!is_held(word)).then(|| word_of(getpid()));
        self.0.try_update(SeqCst, SeqCst, take).ok().map(|_| Guard(self))
    }

    pub fn lock(&self) -> Guard<'_> {
        let mut naps = Naps::new();
        loop {
            match self.try_lock() {
                Some(guard) => return guard,
                None => naps.take(),
            }
        }
    }

    pub fn with<R>(&self, body: impl FnOnce() -> R) -> R {
        let _guard = self.lock();
        body()
    }
}

#[test]
fn a_stray_write_that_looks_like_a_live_pid_holds_no_lock() {
    let (done, finished) = std::sync::mpsc::channel();
    thread::spawn(move || done.send(Lock(1.into()).with(|| 7)));
    assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(7));
}
