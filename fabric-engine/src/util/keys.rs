//! Generation-checked keys. One that a peer or a caller gave is looked up with `get`, never indexed.

use slotmap::{Key, KeyData};

use super::Member;

slotmap::new_key_type! {
    /// An endpoint, in its worker.
    pub(crate) struct EndpointKey;
    /// A completion queue, in its worker.
    pub(crate) struct QueueKey;
    /// An event queue, in its worker.
    pub(crate) struct EventsKey;
    /// A counter, in its worker.
    pub(crate) struct CounterKey;
    /// An address vector, in its worker.
    pub(crate) struct VectorKey;
    /// A link that belongs to no endpoint, in its worker.
    pub(crate) struct PendingKey;
    /// A peer, in its endpoint.
    pub(crate) struct PeerKey;
    /// A send, RMA or atomic, in its endpoint.
    pub(crate) struct OpKey;
    /// A rendezvous receive, in its endpoint.
    pub(crate) struct RndvKey;
    /// A pooled receive that waits for its message to be whole, in its endpoint.
    pub(crate) struct BoundKey;
}

/// A key as one word, which can cross the wire or go in an object id.
pub(crate) trait Word: Key {
    fn word(self) -> u64 {
        self.data().as_ffi()
    }

    fn from_word(word: u64) -> Self {
        KeyData::from_ffi(word).into()
    }
}

impl<K: Key> Word for K {}

macro_rules! members {
    ($($key:ty),*) => {$(
        impl Member for $key {
            #[inline]
            fn index(self) -> usize {
                // The low half of the word is the key's slot.
                self.word() as u32 as usize
            }
        }
    )*};
}
members!(EndpointKey, OpKey, RndvKey, BoundKey);
