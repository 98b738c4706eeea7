//! How an endpoint stores a message that no receive waits for, and later delivers it.

use std::hint::cold_path;

use selvedge_core::provider::Span;
use selvedge_core::{EndpointType, Error, Label};

use super::{Body, Origin, Spot, UnexpectedMsg};
use crate::endpoint::delivery::{Envelope, deliver_plain};
use crate::endpoint::landing::{Landing, PostedRecv};
use crate::endpoint::receiver::Receiver;
use crate::endpoint::{Context, Endpoint};
use crate::matching::{Age, Arrived};
use crate::proto::eager::{self, SHORT};
use crate::proto::rndv::Rts;
use crate::util::{FifoSlot, PeerKey};

#[inline(always)]
fn keep(
    slot: FifoSlot<'_, UnexpectedMsg>,
    key: PeerKey,
    envelope: Envelope,
    is_capped: bool,
    bytes: Span<'_>,
) {
    let (origin, body) = (Origin::Peer(key), Body::Short([0; SHORT]));
    match &mut slot.fill(UnexpectedMsg { envelope, origin, body, is_capped }).body {
        Body::Short(room) if bytes.len() <= SHORT => bytes.copy_to(room),
        body => *body = Body::Long(bytes.to_vec()),
    }
}

impl Endpoint {
    /// Keeps an eager message that no receive waits for, if that takes no more than putting it in place.
    #[inline(always)]
    pub(in crate::endpoint) fn store_at_once(
        &mut self,
        key: PeerKey,
        envelope: Envelope,
        bytes: Span<'_>,
    ) -> bool {
        let Receiver { unexpected: store, watches, bound, ceiling, sharing, .. } =
            &mut self.receiver;
        let capped_bytes = store.capped_bytes + eager::cost(bytes.len());
        if bytes.len() <= SHORT
            && capped_bytes <= store.cap
            && watches.is_empty()
            && bound.is_empty()
            && !sharing.is_member()
            && let Some(slot) = store.queue.spare_slot()
        {
            (store.capped_bytes, *ceiling) = (capped_bytes, 0);
            keep(slot, key, envelope, true, bytes);
            return true;
        }
        false
    }

    /// Keeps any eager message, for which its peer has been charged.
    pub(in crate::endpoint) fn store_eager(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        envelope: Envelope,
        bytes: Span<'_>,
    ) {
        let (store, cost) = (&mut self.receiver.unexpected, eager::cost(bytes.len()));
        let is_capped = store.capped_bytes + cost <= store.cap;
        if is_capped {
            store.capped_bytes += cost;
        } else if self.kind == EndpointType::Dgram {
            return self.counts.drops += 1;
        } else {
            store.other_bytes += cost;
            self.peers[key].withhold(&mut cx.agenda, cost);
        }
        keep(store.queue.slot(), key, envelope, is_capped, bytes);
        self.note_stored(cx, envelope.label);
    }

    fn note_stored(&mut self, cx: &mut Context, label: Label) {
        self.receiver.ceiling = 0;
        self.note_shared_arrival(cx, label);
        self.review_watches(cx);
        self.watch_bound(cx);
    }

    /// Puts back a message that a pooled receive had taken.
    pub(in crate::endpoint) fn restore(
        &mut self,
        age: Age,
        origin: Origin,
        mut envelope: Envelope,
        body: Body,
    ) {
        if let Origin::Peer(key) = origin {
            envelope.sender = self.peers[key].id;
        }
        let (store, mut message) = (
            &mut self.receiver.unexpected,
            UnexpectedMsg { envelope, origin, body, is_capped: false },
        );
        message.is_capped = message.is_eager();
        *(if message.is_capped { &mut store.capped_bytes } else { &mut store.other_bytes }) +=
            message.cost();
        store.lagging += usize::from(message.is_lagging());
        if let (Origin::Peer(key), false) = (&message.origin, message.is_capped) {
            self.peers[*key].inbound.unmatched += 1;
        }
        store.queue.restore(age, message);
        self.receiver.ceiling = 0;
    }

