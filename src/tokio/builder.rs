//! Makes endpoints: opened, connected or accepted.

use std::fmt;
use std::sync::Arc;

use super::closers::Closers;
use super::driver::{Driver, Shared};
use super::ledger::Ledger;
use super::watched::{Watched, current_runtime};
use super::{Endpoint, Events};
use crate::{
    Address, ConnectRequest, Domain, EndpointOptions, EndpointType, Error, EventKind, EventQueue,
    Result,
};

type Adjust<'a> = Box<dyn FnOnce(EndpointOptions) -> EndpointOptions + Send + 'a>;

/// Makes an [`Endpoint`] with other than the defaults.
///
/// ```
/// use selvedge::tokio::{Endpoint, Listener};
/// use selvedge::{EndpointType, Hints};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new().endpoint_type(EndpointType::Msg))?;
/// let listener = Listener::bind(&domain, None)?;
/// let serve = async {
///     let request = listener.request().await?;
///     assert_eq!(request.private_data(), b"version 2");
///     Endpoint::builder(&domain).private_data(b"welcome").accept(request)
/// };
/// let connect = Endpoint::builder(&domain)
///     .queue_size(256)
///     .options(|options| options.send_depth(64))
///     .private_data(b"version 2")
///     .connect(listener.address());
///
/// let (_server, client) = tokio::join!(serve, connect);
/// assert_eq!(client?.private_data(), b"welcome");
/// # Ok(()) }
/// ```
#[must_use]
pub struct EndpointBuilder<'a> {
    domain: &'a Arc<dyn Domain>,
    queue_size: usize,
    private_data: &'a [u8],
    adjust: Adjust<'a>,
}

impl<'a> EndpointBuilder<'a> {
    pub(super) fn new(domain: &'a Arc<dyn Domain>) -> Self {
        Self { domain, queue_size: 4096, private_data: &[], adjust: Box::new(|options| options) }
    }

    /// Changes the endpoint's options, such as its address, type, depths or event queue. Its
    /// completion queue can't be replaced, nor can a connection's event queue.
    pub fn options(
        self,
        change: impl FnOnce(EndpointOptions) -> EndpointOptions + Send + 'a,
    ) -> Self {
        let earlier = self.adjust;
        Self { adjust: Box::new(|options| change(earlier(options))), ..self }
    }

    /// Sets the size of its completion queue, and of [`Endpoint::completions`]; 4096 by default.
    pub fn queue_size(self, queue_size: usize) -> Self {
        Self { queue_size, ..self }
    }

    /// Sets what [`connect`](Self::connect) or [`accept`](Self::accept) tells the other end.
    pub fn private_data(self, private_data: &'a [u8]) -> Self {
        Self { private_data, ..self }
    }

    /// Opens a connectionless endpoint.
    pub fn open(self) -> Result<Endpoint> {
        self.make(None)?.start(None, Vec::new())
    }

    /// Connects to the listener at `address`. Dropping the future gives the attempt up.
    pub async fn connect(self, address: &Address) -> Result<Endpoint, ConnectError> {
        let (queue, private_data) = (self.domain.event_queue()?, self.private_data);
        let mut events = Events::new(&queue)?;
        let parts = self.make(Some(&queue))?;
        parts.shared.endpoint.connect(address, private_data)?;
        loop {
            match events.next().await.unwrap_or(Err(Error::Closed))?.kind {
                EventKind::Connected { private_data, .. } => {
                    return Ok(parts.start(Some(events), private_data)?);
                }
                EventKind::Rejected { private_data, .. } => {
                    let error = Error::peer_gone(address.clone(), crate::Cause::REJECTED);
                    return Err(ConnectError { error, rejection: Some(private_data) });
                }
                EventKind::ConnectFailed(error) | EventKind::Shutdown(error) => {
                    return Err(error.into());
                }
                _ => {}
            }
        }
    }

    /// Becomes the other end of a request. On an error the request is rejected.
    pub fn accept(self, request: ConnectRequest) -> Result<Endpoint> {
        let (queue, private_data) = (self.domain.event_queue()?, self.private_data);
        let (events, heard) = (Events::new(&queue)?, request.private_data().to_vec());
        let parts = self.make(Some(&queue))?;
        parts.shared.endpoint.accept(request, private_data)?;
        parts.start(Some(events), heard)
    }

    /// Only a connection has `events`.
    fn make(self, events: Option<&Arc<dyn EventQueue>>) -> Result<Parts> {
        let queue = self.domain.completion_queue(self.queue_size)?;
        let completions = Watched::new(&*queue)?;
        let mut options = (self.adjust)(EndpointOptions::new(&queue)).room_entries();
        if [options.send_queue.id(), options.recv_queue.id()] != [queue.id(); 2] {
            return Err(Error::invalid(
                "a tokio endpoint has a completion queue of its own; use EndpointBuilder::queue_size",
            ));
        }
        let kind = options.endpoint_type.unwrap_or(self.domain.info().endpoint_type);
        match events {
            Some(_) if options.events.is_some() => {
                return Err(Error::invalid(
                    "a tokio connection has an event queue of its own; use Endpoint::closed",
                ));
            }
            Some(events) => options = options.endpoint_type(EndpointType::Msg).events(events),
            None if kind == EndpointType::Msg => {
                return Err(Error::invalid("a msg endpoint is made by connect or accept"));
            }
            None => {}
        }
        let recv_depth = options.recv_depth;
        let shared = Shared::new(Ledger::new(
            self.domain.endpoint(options)?,
            queue,
            self.queue_size,
            recv_depth,
        ));
        Ok(Parts { shared: Arc::new(shared), completions })
    }
}

impl fmt::Debug for EndpointBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointBuilder")
            .field("queue_size", &self.queue_size)
            .finish_non_exhaustive()
    }
}

/// An endpoint that has no task yet.
struct Parts {
    shared: Arc<Shared>,
    completions: Watched,
}

impl Parts {
    fn start(self, events: Option<Events>, private_data: Vec<u8>) -> Result<Endpoint> {
        let (Self { shared, completions }, runtime) = (self, current_runtime()?);
        let connection = events.is_some().then_some(private_data);
        let closers = Closers::of(&runtime);
        runtime.spawn(Driver { shared: shared.clone(), completions, events, closers }.run());
        Ok(Endpoint::new(shared, runtime, connection))
    }
}

/// Why [`EndpointBuilder::connect`] failed. `?` turns it into an [`Error`].
///
/// ```
/// # use selvedge::tokio::{Endpoint, Listener};
/// # use selvedge::{EndpointType, Hints};
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// # let domain = selvedge::open(&Hints::new().endpoint_type(EndpointType::Msg))?;
/// let listener = Listener::bind(&domain, None)?;
/// let refuse = async { listener.request().await?.reject(b"busy") };
/// let (_, client) = tokio::join!(refuse, Endpoint::builder(&domain).connect(listener.address()));
/// assert_eq!(client.unwrap_err().rejection.unwrap(), b"busy");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectError {
    /// Why.
    pub error: Error,
    /// If the listener said no, what it sent with its answer.
    pub rejection: Option<Vec<u8>>,
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for ConnectError {}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, rejection: None }
    }
}

impl From<ConnectError> for Error {
    fn from(failed: ConnectError) -> Self {
        failed.error
    }
}
