#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{io, ptr, thread};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::provider::OsContext;
use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    super::seats::end_all_favours();
}

/// The process that made an object. Checking it costs one load and no system call.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn current() -> Self {
        // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only changes atomics, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked descendant of that one.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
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

/// A secret for a job, as text.
pub fn random_key() -> Result<String> {
    (0..4).map(|_| Ok(format!("{:016x}", random_u64()?))).collect()
}

/// A copy of the fd that a launcher left open under this number.
pub fn copy_inherited_fd(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call touches no memory and leaves the original alone, and nothing else owns the copy.
    unsafe {
        match libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) {
            -1 => Err(io::Error::last_os_error()),
            copy => Ok(OwnedFd::from_raw_fd(copy)),
        }
    }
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
