//! Lists regions, and closes them without ever waiting long for a peer.

use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use selvedge_core::provider::Hold;
use selvedge_core::{Memory, Token};

use super::Seats;
use super::seat::{Invitation, Seat};
use super::table::{Listing, Place, Serial, Table};
use crate::link::{Link, Phase};
use crate::note::Note;

/// An access takes microseconds. After this long its initiator is taken to have stalled.
const PATIENCE: Duration = Duration::from_millis(100);
/// How long to wait for a stalled peer that keeps running, and so may be inside the system call.
const PATIENCE_WITH_KERNEL: Duration = Duration::from_secs(10);

/// The peer of a link that closed in the middle of its access.
struct Straggler {
    seats: Seats,
    pid: Option<Pid>,
    pidfd: Option<OwnedFd>,
}

pub(crate) struct OwnRegions {
    table: Table,
    /// The table's pages.
    pages: Memory,
    /// Each with a hold, since this worker may outlast the registration while it is being dropped.
    listed: FxHashMap<u64, (Listing, Memory, Hold)>,
    next_serial: NonZeroU64,
    stragglers: Vec<Straggler>,
    allows_kernel: bool,
}

fn has_exited(pidfd: Option<&OwnedFd>) -> bool {
    pidfd.is_some_and(|pidfd| {
        poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    })
}

/// Whether any of its threads is running or in an uninterruptible sleep, as one that copies in the kernel always is.
fn may_be_copying(pid: Pid) -> bool {
    let Ok(threads) = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())) else { return true };
    threads.flatten().filter_map(|thread| fs::read(thread.path().join("stat")).ok()).any(|stat| {
        stat.rsplit(|byte| *byte == b')')
            .next()
            .is_some_and(|fields| matches!(fields, [_, b'R' | b'D', ..]))
    })
}

impl OwnRegions {
    /// `None` if there is no shared memory for the table.
    pub fn new(allows_kernel: bool) -> Option<Self> {
        let pages = Memory::new(Table::SIZE).ok()?;
        let (file, offset) = pages.shared_place()?;
        let (table, (listed, stragglers)) =
            (Table::map(file, offset, true).ok()?, Default::default());
        Some(Self { table, pages, listed, next_serial: NonZeroU64::MIN, stragglers, allows_kernel })
    }

    /// Gives a link's peer the table, unless it has it, or is another user's.
    pub fn invite(&self, link: &Link) {
        if let (Phase::Up, Some(seats), false) = (&link.phase, &link.seats, link.is_foreign)
            && seats.peers().invitation() == Invitation::None
            && let Some((file, offset)) = self.pages.shared_place()
            && (Note::Regions { offset }).send(&link.socket, Some(file)).is_ok()
        {
            let allows_kernel = self.allows_kernel && link.pid.is_some();
            seats.peers().invite(if allows_kernel {
                Invitation::MappingAndKernel
            } else {
                Invitation::Mapping
            });
        }
    }

    pub fn publish(&mut self, memory: &Memory, token: Token) {
        let place = memory
            .shared_place()
            .map_or(Place::Private(memory.addr() as u64), |(_, offset)| Place::Shared(offset));
        self.next_serial = self.next_serial.saturating_add(1);
        if let Some(listing) = self.table.insert(Serial(self.next_serial), token, place) {
            self.listed.insert(token.key(), (listing, memory.clone(), memory.hold()));
        }
    }

    pub fn withdraw(&self, token: Token) {
        self.listed
            .get(&token.key())
            .into_iter()
            .for_each(|(listing, ..)| self.table.remove(listing));
    }

    /// On return, no access of these links' peers, or of earlier ones, can reach the memory once it is deregistered.
    pub fn close<'a>(&mut self, token: Token, links: impl Iterator<Item = &'a Link>) {
        let Some((listing, memory, _hold)) = self.listed.remove(&token.key()) else { return };
        self.table.remove(&listing);
        fence(Ordering::SeqCst);
        self.forget_stragglers();
        let linked = links
            .filter_map(|link| Some((link.seats.as_ref()?.peers(), link.pid, link.pidfd.as_ref())));
        let stragglers =
            self.stragglers.iter().map(|peer| (peer.seats.peers(), peer.pid, peer.pidfd.as_ref()));
        let mut since = None;
        for (seat, pid, pidfd) in linked.chain(stragglers) {
            let mut outwait = |patience: Duration, may_end: &dyn Fn() -> bool| {
                while seat.is_in(listing.serial) && !has_exited(pidfd) {
                    if since.get_or_insert_with(Instant::now).elapsed() > patience || !may_end() {
                        return false;
                    }
                    thread::yield_now();
                }
                true
            };
            if !outwait(PATIENCE, &|| true) {
                cut_off(seat, &listing, &memory);
                if let (Place::Private(_), Some(pid)) = (listing.place, pid) {
                    outwait(PATIENCE_WITH_KERNEL, &|| may_be_copying(pid));
                }
            }
        }
    }

    /// Ends the accesses of a link that is closing.
    pub fn dismiss(&mut self, link: Link) {
        self.forget_stragglers();
        if let Some(seats) = link.seats.filter(|seats| seats.peers().close()) {
            self.stragglers.push(Straggler { seats, pid: link.pid, pidfd: link.pidfd });
        }
    }

    fn forget_stragglers(&mut self) {
        self.stragglers
            .retain(|peer| peer.seats.peers().close() && !has_exited(peer.pidfd.as_ref()));
    }
}

/// A region may live on in another worker, which knows nothing of the peers that have stalled here.
impl Drop for OwnRegions {
    fn drop(&mut self) {
        for token in Vec::from_iter(self.listed.values().map(|(listing, ..)| listing.token)) {
            self.close(token, std::iter::empty());
        }
    }
}

fn cut_off(seat: &Seat, listing: &Listing, memory: &Memory) {
    if let Some((start, len)) = seat.cut(listing.serial) {
        tracing::debug!("a peer has stalled in a region that is closing");
        let start = start.wrapping_sub(listing.place.start()) as usize;
        memory.note_stalled_access(start..start.saturating_add(len));
    }
}
