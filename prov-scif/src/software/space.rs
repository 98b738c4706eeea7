//! One end's offset space: a sparse file in which a window's offset is its place.
//!
//! Only registering takes a lock here, and only on its own side, so a stopped peer blocks nothing.
//! [Late transfers](super::late) are the exception: both ends take the lock on their queue.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use selvedge_core::provider::Mapping;

use super::ledger::Ledger;
use super::slot::{Backing, Entry, Slot};
use crate::Protection;
use crate::descriptor::{Descriptor, OnFork};
use crate::error::errno_of;

/// As with MPSS 3, windows at fixed offsets end by here.
const LEDGER_OFFSET: u64 = 1 << 62;
/// Where late writes from ordinary memory wait.
pub(super) const SCRATCH: Range<u64> = LEDGER_OFFSET + (1 << 30)..LEDGER_OFFSET + (1 << 58);

pub(super) struct Space {
    file: Descriptor,
    pub ledger: Ledger,
}

impl AsFd for Space {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Space {
    pub fn new(on_fork: OnFork) -> Result<Self> {
        check_file_size_limit()?;
        let file =
            fs::memfd_create("selvedge-scif", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, SCRATCH.end)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::attach(file, on_fork)
    }

    pub fn attach(file: OwnedFd, on_fork: OnFork) -> Result<Self> {
        let file = Descriptor::new(file, on_fork);
        check_file_size_limit()?;
        let is_sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !is_sealed || fs::fstat(&file)?.st_size as u64 != SCRATCH.end {
            return Err(Errno::PROTO);
        }
        Ok(Self { ledger: Ledger::map(file.as_fd(), LEDGER_OFFSET, on_fork)?, file })
    }

    fn windows(&self) -> impl Iterator<Item = Entry<'_>> {
        self.ledger.slots.iter().take(self.ledger.slots_used.load(SeqCst)).filter_map(Slot::entry)
    }

    pub fn window_at(&self, offset: u64) -> Option<Entry<'_>> {
        self.windows().find(|window| window.range.contains(&offset))
    }

    pub fn map(&self, offset: u64, len: usize, writable: bool) -> Result<Mapping> {
        Mapping::of_range(self, offset, len, writable).map_err(|error| errno_of(&error))
    }

    pub fn register(&self, len: usize, start: u64, rights: Protection) -> Result<Mapping> {
        self.open(len, start, (rights, None), || self.map(start, len, true))
    }

    /// Opens a window, if there is room for it and `prepare` succeeds.
    pub fn open<T>(
        &self,
        len: usize,
        start: u64,
        (rights, backing): (Protection, Option<Backing>),
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !Protection::all().contains(rights) {
            return Err(Errno::INVAL);
        }
        self.ledger.registering.with(|| {
            self.check_gap(start, len as u64)?;
            let index = self.ledger.slots.iter().position(Slot::is_free).ok_or(Errno::NOSPC)?;
            let prepared = prepare()?;
            self.ledger.slots_used.fetch_max(index + 1, SeqCst);
            self.ledger.slots[index].open(start..start + len as u64, rights, backing);
            Ok(prepared)
        })
    }

    fn check_gap(&self, start: u64, len: u64) -> Result<()> {
        if !start.is_multiple_of(page_size() as u64) || i64::try_from(start).is_err() {
            return Err(Errno::INVAL);
        }
        let end = start + len;
        let overlaps = |window: Entry<'_>| window.range.start < end && start < window.range.end;
        if end > LEDGER_OFFSET || self.windows().any(overlaps) {
            return Err(Errno::ADDRINUSE);
        }
        Ok(())
    }

    pub fn unregister(&self, offset: u64) -> Result<()> {
        let window = self.window_at(offset).ok_or(Errno::NXIO)?;
        if window.retire() {
            self.free(&window);
        }
        Ok(())
    }

    pub fn free(&self, window: &Entry<'_>) {
        self.discard(window.range.clone());
        window.free();
    }

    /// Gives the range's memory back, and leaves zeroes.
    pub fn discard(&self, Range { start, end }: Range<u64>) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A memfd refuses only an empty range.
        let _ = fs::fallocate(self, punch, start, end.saturating_sub(start));
    }

    /// Keeps the windows of `range` alive until it is [released](Self::release).
    pub fn hold(&self, range: Range<u64>, needs: Protection) -> Result<()> {
        let mut reached = range.start;
        while reached < range.end {
            let held = self.hold_one(reached, needs);
            reached = held.inspect_err(|_| self.release(range.start..reached))?;
        }
        Ok(())
    }

    /// Holds the window at `offset`, and returns its end.
    fn hold_one(&self, offset: u64, needs: Protection) -> Result<u64> {
        let window = self.window_at(offset).filter(|window| window.range.end <= LEDGER_OFFSET);
        let window = window.ok_or(Errno::NXIO)?;
        if !window.protection.contains(needs) {
            return Err(Errno::PERM);
        }
        if window.hold() { Ok(window.range.end) } else { Err(Errno::NXIO) }
    }

    pub fn release(&self, mut range: Range<u64>) {
        while !range.is_empty()
            && let Some(window) = self.window_at(range.start)
        {
            range.start = window.range.end;
            if window.release() {
                self.free(&window);
            }
        }
    }
}

/// Past that limit the kernel would send a fatal signal rather than an error.
fn check_file_size_limit() -> Result<()> {
    let is_too_low = getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < SCRATCH.end);
    if is_too_low { Err(Errno::FBIG) } else { Ok(()) }
}
