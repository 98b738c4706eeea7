//! Sends, receives, peeks, reads and writes.

use std::sync::atomic::Ordering::Relaxed;

use selvedge::{
    Buffer, Completion, CompletionKind, CompletionLevel, Counted, EndpointType, Error, Message,
    Peek, Receive, Remote, Rma,
};
use selvedge_core::provider::Report;
use selvedge_core::{Filter, Post};

use super::bindings::{Bindings, BoundQueue};
use super::endpoint::Active;
use super::{Endpoint, region};
use crate::abi::{Flags, Opaque, PeerIndex, RemoteBytes};
use crate::calls::Parts;
use crate::code::{Code, Result, require};

/// A send this short is treated as an inject that completes, which needs no buffer.
const SHORT: usize = 256;

const UNSUPPORTED: Flags = Flags::TRIGGER.union(Flags::MULTICAST).union(Flags::COMMIT_COMPLETE);

/// Which form of an operation was called.
#[derive(Clone, Copy)]
pub enum Call {
    /// One that takes a context, and the endpoint's default flags.
    Plain(Opaque),
    /// One that takes a context and flags.
    Flagged(Opaque, Flags),
    Inject,
}

/// What a message carries besides its bytes, or what a receive looks for.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub peer: PeerIndex,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub data: Option<u64>,
}

impl Envelope {
    #[inline(always)]
    pub fn new(peer: PeerIndex, tag: Option<u64>) -> Self {
        Self { peer, tag, ignore: 0, data: None }
    }

    #[inline(always)]
    pub fn ignoring(self, ignore: u64) -> Self {
        Self { ignore, ..self }
    }

    #[inline(always)]
    pub fn with(self, data: Option<u64>) -> Self {
        Self { data, ..self }
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy)]
pub struct Target {
    pub peer: PeerIndex,
    pub address: u64,
    pub key: u64,
}

/// Where the bytes of a read or write are, at the peer.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    One(Target),
    Many(PeerIndex, &'a [RemoteBytes]),
}

impl Place<'_> {
    fn peer(self) -> PeerIndex {
        let (Self::One(Target { peer, .. }) | Self::Many(peer, _)) = self;
        peer
    }
}

#[inline(always)]
fn outlet(bound: &Option<BoundQueue>) -> Result<&BoundQueue> {
    bound.as_ref().ok_or_else(|| Code::ENOCQ.because("no CQ is bound for this direction"))
}

#[inline(always)]
fn level(flags: Flags) -> CompletionLevel {
    if flags.contains(Flags::MATCH_COMPLETE) {
        CompletionLevel::Match
    } else if flags.contains(Flags::DELIVERY_COMPLETE) {
        CompletionLevel::Delivery
    } else if flags & (Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE) == Flags::INJECT_COMPLETE
    {
        CompletionLevel::Inject
    } else {
        CompletionLevel::Transmit
    }
}

impl Endpoint {
    /// What every outgoing operation starts from.
    #[inline(always)]
    pub(super) fn outgoing(
        &self,
        peer: PeerIndex,
        call: Call,
    ) -> Result<(&dyn selvedge::Endpoint, Post, Flags)> {
        let Active { inner, bindings } = self.active()?;
        let (context, flags) = match call {
            Call::Plain(context) => {
                (context, Flags::from_bits_retain(self.send_flags.load(Relaxed)))
            }
            Call::Flagged(context, flags) => (context, flags),
            Call::Inject => (0, Flags::INJECT | Flags::INJECT_COMPLETE),
        };
        require(
            !flags.intersects(UNSUPPORTED),
            Code::EBADFLAGS,
            "the operation has an unsupported flag",
        )?;
        let mut post = Post::default();
        let is_selective = outlet(&bindings.sends)?.is_selective;
        post.silent =
            matches!(call, Call::Inject) || is_selective && !flags.contains(Flags::COMPLETION);
        post.peer = bindings.vector.as_ref().map(|vector| vector.peer(peer)).transpose()?;
        (post.context, post.fence, post.more) =
            (context as u64, flags.contains(Flags::FENCE), flags.contains(Flags::MORE));
        Ok((&**inner, post, flags))
    }

