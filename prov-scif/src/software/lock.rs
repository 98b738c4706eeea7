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

impl Lock {
    pub fn with<R>(&self, body: impl FnOnce() -> R) -> R {
        let (own, mut expected) = (word_of(getpid()), 0);
        while let Err(word) = self.0.compare_exchange(expected, own, SeqCst, SeqCst) {
            let is_free = holder_of(word).is_none_or(has_ended);
            expected = if is_free { word } else { 0 };
            thread::sleep(Duration::from_micros(20));
        }
        let result = body();
        self.0.store(0, SeqCst);
        result
    }
}

#[test]
fn a_stray_write_that_looks_like_a_live_pid_holds_no_lock() {
    let (done, finished) = std::sync::mpsc::channel();
    thread::spawn(move || done.send(Lock(1.into()).with(|| 7)));
    assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(7));
}
