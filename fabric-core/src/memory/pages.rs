//! What keeps a [`Memory`](super::Memory)'s bytes alive.

use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Buffer;
use crate::provider::{Mapping, Origin};
use crate::sys::HeapPages;

pub(super) enum Pages {
    Mapped { _mapping: Mapping },
    Shared(HeapPages, Mutex<Sharing>),
    Buffer(Buffer),
}

#[derive(Default)]
pub(super) struct Sharing {
    registrations: usize,
    /// What peers were in the middle of reaching when their regions closed.
    stalled: Vec<Range<usize>>,
    /// Whether some of the pages are no longer the heap's.
    is_unshared: bool,
}

impl Pages {
    pub fn shared_place(&self) -> Option<(BorrowedFd<'_>, u64)> {
        match self {
            Self::Shared(pages, sharing) if !sharing.lock().is_unshared => Some(pages.place()),
            _ => None,
        }
    }

    pub fn note_stalled_access(&self, bytes: Range<usize>) {
        if let Self::Shared(_, sharing) = self {
            sharing.lock().stalled.push(bytes);
        }
    }
}

/// Counts a registration. When the last one ends, the pages leave the reach of any peer that has stalled in them.
/// Earlier, that would also part them from the peers and devices that serve the others.
#[allow(missing_debug_implementations)]
pub struct Hold(Option<Arc<Pages>>, Origin);

impl Hold {
    pub(super) fn new(pages: Option<Arc<Pages>>, origin: Origin) -> Self {
        let pages = pages.filter(|_| !origin.is_inherited());
        if let Some(Pages::Shared(_, sharing)) = pages.as_deref() {
            sharing.lock().registrations += 1;
        }
        Self(pages, origin)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Some(Pages::Shared(pages, sharing)) =
            self.0.as_deref().filter(|_| !self.1.is_inherited())
        else {
            return;
        };
        let mut sharing = sharing.lock();
        sharing.registrations -= 1;
        if sharing.registrations == 0 {
            for bytes in mem::take(&mut sharing.stalled) {
                sharing.is_unshared = true;
                // It fails only if the process can map nothing more, and a drop has nobody to tell.
                let _ = pages.unshare(bytes);
            }
        }
    }
}
