use crate::{Buffer, Claim, Filter, Label, PeerId};

/// How far a send must get before it completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum CompletionLevel {
    /// The buffer can be used again.
    Inject,
    /// The message survives the sender's exit.
    #[default]
    Transmit,
    /// The peer's endpoint has taken it in, matched or not.
    Delivery,
    /// A receive at the peer has asked for it, as with `MPI_Ssend`, or the peer has discarded it. It costs a round trip more.
    Match,
}

/// What every outgoing operation has. Each one's builder methods set these.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Post {
    /// The other side; `None` on a connected endpoint.
    pub peer: Option<PeerId>,
    /// Comes back in the completion.
    pub context: u64,
    /// Whether success goes unreported.
    pub silent: bool,
    /// Whether failure goes unreported too.
    pub unreported: bool,
    /// Whether it waits for earlier operations to its peer.
    pub fence: bool,
    /// Whether another post follows at once.
    pub more: bool,
}

// Builders move their fields one by one. A whole struct is copied by wide loads, which stall on the
// narrow stores that have just built it.
macro_rules! post_builders {
    () => {
        /// Names the other side. Connectionless endpoints need this.
        #[inline]
        pub fn to(self, peer: impl Into<Option<$crate::PeerId>>) -> Self {
            Self { post: $crate::Post { peer: peer.into(), ..self.post }, ..self }
        }

        /// Sets the word that comes back in the completion.
        #[inline]
        pub fn context(self, context: u64) -> Self {
            Self { post: $crate::Post { context, ..self.post }, ..self }
        }

        /// Completes only on failure. On success the buffer is dropped; counters still count.
        #[inline]
        pub fn silent(self) -> Self {
            Self { post: $crate::Post { silent: true, ..self.post }, ..self }
        }

        /// Never completes, even if it fails. Counters still count.
        #[inline]
        pub fn unreported(self) -> Self {
            Self { post: $crate::Post { unreported: true, ..self.post }, ..self }.silent()
        }

        /// Holds this and later operations to the peer until all earlier ones have completed. If an RMA or
        /// atomic to it has failed since the last fence, this one fails as
        /// [`FenceBroken`](crate::Error::FenceBroken) and is not sent.
        #[inline]
        pub fn fence(self) -> Self {
            Self { post: $crate::Post { fence: true, ..self.post }, ..self }
        }

        /// Hints that another post follows. This one may wait for the next plain post, read or
        /// wait; with a progress thread, it never waits.
        #[inline]
        pub fn more(self) -> Self {
            Self { post: $crate::Post { more: true, ..self.post }, ..self }
        }
    };
}
pub(crate) use post_builders;

/// A message to send, or with a borrowed payload, to inject.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Message<P = Buffer> {
    /// The bytes.
    pub payload: P,
    #[doc(hidden)]
    pub label: Label,
    #[doc(hidden)]
    pub level: CompletionLevel,
    #[doc(hidden)]
    pub post: Post,
}

impl Message {
    /// A message that owns its buffer until it completes.
    #[inline]
    pub fn new(payload: impl Into<Buffer>) -> Self {
        Self::plain(payload.into())
    }
}

impl<'a> Message<&'a [u8]> {
    /// A message for [`Endpoint::inject`](crate::Endpoint::inject), which copies it.
    #[inline]
    pub fn borrowed(payload: &'a [u8]) -> Self {
        Self::plain(payload)
    }
}

impl<P> Message<P> {
    #[inline]
    fn plain(payload: P) -> Self {
        let (label, level, post) = Default::default();
        Self { payload, label, level, post }
    }

    /// Makes it a tagged message.
    #[inline]
    pub fn tag(self, tag: impl Into<Option<u64>>) -> Self {
        Self { label: Label::new(tag.into(), self.label.data()), ..self }
    }

    /// Adds a word that appears in the receiver's completion.
    #[inline]
    pub fn data(self, data: impl Into<Option<u64>>) -> Self {
        Self { label: Label::new(self.label.tag(), data.into()), ..self }
    }

    /// Sets when it completes.
    #[inline]
    pub fn level(self, level: CompletionLevel) -> Self {
        Self { level, ..self }
    }

    /// The same message around another payload.
    #[inline]
    pub fn map<Q>(self, change: impl FnOnce(P) -> Q) -> Message<Q> {
        let Self { payload, label, level, post } = self;
        Message { payload: change(payload), label, level, post }
    }

    post_builders!();
}

