//! Where a pool gets its memory.

use std::any::Any;

use crate::Result;
use crate::provider::Mapping;

/// Where a pool gets its memory.
pub trait Arena: Send + Sync {
    /// Maps and prepares `len` bytes that only that mapping can write.
    fn grow(&self, len: usize) -> Result<Chunk>;

    /// Prepares a chunk that another arena has made, if it can.
    #[doc(hidden)]
    fn adopt(&self, chunk: &mut Chunk) {
        let _ = chunk;
    }
}

/// Pages of a pool, with whatever the provider needs to use them, such as a memfd or a key.
///
/// Once it holds no buffer, any thread that uses the pool may drop it, the registration first.
#[derive(Debug)]
pub struct Chunk {
    // Declared first, so that a device forgets the pages before they are unmapped.
    pub(super) registrations: Vec<Box<dyn Any + Send + Sync>>,
    pub(super) pages: Mapping,
}

impl Chunk {
    /// Pairs pages with their registration.
    pub fn new(pages: Mapping, registration: impl Any + Send + Sync) -> Self {
        Self { registrations: vec![Box::new(registration)], pages }
    }

    /// Adds a registration for another provider.
    #[doc(hidden)]
    pub fn register<R: Any + Send + Sync>(
        &mut self,
        make: impl FnOnce(&Mapping) -> Result<R>,
    ) -> Result<()> {
        self.registrations.push(Box::new(make(&self.pages)?));
        Ok(())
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
