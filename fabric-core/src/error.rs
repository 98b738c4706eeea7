use std::borrow::Cow;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Address, Buffer, Cause, Mismatch, PeerId};

/// A result whose error is an [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. Match on the variant: the text is for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
// With a tag of its own, a result is made and tested by one byte.
#[repr(u8)]
pub enum Error {
    /// A limit is reached for now; the same post can succeed later.
    #[error("would block: {0}")]
    WouldBlock(Backpressure),
    /// The message was longer than the receive buffer, which holds its start.
    #[error("a message of {len} bytes was cut to fit a receive of {capacity} bytes")]
    #[non_exhaustive]
    Truncated {
        /// The length that was sent.
        len: usize,
        /// The length that fitted.
        capacity: usize,
    },
    /// The operation was cancelled, or its endpoint closed first. In the second case, one that had begun to
    /// leave may have arrived.
    #[error("the operation was cancelled; if that was by closing, it may have arrived")]
    Cancelled,
    /// The peer died, left, was removed or could not be reached.
    #[error("peer {address} is gone: {cause}{}", if *may_have_arrived { "; the operation may have reached it" } else { "" })]
    #[non_exhaustive]
    PeerGone {
        /// The peer.
        address: Address,
        /// What was seen of it.
        cause: Cause,
        /// Whether the send, RMA or atomic had begun to leave. If not, it is safe to repeat.
        may_have_arrived: bool,
    },
    /// Sends that had already completed may not have arrived, though their peer was not seen to die: it turned
    /// this endpoint away, or a broken connection could not be resumed.
    ///
    /// This entry belongs to no post. It is of kind [`Send`](crate::CompletionKind::Send), and has the
    /// [endpoint's context](crate::EndpointOptions::context).
    #[error("up to {messages} of the last messages to {address} may not have arrived: {cause}")]
    #[non_exhaustive]
    Undelivered {
        /// The peer.
        address: Address,
        /// What was seen of it.
        cause: Cause,
        /// How many of the latest completed sends to it are in doubt. All before them arrived.
        messages: u64,
    },
    /// A fenced post was not sent, because an RMA or atomic that it waited for had failed.
    #[error("it was not sent, since an RMA or atomic before its fence failed")]
    FenceBroken,
    /// A remote access broke its region's rules. The region is unchanged, unless it was deregistered
    /// in the middle of the write.
    #[error("remote access refused: {0}")]
    Access(AccessFault),
    /// The endpoint is closed.
    #[error("the endpoint is closed")]
    Closed,
    /// A connected endpoint has no connection yet.
    #[error("the endpoint is not connected; call connect or accept first")]
    NotConnected,
    /// The id is not in the address vector.
    #[error("{0} is not in the address vector; it was removed, or came from another vector")]
    UnknownPeer(PeerId),
    /// Something is larger than a fixed limit.
    #[error("{what} of {len} bytes is over the limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// What was too large.
        what: &'static str,
        /// Its length.
        len: usize,
        /// The most allowed.
        limit: usize,
    },
    /// The pool can't grow any further.
    #[error(
        "the buffer pool has no room for {len} bytes under its cap of {cap} bytes; \
         drop buffers or raise DomainOptions::pool_cap"
    )]
    #[non_exhaustive]
    PoolExhausted {
        /// The length asked for.
        len: usize,
        /// The pool's cap.
        cap: usize,
    },
    /// The text is not an address that this provider can use.
    #[error("bad address {text:?}: {reason}")]
    #[non_exhaustive]
    BadAddress {
        /// The text given.
        text: String,
        /// What is wrong with it.
        reason: String,
    },
    /// A live endpoint or listener has the address.
    #[error("address in use: {0} has a live owner; choose another")]
    AddressInUse(Address),
    /// A region of this domain has the key.
    #[error("key {0:#x} names another region; choose another, or deregister that one")]
    KeyInUse(u64),
    /// Discovery found nothing; each provider gives its reason.
    #[error("no provider matches: {}", Mismatch::join(.0))]
    NoProvider(Vec<Mismatch>),
    /// The provider or endpoint type lacks the feature.
    #[error("not supported: {0}")]
    Unsupported(Cow<'static, str>),
    /// An argument makes no sense.
    #[error("{0}")]
    Invalid(Cow<'static, str>),
    /// A deadline passed.
    #[error("timed out {0}")]
    TimedOut(Cow<'static, str>),
    /// The object was inherited across `fork`.
    #[error("this object belongs to the parent process; open a new domain after fork")]
    Forked,
    /// A system call failed.
    #[error("could not {action}: {}{}", io::Error::from_raw_os_error(*errno), remedy(*errno))]
    #[non_exhaustive]
    Os {
        /// What was being done.
        action: Cow<'static, str>,
        /// The system's error number.
        errno: i32,
    },
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Invalid(reason.into())
    }

    /// An [`Error::Unsupported`].
    pub fn unsupported(what: impl Into<Cow<'static, str>>) -> Self {
        Self::Unsupported(what.into())
    }

    /// An [`Error::BadAddress`].
    pub fn bad_address(text: &str, reason: impl Into<String>) -> Self {
        Self::BadAddress { text: text.to_owned(), reason: reason.into() }
    }

    /// An [`Error::Truncated`].
    pub fn truncated(len: usize, capacity: usize) -> Self {
        Self::Truncated { len, capacity }
    }

    /// An [`Error::PeerGone`].
    pub fn peer_gone(address: Address, cause: impl Into<Cause>) -> Self {
        Self::PeerGone { address, cause: cause.into(), may_have_arrived: false }
    }

    /// The same error, for an operation that had begun to leave.
    #[doc(hidden)]
    pub fn in_flight(mut self) -> Self {
        if let Self::PeerGone { may_have_arrived, .. } = &mut self {
            *may_have_arrived = true;
        }
        self
    }

    /// An [`Error::Undelivered`].
    pub fn undelivered(address: Address, cause: Cause, messages: u64) -> Self {
        Self::Undelivered { address, cause, messages }
    }

    /// An [`Error::TooLarge`].
    pub fn too_large(what: &'static str, len: usize, limit: usize) -> Self {
        Self::TooLarge { what, len, limit }
    }

    /// An [`Error::Os`]. `action` is worded to follow "could not".
    pub fn os(action: impl Into<Cow<'static, str>>, errno: i32) -> Self {
        Self::Os { action: action.into(), errno }
    }

    /// Whether the same call can succeed later.
    pub fn is_would_block(&self) -> bool {
        matches!(self, Self::WouldBlock(_))
    }
}

fn remedy(errno: i32) -> String {
    let (resource, name, flag) = match errno {
        libc::EMFILE | libc::ETOOMANYREFS => (Resource::Nofile, "RLIMIT_NOFILE", 'n'),
        libc::ENOMEM => (Resource::As, "RLIMIT_AS", 'v'),
        _ => return String::new(),
    };
    let advice = |limit| format!("; {name} is {limit}, raise it with ulimit -{flag}");
    getrlimit(resource).current.map(advice).unwrap_or_default()
}

/// Keeps the error, and gives it the nearest kind.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match &error {
            Error::WouldBlock(_) => Kind::WouldBlock,
            Error::PeerGone { .. } | Error::Undelivered { .. } => Kind::ConnectionReset,
            Error::Closed | Error::NotConnected => Kind::NotConnected,
            Error::AddressInUse(_) => Kind::AddrInUse,
            Error::TimedOut(_) => Kind::TimedOut,
            Error::Unsupported(_) => Kind::Unsupported,
            Error::PoolExhausted { .. } => Kind::OutOfMemory,
            Error::Invalid(_) | Error::BadAddress { .. } | Error::TooLarge { .. } => {
                Kind::InvalidInput
            }
            Error::Os { errno, .. } => Self::from_raw_os_error(*errno).kind(),
            _ => Kind::Other,
        };
        Self::new(kind, error)
    }
}

