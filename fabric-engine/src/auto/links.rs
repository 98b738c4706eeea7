//! The members' connections, and the links that they make up.

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Result};
use slab::Slab;

use super::bond::{Bond, Nonce};
use super::member::{Member, MemberLink};
use crate::transport::{LinkId, PortId, Ticket};

/// The engine's numbers: even ones are the local transport's links, and odd ones are routes.
#[inline(always)]
pub(super) fn local_link(LinkId(index): LinkId) -> LinkId {
    LinkId(index << 1)
}

#[inline]
pub(super) fn route_link(route: usize) -> LinkId {
    LinkId(route << 1 | 1)
}

pub(super) enum Way {
    Local(LinkId),
    Route(usize),
}

#[inline(always)]
pub(super) fn way(LinkId(index): LinkId) -> Way {
    if index & 1 == 0 { Way::Local(LinkId(index >> 1)) } else { Way::Route(index >> 1) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// Its first frame will show what it is for.
    Arriving(PortId),
    /// It was refused or has died, and is about to be closed.
    Nobody,
    Route(usize),
}

/// By member, and then by link.
#[derive(Default)]
pub(super) struct Owners(Vec<Vec<Option<Owner>>>);

impl Owners {
    #[inline]
    pub fn get(&self, MemberLink { member, link }: MemberLink) -> Option<Owner> {
        *self.0.get(member)?.get(link.0)?
    }

    pub fn set(&mut self, MemberLink { member, link }: MemberLink, owner: Option<Owner>) {
        self.0.resize(self.0.len().max(member + 1), Vec::new());
        let links = &mut self.0[member];
        links.resize(links.len().max(link.0 + 1), None);
        links[link.0] = owner;
    }

    pub fn all_of(&self, owner: Owner) -> Vec<MemberLink> {
        let all = self.0.iter().enumerate().flat_map(|(member, links)| {
            (0..links.len()).map(move |index| MemberLink { member, link: LinkId(index) })
        });
        all.filter(|link| self.get(*link) == Some(owner)).collect()
    }
}

pub(super) struct Connections {
    pub members: Vec<Member>,
    pub owners: Owners,
}

impl Connections {
    pub fn connect(
        &mut self,
        member: usize,
        from: Option<PortId>,
        address: &Address,
        route: usize,
    ) -> Result<MemberLink> {
        let link =
            MemberLink { member, link: self.members[member].transport.connect(from, address)? };
        self.owners.set(link, Some(Owner::Route(route)));
        Ok(link)
    }

    pub fn close(&mut self, link: MemberLink) {
        self.owners.set(link, None);
        self.members[link.member].transport.close(link.link);
    }

    pub fn abort(&mut self, link: MemberLink) {
        self.owners.set(link, None);
        self.members[link.member].transport.abort(link.link);
    }
}

/// A link that leaves shared memory.
pub(super) enum Route {
    /// To or from an address of one provider. Frames pass as they would on a domain of that provider.
    Direct(MemberLink),
    Bond(Box<Bond>),
}

/// What is to be done with a connection that is no part of a route.
pub(super) enum Stray {
    Refuse,
    Close,
}

#[derive(Default)]
pub(super) struct Routes {
    pub all: Slab<Route>,
    /// The bonds that peers have dialed, by their nonces, and the ports that they called.
    pub accepted: FxHashMap<Nonce, (PortId, usize)>,
    /// The bond of each move, since a ticket names no link.
    pub moves: FxHashMap<Ticket, usize>,
    /// Bonds that may have to be tended.
    pub dirty: Vec<usize>,
    pub strays: Vec<(MemberLink, Stray)>,
    /// Whether a connection has gone down since this was cleared.
    pub has_death: bool,
}

impl Routes {
    pub fn bond(&mut self, route: usize) -> Option<&mut Bond> {
        if let Route::Bond(bond) = self.all.get_mut(route)? { Some(bond) } else { None }
    }

    /// Follows anything that may have given a bond work.
    #[inline]
    pub fn touch(&mut self, route: usize) {
        if self.bond(route).is_some_and(|bond| bond.is_dirty) && self.dirty.last() != Some(&route) {
            self.dirty.push(route);
        }
    }
}
