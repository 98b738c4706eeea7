//! Receives that wait for a message.

use std::hint::cold_path;

use selvedge_core::{Filter, PeerId};
use slab::Slab;

use super::fifo::Fifo;
use crate::chains::{Chains, LazyChains};

pub(crate) trait Cancellable {
    fn context(&self) -> u64;
}

/// Receives that ignore no bits are chained by tag and source. The rest share one chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Exact(Option<u64>, Option<PeerId>),
    Masked,
}

impl Key {
    fn of(filter: &Filter) -> Self {
        if filter.ignore == 0 { Self::Exact(filter.tag, filter.source) } else { Self::Masked }
    }
}

/// The place of a receive that has not been passed over.
pub(crate) type Fresh<R> = Option<(Filter, R)>;

struct Entry<R> {
    serial: u64,
    filter: Filter,
    receive: R,
}

/// Where a match was found. It holds until the next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fresh,
    Indexed(usize),
}

/// Receives that a message has passed over.
pub(crate) struct Indexed<R> {
    entries: Slab<Entry<R>>,
    chains: Chains<Key>,
}

impl<R> Indexed<R> {
    /// The oldest that takes such a message.
    #[inline(always)]
    pub fn find(&self, tag: Option<u64>, sender: Option<PeerId>) -> Option<Place> {
        if self.entries.is_empty() {
            None
        } else {
            cold_path();
            self.search(tag, sender)
        }
    }

    #[inline(never)]
    fn search(&self, tag: Option<u64>, sender: Option<PeerId>) -> Option<Place> {
        let serial = |index: &usize| self.entries[*index].serial;
        let first = |source| self.chains.iter(&Key::Exact(tag, source)).next();
        let exact =
            first(None).into_iter().chain(sender.and_then(|_| first(sender))).min_by_key(serial);
        let before = exact.as_ref().map_or(u64::MAX, serial);
        let mut older = self.chains.iter(&Key::Masked).take_while(|index| serial(index) < before);
        older
            .find(|index| self.entries[*index].filter.admits(tag, sender))
            .or(exact)
            .map(Place::Indexed)
    }
}

pub(crate) struct Posted<R> {
    /// Newer than everything that is indexed.
    fresh: Fifo<(Filter, R)>,
    indexed: Indexed<R>,
    by_context: LazyChains<u64>,
    by_source: LazyChains<Option<PeerId>>,
    serial: u64,
}

#[must_use = "the queue counts it already"]
pub(crate) struct Slot<'a, R>(&'a mut Fresh<R>);

impl<R> Slot<'_, R> {
    #[inline(always)]
    pub fn fill(self, filter: Filter, receive: R) {
        // The place is empty, and saying so spares a check.
        std::mem::forget(self.0.replace((filter, receive)));
    }
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (fresh, entries, chains, by_context, by_source) = Default::default();
        Self { fresh, indexed: Indexed { entries, chains }, by_context, by_source, serial: 0 }
    }
}

impl<R: Cancellable> Posted<R> {
    /// Makes room for the newest receive, which is then built in its place.
    #[inline(always)]
    pub fn slot(&mut self) -> Slot<'_, R> {
        Slot(self.fresh.next_place())
    }

    /// Some of the receives that have not been passed over, oldest first, and all those that have,
    /// which are older. The caller may take from the front, and then calls [`took`](Self::took).
    #[inline(always)]
    pub fn next_up(&mut self) -> (&mut [Fresh<R>], &Indexed<R>) {
        (self.fresh.front_places(), &self.indexed)
    }

    #[inline(always)]
    pub fn took(&mut self, count: usize) {
        self.fresh.skip(count);
    }

    /// The oldest receive that takes such a message.
    #[inline]
    pub fn find(&mut self, tag: Option<u64>, sender: Option<PeerId>) -> Option<Place> {
        if let Some(place) = self.indexed.find(tag, sender) {
            return Some(place);
        }
        if self.fresh.front_mut()?.0.admits(tag, sender) {
            return Some(Place::Fresh);
        }
        self.index();
        self.indexed.find(tag, sender)
    }

    fn index(&mut self) {
        while let Some((filter, receive)) = self.fresh.pop_front() {
            self.serial += 1;
            let context = receive.context();
            let index = self.indexed.entries.insert(Entry { serial: self.serial, filter, receive });
            self.indexed.chains.push(Key::of(&filter), index);
            self.by_context.push(|| context, index);
            self.by_source.push(|| filter.source, index);
        }
    }

    #[inline]
    pub fn get_mut(&mut self, place: Place) -> Option<&mut R> {
        match place {
            Place::Fresh => self.fresh.front_mut().map(|(_, receive)| receive),
            Place::Indexed(index) => {
                self.indexed.entries.get_mut(index).map(|entry| &mut entry.receive)
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, place: Place) -> Option<R> {
        match place {
            Place::Fresh => self.fresh.pop_front().map(|(_, receive)| receive),
            Place::Indexed(index) => Some(self.remove_indexed(index).1),
        }
    }

    fn remove_indexed(&mut self, index: usize) -> (Filter, R) {
        let Entry { filter, receive, .. } = self.indexed.entries.remove(index);
        self.indexed.chains.remove(Key::of(&filter), index);
        self.by_context.remove(|| receive.context(), index);
        self.by_source.remove(|| filter.source, index);
        (filter, receive)
    }

    /// The receives that name `peer`, oldest first.
    fn naming(&mut self, peer: PeerId) -> impl Iterator<Item = usize> {
        self.index();
        let all = self.indexed.entries.iter();
        self.by_source
            .built(all.map(|(index, entry)| (entry.serial, entry.filter.source, index)))
            .iter(&Some(peer))
    }

    pub fn names(&mut self, peer: PeerId) -> bool {
        self.naming(peer).next().is_some()
    }

    /// Removes the oldest receive with this context.
    pub fn cancel(&mut self, context: u64) -> Option<(Filter, R)> {
        self.index();
        let all = self.indexed.entries.iter();
        let chains = self
            .by_context
            .built(all.map(|(index, entry)| (entry.serial, entry.receive.context(), index)));
        let index = chains.iter(&context).next()?;
        Some(self.remove_indexed(index))
    }

    /// Removes the receives that name `source`, or with `None` every one, oldest first.
    pub fn remove_all(&mut self, source: Option<PeerId>) -> Vec<(Filter, R)> {
        self.index();
        let mut leaving: Vec<_> = match source {
            Some(peer) => self.naming(peer).collect(),
            None => self.indexed.entries.iter().map(|(index, _)| index).collect(),
        };
        leaving.sort_by_key(|index| self.indexed.entries[*index].serial);
        leaving.into_iter().map(|index| self.remove_indexed(index)).collect()
    }
}
