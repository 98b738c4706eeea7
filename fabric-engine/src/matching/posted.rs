//! Receives that wait for a message.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use selvedge_core::{Filter, PeerId};

use super::fifo::Fifo;

type Key = (Option<u64>, Option<PeerId>);

struct Entry<R> {
    serial: u64,
    filter: Filter,
    receive: R,
}

/// Where a match was found. It holds until the next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fresh,
    Exact(Key),
    Masked(usize),
}

pub(crate) struct Posted<R> {
    /// Newer than everything that is indexed.
    fresh: Fifo<Entry<R>>,
    exact: FxHashMap<Key, VecDeque<Entry<R>>>,
    masked: VecDeque<Entry<R>>,
    /// Emptied buckets, kept to spare the allocator.
    spare: Vec<VecDeque<Entry<R>>>,
    serial: u64,
}

#[must_use = "the queue counts it already"]
pub(crate) struct Slot<'a, R> {
    serial: u64,
    place: &'a mut Option<Entry<R>>,
}

impl<R> Slot<'_, R> {
    #[inline(always)]
    pub fn fill(self, filter: Filter, receive: R) {
        // The place is empty, and saying so spares a check.
        std::mem::forget(self.place.replace(Entry { serial: self.serial, filter, receive }));
    }
}

const SPARE_BUCKETS: usize = 64;

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (fresh, exact, masked, spare) = Default::default();
        Self { fresh, exact, masked, spare, serial: 0 }
    }
}

impl<R> Posted<R> {
    /// Makes room for the newest receive, which is then built in its place.
    #[inline(always)]
    pub fn slot(&mut self) -> Slot<'_, R> {
        self.serial += 1;
        Slot { serial: self.serial, place: self.fresh.next_place() }
    }

    /// The oldest receive of all, if it takes such a message.
    #[inline(always)]
    pub fn head(&mut self, tag: Option<u64>, sender: Option<PeerId>) -> Option<&mut R> {
        let head =
            self.fresh.front_mut().filter(|_| self.exact.is_empty() && self.masked.is_empty())?;
        head.filter.admits(tag, sender).then_some(&mut head.receive)
    }

    /// Drops the receive that [`head`](Self::head) found.
    #[inline(always)]
    pub fn drop_head(&mut self) {
        self.fresh.drop_front();
    }

    /// The oldest receive that takes such a message.
    #[inline]
    pub fn find(&mut self, tag: Option<u64>, sender: Option<PeerId>) -> Option<Place> {
        if !(self.exact.is_empty() && self.masked.is_empty())
            && let Some(place) = self.find_indexed(tag, sender)
        {
            return Some(place);
        }
        if self.fresh.front_mut()?.filter.admits(tag, sender) {
            return Some(Place::Fresh);
        }
        self.index();
        self.find_indexed(tag, sender)
    }

    fn find_indexed(&self, tag: Option<u64>, sender: Option<PeerId>) -> Option<Place> {
        let head = |key: Key| Some((self.exact.get(&key)?.front()?.serial, Place::Exact(key)));
        let heads = head((tag, None)).into_iter().chain(sender.and_then(|_| head((tag, sender))));
        let exact = heads.min_by_key(|(serial, _)| *serial);
        let before = exact.map_or(u64::MAX, |(serial, _)| serial);
        let mut older = self.masked.iter().take_while(|entry| entry.serial < before);
        let masked = older.position(|entry| entry.filter.admits(tag, sender));
        masked.map(Place::Masked).or(exact.map(|(_, place)| place))
    }

    fn index(&mut self) {
        while let Some(entry) = self.fresh.pop_front() {
            if entry.filter.ignore == 0 {
                let bucket = self.exact.entry((entry.filter.tag, entry.filter.source));
                bucket.or_insert_with(|| self.spare.pop().unwrap_or_default()).push_back(entry);
            } else {
                self.masked.push_back(entry);
            }
        }
    }

    #[inline]
    pub fn get_mut(&mut self, place: Place) -> Option<&mut R> {
        let entry = match place {
            Place::Fresh => self.fresh.front_mut(),
            Place::Exact(key) => self.exact.get_mut(&key)?.front_mut(),
            Place::Masked(index) => self.masked.get_mut(index),
        };
        entry.map(|entry| &mut entry.receive)
    }

    #[inline]
    pub fn remove(&mut self, place: Place) -> Option<R> {
        let entry = match place {
            Place::Fresh => self.fresh.pop_front(),
            Place::Exact(key) => self.remove_exact(key, 0),
            Place::Masked(index) => self.masked.remove(index),
        };
        entry.map(|entry| entry.receive)
    }

    fn remove_exact(&mut self, key: Key, index: usize) -> Option<Entry<R>> {
        let bucket = self.exact.get_mut(&key)?;
        let entry = bucket.remove(index);
        if bucket.is_empty() {
            let emptied = self.exact.remove(&key);
            self.spare.extend(emptied.filter(|_| self.spare.len() < SPARE_BUCKETS));
        }
        entry
    }

    pub fn any(&mut self, test: impl Fn(&Filter) -> bool) -> bool {
        self.index();
        self.exact
            .values()
            .filter_map(VecDeque::front)
            .chain(&self.masked)
            .any(|entry| test(&entry.filter))
    }

    /// Removes the oldest receive that passes `test`.
    pub fn remove_first(&mut self, test: impl Fn(&R) -> bool) -> Option<(Filter, R)> {
        self.index();
        let first = |entries: &VecDeque<Entry<R>>| {
            let index = entries.iter().position(|entry| test(&entry.receive))?;
            Some((entries[index].serial, index))
        };
        let exact =
            self.exact.iter().filter_map(|(key, bucket)| Some((first(bucket)?, *key))).min();
        let entry = match (exact, first(&self.masked)) {
            (Some((exact, key)), masked) if masked.is_none_or(|masked| exact < masked) => {
                self.remove_exact(key, exact.1)
            }
            (_, Some((_, index))) => self.masked.remove(index),
            (_, None) => None,
        };
        entry.map(|entry| (entry.filter, entry.receive))
    }

    /// Removes every receive whose filter passes `test`, oldest first.
    pub fn remove_all(&mut self, test: impl Fn(&Filter) -> bool) -> Vec<(Filter, R)> {
        self.index();
        let mut removed = Vec::new();
        for entries in self.exact.values_mut().chain([&mut self.masked]) {
            if entries.iter().any(|entry| test(&entry.filter)) {
                let leaving: VecDeque<_>;
                (leaving, *entries) = entries.drain(..).partition(|entry| test(&entry.filter));
                removed.extend(leaving);
            }
        }
        self.exact.retain(|_, bucket| !bucket.is_empty());
        removed.sort_by_key(|entry| entry.serial);
        removed.into_iter().map(|entry| (entry.filter, entry.receive)).collect()
    }
}
