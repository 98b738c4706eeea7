//! Messages that arrived before their receive, and what they cost.

use std::hash::{Hash, Hasher};
use std::hint::cold_path;
use std::mem;

use rustc_hash::FxHashMap;
use selvedge_core::provider::Span;
use selvedge_core::{
    Address, Claim, EndpointType, Error, Filter, Identity, Incarnation, Label, PeerId, Result,
};

use super::delivery::{Envelope, deliver_plain};
use super::landing::{Landing, PostedRecv};
use super::receiver::Receiver;

use super::{Context, Endpoint};
use crate::matching::{Age, Arrived, Place, UnexpectedQueue};
use crate::peer::Directory;
use crate::proto::eager::{self, SHORT};
use crate::proto::rndv::Rts;
use crate::util::{FifoSlot, PeerKey, RndvKey};

pub(super) enum Body {
    Short([u8; SHORT]),
    Long(Vec<u8>),
    Rts(Rts),
    /// It is an RTS whose payload is on its way to a pool buffer.
    Fetching(RndvKey),
    /// It was an RTS, and its sender has gone or given it up.
    Lost(Box<Error>),
}

/// Senders that have departed from one address count as one.
#[derive(Clone)]
pub(super) enum Origin {
    Peer(PeerKey),
    Departed(Identity),
}

impl Origin {
    #[inline]
    pub fn identity<'a>(&'a self, peers: &'a Directory) -> &'a Identity {
        match self {
            Self::Peer(key) => &peers[*key].identity,
            Self::Departed(identity) => identity,
        }
    }

