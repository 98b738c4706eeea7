//! Short cuts for the commonest send, receive and arrival.
//!
//! Each looks its objects up once, and either does the whole job or changes nothing and leaves it
//! to the general path. They keep no state for an operation, and move no structure whole.

use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{
    Completion, CompletionKind, CompletionLevel, Counted, EndpointType, Message, PeerId, Receive,
    Room,
};

use super::endpoint::Phase;
use super::link::{Standing, cost};
use super::receive::{Target, Waiting};
use super::{Endpoint, Protocol};
use crate::Transport;
use crate::table::Id;
use crate::wire::{Frame, Label};

impl Protocol {
    /// Sends `bytes` as `message` if nothing is in the way, and counts it. The caller then
    /// completes it, unless it is an inject.
    #[inline(always)]
    pub fn send_directly<P>(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        message: &Message<P>,
        bytes: Span<'_>,
    ) -> bool {
        let (endpoint, shape, charge) =
            (&mut self.endpoints[id], transport.shape(), cost(bytes.len()));
        let Some(link) =
            endpoint.route(message.post.peer).and_then(|link| self.links.get_mut(link))
        else {
            return false;
        };
        let reached =
            if shape.settles_later { CompletionLevel::Inject } else { CompletionLevel::Transmit };
        let label = Label { tag: message.tag, data: message.data };
        let sent = bytes.len() <= shape.max_eager
            && message.level <= reached
            && !message.post.fence
            && endpoint.phase == Phase::Open
            && endpoint.sends < endpoint.settings.send_depth
            && link.outstanding < endpoint.settings.peer_depth
            && link.standing == Standing::Open
            && link.backlog.is_empty()
            && link.control.is_empty()
            && link.credit >= charge
            && self.queues.full(endpoint.bindings.send_queue).is_none()
            && link.emit(transport, Frame::Eager { label, ack: None }, bytes);
        if sent {
            link.credit -= charge;
            endpoint.count_sent(&mut self.queues, bytes.len());
        }
        sent
    }

    /// [`send_directly`](Self::send_directly) for a message that wants a completion.
    #[inline(always)]
    pub fn start_directly(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        message: &Message,
    ) -> bool {
        let buffer = &message.payload;
        buffer.is_contiguous() && self.send_directly(transport, id, message, buffer.span_at(0))
    }

    /// Ends a send that went directly.
    #[inline(always)]
    pub fn end_directly(&mut self, id: Id<Endpoint>, Message { payload, tag, post, .. }: Message) {
        if post.silent {
            return self.litter.push(payload);
        }
        let (slot, len) = (self.queues.slot(self.endpoints[id].bindings.send_queue), payload.len());
        slot.fill(
            Completion::new(CompletionKind::Send, post.context, len, Some(payload))
                .with_tag(tag)
                .with_peer(post.peer),
        );
    }

    /// Whether a receive is a plain one that can do nothing but wait.
    #[inline(always)]
    pub fn can_post_directly(&self, id: Id<Endpoint>, receive: &Receive) -> bool {
        let endpoint = &self.endpoints[id];
        self.is_attended(endpoint, receive.filter.source)
            && matches!(&receive.room, Room::Single(buffer) if buffer.is_writable())
            && receive.claim.is_none()
            && endpoint.phase == Phase::Open
            && endpoint.receives < endpoint.settings.recv_depth
            && endpoint.unexpected.is_empty()
            && self.queues.full(endpoint.bindings.recv_queue).is_none()
    }

    #[inline(always)]
    pub fn post_directly(
        &mut self,
        id: Id<Endpoint>,
        Receive { room, filter, context, silent, .. }: Receive,
    ) {
        let Some(buffer) = room.into_buffer() else { return };
        let endpoint = &mut self.endpoints[id];
        endpoint.receives += 1;
        endpoint
            .posted
            .slot()
            .fill(filter, Waiting { context, silent, target: Target::Single(buffer) });
    }

    /// Delivers a known sender's message if it fits the oldest receive, and that is a plain one.
    #[inline(always)]
    pub(super) fn receive_directly(
        &mut self,
        id: Id<Endpoint>,
        sender: Option<PeerId>,
        label: Label,
        bytes: Span<'_>,
    ) -> bool {
        let (endpoint, len) = (&mut self.endpoints[id], bytes.len());
        if sender.is_none() && endpoint.kind != EndpointType::Msg {
            return false;
        }
        let Some(head) = endpoint.posted.head(label.tag, sender).filter(|head| !head.silent) else {
            return false;
        };
        match &mut head.target {
            Target::Single(buffer) if buffer.len() >= len => buffer.write_at(0, bytes),
            _ => return false,
        }
        let (slot, context) = (self.queues.slot(endpoint.bindings.recv_queue), head.context);
        let buffer = match mem::replace(&mut head.target, Target::Pooled(0)) {
            Target::Single(buffer) => Some(buffer),
            _ => None,
        };
        let entry = Completion::new(CompletionKind::Recv, context, len, buffer);
        slot.fill(entry.with_peer(sender).with_tag(label.tag).with_data(label.data));
        endpoint.posted.drop_head();
        endpoint.receives -= 1;
        endpoint.statistics.messages_received += 1;
        endpoint.statistics.bytes_received += len as u64;
        endpoint.count(&mut self.queues, Counted::Receives, true);
        true
    }
}
