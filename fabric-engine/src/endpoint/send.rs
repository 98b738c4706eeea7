//! Accepts or refuses a send, and ends any outgoing operation.

use selvedge_core::provider::Span;
use selvedge_core::{Buffer, CompletionLevel, EndpointType, Error, Failure, Message, Post, Result};

use slotmap::Key;

use super::room::Want;
use super::sender::{Sender, Summary};
use super::{Context, Endpoint};
use crate::peer::{Inject, Outlet, Peer, PeerPtr};
use crate::proto::rndv::RndvSend;
use crate::proto::{Class, Op, Stage, Work, eager};
use crate::transport::Transport;
use crate::util::{OpKey, PeerKey};
use crate::wire::{Handling, Outgoing};

/// What a message carries: a buffer that its completion gives back, or borrowed bytes.
pub(crate) trait Payload: Into<Buffer> {
    const IS_BORROWED: bool;

    fn size(&self) -> usize;
    /// `None` if the bytes are in several runs.
    fn bytes(&self) -> Option<Span<'_>>;
}

impl Payload for Buffer {
    const IS_BORROWED: bool = false;

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn bytes(&self) -> Option<Span<'_>> {
        self.span()
    }
}

impl Payload for &[u8] {
    const IS_BORROWED: bool = true;

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn bytes(&self) -> Option<Span<'_>> {
        Some(Span::from(self))
    }
}

/// A message that was not accepted, whole, so that a retry builds nothing.
pub(crate) struct Refused<P> {
    pub error: Error,
    pub message: Message<P>,
}

impl<P> From<Refused<P>> for Error {
    fn from(refused: Refused<P>) -> Self {
        refused.error
    }
}

impl From<Refused<Buffer>> for Failure {
    fn from(refused: Refused<Buffer>) -> Self {
        Self::new(refused.error, refused.message.payload)
    }
}

/// A message's frame has gone to this peer, and [`Endpoint::end_send`] must follow.
#[must_use]
pub(crate) struct Emitted {
    peer: PeerPtr,
    settles_later: bool,
}

#[inline(always)]
pub(super) fn check_size(what: &'static str, len: usize, limit: usize) -> Result<()> {
    if len > limit { Err(Error::too_large(what, len, limit)) } else { Ok(()) }
}

impl Sender {
    /// Sends a message's frame if nothing but a full queue could hold it up, and otherwise changes nothing.
    #[inline(always)]
    pub(super) fn emit<P: Payload>(
        &self,
        peer: &mut Peer,
        outlet: &mut Outlet<impl FnMut(Outgoing<'_>) -> bool>,
        message: &Message<P>,
    ) -> bool {
        let Outlet { shape, usual, handling, .. } = *outlet;
        // A longer one may be over the domain's limits, whatever this link takes.
        let longest =
            shape.max_eager.min(if handling.is_hurried { eager::SHORT } else { usual.max_eager });
        let Some(bytes) = message.payload.bytes().filter(|bytes| bytes.len() <= longest) else {
            return false;
        };
        let cost = eager::cost(bytes.len());
        // Only where frames settle later is it usual to have operations outstanding.
        let is_free = peer.has_budget(cost)
            || (shape.settles_later || !handling.is_hurried)
                && peer.has_room(cost)
                && self.backpressure_of(peer, Some(Class::Short)).is_none();
        // The others name an operation on the wire, or wait for earlier ones.
        let is_plain = message.level < CompletionLevel::Delivery && !message.post.fence;
        outlet.handling.is_unawaited = P::IS_BORROWED
            && usual.settles_later
            && message.post.silent
            && self.counters.is_empty();
        is_free && is_plain && peer.send_eager(outlet, (message.label, None), bytes)
    }

    /// Has a send whose frame has gone wait for the transport's word.
    #[inline(always)]
    pub(super) fn await_settling<P: Payload>(&mut self, peer: &mut Peer, message: Message<P>) {
        let (len, Message { payload, label, post, .. }) = (message.payload.size(), message);
        if P::IS_BORROWED {
            peer.add_inject(&mut self.ops, Inject { post, label, len });
        } else {
            let op = Op::new(peer.key(), post, Work::settling(label), len, Some(payload.into()));
            peer.add_op(&mut self.ops, op, Stage::Settling);
        }
    }
}

/// What a send that is complete once its frame has gone tells, and gives back.
#[inline(always)]
pub(super) fn sum_up<P: Payload>(
    peer: &mut Peer,
    settles_later: bool,
    message: Message<P>,
) -> (Summary, Option<Buffer>) {
    peer.promise(settles_later);
    let summary = Summary::of_send(message.post, message.label, message.payload.size());
    (summary, (!P::IS_BORROWED).then(|| message.payload.into()))
}

impl Endpoint {
    /// Sends a message's frame if nothing holds it up, and otherwise changes nothing.
    #[inline(always)]
    pub fn emit<P: Payload>(
        &mut self,
        cx: &Context,
        transport: &mut impl Transport,
        message: &Message<P>,
        handling: Handling,
    ) -> Option<Emitted> {
        let ptr = self.peers.route(message.post.peer)?;
        let peer = &mut self.peers[ptr];
        let mut outlet = peer.outlet(transport, handling);
        let has_gone = cx.queues.completions(self.sender.queue).backpressure().is_none()
            && self.sender.emit(peer, &mut outlet, message);
        has_gone.then_some(Emitted { peer: ptr, settles_later: outlet.shape.settles_later })
    }

