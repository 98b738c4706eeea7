//! Small messages from a known sender, each of which fits the oldest receive.

use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{Completion, CompletionKind, Counted, EndpointType};

use crate::protocol::Protocol;
use crate::protocol::link::{Standing, cost};
use crate::protocol::receive::{Target, Waiting};
use crate::wire::Frame;
use crate::{FrameHeader, LinkId};

type Arrival<'a> = (FrameHeader, Span<'a>);

impl Protocol {
    /// Delivers such messages, and returns the first frame that is something else.
    #[inline(always)]
    pub(in crate::protocol) fn deliver_run<'a>(
        &mut self,
        id: LinkId,
        frames: &mut impl Iterator<Item = Arrival<'a>>,
    ) -> Option<Arrival<'a>> {
        let Some(link) = self.links.get_mut(id).filter(|link| link.standing == Standing::Open)
        else {
            return frames.next();
        };
        let (endpoint, sender, share) =
            (&mut self.endpoints[link.endpoint], link.peer, self.shape.share);
        if sender.is_none() && endpoint.kind != EndpointType::Msg || !endpoint.posted.is_in_order()
        {
            return frames.next();
        }
        let (mut outlet, receives) =
            (self.queues.outlet(endpoint.bindings.recv_queue), endpoint.receives);
        let other = loop {
            let Some(frame @ (header, bytes)) = frames.next() else { break None };
            let Some((label, grant)) = Frame::decode_plain_eager(header) else { break Some(frame) };
            let (credit, lent) =
                (link.credit + grant.credit as usize, link.lent + cost(bytes.len()));
            let Some(mut head) =
                endpoint.posted.head(label.tag, sender).filter(|_| credit.max(lent) <= share)
            else {
                break Some(frame);
            };
            let Some(Waiting { context, silent: false, target: Target::Single(buffer) }) =
                head.receive()
            else {
                break Some(frame);
            };
            if !buffer.try_write(bytes) {
                break Some(frame);
            }
            let (slot, context) = (outlet.slot(), *context);
            let buffer = match head.take().map(|waiting| waiting.target) {
                Some(Target::Single(buffer)) => Some(buffer),
                // There is no other, and saying so spares a call to drop it.
                other => {
                    mem::forget(other);
                    None
                }
            };
            let entry = Completion::new(CompletionKind::Recv, context, bytes.len(), buffer);
            slot.fill(entry.with_peer(sender).with_tag(label.tag).with_data(label.data));
            (link.credit, link.lent, link.peer_congested) = (credit, lent, grant.congested);
            link.owed += cost(bytes.len());
            endpoint.receives -= 1;
            endpoint.statistics.bytes_received += bytes.len() as u64;
        };
        let delivered = (receives - endpoint.receives) as u64;
        endpoint.statistics.messages_received += delivered;
        if !endpoint.bindings.counters.is_empty() {
            endpoint.count_many(&mut self.queues, Counted::Receives, true, delivered);
        }
        // The backlog may be waiting for the credit that came.
        if link.owes_grant(share) || !link.backlog.is_empty() {
            self.links.wake(id);
        }
        other
    }
}
