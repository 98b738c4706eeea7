//! A stream of messages.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::Endpoint;
use super::ledger::OpId;
use super::request::Request;
use super::terms::Terms;
use crate::{Completion, Destination, Error, Failure, Filter, Receive, Result};

/// The messages that pass one filter, in the order they matched. See [`Endpoint::receiver`].
///
/// It owns its posted receives and keeps finished ones, so dropping its [`next`](Self::next), as
/// `select!` and `timeout` do, loses nothing. If the receiver itself is dropped, the messages that
/// it had not yielded [go back to the endpoint](Endpoint#dropping-a-future).
///
/// The stream goes on after a truncated message, a full pool, or the death of one sender among
/// many. It ends after any other error, such as the death of the peer that it names or is connected
/// to, and with no error when the endpoint is closed.
///
/// A long message holds up those that matched after it, even other senders'. Where one stalled peer
/// must not delay the rest, give each peer a receiver, or call [`Endpoint::recv`] with a time-out.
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
    filter: Filter,
    cap: usize,
    terms: Terms,
    /// Zero once the stream has ended.
    depth: usize,
    receives: VecDeque<OpId>,
}

impl Receiver {
    pub(super) fn new(endpoint: &Endpoint, like: Receive, depth: usize) -> Result<Self> {
        let (Destination::Pooled(cap), 1..) = (&like.destination, depth) else {
            return Err(Error::invalid(
                "a receiver needs Receive::pooled and a depth of 1 or more",
            ));
        };
        let (endpoint, terms, receives) = (endpoint.clone(), Terms::of(&like)?, VecDeque::new());
        let mut receiver =
            Self { endpoint, filter: like.filter, cap: *cap, terms, depth, receives };
        receiver.top_up();
        Ok(receiver)
    }

    /// The next message, or `None` once the stream has ended. This is cancel safe.
    pub async fn next(&mut self) -> Option<Result<Completion, Failure>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    fn top_up(&mut self) {
        if self.receives.len() >= self.depth {
            return;
        }
        self.endpoint.shared().start(|ledger| {
            while self.receives.len() < self.depth {
                let mut receive = Receive::pooled(self.cap);
                receive.filter = self.filter;
                self.receives.push_back(ledger.start(Request::Recv(receive)));
            }
        });
    }

    /// One message that finds the pool full fails every posted receive. Once is enough to say so.
    fn skip_repeats_of(&mut self, error: &Error) {
        self.endpoint.shared().with(|ledger| {
            while let Some(id) = self.receives.pop_front_if(|id| ledger.error(*id) == Some(error)) {
                ledger.abandon(&[id]);
            }
        });
    }

    fn end(&mut self) {
        self.depth = 0;
        let receives = Vec::from(std::mem::take(&mut self.receives));
        self.endpoint.shared().with(|ledger| ledger.abandon(&receives));
    }

    fn has_many_senders(&self) -> bool {
        self.filter.source.is_none() && !self.endpoint.is_connection()
    }
}

impl Stream for Receiver {
    type Item = Result<Completion, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.top_up();
        let Some(&oldest) = self.receives.front() else { return Poll::Ready(None) };
        let (entry, own_buffer) = ready!(self.endpoint.shared().poll(oldest, cx));
        self.receives.pop_front();
        match entry.error() {
            None | Some(Error::Truncated { .. }) => {}
            Some(Error::PeerGone { .. }) if self.has_many_senders() => {}
            Some(error @ Error::PoolExhausted { .. }) => self.skip_repeats_of(error),
            Some(Error::Cancelled | Error::Closed) => {
                self.end();
                return Poll::Ready(None);
            }
            Some(_) => self.end(),
        }
        Poll::Ready(Some(self.terms.apply(entry, own_buffer)))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("filter", &self.filter).finish_non_exhaustive()
    }
}