    /// Completes a send whose frame has gone, or has it wait for the transport's word.
    #[inline(always)]
    pub fn end_send<P: Payload>(
        &mut self,
        cx: &mut Context,
        Emitted { peer, settles_later }: Emitted,
        message: Message<P>,
    ) {
        let peer = &mut self.peers[peer];
        if eager::awaits_settling(message.level, settles_later) {
            return self.sender.await_settling(peer, message);
        }
        let (summary, buffer) = sum_up(peer, settles_later, message);
        self.sender.succeed(&mut cx.queues, &mut peer.counts, summary, buffer);
    }

    /// Accepts a message that could not be [emitted](Self::emit), or refuses it.
    #[inline(never)]
    pub fn queue_message<P: Payload>(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        message: Message<P>,
    ) -> Result<(), Refused<P>> {
        let (checked, class) =
            (self.check_message(cx, &message), Class::of(message.payload.size(), cx.shape));
        let key = match checked.and_then(|()| self.admit(cx, transport, message.post, Some(class)))
        {
            Ok(key) => key,
            Err(error) => return Err(Refused { error, message }),
        };
        let Message { payload, label, level, post, .. } = message;
        let work =
            Work::Send { label, level, is_copy: P::IS_BORROWED, class, rndv: RndvSend::default() };
        let len = payload.size();
        self.queue(cx, transport, Op::new(key, post, work, len, Some(payload.into())));
        Ok(())
    }

    fn check_message<P: Payload>(&self, cx: &Context, message: &Message<P>) -> Result<()> {
        let (len, limits) = (message.payload.size(), cx.shape.limits(self.kind));
        if P::IS_BORROWED {
            check_size("an inject", len, limits.max_inject)?;
        }
        if self.kind == EndpointType::Dgram {
            check_size("a datagram", len, limits.max_message)?;
            if message.level >= CompletionLevel::Delivery || message.post.fence {
                return Err(Error::unsupported(
                    "delivery and match completion, and fences, on datagram endpoints",
                ));
            }
        }
        Ok(())
    }

    /// Finds a post's peer, and checks that it may have another. The key is null if the peer has departed.
    pub(super) fn admit(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        post: Post,
        class: Option<Class>,
    ) -> Result<PeerKey> {
        let key = match self.route_post(cx, transport, post.peer) {
            Err(Error::UnknownPeer(id)) if cx.vectors[self.vector].departure(id).is_some() => None,
            routed => Some(routed?),
        };
        match self.sender.backpressure(&cx.queues, key.map(|key| &self.peers[key]), class) {
            None => Ok(key.unwrap_or_default()),
            Some(limit) => Err(self.would_block(cx, Want::Send(post.peer, class), limit)),
        }
    }

