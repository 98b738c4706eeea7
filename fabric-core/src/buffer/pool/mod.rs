//! Buffers cut from chunks that a provider prepares once.
#![allow(unsafe_code)]

mod allowance;
mod arena;
mod holes;
mod size;
mod stock;
mod store;

use std::any::Any;
use std::sync::Arc;
use std::{fmt, mem};

pub use arena::{Arena, Chunk, HeapArena};
use size::class_of;
use stock::{Class, Stock};
use store::Block;

use super::{Buffer, Fill, Header, Owner, spare};
use crate::provider::{BiasedLock, Origin, Slot};
use crate::{Error, Result};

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
        self.site_where(|_| true)
    }

    /// The same, among several such registrations.
    #[doc(hidden)]
    pub fn site_where<R: Any>(&self, is_wanted: impl Fn(&R) -> bool) -> Option<Site<'_, R>> {
        let mut whole = self;
        while let Owner::View(parent) = &whole.0.owner {
            whole = parent;
        }
        let Owner::Pool(lease) = &whole.0.owner else { return None };
        let chunk = &lease.block.chunk;
        let offset = self.0.start.addr() - chunk.pages.as_ptr().addr();
        let mut all =
            chunk.registrations.iter().filter_map(|registration| registration.downcast_ref());
        Some(Site { registration: all.find(|registration| is_wanted(registration))?, offset })
    }
}

/// A buffer's hold on its place in a pool.
pub(super) struct Lease {
    block: Block,
    home: Arc<BiasedLock<Stock>>,
    class: Class,
    origin: Origin,
}

impl Lease {
    /// # Safety
    /// For `'a`, the lease either lives or lies on a shelf that the caller has locked. From there the
    /// pool keeps the stock alive, since it is not closed and needs the lock to close.
    #[inline(always)]
    unsafe fn stock<'a>(&self) -> &'a BiasedLock<Stock> {
        // SAFETY: the caller's promise.
        unsafe { &*Arc::as_ptr(&self.home) }
    }
}

#[inline(always)]
fn lend(mut header: Box<Header>, len: usize) -> Buffer {
    (header.start, header.offset, header.len, header.capacity) = (header.base(), 0, len, len);
    Buffer::of(header)
}

/// Lends buffers of any length, up to a cap on their sum, and gives idle memory back.
pub struct Pool {
    stock: Arc<BiasedLock<Stock>>,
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
    /// An empty pool that may lend `cap` bytes of `arena`.
    pub fn new(arena: Box<dyn Arena>, cap: usize) -> Self {
        let stock = Arc::new(BiasedLock::new(Stock::new(cap)));
        Self { stock, arena, cap, origin: Origin::current() }
    }

    /// Whether the cap has room for a buffer of `len` bytes, once all others are back.
    pub fn can_ever_hold(&self, len: usize) -> bool {
        len <= self.cap.min(isize::MAX as usize)
    }

    /// A buffer of `len` bytes, if the cap has room for it beside those that are lent.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.origin.check()?;
        let shelved = self.stock.lock().at_hand.get_mut(class_of(len)).and_then(Vec::pop);
        match shelved {
            Some(header) => Ok(lend(header, len)),
            None => Ok(lend(self.supply(len)?, len)),
        }
    }

    /// The same, if one is at hand and that means no wait for a lock.
    #[inline(always)]
    pub fn alloc_at_once(&self, len: usize) -> Option<Buffer> {
        let mut stock = self.stock.lock_if_favoured()?;
        Some(lend(stock.at_hand.get_mut(class_of(len))?.pop()?, len))
    }

    #[cold]
    fn supply(&self, len: usize) -> Result<Box<Header>> {
        if !self.can_ever_hold(len) {
            return Err(Error::PoolExhausted { len, cap: self.cap });
        }
        let mut stock = self.stock.lock();
        let header = match stock.take_shelved(len) {
            Some(header) => Ok(header),
            None => stock.cut(len, &*self.arena).map(|(block, class)| self.header(block, class)),
        };
        let _retired = stock.tidy();
        drop(stock);
        header
    }

    fn header(&self, block: Block, class: Class) -> Box<Header> {
        let start = block.start();
        let owner =
            Owner::Pool(Lease { block, home: self.stock.clone(), class, origin: self.origin });
        let header = Header { start, offset: 0, len: 0, capacity: 0, fill: Fill::InOneRun, owner };
        match spare::take() {
            Some(mut spare) => {
                *spare = header;
                spare
            }
            None => Box::new(header),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The registrations are the parent's.
            mem::forget(self.stock.clone());
        } else {
            let all = self.stock.lock().close();
            drop(all);
        }
    }
}

/// Gives a pool buffer back to its pool, and frees any other.
#[inline(never)]
pub(super) fn release(header: Box<Header>) {
    if let Owner::Pool(lease) = &header.owner
        // SAFETY: the header is kept until the lock is free, or else put on a shelf.
        && let Some(mut stock) = unsafe { lease.stock() }.lock_if_favoured()
        // A closed pool's shelves have no room.
        && let Some(slot) = stock.at_hand.get_mut(lease.class.0).and_then(Slot::after)
    {
        slot.fill(header);
        return;
    }
    release_any(header);
}

#[cold]
#[inline(never)]
fn release_any(header: Box<Header>) {
    match &header.owner {
        Owner::Raw => spare::keep(header),
        // The pool's lock may have been held at the fork.
        Owner::Pool(lease) if lease.origin.is_inherited() => mem::forget(header),
        Owner::Pool(_) => release_leased(header),
        _ => {}
    }
}

/// Apart, so that a raw buffer's release saves no registers for it.
#[inline(never)]
fn release_leased(header: Box<Header>) {
    let Owner::Pool(lease) = &header.owner else { return };
    // SAFETY: as in `release`.
    let mut stock = unsafe { lease.stock() }.lock();
    let unshelved = stock.take_back(header);
    let _retired = stock.tidy();
    drop(stock);
    if let Some(mut header) = unshelved {
        header.owner = Owner::Raw;
        spare::keep(header);
    }
}
