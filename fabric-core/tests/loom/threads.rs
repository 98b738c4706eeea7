//! Loom's stand-ins for what the biased lock needs of the system.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::sync::atomic::fence;
pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use loom::sync::{Mutex, MutexGuard};

use crate::biased::Seat;

/// The first lock earns the favour, and after a revocation two in a row do.
pub const FIRST_RUN: u32 = 1;

thread_local! {
    /// Loom runs all of a model's threads on one.
    pub static FENCES_OTHERS: Cell<bool> = const { Cell::new(true) };
}

pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    /// Loom fails unless every earlier call happened before this one.
    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

pub struct TurnMutex {
    guard: RefCell<Option<MutexGuard<'static, ()>>>,
    mutex: Mutex<()>,
}

impl TurnMutex {
    pub fn new() -> Self {
        Self { guard: RefCell::new(None), mutex: Mutex::new(()) }
    }

    pub fn give_way(&self) {}

    pub fn lock(&self, _thread: usize, _is_held: impl Fn() -> bool) -> bool {
        // SAFETY: a lock does not move while it is held, and the guard is dropped before the mutex.
        let guard = unsafe { &*std::ptr::from_ref(&self.mutex) }.lock().unwrap();
        self.guard.replace(Some(guard));
        false
    }

    pub unsafe fn unlock(&self) {
        drop(self.guard.take());
    }
}

pub struct OwnedSeat(Box<Seat>);

impl OwnedSeat {
    pub fn nobodys() -> Self {
        Self(Box::new(Seat { is_favoured: AtomicBool::new(false), thread: AtomicUsize::new(0) }))
    }

    pub fn take() -> Option<Self> {
        Some(Self::nobodys())
    }

    pub fn get(&self) -> &Seat {
        &self.0
    }
}

pub fn thread_id() -> usize {
    loom::thread_local!(static BLOCK: &'static u64 = Box::leak(Box::new(0)));
    BLOCK.with(|block| std::ptr::from_ref(*block).addr())
}

pub fn holds(seat: &Seat, thread: usize) -> bool {
    seat.thread.load(Relaxed) == thread
}

pub fn is_favoured(seat: &Seat) -> bool {
    seat.is_favoured.load(Relaxed)
}

pub fn can_fence_others() -> bool {
    true
}

/// Paired with [`fence_others`] it is a full fence, and alone it is none.
pub fn light_fence() {
    if FENCES_OTHERS.get() {
        fence(SeqCst);
    }
}

pub fn fence_others() {
    fence(SeqCst);
}

pub fn wait_until(is_done: impl Fn() -> bool) {
    while !is_done() {
        loom::thread::yield_now();
    }
}
