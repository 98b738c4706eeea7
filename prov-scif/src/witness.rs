//! Tells a window from the next one at the same fixed offset.
//!
//! The program may use such an offset again, so it proves nothing. The window therefore has a
//! companion, one page at a [fresh](crate::fresh) offset, which its token names and which ends with it.

use std::num::NonZeroU64;
use std::sync::Arc;

use rustix::io::Result;
use rustix::param::page_size;

use crate::backend::{Connected, Hold, Near};
use crate::fresh::{FRESH, FreshOffsets};
use crate::{Protection, Transfer};

/// The smallest page. In these units, any fresh offset fits in six bytes.
const UNIT: u64 = 4096;

/// How many units lie between it and the end of the fresh offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Witness(NonZeroU64);

impl Witness {
    pub const LEN: usize = 6;

    pub fn register(endpoint: &dyn Connected, offsets: FreshOffsets) -> Result<Self> {
        // The window keeps its page once that is unmapped.
        let register = |at| endpoint.register(page_size(), at, Protection::READ).map(drop);
        let ((), offset) = offsets.place(page_size(), register)?;
        let depth = NonZeroU64::new((FRESH.end - offset) / UNIT);
        Ok(Self(depth.expect("a fresh offset lies below the end")))
    }

    pub fn unregister(self, endpoint: &dyn Connected) -> Result<()> {
        endpoint.unregister(self.offset(), page_size())
    }

    /// Fails with `ENXIO` if the peer has unregistered it.
    pub fn check(self, endpoint: &dyn Connected) -> Result<()> {
        endpoint.transfer(
            Near::ReadToMemory([0].as_mut_slice().into()),
            self.offset(),
            Transfer::USE_CPU,
        )
    }

    /// The same, and keeps it alive, as a mapping does its window.
    pub fn hold(self, endpoint: Arc<dyn Connected>) -> Result<Hold> {
        Ok(Box::new(endpoint.map(self.offset(), page_size(), Protection::READ)?))
    }

    fn offset(self) -> u64 {
        FRESH.end - self.0.get() * UNIT
    }

    /// Zeroes stand for none.
    pub fn to_bytes(witness: Option<Self>) -> [u8; Self::LEN] {
        let [bytes @ .., _, _] = witness.map_or(0, |witness| witness.0.get()).to_le_bytes();
        bytes
    }

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Option<Self> {
        let mut word = [0; 8];
        word[..Self::LEN].copy_from_slice(&bytes);
        NonZeroU64::new(u64::from_le_bytes(word)).map(Self)
    }
}
