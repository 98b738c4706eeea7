use std::hint::cold_path;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::provider::Span;
use crate::{Address, Buffer, Error, Failure, Incarnation, Label, PeerId, Result};

/// What a [`Completion`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionKind {
    /// A send, an inject that failed, or a report of [undelivered](Error::Undelivered) messages.
    Send,
    /// A receive.
    Recv,
    /// A peek.
    Peek,
    /// An RMA read.
    Read,
    /// An RMA write.
    Write,
    /// An atomic.
    Atomic,
    /// A peer wrote to a region here, with remote CQ data.
    RemoteWrite,
    /// A post that would have blocked is worth retrying: a send to [`Completion::peer`], or with
    /// no peer, a receive or any post of a connected endpoint.
    Room,
    /// The program pushed this entry.
    User,
}

/// A message that a peek set aside. Only a receive or discard that names the claim can take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim(NonZeroU64);

impl Claim {
    /// The claim with this number, which its provider never uses twice.
    #[doc(hidden)]
    pub fn new(serial: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(serial))
    }
}

/// What few entries carry, kept apart so that the rest fit a cache line.
#[derive(Clone, Debug, Default)]
struct Rare {
    stranger: Option<(Address, Incarnation)>,
    error: Option<Error>,
    claim: Option<Claim>,
}

/// One holder of an address. An entry names its sender by sharing this, and so allocates nothing.
#[derive(Clone, Debug)]
pub struct Identity(Arc<Rare>);

impl Identity {
    /// The holder of `address` that has this incarnation.
    pub fn new(address: Address, incarnation: Incarnation) -> Self {
        Self(Arc::new(Rare { stranger: Some((address, incarnation)), ..Rare::default() }))
    }

    fn parts(&self) -> &(Address, Incarnation) {
        self.0.stranger.as_ref().expect("an identity is made with both")
    }

    /// The address.
    pub fn address(&self) -> &Address {
        &self.parts().0
    }

    /// Which of its holders this is.
    pub fn incarnation(&self) -> Incarnation {
        self.parts().1
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.incarnation() == other.incarnation() && self.address() == other.address()
    }
}

/// What an entry may own.
#[derive(Debug, Default)]
struct Owned {
    buffer: Option<Buffer>,
    rare: Option<Arc<Rare>>,
}

/// An entry of a [`CompletionQueue`](crate::CompletionQueue). Failures are entries too.
#[derive(Debug)]
pub struct Completion {
    context: u64,
    len: usize,
    tag: u64,
    data: u64,
    owned: ManuallyDrop<Owned>,
    peer: Option<PeerId>,
    kind: CompletionKind,
    /// Which parts of `owned` it may have, so that a drop tests one byte.
    holds: Holds,
    marks: Marks,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug)]
    struct Holds: u8 {
        const BUFFER = 1;
        const OTHER = 1 << 1;
    }
    #[derive(Clone, Copy, Debug)]
    struct Marks: u16 {
        const MORE = 1;
        const TAG = Label::TAG;
        const DATA = Label::DATA;
        const PIECE = 1 << 3;
    }
}

const _: () = assert!(size_of::<Completion>() <= 64);

impl Completion {
    /// The context that the post was given.
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The kind of operation.
    #[inline]
    pub fn kind(&self) -> CompletionKind {
        self.kind
    }

    /// The bytes moved; for a peek, the length of the message.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The message's tag, if it had one.
    #[inline]
    pub fn tag(&self) -> Option<u64> {
        self.marks.contains(Marks::TAG).then_some(self.tag)
    }

    /// The remote CQ data, if the peer sent any.
    #[inline]
    pub fn data(&self) -> Option<u64> {
        self.marks.contains(Marks::DATA).then_some(self.data)
    }

    /// The other side, if it is in the address vector.
    #[inline]
    pub fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    /// The address of a sender that is not in the address vector. To reply, use
    /// [`insert_sender`](crate::Endpoint::insert_sender).
    pub fn unknown_sender(&self) -> Option<&Address> {
        Some(&self.owned.rare.as_ref()?.stranger.as_ref()?.0)
    }

    /// Whether the operation is over. Only a multi-receive has entries before its last.
    pub fn is_last(&self) -> bool {
        !self.marks.contains(Marks::MORE)
    }

    /// Whether it belongs to a multi-receive.
    #[inline]
    pub fn is_multi(&self) -> bool {
        self.marks.contains(Marks::PIECE)
    }

