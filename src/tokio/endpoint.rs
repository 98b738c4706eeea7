//! The handle whose operations are futures.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::driver::Shared;
use super::ledger::{Ledger, OpId};
use super::request::Request;
use super::terms::Terms;
use super::{Completions, EndpointBuilder, Receiver};
use crate::{
    Address, AddressVector, Atomic, Buffer, Claim, Completion, Domain, Error, Failure, Message,
    Peek, PeerId, Receive, Result, Rma, Statistics,
};

/// An [endpoint](crate::Endpoint) whose operations are futures. Clones share it.
///
/// An operation starts when its future is first polled. If a limit is reached it waits for room,
/// behind earlier posts to the same peer, and never fails with *would block*. A failure is a
/// [`Failure`], which gives the buffer back. `silent`, `unreported` and `more` have no effect: posts that wait for the
/// network leave together, once every task that is ready has run.
///
/// # Dropping a future
///
/// A **receive** is cancelled. If it has a message, that goes to the oldest receive or [`Receiver`]
/// that wants it, waiting or yet to come, and ahead of later ones that they hold. So no message is
/// lost or overtaken. One that was too long for the dropped receive stays truncated, and one that it
/// picked out by its tag stays ahead of those that it passed.
///
/// A message that has begun to fill the receive's own buffer goes on doing so, and those that the
/// receive would have taken next wait for it. Where senders may stall, use [pooled](Receive::pooled)
/// receives.
///
/// A **send, inject, RMA or atomic** that still waits for room never happens. One that was posted goes on,
/// and if it fails, that shows in [`completions`](Self::completions).
///
/// # Closing
///
/// One task serves the endpoint, in the runtime where it was made. Both end on
/// [`close`](Self::close), when that runtime shuts down, or when the last clone and stream are
/// dropped. In the last two cases, posts in flight get up to a minute while their peer lives. They
/// are waited for on another thread, which the runtime's end waits for in turn, and the address stays
/// in use until then.
#[derive(Clone)]
pub struct Endpoint(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    runtime: Handle,
    /// If it is connected, the other end's private data.
    connection: Option<Vec<u8>>,
}

impl Endpoint {
    /// Opens a connectionless endpoint at a fresh address.
    pub fn open(domain: &Arc<dyn Domain>) -> Result<Self> {
        Self::builder(domain).open()
    }

    /// Opens a connectionless endpoint at `address`.
    pub fn bind(domain: &Arc<dyn Domain>, address: &Address) -> Result<Self> {
        Self::builder(domain).options(|options| options.address(address.clone())).open()
    }

    /// Connects to the [`Listener`](super::Listener) at `address`.
    pub async fn connect(domain: &Arc<dyn Domain>, address: &Address) -> Result<Self> {
        Ok(Self::builder(domain).connect(address).await?)
    }

