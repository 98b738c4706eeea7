//! Everything that providers would otherwise each rewrite.
//!
//! A provider implements [`Transport`], which moves frames between processes. [`open_domain`] then
//! gives it matching, rendezvous, flow control, connections, RMA, atomics and the exact wait fd.

pub mod cause;
mod chains;
mod circles;
mod doorbell;
mod engine;
mod handles;
mod matching;
mod monitor;
#[doc(hidden)]
pub mod poller;
mod protocol;

#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub mod reliable;
#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub mod ring;
mod sync;
mod table;
mod transport;
mod wire;

pub use handles::open_domain;
pub use transport::{
    Blank, Cause, Direction, Far, FrameHeader, LinkId, Move, Offer, Outgoing, PortId, Remainder,
    Rest, Shape, Sink, Ticket, Transport,
};