    pub(super) fn queue(&mut self, cx: &mut Context, transport: &mut impl Transport, mut op: Op) {
        if op.peer.is_null() {
            let departure = op.post.peer.and_then(|id| cx.vectors[self.vector].departure(id));
            return self.fail(cx, op, departure.unwrap_or(Error::Closed));
        }
        if op.is_fence && self.broken_fences.remove(&op.post.peer) {
            op.doom.get_or_insert_with(|| Error::FenceBroken.into());
        }
        self.enqueue(cx, transport, op);
    }

    pub(super) fn enqueue(&mut self, cx: &mut Context, transport: &mut impl Transport, op: Op) {
        let key = op.peer;
        self.peers[key].add_op(&mut self.sender.ops, op, Stage::Queued);
        self.pump(cx, transport, key);
        if self.peers[key].has_backlog() {
            self.stall(cx);
            // It may be waiting for credit, of which the transport knows nothing.
            if self.peers[key].shape.probes {
                transport.watch(self.peers[key].link());
            }
        }
    }

    /// Ends an operation whose peer will not answer.
    pub(super) fn give_up(&mut self, cx: &mut Context, key: OpKey, error: &Error) {
        let error =
            if self.sender.ops.has_left(key) { error.clone().in_flight() } else { error.clone() };
        self.finish(cx, key, Some(error));
    }

    /// Ends an operation, at whatever stage it is, unless it has been given up.
    pub(super) fn finish(&mut self, cx: &mut Context, key: OpKey, error: Option<Error>) {
        let Some(peer) = self.sender.ops.get(key).map(|op| &mut self.peers[op.peer]) else {
            return;
        };
        let Some(mut op) = peer.remove_op(&mut self.sender.ops, key) else { return };
        if let Work::Send { rndv, .. } = &op.work
            && let Some(offer) = rndv.offer()
        {
            cx.agenda.tasks().spent_offers.push((peer.link(), offer));
        }
        peer.note_headway(&mut cx.agenda);
        cx.queues.notify();
        match error {
            _ if op.is_repeat => return,
            Some(Error::PeerGone { .. }) if self.kind == EndpointType::Dgram => {
                self.counts.drops += 1
            }
            Some(error) => {
                if !op.is_send()
                    && error != Error::Cancelled
                    && !peer.break_fences(&mut self.sender.ops)
                    && peer.id == op.post.peer
                {
                    self.broken_fences.insert(op.post.peer);
                }
                return self.fail(cx, op, error);
            }
            None => {}
        }
        self.sender.succeed(
            &mut cx.queues,
            &mut peer.counts,
            Summary::of(&op),
            op.take_own_buffer(),
        );
    }

    /// Fails an operation that no peer holds.
    pub(super) fn fail(&mut self, cx: &mut Context, mut op: Op, error: Error) {
        let counts = if self.peers.contains(op.peer) {
            &mut self.peers[op.peer].counts
        } else {
            &mut self.counts
        };
        self.sender.fail(&mut cx.queues, counts, Summary::of(&op), op.take_own_buffer(), error);
    }

    pub fn handle_settled(&mut self, cx: &mut Context, key: PeerKey, frames: u64) {
        let peer = &mut self.peers[key];
        peer.handle_settled(frames);
        while let Some(Inject { post, label, len }) = peer.poll_settled_inject(&mut self.sender.ops)
        {
            self.sender.succeed(
                &mut cx.queues,
                &mut peer.counts,
                Summary::of_send(post, label, len),
                None,
            );
        }
        peer.note_headway(&mut cx.agenda);
        while let Some(op) = self.peers[key].poll_settled() {
            self.finish(cx, op, None);
        }
        cx.queues.notify();
    }
}
