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
pub(crate) struct Chains<K> {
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
    pub fn iter<'a>(&'a self, key: &K) -> impl Iterator<Item = usize> + use<'a, K> {
        let first = self.firsts.get(key).copied();
        iter::successors(first, move |member| {
            Some(self.members[*member].after).filter(|next| Some(*next) != first)
        })
    }
}

/// Chains for rare events, such as a death or a cancel. They cost nothing until the first.
pub(crate) struct LazyChains<K>(Option<Box<Chains<K>>>);

impl<K> Default for LazyChains<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Hash + Eq> LazyChains<K> {
    #[inline]
    pub fn push(&mut self, key: impl FnOnce() -> K, member: usize) {
        if let Some(chains) = &mut self.0 {
            chains.push(key(), member);
        }
    }

    #[inline]
    pub fn remove(&mut self, key: impl FnOnce() -> K, member: usize) {
        if let Some(chains) = &mut self.0 {
            chains.remove(key(), member);
        }
    }

    /// The chains. The first call makes them from `all` the members, each with its age.
    pub fn built<Age: Ord>(&mut self, all: impl Iterator<Item = (Age, K, usize)>) -> &Chains<K> {
        self.0.get_or_insert_with(|| {
            let (mut all, mut chains) = (all.collect::<Vec<_>>(), Box::<Chains<K>>::default());
            all.sort_unstable_by(|one, other| one.0.cmp(&other.0));
            all.into_iter().for_each(|(_, key, member)| chains.push(key, member));
            chains
        })
    }
}
