//! A window's entry in a ledger, which either end reads and holds without a lock.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU64};

use crate::Protection;

// A state is one of these phases, plus `HOLD` for each hold on the window, plus `GENERATION` for
// each window that the slot had before.
const FREE: u64 = 0;
const OPEN: u64 = 1;
/// Unregistered. Whoever leaves it so with no hold frees it.
const RETIRED: u64 = 2;
const HOLD: u64 = 4;
const GENERATION: u64 = 1 << 32;
const UNBACKED: RawFd = -1;

/// Its other fields change only while it is free.
#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    state: AtomicU64,
    start: AtomicU64,
    end: AtomicU64,
    protection: AtomicU8,
    /// A [`Backing`]'s fields. The inode becomes 0 when the window is [cut](Entry::cut).
    fd: AtomicI32,
    inode: AtomicU64,
    offset: AtomicU64,
}

/// Where the pages of a lent window lie: in a file that its owner has open.
#[derive(Clone, Copy)]
pub(super) struct Backing {
    pub fd: RawFd,
    pub inode: u64,
    pub offset: u64,
}

/// One window, as its slot showed it. The slot may have gone to another since.
pub(super) struct Entry<'a> {
    slot: &'a Slot,
    generation: u64,
    pub range: Range<u64>,
    pub protection: Protection,
    pub backing: Option<Backing>,
}

impl Slot {
    pub fn is_free(&self) -> bool {
        self.state.load(SeqCst) % GENERATION == FREE
    }

    /// Fills a free slot. The caller has the lock for registering.
    pub fn open(&self, range: Range<u64>, protection: Protection, backing: Option<Backing>) {
        let Backing { fd, inode, offset } =
            backing.unwrap_or(Backing { fd: UNBACKED, inode: 0, offset: 0 });
        self.fd.store(fd, SeqCst);
        self.inode.store(inode, SeqCst);
        self.offset.store(offset, SeqCst);
        self.start.store(range.start, SeqCst);
        self.end.store(range.end, SeqCst);
        self.protection.store(protection.bits(), SeqCst);
        self.state.fetch_add(OPEN, SeqCst);
    }

    /// `None` if it is free, or was freed while it was read.
    pub fn entry(&self) -> Option<Entry<'_>> {
        let state = Some(self.state.load(SeqCst)).filter(|state| state % GENERATION != FREE)?;
        let entry =
            Entry {
                slot: self,
                generation: state / GENERATION,
                range: self.start.load(SeqCst)..self.end.load(SeqCst),
                protection: Protection::from_bits_truncate(self.protection.load(SeqCst)),
                backing: Some(self.fd.load(SeqCst)).filter(|fd| *fd != UNBACKED).map(|fd| {
                    Backing { fd, inode: self.inode.load(SeqCst), offset: self.offset.load(SeqCst) }
                }),
            };
        (self.state.load(SeqCst) / GENERATION == entry.generation).then_some(entry)
    }
}

impl Entry<'_> {
    /// Changes the phase and holds, if the slot is still this window's. Returns the new ones.
    fn change(&self, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let base = self.generation * GENERATION;
        let changed = |state: u64| {
            let own = state.checked_sub(base).filter(|own| *own < GENERATION)?;
            change(own).filter(|own| *own < GENERATION)
        };
        let update = |state| changed(state).map(|own| base + own);
        self.slot.state.try_update(SeqCst, SeqCst, update).ok().and_then(changed)
    }

    /// Returns whether the window was still there to hold.
    pub fn hold(&self) -> bool {
        self.change(|own| (own != RETIRED).then_some(own + HOLD)).is_some()
    }

    /// Returns whether the caller must [free](Self::free) it.
    pub fn release(&self) -> bool {
        self.change(|own| own.checked_sub(HOLD)) == Some(RETIRED)
    }

    /// Returns whether the caller must [free](Self::free) it.
    pub fn retire(&self) -> bool {
        self.change(|own| (own % HOLD == OPEN).then(|| own - OPEN + RETIRED)) == Some(RETIRED)
    }

    pub fn is_freed(&self) -> bool {
        self.slot.state.load(SeqCst) / GENERATION != self.generation
    }

    /// Only for one that holds it.
    pub fn is_retired(&self) -> bool {
        self.slot.state.load(SeqCst) % HOLD == RETIRED
    }

    /// Tells those that hold a lent window that its owner has stopped waiting for them. The caller has the lock for registering.
    pub fn cut(&self) {
        if !self.is_freed() {
            self.slot.inode.store(0, SeqCst);
        }
    }

    /// Only for one that holds it.
    pub fn is_cut(&self) -> bool {
        self.slot.inode.load(SeqCst) == 0
    }

    pub fn free(&self) {
        self.slot.state.store((self.generation + 1).wrapping_mul(GENERATION), SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn replace(slot: &Slot, range: Range<u64>) {
        let old = slot.entry().unwrap();
        assert!(old.retire());
        old.free();
        slot.open(range, Protection::all(), None);
    }

    #[test]
    fn an_entry_does_not_touch_its_slots_next_window() {
        let slot = Slot::default();
        slot.open(0..1, Protection::all(), None);
        let stale = slot.entry().unwrap();
        replace(&slot, 0..1);
        assert!(!stale.hold() && !stale.retire());
        let next = slot.entry().unwrap();
        assert!(next.hold() && !next.retire() && !stale.release());
        assert!(next.release());
    }

    #[test]
    fn an_entry_never_mixes_two_windows() {
        let slot = Slot::default();
        slot.open(0..1, Protection::all(), None);
        thread::scope(|scope| {
            let writer = scope.spawn(|| (1..1_000_000).for_each(|at| replace(&slot, at..at + 1)));
            while !writer.is_finished() {
                if let Some(Entry { range, .. }) = slot.entry() {
                    assert_eq!(range.end, range.start + 1);
                }
            }
        });
    }
}
