//! One [`IndexList`] for each key in use.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::{IndexList, Member, Neighbours};

pub(crate) struct KeyedLists<K, M = usize> {
    lists: FxHashMap<K, IndexList<M>>,
    order: Neighbours<M>,
}

impl<K, M> Default for KeyedLists<K, M> {
    fn default() -> Self {
        Self { lists: FxHashMap::default(), order: Neighbours::default() }
    }
}

impl<K: Hash + Eq, M: Member> KeyedLists<K, M> {
    #[inline(always)]
    pub fn push(&mut self, key: K, member: M) {
        self.lists.entry(key).or_default().push_back(&mut self.order, member);
    }

    /// `key` is the one that it was pushed with.
    #[inline(always)]
    pub fn remove(&mut self, key: K, member: M) {
        let Entry::Occupied(mut list) = self.lists.entry(key) else { return };
        list.get_mut().remove(&mut self.order, member);
        if list.get().is_empty() {
            list.remove();
        }
    }

    /// A list's oldest member.
    #[inline]
    pub fn front(&self, key: &K) -> Option<M> {
        self.lists.get(key)?.front()
    }

    pub fn behind(&self, key: &K, member: M) -> Option<M> {
        self.lists.get(key)?.behind(&self.order, member)
    }

    /// A list's members, oldest first.
    pub fn iter<'a>(&'a self, key: &K) -> impl Iterator<Item = M> + use<'a, K, M> {
        self.lists.get(key).into_iter().flat_map(|list| list.iter(&self.order))
    }
}

/// Lists for rare events, such as a death or a cancel. They cost nothing until the first.
pub(crate) struct LazyLists<K, M = usize>(Option<Box<KeyedLists<K, M>>>);

impl<K, M> Default for LazyLists<K, M> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Hash + Eq, M: Member> LazyLists<K, M> {
    #[inline]
    pub fn push(&mut self, key: impl FnOnce() -> K, member: M) {
        if let Some(lists) = &mut self.0 {
            lists.push(key(), member);
        }
    }

    #[inline]
    pub fn remove(&mut self, key: impl FnOnce() -> K, member: M) {
        if let Some(lists) = &mut self.0 {
            lists.remove(key(), member);
        }
    }

    /// The lists. The first call makes them from `all` the members, each with its age.
    pub fn built(&mut self, all: impl Iterator<Item = (u64, K, M)>) -> &KeyedLists<K, M> {
        self.0.get_or_insert_with(|| {
            let (mut all, mut lists) =
                (all.collect::<Vec<_>>(), Box::<KeyedLists<K, M>>::default());
            all.sort_unstable_by_key(|(age, ..)| *age);
            all.into_iter().for_each(|(_, key, member)| lists.push(key, member));
            lists
        })
    }
}
