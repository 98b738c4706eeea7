//! What a provider keeps with a heap buffer, so that it registers the bytes only once.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::{Buffer, Owner};
use crate::provider::Span;

/// A list that only grows, and is dropped before the bytes are freed or given away.
#[derive(Default)]
pub struct Registrations(OnceLock<Box<(Arc<dyn Any + Send + Sync>, Registrations)>>);

impl Registrations {
    /// The one that is wanted, which is made if there is none.
    pub fn find_or_add<R: Any + Send + Sync>(
        &self,
        is_wanted: impl Fn(&R) -> bool,
        make: impl Fn() -> R,
    ) -> Arc<R> {
        let (first, rest) = &**self.0.get_or_init(|| Box::new((Arc::new(make()), Self::default())));
        first
            .clone()
            .downcast()
            .ok()
            .filter(|found| is_wanted(found))
            .unwrap_or_else(|| rest.find_or_add(is_wanted, make))
    }
}

/// The whole allocation that a buffer lies in.
#[non_exhaustive]
pub struct Allocation<'a> {
    /// They stay where they are for as long as the registrations live.
    pub bytes: Span<'a>,
    /// Whether any buffer may write them.
    pub is_writable: bool,
    /// Those that providers have left with it.
    pub registrations: &'a Registrations,
}

impl Buffer {
    /// `None` unless it lies in bytes that it owns on the heap. Nothing says when raw memory is freed.
    #[doc(hidden)]
    pub fn allocation(&self) -> Option<Allocation<'_>> {
        match &self.0.owner {
            Owner::View(whole) => whole.allocation(),
            Owner::Heap(registrations, _) | Owner::Foreign(registrations, _) => Some(Allocation {
                // SAFETY: these are all the bytes that the owner keeps alive.
                bytes: unsafe { Span::from_raw(self.0.base(), self.0.capacity) },
                is_writable: self.is_writable(),
                registrations,
            }),
            _ => None,
        }
    }
}
