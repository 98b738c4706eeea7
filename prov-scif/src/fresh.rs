//! Offsets that no window has had.
//!
//! The drivers know a window only by its offset, and give a freed one out again at once. A stale
//! token would then reach the next window. So offsets are chosen here, downwards from the identity's.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::identity::IDENTITY_OFFSET;

pub(crate) const FRESH: Range<u64> = 0x3000_0000_0000_0000..IDENTITY_OFFSET;
const SPAN: u64 = FRESH.end - FRESH.start;
/// Marks a count that has been through the whole range, which takes an exbibyte of windows.
const WRAPPED: u64 = 1 << 63;

/// Counts the bytes given out. Forked children share it, as they may share a connection.
#[derive(Clone, Copy)]
pub(crate) struct FreshOffsets(&'static AtomicU64);

impl FreshOffsets {
    /// The count of this process and its kin.
    pub fn shared() -> Result<Self> {
        // Not a `OnceLock`, which a fork could leave locked.
        static COUNT: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());
        if COUNT.load(SeqCst).is_null() {
            let (len, rights) = (size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: the kernel chooses an unused range, and only one that nobody has seen is unmapped.
            unsafe {
                let page = mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::SHARED)?;
                if COUNT.compare_exchange(ptr::null_mut(), page.cast(), SeqCst, SeqCst).is_err() {
                    mm::munmap(page, len)?;
                }
            }
        }
        // SAFETY: the page is aligned, zeroed at first, and mapped for ever.
        Ok(Self(unsafe { &*COUNT.load(SeqCst) }))
    }

    /// Has `register` make a window of `len` bytes, in whole pages, and returns it with its offset.
    pub fn place<T>(self, len: usize, register: impl Fn(u64) -> Result<T>) -> Result<(T, u64)> {
        // With a gap above it, so that no range runs on into a window that happens to be there.
        let mut step = len as u64 + page_size() as u64;
        while step <= SPAN {
            let advance = |count| match (count & !WRAPPED) + step {
                ..=SPAN => count + step,
                _ => WRAPPED | step,
            };
            let before = self.0.update(SeqCst, SeqCst, advance);
            let offset = FRESH.end - (advance(before) & !WRAPPED);
            match register(offset) {
                Ok(window) => return Ok((window, offset)),
                // The program has put a window here itself, which may be long.
                Err(Errno::ADDRINUSE) => step *= 2,
                Err(errno) => {
                    // Or else a few absurd lengths would use the range up.
                    let _ = self.0.compare_exchange(advance(before), before, SeqCst, SeqCst);
                    return Err(errno);
                }
            }
        }
        Err(Errno::NOMEM)
    }

    /// Whether any of these offsets has been given out.
    pub fn has_given(self, start: u64, len: usize) -> bool {
        let lowest = FRESH.end - self.0.load(SeqCst).min(SPAN);
        start < FRESH.end && lowest < start.saturating_add(len as u64)
    }
}

#[test]
fn failures_use_up_nothing_and_the_count_goes_round() {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let (offsets, page, half) = (FreshOffsets(&COUNT), page_size(), SPAN as usize / 2);
    assert_eq!(offsets.place(half, |_| Err::<(), _>(Errno::NOMEM)), Err(Errno::NOMEM));
    assert!(!offsets.has_given(FRESH.end - page as u64, page));
    let [first, second] = [0; 2].map(|_| offsets.place(half, |_| Ok(())).unwrap().1);
    assert!(first == second && offsets.has_given(FRESH.start, page));
    assert!(!offsets.has_given(FRESH.start - page as u64, page));
}
