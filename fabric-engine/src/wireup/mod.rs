//! How a link comes to belong to an endpoint. Nothing here does I/O or reads a clock.

mod arbitration;
mod greeting;
mod handshake;
mod pending;

pub(crate) use arbitration::{Verdict, arbitrate, earlier_incarnations, shared_link, supersession};
pub(crate) use greeting::Greeting;
pub(crate) use handshake::{Disconnect, Handshake, Introduction, LinkState};
pub(crate) use pending::{Breaks, Candidate, PendingLinks};
