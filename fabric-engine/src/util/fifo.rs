//! A queue for the hot path. Unlike `VecDeque`'s, its items can be built in place.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

pub(crate) struct Fifo<T> {
    /// Its length is a power of two. The places from `head` up to `tail`, which wrap, are filled.
    places: Box<[MaybeUninit<T>]>,
    /// One less than that length.
    mask: usize,
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { places: Box::new_uninit_slice(1), mask: 0, head: 0, tail: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn place(&mut self, position: usize) -> &mut MaybeUninit<T> {
        // SAFETY: the mask is less than the length.
        unsafe { self.places.get_unchecked_mut(position & self.mask) }
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.tail - self.head > self.mask
    }

    /// Room for the newest item.
    #[inline(always)]
    pub fn slot(&mut self) -> FifoSlot<'_, T> {
        if self.is_full() {
            self.grow();
        }
        FifoSlot(self)
    }

    /// The same, unless that would allocate.
    #[inline(always)]
    pub fn spare_slot(&mut self) -> Option<FifoSlot<'_, T>> {
        (!self.is_full()).then_some(FifoSlot(self))
    }

    /// Lends the oldest item to `spend`, and forgets it if that gives something.
    #[inline(always)]
    pub fn spend_front<S>(&mut self, spend: impl FnOnce(&mut T) -> Option<S>) -> Option<S> {
        let spent = spend(self.front_mut()?)?;
        self.head += 1;
        Some(spent)
    }

    #[cold]
    fn grow(&mut self) {
        let len = self.places.len();
        let mut places = Box::new_uninit_slice(2 * len);
        self.places.rotate_left(self.head & self.mask);
        places[..len].swap_with_slice(&mut self.places);
        (self.places, self.mask, self.head, self.tail) = (places, 2 * len - 1, 0, len);
    }

    #[inline(always)]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the place at `head` is filled unless the queue is empty.
        (!self.is_empty()).then(|| unsafe { self.place(self.head).assume_init_mut() })
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        self.head += 1;
        // SAFETY: that place was filled, and no longer counts as such.
        Some(unsafe { self.place(self.head - 1).assume_init_read() })
    }
}

/// Room for an item, which is then built in its place.
pub(crate) struct FifoSlot<'a, T>(&'a mut Fifo<T>);

impl<'a, T> FifoSlot<'a, T> {
    #[inline(always)]
    pub fn fill(self, item: T) -> &'a mut T {
        self.0.tail += 1;
        self.0.place(self.0.tail - 1).write(item)
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

#[test]
fn items_leave_in_order_across_growth_and_none_is_leaked() {
    let (mut fifo, shared, mut next) = (Fifo::default(), std::rc::Rc::new(()), 0);
    for number in 0..100 {
        fifo.slot().fill((number, shared.clone()));
        if number % 3 == 1 {
            assert_eq!(fifo.front_mut().unwrap().0, next);
            assert_eq!(fifo.pop_front().unwrap().0, next);
            next += 1;
        }
    }
    drop(fifo);
    assert_eq!(std::rc::Rc::strong_count(&shared), 1);
}
