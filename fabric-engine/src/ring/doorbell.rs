//! Lets a process sleep on shared memory without a wake-up being lost.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{AtomicU32, fence};

/// How a sleeper wants to be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bell {
    /// In any way, since it polls this link whenever it wakes.
    Any = 1,
    /// In a way that tells it which link has news.
    Named,
}

/// A flag that a sleeper sets and a publisher tests. Each side writes, fences and then reads, so
/// either the sleeper sees the news or the publisher sees the flag.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU32);

impl Doorbell {
    /// Asks to be woken. The caller then looks for news once more before it sleeps.
    pub fn listen(&self, bell: Bell) {
        // A request that stands has been fenced. A publisher that is taking it away will ring.
        if self.0.load(Relaxed) != bell as u32 {
            // Every write is a swap, because loom does not order a store against a concurrent one.
            self.0.swap(bell as u32, Relaxed);
            fence(SeqCst);
        }
    }

    /// Withdraws the request.
    #[inline]
    pub fn ignore(&self) {
        if self.0.load(Relaxed) != 0 {
            self.0.swap(0, Relaxed);
        }
    }

    /// Whether the caller, having published, has to ask [`must_ring`](Self::must_ring).
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) != 0
    }

    /// How the caller, having published, must wake the other side. Once per request.
    #[inline]
    pub fn must_ring(&self) -> Option<Bell> {
        fence(SeqCst);
        let seen = self.0.load(Relaxed);
        if seen == 0 {
            return None;
        }
        // Across a bus the swap is not atomic, and may erase a request that it did not read.
        match self.0.swap(0, Relaxed).max(seen) {
            word if word == Bell::Any as u32 => Some(Bell::Any),
            _ => Some(Bell::Named),
        }
    }
}
