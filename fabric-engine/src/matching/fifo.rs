//! A queue for the hot path. Unlike `VecDeque`'s, its items can be built in place.

pub(super) struct Fifo<T> {
    /// Its length is a power of two.
    slots: Box<[Option<T>]>,
    head: usize,
    len: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Box::new([None]), head: 0, len: 0 }
    }
}

impl<T> Fifo<T> {
    /// The empty place at the back, which the caller must fill.
    #[inline(always)]
    pub fn next_place(&mut self) -> &mut Option<T> {
        if self.len == self.slots.len() {
            self.grow();
        }
        self.len += 1;
        &mut self.slots[(self.head + self.len - 1) & (self.slots.len() - 1)]
    }

    #[cold]
    fn grow(&mut self) {
        let mut slots = std::mem::take(&mut self.slots).into_vec();
        slots.rotate_left(std::mem::take(&mut self.head));
        slots.resize_with(2 * self.len, || None);
        self.slots = slots.into();
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.slots[self.head].as_mut()
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.slots[self.head].take().inspect(|_| self.skip(1))
    }

    /// The places from the front on, as far as they are adjacent. Those past the back are empty.
    #[inline(always)]
    pub fn front_places(&mut self) -> &mut [Option<T>] {
        &mut self.slots[self.head..]
    }

    /// Moves past so many places at the front, which the caller has emptied.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.head = (self.head + count) & (self.slots.len() - 1);
        self.len -= count;
    }
}
