//! A mutex that threads take in turns.
//!
//! Passing a lock between cores costs more than a post does. So while two threads both keep it busy, each lets the other
//! go on for a while, and the turns grow. They end as soon as a thread [has nothing to do](TurnMutex::give_way).
#![allow(unsafe_code)]

use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use std::time::{Duration, Instant};

use parking_lot::lock_api::RawMutex as _;
use parking_lot::{Mutex, RawMutex};
use rustix::thread::futex::{self, Timespec};

/// Lengths of turns, in nanoseconds.
const SHORTEST: u32 = 250;
const LONGEST: u32 = 1_024_000;
/// A turn this long is worth several system calls, and is slept through.
const LONG: u32 = 32_000;
/// A thread is busy with the lock if it is seen to hold it in any of so many looks.
const LOOKS: usize = 16;

#[derive(Default)]
#[repr(align(128))]
struct Turns {
    /// The thread whose turn it is.
    thread: AtomicUsize,
    len: AtomicU32,
    /// Held by the thread that is next, so that the one before can't take the lock again ahead of it.
    next: Mutex<()>,
}

pub(super) struct TurnMutex {
    mutex: RawMutex,
    /// Apart from the locked value, since a waiter watches it.
    turns: Box<Turns>,
}

impl TurnMutex {
    pub fn new() -> Self {
        Self { mutex: RawMutex::INIT, turns: Box::default() }
    }

    /// `is_held` says whether a thread holds the lock without this mutex. Returns whether a long turn begins.
    #[inline]
    pub fn lock(&self, thread: usize, is_held: impl Fn() -> bool) -> bool {
        if self.turns.thread.load(Relaxed) == thread {
            self.mutex.lock();
            return false;
        }
        let _next = self.turns.next.lock();
        let len = self.await_turn(|| self.mutex.is_locked() || is_held());
        self.turns.thread.store(thread, Relaxed);
        self.mutex.lock();
        len >= LONG
    }

    /// Returns the length of the turn that begins.
    fn await_turn(&self, is_held: impl Fn() -> bool) -> u32 {
        let len = self.turns.len.load(Relaxed);
        if len == 0 && !is_held() {
            return 0;
        }
        let (start, turn) = (Instant::now(), Duration::from_nanos(len.into()));
        while self.turns.len.load(Relaxed) == len
            && let Some(left) = turn.checked_sub(start.elapsed())
        {
            if len < LONG {
                spin_loop();
            } else {
                let _ = futex::wait(
                    &self.turns.len,
                    futex::Flags::PRIVATE,
                    len,
                    Timespec::try_from(left).ok().as_ref(),
                );
            }
        }
        let is_busy = (0..LOOKS).inspect(|_| spin_loop()).any(|_| is_held());
        let next = if is_busy {
            (2 * len).clamp(SHORTEST, LONGEST)
        } else {
            len / 8 / SHORTEST * SHORTEST
        };
        self.turns.len.compare_exchange(len, next, Relaxed, Relaxed).map_or(0, |_| next)
    }

    /// Has no thread wait for a turn, until two are busy again.
    #[inline]
    pub fn give_way(&self) {
        if self.turns.len.load(Relaxed) != 0 {
            self.end_turns();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_turns(&self) {
        if self.turns.len.swap(0, Relaxed) >= LONG {
            let _ = futex::wake(&self.turns.len, futex::Flags::PRIVATE, 1);
        }
    }

    /// # Safety
    /// This thread locked it.
    #[inline(never)]
    pub unsafe fn unlock(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.mutex.unlock() }
    }
}

#[test]
fn turns_grow_only_while_the_lock_stays_busy() {
    let mutex = TurnMutex::new();
    assert_eq!([0; 3].map(|_| mutex.await_turn(|| true)), [SHORTEST, 2 * SHORTEST, 4 * SHORTEST]);
    assert_eq!(mutex.await_turn(|| false), 0);
    assert_eq!((0..20).map(|_| mutex.await_turn(|| true)).max(), Some(LONGEST));
    mutex.give_way();
    assert_eq!(mutex.await_turn(|| true), SHORTEST);
}
