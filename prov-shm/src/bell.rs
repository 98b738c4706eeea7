//! Wakes a sleeping peer.
//!
//! A note on the link's socket always works. An eventfd is several times as quick but costs an fd,
//! so a side hands its own only to peers that ring often, and a process keeps only so many.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FsWord, OFlags, fcntl_getfl, fstatfs};
use selvedge_engine::ring::Bell;

use crate::link::Link;
use crate::note::Note;

/// A peer that has rung so often through the socket is given the eventfd.
const OFTEN: u32 = 16;
const MOST_KEPT: usize = 64;
/// `ANON_INODE_FS_MAGIC`.
const EVENTFD_FILE_SYSTEM: FsWord = 0x0904_1934;

static KEPT: AtomicUsize = AtomicUsize::new(0);

/// A peer's eventfd.
pub(crate) struct QuickBell(OwnedFd);

impl QuickBell {
    pub fn keep(fd: OwnedFd) -> Option<Self> {
        // A write to anything else could block, or raise `SIGPIPE`.
        let is_harmless = fstatfs(&fd).is_ok_and(|system| system.f_type == EVENTFD_FILE_SYSTEM)
            && fcntl_getfl(&fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK));
        let bell = Self(fd);
        (KEPT.fetch_add(1, Relaxed) < MOST_KEPT && is_harmless).then_some(bell)
    }
}

impl Drop for QuickBell {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

impl Link {
    #[cold]
    pub fn ring(&self, bell: Bell) {
        let quick = self.quick_bell.as_ref().filter(|_| bell == Bell::Any);
        if quick.is_none_or(|QuickBell(fd)| rustix::io::write(fd, &1u64.to_ne_bytes()).is_err()) {
            // If the socket is full the peer has notes to wake it, and if it is closed we'll hear.
            let _ = Note::Bell.send(&self.socket, None);
        }
    }

    pub fn count_ring(&mut self, own_bell: impl AsFd) {
        self.rings_heard = self.rings_heard.saturating_add(1);
        if self.rings_heard == OFTEN && !self.is_foreign {
            // Without it the peer goes on using the socket.
            let _ = Note::QuickBell.send(&self.socket, Some(own_bell.as_fd()));
        }
    }
}
