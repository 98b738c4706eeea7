//! What the biased lock needs of the system. The loom model compiles the lock against its own.
#![allow(unsafe_code)]

pub(super) use std::cell::UnsafeCell;
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::atomic::{AtomicU8, Ordering, compiler_fence};
use std::thread;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use super::biased::Seat;
pub(super) use super::seats::OwnedSeat;
pub(super) use super::turns::TurnMutex;

/// So many locks in a row earn a lock's first favour.
pub(super) const FIRST_RUN: u32 = 4;

/// An even number, not 0, that no other live thread has: the address of its control block.
#[inline(always)]
pub(super) fn thread_id() -> usize {
    // A thread-local variable would cost a call in a shared library.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI has the block's first word point to itself.
    unsafe {
        let id;
        std::arch::asm!("mov {}, fs:0", out(reg) id, options(nostack, pure, readonly, preserves_flags));
        id
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it takes nothing and can't fail.
    unsafe {
        libc::pthread_self() as usize
    }
}

/// Whether the seat's word is `thread`. In assembly, as is [`is_favoured`], since the compiler spends an
/// instruction on loading an atomic that it could compare in place.
#[inline(always)]
pub(super) fn holds(seat: &Seat, thread: usize) -> bool {
    // SAFETY: it is a relaxed load of that word.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "cmp [{} + {}], {}", "jne {}",
            in(reg) seat, const std::mem::offset_of!(Seat, thread), in(reg) thread, label { return false },
            options(nostack),
        );
    }
    cfg!(target_arch = "x86_64") || seat.thread.load(Ordering::Relaxed) == thread
}

#[inline(always)]
pub(super) fn is_favoured(seat: &Seat) -> bool {
    // SAFETY: it is a relaxed load of that flag.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "cmp byte ptr [{} + {}], 0", "je {}",
            in(reg) seat, const std::mem::offset_of!(Seat, is_favoured), label { return false },
            options(nostack),
        );
    }
    cfg!(target_arch = "x86_64") || seat.is_favoured.load(Ordering::Relaxed)
}

/// A full fence, as far as a thread that calls [`fence_others`] can tell.
#[inline(always)]
pub(super) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}

const UNASKED: u8 = 0;
const ALLOWED: u8 = 1;
const REFUSED: u8 = 2;
/// Not a `OnceLock`, which a fork could leave locked.
static MEMBARRIER: AtomicU8 = AtomicU8::new(UNASKED);

pub(super) fn can_fence_others() -> bool {
    if MEMBARRIER.load(Ordering::Acquire) == UNASKED {
        let is_allowed = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        MEMBARRIER.fetch_max(if is_allowed { ALLOWED } else { REFUSED }, Ordering::AcqRel);
    }
    MEMBARRIER.load(Ordering::Acquire) == ALLOWED
}

/// Makes every thread of this process execute a full fence.
pub(super) fn fence_others() {
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // The program has since entered a sandbox. No store stays unseen for as long as this.
        MEMBARRIER.store(REFUSED, Ordering::Release);
        thread::sleep(Duration::from_millis(20));
    }
}

/// Waits for a thread that will not say when it is done, and that may have been descheduled.
pub(super) fn wait_until(is_done: impl Fn() -> bool) {
    for tries in (0u64..).take_while(|_| !is_done()) {
        match tries {
            ..64 => std::hint::spin_loop(),
            64..128 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
}
