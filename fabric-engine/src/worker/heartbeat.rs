//! Shows the progress thread, without the worker's lock, that the program is driving the worker.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A program that sleeps on wait fds finds each queue empty once or twice for each wake-up. One that spins gets this far.
const EMPTY_LOOKS_PER_QUEUE: usize = 16;

thread_local! {
    static IS_IGNORED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Signs {
    has_beaten: AtomicBool,
    empty_looks: AtomicUsize,
    has_spun: AtomicBool,
    has_found: AtomicBool,
}

#[derive(Clone, Default)]
pub(crate) struct Heartbeat(Arc<Signs>);

impl Heartbeat {
    pub fn ignore_this_thread() {
        IS_IGNORED.set(true);
    }

    pub fn beat(&self) {
        if !IS_IGNORED.get() {
            self.0.has_beaten.store(true, Relaxed);
        }
    }

    /// Whether it has beaten since it was last taken.
    pub fn is_pending(&self) -> bool {
        self.0.has_beaten.load(Relaxed)
    }

    pub fn take(&self) -> bool {
        self.0.has_beaten.swap(false, Relaxed)
    }

    /// Counts the program's look at one of the worker's `queues`. The caller has the worker's lock.
    #[inline]
    pub fn note_look(&self, has_found: bool, queues: usize) {
        if has_found {
            return self.0.has_found.store(true, Relaxed);
        }
        let looks = self.0.empty_looks.load(Relaxed).saturating_add(1);
        self.0.empty_looks.store(looks, Relaxed);
        if looks > EMPTY_LOOKS_PER_QUEUE * queues {
            self.0.has_spun.store(true, Relaxed);
        }
    }

    /// Whether the program has spun since the last call.
    pub fn take_spin(&self) -> bool {
        self.0.empty_looks.store(0, Relaxed);
        self.0.has_spun.swap(false, Relaxed)
    }

    /// Whether it has found anything since the last call.
    pub fn take_find(&self) -> bool {
        self.0.has_found.swap(false, Relaxed)
    }
}

#[test]
fn draining_any_number_of_queues_at_each_wake_up_is_no_spin() {
    let heartbeat = Heartbeat::default();
    let spins = |queues, rounds| {
        (0..queues * rounds).for_each(|_| heartbeat.note_look(false, queues));
        heartbeat.take_spin()
    };
    assert_eq!([spins(1, 100), spins(1000, 100)], [true; 2]);
    assert!((0..100).all(|_| !spins(1, 2) && !spins(1000, 2)));
}
