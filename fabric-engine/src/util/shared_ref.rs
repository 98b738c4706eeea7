//! An `Arc` that is kept as the address of its value.
//!
//! From an `Arc`, the compiler works that address out again wherever it is passed on.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) struct SharedRef<T> {
    value: NonNull<T>,
    owner: Arc<T>,
}

// SAFETY: it gives what its `Arc` does.
unsafe impl<T: Send + Sync> Send for SharedRef<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for SharedRef<T> {}

impl<T> From<Arc<T>> for SharedRef<T> {
    fn from(owner: Arc<T>) -> Self {
        Self { value: NonNull::from(&*owner), owner }
    }
}

impl<T> Clone for SharedRef<T> {
    fn clone(&self) -> Self {
        self.owner.clone().into()
    }
}

impl<T> Deref for SharedRef<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the `Arc` keeps it alive.
        unsafe { self.value.as_ref() }
    }
}
