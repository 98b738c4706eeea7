//! Messages that arrived before their receive, and what they cost.

mod storing;

use std::hash::{Hash, Hasher};
use std::mem;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Claim, Error, Filter, Identity, Incarnation, Label, PeerId, Result};

use super::delivery::Envelope;
use crate::matching::{Age, Arrived, Place, UnexpectedQueue};
use crate::peer::Directory;
use crate::proto::eager::{self, SHORT};
use crate::proto::rndv::Rts;
use crate::util::{PeerKey, RndvKey};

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
