//! Messages that wait for a receive.

use std::collections::VecDeque;

use selvedge_core::{Address, Filter, PeerId};
use slab::Slab;

use crate::chains::{Chains, LazyChains};

/// What matching sees of a message. Only the sender's id may change while it waits.
pub(crate) trait Addressed {
    fn origin(&self) -> &Address;
    fn tag(&self) -> Option<u64>;
    fn sender(&self) -> Option<PeerId>;
}

/// Where a match was found. It holds until the next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Fresh,
    Indexed(usize),
}

pub(crate) struct Unexpected<M> {
    /// Newer than everything that is indexed.
    fresh: VecDeque<M>,
    indexed: Slab<M>,
    by_age: Chains<()>,
    by_tag: Chains<Option<u64>>,
    by_tag_and_sender: Chains<(Option<u64>, Option<PeerId>)>,
    by_origin: LazyChains<Address>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (fresh, indexed, by_age, by_tag, by_tag_and_sender, by_origin) = Default::default();
        Self { fresh, indexed, by_age, by_tag, by_tag_and_sender, by_origin }
    }
}

impl<M: Addressed> Unexpected<M> {
    pub fn push(&mut self, message: M) {
        self.fresh.push_back(message);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.len() | self.indexed.len() == 0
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
        let takes = |index: &usize| {
            filter.admits(self.indexed[*index].tag(), self.indexed[*index].sender())
        };
        let index = match (filter.ignore, filter.source) {
            (0, None) => self.by_tag.iter(&filter.tag).next(),
            (0, source) => self.by_tag_and_sender.iter(&(filter.tag, source)).next(),
            _ => self.by_age.iter(&()).find(takes),
        };
        index.map(Place::Indexed)
    }

    fn index(&mut self) {
        for message in self.fresh.drain(..) {
            let (tag, sender, index) =
                (message.tag(), message.sender(), self.indexed.insert(message));
            self.by_age.push((), index);
            self.by_origin.push(|| self.indexed[index].origin().clone(), index);
            self.by_tag.push(tag, index);
            self.by_tag_and_sender.push((tag, sender), index);
        }
    }

    pub fn get(&self, place: Place) -> Option<&M> {
        match place {
            Place::Fresh => self.fresh.front(),
            Place::Indexed(index) => self.indexed.get(index),
        }
    }

    pub fn remove(&mut self, place: Place) -> Option<M> {
        let Place::Indexed(index) = place else { return self.fresh.pop_front() };
        let message = self.indexed.try_remove(index)?;
        self.by_age.remove((), index);
        self.by_origin.remove(|| message.origin().clone(), index);
        self.by_tag.remove(message.tag(), index);
        self.by_tag_and_sender.remove((message.tag(), message.sender()), index);
        Some(message)
    }

    /// Shows `keep` every message from `origin`, newest first, and drops those that it refuses.
    /// It may give them all another sender.
    pub fn revise(&mut self, origin: &Address, mut keep: impl FnMut(&mut M) -> bool) {
        self.index();
        let aged = self.by_age.iter(&()).enumerate();
        let all = aged.map(|(age, index)| (age, self.indexed[index].origin().clone(), index));
        let members: Vec<_> = self.by_origin.built(all).iter(origin).collect();
        let key = |message: &M| (message.tag(), message.sender());
        let before: Vec<_> = members.iter().map(|index| key(&self.indexed[*index])).collect();
        let refused: Vec<_> =
            members.iter().rev().filter(|index| !keep(&mut self.indexed[**index])).collect();
        for (index, before) in members.iter().zip(before) {
            self.by_tag_and_sender.remove(before, *index);
            self.by_tag_and_sender.push(key(&self.indexed[*index]), *index);
        }
        refused.into_iter().for_each(|index| drop(self.remove(Place::Indexed(*index))));
    }
}
