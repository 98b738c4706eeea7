//! A place in a ring, and the mark there.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Release};

use super::{LINE, mark};

/// A position, and its line.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub position: u64,
    pub line: *mut u8,
}

impl Cursor {
    /// Past so many short frames, of which none is in the ring's last line.
    #[inline(always)]
    pub fn after(self, frames: usize) -> Self {
        Self {
            position: self.position + (frames * LINE) as u64,
            line: self.line.wrapping_add(frames * LINE),
        }
    }

    #[inline(always)]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: a line is aligned, and in the ring.
        unsafe { AtomicU64::from_ptr(self.line.cast()) }
    }

    #[inline(always)]
    pub fn mark(self, order: Ordering) -> u64 {
        self.word().load(order)
    }

    /// Shows the reader a frame whose other bytes have been written.
    #[inline(always)]
    pub fn publish(self, len: u32) {
        self.word().store(mark(self.position, len), Release);
    }
}
