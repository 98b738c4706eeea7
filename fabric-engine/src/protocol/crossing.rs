//! Leaves one link between two connectionless endpoints, even if both dial at once.
//!
//! Where the shape [confirms](crate::Shape::confirms) links, nothing is sent on one before its
//! greeting is answered. If two greetings cross, the link from the lesser address is kept, and the
//! other side moves its backlog there.

use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{Address, EndpointType};

use super::endpoint::Phase;
use super::link::{Link, Standing};
use super::lobby::{Guest, Visit};
use super::namesakes::Holder;
use super::{Endpoint, Protocol, Violation};
use crate::LinkId;
use crate::table::Id;
use crate::wire::{Frame, Identity};

impl Protocol {
    pub(super) fn confirms(&self, id: Id<Endpoint>) -> bool {
        self.shape.confirms && self.endpoints[id].kind == EndpointType::Rdm
    }

    /// Answers the greeting of `guest`, which is the peer at `address`.
    pub(super) fn confirm(&mut self, guest: Id<Guest>, id: Id<Endpoint>, address: Address) {
        if self.contest(guest, id, &address) {
            return;
        }
        let Guest { link, holder, .. } = self.lobby.guests[guest];
        let is_unanswered = |own: &&LinkId| self.links[**own].standing == Standing::Requested;
        let own = self.endpoints[id].links.get(&address).into_iter().flatten().find(is_unanswered);
        match own.map(|own| (*own, self.links[*own].known_as.as_ref())) {
            Some((own, Some(known_as))) if *known_as < address => {
                self.links[own].rivals.push(guest);
                self.lobby.guests[guest].visit = Visit::Crossed(id, address);
                return;
            }
            Some((own, Some(known_as))) if *known_as > address => {
                self.lobby.leave(link);
                self.move_link(own, link);
            }
            _ => {
                self.lobby.leave(link);
                // Not yet reached: it may be a link that its dialer has since given up for ours.
                self.attach(link, id, address);
            }
        }
        self.links[link].holder = Some(holder);
        self.links.tell(link, Frame::Accept, self.identity(id).0.to_le_bytes().into());
    }

    /// Moves all that waits on an unanswered link to `new`.
    fn move_link(&mut self, old: LinkId, new: LinkId) {
        let Some(mut left) = self.links.remove(old) else { return };
        let mut link = Link::new(new, left.endpoint, left.address.clone(), self.shape);
        (link.peer, link.backlog) = (left.peer, mem::take(&mut left.backlog));
        (link.outstanding, link.injected_bytes) = (left.outstanding, left.injected_bytes);
        link.backlog.iter(&self.order).for_each(|op| self.ops.relink(op, |op| op.link = new));
        let endpoint = &mut self.endpoints[link.endpoint];
        let route = link.peer.and_then(|peer| endpoint.routes.get_mut(peer.index())?.as_mut());
        let listed = endpoint.links.get_mut(&link.address).into_iter().flatten();
        for id in listed.chain(route.map(|(_, id)| id)).filter(|id| **id == old) {
            *id = new;
        }
        self.links.insert(link);
        self.lobby.discard(old);
        self.doomed.push((old, "it was given up for the peer's link".into()));
    }

    /// Takes the answer to this side's greeting.
    pub(super) fn on_confirmed(&mut self, id: LinkId, body: Span<'_>) -> Result<(), Violation> {
        if mem::replace(&mut self.links[id].standing, Standing::Open) != Standing::Requested {
            return Err("an answer to no request");
        }
        let (word, _) = body.split_off().ok_or("an answer with no identity")?;
        let (identity, since) = (Identity(u64::from_le(word)), self.lobby.latest.advance());
        self.links[id].holder = Some(Holder { identity, since });
        self.links.release_rivals(id);
        // Any frame but a message tells the peer that the link is wanted.
        self.links.tell(id, Frame::Credit, Vec::new());
        Ok(())
    }

    /// Answers the guests that waited for a link of this side to be answered or lost.
    pub(super) fn review_rivals(&mut self) {
        for guest in mem::take(&mut self.links.released_rivals) {
            let Some(Visit::Crossed(id, address)) =
                self.lobby.guests.get(guest).map(|guest| &guest.visit)
            else {
                continue;
            };
            match self.endpoints.get(*id) {
                Some(endpoint) if endpoint.phase != Phase::Closed => {
                    self.confirm(guest, *id, address.clone())
                }
                _ => self.lobby.turn_away(guest, Frame::TurnAway, b"it closed".into()),
            }
        }
    }
}
