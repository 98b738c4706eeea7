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

    #[inline(always)]
    pub fn front(&mut self) -> Front<'_, T> {
        let next = (self.head + 1) & (self.slots.len() - 1);
        Front { slot: &mut self.slots[self.head], next, head: &mut self.head, len: &mut self.len }
    }
}

/// The place of the oldest item, looked up once.
pub(super) struct Front<'a, T> {
    slot: &'a mut Option<T>,
    next: usize,
    head: &'a mut usize,
    len: &'a mut usize,
}

impl<'a, T> Front<'a, T> {
    #[inline(always)]
    pub fn item(&mut self) -> Option<&mut T> {
        self.slot.as_mut()
    }

    pub fn into_item(self) -> Option<&'a mut T> {
        self.slot.as_mut()
    }

    #[inline(always)]
    pub fn take(self) -> Option<T> {
        let item = self.slot.take()?;
        (*self.head, *self.len) = (self.next, *self.len - 1);
        Some(item)
    }
}
