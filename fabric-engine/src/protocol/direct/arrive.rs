//! Small messages from a known sender, that match plain receives in the order posted.

use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{Completion, CompletionKind, Counted, EndpointType};

use crate::protocol::Protocol;
use crate::protocol::link::{Standing, cost};
use crate::protocol::receive::{Target, Waiting};
use crate::wire::{Frame, Grant};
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
        let (endpoint, sender) = (&mut self.endpoints[link.endpoint], link.peer);
        if sender.is_none() && endpoint.kind != EndpointType::Msg {
            return frames.next();
        }
        let mut writer = self.queues.writer(endpoint.bindings.recv_queue);
        let (mut count, mut total, mut granted) = (0, 0, Grant::default());
        let (places, older) = endpoint.posted.next_up();
        let mut places = places.iter_mut();
        let other = loop {
            let Some(frame @ (header, bytes)) = frames.next() else { break None };
            let (Some((label, grant)), Some(place)) =
                (Frame::decode_plain_eager(header), places.next())
            else {
                break Some(frame);
            };
            let Some((filter, Waiting { context, silent: false, target: Target::Single(buffer) })) =
                place
            else {
                break Some(frame);
            };
            if !filter.admits(label.tag, sender)
                || older.find(label.tag, sender).is_some()
                || !buffer.try_write(bytes)
            {
                break Some(frame);
            }
            let (slot, context) = (writer.quiet_slot(), *context);
            let buffer = match place.take() {
                Some((_, Waiting { target: Target::Single(buffer), .. })) => Some(buffer),
                // There is no other, and saying so spares a call to drop it.
                other => {
                    mem::forget(other);
                    None
                }
            };
            let entry = Completion::new(CompletionKind::Recv, context, bytes.len(), buffer);
            slot.fill(entry.with_peer(sender).with_tag(label.tag).with_data(label.data));
            granted = Grant { credit: granted.credit.saturating_add(grant.credit), ..grant };
            (count, total) = (count + 1, total + bytes.len());
        };

        if count == 0 {
            return other;
        }
        writer.announce();
        endpoint.posted.took(count);
        endpoint.receives -= count;
        endpoint.statistics.messages_received += count as u64;
        endpoint.statistics.bytes_received += total as u64;
        if !endpoint.bindings.counters.is_empty() {
            endpoint.count_many(&mut self.queues, Counted::Receives, true, count as u64);
        }
        // These took no memory of ours, so their credit can be checked afterwards.
        let share = self.shape.share;
        match link
            .take_grant(granted, share)
            .and_then(|()| link.charge(total + count * cost(0), share))
        {
            Err(violation) => self.doom_faulty(id, violation),
            Ok(()) if link.owes_grant(share) || !link.backlog.is_empty() => self.links.wake(id),
            Ok(()) => {}
        }
        other
    }
}
