//! Everything that providers would otherwise each rewrite.
//!
//! A provider implements [`Transport`], which moves frames between processes. [`open_domain`] then
//! gives it matching, rendezvous, flow control, connections, RMA, atomics and the exact wait fd.

// Each module uses only those that are listed after it, which `tests/layers.rs` checks.
mod domain;

mod worker;

mod endpoint;

mod peer;

#[allow(missing_debug_implementations)]
#[doc(hidden)]
pub mod auto;

mod proto;
mod wireup;

mod matching;
mod queue;
#[doc(hidden)]
#[allow(missing_debug_implementations)]
pub mod ring;

mod transport;

mod wire;

mod util;

pub use domain::open_domain;
pub use transport::{
    Blank, Cause, CauseKind, Direction, Far, LinkId, Move, PortId, Remainder, Rest, Shape, Sink,
    Ticket, Transit, Transport, cause,
};
#[doc(hidden)]
pub use transport::{direct, lookout, poller, reliable};
pub use wire::{FrameHeader, Offer, Outgoing};
pub use worker::interruptible;
