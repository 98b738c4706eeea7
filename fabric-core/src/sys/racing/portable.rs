//! The accesses for any processor, with the same contracts as those for x86-64.
//!
//! Each calls a function whose address comes out of assembly. To the caller that is foreign machine
//! code, of which the compiler can assume nothing.

use std::arch::asm;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

pub(crate) use {copy as copy_forward, copy as copy_short};

use super::Width;

macro_rules! call_unseen {
    ($function:path, $($argument:expr => $kind:ty),*) => {{
        let mut function: unsafe extern "C" fn($($kind),*) -> _ = $function;
        asm!("/* {} */", inout(reg) function, options(nostack, preserves_flags));
        function($($argument),*)
    }};
}

#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { call_unseen!(libc::memmove, to.cast() => _, from.cast() => _, len => _) };
}

/// Evaluates `$body` with `$cell` as the atomic of that width at `$at`.
macro_rules! with_cell {
    ($at:ident, $width:ident, |$cell:ident| $body:expr) => {
        with_cell!($at, $width, $cell, $body, One AtomicU8, Two AtomicU16, Four AtomicU32, Eight AtomicU64)
    };
    ($at:ident, $width:ident, $cell:ident, $body:expr, $($name:ident $atomic:ident),*) => {
        match $width {
            $(Width::$name => {
                let $cell = $atomic::from_ptr($at.cast());
                u64::from($body)
            })*
        }
    };
}

pub(crate) unsafe fn load(at: *mut u8, width: Width) -> u64 {
    unsafe extern "C" fn access(at: *mut u8, width: Width) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { with_cell!(at, width, |cell| cell.load(SeqCst)) }
    }
    // SAFETY: the caller's promise.
    unsafe { call_unseen!(access, at => _, width => _) }
}

pub(crate) unsafe fn compare_exchange(at: *mut u8, width: Width, expected: u64, new: u64) -> u64 {
    unsafe extern "C" fn access(at: *mut u8, width: Width, expected: u64, new: u64) -> u64 {
        // SAFETY: the caller's promise.
        unsafe {
            with_cell!(at, width, |cell| {
                let exchanged = cell.compare_exchange(expected as _, new as _, SeqCst, SeqCst);
                exchanged.unwrap_or_else(|found| found)
            })
        }
    }
    // SAFETY: the caller's promise.
    unsafe { call_unseen!(access, at => _, width => _, expected => _, new => _) }
}

pub(crate) unsafe fn store_word(at: *mut u8, value: u64) {
    unsafe extern "C" fn access(at: *mut u8, value: u64) {
        // SAFETY: the caller's promise.
        unsafe { AtomicU64::from_ptr(at.cast()) }.store(value, Relaxed);
    }
    // SAFETY: the caller's promise.
    unsafe { call_unseen!(access, at => _, value => _) }
}
