//! Queues by key, threaded through a slab's indices, so that any member leaves in one step.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::iter;

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Default)]
struct Neighbours {
    before: usize,
    after: usize,
}

/// Each chain is a ring, so its last member is the one before its first.
pub(super) struct Chains<K> {
    firsts: FxHashMap<K, usize>,
    members: Vec<Neighbours>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { firsts: FxHashMap::default(), members: Vec::new() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    pub fn push(&mut self, key: K, member: usize) {
        self.members.resize(self.members.len().max(member + 1), Neighbours::default());
        self.members[member].before = member;
        let after = *self.firsts.entry(key).or_insert(member);
        let before = self.members[after].before;
        self.members[member] = Neighbours { before, after };
        (self.members[before].after, self.members[after].before) = (member, member);
    }

    /// `key` is the one that it was pushed with.
    pub fn remove(&mut self, key: K, member: usize) {
        let Neighbours { before, after } = self.members[member];
        (self.members[before].after, self.members[after].before) = (after, before);
        match self.firsts.entry(key) {
            Entry::Occupied(first) if after == member => drop(first.remove()),
            Entry::Occupied(mut first) if *first.get() == member => drop(first.insert(after)),
            _ => {}
        }
    }

    /// A chain's members, oldest first.
    pub fn iter(&self, key: &K) -> impl Iterator<Item = usize> {
        let first = self.firsts.get(key).copied();
        iter::successors(first, move |member| {
            Some(self.members[*member].after).filter(|next| Some(*next) != first)
        })
    }
}
