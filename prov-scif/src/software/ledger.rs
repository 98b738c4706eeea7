//! What both ends know of one end: its windows, its unread bytes and its late transfers.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use rustix::io::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::lock::Lock;
use super::slot::Slot;

const MOST_WINDOWS: usize = 16384;
const MOST_LATE: usize = 1024;

#[repr(C)]
pub(super) struct Book {
    /// Bytes that this end has sent and the peer has not received.
    pub queued: AtomicU32,
    pub registering: Lock,
    pub landing: Lock,
    /// No slot from here on has ever been used.
    pub slots_used: AtomicUsize,
    pub late_count: AtomicUsize,
    pub slots: [Slot; MOST_WINDOWS],
    pub late: [[AtomicU64; 4]; MOST_LATE],
}

/// A mapped [`Book`]. Unlike other mappings, a forked child inherits it.
pub(super) struct Ledger(*const Book);

// SAFETY: a book holds only atomics.
unsafe impl Send for Ledger {}
// SAFETY: as above.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// `file` holds a book at `offset`, and can't shrink.
    pub fn map(file: BorrowedFd<'_>, offset: u64) -> Result<Self> {
        let (len, rights) = (size_of::<Book>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses an unused range.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset) };
        Ok(Self(start?.cast()))
    }
}

impl Deref for Ledger {
    type Target = Book;

    fn deref(&self) -> &Book {
        // SAFETY: the pages are mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.0 }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.0.cast_mut().cast(), size_of::<Book>()) };
    }
}
