//! A slot map whose values never move, so that a message's way can go by pointer.
//!
//! A lookup by key takes 13 instructions and one by pointer takes 1, and a message needs nine.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use slotmap::{Key, SlotMap};

/// Leads to a value of one [`StableMap`]. Whoever keeps it must forget it when that value is removed.
pub(crate) struct SlotPtr<T>(NonNull<T>);

impl<T> Clone for SlotPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SlotPtr<T> {}

impl<T> PartialEq for SlotPtr<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

// SAFETY: only a borrow of the map reaches the value.
unsafe impl<T> Send for SlotPtr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for SlotPtr<T> {}

pub(crate) struct StableMap<K: Key, T> {
    values: SlotMap<K, SlotPtr<T>>,
    /// Their addresses, against which a debug build checks each pointer.
    #[cfg(debug_assertions)]
    live: rustc_hash::FxHashSet<usize>,
    owns: PhantomData<T>,
}

impl<K: Key, T> StableMap<K, T> {
    /// # Safety
    /// The map is indexed only by pointers to values that it holds.
    pub unsafe fn new() -> Self {
        Self {
            values: SlotMap::with_key(),
            #[cfg(debug_assertions)]
            live: Default::default(),
            owns: PhantomData,
        }
    }

    /// `make` is told where its value will be.
    pub fn insert_with(&mut self, make: impl FnOnce(K, SlotPtr<T>) -> T) -> K {
        let place = NonNull::from(Box::leak(Box::<T>::new_uninit())).cast();
        let key = self.values.insert_with_key(|key| {
            // SAFETY: the place was just allocated for such a value.
            unsafe { place.write(make(key, SlotPtr(place))) };
            SlotPtr(place)
        });
        #[cfg(debug_assertions)]
        self.live.insert(self.values[key].0.addr().get());
        key
    }

    pub fn remove(&mut self, key: K) -> Option<Box<T>> {
        let SlotPtr(value) = self.values.remove(key)?;
        #[cfg(debug_assertions)]
        self.live.remove(&value.addr().get());
        // SAFETY: it was leaked from a box, and is no longer listed.
        Some(unsafe { Box::from_raw(value.as_ptr()) })
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    pub fn ptr(&self, key: K) -> SlotPtr<T> {
        self.values[key]
    }

    pub fn find(&self, key: K) -> Option<SlotPtr<T>> {
        self.values.get(key).copied()
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.find(key).map(|ptr| &mut self[ptr])
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.values.iter().map(|(key, ptr)| (key, &self[*ptr]))
    }

    #[inline(always)]
    fn checked(&self, SlotPtr(value): SlotPtr<T>) -> NonNull<T> {
        #[cfg(debug_assertions)]
        assert!(self.live.contains(&value.addr().get()), "the map does not hold this value");
        value
    }
}

impl<K: Key, T> Index<SlotPtr<T>> for StableMap<K, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, ptr: SlotPtr<T>) -> &T {
        // SAFETY: the map holds the value, by the promise made to `new`, and is borrowed with it.
        unsafe { self.checked(ptr).as_ref() }
    }
}

impl<K: Key, T> IndexMut<SlotPtr<T>> for StableMap<K, T> {
    #[inline(always)]
    fn index_mut(&mut self, ptr: SlotPtr<T>) -> &mut T {
        // SAFETY: as in `index`.
        unsafe { self.checked(ptr).as_mut() }
    }
}

impl<K: Key, T> Index<K> for StableMap<K, T> {
    type Output = T;

    #[inline]
    fn index(&self, key: K) -> &T {
        &self[self.ptr(key)]
    }
}

impl<K: Key, T> IndexMut<K> for StableMap<K, T> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut T {
        let ptr = self.ptr(key);
        &mut self[ptr]
    }
}

impl<K: Key, T> Drop for StableMap<K, T> {
    fn drop(&mut self) {
        for key in self.values.keys().collect::<Vec<_>>() {
            self.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use slotmap::DefaultKey;

    use super::*;

    fn map<T>() -> StableMap<DefaultKey, T> {
        // SAFETY: a stale pointer is used only where the debug check stops it.
        unsafe { StableMap::new() }
    }

    #[test]
    fn a_pointer_outlasts_growth_a_removed_key_finds_nothing_and_no_value_is_leaked() {
        let (mut map, shared) = (map(), Rc::new(()));
        let first = map.insert_with(|_, _| (0, shared.clone()));
        let ptr = map.ptr(first);
        let keys: Vec<_> = (1..100).map(|n| map.insert_with(|_, _| (n, shared.clone()))).collect();
        assert_eq!((map[ptr].0, map[keys[9]].0, map.iter().count()), (0, 10, 100));
        assert_eq!(map.remove(first).unwrap().0, 0);
        map.insert_with(|_, _| (100, shared.clone()));
        assert!(map.find(first).is_none());
        drop(map);
        assert_eq!(Rc::strong_count(&shared), 1);
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "does not hold"]
    fn a_debug_build_refuses_a_stale_pointer() {
        let mut map = map();
        let key = map.insert_with(|_, _| 1);
        let ptr = map.ptr(key);
        map.remove(key);
        assert_eq!(map[ptr], 1);
    }
}
