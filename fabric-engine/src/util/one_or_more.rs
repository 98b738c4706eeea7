//! A vector whose first item lies in the vector's owner, and so is reached with no load and no check.

use std::hint::cold_path;
use std::ops::{Index, IndexMut};

#[derive(Default)]
#[repr(C)]
pub(crate) struct OneOrMore<T> {
    others: Vec<T>,
    pub first: T,
}

impl<T: Default> OneOrMore<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        1 + self.others.len()
    }

    /// Adds default items until there is one at `index`.
    pub fn reach(&mut self, index: usize) {
        self.others.resize_with(self.others.len().max(index), T::default);
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        if index == 0 {
            return Some(&mut self.first);
        }
        // Or the compiler would work out both ways, and then choose.
        cold_path();
        self.others.get_mut(index - 1)
    }
}

impl<T> Index<usize> for OneOrMore<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        index.checked_sub(1).map_or(&self.first, |index| &self.others[index])
    }
}

impl<T> IndexMut<usize> for OneOrMore<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        index.checked_sub(1).map_or(&mut self.first, |index| &mut self.others[index])
    }
}