    fn key(&self) -> Result<PeerKey, &Address> {
        match self {
            Self::Peer(key) => Ok(*key),
            Self::Departed(identity) => Err(identity.address()),
        }
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Origin {}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// All the origins of one sender's messages, given the peers at its address. Revising only some would
/// change their order.
fn origins(address: &Address, peers: &[PeerKey]) -> Vec<Origin> {
    let departed = Origin::Departed(Identity::new(address.clone(), Incarnation::default()));
    peers.iter().copied().map(Origin::Peer).chain([departed]).collect()
}

pub(super) struct UnexpectedMsg {
    pub envelope: Envelope,
    pub origin: Origin,
    pub body: Body,
    /// Whether it counts against the cap. If not, it holds its peer's credit or has no payload here.
    pub is_capped: bool,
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

    fn is_lagging(&self) -> bool {
        matches!(self.body, Body::Fetching(_))
    }
}

impl UnexpectedMsg {
    pub fn is_eager(&self) -> bool {
        matches!(self.body, Body::Short(_) | Body::Long(_))
    }

    pub fn cost(&self) -> usize {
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
    /// The messages whose payloads are on their way.
    lagging: usize,
}

impl Unexpected {
    pub fn new(cap: usize) -> Self {
        let (queue, claimed) = Default::default();
        Self { queue, claimed, cap, capped_bytes: 0, other_bytes: 0, lagging: 0 }
    }

    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = &UnexpectedMsg> {
        self.queue.iter().chain(self.claimed.values())
    }

    /// The memory that its messages take, bookkeeping included.
    pub fn bytes(&self) -> usize {
        self.capped_bytes + self.other_bytes
    }

    /// Only what peers leave behind can put it past its cap.
    pub fn is_past_cap(&self) -> bool {
        self.capped_bytes > self.cap
    }

    #[inline(always)]
    pub fn lagging(&self) -> usize {
        self.lagging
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

    /// The same for a receive that does not wait for a slow sender.
    pub fn find_whole(&mut self, filter: &Filter) -> Option<Spot> {
        if self.lagging > 0 {
            self.queue.find_past_lagging(filter).map(Spot::Queued)
        } else {
            self.find(filter)
        }
    }

    /// Some of the next messages that a filter takes, after a search with it. Places stay as they are.
    pub fn upcoming(&self, filter: &Filter, most: usize) -> impl Iterator<Item = &UnexpectedMsg> {
        self.queue.upcoming(filter, most)
    }

    /// The age of the message at `spot`, which must be removed next. With `None`, that of one which arrives now.
    pub fn age(&mut self, spot: Option<Spot>) -> Option<Age> {
        match spot {
            Some(Spot::Claimed(_)) => None,
            Some(Spot::Queued(place)) => Some(self.queue.age(Some(place))),
            None => Some(self.queue.age(None)),
        }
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
        self.queue.end_detours();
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

    /// Labels a stranger's messages when it enters the address vector. `peers` are all that have its address. The id is
    /// for those that are `named`, and for what one `holder` or any has left behind.
    pub fn name_sender(
        &mut self,
        address: &Address,
        peers: &[PeerKey],
        (named, holder): (&[PeerKey], Option<Incarnation>),
        id: PeerId,
    ) {
        self.revise(&origins(address, peers), |message| {
            let is_named = match &message.origin {
                Origin::Peer(key) => named.contains(key),
                Origin::Departed(identity) => {
                    holder.is_none_or(|holder| holder == identity.incarnation())
                }
            };
            if is_named {
                message.envelope.sender.get_or_insert(id);
            }
            true
        });
    }

    /// Undoes that.
    pub fn forget_sender(&mut self, address: &Address, peers: &[PeerKey], id: PeerId) {
        self.revise(&origins(address, peers), |message| {
            message.envelope.sender.take_if(|sender| *sender == id);
            true
        });
    }

    /// Drops a peer's RTSs, and returns how many. One stays to fail its receive if it was claimed, or if dropping it
    /// would hide a gap before a later message.
    pub fn lose_requests(&mut self, peer: PeerKey, error: &Error) -> usize {
        let (mut later_survives, before) = (false, self.other_bytes);
        self.revise(&[Origin::Peer(peer)], |message| {
            match message.body {
                Body::Rts(_) => message.body = Body::Lost(Box::new(error.clone())),
                Body::Lost(_) => {}
                // Its receive may have been told of it, so it fails one as it would have had it never been set aside.
                Body::Fetching(_) => return true,
                Body::Short(_) | Body::Long(_) => later_survives = true,
            }
            later_survives
        });
        (before - self.other_bytes) / eager::cost(0)
    }

    /// Drops a peer's RTSs that no receive has taken or claimed, and returns their operations.
    pub fn withdraw_requests(&mut self, peer: PeerKey) -> Vec<u64> {
        let mut ops = Vec::new();
        self.queue.revise(&[Origin::Peer(peer)], |message| {
            let Body::Rts(rts) = message.body else { return true };
            ops.push(rts.op);
            false
        });
        self.other_bytes -= ops.len() * eager::cost(0);
        ops
    }

    /// Gives a lagging message the body that it now has. Returns whether that is its whole payload.
    pub fn end_lag(&mut self, peer: PeerKey, fetch: RndvKey, body: Body) -> bool {
        let (mut body, mut whole) = (Some(body), None);
        self.revise(&[Origin::Peer(peer)], |message| {
            if let Some(body) =
                body.take_if(|_| matches!(message.body, Body::Fetching(key) if key == fetch))
            {
                message.body = body;
                message.is_capped = message.is_eager();
                whole = message.is_capped.then(|| message.cost());
            }
            true
        });
        self.lagging -= 1;
        if let Some(cost) = whole {
            (self.other_bytes, self.capped_bytes) =
                (self.other_bytes - eager::cost(0), self.capped_bytes + cost);
        }
        whole.is_some()
    }

    /// Cuts messages loose from a peer that has gone. `peers` are all that have its address.
    pub fn orphan(&mut self, peer: PeerKey, identity: &Identity, peers: &[PeerKey]) {
        let mut newly_capped = 0;
        self.revise(&origins(identity.address(), peers), |message| {
            if message.origin == Origin::Peer(peer) {
                message.origin = Origin::Departed(identity.clone());
                if message.is_eager() && !mem::replace(&mut message.is_capped, true) {
                    newly_capped += message.cost();
                }
            }
            true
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
    pub(super) fn restore(&mut self, age: Age, origin: Origin, mut envelope: Envelope, body: Body) {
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
        self.note_stored(cx, envelope.label);
    }

    /// Takes a message out of store, and gives back what it held.
    #[inline(always)]
    pub(super) fn unstore(&mut self, cx: &mut Context, spot: Spot) -> Option<UnexpectedMsg> {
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

    /// Gives a receive the message at `spot`, if that is short and the oldest, and the receive takes it as it is.
    #[inline(always)]
    pub(super) fn try_deliver_head(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        receive: &mut PostedRecv,
    ) -> bool {
        let Receiver { unexpected: store, delivery, bound, .. } = &mut self.receiver;
        let is_head = matches!(spot, Spot::Queued(Place::Head));
        // A short message owns nothing, and is delivered from where it lies.
        if is_head
            && bound.is_empty()
            && !self.is_shown_full
            && let Some(UnexpectedMsg {
                envelope,
                origin: Origin::Peer(_),
                body: Body::Short(bytes),
                is_capped: true,
            }) = store.get(spot)
            && !delivery.is_stranger(envelope.sender)
            && let Some(slot) = cx.queues.spare_slot(delivery.queue)
            && let Some(entry) = deliver_plain(
                receive,
                *envelope,
                Span::from(bytes).take(envelope.len),
                Some(&cx.pool),
            )
        {
            let len = envelope.len;
            slot.fill(entry);
            store.capped_bytes -= eager::cost(len);
            store.queue.forget_head();
            delivery.count_plain(&mut cx.queues, 1, len);
            return true;
        }
        false
    }

    /// The same, for any whole message.
    pub(super) fn try_deliver_stored(
        &mut self,
        cx: &mut Context,
        spot: Spot,
        receive: &mut PostedRecv,
    ) -> bool {
        let Receiver { unexpected: store, delivery, bound, .. } = &mut self.receiver;
        let Some(message) = store.get(spot).filter(|message| message.is_capped && bound.is_empty())
        else {
            return false;
        };
        let bytes = match &message.body {
            Body::Short(bytes) => Span::from(bytes).take(message.envelope.len),
            Body::Long(bytes) => bytes.into(),
            _ => return false,
        };
        delivery.try_deliver(cx, receive, message.envelope, bytes)
            && self.unstore(cx, spot).is_some()
    }

    pub(super) fn deliver_unexpected(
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
