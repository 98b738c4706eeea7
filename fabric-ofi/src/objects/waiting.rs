//! What queues and counters have in common: a wait object, and time-outs.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge::{WaitFd, WaitObject};
use selvedge_core::provider::{OsContext, time_left};
use selvedge_engine::interruptible;

use crate::abi::WaitKind;
use crate::code::{Code, Result, require};

/// The fd is taken only when the program asks for it, since that starts a thread.
pub struct Wait {
    kind: WaitKind,
    fd: OnceLock<WaitFd>,
}

impl Wait {
    pub fn new(wanted: WaitKind) -> Result<Self> {
        let kind = match wanted {
            WaitKind::WAIT_UNSPEC => WaitKind::WAIT_FD,
            WaitKind::WAIT_NONE | WaitKind::WAIT_FD | WaitKind::WAIT_YIELD => wanted,
            _ => return Err(Code::ENOSYS.because("the only wait object is FI_WAIT_FD")),
        };
        Ok(Self { kind, fd: OnceLock::new() })
    }

    pub fn kind(&self) -> WaitKind {
        self.kind
    }

    pub fn fd(&self, of: &dyn WaitObject) -> Result<&WaitFd> {
        require(self.kind == WaitKind::WAIT_FD, Code::ENODATA, "it was opened without FI_WAIT_FD")?;
        if let Some(fd) = self.fd.get() {
            return Ok(fd);
        }
        let fd = of.wait_fd()?;
        Ok(self.fd.get_or_init(|| fd))
    }

    /// `fi_trywait`. The fd is exact, so there is nothing to arm and it has the answer.
    pub fn try_wait(&self, of: &dyn WaitObject) -> Result<()> {
        require(self.kind == WaitKind::WAIT_FD, Code::EINVAL, "it was opened without FI_WAIT_FD")?;
        let mut fds = [PollFd::new(self.fd(of)?, PollFlags::IN)];
        let ready = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))
            .os("poll the wait fd")?;
        if ready > 0 {
            return Err(Code::EAGAIN);
        }
        // This calls the progress thread back, if it has stepped aside for a program that spun.
        Ok(of.wait_fd().map(drop)?)
    }
}

/// A time-out in milliseconds. A negative one never passes.
pub fn timeout_of(milliseconds: c_int) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// Repeats `read` for as long as it finds nothing and `wait` then finds something, which another
/// thread may take first. A signal handler ends the wait.
pub fn read_within<T>(
    timeout: Option<Duration>,
    mut read: impl FnMut() -> Result<T>,
    mut wait: impl FnMut(Option<Duration>) -> Result<bool>,
) -> Result<T> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    loop {
        match read() {
            Err(Code::EAGAIN) if interruptible(|| wait(time_left(deadline)))? => {}
            other => return other,
        }
    }
}
