//! Loom's stand-ins for the locks, and for the fds that threads sleep on.

use std::sync::Arc;
use std::time::Instant;

pub use loom::sync::MutexGuard;
pub use loom::sync::atomic::{AtomicU32, fence};
use selvedge_core::provider::Signal;

use crate::monitor::Pace;

pub fn is_interrupted() -> bool {
    false
}

pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn give_way(&self) {}

    pub fn lock_if_favoured(&self) -> Option<MutexGuard<'_, T>> {
        Some(self.lock())
    }
}

#[derive(Default)]
pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn wait<T>(&self, guard: MutexGuard<'_, T>, _deadline: Option<Instant>) {
        drop(self.0.wait(guard));
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

#[derive(Clone, Copy, Default)]
struct State {
    readable: bool,
    has_edge: bool,
}

/// One of a set of fds that a thread can poll together.
#[derive(Clone)]
pub struct Fd {
    set: Arc<(Mutex<[State; 2]>, loom::sync::Condvar)>,
    index: usize,
}

impl Fd {
    pub fn pair() -> [Self; 2] {
        let set = Arc::new((Mutex::new(Default::default()), Default::default()));
        [0, 1].map(|index| Self { set: set.clone(), index })
    }

    /// Sleeps until an fd of the set is readable; if `on_edge`, one written since the last time.
    pub fn poll(&self, on_edge: bool) {
        let mut states = self.set.0.lock();
        while !states
            .iter_mut()
            .any(|state| state.readable && (std::mem::take(&mut state.has_edge) || !on_edge))
        {
            states = self.set.1.wait(states).unwrap();
        }
    }

    /// The other fd of its set.
    pub fn partner(&self) -> Self {
        Self { set: self.set.clone(), index: 1 - self.index }
    }

    pub fn is_readable(&self) -> bool {
        self.set.0.lock()[self.index].readable
    }
}

impl Signal for Fd {
    fn raise(&self) {
        self.set.0.lock()[self.index] = State { readable: true, has_edge: true };
        self.set.1.notify_all();
    }

    fn lower(&self) {
        self.set.0.lock()[self.index].readable = false;
    }
}

pub struct WaitSet {
    pub kick: Fd,
}

impl WaitSet {
    pub fn sleep(&self, _deadline: Option<Instant>) -> Pace {
        self.kick.poll(false);
        Pace::Thorough
    }
}