    /// Starts on an endpoint with other than the defaults.
    pub fn builder(domain: &Arc<dyn Domain>) -> EndpointBuilder<'_> {
        EndpointBuilder::new(domain)
    }

    /// Where peers reach it.
    pub fn address(&self) -> &Address {
        self.shared().endpoint.address()
    }

    /// The address vector that names its peers.
    pub fn peers(&self) -> &Arc<dyn AddressVector> {
        self.shared().endpoint.peers()
    }

    /// What the other end of a connection sent with its request or its answer.
    pub fn private_data(&self) -> &[u8] {
        self.0.connection.as_deref().unwrap_or_default()
    }

    /// [How it reaches a peer](crate::Endpoint::path).
    pub fn path(&self, peer: impl Into<Option<PeerId>>) -> Result<Option<crate::Path>> {
        self.shared().endpoint.path(peer.into())
    }

    /// Its counts so far.
    pub fn statistics(&self) -> Result<Statistics> {
        self.shared().endpoint.statistics()
    }

    /// [Those of each peer](crate::Endpoint::peer_statistics).
    pub fn peer_statistics(&self) -> Result<Vec<(Address, Statistics)>> {
        self.shared().endpoint.peer_statistics()
    }

    /// [Whom to answer](crate::Endpoint::insert_sender). An unknown sender is forgotten again when it leaves.
    pub fn insert_sender(&self, entry: &Completion) -> Result<Option<PeerId>> {
        self.shared().endpoint.insert_sender(entry)
    }

    /// Sends a message, and gives its buffer back. One longer than
    /// [`max_eager`](crate::Limits::max_eager) ends only after the peer has received it.
    pub async fn send(&self, message: Message) -> Result<Buffer, Failure> {
        self.transfer(Request::Send(message)).await
    }

    /// Sends a copy of a message of up to [`max_inject`](crate::Limits::max_inject) bytes. It ends as a send does.
    pub async fn inject(&self, message: Message<&[u8]>) -> Result<()> {
        let id = self.shared().start(|ledger| ledger.start_copy(message));
        self.shared().finish(id, Ledger::abandon).await.0.error().cloned().map_or(Ok(()), Err)
    }

    /// Receives one message, into the receive's buffer or a pooled one. This is
    /// [cancel safe](Self#dropping-a-future).
    pub async fn recv(&self, receive: Receive) -> Result<Completion, Failure> {
        self.recv_else(receive, Ledger::abandon).await
    }

    /// Like [`recv`](Self::recv), for a message that nobody else will want, such as the reply to one request. If the future
    /// is dropped, the receive stays posted and throws its message away. So that neither waits here for ever, nor holds its sender's buffer.
    ///
    /// Up to half of [`recv_depth`](crate::EndpointOptions::recv_depth) may wait like that. Past it, the oldest is cancelled.
    pub async fn recv_or_discard(&self, receive: Receive) -> Result<Completion, Failure> {
        self.recv_else(receive, Ledger::discard).await
    }

    async fn recv_else(
        &self,
        receive: Receive,
        abandon: fn(&mut Ledger, OpId),
    ) -> Result<Completion, Failure> {
        let terms = match Terms::of(&receive) {
            Ok(terms) => terms,
            Err(error) => return Err(Failure::new(error, receive.into_buffer())),
        };
        let id = self.shared().start(|ledger| ledger.start(Request::Recv(receive)));
        let (entry, own_buffer) = self.shared().finish(id, abandon).await;
        terms.apply(entry, own_buffer).into_result()
    }

    /// Posts a [multi-receive](Receive::multi), and streams its messages up to the last. Dropping the stream loses none.
    pub fn recv_multi(&self, receive: Receive) -> Result<Receiver, Failure> {
        Receiver::multi(self, receive)
    }

    /// Waits for a message that no receive has taken, and describes it. This is cancel safe: a
    /// [claim](Peek::claim) is made only as the future ends.
    pub async fn peek(&self, peek: Peek) -> Result<Completion> {
        let mut standing = peek;
        standing.claim = false;
        loop {
            let look = |ledger: &mut Ledger| {
                Ok::<_, Error>(
                    ledger.peek(peek)?.ok_or_else(|| ledger.start(Request::Peek(standing))),
                )
            };
            let id = match self.shared().start(look)? {
                Ok(found) => return Ok(found),
                Err(waiting) => waiting,
            };
            match self.shared().finish(id, Ledger::abandon).await.0.error() {
                None | Some(Error::Cancelled) => {}
                Some(error) => return Err(error.clone()),
            }
        }
    }

    /// Throws a claimed message away. Its send succeeds.
    pub fn discard(&self, claim: Claim) -> Result<()> {
        self.shared().with(|ledger| ledger.discard_claimed(claim))
    }

    /// A stream of messages, which from now on keeps up to `depth` receives like this one posted
    /// or finished. The receive must be [pooled](Receive::pooled).
    pub fn receiver(&self, like: Receive, depth: usize) -> Result<Receiver> {
        Receiver::new(self, like, depth)
    }

    /// Fills the buffer from a peer's region, and gives it back.
    ///
    /// ```
    /// # use selvedge::tokio::Endpoint;
    /// # use selvedge::{Access, Hints, Memory, Rma};
    /// # #[tokio::main] async fn main() -> selvedge::Result<()> {
    /// # let domain = selvedge::open(&Hints::new())?;
    /// # let (alice, bob) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
    /// # let to_bob = alice.peers().insert(bob.address())?;
    /// let region = domain.register(Memory::new(4096)?, Access::READ | Access::WRITE)?;
    /// alice.write(Rma::new(b"hello".to_vec(), region.token().at(0)).to(to_bob)).await?;
    /// let read = alice.read(Rma::new(vec![0; 4], region.token().at(1)).to(to_bob)).await?;
    /// assert_eq!(&read[..], b"ello");
    /// # Ok(()) }
    /// ```
    pub async fn read(&self, rma: Rma) -> Result<Buffer, Failure> {
        self.transfer(Request::Read(rma)).await
    }

    /// Writes the buffer to a peer's region, and gives it back once the bytes are there.
    pub async fn write(&self, rma: Rma) -> Result<Buffer, Failure> {
        self.transfer(Request::Write(rma)).await
    }

    /// Updates elements of a peer's region. Returns the old values, or an empty buffer if it does
    /// not [fetch](Atomic::fetch).
    ///
    /// ```
    /// # use selvedge::tokio::Endpoint;
    /// # use selvedge::{Access, Atomic, AtomicOp, Hints, Memory};
    /// # #[tokio::main] async fn main() -> selvedge::Result<()> {
    /// # let domain = selvedge::open(&Hints::new())?;
    /// # let (alice, bob) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
    /// # let to_bob = alice.peers().insert(bob.address())?;
    /// let region = domain.register(Memory::new(8)?, Access::READ | Access::WRITE)?;
    /// let add = || Atomic::new(AtomicOp::Sum, &[5u64], region.token().at(0)).to(to_bob);
    /// alice.atomic(add()).await?;
    /// assert_eq!(alice.atomic(add().fetch(vec![0; 8])).await?[..], 5u64.to_ne_bytes());
    /// # Ok(()) }
    /// ```
    pub async fn atomic(&self, atomic: Atomic) -> Result<Buffer, Failure> {
        self.transfer(Request::Atomic(atomic)).await
    }

    /// The entries that no future waits for: peers' writes with [data](Rma::data), failures of
    /// sends, RMA and atomics whose futures were dropped, and reports of
    /// [undelivered](Error::Undelivered) messages. It ends when the endpoint is closed.
    ///
    /// While such a stream exists none is lost: with [`queue_size`](EndpointBuilder::queue_size) of them
    /// unread, the whole endpoint waits. While none exists, only that many of the newest are kept, and
    /// each failure is logged at `warn`. Several streams share the entries between them.
    ///
    /// ```
    /// # use selvedge::tokio::Endpoint;
    /// # use selvedge::{Access, Hints, Memory, Rma};
    /// # #[tokio::main] async fn main() -> selvedge::Result<()> {
    /// # let domain = selvedge::open(&Hints::new())?;
    /// # let (alice, bob) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
    /// # let to_bob = alice.peers().insert(bob.address())?;
    /// let region = domain.register(Memory::new(4096)?, Access::WRITE)?;
    /// let mut writes = bob.completions();
    /// alice.write(Rma::new(vec![1; 100], region.token().at(0)).to(to_bob).data(42)).await?;
    /// assert_eq!(writes.next().await.unwrap()?.data(), Some(42));
    /// # Ok(()) }
    /// ```
    pub fn completions(&self) -> Completions {
        Completions::of(self)
    }

    /// Waits up to `timeout` for posts in flight, and ends all other operations, on every clone.
    /// Returns [`Error::TimedOut`] if a post was cut short. Once polled, it goes on if dropped.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use selvedge::tokio::{Endpoint, Listener};
    /// # use selvedge::{EndpointType, Error, Hints};
    /// # #[tokio::main] async fn main() -> selvedge::Result<()> {
    /// # let domain = selvedge::open(&Hints::new().endpoint_type(EndpointType::Msg))?;
    /// # let listener = Listener::bind(&domain, None)?;
    /// # let connecting = Endpoint::connect(&domain, listener.address());
    /// # let (client, server) = tokio::try_join!(connecting, listener.accept())?;
    /// client.close(Duration::from_secs(5)).await?;
    /// assert_eq!(client.closed().await, Error::Closed);
    /// assert!(matches!(server.closed().await, Error::PeerGone { .. }));
    /// # Ok(()) }
    /// ```
    pub async fn close(&self, timeout: Duration) -> Result<()> {
        let shared = self.0.shared.clone();
        let closing = self.0.runtime.spawn_blocking(move || shared.close(timeout));
        closing.await.unwrap_or(Err(Error::Closed))
    }

    /// Waits until it is closed or its connection ends, and says why. Messages that came before a
    /// connection's end can still be received.
    pub async fn closed(&self) -> Error {
        let mut ending = self.shared().ending.subscribe();
        let cause = ending.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or(Error::Closed)
    }

    async fn transfer(&self, request: Request) -> Result<Buffer, Failure> {
        let (entry, _) = self.shared().perform(request).await;
        Ok(entry.into_result()?.take_buffer().unwrap_or_else(|| Buffer::zeroed(0)))
    }

    pub(super) fn new(shared: Arc<Shared>, runtime: Handle, connection: Option<Vec<u8>>) -> Self {
        Self(Arc::new(Owner { shared, runtime, connection }))
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(super) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    pub(super) fn is_connection(&self) -> bool {
        self.0.connection.is_some()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.close_unasked(|close| drop(self.runtime.spawn_blocking(close)));
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(self.address()).finish()
    }
}