    pub(in crate::endpoint) fn store_rts(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        envelope: Envelope,
        rts: Rts,
    ) {
        let (store, origin) = (&mut self.receiver.unexpected, Origin::Peer(key));
        let message = UnexpectedMsg { envelope, origin, body: Body::Rts(rts), is_capped: false };
        store.other_bytes += message.cost();
        store.queue.slot().fill(message);
        self.peers[key].inbound.unmatched += 1;
        self.note_stored(cx, envelope.label);
    }

    /// Takes a message out of store, and gives back what it held.
    #[inline(always)]
    pub(in crate::endpoint) fn unstore(
        &mut self,
        cx: &mut Context,
        spot: Spot,
    ) -> Option<UnexpectedMsg> {
        let store = &mut self.receiver.unexpected;
        let message = store.remove(spot)?;
        if message.is_capped {
            store.capped_bytes -= eager::cost(message.envelope.len);
            if self.is_shown_full && !store.is_past_cap() {
                self.show_fullness(cx);
            }
            return Some(message);
        }
        cold_path();
        store.other_bytes -= message.cost();
        if message.is_lagging() {
            store.lagging -= 1;
            store.queue.end_detours();
        }
        match message.origin {
            Origin::Peer(key) if message.is_eager() => {
                self.peers[key].release(&mut cx.agenda, message.cost());
            }
            Origin::Peer(key) => self.peers[key].inbound.unmatched -= 1,
            Origin::Departed(_) => {}
        }
        Some(message)
    }

    /// Gives a receive the message at `spot`, if that is short, and the receive takes it as it is.
    #[inline(always)]
    pub(in crate::endpoint) fn try_deliver_stored(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        receive: &mut PostedRecv,
    ) -> bool {
        let Receiver { unexpected: store, delivery, bound, .. } = &mut self.receiver;
        // A short message owns nothing, and is delivered from where it lies.
        if let Spot::Queued(place) = spot
            && bound.is_empty()
            && !self.is_shown_full
            && let Some(&UnexpectedMsg {
                envelope,
                origin: Origin::Peer(_),
                body: Body::Short(ref bytes),
                is_capped: true,
            }) = store.get(spot)
            && delivery.try_deliver(
                cx,
                envelope,
                #[inline(always)]
                |pool| deliver_plain(receive, envelope, Span::from(bytes).take(envelope.len), pool),
            )
        {
            store.capped_bytes -= eager::cost(envelope.len);
            store.queue.forget(place);
            return true;
        }
        false
    }

    pub(in crate::endpoint) fn deliver_unexpected(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        landing: Landing,
        is_named: bool,
    ) {
        let Some(UnexpectedMsg { envelope, origin, body, .. }) = self.unstore(cx, spot) else {
            return;
        };
        let (delivery, sender) = (&mut self.receiver.delivery, origin.identity(&self.peers));
        let bytes = match (&body, &origin) {
            (Body::Short(bytes), _) => Span::from(bytes).take(envelope.len),
            (Body::Long(bytes), _) => bytes.into(),
            (Body::Rts(rts), Origin::Peer(key)) => {
                return self.start_rndv(cx, *key, *rts, (landing, is_named), envelope);
            }
            (Body::Fetching(fetch), _) => {
                return self.receiver.rndv.hand_over(*fetch, landing, is_named);
            }
            (Body::Lost(error), _) => {
                cold_path();
                let lost = Some(Error::clone(error));
                return delivery.complete(&mut cx.queues, landing, envelope, lost, sender);
            }
            (Body::Rts(_), Origin::Departed(_)) => unreachable!("an RTS is lost with its peer"),
        };
        delivery.deliver(&mut cx.queues, landing, envelope, bytes, sender);
    }
}