    /// The code for an outgoing post's outcome.
    #[inline(always)]
    pub(super) fn posted(&self, outcome: Result<(), impl Into<Code>>) -> Result<()> {
        outcome.map_err(|error| match error.into() {
            Code::EHOSTUNREACH if self.kind == EndpointType::Msg => Code::ENOTCONN,
            code => code,
        })
    }

    #[inline(always)]
    pub fn send(&self, parts: Parts<'_>, to: Envelope, call: Call) -> Result<()> {
        let (inner, post, flags) = self.outgoing(to.peer, call)?;
        let mut message = Message::borrowed(&[]).tag(to.tag).data(to.data).level(level(flags));
        message.post = post;
        let must_copy = flags.contains(Flags::INJECT);
        match parts.contiguous() {
            Some(bytes) if must_copy || bytes.len() <= SHORT.min(self.limits.max_inject) => {
                self.posted(inner.send_copy(message.map(|_| bytes)))
            }
            None if must_copy => {
                let gathered = parts.buffer().into_vec();
                self.posted(inner.send_copy(message.map(|_| &gathered[..])))
            }
            _ => self.posted(inner.send(message.map(|_| parts.buffer()))),
        }
    }

    #[inline(always)]
    pub fn recv(&self, parts: Parts<'_>, from: Envelope, call: Call) -> Result<()> {
        let Active { inner, bindings } = self.active()?;
        let outlet = outlet(&bindings.receives)?;
        let (context, flags) = match call {
            Call::Flagged(context, flags) => (context, flags),
            Call::Plain(context) => {
                (context, Flags::from_bits_retain(self.recv_flags.load(Relaxed)))
            }
            Call::Inject => return Err(Code::EINVAL),
        };
        let mut filter = Filter::new(from.tag, from.ignore, None);
        if let Some(vector) =
            bindings.vector.as_ref().filter(|_| self.is_directed && from.peer != PeerIndex::NONE)
        {
            filter.source = Some(vector.peer(from.peer)?);
        }
        let is_silent = outlet.is_selective && !flags.contains(Flags::COMPLETION);
        let report = if is_silent { Report::Failure } else { Report::All };
        // As a default, the flag applies only to untagged receives.
        let is_plain_tagged = from.tag.is_some() && matches!(call, Call::Plain(_));
        let flags = if is_plain_tagged { flags - Flags::MULTI_RECV } else { flags };
        if flags.intersects(
            Flags::PEEK | Flags::DISCARD | Flags::TRIGGER | Flags::MULTI_RECV | Flags::CLAIM,
        ) {
            return self.recv_specially(parts, filter, context, report, flags);
        }
        let mut receive = Receive::new(parts.buffer());
        (receive.filter, receive.context, receive.report) = (filter, context as u64, report);
        match inner.recv(receive) {
            Ok(()) => Ok(()),
            Err(refused) => flush_receive(bindings, refused.error, filter, context, false),
        }
    }

    #[inline(never)]
    fn recv_specially(
        &self,
        parts: Parts<'_>,
        filter: Filter,
        context: Opaque,
        report: Report,
        flags: Flags,
    ) -> Result<()> {
        let Active { inner, bindings } = self.active()?;
        if flags.intersects(Flags::PEEK | Flags::DISCARD | Flags::TRIGGER) {
            return self.look(&**inner, outlet(&bindings.receives)?, filter, context, flags);
        }
        let is_multi = flags.contains(Flags::MULTI_RECV);
        let mut receive = if is_multi {
            Receive::multi(parts.buffer(), self.min_multi_recv.load(Relaxed))
        } else {
            Receive::new(parts.buffer())
        };
        (receive.filter, receive.context, receive.report) = (filter, context as u64, report);
        if flags.contains(Flags::CLAIM) {
            return self.use_claim(context, |claim| Ok(inner.recv(receive.claimed(claim))?));
        }
        inner
            .recv(receive)
            .or_else(|refused| flush_receive(bindings, refused.error, filter, context, is_multi))
    }

    fn use_claim(
        &self,
        context: Opaque,
        spend: impl FnOnce(selvedge::Claim) -> Result<()>,
    ) -> Result<()> {
        let mut claims = self.claims.lock();
        spend(
            *claims
                .get(&context)
                .ok_or_else(|| Code::EINVAL.because("no peek with this context made a claim"))?,
        )?;
        claims.remove(&context);
        Ok(())
    }

