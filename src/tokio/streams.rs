//! Queues as streams.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tokio::sync::Mutex;
use tokio::task::coop;

use super::Endpoint;
use super::watched::Watched;
use crate::{Completion, CompletionQueue, Event, EventQueue, Result};

/// A stream of completions: those of a plain queue, or [an endpoint's](Endpoint::completions).
///
/// It takes one entry at a time, so dropping it, or its `next()`, loses none. A failed operation
/// is an entry like any other. An `Err` says that the queue can't be read, and ends the stream.
///
/// ```
/// use selvedge::tokio::Completions;
/// use selvedge::{EndpointOptions, Hints, Message, Receive};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new())?;
/// let queue = domain.completion_queue(1024)?;
/// let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
/// let mut completions = Completions::new(&queue)?;
///
/// let itself = endpoint.peers().insert(endpoint.address())?;
/// endpoint.recv(Receive::pooled(64).context(7))?;
/// endpoint.inject(Message::borrowed(b"hello").to(itself))?;
///
/// let entry = completions.next().await.unwrap()?;
/// assert_eq!((entry.context(), entry.bytes()), (7, &b"hello"[..]));
/// # Ok(()) }
/// ```
pub struct Completions(Source);

enum Source {
    Queue { watched: Watched, queue: Arc<dyn CompletionQueue>, one: Vec<Completion> },
    Inbox { endpoint: Endpoint, reader: usize },
    Broken,
}

impl Completions {
    /// Streams the entries of `queue`, which can have one stream at a time.
    pub fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self> {
        let watched = Watched::new(&**queue)?;
        Ok(Self(Source::Queue { watched, queue: queue.clone(), one: Vec::new() }))
    }

    pub(super) fn of(endpoint: &Endpoint) -> Self {
        let reader = endpoint.shared().with(|ledger| ledger.inbox.add_reader());
        Self(Source::Inbox { endpoint: endpoint.clone(), reader })
    }

    /// The next entry. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Completion>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }
}

impl Stream for Completions {
    type Item = Result<Completion>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match &mut self.0 {
            Source::Queue { watched, queue, one } => {
                let entry = ready!(watched.poll_read(cx, || queue.read(one, 1).map(|_| one.pop())));
                if entry.is_err() {
                    self.0 = Source::Broken;
                }
                Poll::Ready(Some(entry))
            }
            Source::Inbox { endpoint, reader } => {
                let budget = ready!(coop::poll_proceed(cx));
                let entry = ready!(endpoint.shared().with(|ledger| {
                    if ledger.inbox.holds_back() {
                        ledger.wake_driver();
                    }
                    match ledger.inbox.pop(*reader, cx.waker()) {
                        None if !ledger.closed => Poll::Pending,
                        entry => Poll::Ready(entry),
                    }
                }));
                budget.made_progress();
                Poll::Ready(entry.map(Ok))
            }
            Source::Broken => Poll::Ready(None),
        }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        if let Source::Inbox { endpoint, reader } = &self.0 {
            endpoint.shared().with(|ledger| {
                ledger.inbox.remove_reader(*reader);
                ledger.wake_driver();
            });
        }
    }
}

impl fmt::Debug for Completions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").finish_non_exhaustive()
    }
}

/// A stream of an event queue's events. It behaves as [`Completions`] does.
///
/// ```
/// use selvedge::tokio::{Endpoint, Events};
/// use selvedge::{EventKind, Hints, Message, Receive};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new())?;
/// let queue = domain.event_queue()?;
/// let server = Endpoint::builder(&domain).options(|options| options.events(&queue)).open()?;
/// let mut events = Events::new(&queue)?;
///
/// let client = Endpoint::open(&domain)?;
/// client.send(Message::new(vec![1]).to(client.peers().insert(server.address())?)).await?;
/// server.recv(Receive::pooled(1)).await?;
/// drop(client);
///
/// assert!(matches!(events.next().await.unwrap()?.kind, EventKind::PeerLeft { .. }));
/// # Ok(()) }
/// ```
pub struct Events {
    watched: Watched,
    queue: Arc<dyn EventQueue>,
    broken: bool,
    /// Held by the one of several tasks that waits on the queue.
    turn: Mutex<()>,
}

impl Events {
    /// Streams the events of `queue`, which can have one stream at a time.
    pub fn new(queue: &Arc<dyn EventQueue>) -> Result<Self> {
        Ok(Self {
            watched: Watched::new(&**queue)?,
            queue: queue.clone(),
            broken: false,
            turn: Mutex::new(()),
        })
    }

    /// The next event. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        poll_fn(|cx| self.poll(cx)).await
    }

    /// The next event, for one of any number of tasks.
    pub(super) async fn next_shared(&self) -> Result<Event> {
        let _turn = self.turn.lock().await;
        poll_fn(|cx| self.watched.poll_read(cx, || self.queue.read())).await
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        if self.broken {
            return Poll::Ready(None);
        }
        let event = ready!(self.watched.poll_read(cx, || self.queue.read()));
        self.broken = event.is_err();
        Poll::Ready(Some(event))
    }
}

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
