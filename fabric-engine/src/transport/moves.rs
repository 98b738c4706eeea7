//! Bytes that move without frames.

use selvedge_core::Buffer;

use crate::util::{EndpointKey, OpKey, RndvKey};
use crate::wire::Offer;

/// Names a [`Move`] when it is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub(crate) EndpointKey, pub(crate) Subject);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Op(OpKey),
    Rndv(RndvKey),
}

/// Which way a [`Move`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Read,
    /// To the peer.
    Write,
}

/// The peer's side of a [`Move`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Far {
    /// A buffer that it offered.
    Offered(Offer),
    /// A place in a region that it [exposed](super::Transport::expose).
    #[non_exhaustive]
    Region {
        /// The token's key.
        key: u64,
        /// The token's device key.
        device_key: u32,
        /// The offset. The region's first byte is at its token's `first_offset`.
        offset: u64,
    },
}

/// Bytes for a device to move by itself.
#[derive(Debug)]
#[non_exhaustive]
pub struct Move<'a> {
    /// What to report it by.
    pub ticket: Ticket,
    /// Which way it goes.
    pub direction: Direction,
    /// The peer's side.
    pub far: Far,
    /// How many bytes; never 0.
    pub len: usize,
    /// This side. The engine leaves its memory alone until the move is reported or the link closed.
    pub buffer: &'a mut Buffer,
}
