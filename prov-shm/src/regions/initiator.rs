//! Reaches the regions of one link's peer.
#![allow(unsafe_code)]

use std::hint::cold_path;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering, fence};

use rustc_hash::FxHashMap;
use rustix::fs::{self, SealFlags};
use selvedge_core::provider::Mapping;
use selvedge_core::{Access, Memory};
use selvedge_engine::direct::{Action, Direct, Reached};

use super::seat::{Invitation, Seat};
use super::table::{Listing, Place, Table};
use crate::link::Link;
use crate::sys::{read_process, write_process};

/// A process maps no more of its peers' regions, so that it keeps mappings for its own use.
const MOST_WINDOWS: usize = 16 << 10;
static WINDOWS: AtomicUsize = AtomicUsize::new(0);

/// A peer's region, mapped here.
struct Window {
    memory: Memory,
    _pages: Mapping,
}

impl Window {
    fn map(file: &OwnedFd, offset: u64, len: u64, access: Access) -> Option<Self> {
        check_file(file, offset, len)?;
        let pages =
            Mapping::of_range(file, offset, len as usize, access.contains(Access::WRITE)).ok()?;
        // SAFETY: the pages live as long as the memory, which is never cloned, and is written only if `access` allows.
        let memory = unsafe { Memory::from_raw(pages.as_ptr(), pages.size()) };
        let (window, count) =
            (Self { memory, _pages: pages }, WINDOWS.fetch_add(1, Ordering::Relaxed));
        (count < MOST_WINDOWS).then_some(window)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        WINDOWS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Touching a page past a file's end would raise SIGBUS.
fn check_file(file: &OwnedFd, offset: u64, len: u64) -> Option<()> {
    let is_sealed = fs::fcntl_get_seals(file).ok()?.contains(SealFlags::SHRINK);
    (is_sealed && offset.checked_add(len)? <= fs::fstat(file).ok()?.st_size as u64).then_some(())
}

struct Known {
    listing: Listing,
    /// A private region has none.
    window: Option<Window>,
}

pub(crate) struct PeerRegions {
    file: OwnedFd,
    table: Table,
    /// By key.
    known: FxHashMap<u64, Known>,
    /// The one that was reached last. It is kept out of `known`, so that it needs no hashing.
    latest: Option<Known>,
}

impl PeerRegions {
    pub fn new(file: OwnedFd, offset: u64) -> Option<Self> {
        check_file(&file, offset, Table::SIZE as u64)?;
        Some(Self {
            table: Table::map(&file, offset, false).ok()?,
            file,
            known: FxHashMap::default(),
            latest: None,
        })
    }

    /// Makes the region with this key the latest.
    #[inline(never)]
    fn turn_to(&mut self, key: u64) -> Option<()> {
        let wanted = self
            .known
            .remove(&key)
            .filter(|known| self.table.holds(&known.listing))
            .or_else(|| self.learn(key))?;
        if let Some(earlier) = self.latest.take().filter(|known| self.table.holds(&known.listing)) {
            self.known.insert(earlier.listing.token.key(), earlier);
        }
        self.latest = Some(wanted);
        Some(())
    }

    #[cold]
    fn learn(&mut self, key: u64) -> Option<Known> {
        let listing = self.table.find(key)?;
        if self.known.len() == self.known.capacity()
            || WINDOWS.load(Ordering::Relaxed) >= MOST_WINDOWS
        {
            self.known.retain(|_, known| self.table.holds(&known.listing));
        }
        let window = match listing.place {
            Place::Shared(offset) => {
                Some(Window::map(&self.file, offset, listing.token.size(), listing.token.access())?)
            }
            Place::Private(_) => None,
        };
        Some(Known { listing, window })
    }
}

impl Link {
    /// Whether the peer has sent a table that has yet to be read from the socket.
    #[inline(always)]
    pub fn lacks_regions(&self) -> bool {
        self.peer_regions.is_none()
            && self.seats.as_ref().is_some_and(|seats| seats.own().invitation() != Invitation::None)
    }

    #[inline(always)]
    pub fn reach(&mut self, direct: Direct<'_>) -> Option<Reached> {
        let regions = self.peer_regions.as_mut()?;
        if !regions.latest.as_ref().is_some_and(|Known { listing, .. }| {
            listing.token.key() == direct.key && regions.table.holds(listing)
        }) {
            cold_path();
            regions.turn_to(direct.key)?;
        }
        let (regions, seat) = (self.peer_regions.as_ref()?, self.seats.as_ref()?.own());
        let Known { listing, window } = regions.latest.as_ref()?;
        listing.token.permits(direct.access, direct.offset, direct.len as u64).ok()?;
        let start = direct.offset - listing.token.first_offset();
        seat.take(listing.serial, listing.place.start().wrapping_add(start), direct.len)
            .then_some(())?;
        // On x86 taking the seat was a full fence already.
        if !cfg!(target_arch = "x86_64") {
            fence(Ordering::SeqCst);
        }
        let reached = match window {
            _ if !regions.table.holds(listing) => Reached::Declined,
            Some(window) => direct.apply(&window.memory, start as usize),
            None => self.reach_through_kernel(seat, direct.len, direct.action),
        };
        Some(if seat.leave(listing.serial) { reached } else { Reached::Revoked })
    }

    #[inline(never)]
    fn reach_through_kernel(&self, seat: &Seat, len: usize, action: Action<'_>) -> Reached {
        let Some(pid) =
            self.readable_pid.get().filter(|_| seat.invitation() == Invitation::MappingAndKernel)
        else {
            return Reached::Declined;
        };
        let moved = match action {
            Action::Read(buffer, at) => {
                let len = len.min(buffer.span_at(at).len());
                let copied = self.note_refusal(read_process(pid, seat.iovec(), len, buffer, at));
                copied.filter(|copied| *copied == len && self.is_peer_unchanged())
            }
            Action::Write(bytes) if self.is_peer_unchanged() => {
                // SAFETY: the seat names a range of a region that is listed as writable.
                let copied = unsafe { write_process(pid, seat.iovec(), bytes) };
                self.note_refusal(copied).filter(|copied| *copied == bytes.len())
            }
            _ => None,
        };
        moved.map_or(Reached::Declined, Reached::Moved)
    }
}
