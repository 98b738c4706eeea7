//! Takes connections' fds from a forked child.
//!
//! The kernel tells peers of a death when such an fd is released, which a child's copy would prevent.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// A bit for each fd that Linux allows by default. Atomics, since a child may not take a lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn blank_marked() {
    // SAFETY: these calls are allowed after a fork, and each marked fd stays open for its owner.
    unsafe {
        for (index, word) in MARKED.iter().enumerate().take(WORDS_USED.load(SeqCst)) {
            let bits = word.swap(0, SeqCst);
            for fd in
                (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| (index * 64 + bit) as RawFd)
            {
                // Closing first makes room at the fd limit. No other thread is here to take the number.
                libc::close(fd);
                let blank = libc::eventfd(0, libc::EFD_CLOEXEC);
                if blank != fd {
                    libc::dup3(blank, fd, libc::O_CLOEXEC);
                    libc::close(blank);
                }
            }
        }
    }
}

/// The owner of an fd that, in a forked child, refers to nothing.
#[derive(Debug)]
pub struct Uninherited<T> {
    owner: T,
    number: usize,
}

// A borrowed fd could be closed and reused while a forgotten owner left it marked.
impl<T: AsFd + 'static> Uninherited<T> {
    /// Keeps the fd of `owner` from children.
    pub fn new(owner: T) -> Self {
        // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
        if !WATCHING.load(SeqCst) {
            // SAFETY: the handler does only what is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(blank_marked)) };
            WATCHING.store(true, SeqCst);
        }
        let number = owner.as_fd().as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self { owner, number }
    }
}

impl<T> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsFd> AsFd for Uninherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if let Some(word) = MARKED.get(self.number / 64) {
            word.fetch_and(!(1 << (self.number % 64)), SeqCst);
        }
    }
}
