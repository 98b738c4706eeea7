use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::provider::ElementUpdate;
use crate::{
    Address, AddressVector, Atomic, AtomicOp, Claim, Completion, ConnectRequest, Counted, Counter,
    Element, Error, Failure, Message, ObjectId, Path, Peek, PeerId, Receive, Remote, Result, Rma,
    Statistics,
};

/// Sends and receives messages, and reaches peers' memory.
///
/// A post takes its buffer. If it is refused, the buffer comes back at once. If it is accepted,
/// it ends in exactly one [`Completion`], which gives the buffer back.
///
/// On reliable endpoints, messages from one sender match in the order sent, and receives match
/// in the order posted.
///
/// Dropping the last handle closes the endpoint. Sends get a second to finish. Injects and silent posts, which
/// have no entry to wait for, get up to a minute while their peer lives.
///
/// Safe code can't touch a buffer in flight. It can once the completion has given it back:
///
/// ```
/// # use selvedge_core::*;
/// # fn f(endpoint: &dyn Endpoint, queue: &dyn CompletionQueue, mut buffer: Buffer) -> Result<()> {
/// endpoint.recv(Receive::new(buffer))?;
/// buffer = queue.next(None)?.unwrap().take_buffer().unwrap();
/// buffer[0] = 1;
/// # Ok(()) }
/// ```
///
/// But not before:
///
/// ```compile_fail,E0382
/// # use selvedge_core::*;
/// # fn f(endpoint: &dyn Endpoint, mut buffer: Buffer) -> Result<()> {
/// endpoint.recv(Receive::new(buffer))?;
/// buffer[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor through a slice taken earlier:
///
/// ```compile_fail,E0505
/// # use selvedge_core::*;
/// # fn f(endpoint: &dyn Endpoint, mut buffer: Buffer) -> Result<()> {
/// let bytes = &mut buffer[..];
/// endpoint.send(Message::new(buffer))?;
/// bytes[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor through a buffer that sends share:
///
/// ```compile_fail,E0594
/// # use selvedge_core::*;
/// # fn f(endpoint: &dyn Endpoint, mut shared: SharedBuffer) -> Result<()> {
/// endpoint.send(Message::new(shared.view()))?;
/// shared[0] = 1;
/// # Ok(()) }
/// ```
pub trait Endpoint: Send + Sync {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// Where peers reach it.
    fn address(&self) -> &Address;

    /// The address vector that names its peers.
    fn peers(&self) -> &Arc<dyn AddressVector>;

    /// Sends a message. By default, one that has completed survives the sender's exit.
    ///
    /// # Errors
    /// Any post can be refused with these, and the others say what they add:
    /// - [`Error::WouldBlock`]: read the queue, and post it again.
    /// - [`Error::UnknownPeer`] or [`Error::NotConnected`]: there is nobody to post to.
    /// - [`Error::PeerGone`]: the connection has ended.
    /// - [`Error::Closed`], [`Error::Forked`], or [`Error::Invalid`] for options that make no sense.
    /// - [`Error::Os`]: a new link needs an fd or memory that the system refused.
    ///
    /// A datagram that is too long gives [`Error::TooLarge`].
    fn send(&self, message: Message) -> Result<(), Failure>;

    /// Sends a copy of a short message. It completes only if it fails.
    ///
    /// # Errors
    /// As for [`send`](Self::send), and [`Error::TooLarge`] past [`max_inject`](crate::Limits::max_inject).
    fn inject(&self, message: Message<&[u8]>) -> Result<()>;

    /// Posts a receive. A message that is too long completes it with [`Error::Truncated`].
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    fn recv(&self, receive: Receive) -> Result<(), Failure>;

    /// Sends from the front of `messages`, locking once. On an error, the refused message and
    /// those after it are still there.
    fn send_batch(&self, messages: &mut VecDeque<Message>) -> Result<()>;

    /// Posts from the front of `receives`, like [`send_batch`](Self::send_batch).
    fn recv_batch(&self, receives: &mut VecDeque<Receive>) -> Result<()>;

    /// The same, but sends that were marked `more` go on waiting.
    #[doc(hidden)]
    fn recv_batch_between(&self, receives: &mut VecDeque<Receive>) -> Result<()> {
        self.recv_batch(receives)
    }

    /// Ends one operation with this context as [`Error::Cancelled`]: a receive or standing peek
    /// that has not matched, a pooled receive that has not completed, or a post that has not begun to leave.
    /// Returns whether there was one.
    fn cancel(&self, context: u64) -> Result<bool>;

    /// Waits up to `timeout` for accepted sends to finish, then completes all that is left as
    /// cancelled. Returns [`Error::TimedOut`] if a send was among them, and [`Error::Undelivered`] if that was
    /// reported meanwhile. Either way it is closed.
    fn close(&self, timeout: Duration) -> Result<()>;

    /// How it reaches `peer` now, and why by no better provider. A connected endpoint names none. There is no
    /// path until either side has posted an operation that names the other.
    fn path(&self, peer: Option<PeerId>) -> Result<Option<Path>> {
        let _ = peer;
        Err(Error::unsupported("paths"))
    }

    /// Its counts so far.
    fn statistics(&self) -> Result<Statistics>;

    /// The counts of each peer that it has a link to, since that link was made. They take time in proportion to the
    /// receives and unmatched messages that wait.
    fn peer_statistics(&self) -> Result<Vec<(Address, Statistics)>> {
        Err(Error::unsupported("statistics by peer"))
    }

