//! Receives that wait for a message.

use selvedge_core::{Filter, Label, PeerId};
use slab::Slab;

use super::{Age, Bucket, Mask, Place};
use crate::util::{Fifo, FifoSlot, KeyedLists, LazyLists};

pub(crate) trait Cancellable {
    fn context(&self) -> u64;
}

struct Entry<R> {
    /// Decides between masks.
    sequence: u64,
    filter: Filter,
    receive: R,
}

pub(crate) struct PostedQueue<R> {
    /// Newer than everything that is indexed.
    fresh: Fifo<(Filter, R)>,
    indexed: Slab<Entry<R>>,
    /// Those of the indexed receives, and how many have each.
    masks: Vec<(Mask, usize)>,
    /// Keyed by the ignored bits too, so that one map serves every mask.
    buckets: KeyedLists<(u64, Bucket)>,
    by_context: LazyLists<u64>,
    by_source: LazyLists<Option<PeerId>>,
    sequence: u64,
    restorations: u64,
}

impl<R> Default for PostedQueue<R> {
    fn default() -> Self {
        let (fresh, indexed, masks, buckets, by_context, by_source) = Default::default();
        Self { fresh, indexed, masks, buckets, by_context, by_source, sequence: 0, restorations: 0 }
    }
}

impl<R: Cancellable> PostedQueue<R> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.indexed.is_empty() && self.fresh.is_empty()
    }

    /// Room for the newest receive.
    #[inline(always)]
    pub fn slot(&mut self) -> FifoSlot<'_, (Filter, R)> {
        self.fresh.slot()
    }

    /// The same, unless that would allocate.
    #[inline(always)]
    pub fn spare_slot(&mut self) -> Option<FifoSlot<'_, (Filter, R)>> {
        self.fresh.spare_slot()
    }

    /// Lets `spend` at the oldest receive of all, unless that is indexed. One that is spent must own
    /// nothing, and is forgotten.
    #[inline(always)]
    pub fn spend_head<S>(
        &mut self,
        spend: impl FnOnce(&mut (Filter, R)) -> Option<S>,
    ) -> Option<S> {
        if self.indexed.is_empty() { self.fresh.spend_front(spend) } else { None }
    }

    /// The same, for up to `most` of the oldest. `spend` returns how many it has spent.
    #[inline(always)]
    pub fn spend_run(
        &mut self,
        most: usize,
        spend: impl FnOnce(&mut [(Filter, R)]) -> usize,
    ) -> usize {
        if self.indexed.is_empty() { self.fresh.spend_run(most, spend) } else { 0 }
    }

    /// The oldest receive that takes such a message.
    #[inline(always)]
    pub fn find(&mut self, label: Label, sender: Option<PeerId>) -> Option<Place> {
        loop {
            let mut oldest: Option<usize> = None;
            for (mask, _) in &self.masks {
                let Some(bucket) = mask.bucket(label, sender) else { continue };
                let Some(index) = self.buckets.front(&(mask.ignored, bucket)) else { continue };
                if oldest
                    .is_none_or(|other| self.indexed[index].sequence < self.indexed[other].sequence)
                {
                    oldest = Some(index);
                }
            }
            if let Some(index) = oldest {
                return Some(Place::Indexed(index));
            }
            if self.fresh.front_mut()?.0.admits(label, sender) {
                return Some(Place::Head);
            }
            self.index();
        }
    }

    #[inline(never)]
    fn index(&mut self) {
        while let Some((filter, receive)) = self.fresh.pop_front() {
            self.sequence += 1;
            self.list(Entry { sequence: self.sequence, filter, receive });
        }
    }

    /// `entry` must be newer than all that are indexed.
    #[inline(always)]
    fn list(&mut self, entry: Entry<R>) {
        let (filter, context) = (entry.filter, entry.receive.context());
        let (mask, index) = (Mask::of(&filter), self.indexed.insert(entry));
        match self.masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, users)) => *users += 1,
            None => self.masks.push((mask, 1)),
        }
        self.buckets.push((mask.ignored, Bucket::of(&filter)), index);
        self.by_context.push(|| context, index);
        self.by_source.push(|| filter.source, index);
    }

    /// The age of the receive at `place`, which must be removed next. With `None`, that of a receive posted now.
    pub fn age(&mut self, place: Option<Place>) -> Age {
        match place {
            Some(Place::Indexed(index)) => return Age(self.indexed[index].sequence),
            Some(Place::Head) => {}
            None => self.index(),
        }
        self.sequence += 1;
        Age(self.sequence)
    }

    /// Puts receives back. This indexes every receive anew.
    pub fn restore(&mut self, receives: Vec<(Age, Filter, R)>) {
        let back = receives.into_iter().map(|(Age(sequence), filter, receive)| Entry {
            sequence,
            filter,
            receive,
        });
        let mut all: Vec<_> = self.indexed.drain().chain(back).collect();
        all.sort_unstable_by_key(|entry| entry.sequence);
        (self.masks, self.buckets, self.by_context, self.by_source) = Default::default();
        all.into_iter().for_each(|entry| self.list(entry));
        self.restorations += 1;
    }

    /// Changes whenever places do.
    pub fn restorations(&self) -> u64 {
        self.restorations
    }

    /// In no order.
    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.indexed
            .iter()
            .map(|(_, entry)| &entry.filter)
            .chain(self.fresh.iter().map(|(filter, _)| filter))
    }

    /// Looks through all the receives for those that are wanted, and gives them oldest first. Their places hold until
    /// a receive is added.
    pub fn select(&mut self, is_wanted: impl Fn(&Filter, &R) -> bool) -> Vec<(Place, Filter)> {
        self.index();
        let mut wanted: Vec<_> = self
            .indexed
            .iter()
            .filter(|(_, entry)| is_wanted(&entry.filter, &entry.receive))
            .collect();
        wanted.sort_unstable_by_key(|(_, entry)| entry.sequence);
        wanted.into_iter().map(|(index, entry)| (Place::Indexed(index), entry.filter)).collect()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, place: Place) -> Option<(&Filter, &mut R)> {
        match place {
            Place::Head => self.fresh.front_mut().map(|(filter, receive)| (&*filter, receive)),
            Place::Indexed(index) => {
                self.indexed.get_mut(index).map(|entry| (&entry.filter, &mut entry.receive))
            }
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, place: Place) -> Option<(Filter, R)> {
        match place {
            Place::Head => self.fresh.pop_front(),
            Place::Indexed(index) => Some(self.remove_indexed(index)),
        }
    }

    #[inline(always)]
    fn remove_indexed(&mut self, index: usize) -> (Filter, R) {
        let Entry { filter, receive, .. } = self.indexed.remove(index);
        let mask = Mask::of(&filter);
        if let Some(rank) = self.masks.iter().position(|(known, _)| *known == mask) {
            self.masks[rank].1 -= 1;
            if self.masks[rank].1 == 0 {
                self.masks.swap_remove(rank);
            }
        }
        self.buckets.remove((mask.ignored, Bucket::of(&filter)), index);
        self.by_context.remove(|| receive.context(), index);
        self.by_source.remove(|| filter.source, index);
        (filter, receive)
    }

    /// The receives that name `peer`, oldest first.
    fn naming(&mut self, peer: PeerId) -> impl Iterator<Item = usize> {
        self.index();
        let all = self.indexed.iter();
        self.by_source
            .built(all.map(|(index, entry)| (entry.sequence, entry.filter.source, index)))
            .iter(&Some(peer))
    }

    pub fn names(&mut self, peer: PeerId) -> bool {
        self.naming(peer).next().is_some()
    }

    /// Removes the oldest receive with this context.
    pub fn cancel(&mut self, context: u64) -> Option<(Filter, R)> {
        self.index();
        let all = self.indexed.iter();
        let all = all.map(|(index, entry)| (entry.sequence, entry.receive.context(), index));
        let index = self.by_context.built(all).front(&context)?;
        Some(self.remove_indexed(index))
    }

    /// Removes the receives that name `source`, or with `None` every one, oldest first.
    pub fn remove_all(&mut self, source: Option<PeerId>) -> Vec<(Filter, R)> {
        self.index();
        let mut leaving: Vec<_> = match source {
            Some(peer) => self.naming(peer).collect(),
            None => self.indexed.iter().map(|(index, _)| index).collect(),
        };
        leaving.sort_by_key(|index| self.indexed[*index].sequence);
        leaving.into_iter().map(|index| self.remove_indexed(index)).collect()
    }
}
