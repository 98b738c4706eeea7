use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;
use crate::provider::{OsContext, Signal};

/// An eventfd used as a [`Signal`]. Clones share it.
#[derive(Clone, Debug)]
pub struct EventFd(Arc<OwnedFd>);

impl EventFd {
    /// Makes one, lowered.
    pub fn new() -> Result<Self> {
        let fd =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).os("make an eventfd")?;
        Ok(Self(Arc::new(fd)))
    }
}

// Each call can fail only with EAGAIN, when the fd is already in the state asked for.
impl Signal for EventFd {
    fn raise(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    fn lower(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
