//! A slot map whose values never move, so that a message's way can go by pointer.
//!
//! A lookup by key takes 13 instructions and one by pointer takes 3, and a message needs nine.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use slotmap::{Key, SlotMap};

struct Slot<T> {
    value: Option<T>,
    #[cfg(debug_assertions)]
    map: usize,
}

/// Leads to a value of one [`StableMap`]. Unlike a key it has no generation, so whoever keeps it must
/// forget it when that value is removed.
pub(crate) struct SlotPtr<T>(NonNull<Slot<T>>);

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

/// A slot is freed only with the map, so a stale pointer finds an empty slot or a later value.
pub(crate) struct StableMap<K: Key, T> {
    filled: SlotMap<K, SlotPtr<T>>,
    empty: Vec<SlotPtr<T>>,
    /// Its address tells this map's slots from another's.
    #[cfg(debug_assertions)]
    identity: Box<u8>,
    owns: std::marker::PhantomData<T>,
}

impl<K: Key, T> StableMap<K, T> {
    /// # Safety
    /// The map is indexed only by pointers that it gave out.
    pub unsafe fn new() -> Self {
        Self {
            filled: SlotMap::with_key(),
            empty: Vec::new(),
            #[cfg(debug_assertions)]
            identity: Box::new(0),
            owns: std::marker::PhantomData,
        }
    }

    pub fn insert_with(&mut self, make: impl FnOnce(K, SlotPtr<T>) -> T) -> K {
        let ptr = self.empty.pop().unwrap_or_else(|| {
            let slot = Slot {
                value: None,
                #[cfg(debug_assertions)]
                map: (&raw const *self.identity).addr(),
            };
            SlotPtr(Box::leak(Box::new(slot)).into())
        });
        let key = self.filled.insert(ptr);
        *self.slot_mut(ptr) = Some(make(key, ptr));
        key
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        let ptr = self.filled.remove(key)?;
        self.empty.push(ptr);
        self.slot_mut(ptr).take()
    }

    pub fn ptr(&self, key: K) -> SlotPtr<T> {
        self.filled[key]
    }

    pub fn get(&self, key: K) -> Option<&T> {
        self.slot(*self.filled.get(key)?).as_ref()
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.slot_mut(*self.filled.get(key)?).as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.filled.iter().filter_map(|(key, ptr)| Some((key, self.slot(*ptr).as_ref()?)))
    }

    #[inline(always)]
    fn slot(&self, ptr: SlotPtr<T>) -> &Option<T> {
        // SAFETY: the slot is this map's, by the promise made to `new`, and is borrowed with it.
        let slot = unsafe { ptr.0.as_ref() };
        #[cfg(debug_assertions)]
        assert_eq!(slot.map, (&raw const *self.identity).addr(), "the slot is another map's");
        &slot.value
    }

    #[inline(always)]
    fn slot_mut(&mut self, mut ptr: SlotPtr<T>) -> &mut Option<T> {
        self.slot(ptr);
        // SAFETY: as in `slot`.
        unsafe { &mut ptr.0.as_mut().value }
    }
}

/// It can't unwind, which spares its callers the code that would clean up.
#[cold]
extern "C" fn stale() -> ! {
    panic!("a pointer outlived its value")
}

impl<K: Key, T> Index<SlotPtr<T>> for StableMap<K, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, ptr: SlotPtr<T>) -> &T {
        self.slot(ptr).as_ref().unwrap_or_else(|| stale())
    }
}

impl<K: Key, T> IndexMut<SlotPtr<T>> for StableMap<K, T> {
    #[inline(always)]
    fn index_mut(&mut self, ptr: SlotPtr<T>) -> &mut T {
        self.slot_mut(ptr).as_mut().unwrap_or_else(|| stale())
    }
}

impl<K: Key, T> Index<K> for StableMap<K, T> {
    type Output = T;

    #[inline]
    fn index(&self, key: K) -> &T {
        &self[self.filled[key]]
    }
}

impl<K: Key, T> IndexMut<K> for StableMap<K, T> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut T {
        let ptr = self.filled[key];
        &mut self[ptr]
    }
}

impl<K: Key, T> Drop for StableMap<K, T> {
    fn drop(&mut self) {
        for ptr in self.filled.values().chain(&self.empty) {
            // SAFETY: each slot was leaked from a box, and is listed once.
            drop(unsafe { Box::from_raw(ptr.0.as_ptr()) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use slotmap::DefaultKey;

    use super::*;

    fn map<T>() -> StableMap<DefaultKey, T> {
        // SAFETY: only the test of the debug check mixes maps, and both of its maps live.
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
        let next = map.insert_with(|_, _| (100, shared.clone()));
        assert!(map.get(first).is_none() && map.ptr(next) == ptr);
        map.remove(keys[0]);
        drop(map);
        assert_eq!(Rc::strong_count(&shared), 1);
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "another map's"]
    fn a_debug_build_refuses_the_pointer_of_another_map() {
        let (mut one, other) = (map(), map());
        let key = one.insert_with(|_, _| 1);
        assert_eq!(other[one.ptr(key)], 1);
    }
}
