//! A lock among threads and processes, which holds its holder's pid so as to outlive it.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};

use crate::backend::poll;

#[repr(transparent)]
pub(super) struct Lock(AtomicI32);

/// A zombie still takes signals, and its parent may be the one who waits for the lock.
fn has_ended(process: Pid) -> bool {
    match pidfd_open(process, PidfdFlags::empty()) {
        Ok(fd) => poll(fd.as_fd(), PollFlags::IN, Some(Duration::ZERO))
            .is_ok_and(|shown| !shown.is_empty()),
        // It is gone, or there is no fd to spare.
        Err(_) => test_kill_process(process) == Err(Errno::SRCH),
    }
}

impl Lock {
    pub fn with<R>(&self, body: impl FnOnce() -> R) -> R {
        let (own, mut expected) = (getpid().as_raw_pid(), 0);
        while let Err(holder) = self.0.compare_exchange(expected, own, SeqCst, SeqCst) {
            let is_free = Pid::from_raw(holder.max(0)).is_none_or(has_ended);
            expected = if is_free { holder } else { 0 };
            thread::sleep(Duration::from_micros(20));
        }
        let result = body();
        self.0.store(0, SeqCst);
        result
    }
}
