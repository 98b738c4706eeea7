//! Keeps apart two peers that give the same address.
//!
//! One may have restarted there, or both may live, behind a tunnel or NAT. Nothing tells which, and a
//! restarted peer must be reachable at once, so the later one gets the address. The earlier one's
//! link ends after what it delivered, and it is told why.

use selvedge_core::Address;

use super::link::Standing;
use super::lobby::{Guest, Visit};
use super::{Endpoint, Protocol};
use crate::table::Id;
use crate::wire::{Frame, Identity};
use crate::{Cause, LinkId, Transport};

/// Orders links by when they came, since their greetings may be read in another order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Arrival(u64);

impl Arrival {
    pub fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// A claim to an address.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub identity: Identity,
    pub since: Arrival,
}

/// Both ends of the link report this.
pub(super) fn cause(address: &Address) -> Cause {
    format!("another endpoint claimed {address}, after a restart or from behind a tunnel or NAT")
        .into()
}

impl Protocol {
    /// A connected endpoint binds no address, and needs none.
    pub(super) fn identity(&self, id: Id<Endpoint>) -> Identity {
        let port = self.endpoints[id].port.and_then(|port| self.ports.get(&port));
        port.map(|port| port.identity).unwrap_or_default()
    }

    fn holders(&self, id: Id<Endpoint>, address: &Address) -> Vec<(LinkId, Holder)> {
        let links = self.endpoints[id].links.get(address).into_iter().flatten();
        links.filter_map(|link| Some((*link, self.links[*link].holder?))).collect()
    }

    /// Returns whether another holds the address that `guest` gives. If that one came later, the
    /// guest is turned away. Otherwise it waits, so that replies to the other fail and don't reach it.
    pub(super) fn contest(
        &mut self,
        guest: Id<Guest>,
        id: Id<Endpoint>,
        address: &Address,
    ) -> bool {
        let claim = self.lobby.guests[guest].holder;
        let mut holders = self.holders(id, address).into_iter();
        let Some((link, other)) = holders.find(|(_, other)| other.identity != claim.identity)
        else {
            return false;
        };
        if other.since > claim.since {
            self.lobby.turn_away(guest, Frame::TurnAway, cause(address).as_bytes().into());
        } else {
            self.oust(link);
            self.links[link].rivals.push(guest);
            self.lobby.guests[guest].visit = Visit::Crossed(id, address.clone());
        }
        true
    }

    /// For links that are not confirmed, whose peers send at once and so can't be kept waiting.
    pub(super) fn oust_earlier_holders(&mut self, id: Id<Endpoint>, address: &Address) {
        let holders = self.holders(id, address);
        let Some((_, latest)) = holders.iter().max_by_key(|(_, holder)| holder.since) else {
            return;
        };
        for (link, _) in holders.iter().filter(|(_, other)| other.identity != latest.identity) {
            self.oust(*link);
            self.endpoints[id].unroute(&self.links[*link]);
        }
        if let Some(links) = self.endpoints[id].links.get_mut(address) {
            links.sort_by_key(|link| self.links[*link].is_ousted);
        }
    }

    fn oust(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.standing != Standing::Doomed && !std::mem::replace(&mut link.is_ousted, true) {
            // It keeps its standing, and so is still heard, until the transport reports it down.
            self.doomed.push((id, cause(&link.address)));
        }
    }

    pub(super) fn hang_up(&mut self, transport: &mut impl Transport, id: LinkId, cause: Cause) {
        tracing::warn!(%cause, "ending a link");
        self.links.tell(id, Frame::TurnAway, cause.as_bytes().into());
        self.pump(transport, id);
        transport.hang_up(id);
    }
}
