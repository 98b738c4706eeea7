//! Containers, and the keys by which a worker's objects name each other.

mod batch;
mod fifo;
mod index_list;
mod keyed_lists;
mod keys;
mod moment;
mod one_or_more;
mod reload;
mod shared_ref;
mod stable_map;

pub(crate) use batch::Run;
pub(crate) use fifo::{Fifo, FifoSlot};
pub(crate) use index_list::{IndexList, Member, Neighbours};
pub(crate) use keyed_lists::{KeyedLists, LazyLists};
pub(crate) use keys::{
    BoundKey, CounterKey, EndpointKey, EventsKey, OpKey, PeerKey, PendingKey, QueueKey, RndvKey,
    VectorKey, Word,
};
pub(crate) use moment::Moment;
pub(crate) use one_or_more::OneOrMore;
pub(crate) use reload::reload;
pub(crate) use shared_ref::SharedRef;
pub(crate) use stable_map::{SlotPtr, StableMap};
