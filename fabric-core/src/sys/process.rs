#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, thread};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::provider::OsContext;
use crate::{Error, Result};

/// Each fork adds so much to the count, which is more than any address has.
const FORK: usize = 1 << (usize::BITS / 4 * 3);
/// It changes only in a child that has one thread, so reading it needs no atomic, which costs more.
static mut FORKS: usize = 0;
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_fork() {
    // SAFETY: no other thread exists yet.
    unsafe { FORKS = FORKS.wrapping_add(FORK) };
}

/// Changes at each fork after the first call to [`Origin::current`].
#[inline(always)]
pub(super) fn forks() -> usize {
    // SAFETY: it is never written while another thread could read it.
    unsafe { FORKS }
}

/// The process that made an object. Checking it costs one load and no system call.
#[derive(Clone, Copy, Debug)]
pub struct Origin(usize);

impl Origin {
    /// This process.
    pub fn current() -> Self {
        // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only changes a word, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCHING.store(true, Ordering::Release);
        }
        Self(forks())
    }

    /// Whether this process is a forked descendant of that one.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != forks()
    }

    /// Fails with [`Error::Forked`] in a forked descendant.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }
}

/// An unguessable word.
pub fn random_u64() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).os("get random bytes")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Starts a thread that is never given one of the program's signals.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    // The thread inherits the mask, so there is no moment at which it could take a signal.
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned.os(format_args!("start the thread {name}"))
}