    /// Why the operation failed, if it did.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.owned.rare.as_ref()?.error.as_ref()
    }

    /// The claim that a claiming peek made.
    pub fn claim(&self) -> Option<Claim> {
        self.owned.rare.as_ref()?.claim
    }

    /// The part of the buffer that was moved.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.owned.buffer.as_deref().and_then(|all| all.get(..self.len)).unwrap_or_default()
    }

    /// Takes the buffer back, with the range that it was posted with.
    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.holds.remove(Holds::BUFFER);
        self.owned.buffer.take()
    }

    /// The entry if it succeeded; otherwise its error and buffer, ready for `?`.
    #[inline]
    pub fn into_result(mut self) -> Result<Self, Failure> {
        match self.error() {
            None => Ok(self),
            Some(error) => Err(Failure::new(error.clone(), self.take_buffer())),
        }
    }
}

/// How the engine makes entries.
#[doc(hidden)]
impl Completion {
    /// A success that moved `len` bytes.
    #[inline]
    pub fn new(kind: CompletionKind, context: u64, len: usize, buffer: Option<Buffer>) -> Self {
        let (peer, marks) = (None, Marks::empty());
        let holds = if buffer.is_some() { Holds::BUFFER } else { Holds::empty() };
        let owned = ManuallyDrop::new(Owned { buffer, rare: None });
        Self { context, len, tag: 0, data: 0, owned, peer, kind, holds, marks }
    }

    /// Gives a new entry its [`tag`](Self::tag) and [`data`](Self::data).
    #[inline(always)]
    pub fn with_label(mut self, label: Label) -> Self {
        self.marks |= Marks::from_bits_retain(label.presence());
        [self.tag, self.data] = label.words();
        self
    }

    /// Gives a new entry a [`tag`](Self::tag) alone.
    #[inline]
    pub fn with_tag(self, tag: Option<u64>) -> Self {
        self.with_label(Label::new(tag, None))
    }

    /// Its tag and data.
    #[inline]
    pub fn label(&self) -> Label {
        Label::from_words([self.tag, self.data], self.marks.bits())
    }

    /// Sets [`peer`](Self::peer).
    #[inline]
    pub fn with_peer(mut self, peer: Option<PeerId>) -> Self {
        self.peer = peer;
        self
    }

    /// Its [unknown sender](Self::unknown_sender), in full.
    pub fn stranger(&self) -> Option<Identity> {
        self.owned.rare.clone().filter(|rare| rare.stranger.is_some()).map(Identity)
    }

    /// Gives a new entry its [`unknown_sender`](Self::unknown_sender), ahead of any error or claim.
    #[inline]
    pub fn with_stranger(mut self, stranger: Option<Identity>) -> Self {
        debug_assert!(self.owned.rare.is_none());
        self.holds |= Holds::OTHER;
        self.owned.rare = stranger.map(|Identity(mut rare)| {
            // It may have been taken from an entry that failed.
            if rare.error.is_some() || rare.claim.is_some() {
                rare = Arc::new(Rare { stranger: rare.stranger.clone(), ..Rare::default() });
            }
            rare
        });
        self
    }

    fn rare(&mut self) -> &mut Rare {
        self.holds |= Holds::OTHER;
        Arc::make_mut(self.owned.rare.get_or_insert_default())
    }

    /// Sets [`is_last`](Self::is_last).
    #[inline]
    pub fn with_last(mut self, last: bool) -> Self {
        self.marks.set(Marks::MORE, !last);
        self
    }

    /// Sets [`is_multi`](Self::is_multi).
    #[inline]
    pub fn with_multi(mut self, multi: bool) -> Self {
        self.marks.set(Marks::PIECE, multi);
        self
    }

    /// Copies a message to its buffer, as [`Buffer::try_write`] does.
    #[inline(always)]
    pub fn try_write(&mut self, bytes: Span<'_>) -> bool {
        let Some(buffer) = &mut self.owned.buffer else { return false };
        buffer.try_write(bytes)
    }

    /// Gives a new entry its buffer.
    #[inline]
    pub fn with_buffer(mut self, buffer: Buffer) -> Self {
        self.holds |= Holds::BUFFER;
        self.owned.buffer = Some(buffer);
        self
    }

    /// Makes it a failure.
    pub fn with_error(mut self, error: Error) -> Self {
        self.rare().error = Some(error);
        self
    }

    /// Sets [`claim`](Self::claim).
    pub fn with_claim(mut self, claim: Claim) -> Self {
        self.rare().claim = Some(claim);
        self
    }
}

/// Most entries own nothing by the time they are dropped, and this spares those a call.
impl Drop for Completion {
    #[inline(always)]
    fn drop(&mut self) {
        // It can't unwind, which spares a loop that drops entries the code to go on after a panic.
        #[inline(never)]
        extern "C" fn release(entry: &mut Completion) {
            if entry.holds.contains(Holds::OTHER) {
                cold_path();
                release_all(&mut entry.owned);
            } else {
                drop(entry.owned.buffer.take());
            }
        }
        #[inline(never)]
        fn release_all(owned: &mut Owned) {
            *owned = Owned::default();
        }
        if !self.holds.is_empty() {
            release(self);
        }
    }
}
