//! A stream of messages.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tokio::task::coop;

use super::Endpoint;
use super::ledger::{Ledger, OpId};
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
    is_multi: bool,
    /// `None` once the stream has ended.
    feed: Option<OpId>,
}

impl Receiver {
    pub(super) fn new(endpoint: &Endpoint, like: Receive, depth: usize) -> Result<Self> {
        let (Destination::Pooled(cap), None, 1..) = (&like.destination, like.claim, depth) else {
            return Err(Error::invalid(
                "a receiver needs Receive::pooled and a depth of 1 or more",
            ));
        };
        Self::open(endpoint, &like, |ledger| ledger.open_feed(like.filter, *cap, depth))
    }

    pub(super) fn multi(endpoint: &Endpoint, receive: Receive) -> Result<Self, Failure> {
        let (Destination::Multi(..), None) = (&receive.destination, receive.claim) else {
            return Err(Failure::new(
                Error::invalid("recv_multi needs Receive::multi"),
                receive.into_buffer(),
            ));
        };
        let mut like = Receive::pooled(usize::MAX).context(receive.context);
        like.filter = receive.filter;
        let mut this = Self::open(endpoint, &like, |ledger| ledger.open_multi(receive))
            .map_err(|error| Failure::new(error, None))?;
        this.is_multi = true;
        Ok(this)
    }

    fn open(
        endpoint: &Endpoint,
        like: &Receive,
        open_feed: impl FnOnce(&mut Ledger) -> OpId,
    ) -> Result<Self> {
        let (terms, has_many_senders) =
            (Terms::of(like)?, like.filter.source.is_none() && !endpoint.is_connection());
        let feed = Some(endpoint.shared().start(open_feed));
        Ok(Self { endpoint: endpoint.clone(), terms, has_many_senders, is_multi: false, feed })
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

    /// The next entry, whether or not it succeeded.
    pub(super) fn poll_entry(&mut self, cx: &mut Context<'_>) -> Poll<Option<Completion>> {
        let Some(feed) = self.feed else { return Poll::Ready(None) };
        let budget = ready!(coop::poll_proceed(cx));
        let (entry, is_spent) = ready!(self.endpoint.shared().with(|ledger| {
            if ledger.top_up(feed) {
                ledger.read_early();
            }
            ledger
                .poll_feed(feed, cx.waker())
                .map(|entry| (entry, self.is_multi && ledger.is_spent(feed)))
        }));
        budget.made_progress();
        match entry.error() {
            Some(Error::Cancelled | Error::Closed) => {
                self.end();
                return Poll::Ready(None);
            }
            _ if is_spent => self.end(),
            None | Some(Error::Truncated { .. } | Error::PoolExhausted { .. }) => {}
            Some(Error::PeerGone { .. }) if self.has_many_senders => {}
            Some(_) => self.end(),
        }
        Poll::Ready(Some(
            self.terms
                .apply(entry, None)
                .with_multi(self.is_multi)
                .with_last(!self.is_multi || is_spent),
        ))
    }
}

impl Stream for Receiver {
    type Item = Result<Completion, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_entry(cx).map(|entry| entry.map(Completion::into_result))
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
