//! Shows a progress thread that stands by, without the worker's lock, that the program is driving the worker.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    static IS_IGNORED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Default)]
pub(crate) struct Heartbeat(Arc<AtomicBool>);

impl Heartbeat {
    pub fn ignore_this_thread() {
        IS_IGNORED.set(true);
    }

    pub fn beat(&self) {
        if !IS_IGNORED.get() {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// Whether it has beaten since it was last taken.
    pub fn is_pending(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
