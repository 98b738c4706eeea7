//! Messages that wait for a receive.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use selvedge_core::{Filter, PeerId};

/// What matching sees of a message. The sender may change while it waits; the tag may not.
pub(crate) trait Addressed {
    fn tag(&self) -> Option<u64>;
    fn sender(&self) -> Option<PeerId>;
}

/// Where a match was found. It holds until the next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fresh,
    Indexed(u64),
}

pub(crate) struct Unexpected<M> {
    /// Newer than everything that is indexed.
    fresh: VecDeque<M>,
    indexed: BTreeMap<u64, M>,
    by_tag: FxHashMap<Option<u64>, VecDeque<u64>>,
    serial: u64,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (fresh, indexed, by_tag) = Default::default();
        Self { fresh, indexed, by_tag, serial: 0 }
    }
}

impl<M: Addressed> Unexpected<M> {
    pub fn push(&mut self, message: M) {
        self.fresh.push_back(message);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.indexed.is_empty()
    }

    /// The oldest message that the filter takes.
    pub fn find(&mut self, filter: &Filter) -> Option<Place> {
        if !self.indexed.is_empty()
            && let Some(place) = self.find_indexed(filter)
        {
            return Some(place);
        }
        let head = self.fresh.front()?;
        if filter.admits(head.tag(), head.sender()) {
            return Some(Place::Fresh);
        }
        self.index();
        self.find_indexed(filter)
    }

    fn find_indexed(&self, filter: &Filter) -> Option<Place> {
        let takes = |message: &M| filter.admits(message.tag(), message.sender());
        let serial = if filter.ignore == 0 {
            self.by_tag.get(&filter.tag)?.iter().find(|serial| takes(&self.indexed[serial]))
        } else {
            self.indexed.iter().find(|(_, message)| takes(message)).map(|(serial, _)| serial)
        };
        serial.copied().map(Place::Indexed)
    }

    fn index(&mut self) {
        for message in self.fresh.drain(..) {
            self.serial += 1;
            self.by_tag.entry(message.tag()).or_default().push_back(self.serial);
            self.indexed.insert(self.serial, message);
        }
    }

    pub fn get(&self, place: Place) -> Option<&M> {
        match place {
            Place::Fresh => self.fresh.front(),
            Place::Indexed(serial) => self.indexed.get(&serial),
        }
    }

    pub fn remove(&mut self, place: Place) -> Option<M> {
        let Place::Indexed(serial) = place else { return self.fresh.pop_front() };
        let message = self.indexed.remove(&serial)?;
        let bucket = self.by_tag.get_mut(&message.tag())?;
        bucket.remove(bucket.binary_search(&serial).ok()?);
        if bucket.is_empty() {
            self.by_tag.remove(&message.tag());
        }
        Some(message)
    }

    /// Shows `keep` every message, newest first, and drops those that it refuses.
    pub fn revise(&mut self, mut keep: impl FnMut(&mut M) -> bool) {
        self.index();
        let newest_first = self.indexed.iter_mut().rev();
        let refused: Vec<_> = newest_first
            .filter_map(|(serial, message)| (!keep(message)).then_some(*serial))
            .collect();
        for serial in refused {
            self.remove(Place::Indexed(serial));
        }
    }
}
