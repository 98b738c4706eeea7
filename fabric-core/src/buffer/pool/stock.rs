//! All that a pool has, and when it takes more or gives some back.
//!
//! Small buffers are cut from a bounded *reserve*, and wait whole on shelves, one for each class.
//! Large ones, and small ones that the reserve has no room for, are cut from the *overflow*. They
//! go straight back there, so no free buffer keeps a chunk of the overflow mapped.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::allowance::{ALWAYS_KEPT, Allowance};
use super::size::{CLASSES, PAGE, class_of, class_size, tight_size};
use super::store::{Block, Store};
use super::{Arena, Chunk};
use crate::buffer::{Header, Owner};
use crate::{Error, Result};

const LARGEST_RESERVE: usize = 8 << 20;
/// Past the cap, a chunk is this fraction of it. Smaller ones would take too many fds on shm.
const STEPS_PAST_CAP: usize = 64;
/// Bounds the headers, which outweigh the smallest buffers. A shelf's capacity doubles up to it.
const LONGEST_SHELF: usize = 1 << 15;

/// Free buffers, indexed by class.
pub(super) type Shelves = [Vec<Box<Header>>; CLASSES];

/// The shelf that a buffer goes back to. A plain index, so that one comparison checks it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class(pub usize);

impl Class {
    const OVERFLOW: Self = Self(CLASSES);
}

#[derive(Clone, Copy)]
enum Tier {
    Reserve,
    Overflow,
}

/// Chunks to drop once the pool's lock is free, since unmapping takes long.
pub(super) type Retired = Vec<Arc<Chunk>>;

pub(super) struct Stock {
    /// What the fast paths see.
    pub at_hand: Shelves,
    /// The shelves are here while idle memory waits to go back. Each call then takes a slow path,
    /// and looks at the clock, so no timer is needed.
    set_aside: Option<Shelves>,
    reserve: Store,
    overflow: Store,
    allowance: Allowance,
    cap: usize,
    /// Whether the pool has been dropped. A free buffer would then keep the stock alive for ever.
    is_closed: bool,
}

impl Stock {
    pub fn new(cap: usize) -> Self {
        Self {
            at_hand: Shelves::default(),
            set_aside: None,
            reserve: Store::default(),
            overflow: Store::default(),
            allowance: Allowance::new(),
            cap,
            is_closed: false,
        }
    }

    /// Returns all that it had.
    pub fn close(&mut self) -> Self {
        mem::replace(self, Self { is_closed: true, ..Self::new(0) })
    }

    fn shelves(&mut self) -> &mut Shelves {
        self.set_aside.as_mut().unwrap_or(&mut self.at_hand)
    }

    fn store(&mut self, tier: Tier) -> &mut Store {
        match tier {
            Tier::Reserve => &mut self.reserve,
            Tier::Overflow => &mut self.overflow,
        }
    }

    pub fn take_shelved(&mut self, len: usize) -> Option<Box<Header>> {
        self.shelves().get_mut(class_of(len))?.pop()
    }

    /// Takes a buffer back. Returns its header, unless that is now on a shelf.
    pub fn take_back(&mut self, header: Box<Header>) -> Option<Box<Header>> {
        match &header.owner {
            Owner::Pool(lease) if !self.is_closed => match self.shelves().get_mut(lease.class.0) {
                Some(shelf) if shelf.len() < LONGEST_SHELF => {
                    shelf.push(header);
                    return None;
                }
                Some(_) => self.reserve.take_back(&lease.block),
                None => self.overflow.take_back(&lease.block),
            },
            _ => {}
        }
        Some(header)
    }

    /// Makes the free buffers' memory fit for any size.
    fn clear_shelves(&mut self) {
        let shelves = self.set_aside.as_mut().unwrap_or(&mut self.at_hand);
        for header in shelves.iter_mut().filter(|shelf| !shelf.is_empty()).flat_map(mem::take) {
            if let Owner::Pool(lease) = &header.owner {
                self.reserve.take_back(&lease.block);
            }
        }
    }

    fn mapped_bytes(&self) -> usize {
        self.reserve.mapped_bytes() + self.overflow.mapped_bytes()
    }

