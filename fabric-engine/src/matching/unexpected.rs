//! Messages that wait for a receive.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use selvedge_core::{Filter, Label, PeerId};
use slab::Slab;

use super::{Age, Bucket, Mask, Place};
use crate::util::{Fifo, FifoSlot, KeyedLists, LazyLists};

/// Each table costs every indexed message a hash, so past this many the stalest is dropped.
const MOST_TABLES: usize = 8;

/// What matching sees of a message. Its origin and sender change only in
/// [`revise`](UnexpectedQueue::revise).
pub(crate) trait Arrived {
    type Origin: Hash + Eq;

    fn origin(&self) -> Self::Origin;
    fn label(&self) -> Label;
    fn sender(&self) -> Option<PeerId>;
    /// Whether its payload is on its way, and is slow in coming.
    fn is_lagging(&self) -> bool;
}

/// How far one filter's searches have got past lagging messages.
struct Detour<O> {
    senders: FxHashSet<O>,
    /// The index and the sequence number of the last message that was passed.
    passed: Option<(usize, u64)>,
}

/// The indexed messages, as one mask sees them.
struct Table {
    mask: Mask,
    buckets: KeyedLists<Bucket>,
    /// The sequence number when it was last searched.
    used_at: u64,
}

impl Table {
    #[inline]
    fn push(&mut self, message: &impl Arrived, index: usize) {
        if let Some(bucket) = self.mask.bucket(message.label(), message.sender()) {
            self.buckets.push(bucket, index);
        }
    }

    #[inline]
    fn remove(&mut self, message: &impl Arrived, index: usize) {
        if let Some(bucket) = self.mask.bucket(message.label(), message.sender()) {
            self.buckets.remove(bucket, index);
        }
    }
}

pub(crate) struct UnexpectedQueue<M: Arrived> {
    /// Newer than everything that is indexed.
    fresh: Fifo<M>,
    /// Each with its sequence number.
    indexed: Slab<(u64, M)>,
    /// Made by the first search with each mask. The one used last is first.
    tables: Vec<Table>,
    by_origin: LazyLists<M::Origin>,
    detours: FxHashMap<Filter, Detour<M::Origin>>,
    sequence: u64,
}

impl<M: Arrived> Default for UnexpectedQueue<M> {
    fn default() -> Self {
        let (fresh, indexed, tables, by_origin, detours) = Default::default();
        Self { fresh, indexed, tables, by_origin, detours, sequence: 0 }
    }
}

