#![allow(unsafe_code)]

use std::ptr;

/// Room for one more item, which is then built in its place. One built on the stack would be
/// copied by wide loads, which wait for every earlier store, those to a peer's ring among them.
#[derive(Debug)]
pub struct Slot<'a, T>(&'a mut Vec<T>);

impl<'a, T> Slot<'a, T> {
    #[inline(always)]
    pub(crate) fn after(items: &'a mut Vec<T>) -> Option<Self> {
        (items.len() != items.capacity()).then_some(Self(items))
    }

    /// Adds the item, and lends it back.
    #[inline(always)]
    pub fn fill(self, item: T) -> &'a mut T {
        let len = self.0.len();
        // SAFETY: the room is there, and nothing can look at it before it is initialised.
        unsafe {
            let place = self.0.as_mut_ptr().add(len);
            self.0.set_len(len + 1);
            place.write(item);
            &mut *place
        }
    }
}

/// Adds up to `most` items, for as long as `make` gives one for each index and the vector need not grow. Returns how many.
#[inline(always)]
pub(crate) fn fill<T>(
    items: &mut Vec<T>,
    most: usize,
    mut make: impl FnMut(usize) -> Option<T>,
) -> usize {
    let (len, places, mut count) = (items.len(), items.spare_capacity_mut(), 0);
    while count < most.min(places.len())
        && let Some(item) = make(count)
    {
        places[count].write(item);
        count += 1;
    }
    // SAFETY: so many more are initialised.
    unsafe { items.set_len(len + count) };
    count
}

/// Swaps a vector with an empty one, word by word: wide loads would wait as they do for an item.
#[inline(always)]
pub(crate) fn trade<T>(full: &mut Vec<T>, empty: &mut Vec<T>) {
    debug_assert!(empty.is_empty());
    let (items, len, capacity) = (full.as_mut_ptr(), full.len(), full.capacity());
    // SAFETY: each allocation passes from one vector to the other, with the items that are in it.
    unsafe {
        ptr::write(full, Vec::from_raw_parts(empty.as_mut_ptr(), 0, empty.capacity()));
        ptr::write(empty, Vec::from_raw_parts(items, len, capacity));
    }
}
