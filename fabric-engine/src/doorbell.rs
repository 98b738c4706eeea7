//! Lets a process sleep on shared memory without a wake-up being lost.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sync::{AtomicU32, fence};

/// A flag that a sleeper sets and a publisher tests. Each side writes, fences and then reads, so
/// either the sleeper sees the news or the publisher sees the flag.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    /// Asks to be woken. The caller then looks for news once more before it sleeps.
    pub fn listen(&self) {
        // Every write is a swap, because loom does not order a store against a concurrent one.
        self.0.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Withdraws the request.
    pub fn ignore(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Whether the caller, having published, must wake the other side. True once per request.
    #[inline]
    pub fn must_ring(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}
