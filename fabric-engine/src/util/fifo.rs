//! A queue for the hot path. Unlike `VecDeque`'s, its items can be built in place.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// The places from `head` up to `tail`, which wrap, are filled. The one at `tail` never is.
pub(crate) struct Fifo<T> {
    start: NonNull<T>,
    end: NonNull<T>,
    head: NonNull<T>,
    tail: NonNull<T>,
}

// SAFETY: it owns its items, as a `Vec` does.
unsafe impl<T: Send> Send for Fifo<T> {}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self::with_places(1)
    }
}

impl<T> Fifo<T> {
    fn with_places(count: usize) -> Self {
        const { assert!(size_of::<T>() > 0) };
        let start = NonNull::from(Box::leak(Box::<[T]>::new_uninit_slice(count))).cast();
        // SAFETY: the allocation is that long.
        Self { start, end: unsafe { start.add(count) }, head: start, tail: start }
    }

    fn places(&self) -> usize {
        (self.end.addr().get() - self.start.addr().get()) / size_of::<T>()
    }

    #[inline(always)]
    fn after(&self, place: NonNull<T>) -> NonNull<T> {
        // SAFETY: a place lies before the end.
        let next = unsafe { place.add(1) };
        if next == self.end { self.start } else { next }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Room for the newest item.
    #[inline(always)]
    pub fn slot(&mut self) -> FifoSlot<'_, T> {
        if self.after(self.tail) == self.head {
            self.grow();
        }
        FifoSlot { after: self.after(self.tail), fifo: self }
    }

    /// The same, unless that would allocate.
    #[inline(always)]
    pub fn spare_slot(&mut self) -> Option<FifoSlot<'_, T>> {
        let after = self.after(self.tail);
        (after != self.head).then_some(FifoSlot { fifo: self, after })
    }

    #[cold]
    fn grow(&mut self) {
        let mut larger = Self::with_places(2 * self.places());
        while let Some(item) = self.pop_front() {
            larger.slot().fill(item);
        }
        *self = larger;
    }

    #[inline(always)]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: the place at `head` is filled.
        Some(unsafe { self.head.as_mut() })
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let places = std::iter::successors(Some(self.head), |place| Some(self.after(*place)));
        // SAFETY: the places before `tail` are filled.
        places.take_while(|place| *place != self.tail).map(|place| unsafe { place.as_ref() })
    }

    /// Lends the oldest item to `spend`, and forgets it if that gives something.
    #[inline(always)]
    pub fn spend_front<S>(&mut self, spend: impl FnOnce(&mut T) -> Option<S>) -> Option<S> {
        let spent = spend(self.front_mut()?)?;
        self.head = self.after(self.head);
        Some(spent)
    }

    /// Lends up to `most` of the oldest items, as far as where the queue wraps, and forgets as many as `spend` returns.
    #[inline(always)]
    pub fn spend_run(&mut self, most: usize, spend: impl FnOnce(&mut [T]) -> usize) -> usize {
        let end = if self.tail < self.head { self.end } else { self.tail };
        // SAFETY: the places from `head` up to there are filled.
        let run = unsafe {
            NonNull::slice_from_raw_parts(self.head, end.offset_from_unsigned(self.head).min(most))
                .as_mut()
        };
        let spent = spend(run);
        let next = NonNull::from(&mut run[spent..]).cast::<T>().addr();
        self.head = if next == self.end.addr() { self.start } else { self.start.with_addr(next) };
        spent
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        // SAFETY: the item is forgotten once it has been read.
        self.spend_front(|item| Some(unsafe { std::ptr::read(item) }))
    }
}

/// Room for an item, which is then built in its place.
pub(crate) struct FifoSlot<'a, T> {
    fifo: &'a mut Fifo<T>,
    /// The next tail.
    after: NonNull<T>,
}

impl<'a, T> FifoSlot<'a, T> {
    #[inline(always)]
    pub fn fill(self, item: T) -> &'a mut T {
        // SAFETY: that place is empty, and another is left since the queue is not full.
        let item = unsafe { self.fifo.tail.cast::<MaybeUninit<T>>().as_mut() }.write(item);
        self.fifo.tail = self.after;
        item
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
        let places =
            NonNull::slice_from_raw_parts(self.start.cast::<MaybeUninit<T>>(), self.places());
        // SAFETY: they were leaked from such a box.
        drop(unsafe { Box::from_raw(places.as_ptr()) });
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

#[test]
fn a_run_stops_at_the_wrap_and_only_spent_items_leave() {
    let mut fifo = Fifo::with_places(8);
    (0..6).for_each(|number| _ = fifo.slot().fill(number));
    let spend = |fifo: &mut Fifo<u8>, most, spent| {
        let mut lent = Vec::new();
        fifo.spend_run(most, |run| {
            lent = run.to_vec();
            spent
        });
        lent
    };
    assert_eq!(spend(&mut fifo, 5, 4), [0, 1, 2, 3, 4]);
    (6..11).for_each(|number| _ = fifo.slot().fill(number));
    assert_eq!(spend(&mut fifo, 9, 4), [4, 5, 6, 7]);
    assert_eq!(spend(&mut fifo, 9, 3), [8, 9, 10]);
    assert!(fifo.is_empty() && spend(&mut fifo, 9, 0).is_empty());
}
