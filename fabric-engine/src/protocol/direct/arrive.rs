//! Small messages from a known sender, that match plain receives in the order posted.

use std::hint::cold_path;
use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{Completion, CompletionKind, Counted, EndpointType, PeerId};

use crate::matching::{Fresh, Indexed};
use crate::protocol::Protocol;
use crate::protocol::link::{Standing, cost};
use crate::protocol::receive::{Target, Waiting};
use crate::wire::{Frame, Grant};
use crate::{FrameHeader, LinkId};

type Arrival<'a> = (FrameHeader, Span<'a>);

/// Uses up the receive in `place` on a frame, or changes nothing.
#[inline(always)]
fn deliver(
    header: FrameHeader,
    bytes: Span<'_>,
    sender: Option<PeerId>,
    place: &mut Fresh<Waiting>,
    older: &Indexed<Waiting>,
) -> Option<(Completion, Grant)> {
    let (label, grant) = Frame::decode_plain_eager(header)?;
    let Some((filter, Waiting { context, silent: false, target: Target::Single(buffer) })) = place
    else {
        return None;
    };
    if !filter.admits(label.tag, sender)
        || older.find(label.tag, sender).is_some()
        || !buffer.try_write(bytes)
    {
        return None;
    }
    let context = *context;
    let buffer = match place.take() {
        Some((_, Waiting { target: Target::Single(buffer), .. })) => Some(buffer),
        // There is no other, and saying so spares a call to drop it.
        other => {
            mem::forget(other);
            None
        }
    };
    let FrameHeader([_, tag, data]) = header;
    let entry =
        Completion::new(CompletionKind::Recv, context, bytes.len(), buffer).with_peer(sender);
    Some((entry.with_words((label.tag.is_some(), tag), (label.data.is_some(), data)), grant))
}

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
        let (mut other, mut total, mut credit, mut congested) = (None, 0, 0, false);
        let (places, older) = endpoint.posted.next_up();
        let count = self.queues.writer(endpoint.bindings.recv_queue).push_run(
            places.iter_mut(),
            #[inline(always)]
            |place| {
                let frame @ (header, bytes) = frames.next()?;
                let Some((entry, grant)) = deliver(header, bytes, sender, place, older) else {
                    other = Some(frame);
                    return None;
                };
                (total, credit, congested) =
                    (total + bytes.len(), credit + u64::from(grant.credit), grant.congested);
                Some(entry)
            },
        );
        let other = other.or_else(
            #[inline(always)]
            || frames.next(),
        );
        if count == 0 {
            return other;
        }
        endpoint.posted.took(count);
        endpoint.receives -= count;
        endpoint.statistics.messages_received += count as u64;
        endpoint.statistics.bytes_received += total as u64;
        if !endpoint.bindings.counters.is_empty() {
            cold_path();
            endpoint.count_many(&mut self.queues, Counted::Receives, true, count as u64);
        }
        // These took no memory of ours, so their credit can be checked afterwards.
        let share = self.shape.share;
        let granted = Grant { credit: credit.try_into().unwrap_or(u32::MAX), congested };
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
