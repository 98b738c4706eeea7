//! Closes connection managers' fds in a forked child.
//!
//! The kernel tells peers of a death when that fd is released, which a child's copy would prevent.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

const VACANT: RawFd = -1;

/// Atomics, since a child may not take a lock. Fds past this many are simply inherited.
static FDS: [AtomicI32; 1024] = [const { AtomicI32::new(VACANT) }; 1024];

extern "C" fn close_all() {
    for fd in FDS.iter().map(|slot| slot.swap(VACANT, SeqCst)).filter(|fd| *fd != VACANT) {
        // SAFETY: the fd's owner is never used or dropped in a child.
        unsafe { libc::close(fd) };
    }
}

pub(super) fn keep_from_children(fd: RawFd) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handler only uses atomics and `close`, which are allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(close_all)) };
    });
    FDS.iter().any(|slot| slot.compare_exchange(VACANT, fd, SeqCst, SeqCst).is_ok());
}

pub(super) fn forget(fd: RawFd) {
    FDS.iter().any(|slot| slot.compare_exchange(fd, VACANT, SeqCst, SeqCst).is_ok());
}
