use std::fmt;
use std::sync::Arc;

use crate::{Address, Error, ObjectId, PeerId, Result};

/// An entry of an [`EventQueue`](crate::EventQueue).
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The context in the endpoint's options, or the one pushed; 0 for a listener.
    pub context: u64,
    /// What happened.
    pub kind: EventKind,
}

impl Event {
    /// An event for the object with this context.
    #[doc(hidden)]
    pub fn new(context: u64, kind: EventKind) -> Self {
        Self { context, kind }
    }
}

/// What an [`Event`] reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// A peer asks a listener for a connection.
    ConnectRequest(ConnectRequest),
    /// The connection is up. Both ends get this.
    #[non_exhaustive]
    Connected {
        /// What the accepting end sent; empty at that end.
        private_data: Vec<u8>,
    },
    /// The listener said no.
    #[non_exhaustive]
    Rejected {
        /// What it sent with its answer.
        private_data: Vec<u8>,
    },
    /// No listener could be reached.
    ConnectFailed(Error),
    /// The other end shut down, closed or died.
    Shutdown(Error),
    /// A peer of a connectionless endpoint closed or died.
    #[non_exhaustive]
    PeerLeft {
        /// Its address.
        address: Address,
        /// Its id, if it is in the address vector.
        peer: Option<PeerId>,
    },
    /// The program pushed this event.
    User,
}

#[doc(hidden)]
impl EventKind {
    pub fn connected(private_data: Vec<u8>) -> Self {
        Self::Connected { private_data }
    }

    pub fn rejected(private_data: Vec<u8>) -> Self {
        Self::Rejected { private_data }
    }

    pub fn peer_left(address: Address, peer: Option<PeerId>) -> Self {
        Self::PeerLeft { address, peer }
    }
}

/// Turns a request down, for [`ConnectRequest`].
pub trait Rejecter: Send + Sync {
    /// Sends the refusal, unless the request is already answered or gone.
    fn reject(&self, request: ObjectId, private_data: &[u8]) -> Result<()>;
}

/// A peer's wish to connect. Pass it to [`Endpoint::accept`](crate::Endpoint::accept);
/// dropping it rejects it.
pub struct ConnectRequest {
    id: ObjectId,
    listener: Address,
    peer: Address,
    private_data: Vec<u8>,
    rejecter: Arc<dyn Rejecter>,
}

impl ConnectRequest {
    /// A request from `peer` that arrived at `listener`.
    #[doc(hidden)]
    pub fn new(
        id: ObjectId,
        listener: Address,
        peer: Address,
        private_data: Vec<u8>,
        rejecter: Arc<dyn Rejecter>,
    ) -> Self {
        Self { id, listener, peer, private_data, rejecter }
    }

    /// Its identity within its domain.
    #[doc(hidden)]
    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// The listener that it came to.
    pub fn listener(&self) -> &Address {
        &self.listener
    }

    /// Who asks.
    pub fn peer(&self) -> &Address {
        &self.peer
    }

    /// What the peer sent with the request.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Says no, with data for the peer. If the data is too long, the refusal goes without it.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.rejecter.reject(self.id, private_data)
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        // This fails only in a forked child, which must leave the request alone.
        let _ = self.rejecter.reject(self.id, &[]);
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest").field("peer", &self.peer).finish_non_exhaustive()
    }
}
