//! Takes posts from the front of a batch, for less than a look and a pop of each would cost.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{mem, ptr};

/// The posts at the front of a batch, up to where the deque wraps. Those that were taken leave the batch
/// when it is dropped, even in a panic.
pub(crate) struct Run<'a, T> {
    batch: &'a mut VecDeque<T>,
    start: *const T,
    next: *const T,
    end: *const T,
}

impl<'a, T> Run<'a, T> {
    /// Lends the run to `post`, which so can't forget it.
    #[inline(always)]
    pub fn with(batch: &'a mut VecDeque<T>, post: impl FnOnce(&mut Self)) {
        const { assert!(size_of::<T>() > 0) };
        let std::ops::Range { start, end } = batch.as_slices().0.as_ptr_range();
        post(&mut Self { batch, start, next: start, end });
    }

    /// The first post that has not been taken.
    #[inline(always)]
    pub fn first(&mut self) -> Option<Next<'_, T>> {
        (self.next != self.end).then_some(Next(&mut self.next))
    }
}

impl<T> Drop for Run<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it has only moved forward within the slice that begins there.
        let count = unsafe { self.next.offset_from_unsigned(self.start) };
        forget_front(self.batch, count);
    }
}

#[inline(never)]
fn forget_front<T>(batch: &mut VecDeque<T>, count: usize) {
    if count < batch.len() {
        return batch.drain(..count).for_each(mem::forget);
    }
    let mut all = Vec::from(mem::take(batch));
    // SAFETY: no item is left to drop.
    unsafe { all.set_len(0) };
    mem::forget(mem::replace(batch, all.into()));
}

/// A post that is still in its batch.
pub(crate) struct Next<'a, T>(&'a mut *const T);

impl<T> Next<'_, T> {
    #[inline(always)]
    pub fn get(&self) -> &T {
        // SAFETY: it lies in the batch, which the run borrows.
        unsafe { &**self.0 }
    }

    #[inline(always)]
    pub fn take(self) -> T {
        // SAFETY: it is the first that has not been taken, and now counts as taken.
        unsafe { ptr::read(mem::replace(self.0, self.0.add(1))) }
    }
}

#[test]
fn taken_posts_leave_the_batch_once_and_the_others_stay() {
    let shared = std::rc::Rc::new(());
    let mut batch: VecDeque<_> = (0..5).map(|number| (number, shared.clone())).collect();
    let mut taken = Vec::new();
    Run::with(&mut batch, |run| {
        while let Some(next) = run.first().filter(|next| next.get().0 != 3) {
            taken.push(next.take().0);
        }
    });
    assert_eq!(taken, [0, 1, 2]);
    assert_eq!(batch.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [3, 4]);
    assert_eq!(std::rc::Rc::strong_count(&shared), 3);
    Run::with(&mut batch, |run| while run.first().map(Next::take).is_some() {});
    assert_eq!((batch.len(), std::rc::Rc::strong_count(&shared)), (0, 1));
}