    /// Whom to answer, in the form that `.to()` takes: `None` on a connection.
    ///
    /// An unknown sender is inserted into [`peers`](Self::peers), and is forgotten again when it leaves. Its id
    /// stands for that sender alone: from then on, posts to it complete as [`Error::PeerGone`], whoever has its address.
    fn insert_sender(&self, entry: &Completion) -> Result<Option<PeerId>> {
        match entry.stranger() {
            Some(stranger) => self.peers().insert_stranger(&stranger).map(Some),
            None => Ok(entry.peer()),
        }
    }

    /// Like [`inject`](Self::inject), but it completes as a send does, with no buffer.
    fn send_copy(&self, message: Message<&[u8]>) -> Result<()> {
        let _ = message;
        Err(Error::unsupported("copied sends"))
    }

    /// Closes without a trace: what is outstanding ends with no entry and no count, and its
    /// buffers are dropped. Only injects and silent posts get up to `timeout` to finish first.
    /// Returns [`Error::TimedOut`] if one of those did not.
    fn abandon(&self, timeout: Duration) -> Result<()> {
        let _ = timeout;
        Err(Error::unsupported("abandoning an endpoint"))
    }

    /// Describes the oldest matching message that no receive has taken, if there is one.
    fn peek(&self, peek: Peek) -> Result<Option<Completion>> {
        let _ = peek;
        Err(Error::unsupported("peek"))
    }

    /// Describes the message that is still filling the buffer of the receive with this context, if there is one.
    #[doc(hidden)]
    fn arriving(&self, context: u64) -> Result<Option<Completion>> {
        let _ = context;
        Ok(None)
    }

    /// Posts a standing peek, which completes once a matching message waits.
    fn watch(&self, peek: Peek) -> Result<()> {
        let _ = peek;
        Err(Error::unsupported("peek"))
    }

    /// Throws a claimed message away. Its send succeeds.
    fn discard(&self, claim: Claim) -> Result<()> {
        let _ = claim;
        Err(Error::unsupported("peek"))
    }

    /// Fills the buffer from a peer's region. A wrong key, range or right completes it with
    /// [`Error::Access`], as it does a write or an atomic.
    ///
    /// # Errors
    /// As for [`send`](Self::send), and [`Error::Unsupported`] on a datagram endpoint.
    fn read(&self, rma: Rma) -> Result<(), Failure> {
        Err(Failure::new(Error::unsupported("RMA"), rma.buffer))
    }

    /// Writes the buffer to a peer's region. It completes once the bytes are there.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    fn write(&self, rma: Rma) -> Result<(), Failure> {
        Err(Failure::new(Error::unsupported("RMA"), rma.buffer))
    }

    /// Updates elements of a peer's region, each one atomically.
    ///
    /// # Errors
    /// As for [`read`](Self::read), and [`Error::TooLarge`] past [`max_atomic`](crate::Limits::max_atomic).
    fn atomic(&self, atomic: Atomic) -> Result<(), Failure> {
        Err(Failure::new(Error::unsupported("atomics"), atomic.result))
    }

    /// [`try_atomic`](#method.try_atomic) for a type known only at run time.
    #[doc(hidden)]
    fn try_update(
        &self,
        peer: Option<PeerId>,
        remote: &Remote,
        update: &ElementUpdate,
    ) -> Option<u64> {
        let _ = (peer, remote, update);
        None
    }

    /// From now on counts its sends, reads or writes on `counter` too, for as long as that is open.
    #[doc(hidden)]
    fn count_outgoing(&self, counted: Counted, counter: &dyn Counter) -> Result<()> {
        let _ = (counted, counter);
        Err(Error::unsupported("adding a counter later"))
    }

    /// Asks the listener at `address` for a connection. The answer is an [`Event`](crate::Event).
    /// Posts made in the meantime wait for it.
    fn connect(&self, address: &Address, private_data: &[u8]) -> Result<()> {
        let _ = (address, private_data);
        Err(Error::unsupported("connections"))
    }

    /// Becomes the other end of a request. On an error the request is rejected.
    fn accept(&self, request: ConnectRequest, private_data: &[u8]) -> Result<()> {
        let _ = (request, private_data);
        Err(Error::unsupported("connections"))
    }

    /// Ends the connection at once. Outstanding operations are cancelled, and the peer gets a
    /// shutdown event after the messages that had completed here.
    fn shutdown(&self) -> Result<()> {
        Err(Error::unsupported("connections"))
    }
}

impl dyn Endpoint + '_ {
    /// Applies `op` to one element of a peer's region and returns its old value, if that can be done at once: the region is mapped
    /// here, and no earlier post has to go first. It makes no entry, but counters count it.
    ///
    /// On `None`, post an [`Atomic`] instead. That works on every path, and names any fault. An `op` that
    /// [compares](AtomicOp::compares) needs [`try_compare_atomic`](#method.try_compare_atomic).
    #[inline]
    #[must_use]
    pub fn try_atomic<T: Element>(
        &self,
        peer: impl Into<Option<PeerId>>,
        remote: Remote,
        op: AtomicOp,
        operand: T,
    ) -> Option<T> {
        if op.compares() {
            None
        } else {
            self.try_compare_atomic(peer, remote, op, operand, operand)
        }
    }

    /// Like [`try_atomic`](#method.try_atomic), for an operation that compares.
    #[inline]
    #[must_use]
    pub fn try_compare_atomic<T: Element>(
        &self,
        peer: impl Into<Option<PeerId>>,
        remote: Remote,
        op: AtomicOp,
        operand: T,
        compare: T,
    ) -> Option<T> {
        self.try_update(peer.into(), &remote, &ElementUpdate::new(op, operand, compare))
            .map(T::with_bits)
    }
}

/// Takes connection requests until it is dropped.
pub trait Listener: Send + Sync {
    /// Where peers connect.
    fn address(&self) -> &Address;
}