    /// Peeks or discards. The answer is known at once, but libfabric gives it as an entry.
    #[inline(never)]
    fn look(
        &self,
        inner: &dyn selvedge::Endpoint,
        outlet: &BoundQueue,
        filter: Filter,
        context: Opaque,
        flags: Flags,
    ) -> Result<()> {
        require(
            !flags.contains(Flags::TRIGGER),
            Code::EBADFLAGS,
            "there are no triggered operations",
        )?;
        require(
            self.shared_receive.is_none(),
            Code::EBADFLAGS,
            "a shared receive context has no peek",
        )?;
        let blank = || {
            Completion::new(CompletionKind::Peek, context as u64, 0, None).with_tag(filter.tag())
        };
        let entry = if flags.contains(Flags::PEEK) {
            // The read that fetches the answer drives the domain. Doing so here too would find
            // messages ahead of MPICH's own shared memory, and its probe and receive would disagree.
            let mut peek = Peek::new().passive().context(context as u64);
            (peek.filter, peek.claim) = (filter, flags.intersects(Flags::CLAIM | Flags::DISCARD));
            let nothing = Error::os("find a matching message", Code::ENOMSG.0);
            inner.peek(peek)?.unwrap_or_else(|| blank().with_error(nothing))
        } else {
            require(
                flags.contains(Flags::CLAIM),
                Code::EBADFLAGS,
                "FI_DISCARD needs FI_PEEK or FI_CLAIM",
            )?;
            self.use_claim(context, |claim| Ok(inner.discard(claim)?))?;
            blank()
        };
        match entry.claim() {
            Some(claim) if flags.contains(Flags::DISCARD) => inner.discard(claim)?,
            Some(claim) => drop(self.claims.lock().insert(context, claim)),
            None => {}
        }
        Ok(outlet.queue.inner.push_entry(entry)?)
    }

    pub(super) fn remote(&self, target: Target) -> Remote {
        region::remote(self.has_device_keys, target.key, target.address)
    }

    #[inline(always)]
    fn rma(&self, buffer: Buffer, place: Place<'_>) -> Rma {
        let (mut left, ranges) = match place {
            Place::One(target) => return Rma::new(buffer, self.remote(target)),
            Place::Many(_, ranges) => (buffer.len(), ranges),
        };
        // The ranges may have more room than the buffer needs.
        let used = ranges.iter().map(|range| {
            let len = range.len.min(left);
            left -= len;
            (region::remote(self.has_device_keys, range.key, range.addr), len)
        });
        Rma::ranges(buffer, used)
    }

    pub fn read(&self, parts: Parts<'_>, from: Place<'_>, call: Call) -> Result<()> {
        let (inner, post, _) = self.outgoing(from.peer(), call)?;
        let mut rma = self.rma(parts.buffer(), from);
        rma.post = post;
        self.posted(inner.read(rma))
    }

    pub fn write(
        &self,
        parts: Parts<'_>,
        to: Place<'_>,
        data: Option<u64>,
        call: Call,
    ) -> Result<()> {
        let ((inner, post, flags), mut buffer) = (self.outgoing(to.peer(), call)?, parts.buffer());
        if flags.contains(Flags::INJECT) {
            require(
                buffer.len() <= self.limits.max_inject,
                Code::EMSGSIZE,
                "the write is over inject_size",
            )?;
            buffer = Buffer::from(buffer.into_vec());
        }
        let mut rma = self.rma(buffer, to);
        (rma.data, rma.post) = (data, post);
        self.posted(inner.write(rma))
    }
}

/// Programs post a receive again before they can know that the connection has ended, and take a
/// refusal as fatal. So that receive is accepted, and fails as those before it did.
#[cold]
fn flush_receive(
    bindings: &Bindings,
    error: Error,
    filter: Filter,
    context: Opaque,
    is_multi: bool,
) -> Result<()> {
    if !matches!(error, Error::PeerGone { .. }) {
        return Err(error.into());
    }
    for (_, counter) in bindings.counters.iter().filter(|(class, _)| *class == Counted::Receives) {
        counter.inner.add_errors(1)?;
    }
    let entry = Completion::new(CompletionKind::Recv, context as u64, 0, None).with_multi(is_multi);
    Ok(outlet(&bindings.receives)?
        .queue
        .inner
        .push_entry(entry.with_tag(filter.tag()).with_peer(filter.source).with_error(error))?)
}
