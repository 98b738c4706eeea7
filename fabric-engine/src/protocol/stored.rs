//! Messages that arrived before their receive, and what they cost.

use selvedge_core::provider::Span;
use selvedge_core::{Address, Claim, EndpointType, Error, Filter, PeerId};
use smallvec::SmallVec;

use super::link::cost;
use super::receive::{Envelope, Landing};
use super::transfer::Announcement;
use super::{Endpoint, Protocol};
use crate::LinkId;
use crate::matching::{Addressed, UnexpectedPlace};
use crate::table::Id;

pub(super) enum Body {
    /// The payload is here. It is charged to `unexpected_cap`, unless it holds a link's credit.
    Eager {
        bytes: SmallVec<[u8; 32]>,
        holds_credit: bool,
    },
    Announced(Announcement),
    /// It was announced, and its sender has gone.
    Lost(Box<Error>),
}

pub(super) struct Stored {
    pub envelope: Envelope,
    address: Address,
    /// The link that it came by, while that lives.
    link: Option<LinkId>,
    pub body: Body,
}

impl Addressed for Stored {
    fn origin(&self) -> &Address {
        &self.address
    }

    fn tag(&self) -> Option<u64> {
        self.envelope.label.tag
    }

    fn sender(&self) -> Option<PeerId> {
        self.envelope.sender
    }
}

impl Stored {
    fn cost(&self) -> usize {
        cost(if let Body::Eager { bytes, .. } = &self.body { bytes.len() } else { 0 })
    }
}

/// Where a stored message is.
#[derive(Clone, Copy)]
pub(super) enum Spot {
    Unexpected(UnexpectedPlace),
    Claimed(Claim),
}

impl Endpoint {
    /// The place and length of the stored message that a receive would take.
    pub(super) fn find_stored(
        &mut self,
        filter: &Filter,
        claim: Option<Claim>,
    ) -> Option<(Spot, usize)> {
        if let Some(claim) = claim {
            return Some((Spot::Claimed(claim), self.claimed.get(&claim)?.envelope.len));
        }
        let place = self.unexpected.find(filter)?;
        Some((Spot::Unexpected(place), self.unexpected.get(place)?.envelope.len))
    }

    fn forget(&mut self, address: &Address, cost: usize) {
        self.statistics.unexpected_bytes -= cost as u64;
        if let Some(count) = self.stored_from.get_mut(address) {
            *count -= 1;
            if *count == 0 {
                self.stored_from.remove(address);
            }
        }
    }

    /// Relabels stored messages when their sender enters or leaves the address vector.
    pub(super) fn rename_sender(&mut self, address: &Address, peer: Option<PeerId>) {
        if !self.stored_from.contains_key(address) {
            return;
        }
        let rename = |stored: &mut Stored| {
            if stored.address == *address {
                stored.envelope.sender = peer;
                stored.envelope.stranger = peer.is_none().then(|| address.clone());
            }
            true
        };
        self.claimed.values_mut().all(rename);
        self.unexpected.revise(address, rename);
    }

    /// Cuts stored messages loose from a dead link. An announced one is dropped, unless that would
    /// hide a gap before a later message, or it was claimed: then it stays to fail its receive.
    pub(super) fn orphan_stored(&mut self, link: LinkId, address: &Address, error: &Error) {
        if !self.stored_from.contains_key(address) {
            return;
        }
        let mut orphan = |stored: &mut Stored| {
            stored.link = None;
            match &mut stored.body {
                Body::Eager { bytes, holds_credit } => {
                    self.common_bytes +=
                        if std::mem::take(holds_credit) { cost(bytes.len()) } else { 0 };
                }
                body => *body = Body::Lost(Box::new(error.clone())),
            }
        };
        self.claimed.values_mut().filter(|stored| stored.link == Some(link)).for_each(&mut orphan);
        let (mut later_survives, mut dropped) = (false, 0);
        self.unexpected.revise(address, |stored| {
            if stored.link != Some(link) {
                return true;
            }
            orphan(stored);
            later_survives |= matches!(stored.body, Body::Eager { .. });
            dropped += usize::from(!later_survives);
            later_survives
        });
        (0..dropped).for_each(|_| self.forget(address, cost(0)));
    }
}

impl Protocol {
    /// Keeps an eager message, whose credit was counted as owed.
    #[inline(never)]
    pub(super) fn store_eager(&mut self, id: LinkId, envelope: Envelope, payload: Span<'_>) {
        let link = &mut self.links[id];
        let (endpoint, charge) = (&mut self.endpoints[link.endpoint], cost(payload.len()));
        let holds_credit = endpoint.common_bytes + charge > endpoint.settings.unexpected_cap;
        if !holds_credit {
            endpoint.common_bytes += charge;
        } else if endpoint.kind == EndpointType::Dgram {
            endpoint.statistics.drops += 1;
            return;
        } else {
            link.owed -= charge;
            link.withheld += charge;
        }
        let mut bytes = SmallVec::from_elem(0, payload.len());
        payload.copy_to(&mut bytes);
        self.store(id, envelope, Body::Eager { bytes, holds_credit });
    }

    pub(super) fn store(&mut self, id: LinkId, envelope: Envelope, body: Body) {
        let (serial, link) = (self.next_serial(), &self.links[id]);
        let endpoint = &mut self.endpoints[link.endpoint];
        let stored = Stored { envelope, address: link.address.clone(), link: Some(id), body };
        endpoint.statistics.unexpected_bytes += stored.cost() as u64;
        *endpoint.stored_from.entry(link.address.clone()).or_default() += 1;
        if let Some(unclaimed) = endpoint.show_to_watches(&mut self.queues, stored, serial) {
            endpoint.unexpected.push(unclaimed);
        }
    }

    /// Takes a message out of store, and gives back what it held.
    pub(super) fn unstore(&mut self, id: Id<Endpoint>, spot: Spot) -> Option<Stored> {
        let endpoint = &mut self.endpoints[id];
        let stored = match spot {
            Spot::Unexpected(place) => endpoint.unexpected.remove(place),
            Spot::Claimed(claim) => endpoint.claimed.remove(&claim),
        }?;
        let charge = stored.cost();
        endpoint.forget(&stored.address, charge);
        match (&stored.body, stored.link) {
            (Body::Eager { holds_credit: true, .. }, Some(id)) => {
                self.links[id].withheld -= charge;
                self.links[id].owed += charge;
                self.links.wake(id);
            }
            (Body::Eager { .. }, _) => endpoint.common_bytes -= charge,
            (Body::Announced(announcement), _) => self.links[announcement.link].announced -= 1,
            (Body::Lost(_), _) => {}
        }
        Some(stored)
    }

    pub(super) fn deliver_stored(&mut self, id: Id<Endpoint>, spot: Spot, mut landing: Landing) {
        let Some(Stored { envelope, body, .. }) = self.unstore(id, spot) else { return };
        match body {
            Body::Eager { bytes, .. } => {
                landing.buffer.write_at(0, (&bytes).into());
                self.received(id, landing, envelope);
            }
            Body::Announced(announcement) => self.start_transfer(announcement, landing, envelope),
            Body::Lost(error) => self.end_landing(id, landing, envelope, 0, Some(*error)),
        }
    }
}
