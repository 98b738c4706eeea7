//! The free ranges of chunks that are in use.

use std::collections::{BTreeMap, BTreeSet};

use super::size::{LINE, alignment};

/// Older chunks have lower ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub chunk: ChunkId,
    pub offset: usize,
}

impl Place {
    pub fn start_of(chunk: ChunkId) -> Self {
        Self { chunk, offset: 0 }
    }

    pub fn plus(self, len: usize) -> Self {
        Self { offset: self.offset + len, ..self }
    }
}

/// Ordered by length first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Hole {
    pub len: usize,
    pub place: Place,
}

impl Hole {
    fn end(self) -> Place {
        self.place.plus(self.len)
    }

    fn padding_for(self, size: usize) -> usize {
        self.place.offset.wrapping_neg() & (alignment(size) - 1)
    }

    fn holds(self, size: usize) -> bool {
        self.padding_for(size) + size <= self.len
    }
}

/// No two of them touch.
#[derive(Default)]
pub(super) struct Holes {
    /// The last one to change is in neither index, since a run of blocks changes it again and again.
    latest: Option<Hole>,
    by_place: BTreeMap<Place, usize>,
    by_len: BTreeSet<Hole>,
}

impl Holes {
    /// Takes `size` aligned bytes from the smallest hole that has them.
    pub fn take(&mut self, size: usize) -> Option<Place> {
        let first = Place::start_of(ChunkId(0));
        let smallest = |len| self.by_len.range(Hole { len, place: first }..).next().copied();
        let indexed = smallest(size).and_then(|hole| {
            if hole.holds(size) { Some(hole) } else { smallest(size + alignment(size) - LINE) }
        });
        let hole = self.latest.filter(|hole| hole.holds(size)).into_iter().chain(indexed).min()?;
        self.remove(hole);
        let padding = hole.padding_for(size);
        let place = hole.place.plus(padding);
        self.insert(Hole { len: padding, ..hole });
        self.insert(Hole { len: hole.len - padding - size, place: place.plus(size) });
        Some(place)
    }

    /// Frees a range, and joins it to its neighbours.
    pub fn add(&mut self, range: Hole) {
        let joined = self.absorb_neighbours(range);
        self.insert(joined);
    }

    /// Removes the holes that touch a range, and returns the range with them.
    pub fn absorb_neighbours(&mut self, range: Hole) -> Hole {
        let mut indexed =
            self.by_place.range(..=range.end()).map(|(&place, &len)| Hole { len, place });
        let mut joined = range;
        for hole in [self.latest, indexed.next_back(), indexed.next_back()].into_iter().flatten() {
            if hole.end() == range.place || hole.place == range.end() {
                self.remove(hole);
                joined = Hole { len: joined.len + hole.len, place: joined.place.min(hole.place) };
            }
        }
        joined
    }

    fn insert(&mut self, hole: Hole) {
        if hole.len > 0
            && let Some(earlier) = self.latest.replace(hole)
        {
            self.by_place.insert(earlier.place, earlier.len);
            self.by_len.insert(earlier);
        }
    }

    fn remove(&mut self, hole: Hole) {
        if self.latest.take_if(|latest| *latest == hole).is_none() {
            self.by_place.remove(&hole.place);
            self.by_len.remove(&hole);
        }
    }
}
