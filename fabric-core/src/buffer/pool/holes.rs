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

/// No two of them touch.
#[derive(Default)]
pub(super) struct Holes {
    by_place: BTreeMap<Place, usize>,
    by_len: BTreeSet<(usize, Place)>,
}

impl Holes {
    /// Takes `size` aligned bytes from the smallest hole that has them.
    pub fn take(&mut self, size: usize) -> Option<Place> {
        let unit = alignment(size);
        let padding = |place: Place| place.offset.next_multiple_of(unit) - place.offset;
        let smallest = |len| self.by_len.range((len, Place::start_of(ChunkId(0)))..).next();
        let (len, hole) = *smallest(size)
            .filter(|(len, hole)| padding(*hole) + size <= *len)
            .or_else(|| smallest(size + unit - LINE))?;
        let place = hole.plus(padding(hole));
        self.remove(hole);
        self.insert(hole, padding(hole));
        self.insert(place.plus(size), len - padding(hole) - size);
        Some(place)
    }

    /// Frees a range, and joins it to its neighbours.
    pub fn add(&mut self, place: Place, len: usize) {
        let (place, len) = self.absorb_neighbours(place, len);
        self.insert(place, len);
    }

    /// Removes the holes that touch a range, and returns the range with them.
    pub fn absorb_neighbours(&mut self, place: Place, len: usize) -> (Place, usize) {
        let len = len + self.remove(place.plus(len));
        match self.by_place.range(..place).next_back() {
            Some((&before, &gap)) if before.plus(gap) == place => {
                (before, len + self.remove(before))
            }
            _ => (place, len),
        }
    }

    fn insert(&mut self, place: Place, len: usize) {
        if len > 0 {
            self.by_place.insert(place, len);
            self.by_len.insert((len, place));
        }
    }

    /// Returns its length, or 0 if no hole starts there.
    fn remove(&mut self, place: Place) -> usize {
        let Some(len) = self.by_place.remove(&place) else { return 0 };
        self.by_len.remove(&(len, place));
        len
    }
}