macro_rules! filter_builders {
    () => {
        /// Takes messages with this tag.
        #[inline]
        pub fn tag(self, tag: impl Into<Option<u64>>) -> Self {
            Self {
                filter: Filter::new(tag.into(), self.filter.ignored(), self.filter.source),
                ..self
            }
        }

        /// Takes tagged messages whatever these bits of their tag are.
        #[inline]
        pub fn ignore(self, bits: u64) -> Self {
            Self {
                filter: Filter::new(self.filter.tag().or(Some(0)), bits, self.filter.source),
                ..self
            }
        }

        /// Takes messages from this peer only, and fails if it is gone.
        #[inline]
        pub fn from(self, peer: impl Into<Option<PeerId>>) -> Self {
            Self {
                filter: Filter::new(self.filter.tag(), self.filter.ignored(), peer.into()),
                ..self
            }
        }

        /// Sets the word that comes back in the completion.
        #[inline]
        pub fn context(self, context: u64) -> Self {
            Self { context, ..self }
        }
    };
}

/// Where a [`Receive`] puts what it matches.
#[derive(Debug)]
pub enum Destination {
    /// One message, in this buffer.
    Single(Buffer),
    /// Many messages in this buffer, until fewer than so many bytes are free.
    Multi(Buffer, usize),
    /// One message, in a pool buffer of its size, up to so many bytes.
    Pooled(usize),
}

impl Destination {
    /// The buffer, if there is one.
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Single(buffer) | Self::Multi(buffer, _) => Some(buffer),
            Self::Pooled(_) => None,
        }
    }
}

/// A receive to post. Unless told otherwise, it takes an untagged message from anyone.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Receive {
    #[doc(hidden)]
    pub destination: Destination,
    #[doc(hidden)]
    pub filter: Filter,
    #[doc(hidden)]
    pub claim: Option<Claim>,
    #[doc(hidden)]
    pub context: u64,
    #[doc(hidden)]
    pub report: Report,
}

/// Which ends of a [`Receive`] make an entry.
// It fills a word. With padding, a new receive is copied through the stack by wide loads, which stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Report {
    /// Success and failure.
    All,
    /// It is silent.
    Failure,
}

const _: () = assert!(
    size_of::<Receive>() == size_of::<(Destination, Filter, [u64; 2])>() + size_of::<Report>()
);

impl Receive {
    /// Takes one message into `buffer`, whose length is the most that fits.
    #[inline]
    pub fn new(buffer: impl Into<Buffer>) -> Self {
        Self::plain(Destination::Single(buffer.into()))
    }

    /// Takes one message into a pool buffer of its size. One longer than `cap` is truncated,
    /// and one longer than the whole pool to nothing. If the pool is only full for now, the receive
    /// waits for room.
    #[inline]
    pub fn pooled(cap: usize) -> Self {
        Self::plain(Destination::Pooled(cap))
    }

    /// Takes message after message into `buffer`, until fewer than `min_free` bytes are left.
    ///
    /// Each entry carries its own piece of the buffer, and the last is marked. A message longer
    /// than what is left is truncated, so make `min_free` the longest that peers send.
    pub fn multi(buffer: impl Into<Buffer>, min_free: usize) -> Self {
        Self::plain(Destination::Multi(buffer.into(), min_free))
    }

    #[inline]
    fn plain(destination: Destination) -> Self {
        Self {
            destination,
            filter: Filter::default(),
            claim: None,
            context: 0,
            report: Report::All,
        }
    }

    /// Takes the message that a peek claimed.
    pub fn claimed(self, claim: Claim) -> Self {
        Self { claim: Some(claim), ..self }
    }

    /// Completes only on failure. For memory that the program can see without the buffer.
    pub fn silent(self) -> Self {
        Self { report: Report::Failure, ..self }
    }

    filter_builders!();

    /// Gives its buffer back, as for a receive that a batch left unposted.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.destination.into_buffer()
    }
}

/// A look at messages that no receive has taken.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Peek {
    #[doc(hidden)]
    pub filter: Filter,
    #[doc(hidden)]
    pub claim: bool,
    #[doc(hidden)]
    pub passive: bool,
    #[doc(hidden)]
    pub context: u64,
}

impl Peek {
    /// Looks for an untagged message from anyone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the message aside, so that no other receive or peek sees it.
    pub fn claim(self) -> Self {
        Self { claim: true, ..self }
    }

    /// Does not drive the domain first, and so sees only what has been taken in already.
    pub fn passive(self) -> Self {
        Self { passive: true, ..self }
    }

    filter_builders!();
}
