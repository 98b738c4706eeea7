//! Buffers in size classes, cut from chunks that a provider prepares once.
#![allow(unsafe_code)]

use std::any::Any;

use std::sync::Arc;
use std::{fmt, mem};

use super::{Buffer, Fill, Header, Owner, spare};
use crate::provider::{BiasedLock, Mapping, Origin, Slot};
use crate::{Error, Result};

const SMALLEST_CLASS: usize = 64;
const FIRST_CHUNK: usize = 256 << 10;
/// A class's chunks double up to this size, so that a large pool needs few of them.
const LARGEST_CHUNK: usize = 64 << 20;

/// Where a pool gets its memory.
pub trait Arena: Send + Sync {
    /// Maps and prepares `len` bytes that only that mapping can write.
    fn grow(&self, len: usize) -> Result<Chunk>;
}

/// Pages of a pool, with whatever the provider needs to use them, such as a memfd or a key.
#[derive(Debug)]
pub struct Chunk {
    // Declared first, so that a device forgets the pages before they are unmapped.
    registration: Box<dyn Any + Send + Sync>,
    pages: Mapping,
}

impl Chunk {
    /// Pairs pages with their registration.
    pub fn new(pages: Mapping, registration: impl Any + Send + Sync) -> Self {
        Self { registration: Box::new(registration), pages }
    }
}

/// Private pages that need no registration.
#[derive(Debug)]
pub struct HeapArena;

impl Arena for HeapArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        Ok(Chunk::new(Mapping::anonymous(len)?, ()))
    }
}

/// Where a pool buffer's selected range lies.
#[derive(Debug)]
#[non_exhaustive]
pub struct Site<'a, R> {
    /// The registration of its chunk.
    pub registration: &'a R,
    /// Bytes from the chunk's start.
    pub offset: usize,
}

impl Buffer {
    /// Where it lies, if it is in a pool whose chunks are registered as an `R`.
    pub fn site<R: Any>(&self) -> Option<Site<'_, R>> {
        let mut whole = self;
        while let Owner::View(parent) = &whole.0.owner {
            whole = parent;
        }
        let Owner::Pool(Lease { chunk, .. }) = &whole.0.owner else { return None };
        let offset = self.0.base.addr() + self.0.offset - chunk.pages.as_ptr().addr();
        Some(Site { registration: chunk.registration.downcast_ref()?, offset })
    }
}

/// A buffer's hold on its place in a pool.
pub(super) struct Lease {
    chunk: Arc<Chunk>,
    home: Arc<BiasedLock<Shelves>>,
    class: usize,
    origin: Origin,
}

impl Lease {
    /// # Safety
    /// For `'a`, the lease either lives or lies on a shelf that the caller has locked. From there the
    /// pool keeps the shelves alive, since it is not closed and needs the lock to close.
    #[inline(always)]
    unsafe fn shelves<'a>(&self) -> &'a BiasedLock<Shelves> {
        // SAFETY: the caller's promise.
        unsafe { &*Arc::as_ptr(&self.home) }
    }
}

#[derive(Default)]
struct Class {
    #[expect(clippy::vec_box, reason = "a buffer is a pointer to its header, which is recycled")]
    free: Vec<Box<Header>>,
    /// The newest chunk, and how much of it has been given out.
    cutting: Option<(Arc<Chunk>, usize)>,
    bytes: usize,
}

struct Shelves {
    /// Indexed by the logarithm of the size.
    classes: [Class; usize::BITS as usize],
    bytes: usize,
    /// Whether the pool has been dropped. A free buffer would then keep the shelves alive for ever.
    is_closed: bool,
}

impl Shelves {
    fn new(is_closed: bool) -> Self {
        Self { classes: std::array::from_fn(|_| Class::default()), bytes: 0, is_closed }
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<Buffer> {
        Some(lend(self.classes.get_mut(class_of(len))?.free.pop()?, len))
    }
}

#[inline(always)]
fn class_of(len: usize) -> usize {
    (len.saturating_sub(1) | (SMALLEST_CLASS - 1)).ilog2() as usize + 1
}

#[inline(always)]
fn lend(mut header: Box<Header>, len: usize) -> Buffer {
    (header.offset, header.len, header.capacity) = (0, len, len);
    Buffer::of(header)
}

/// Buffers in power-of-two size classes. It grows up to a cap, and keeps what it has mapped.
pub struct Pool {
    shelves: Arc<BiasedLock<Shelves>>,
    arena: Box<dyn Arena>,
    cap: usize,
    origin: Origin,
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("cap", &self.cap).finish_non_exhaustive()
    }
}

