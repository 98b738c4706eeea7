//! The one memfd in which a process keeps all the memory that its local peers may map.
//!
//! It is sparse, and no offset is used twice. So a peer's late access to freed pages can reach nothing else.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::{Mapping, Origin};
use crate::Result;

const LONGEST: u64 = 1 << 62;
/// Such mappings never merge, and by default a process may have 65,530 of all kinds.
const MOST_MAPPINGS: usize = 16 << 10;

struct Heap {
    file: OwnedFd,
    len: u64,
    used: AtomicU64,
}

/// A forked child makes its own, since the lock may have been held at the fork.
struct Home {
    origin: Origin,
    heap: Mutex<Weak<Heap>>,
}

impl Home {
    fn current() -> &'static Self {
        static HOME: AtomicPtr<Home> = AtomicPtr::new(ptr::null_mut());
        loop {
            let known = HOME.load(Acquire);
            // SAFETY: it is null, or a home that is never freed.
            if let Some(home) = unsafe { known.as_ref() }.filter(|home| !home.origin.is_inherited())
            {
                return home;
            }
            let fresh =
                Box::leak(Box::new(Self { origin: Origin::current(), heap: Mutex::default() }));
            let _ = HOME.compare_exchange(known, fresh, AcqRel, Acquire);
        }
    }
}

impl Heap {
    fn current() -> Option<Arc<Self>> {
        let mut known = Home::current().heap.lock();
        known
            .upgrade()
            .or_else(|| Self::new().map(Arc::new).inspect(|heap| *known = Arc::downgrade(heap)))
    }

    fn new() -> Option<Self> {
        // Growing past this limit would raise SIGXFSZ.
        let len = getrlimit(Resource::Fsize).current.map_or(LONGEST, |limit| limit.min(LONGEST));
        let file =
            fs::memfd_create("selvedge-memory", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
                .ok()?;
        fs::ftruncate(&file, len).ok()?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).ok()?;
        Some(Self { file, len, used: AtomicU64::new(0) })
    }
}

/// Zeroed pages of the heap. Dropping them frees them, whoever else has them mapped.
pub(crate) struct HeapPages {
    pub mapping: Mapping,
    heap: Arc<Heap>,
    offset: u64,
    origin: Origin,
}

impl HeapPages {
    /// `None` at a limit of the heap or of the system.
    pub fn new(len: usize) -> Option<Self> {
        let heap = Heap::current().filter(|heap| Arc::strong_count(heap) <= MOST_MAPPINGS)?;
        let len = len.checked_next_multiple_of(page_size())?;
        let claim = |used: u64| used.checked_add(len as u64).filter(|end| *end <= heap.len);
        let offset = heap.used.fetch_update(Relaxed, Relaxed, claim).ok()?;
        let mapping = Mapping::of_range(&heap.file, offset, len, true).ok()?;
        Some(Self { mapping, heap, offset, origin: Origin::current() })
    }

    /// The heap's file, and where in it they start.
    pub fn place(&self) -> (BorrowedFd<'_>, u64) {
        (self.heap.file.as_fd(), self.offset)
    }

    /// Gives this process its own copy of the pages that hold `bytes`. No store by its threads is lost meanwhile.
    pub fn unshare(&self, bytes: Range<usize>) -> Result<()> {
        let page = page_size();
        let end = bytes.end.min(self.mapping.size()).next_multiple_of(page);
        let start = bytes.start.min(end) / page * page;
        // SAFETY: these are whole pages of the mapping, which is of this part of the file.
        unsafe {
            self.mapping.copy_on_write(start..end, &self.heap.file, self.offset + start as u64)
        }
    }
}

impl Drop for HeapPages {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(&self.heap.file, punch, self.offset, self.mapping.size() as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Memory;
    use crate::provider::Mapping;

    fn mapped_by_a_peer(memory: &Memory) -> Memory {
        let (file, offset) = memory.shared_place().unwrap();
        Memory::over(Mapping::of_range(file, offset, memory.len(), true).unwrap(), memory.len())
            .unwrap()
    }

    #[test]
    fn a_late_store_reaches_no_later_memory() {
        let (_keeps_the_heap, first) = (Memory::new(1).unwrap(), Memory::new(4096).unwrap());
        let theirs = mapped_by_a_peer(&first);
        theirs.copy_in(0, &[7]).unwrap();
        assert_eq!(first.load(0), Ok(7u8));
        drop(first);
        assert_eq!(theirs.load(0), Ok(0u8));
        let second = Memory::new(4096).unwrap();
        theirs.copy_in(0, &[8]).unwrap();
        assert_eq!(second.load(0), Ok(0u8));
    }

    #[test]
    fn bytes_that_a_stalled_peer_holds_leave_its_reach_with_the_last_registration() {
        let memory = Memory::new(1 << 20).unwrap();
        let (theirs, first, second) = (mapped_by_a_peer(&memory), memory.hold(), memory.hold());
        memory.copy_in(300_000, &[1]).unwrap();
        memory.note_stalled_access(200_000..400_000);
        drop(first);
        theirs.copy_in(300_001, &[2]).unwrap();
        drop(second);
        theirs.copy_in(200_000, &[9; 200_000]).unwrap();
        assert_eq!(
            [200_000, 300_000, 300_001, 399_999].map(|at| memory.load::<u8>(at).unwrap()),
            [0, 1, 2, 0]
        );
        assert!(memory.shared_place().is_none());
    }
}