impl<M: Arrived> UnexpectedQueue<M> {
    /// Room for the newest message.
    #[inline(always)]
    pub fn slot(&mut self) -> FifoSlot<'_, M> {
        self.fresh.slot()
    }

    /// The same, unless that would allocate.
    #[inline(always)]
    pub fn spare_slot(&mut self) -> Option<FifoSlot<'_, M>> {
        self.fresh.spare_slot()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.indexed.is_empty()
    }

    /// Whether the message at [`Place::Head`] is the oldest of all, and the filter takes it.
    #[inline(always)]
    pub fn has_head_for(&mut self, filter: &Filter) -> bool {
        let takes = |head: &mut M| filter.admits(head.label(), head.sender());
        self.indexed.is_empty() && self.fresh.front_mut().is_some_and(takes)
    }

    /// The oldest message that the filter takes.
    #[inline(always)]
    pub fn find(&mut self, filter: &Filter) -> Option<Place> {
        if self.is_empty() { None } else { self.search(filter) }
    }

    #[inline(never)]
    fn search(&mut self, filter: &Filter) -> Option<Place> {
        loop {
            if !self.indexed.is_empty()
                && let Some(index) = self.table(Mask::of(filter)).front(&Bucket::of(filter))
            {
                return Some(Place::Indexed(index));
            }
            let head = self.fresh.front_mut()?;
            if filter.admits(head.label(), head.sender()) {
                return Some(Place::Head);
            }
            self.index();
        }
    }

    /// The same, but it passes each lagging message, and all that its sender sent later. None is passed twice, until
    /// [`end_detours`](Self::end_detours).
    pub fn find_past_lagging(&mut self, filter: &Filter) -> Option<Place> {
        self.index();
        self.table(Mask::of(filter));
        let (lists, bucket, indexed) = (&self.tables[0].buckets, Bucket::of(filter), &self.indexed);
        let is_there =
            |(index, sequence)| indexed.get(index).is_some_and(|(found, _)| *found == sequence);
        let mut detour = self
            .detours
            .remove(filter)
            .filter(|known| known.passed.is_some_and(is_there))
            .unwrap_or(Detour { senders: FxHashSet::default(), passed: None });
        let mut next =
            detour.passed.map_or(lists.front(&bucket), |(index, _)| lists.behind(&bucket, index));
        while let Some(index) = next {
            let (sequence, message) = &indexed[index];
            if message.is_lagging() {
                detour.senders.insert(message.origin());
            } else if !detour.senders.contains(&message.origin()) {
                break;
            }
            (detour.passed, next) = (Some((index, *sequence)), lists.behind(&bucket, index));
        }
        if detour.passed.is_some() {
            self.detours.insert(*filter, detour);
        }
        next.map(Place::Indexed)
    }

    /// Those that the filter takes among the next so many candidates, oldest first.
    pub fn upcoming(&self, filter: &Filter, most: usize) -> impl Iterator<Item = &M> {
        let table = self.tables.iter().find(|table| table.mask == Mask::of(filter));
        let indexed = table
            .map(|table| table.buckets.iter(&Bucket::of(filter)))
            .into_iter()
            .flatten()
            .map(|index| &self.indexed[index].1);
        indexed
            .chain(self.fresh.iter())
            .take(most)
            .filter(|message| filter.admits(message.label(), message.sender()))
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &M> {
        self.indexed.iter().map(|(_, (_, message))| message).chain(self.fresh.iter())
    }

    /// Must follow when a lagging message leaves.
    pub fn end_detours(&mut self) {
        self.detours.clear();
    }

    /// The age of the message at `place`, which must be removed next. With `None`, that of one which arrives now.
    pub fn age(&mut self, place: Option<Place>) -> Age {
        match place {
            Some(Place::Indexed(index)) => return Age(self.indexed[index].0),
            Some(Place::Head) => {}
            None => self.index(),
        }
        self.sequence += 1;
        Age(self.sequence)
    }

    /// Puts a message back. The next search indexes every message anew.
    pub fn restore(&mut self, Age(sequence): Age, message: M) {
        self.indexed.insert((sequence, message));
        (self.tables, self.by_origin, self.detours) = Default::default();
    }

    fn table(&mut self, mask: Mask) -> &KeyedLists<Bucket> {
        match self.tables.iter().position(|table| table.mask == mask) {
            Some(0) => {}
            Some(rank) => self.tables[..=rank].rotate_right(1),
            None => self.make_table(mask),
        }
        self.tables[0].used_at = self.sequence;
        &self.tables[0].buckets
    }

    #[cold]
    fn make_table(&mut self, mask: Mask) {
        let mut table = Table { mask, buckets: KeyedLists::default(), used_at: 0 };
        let mut all: Vec<_> = self.indexed.iter().collect();
        all.sort_unstable_by_key(|(_, (sequence, _))| *sequence);
        all.into_iter().for_each(|(index, (_, message))| table.push(message, index));
        self.tables.truncate(MOST_TABLES - 1);
        self.tables.insert(0, table);
    }

    fn index(&mut self) {
        // A table that has cost more since its last search than making it again would is dropped.
        let worth = self.indexed.len() as u64 + MOST_TABLES as u64;
        self.tables.pop_if(|stalest| self.sequence - stalest.used_at > worth);
        while let Some(message) = self.fresh.pop_front() {
            self.sequence += 1;
            let index = self.indexed.insert((self.sequence, message));
            self.list(index);
        }
    }

    #[inline]
    fn list(&mut self, index: usize) {
        let (_, message) = &self.indexed[index];
        self.tables.iter_mut().for_each(|table| table.push(message, index));
        self.by_origin.push(|| message.origin(), index);
    }

    #[inline]
    fn unlist(&mut self, index: usize) {
        let (_, message) = &self.indexed[index];
        self.tables.iter_mut().for_each(|table| table.remove(message, index));
        self.by_origin.remove(|| message.origin(), index);
    }

    #[inline(always)]
    pub fn get_mut(&mut self, place: Place) -> Option<&mut M> {
        match place {
            Place::Head => self.fresh.front_mut(),
            Place::Indexed(index) => self.indexed.get_mut(index).map(|(_, message)| message),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, place: Place) -> Option<M> {
        match place {
            Place::Head => self.fresh.pop_front(),
            Place::Indexed(index) => Some(self.remove_indexed(index)),
        }
    }

    /// Removes a message that owns nothing.
    #[inline(always)]
    pub fn forget(&mut self, place: Place) {
        match place {
            Place::Head => _ = self.fresh.spend_front(|_| Some(())),
            Place::Indexed(index) => _ = self.remove_indexed(index),
        }
    }

    #[inline(never)]
    fn remove_indexed(&mut self, index: usize) -> M {
        self.unlist(index);
        self.indexed.remove(index).1
    }

    /// Shows `keep` every message from `origins`, newest first, and drops those that it refuses.
    /// It may change their origin and sender, so `origins` must cover all of a sender's messages.
    pub fn revise(&mut self, origins: &[M::Origin], mut keep: impl FnMut(&mut M) -> bool) {
        self.index();
        self.end_detours();
        if self.indexed.is_empty() {
            return;
        }
        let all = self.indexed.iter();
        let lists = self
            .by_origin
            .built(all.map(|(index, (age, message))| (*age, message.origin(), index)));
        let mut members: Vec<_> = origins.iter().flat_map(|origin| lists.iter(origin)).collect();
        members.sort_unstable_by_key(|index| self.indexed[*index].0);
        // Only the tables that go by sender can change, and the others must keep their order.
        let (by_sender, others) = self.tables.drain(..).partition(|table| table.mask.names_source);
        self.tables = by_sender;
        members.iter().for_each(|index| self.unlist(*index));
        let refused: Vec<_> =
            members.iter().rev().filter(|index| !keep(&mut self.indexed[**index].1)).collect();
        members.iter().for_each(|index| self.list(*index));
        self.tables.extend::<Vec<_>>(others);
        refused.into_iter().for_each(|index| drop(self.remove_indexed(*index)));
    }
}
