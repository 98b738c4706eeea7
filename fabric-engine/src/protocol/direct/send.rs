//! Small messages that go straight to the transport.

use std::collections::VecDeque;

use selvedge_core::provider::Span;
use selvedge_core::{
    Buffer, Completion, CompletionKind, CompletionLevel, Counted, Message, PeerId,
};

use crate::protocol::endpoint::Phase;
use crate::protocol::link::{Link, Standing, cost};
use crate::protocol::outbound::{Op, Stage, Work};
use crate::protocol::queues::Outlet;
use crate::protocol::{Endpoint, Litter, Protocol};
use crate::table::{Id, Table};
use crate::wire::{Frame, Grant, Label};
use crate::{Outgoing, Transport};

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

/// The way to a peer, while nothing waits to go ahead of a new message and this side is not congested.
pub(crate) struct Clearway<'a> {
    endpoint: &'a mut Endpoint,
    link: &'a mut Link,
    outlet: Outlet<'a>,
    ops: &'a mut Table<Op>,
    serial: &'a mut u64,
    litter: &'a mut Litter,
    /// Sends that have completed, for the counters.
    completed: u64,
}

impl Clearway<'_> {
    #[inline(always)]
    fn has_depth(&self) -> bool {
        let settings = &self.endpoint.settings;
        self.endpoint.sends < settings.send_depth && self.link.outstanding < settings.peer_depth
    }

    /// Hands a message to the transport, and returns its length. [`end`](Self::end) must follow.
    #[inline(always)]
    pub fn emit(
        &mut self,
        transport: &mut impl Transport,
        message: &Message<impl Payload>,
    ) -> Option<usize> {
        let (shape, bytes) = (transport.shape(), message.payload.bytes()?);
        let (label, charge) = (Label { tag: message.tag, data: message.data }, cost(bytes.len()));
        let may_go = bytes.len() <= shape.max_eager
            && message.level != CompletionLevel::Delivery
            && !message.post.fence
            && (!shape.settles_later || self.has_depth())
            && self.link.credit >= charge
            && !self.outlet.is_full();
        let grant = Grant { credit: self.link.owed as u32, congested: false };
        let header = Frame::Eager { label, ack: None }.encode(grant, bytes, |frame| frame.header);
        if !(may_go && transport.send(self.link.id, Outgoing::new(header, &[], bytes))) {
            return None;
        }
        self.link.frames_sent += 1;
        self.link.lent -= std::mem::take(&mut self.link.owed);
        self.link.credit -= charge;
        Some(bytes.len())
    }

    /// Completes a message that was emitted, or leaves it to complete once it has settled.
    #[inline(always)]
    pub fn end(&mut self, transport: &impl Transport, message: Message<impl Payload>, len: usize) {
        let Message { payload, tag, data, level, post, .. } = message;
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
        self.completed += 1;
        self.endpoint.statistics.messages_sent += 1;
        self.endpoint.statistics.bytes_sent += len as u64;
        if !post.silent {
            let slot = self.outlet.slot();
            let entry =
                Completion::new(CompletionKind::Send, post.context, len, payload.into_buffer());
            slot.fill(entry.with_tag(tag).with_peer(post.peer));
        } else if let Some(buffer) = payload.into_buffer() {
            self.litter.push(buffer);
        }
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
        let outlet = queues.outlet(endpoint.bindings.send_queue);
        Some(Clearway { endpoint, link, outlet, ops, serial, litter, completed: 0 })
            .filter(Clearway::has_depth)
    }

    #[inline(always)]
    pub fn count_sends(&mut self, id: Id<Endpoint>, uncounted: Option<u64>) {
        if let Some(amount) = uncounted {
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
        let before = messages.len();
        while let Some(next) = messages.front().filter(|next| next.post.peer == peer)
            && let Some(len) = way.emit(transport, next)
            && let Some(sent) = messages.pop_front()
        {
            way.end(transport, sent, len);
        }
        let uncounted = way.uncounted();
        self.count_sends(id, uncounted);
        messages.len() < before
    }
}
