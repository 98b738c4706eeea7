//! Address vectors, and the route from a peer's id to a link.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, EndpointType, Error, PeerId, Result};

use super::endpoint::Connection;
use super::link::{Link, Standing};
use super::{Endpoint, Protocol};
use crate::table::Id;
use crate::wire::{Frame, VERSION};
use crate::{LinkId, Transport};

#[derive(Default)]
pub(crate) struct Vector {
    /// Each index's generation and present address.
    places: Vec<(u8, Option<Address>)>,
    free: BinaryHeap<Reverse<usize>>,
    ids: FxHashMap<Address, PeerId>,
}

impl Vector {
    pub fn peer_at(&self, index: usize) -> Option<PeerId> {
        let (generation, address) = self.places.get(index)?;
        address.as_ref().map(|_| PeerId::new(index, *generation))
    }

    pub fn lookup(&self, peer: PeerId) -> Result<&Address> {
        let place =
            self.places.get(peer.index()).filter(|_| self.peer_at(peer.index()) == Some(peer));
        place.and_then(|(_, address)| address.as_ref()).ok_or(Error::UnknownPeer(peer))
    }

    fn add(&mut self, address: &Address) -> Result<PeerId> {
        if self.ids.len() == PeerId::CAPACITY {
            let limit = PeerId::CAPACITY;
            return Err(Error::invalid(format!("an address vector holds at most {limit} peers")));
        }
        let Reverse(index) = self.free.pop().unwrap_or_else(|| {
            self.places.push((0, None));
            Reverse(self.places.len() - 1)
        });
        self.places[index].1 = Some(address.clone());
        let peer = PeerId::new(index, self.places[index].0);
        self.ids.insert(address.clone(), peer);
        Ok(peer)
    }

    fn remove(&mut self, peer: PeerId) -> Result<Address> {
        let address = self.lookup(peer)?.clone();
        let place = &mut self.places[peer.index()];
        *place = (place.0.wrapping_add(1), None);
        self.free.push(Reverse(peer.index()));
        self.ids.remove(&address);
        Ok(address)
    }
}

impl Protocol {
    fn users_of(&self, vector: Id<Vector>) -> Vec<Id<Endpoint>> {
        self.endpoints.select(|endpoint| {
            endpoint.bindings.vector == vector && endpoint.kind != EndpointType::Msg
        })
    }

    pub fn insert_peer(&mut self, vector: Id<Vector>, address: &Address) -> Result<PeerId> {
        if let Some(peer) = self.vectors[vector].ids.get(address) {
            return Ok(*peer);
        }
        let peer = self.vectors[vector].add(address)?;
        for id in self.users_of(vector) {
            for link in self.endpoints[id].links.get(address).into_iter().flatten() {
                self.links[*link].peer = Some(peer);
            }
            self.endpoints[id].rename_sender(address, Some(peer));
        }
        Ok(peer)
    }

    pub fn remove_peer(
        &mut self,
        transport: &mut impl Transport,
        vector: Id<Vector>,
        peer: PeerId,
    ) -> Result<()> {
        let address = self.vectors[vector].remove(peer)?;
        let cause = "it was removed from the address vector";
        let error = Error::peer_gone(address.clone(), cause);
        for id in self.users_of(vector) {
            for link in self.endpoints[id].links.get(&address).cloned().unwrap_or_default() {
                self.cut(transport, link, &error);
            }
            self.fail_receives(id, Some(peer), &error);
            self.endpoints[id].rename_sender(&address, None);
            self.endpoints[id].refusals.remove(&address);
        }
        Ok(())
    }

    /// The link that carries posts to `peer`, connecting if there is none.
    #[inline]
    pub(super) fn route(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        peer: Option<PeerId>,
    ) -> Result<LinkId> {
        match self.endpoints[id].route(peer) {
            Some(link) => Ok(link),
            None => self.new_route(transport, id, peer),
        }
    }

    #[cold]
    fn new_route(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        peer: Option<PeerId>,
    ) -> Result<LinkId> {
        let endpoint = &self.endpoints[id];
        let peer = match (endpoint.kind, peer, &endpoint.connection) {
            (EndpointType::Msg, None, Connection::Ended(error)) => return Err(error.clone()),
            (EndpointType::Msg, None, _) => return Err(Error::NotConnected),
            (EndpointType::Msg, Some(_), _) => return Err(names_a_peer()),
            (_, None, _) => return Err(Error::invalid("name the peer with .to(peer)")),
            (_, Some(peer), _) => peer,
        };
        let address = self.vectors[endpoint.bindings.vector].lookup(peer)?.clone();
        self.endpoints[id].refusals.remove(&address).map_or(Ok(()), Err)?;
        let link = match self.endpoints[id].links.get(&address) {
            Some(links) => links[0],
            None => self.dial(transport, id, address, &[])?,
        };
        let routes = &mut self.endpoints[id].routes;
        routes.resize(routes.len().max(peer.index() + 1), None);
        routes[peer.index()] = Some((peer, link));
        Ok(link)
    }

    /// Starts a link and queues its greeting.
    pub(super) fn dial(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        address: Address,
        private_data: &[u8],
    ) -> Result<LinkId> {
        let link = transport.connect(self.endpoints[id].port, &address)?;
        tracing::debug!(%address, "connecting");
        self.attach(link, id, address);
        if self.shape.is_lossy {
            return Ok(link);
        }
        let endpoint = &self.endpoints[id];
        let known_as = transport.introduce(link, &endpoint.address);
        let own = known_as.as_str().as_bytes();
        let (endpoint_type, lane, address_len) = (endpoint.kind, endpoint.lane(), own.len() as u16);
        let identity = self.identity(id);
        let hello = Frame::Hello { version: VERSION, endpoint_type, lane, address_len, identity };
        self.links.tell(link, hello, [own, private_data].concat());
        self.links[link].known_as = Some(known_as);
        if self.confirms(id) {
            self.links[link].standing = Standing::Requested;
        }
        Ok(link)
    }

    /// Gives a link to an endpoint.
    pub(super) fn attach(&mut self, link: LinkId, id: Id<Endpoint>, address: Address) -> &mut Link {
        let endpoint = &mut self.endpoints[id];
        endpoint.links.entry(address.clone()).or_default().push(link);
        let known = self.vectors[endpoint.bindings.vector].ids.get(&address).copied();
        self.links.insert(Link::new(link, id, address, self.shape));
        self.links[link].peer = known.filter(|_| endpoint.kind != EndpointType::Msg);
        &mut self.links[link]
    }
}

pub(super) fn names_a_peer() -> Error {
    Error::invalid("a connected endpoint has one peer, so its posts name none")
}
