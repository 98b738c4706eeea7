//! A set of chunks, from which blocks of any size are cut.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::Chunk;
use super::holes::{ChunkId, Hole, Holes, Place};

const SMALLEST_CHUNK: usize = 256 << 10;
/// A longer chunk holds one block, so that a small one can't keep it mapped.
const LARGEST_SHARED_CHUNK: usize = 32 << 20;

/// A buffer's bytes in a chunk.
pub(super) struct Block {
    pub chunk: Arc<Chunk>,
    place: Place,
    size: usize,
}

impl Block {
    pub fn start(&self) -> *mut u8 {
        self.chunk.pages.as_ptr().wrapping_add(self.place.offset)
    }
}

struct Holding {
    chunk: Arc<Chunk>,
    len: usize,
    blocks: usize,
}

#[derive(Default)]
pub(super) struct Store {
    in_use: BTreeMap<ChunkId, Holding>,
    holes: Holes,
    /// Chunks with no block, and since when. The oldest is first.
    idle: VecDeque<(ChunkId, Holding, Instant)>,
    next_id: ChunkId,
    mapped_bytes: usize,
    idle_bytes: usize,
    cut_bytes: usize,
}

impl Store {
    pub fn mapped_bytes(&self) -> usize {
        self.mapped_bytes
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }

    pub fn cut_bytes(&self) -> usize {
        self.cut_bytes
    }

    /// Cuts a block from memory that is already mapped.
    pub fn cut(&mut self, size: usize) -> Option<Block> {
        if let Some(place) = self.holes.take(size) {
            return Some(self.block_at(place, size));
        }
        // The newest, so that those which are not needed grow old.
        let suitable = size..=LARGEST_SHARED_CHUNK.max(size.saturating_mul(2));
        let index = self.idle.iter().rposition(|(_, idle, _)| suitable.contains(&idle.len))?;
        let (id, holding, _) = self.idle.remove(index)?;
        self.idle_bytes -= holding.len;
        Some(self.first_block(id, holding, size))
    }

    /// How long the next chunk should be. They grow with the store, since on shm each costs an fd.
    pub fn next_chunk_len(&self) -> usize {
        (self.mapped_bytes / 2).clamp(SMALLEST_CHUNK, LARGEST_SHARED_CHUNK)
    }

    /// Takes on the first `len` bytes of a new chunk, and cuts a block from them.
    pub fn cut_from_new(&mut self, chunk: Chunk, len: usize, size: usize) -> Block {
        let id = self.next_id;
        self.next_id.0 += 1;
        self.mapped_bytes += len;
        self.first_block(id, Holding { chunk: Arc::new(chunk), len, blocks: 0 }, size)
    }

    fn first_block(&mut self, id: ChunkId, holding: Holding, size: usize) -> Block {
        let place = Place::start_of(id);
        if holding.len <= LARGEST_SHARED_CHUNK {
            self.holes.add(Hole { len: holding.len - size, place: place.plus(size) });
        }
        self.in_use.insert(id, holding);
        self.block_at(place, size)
    }

    fn holding(&mut self, id: ChunkId) -> &mut Holding {
        self.in_use.get_mut(&id).expect("holes and blocks lie in chunks that are in use")
    }

    fn block_at(&mut self, place: Place, size: usize) -> Block {
        self.cut_bytes += size;
        let holding = self.holding(place.chunk);
        holding.blocks += 1;
        Block { chunk: holding.chunk.clone(), place, size }
    }

    /// Frees a block that nothing will use again.
    pub fn take_back(&mut self, &Block { place, size, .. }: &Block) {
        self.cut_bytes -= size;
        let holding = self.holding(place.chunk);
        holding.blocks -= 1;
        if holding.blocks > 0 {
            self.holes.add(Hole { len: size, place });
        } else if let Some(holding) = self.in_use.remove(&place.chunk) {
            self.holes.absorb_neighbours(Hole { len: size, place });
            self.idle_bytes += holding.len;
            self.idle.push_back((place.chunk, holding, Instant::now()));
        }
    }

    pub fn oldest_idle_since(&self) -> Option<Instant> {
        self.idle.front().map(|(.., since)| *since)
    }

    pub fn remove_oldest_idle(&mut self) -> Option<Arc<Chunk>> {
        let (_, Holding { chunk, len, .. }, _) = self.idle.pop_front()?;
        self.mapped_bytes -= len;
        self.idle_bytes -= len;
        Some(chunk)
    }
}
