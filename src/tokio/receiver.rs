//! A stream of messages.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tokio::task::coop;

use super::Endpoint;
use super::ledger::OpId;
use super::terms::Terms;
use crate::{Completion, Destination, Error, Failure, Receive, Result};

/// The messages that pass one filter, each sender's in the order sent. See [`Endpoint::receiver`].
///
/// It owns its posted receives and keeps finished ones, so dropping its [`next`](Self::next), as
/// `select!` and `timeout` do, loses nothing. If the receiver itself is dropped, the messages that
/// it had not yielded [go back to the endpoint](Endpoint#dropping-a-future).
///
/// The stream goes on after a truncated message, or the death of one sender among many. It waits while
/// the pool is full. It ends after any other error, such as the death of the peer that it names or is connected
/// to, and with no error when the endpoint is closed.
///
/// A sender that stalls in mid-message holds up no other.
///
/// ```
/// # use selvedge::tokio::Endpoint;
/// # use selvedge::{Hints, Message, Receive};
/// use std::time::Duration;
/// use tokio::time::timeout;
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// # let domain = selvedge::open(&Hints::new())?;
/// # let (alice, bob) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_bob = alice.peers().insert(bob.address())?;
/// let mut news = bob.receiver(Receive::pooled(4096).tag(7), 16)?;
/// assert!(timeout(Duration::from_millis(1), news.next()).await.is_err());
///
/// alice.send(Message::new(b"late".to_vec()).to(to_bob).tag(7)).await?;
/// assert_eq!(news.next().await.unwrap()?.bytes(), b"late");
/// # Ok(()) }
/// ```
pub struct Receiver {
    endpoint: Endpoint,
    terms: Terms,
    has_many_senders: bool,
    /// `None` once the stream has ended.
    feed: Option<OpId>,
}

impl Receiver {
    pub(super) fn new(endpoint: &Endpoint, like: Receive, depth: usize) -> Result<Self> {
        let (Destination::Pooled(cap), 1..) = (&like.destination, depth) else {
            return Err(Error::invalid(
                "a receiver needs Receive::pooled and a depth of 1 or more",
            ));
        };
        let terms = Terms::of(&like)?;
        let feed = endpoint.shared().start(|ledger| ledger.open_feed(like.filter, *cap, depth));
        let has_many_senders = like.filter.source.is_none() && !endpoint.is_connection();
        Ok(Self { endpoint: endpoint.clone(), terms, has_many_senders, feed: Some(feed) })
    }

    /// The next message, or `None` once the stream has ended. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Completion, Failure>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    fn end(&mut self) {
        if let Some(feed) = self.feed.take() {
            self.endpoint.shared().with(|ledger| ledger.close_feed(feed));
        }
    }
}

impl Stream for Receiver {
    type Item = Result<Completion, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(feed) = self.feed else { return Poll::Ready(None) };
        let budget = ready!(coop::poll_proceed(cx));
        let entry = ready!(self.endpoint.shared().with(|ledger| {
            if ledger.top_up(feed) {
                ledger.read_early();
            }
            ledger.poll_feed(feed, cx.waker())
        }));
        budget.made_progress();
        match entry.error() {
            None | Some(Error::Truncated { .. } | Error::PoolExhausted { .. }) => {}
            Some(Error::PeerGone { .. }) if self.has_many_senders => {}
            Some(Error::Cancelled | Error::Closed) => {
                self.end();
                return Poll::Ready(None);
            }
            Some(_) => self.end(),
        }
        Poll::Ready(Some(self.terms.apply(entry, None)))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
