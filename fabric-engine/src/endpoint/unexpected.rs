//! Messages that arrived before their receive, and what they cost.

use std::hint::cold_path;
use std::mem;

use rustc_hash::FxHashMap;
use selvedge_core::provider::Span;
use selvedge_core::{Address, Claim, EndpointType, Error, Filter, Label, PeerId, Result};

use super::delivery::Envelope;
use super::landing::Landing;
use super::receiver::Receiver;
use super::{Context, Endpoint};
use crate::matching::{Arrived, Place, UnexpectedQueue};
use crate::peer::Directory;
use crate::proto::eager::{self, SHORT};
use crate::proto::rndv::Rts;
use crate::util::{FifoSlot, PeerKey};

pub(super) enum Body {
    Short([u8; SHORT]),
    Long(Vec<u8>),
    Rts(Rts),
    /// It was an RTS, and its sender has gone.
    Lost(Box<Error>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Peer(PeerKey),
    Departed(Address),
}

impl Origin {
    #[inline]
    pub fn address<'a>(&'a self, peers: &'a Directory) -> &'a Address {
        match self {
            Self::Peer(key) => &peers[*key].address,
            Self::Departed(address) => address,
        }
    }
}

/// All the origins of one sender's messages, given the peers at its address. Revising only some would
/// change their order.
fn origins(address: &Address, peers: &[PeerKey]) -> Vec<Origin> {
    peers.iter().copied().map(Origin::Peer).chain([Origin::Departed(address.clone())]).collect()
}

pub(super) struct UnexpectedMsg {
    pub envelope: Envelope,
    pub origin: Origin,
    pub body: Body,
    /// Whether it counts against the cap. If not, it holds its peer's credit or has no payload here.
    is_capped: bool,
}

impl Arrived for UnexpectedMsg {
    type Origin = Origin;

    fn origin(&self) -> Origin {
        self.origin.clone()
    }

    #[inline(always)]
    fn label(&self) -> Label {
        self.envelope.label
    }

    #[inline(always)]
    fn sender(&self) -> Option<PeerId> {
        self.envelope.sender
    }
}

impl UnexpectedMsg {
    fn is_eager(&self) -> bool {
        matches!(self.body, Body::Short(_) | Body::Long(_))
    }

    fn cost(&self) -> usize {
        eager::cost(if self.is_eager() { self.envelope.len } else { 0 })
    }
}

/// Where an unexpected message is.
#[derive(Clone, Copy)]
pub(crate) enum Spot {
    Queued(Place),
    Claimed(Claim),
}

impl Spot {
    pub const HEAD: Self = Self::Queued(Place::Head);
}

pub(super) struct Unexpected {
    queue: UnexpectedQueue<UnexpectedMsg>,
    claimed: FxHashMap<Claim, UnexpectedMsg>,
    cap: usize,
    capped_bytes: usize,
    other_bytes: usize,
}

impl Unexpected {
    pub fn new(cap: usize) -> Self {
        let (queue, claimed) = Default::default();
        Self { queue, claimed, cap, capped_bytes: 0, other_bytes: 0 }
    }

    /// The memory that its messages take, bookkeeping included.
    pub fn bytes(&self) -> usize {
        self.capped_bytes + self.other_bytes
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the filter takes the oldest message of all, and that is at [`Spot::HEAD`].
    #[inline(always)]
    pub fn has_head_for(&mut self, filter: &Filter) -> bool {
        self.queue.has_head_for(filter)
    }

    #[inline(always)]
    pub fn find(&mut self, filter: &Filter) -> Option<Spot> {
        self.queue.find(filter).map(Spot::Queued)
    }

    #[cold]
    pub fn claimed(&self, claim: Claim) -> Result<Spot> {
        let unknown = || Error::invalid("the claim was used already, or is another endpoint's");
        self.claimed.get(&claim).map(|_| Spot::Claimed(claim)).ok_or_else(unknown)
    }

    #[inline(always)]
    pub fn get(&mut self, spot: Spot) -> Option<&UnexpectedMsg> {
        match spot {
            Spot::Queued(place) => self.queue.get_mut(place).map(|message| &*message),
            Spot::Claimed(claim) => self.claimed.get(&claim),
        }
    }

    #[inline(always)]
    fn remove(&mut self, spot: Spot) -> Option<UnexpectedMsg> {
        match spot {
            Spot::Queued(place) => self.queue.remove(place),
            Spot::Claimed(claim) => self.claimed.remove(&claim),
        }
    }

    /// Sets a message aside, so that only `claim` finds it.
    pub fn claim(&mut self, spot: Spot, claim: Claim) {
        let message = self.remove(spot);
        self.claimed.extend(message.map(|message| (claim, message)));
    }

    /// Shows `keep` the messages from `origins`, as [`UnexpectedQueue::revise`] does. Claimed ones
    /// come last, and stay whatever it says.
    fn revise(&mut self, origins: &[Origin], mut keep: impl FnMut(&mut UnexpectedMsg) -> bool) {
        self.queue.revise(origins, |message| {
            let is_kept = keep(message);
            self.other_bytes -= if is_kept { 0 } else { message.cost() };
            is_kept
        });
        for message in self.claimed.values_mut().filter(|message| origins.contains(&message.origin))
        {
            keep(message);
        }
    }

    /// Relabels messages when their sender enters or leaves the address vector.
    pub fn rename_sender(&mut self, address: &Address, peers: &[PeerKey], id: Option<PeerId>) {
        self.revise(&origins(address, peers), |message| {
            message.envelope.sender = id;
            true
        });
    }

    /// Cuts messages loose from a peer that has gone. An RTS is dropped, unless that would hide a
    /// gap before a later message, or it was claimed: then it stays to fail its receive.
    /// `peers` are all that have its address.
    pub fn orphan(&mut self, peer: PeerKey, address: &Address, peers: &[PeerKey], error: &Error) {
        let (mut later_survives, mut newly_capped) = (false, 0);
        self.revise(&origins(address, peers), |message| {
            if message.origin != Origin::Peer(peer) {
                return true;
            }
            message.origin = Origin::Departed(address.clone());
            if !message.is_eager() {
                message.body = Body::Lost(Box::new(error.clone()));
            } else if !mem::replace(&mut message.is_capped, true) {
                newly_capped += message.cost();
            }
            later_survives |= message.is_eager();
            later_survives
        });
        self.other_bytes -= newly_capped;
        self.capped_bytes += newly_capped;
    }
}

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
    pub(super) fn store_at_once(
        &mut self,
        key: PeerKey,
        envelope: Envelope,
        bytes: Span<'_>,
    ) -> bool {
        let Receiver { unexpected: store, watches, ceiling, .. } = &mut self.receiver;
        let capped_bytes = store.capped_bytes + eager::cost(bytes.len());
        if bytes.len() <= SHORT
            && capped_bytes <= store.cap
            && watches.is_empty()
            && let Some(slot) = store.queue.spare_slot()
        {
            (store.capped_bytes, *ceiling) = (capped_bytes, 0);
            keep(slot, key, envelope, true, bytes);
            return true;
        }
        false
    }

