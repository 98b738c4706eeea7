//! Finds or makes the link that leads to a peer.

use super::endpoint::Connection;
use super::link::{Link, Standing};
use super::{Endpoint, Protocol};
use crate::table::Id;
use crate::wire::{Frame, VERSION};
use crate::{LinkId, Transport};
use selvedge_core::{Address, EndpointType, Error, PeerId, Result};

impl Endpoint {
    /// Makes the next post to the link's peer choose a link again.
    pub(super) fn unroute(&mut self, link: &Link) {
        if let Some(route) = link.peer.and_then(|peer| self.routes.get_mut(peer.index())) {
            route.take_if(|(_, routed)| *routed == link.id);
        }
    }
}

impl Protocol {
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
        let known = self.vectors[endpoint.bindings.vector].id_of(&address);
        self.links.insert(Link::new(link, id, address, self.shape));
        self.links[link].peer = known.filter(|_| endpoint.kind != EndpointType::Msg);
        &mut self.links[link]
    }
}

pub(super) fn names_a_peer() -> Error {
    Error::invalid("a connected endpoint has one peer, so its posts name none")
}
