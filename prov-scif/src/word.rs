//! Stores a word that may lie across the bus.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use selvedge_core::{Memory, Result};

/// A plain store between fences, since PCIe does not make a read-modify-write atomic. A `SeqCst`
/// store would be one. The second fence pushes the word out of a write-combining buffer.
pub(crate) fn store(memory: &Memory, within: usize, value: u64) -> Result<()> {
    fence(SeqCst);
    memory.store_word(within, value)?;
    fence(SeqCst);
    Ok(())
}
