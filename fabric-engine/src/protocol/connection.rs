//! Connected endpoints: connect, accept, reject and shutdown.

use selvedge_core::provider::Span;
use selvedge_core::{Address, ConnectRequest, EndpointType, Error, EventKind, ObjectId, Result};

use super::endpoint::Connection;
use super::link::Standing;
use super::lobby::{Guest, Visit};
use super::{Endpoint, Protocol, Violation};
use crate::table::Id;
use crate::wire::{Frame, MAX_PRIVATE_DATA};
use crate::{LinkId, Transport};

fn check_private_data(data: &[u8]) -> Result<()> {
    if data.len() > MAX_PRIVATE_DATA {
        return Err(Error::too_large("private data", data.len(), MAX_PRIVATE_DATA));
    }
    Ok(())
}

impl Endpoint {
    fn check_connected_type(&self) -> Result<()> {
        self.check_open()?;
        if self.kind != EndpointType::Msg {
            return Err(Error::unsupported(format!("connections on {} endpoints", self.kind)));
        }
        Ok(())
    }

    fn check_unused(&self) -> Result<()> {
        self.check_connected_type()?;
        match self.connection {
            Connection::Unused => Ok(()),
            _ => Err(Error::invalid("an endpoint connects only once; make a new one")),
        }
    }
}

impl Protocol {
    pub fn connect(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        address: &Address,
        private_data: &[u8],
    ) -> Result<()> {
        self.endpoints[id].check_unused()?;
        check_private_data(private_data)?;
        let address = transport.resolve(address)?;
        let link = self.dial(transport, id, address, private_data)?;
        self.links[link].standing = Standing::Requested;
        self.endpoints[id].connection = Connection::Linked(link);
        Ok(())
    }

    fn asking_guest(&self, request: ObjectId) -> Result<Option<Id<Guest>>> {
        let guest = Id::from_word(request.index_in(self.domain, "connection request")?);
        let found = self.lobby.guests.get(guest);
        Ok(found.filter(|guest| matches!(guest.visit, Visit::Asking)).map(|_| guest))
    }

    pub fn accept(
        &mut self,
        id: Id<Endpoint>,
        request: &ConnectRequest,
        private_data: &[u8],
    ) -> Result<()> {
        self.endpoints[id].check_unused()?;
        check_private_data(private_data)?;
        let address = request.peer().clone();
        let Some(guest) = self.asking_guest(request.id())? else {
            return Err(Error::peer_gone(address, "it gave up before it was accepted"));
        };
        let link = self.lobby.guests[guest].link;
        self.lobby.leave(link);
        self.attach(link, id, address);
        self.links.tell(link, Frame::Accept, private_data.into());
        let endpoint = &mut self.endpoints[id];
        (endpoint.connection, endpoint.was_connected) = (Connection::Linked(link), true);
        endpoint.report(&mut self.queues, EventKind::connected(Vec::new()));
        Ok(())
    }

    pub fn reject(&mut self, request: ObjectId, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data)?;
        if let Some(guest) = self.asking_guest(request)? {
            self.lobby.turn_away(guest, Frame::Reject, private_data.into());
        }
        Ok(())
    }

    pub fn shutdown(&mut self, transport: &mut impl Transport, id: Id<Endpoint>) -> Result<()> {
        self.endpoints[id].check_connected_type()?;
        match self.endpoints[id].connection {
            Connection::Unused => return Err(Error::NotConnected),
            Connection::Linked(link) => self.end_link(transport, link, &Error::Cancelled),
            Connection::Ended(_) => return Ok(()),
        }
        self.fail_receives(id, None, &Error::Cancelled);
        self.endpoints[id].connection = Connection::Ended(Error::Closed);
        Ok(())
    }

    /// Takes the listener's `Accept` or `Reject`.
    pub(super) fn on_answer(
        &mut self,
        id: LinkId,
        answer: Frame,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let link = &mut self.links[id];
        if link.standing != Standing::Requested || body.len() > MAX_PRIVATE_DATA {
            return Err("an answer to no request");
        }
        let (endpoint, private_data) = (&mut self.endpoints[link.endpoint], body.to_vec());
        if answer == Frame::Accept {
            (link.standing, endpoint.was_connected) = (Standing::Open, true);
            endpoint.report(&mut self.queues, EventKind::connected(private_data));
            self.links.wake(id);
        } else {
            let cause = "it rejected the connection";
            let error = Error::peer_gone(link.address.clone(), cause);
            endpoint.connection = Connection::Ended(error);
            endpoint.report(&mut self.queues, EventKind::rejected(private_data));
            self.doom(id, cause.into());
        }
        Ok(())
    }
}
