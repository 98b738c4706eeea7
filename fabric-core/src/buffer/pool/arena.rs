//! Where a pool gets its memory.

use std::any::Any;

use crate::Result;
use crate::provider::Mapping;

/// Where a pool gets its memory.
pub trait Arena: Send + Sync {
    /// Maps and prepares `len` bytes that only that mapping can write.
    fn grow(&self, len: usize) -> Result<Chunk>;
}

/// Pages of a pool, with whatever the provider needs to use them, such as a memfd or a key.
///
/// Once it holds no buffer, any thread that uses the pool may drop it, the registration first.
#[derive(Debug)]
pub struct Chunk {
    // Declared first, so that a device forgets the pages before they are unmapped.
    pub(super) registration: Box<dyn Any + Send + Sync>,
    pub(super) pages: Mapping,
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
