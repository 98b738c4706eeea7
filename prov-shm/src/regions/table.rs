//! The list of a worker's regions, by key. Only their owner writes it.
#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsFd;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use selvedge_core::provider::Mapping;
use selvedge_core::{Access, Result, Token};

const BUCKETS: usize = 2048;
const WAYS: usize = 16;

/// Tells a region from all that had its slot or its key before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Serial(pub NonZeroU64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// An offset in the owner's memfd.
    Shared(u64),
    /// An address in the owner's process.
    Private(u64),
}

impl Place {
    pub fn start(self) -> u64 {
        let (Self::Shared(start) | Self::Private(start)) = self;
        start
    }
}

#[derive(Clone, Copy)]
pub(super) struct Listing {
    pub slot: usize,
    pub serial: Serial,
    pub token: Token,
    pub place: Place,
}

#[repr(C, align(64))]
struct Slot {
    /// 0 while it is free. The rest change only then.
    serial: AtomicU64,
    key: AtomicU64,
    /// The length, the first offset, the rights, whether it is shared, and where it starts.
    terms: [AtomicU64; 5],
}

pub(super) struct Table(Mapping);

impl Table {
    pub const SIZE: usize = BUCKETS * WAYS * size_of::<Slot>();

    /// The table at `offset` of a file that is long enough, and can't shrink.
    pub fn map(file: impl AsFd, offset: u64, is_own: bool) -> Result<Self> {
        Mapping::of_range(file, offset, Self::SIZE, is_own).map(Self)
    }

    /// Loads are relaxed, since no other kind is sure to work on read-only pages.
    #[inline(always)]
    fn slots(&self) -> &[Slot] {
        // SAFETY: the mapping is that long and starts on a page, and any bits are a slot.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), BUCKETS * WAYS) }
    }

    fn bucket(key: u64) -> Range<usize> {
        let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2()))
            as usize
            * WAYS;
        first..first + WAYS
    }

    /// `None` if the key's bucket is full.
    pub fn insert(&self, serial: Serial, token: Token, place: Place) -> Option<Listing> {
        let index = Self::bucket(token.key())
            .find(|index| self.slots()[*index].serial.load(Relaxed) == 0)?;
        let (slot, is_shared) = (&self.slots()[index], matches!(place, Place::Shared(_)));
        let terms = [
            token.size(),
            token.first_offset(),
            token.access().bits().into(),
            is_shared.into(),
            place.start(),
        ];
        fence(Release);
        slot.key.store(token.key(), Relaxed);
        slot.terms.iter().zip(terms).for_each(|(word, term)| word.store(term, Relaxed));
        slot.serial.store(serial.0.get(), Release);
        Some(Listing { slot: index, serial, token, place })
    }

    pub fn remove(&self, listing: &Listing) {
        if self.holds(listing) {
            self.slots()[listing.slot].serial.store(0, Relaxed);
        }
    }

    #[inline(always)]
    pub fn holds(&self, listing: &Listing) -> bool {
        self.slots()[listing.slot].serial.load(Relaxed) == listing.serial.0.get()
    }

    pub fn find(&self, key: u64) -> Option<Listing> {
        Self::bucket(key).find_map(|index| {
            let slot = &self.slots()[index];
            let serial = Serial(NonZeroU64::new(slot.serial.load(Relaxed))?);
            fence(Acquire);
            let [len, first_offset, access, is_shared, start] = (slot.key.load(Relaxed) == key)
                .then(|| slot.terms.each_ref().map(|word| word.load(Relaxed)))?;
            fence(Acquire);
            let token = Token::new(key, len, Access::from_bits_truncate(access as u8))
                .with_first_offset(first_offset);
            let place = if is_shared == 0 { Place::Private(start) } else { Place::Shared(start) };
            Some(Listing { slot: index, serial, token, place })
                .filter(|listing| self.holds(listing))
        })
    }
}