    /// Keeps any eager message, for which its peer has been charged.
    pub(super) fn store_eager(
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
            return self.setbacks.drops += 1;
        } else {
            store.other_bytes += cost;
            self.peers[key].withhold(&mut cx.agenda, cost);
        }
        keep(store.queue.slot(), key, envelope, is_capped, bytes);
        self.note_stored(cx);
    }

    fn note_stored(&mut self, cx: &mut Context) {
        self.receiver.ceiling = 0;
        self.review_watches(cx);
    }

    pub(super) fn store_rts(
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
        self.note_stored(cx);
    }

    /// Takes a message out of store, and gives back what it held.
    #[inline(always)]
    pub(super) fn unstore(&mut self, cx: &mut Context, spot: Spot) -> Option<UnexpectedMsg> {
        let store = &mut self.receiver.unexpected;
        let message = store.remove(spot)?;
        if message.is_capped {
            store.capped_bytes -= eager::cost(message.envelope.len);
            return Some(message);
        }
        cold_path();
        store.other_bytes -= message.cost();
        match message.origin {
            Origin::Peer(key) if message.is_eager() => {
                self.peers[key].release(&mut cx.agenda, message.cost());
            }
            Origin::Peer(key) => self.peers[key].inbound.unmatched -= 1,
            Origin::Departed(_) => {}
        }
        Some(message)
    }

    #[inline(always)]
    pub(super) fn deliver_unexpected(&mut self, cx: &mut Context, spot: Spot, landing: Landing) {
        let Receiver { unexpected: store, delivery, .. } = &mut self.receiver;
        // A short message owns nothing, and is delivered from where it lies.
        if let Spot::Queued(Place::Head) = spot
            && let Some(message) = store.queue.get_mut(Place::Head)
            && let UnexpectedMsg {
                envelope,
                origin: Origin::Peer(key),
                body: Body::Short(bytes),
                is_capped: true,
            } = &*message
            && let Some(slot) = cx.queues.spare_slot(delivery.queue)
        {
            store.capped_bytes -= eager::cost(envelope.len);
            let placed =
                delivery.place(slot, landing, *envelope, Span::from(bytes).take(envelope.len));
            delivery.conclude(&mut cx.queues, placed, || &self.peers[*key].address);
            return store.queue.forget_head();
        }
        self.unstore_and_deliver(cx, spot, landing);
    }

    #[cold]
    #[inline(never)]
    fn unstore_and_deliver(&mut self, cx: &mut Context, spot: Spot, landing: Landing) {
        let Some(UnexpectedMsg { envelope, origin, body, .. }) = self.unstore(cx, spot) else {
            return;
        };
        let (delivery, address) = (&mut self.receiver.delivery, || origin.address(&self.peers));
        let bytes = match (&body, &origin) {
            (Body::Short(bytes), _) => Span::from(bytes).take(envelope.len),
            (Body::Long(bytes), _) => bytes.into(),
            (Body::Rts(rts), Origin::Peer(key)) => {
                return self.start_rndv(cx, *key, *rts, landing, envelope);
            }
            (Body::Lost(error), _) => {
                cold_path();
                let lost = Some(Error::clone(error));
                return delivery.complete(&mut cx.queues, landing, envelope, lost, address());
            }
            (Body::Rts(_), Origin::Departed(_)) => unreachable!("an RTS is lost with its peer"),
        };
        delivery.deliver(&mut cx.queues, landing, envelope, bytes, address);
    }
}