impl Pool {
    /// An empty pool that may take `cap` bytes from `arena`.
    pub fn new(arena: Box<dyn Arena>, cap: usize) -> Self {
        let shelves = Arc::new(BiasedLock::new(Shelves::new(false)));
        Self { shelves, arena, cap, origin: Origin::current() }
    }

    /// A buffer of `len` bytes. With the pool at its cap, a free one of a larger class serves.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.origin.check()?;
        let mut shelves = self.shelves.lock();
        match shelves.take(len) {
            Some(buffer) => Ok(buffer),
            None => Ok(lend(self.supply(&mut shelves, len)?, len)),
        }
    }

    /// The same, if one is free and that means no wait for a lock.
    #[inline(always)]
    pub fn alloc_at_once(&self, len: usize) -> Option<Buffer> {
        self.shelves.lock_if_favoured()?.take(len)
    }

    /// A buffer for a class that has none free.
    #[cold]
    fn supply(&self, shelves: &mut Shelves, len: usize) -> Result<Box<Header>> {
        let class = class_of(len);
        let cut = if class < shelves.classes.len() { self.cut(shelves, class)? } else { None };
        cut.or_else(|| shelves.classes[class..].iter_mut().find_map(|larger| larger.free.pop()))
            .ok_or(Error::PoolExhausted { len, cap: self.cap })
    }

    /// Cuts a new buffer, growing the pool if need be. `None` at the cap.
    fn cut(&self, shelves: &mut Shelves, class: usize) -> Result<Option<Box<Header>>> {
        let size = 1 << class;
        let shelf = &mut shelves.classes[class];
        let (chunk, used) = match &mut shelf.cutting {
            Some((chunk, used)) if *used + size <= chunk.pages.size() => (chunk, used),
            cutting => {
                let wanted = shelf.bytes.clamp(FIRST_CHUNK, LARGEST_CHUNK).max(size);
                let len = wanted.min(self.cap - shelves.bytes) / size * size;
                if len == 0 {
                    return Ok(None);
                }
                let chunk = self.arena.grow(len)?;
                if chunk.pages.size() < len || !chunk.pages.is_sole_writer {
                    return Err(Error::invalid(
                        "the provider's pool memory is short, or others can write it",
                    ));
                }
                shelf.bytes += len;
                shelves.bytes += len;
                let (chunk, used) = cutting.insert((Arc::new(chunk), 0));
                (chunk, used)
            }
        };
        let base = chunk.pages.as_ptr().wrapping_add(*used);
        *used += size;
        let home = self.shelves.clone();
        let owner = Owner::Pool(Lease { chunk: chunk.clone(), home, class, origin: self.origin });
        Ok(Some(Box::new(Header {
            base,
            offset: 0,
            len: 0,
            capacity: 0,
            fill: Fill::InOneRun,
            owner,
        })))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let free = mem::replace(&mut *self.shelves.lock(), Shelves::new(true));
            drop(free);
        }
    }
}

/// Puts a pool buffer back on its shelf, and frees any other.
#[inline(never)]
pub(super) fn release(header: Box<Header>) {
    if let Owner::Pool(lease) = &header.owner
        // SAFETY: the header is kept until the lock is free, or else put on a shelf.
        && let Some(mut shelves) = unsafe { lease.shelves() }.lock_if_favoured()
        // A closed pool's shelves have no room.
        && let Some(slot) = shelves.classes.get_mut(lease.class).and_then(|shelf| Slot::after(&mut shelf.free))
    {
        slot.fill(header);
        return;
    }
    release_any(header);
}

#[cold]
#[inline(never)]
fn release_any(header: Box<Header>) {
    let lease = match &header.owner {
        Owner::Raw => return spare::keep(header),
        // The shelf's lock may have been held at the fork.
        Owner::Pool(lease) if lease.origin.is_inherited() => return mem::forget(header),
        Owner::Pool(lease) => lease,
        _ => return,
    };
    // SAFETY: as in `release`.
    let (mut shelves, class) = (unsafe { lease.shelves() }.lock(), lease.class);
    if !shelves.is_closed {
        shelves.classes[class].free.push(header);
    }
}
