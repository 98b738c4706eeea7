//! Messages that wait for a receive.

use std::collections::VecDeque;

use selvedge_core::{Filter, PeerId};
use slab::Slab;

use super::chains::Chains;

/// What matching sees of a message. The sender may change while it waits; the tag may not.
pub(crate) trait Addressed {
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
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (fresh, indexed, by_age, by_tag, by_tag_and_sender) = Default::default();
        Self { fresh, indexed, by_age, by_tag, by_tag_and_sender }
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
        self.by_tag.remove(message.tag(), index);
        self.by_tag_and_sender.remove((message.tag(), message.sender()), index);
        Some(message)
    }

    /// Shows `keep` every message, newest first, and drops those that it refuses.
    pub fn revise(&mut self, mut keep: impl FnMut(&mut M) -> bool) {
        let Self { fresh, mut indexed, by_age, .. } = std::mem::take(self);
        let all: Vec<_> =
            by_age.iter(&()).map(|index| indexed.remove(index)).chain(fresh).collect();
        for mut message in all.into_iter().rev() {
            if keep(&mut message) {
                self.fresh.push_front(message);
            }
        }
    }
}
