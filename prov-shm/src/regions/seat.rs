//! Where an initiator shows the owner what it is in the middle of.
//!
//! The initiator takes its seat and then checks the table. The owner changes the table and then checks the seats.
//! So either the access does not begin, or the owner sees it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use selvedge_core::provider::Mapping;
use selvedge_engine::ring::{Channel, Side};

use super::table::Serial;

/// The owner has stopped waiting for this access.
const CUT: u64 = 1;
/// The owner has closed the link, and looks at the seat no more once it is empty.
const CLOSED: u64 = 2;
const SERIAL_SHIFT: u32 = 2;

/// What the owner has told the initiator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Invitation {
    None,
    /// The table is on its way.
    Mapping,
    /// So it is, and the owner can see the initiator's process, as it must to outwait a system call.
    MappingAndKernel,
}

#[repr(C, align(128))]
pub(super) struct Seat {
    /// The region's serial and the flags; 0 while it is empty.
    state: AtomicU64,
    /// The start and the length of the access, laid out as an `iovec`. The kernel reads it from here, so that the owner
    /// can take it back from a process that has stopped just before the call.
    range: [AtomicUsize; 2],
    invitation: AtomicU64,
}

impl Seat {
    /// The initiator's side. Returns false if the link is closed.
    #[inline(always)]
    pub fn take(&self, serial: Serial, start: u64, len: usize) -> bool {
        self.range[0].store(start as usize, Relaxed);
        self.range[1].store(len, Relaxed);
        self.state.compare_exchange(0, serial.0.get() << SERIAL_SHIFT, SeqCst, Relaxed).is_ok()
    }

    /// Returns whether the owner waited for the access.
    #[inline(always)]
    pub fn leave(&self, serial: Serial) -> bool {
        self.state.compare_exchange(serial.0.get() << SERIAL_SHIFT, 0, Release, Relaxed).is_ok()
            || self.state.fetch_and(CLOSED, Release) & CUT == 0
    }

    pub fn iovec(&self) -> *const libc::iovec {
        self.range.as_ptr().cast()
    }

    pub fn invitation(&self) -> Invitation {
        match self.invitation.load(Relaxed) {
            0 => Invitation::None,
            1 => Invitation::Mapping,
            _ => Invitation::MappingAndKernel,
        }
    }

    /// The owner's side from here on.
    pub fn invite(&self, invitation: Invitation) {
        self.invitation.store(invitation as u64, Release);
    }

    pub fn is_in(&self, serial: Serial) -> bool {
        self.state.load(Acquire) >> SERIAL_SHIFT == serial.0.get()
    }

    /// Stops waiting for an access to this region. Returns its start and length, unless it has ended.
    pub fn cut(&self, serial: Serial) -> Option<(u64, usize)> {
        let mark = |state: u64| (state >> SERIAL_SHIFT == serial.0.get()).then_some(state | CUT);
        self.state.fetch_update(SeqCst, Acquire, mark).ok()?;
        Some((self.range[0].load(Relaxed) as u64, self.range[1].swap(0, SeqCst)))
    }

    /// Lets no further access begin. Returns whether one is under way.
    pub fn close(&self) -> bool {
        self.state.fetch_or(CLOSED, SeqCst) >> SERIAL_SHIFT != 0
    }
}

/// A link's two seats, which lie beside its channel.
pub(crate) struct Seats {
    pages: Arc<Mapping>,
    own: usize,
    peers: usize,
}

const _: () = assert!(
    Channel::SPARE.start.is_multiple_of(align_of::<Seat>())
        && Channel::SPARE.start + 2 * size_of::<Seat>() <= Channel::SPARE.end
);

impl Seats {
    /// Those that lie in these pages, with the channel.
    pub fn with_channel(pages: Mapping, side: Side) -> selvedge_core::Result<(Self, Channel)> {
        let (pages, offset) =
            (Arc::new(pages), |index| Channel::SPARE.start + index * size_of::<Seat>());
        let channel = Channel::new(pages.clone(), side)?;
        Ok((Self { pages, own: offset(side as usize), peers: offset(side as usize ^ 1) }, channel))
    }

    /// The one that this side takes.
    #[inline(always)]
    pub(super) fn own(&self) -> &Seat {
        // SAFETY: a channel was made of the pages, so they are writable and hold both seats. Any bits are a seat.
        unsafe { &*self.pages.as_ptr().add(self.own).cast() }
    }

    pub(super) fn peers(&self) -> &Seat {
        // SAFETY: as above.
        unsafe { &*self.pages.as_ptr().add(self.peers).cast() }
    }
}