    fn idle_bytes(&self) -> usize {
        self.reserve.idle_bytes() + self.overflow.idle_bytes()
    }

    /// What is left of the cap. The last buffer may have passed it by its rounding.
    fn room(&self) -> usize {
        self.cap.saturating_sub(self.reserve.cut_bytes() + self.overflow.cut_bytes())
    }

    /// Cuts a block for a buffer that no shelf has.
    pub fn cut(&mut self, len: usize, arena: &dyn Arena) -> Result<(Block, Class)> {
        if class_size(len).unwrap_or(len) > self.room() {
            self.clear_shelves();
        }
        if len > self.room() {
            return Err(Error::PoolExhausted { len, cap: self.cap });
        }
        if let Some(size) = class_size(len).filter(|size| *size <= self.room())
            && let Some(block) = self.cut_from_reserve(size, arena)
        {
            return Ok((block, Class(class_of(len))));
        }
        let size = tight_size(len);
        let block = match self.overflow.cut(size) {
            Some(block) => block,
            None => self.grow_overflow(size, arena)?,
        };
        Ok((block, Class::OVERFLOW))
    }

    fn cut_from_reserve(&mut self, size: usize, arena: &dyn Arena) -> Option<Block> {
        let most = LARGEST_RESERVE.saturating_sub(self.reserve.mapped_bytes());
        self.reserve
            .cut(size)
            .or_else(|| (size <= most).then(|| self.grow(Tier::Reserve, size, most, arena).ok())?)
            .or_else(|| {
                self.clear_shelves();
                self.reserve.cut(size)
            })
    }

    fn grow_overflow(&mut self, size: usize, arena: &dyn Arena) -> Result<Block> {
        self.allowance.handle_growth(Instant::now());
        self.grow(Tier::Overflow, size, usize::MAX, arena).or_else(|_| {
            // The system's limit may be lower than the cap.
            self.clear_shelves();
            while self.unmap_idle_chunk() {}
            self.grow(Tier::Overflow, size, size, arena)
        })
    }

    /// Cuts a block from a new chunk, which is no longer than `most` unless the block is.
    fn grow(&mut self, tier: Tier, size: usize, most: usize, arena: &dyn Arena) -> Result<Block> {
        // Holes in other chunks can take the pool past its cap. It then grows by small steps.
        let unmapped = self.cap.saturating_sub(self.mapped_bytes() - self.idle_bytes());
        let most = most.min(self.room()).min(unmapped.max(self.cap / STEPS_PAST_CAP));
        let wanted = self.store(tier).next_chunk_len().min(most);
        let len = (wanted / size * size).max(size).next_multiple_of(PAGE);
        while self.mapped_bytes() > self.cap.saturating_sub(len) && self.unmap_idle_chunk() {}
        let chunk = arena.grow(len)?;
        if chunk.pages.size() < len || !chunk.pages.is_sole_writer {
            return Err(Error::invalid(
                "the provider's pool memory is short, or others can write it",
            ));
        }
        Ok(self.store(tier).cut_from_new(chunk, len, size))
    }

    /// Returns whether there was one.
    fn unmap_idle_chunk(&mut self) -> bool {
        self.overflow.remove_oldest_idle().or_else(|| self.reserve.remove_oldest_idle()).is_some()
    }

    /// Gives up the idle memory that is not worth keeping. Every slow path ends with this.
    pub fn tidy(&mut self) -> Retired {
        let mut retired = Retired::new();
        if self.overflow.idle_bytes() > ALWAYS_KEPT {
            let now = Instant::now();
            while let Some(since) = self.overflow.oldest_idle_since()
                && let Some(excess) = self.allowance.judge(self.overflow.idle_bytes(), since, now)
            {
                retired.extend(self.overflow.remove_oldest_idle());
                self.allowance.handle_return(excess, self.overflow.mapped_bytes(), now);
            }
        }
        if self.overflow.idle_bytes() > ALWAYS_KEPT {
            self.set_aside.get_or_insert_with(|| mem::take(&mut self.at_hand));
        } else if let Some(shelves) = self.set_aside.take() {
            self.at_hand = shelves;
        }
        retired
    }
}
