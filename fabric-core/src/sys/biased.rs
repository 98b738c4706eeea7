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
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::threads::{
    AtomicPtr, AtomicUsize, FIRST_RUN, RawMutex, SEATS, UnsafeCell, can_fence_others, fence_others,
    light_fence, thread_id, wait_until,
};

const LONGEST_RUN: u32 = 1 << 20;

/// Holds its thread's id, or 0 until it is given out. It is that thread's for good, since that may be
/// about to mark it at any time.
type Seat = AtomicUsize;
/// Added to the id, which is even, while that thread holds the lock.
const INSIDE: usize = 1;

/// Who has lately taken the mutex.
struct History {
    thread: usize,
    run: u32,
    run_needed: u32,
}

/// A mutex that is almost free for a thread that has it to itself.
pub struct BiasedLock<T> {
    /// The favourite's seat, or else the first, which nobody is given. It changes only under the mutex.
    favoured: AtomicPtr<Seat>,
    seats: Arc<[Seat; SEATS]>,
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
        let seats: Arc<[Seat; SEATS]> = Arc::new(std::array::from_fn(|_| Seat::default()));
        Self {
            favoured: AtomicPtr::new(ptr::from_ref(&seats[0]).cast_mut()),
            seats,
            mutex: RawMutex::new(),
            history: UnsafeCell::new(History { thread: 0, run: 0, run_needed: FIRST_RUN }),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock if this thread is its favourite, which no thread of a forked child is.
    #[inline(always)]
    pub fn lock_if_favoured(&self) -> Option<BiasedGuard<'_, T>> {
        let (seat, thread) = (self.favoured(), thread_id());
        if seat.load(Relaxed) == thread {
            seat.store(seat.load(Relaxed) + INSIDE, Relaxed);
            // With `fence_others`, either this sees the favour end or the other thread sees the mark.
            light_fence();
            if ptr::eq(self.favoured(), seat) {
                return Some(BiasedGuard { lock: self, seat: Some(seat), lent: PhantomData });
            }
            seat.store(thread, Release);
        }
        cold_path();
        None
    }

    /// Waits for the lock. A thread that holds it already waits for ever.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        match self.lock_if_favoured() {
            Some(guard) => guard,
            None => BiasedGuard { lock: self, seat: self.lock_mutex(), lent: PhantomData },
        }
    }

    #[inline(always)]
    fn favoured(&self) -> &Seat {
        // SAFETY: it always points to one of the seats.
        unsafe { &*self.favoured.load(Relaxed) }
    }

    fn favour(&self, seat: &Seat) {
        self.favoured.store(ptr::from_ref(seat).cast_mut(), Relaxed);
    }

    /// Returns the caller's seat if it has become the favourite, and otherwise keeps the mutex.
    #[cold]
    #[inline(never)]
    fn lock_mutex(&self) -> Option<&Seat> {
        self.mutex.lock();
        // SAFETY: the mutex guards the history.
        let (history, thread) = (unsafe { &mut *self.history.get() }, thread_id());
        let (favoured, [nobody, seats @ ..]) = (self.favoured(), &*self.seats);
        if !ptr::eq(favoured, nobody) {
            self.favour(nobody);
            fence_others();
            wait_until(|| favoured.load(Acquire) & INSIDE == 0);
            history.run_needed = LONGEST_RUN.min(2 * history.run_needed);
        }
        history.run = if history.thread == thread { history.run + 1 } else { 1 };
        history.thread = thread;
        if history.run < history.run_needed {
            return None;
        }
        history.run = 0;
        let is_free = |seat: &&Seat| [0, thread].contains(&seat.load(Relaxed));
        let seat = seats.iter().find(is_free).filter(|_| can_fence_others())?;
        seat.store(thread + INSIDE, Relaxed);
        self.favour(seat);
        // SAFETY: it was locked above, and the history is not used again.
        unsafe { self.mutex.unlock() };
        Some(seat)
    }
}

/// Holds a [`BiasedLock`] until it is dropped.
#[must_use]
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// `None` if it holds the mutex instead.
    seat: Option<&'a Seat>,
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
