//! Takes posts from the front of a batch, for less than a look and a pop of each would cost.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{mem, ptr};

/// Forgets the posts that were moved out of a batch, even if taking one panics.
struct Taken<'a, T> {
    batch: &'a mut VecDeque<T>,
    count: usize,
}

impl<T> Drop for Taken<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.count < self.batch.len() {
            return self.batch.drain(..self.count).for_each(mem::forget);
        }
        let mut all = Vec::from(mem::take(self.batch));
        // SAFETY: no item is left to drop.
        unsafe { all.set_len(0) };
        *self.batch = all.into();
    }
}

/// A post that is still in its batch.
pub(crate) struct Next<'a, T>(&'a T, &'a mut usize);

impl<T> Next<'_, T> {
    #[inline(always)]
    pub fn get(&self) -> &T {
        self.0
    }

    #[inline(always)]
    pub fn take(self) -> T {
        *self.1 += 1;
        // SAFETY: it is the first that has not been taken, and now counts as taken.
        unsafe { ptr::read(self.0) }
    }
}

/// Shows `post` the posts at the front of a batch, until it leaves one or the deque wraps.
#[inline(always)]
pub(crate) fn take_run<T>(batch: &mut VecDeque<T>, mut post: impl FnMut(Next<'_, T>)) {
    let mut taken = Taken { batch, count: 0 };
    for (index, next) in taken.batch.as_slices().0.iter().enumerate() {
        post(Next(next, &mut taken.count));
        if taken.count == index {
            break;
        }
    }
}

#[test]
fn taken_posts_leave_the_batch_once_and_the_others_stay() {
    let shared = std::rc::Rc::new(());
    let mut batch: VecDeque<_> = (0..5).map(|number| (number, shared.clone())).collect();
    let mut taken = Vec::new();
    take_run(&mut batch, |next| {
        if next.get().0 != 3 {
            taken.push(next.take().0);
        }
    });
    assert_eq!(taken, [0, 1, 2]);
    assert_eq!(batch.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [3, 4]);
    assert_eq!(std::rc::Rc::strong_count(&shared), 3);
    take_run(&mut batch, |next| drop(next.take()));
    assert_eq!((batch.len(), std::rc::Rc::strong_count(&shared)), (0, 1));
}
