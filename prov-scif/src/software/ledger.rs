//! What both ends know of one end: its windows, its unread bytes and its late transfers.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use selvedge_core::provider::Origin;

use super::lock::Lock;
use super::slot::Slot;
use super::turn::Turn;
use crate::descriptor::OnFork;

pub(crate) const MOST_WINDOWS: usize = 16384;
const MOST_LATE: usize = 1024;

#[repr(C)]
pub(super) struct Book {
    /// Bytes that this end has sent and the peer has not received.
    pub queued: AtomicU32,
    pub registering: Lock,
    pub landing: Lock,
    pub sending: Turn,
    pub receiving: Turn,
    /// No slot from here on has ever been used.
    pub slots_used: AtomicUsize,
    pub late_count: AtomicUsize,
    pub slots: [Slot; MOST_WINDOWS],
    /// Each job's four words, and their checksum.
    pub late: [[AtomicU64; 5]; MOST_LATE],
}

/// A mapped [`Book`]. Unlike other mappings, a forked child inherits it, unless it is withheld.
pub(super) struct Ledger {
    book: *const Book,
    /// The only process that has it, if it is withheld.
    only_in: Option<Origin>,
}

// SAFETY: a book holds only atomics.
unsafe impl Send for Ledger {}
// SAFETY: as above.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// `file` holds a book at `offset`, and can't shrink.
    pub fn map(file: BorrowedFd<'_>, offset: u64, on_fork: OnFork) -> Result<Self> {
        let (len, rights) = (size_of::<Book>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses an unused range.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset) };
        let only_in = (on_fork == OnFork::Withhold).then(Origin::current);
        let ledger = Self { book: start?.cast(), only_in };
        if only_in.is_some() {
            // SAFETY: this is the range just mapped, and a child checks `is_mapped` before any use.
            unsafe { mm::madvise(ledger.book.cast_mut().cast(), len, Advice::LinuxDontFork) }?;
        }
        Ok(ledger)
    }

    pub fn is_mapped(&self) -> bool {
        !self.only_in.is_some_and(|origin| origin.is_inherited())
    }
}

impl Deref for Ledger {
    type Target = Book;

    fn deref(&self) -> &Book {
        assert!(self.is_mapped(), "the endpoint belongs to the parent process");
        // SAFETY: the pages are mapped and aligned, and any bits are valid atomics.
        unsafe { &*self.book }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        if self.is_mapped() {
            // SAFETY: this is the range that was mapped, and nothing borrows it any more.
            let _ = unsafe { mm::munmap(self.book.cast_mut().cast(), size_of::<Book>()) };
        }
    }
}
