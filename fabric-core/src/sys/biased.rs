//! A lock that costs its usual thread no atomic read-modify-write and no fence.
//!
//! A thread that takes the lock many times in a row becomes its favourite, and from then on only
//! marks its own seat. Any other thread takes a mutex, ends the favour, makes every core execute a
//! fence, and waits for the seat to empty. That takes microseconds, so each time it happens the run
//! that earns the favour doubles. Threads that all keep the lock busy are favoured for a long turn each.
#![allow(unsafe_code)]

use std::hint::cold_path;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::threads::{
    AtomicBool, AtomicPtr, AtomicUsize, FIRST_RUN, OwnedSeat, TurnMutex, UnsafeCell,
    can_fence_others, fence_others, holds, is_favoured, light_fence, thread_id, wait_until,
};

const LONGEST_RUN: u32 = 1 << 20;
/// A lock's later threads use the mutex.
const MOST_SEATS: usize = 32;
/// Added to a seat's thread id, which is even, while that thread holds the lock.
const INSIDE: usize = 1;

/// It is its thread's while the lock lasts, since that may be about to mark it at any time.
pub(super) struct Seat {
    pub is_favoured: AtomicBool,
    pub thread: AtomicUsize,
}

/// Who has lately taken the mutex.
struct History {
    thread: usize,
    run: u32,
    run_needed: u32,
    seats: Vec<OwnedSeat>,
}

/// A mutex that is almost free for a thread that has it to itself.
#[repr(C)]
pub struct BiasedLock<T> {
    /// The seat of the latest favourite. It and the favour change only under the mutex.
    latest: AtomicPtr<Seat>,
    mutex: TurnMutex,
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
        let seats = vec![OwnedSeat::nobodys()];
        Self {
            latest: AtomicPtr::new(ptr::from_ref(seats[0].get()).cast_mut()),
            mutex: TurnMutex::new(),
            history: UnsafeCell::new(History { thread: 0, run: 0, run_needed: FIRST_RUN, seats }),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock if this thread is its favourite. A fork ends the favour in the child.
    #[inline(always)]
    pub fn lock_if_favoured(&self) -> Option<BiasedGuard<'_, T>> {
        let (seat, thread) = (self.latest(), thread_id());
        if holds(seat, thread) {
            seat.thread.store(seat.thread.load(Relaxed) + INSIDE, Relaxed);
            // With `fence_others`, either this sees the favour end or the other thread sees the mark.
            light_fence();
            if is_favoured(seat) {
                return Some(BiasedGuard { lock: self, is_seated: true, lent: PhantomData });
            }
            seat.thread.store(thread, Release);
        }
        cold_path();
        None
    }

    /// Waits for the lock. A thread that holds it already waits for ever.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        match self.lock_if_favoured() {
            Some(guard) => guard,
            None => BiasedGuard { lock: self, is_seated: self.lock_mutex(), lent: PhantomData },
        }
    }

    /// Says that this thread has nothing to do with the lock for now, so that no other waits for its turn to end.
    #[inline]
    pub fn give_way(&self) {
        self.mutex.give_way();
    }

    #[inline(always)]
    fn latest(&self) -> &Seat {
        // SAFETY: it points to one of the history's seats, which neither move nor leave.
        unsafe { &*self.latest.load(Acquire) }
    }

    /// Returns whether the caller has become the favourite. If not, it keeps the mutex.
    #[cold]
    #[inline(never)]
    fn lock_mutex(&self) -> bool {
        let thread = thread_id();
        let has_long_turn =
            self.mutex.lock(thread, || self.latest().thread.load(Relaxed) & INSIDE != 0);
        // SAFETY: the mutex guards the history.
        let (history, latest) = (unsafe { &mut *self.history.get() }, self.latest());
        if latest.is_favoured.load(Relaxed) {
            latest.is_favoured.store(false, Relaxed);
            fence_others();
            wait_until(|| latest.thread.load(Acquire) & INSIDE == 0);
            if !has_long_turn {
                history.run_needed = LONGEST_RUN.min(2 * history.run_needed);
            }
        }
        history.run = if history.thread == thread { history.run + 1 } else { 1 };
        history.thread = thread;
        if history.run < history.run_needed && !has_long_turn {
            return false;
        }
        history.run = 0;
        let Some(seat) = can_fence_others().then(|| history.seat_of(thread)).flatten() else {
            history.run_needed = LONGEST_RUN;
            return false;
        };
        seat.thread.store(thread + INSIDE, Relaxed);
        seat.is_favoured.store(true, Relaxed);
        self.latest.store(ptr::from_ref(seat).cast_mut(), Release);
        // SAFETY: it was locked above, and the history is not used again.
        unsafe { self.mutex.unlock() };
        true
    }
}

impl History {
    fn seat_of(&mut self, thread: usize) -> Option<&Seat> {
        let own = self.seats.iter().position(|seat| seat.get().thread.load(Relaxed) == thread);
        if own.is_none() {
            let seat = (self.seats.len() < MOST_SEATS).then(OwnedSeat::take)??;
            self.seats.push(seat);
        }
        Some(self.seats[own.unwrap_or(self.seats.len() - 1)].get())
    }
}

/// Holds a [`BiasedLock`] until it is dropped.
#[must_use]
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// Whether it holds the latest seat, which stays so until it leaves, rather than the mutex.
    is_seated: bool,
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
        if self.is_seated {
            let Seat { thread, .. } = self.lock.latest();
            thread.store(thread.load(Relaxed) - INSIDE, Release);
        } else {
            cold_path();
            // SAFETY: a guard with no seat holds the mutex.
            unsafe { self.lock.mutex.unlock() }
        }
    }
}
