//! Small messages that go straight to the transport.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{
    Buffer, Completion, CompletionKind, CompletionLevel, Counted, Message, PeerId,
};

use crate::protocol::endpoint::{Phase, Settings};
use crate::protocol::link::{Link, Standing, cost};
use crate::protocol::outbound::{Op, Stage, Work};
use crate::protocol::queues::QueueWriter;
use crate::protocol::underway::Underway;
use crate::protocol::{Endpoint, Litter, Protocol};
use crate::table::Id;
use crate::wire::{Frame, Label};
use crate::{Outgoing, Shape, Transport};

/// What a message carries: a buffer that its completion gives back, or borrowed bytes.
pub(crate) trait Payload {
    /// `None` if the bytes are in several runs.
    fn bytes(&self) -> Option<Span<'_>>;
    fn into_buffer(self) -> Option<Buffer>;
}

impl Payload for Buffer {
    #[inline(always)]
    fn bytes(&self) -> Option<Span<'_>> {
        self.span()
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        Some(self)
    }
}

impl Payload for &[u8] {
    #[inline(always)]
    fn bytes(&self) -> Option<Span<'_>> {
        Some(Span::from(self))
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        None
    }
}

/// The frame for a message that can go whole and unanswered, returning `owed` credit.
#[inline(always)]
fn eager(shape: Shape, message: &Message<impl Payload>, owed: usize) -> Option<Outgoing<'_>> {
    let bytes = message.payload.bytes().filter(|bytes| bytes.len() <= shape.max_eager)?;
    if message.level == CompletionLevel::Delivery || message.post.fence {
        return None;
    }
    let label = Label { tag: message.tag, data: message.data };
    Some(Outgoing::new(Frame::plain_eager(label, owed as u32), &[], bytes))
}

/// The way to a peer, while nothing waits to go ahead of a new message and this side is not congested.
pub(crate) struct Clearway<'a> {
    endpoint: &'a mut Endpoint,
    link: &'a mut Link,
    writer: QueueWriter<'a>,
    ops: &'a mut Underway<Op>,
    serial: &'a mut u64,
    litter: &'a mut Litter,
    /// Sends that have completed, for the counters.
    completed: u64,
}

