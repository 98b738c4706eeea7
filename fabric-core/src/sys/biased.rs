//! A lock that costs its usual thread no atomic read-modify-write and no fence.
//!
//! A thread that takes the lock many times in a row becomes its favourite, and from then on only
//! marks its own seat. Any other thread takes a mutex, ends the favour, makes every core execute a
//! fence, and waits for the seat to empty. That takes microseconds, so each time it happens the run
//! that earns the favour doubles.
#![allow(unsafe_code)]

use std::hint::cold_path;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::threads::{
    AtomicUsize, FIRST_RUN, RawMutex, SEATS, UnsafeCell, can_fence_others, fence_others,
    light_fence, thread_id, wait_until,
};

const LONGEST_RUN: u32 = 1 << 20;
/// The index of a seat that no thread is given.
const NOBODY: usize = 0;
/// Added to a seat's thread id, which is even, while that thread holds the lock.
const INSIDE: usize = 1;

/// Who has lately taken the mutex.
struct History {
    thread: usize,
    run: u32,
    run_needed: u32,
}

/// A mutex that is almost free for a thread that has it to itself.
pub struct BiasedLock<T> {
    /// The index of the favourite's seat. It changes only under the mutex.
    favoured: AtomicUsize,
    /// A seat is its thread's for good, since that may be about to mark it at any time.
    seats: [AtomicUsize; SEATS],
    mutex: RawMutex,
    history: UnsafeCell<History>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value and the history.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// An unlocked lock, with no favourite.
    pub fn new(value: T) -> Self {
        // The first call is slow, and is better made here than between two messages.
        can_fence_others();
        Self {
            favoured: AtomicUsize::new(NOBODY),
            seats: std::array::from_fn(|_| AtomicUsize::new(0)),
            mutex: RawMutex::new(),
            history: UnsafeCell::new(History { thread: 0, run: 0, run_needed: FIRST_RUN }),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for the lock. A thread that holds it already waits for ever.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let (thread, favoured) = (thread_id(), self.favoured.load(Relaxed));
        let seat = &self.seats[favoured % SEATS];
        if seat.load(Relaxed) == thread {
            seat.store(thread + INSIDE, Relaxed);
            // With `fence_others`, either this sees the favour end or the other thread sees the mark.
            light_fence();
            if self.favoured.load(Relaxed) == favoured {
                return BiasedGuard { lock: self, seat: Some(seat), lent: PhantomData };
            }
            seat.store(thread, Release);
        }
        cold_path();
        BiasedGuard { lock: self, seat: self.lock_mutex(), lent: PhantomData }
    }

    /// Returns the caller's seat if it has become the favourite, and otherwise keeps the mutex.
    #[inline(never)]
    fn lock_mutex(&self) -> Option<&AtomicUsize> {
        self.mutex.lock();
        // SAFETY: the mutex guards the history.
        let (history, thread) = (unsafe { &mut *self.history.get() }, thread_id());
        let favoured = self.favoured.load(Relaxed);
        if favoured != NOBODY {
            self.favoured.store(NOBODY, Relaxed);
            fence_others();
            wait_until(|| self.seats[favoured].load(Acquire) & INSIDE == 0);
            history.run_needed = LONGEST_RUN.min(2 * history.run_needed);
        }
        history.run = if history.thread == thread { history.run + 1 } else { 1 };
        history.thread = thread;
        if history.run < history.run_needed {
            return None;
        }
        history.run = 0;
        let is_free = |index: &usize| [0, thread].contains(&self.seats[*index].load(Relaxed));
        let index = (NOBODY + 1..SEATS).find(is_free).filter(|_| can_fence_others())?;
        self.seats[index].store(thread + INSIDE, Relaxed);
        self.favoured.store(index, Relaxed);
        // SAFETY: it was locked above, and the history is not used again.
        unsafe { self.mutex.unlock() };
        Some(&self.seats[index])
    }
}

/// Holds a [`BiasedLock`] until it is dropped.
#[must_use]
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// `None` if it holds the mutex instead.
    seat: Option<&'a AtomicUsize>,
    /// Keeps it on its thread.
    lent: PhantomData<*mut T>,
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.seat {
            Some(seat) => seat.store(seat.load(Relaxed) - INSIDE, Release),
            None => {
                cold_path();
                // SAFETY: a guard with no seat holds the mutex.
                unsafe { self.lock.mutex.unlock() }
            }
        }
    }
}
