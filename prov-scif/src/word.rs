//! Stores a word that may lie across the bus.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use selvedge_core::{Error, Memory, Result};

/// A plain store between fences, since PCIe does not make a read-modify-write atomic. A `SeqCst`
/// store would be one. The second fence pushes the word out of a write-combining buffer.
pub(crate) fn store(memory: &Memory, within: usize, value: u64) -> Result<()> {
    let word = memory.span(within, size_of::<u64>())?.as_ptr().cast::<AtomicU64>();
    if !word.is_aligned() {
        return Err(Error::invalid(format!("offset {within} is not a multiple of 8")));
    }
    fence(SeqCst);
    // SAFETY: the word is mapped, writable and aligned, and `Memory` is never lent as a slice.
    unsafe { &*word }.store(value, Relaxed);
    fence(SeqCst);
    Ok(())
}