impl Clearway<'_> {
    /// How many more sends may be outstanding. A peer with none may have one regardless.
    #[inline(always)]
    fn depth(&self) -> usize {
        let Settings { send_depth, peer_depth, .. } = self.endpoint.settings;
        send_depth
            .saturating_sub(self.endpoint.sends)
            .min(peer_depth.saturating_sub(self.link.outstanding))
    }

    /// Hands a message to the transport, and returns its length. [`end`](Self::end) must follow.
    #[inline(always)]
    pub fn emit(
        &mut self,
        transport: &mut impl Transport,
        message: &Message<impl Payload>,
    ) -> Option<usize> {
        let frame = eager(transport.shape(), message, self.link.owed)?;
        let len = frame.body.len();
        if self.link.credit < cost(len)
            || self.writer.room() == 0
            || !transport.send(self.link.id, frame)
        {
            return None;
        }
        self.link.lent -= mem::take(&mut self.link.owed);
        Some(len)
    }

    /// [Emits](Self::emit) messages for as long as they go to `peer`, and returns how many went.
    #[inline(always)]
    fn emit_all(
        &mut self,
        transport: &mut impl Transport,
        peer: Option<PeerId>,
        messages: &[Message],
    ) -> usize {
        let (shape, mut credit, mut owed) = (transport.shape(), self.link.credit, self.link.owed);
        let most = self.writer.room().min(if shape.settles_later {
            self.depth().max(1)
        } else {
            usize::MAX
        });
        let frames = messages[..most.min(messages.len())].iter().map_while(move |message| {
            let frame = eager(shape, message, mem::take(&mut owed))
                .filter(|_| message.post.peer == peer)?;
            credit = credit.checked_sub(cost(frame.body.len()))?;
            Some(frame)
        });
        let sent = transport.send_all(self.link.id, frames);
        if sent > 0 {
            self.link.lent -= mem::take(&mut self.link.owed);
        }
        sent
    }

    /// Completes a message that was emitted, or leaves it to complete once it has settled.
    #[inline(always)]
    pub fn end(&mut self, transport: &impl Transport, message: Message<impl Payload>, len: usize) {
        let Message { payload, tag, data, level, post, .. } = message;
        self.spend(1, len);
        if transport.shape().settles_later && level == CompletionLevel::Transmit {
            *self.serial += 1;
            let work = Work::Send { label: Label { tag, data }, level };
            let op = Op::new(self.link.id, *self.serial, post, work, len, payload.into_buffer());
            let op = self.ops.insert(Op { stage: Stage::Settling, ..op });
            self.link.settling.push_back((self.link.frames_sent, op));
            self.link.outstanding += 1;
            self.endpoint.sends += 1;
            return;
        }
        self.complete(1, len);
        if !post.silent {
            let slot = self.writer.slot();
            let entry =
                Completion::new(CompletionKind::Send, post.context, len, payload.into_buffer());
            slot.fill(entry.with_tag(tag).with_peer(post.peer));
        } else if let Some(buffer) = payload.into_buffer() {
            cold_path();
            self.litter.push(buffer);
        }
    }

    /// [Ends](Self::end) so many messages from the front.
    #[inline(always)]
    fn end_all(
        &mut self,
        transport: &impl Transport,
        messages: &mut VecDeque<Message>,
        count: usize,
    ) {
        let (mut plain, mut total) = (0, 0);
        if !transport.shape().settles_later {
            plain = self.writer.push_run(
                0..count,
                #[inline(always)]
                |_| {
                    let Message { payload, tag, post, .. } =
                        messages.pop_front_if(|next| !next.post.silent)?;
                    total += payload.len();
                    let entry = Completion::new(
                        CompletionKind::Send,
                        post.context,
                        payload.len(),
                        Some(payload),
                    );
                    Some(entry.with_tag(tag).with_peer(post.peer))
                },
            );
            self.spend(plain, total);
            self.complete(plain, total);
        }
        for message in messages.drain(..count - plain) {
            let len = message.payload.len();
            self.end(transport, message, len);
        }
    }

    #[inline(always)]
    fn spend(&mut self, messages: usize, bytes: usize) {
        self.link.frames_sent += messages as u64;
        self.link.credit -= bytes + messages * cost(0);
    }

    #[inline(always)]
    fn complete(&mut self, messages: usize, bytes: usize) {
        self.completed += messages as u64;
        self.endpoint.statistics.messages_sent += messages as u64;
        self.endpoint.statistics.bytes_sent += bytes as u64;
    }

    /// What [`Protocol::count_sends`] must now be given.
    #[inline(always)]
    pub fn uncounted(self) -> Option<u64> {
        (!self.endpoint.bindings.counters.is_empty()).then_some(self.completed)
    }
}

impl Protocol {
    #[inline(always)]
    pub fn clearway(&mut self, id: Id<Endpoint>, peer: Option<PeerId>) -> Option<Clearway<'_>> {
        let Self { endpoints, links, queues, ops, serial, litter, .. } = self;
        let endpoint = &mut endpoints[id];
        let link = links.get_mut(endpoint.route(peer)?)?;
        let in_the_way = link.backlog.len()
            | link.control.len()
            | link.withheld
            | usize::from(link.told_congested);
        if endpoint.phase != Phase::Open || link.standing != Standing::Open || in_the_way != 0 {
            return None;
        }
        let writer = queues.writer(endpoint.bindings.send_queue);
        Some(Clearway { endpoint, link, writer, ops, serial, litter, completed: 0 })
            .filter(|way| way.link.outstanding == 0 || way.depth() > 0)
    }

    #[inline(always)]
    pub fn count_sends(&mut self, id: Id<Endpoint>, uncounted: Option<u64>) {
        if let Some(amount) = uncounted {
            cold_path();
            self.endpoints[id].count_many(&mut self.queues, Counted::Sends, true, amount);
        }
    }

    /// Sends messages from the front, for as long as they go to one peer and nothing is in the way.
    /// Returns whether any went.
    #[inline(never)]
    pub fn send_run(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        messages: &mut VecDeque<Message>,
    ) -> bool {
        let Some(peer) = messages.front().map(|first| first.post.peer) else { return false };
        let Some(mut way) = self.clearway(id, peer) else { return false };
        let sent = way.emit_all(transport, peer, messages.as_slices().0);
        way.end_all(transport, messages, sent);
        let uncounted = way.uncounted();
        self.count_sends(id, uncounted);
        sent > 0
    }
}