/// The limit behind an [`Error::WouldBlock`], with its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Backpressure {
    /// Unread entries in the completion queue.
    #[error("the completion queue holds its size of {0} unread entries; read it")]
    QueueSize(usize),
    /// Outstanding sends, RMA and atomics on the endpoint.
    #[error(
        "the limit of {0} outstanding sends is reached; wait for some or raise EndpointOptions::send_depth"
    )]
    SendDepth(usize),
    /// Outstanding sends, RMA and atomics to one peer.
    #[error(
        "the limit of {0} sends to this peer is reached; wait for some or raise EndpointOptions::peer_depth"
    )]
    PeerDepth(usize),
    /// Bytes of outstanding sends to one peer.
    #[error(
        "the limit of {0} bytes in sends to this peer is reached; wait for some or raise EndpointOptions::peer_bytes"
    )]
    PeerBytes(usize),
    /// Bytes of injects and atomics that wait for one peer.
    #[error(
        "the limit of {0} injected bytes for this peer is reached; read the queue until some leave"
    )]
    InjectedBytes(usize),
    /// Outstanding receives on the endpoint.
    #[error(
        "the limit of {0} posted receives is reached; wait for some or raise EndpointOptions::recv_depth"
    )]
    RecvDepth(usize),
}

/// The rule that a remote access broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AccessFault {
    /// No region has the key.
    #[error("the key names no region; it was deregistered, or belongs to another peer")]
    Key,
    /// The range is not inside the region.
    #[error(
        "the range lies outside the region; offsets start at the token's first_offset, 0 by default"
    )]
    Range,
    /// The region was registered without the right.
    #[error("the region was registered without the right to this access")]
    Rights,
}

/// An operation that failed, with its buffer.
///
/// From a post, it means that the post was refused, and no completion follows. From
/// [`Completion::into_result`](crate::Completion::into_result) or a future, the operation may have
/// taken effect in part: the buffer of a truncated receive holds the start of the message.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failure {
    /// Why.
    pub error: Error,
    /// The post's buffer, if it had one.
    pub buffer: Option<Buffer>,
}

impl Failure {
    /// Pairs an error with the buffer to give back.
    #[cold]
    pub fn new(error: Error, buffer: impl Into<Option<Buffer>>) -> Self {
        Self { error, buffer: buffer.into() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// Turns the failure of a system call into an [`Error::Os`].
pub trait OsContext<T>: sealed::SystemResult {
    /// Names what was being done, to follow "could not".
    fn os(self, action: impl fmt::Display) -> Result<T>;
}

mod sealed {
    pub trait SystemResult {}
    impl<T> SystemResult for rustix::io::Result<T> {}
    impl<T> SystemResult for std::io::Result<T> {}
}

impl<T> OsContext<T> for Result<T, Errno> {
    fn os(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|e| Error::os(action.to_string(), e.raw_os_error()))
    }
}

impl<T> OsContext<T> for io::Result<T> {
    fn os(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)).os(action)
    }
}
