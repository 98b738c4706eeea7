//! Queues of a slab's indices, by key. Any member leaves in one step.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::circles::Circles;

pub(crate) struct Chains<K> {
    firsts: FxHashMap<K, usize>,
    members: Circles<usize>,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self { firsts: FxHashMap::default(), members: Circles::default() }
    }
}

impl<K: Hash + Eq> Chains<K> {
    pub fn push(&mut self, key: K, member: usize) {
        self.members.insert(member, *self.firsts.entry(key).or_insert(member));
    }

    /// `key` is the one that it was pushed with.
    pub fn remove(&mut self, key: K, member: usize) {
        match (self.firsts.entry(key), self.members.remove(member)) {
            (Entry::Occupied(first), None) => drop(first.remove()),
            (Entry::Occupied(mut first), Some(after)) if *first.get() == member => {
                first.insert(after);
            }
            _ => {}
        }
    }

    /// A chain's members, oldest first.
    pub fn iter<'a>(&'a self, key: &K) -> impl Iterator<Item = usize> + use<'a, K> {
        self.members.iter(self.firsts.get(key).copied())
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
