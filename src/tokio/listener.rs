//! Takes connections.

use std::fmt;
use std::sync::Arc;

use super::{Endpoint, Events};
use crate::{Address, ConnectRequest, Domain, Error, EventKind, Result};

/// Takes connections until it is dropped, which rejects the requests that it still holds.
/// Any number of tasks may wait on it at once.
///
/// ```
/// use selvedge::tokio::{Endpoint, Listener};
/// use selvedge::{EndpointType, Hints, Message, Receive};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new().endpoint_type(EndpointType::Msg))?;
/// let listener = Listener::bind(&domain, None)?;
/// let connecting = Endpoint::connect(&domain, listener.address());
/// let (client, server) = tokio::try_join!(connecting, listener.accept())?;
///
/// client.send(Message::new(b"hello".to_vec())).await?;
/// assert_eq!(server.recv(Receive::pooled(64)).await?.bytes(), b"hello");
/// # Ok(()) }
/// ```
pub struct Listener {
    listener: Arc<dyn crate::Listener>,
    events: Events,
    domain: Arc<dyn Domain>,
}

impl Listener {
    /// Listens at `address`, or at a fresh one.
    pub fn bind(domain: &Arc<dyn Domain>, address: Option<&Address>) -> Result<Self> {
        let queue = domain.event_queue()?;
        let events = Events::new(&queue)?;
        Ok(Self { listener: domain.listen(address, &queue)?, events, domain: domain.clone() })
    }

    /// Where peers connect.
    pub fn address(&self) -> &Address {
        self.listener.address()
    }

    /// Accepts the next peer that is still waiting. This is cancel safe.
    pub async fn accept(&self) -> Result<Endpoint> {
        loop {
            match Endpoint::builder(&self.domain).accept(self.request().await?) {
                Err(Error::PeerGone { .. }) => {}
                accepted => return accepted,
            }
        }
    }

    /// The next request, to [reject](ConnectRequest::reject) or to
    /// [accept](super::EndpointBuilder::accept). This is cancel safe.
    pub async fn request(&self) -> Result<ConnectRequest> {
        loop {
            if let EventKind::ConnectRequest(request) = self.events.next_shared().await?.kind {
                return Ok(request);
            }
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(self.address()).finish()
    }
}
