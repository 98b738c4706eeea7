//! Bound addresses, and the endpoints or listeners on their lanes.

use super::lobby::{Guest, Visit};
use super::{Endpoint, Events, Protocol};
use crate::table::Id;
use crate::wire::Identity;
use crate::{PortId, Transport};
use selvedge_core::provider::random_u64;
use selvedge_core::{Address, EndpointType, Result};

#[derive(Clone, Copy)]
pub(super) enum Tenant {
    Endpoint(Id<Endpoint>),
    Listener(Id<Events>),
}

pub(super) struct Port {
    pub address: Address,
    pub identity: Identity,
    lanes: Vec<(u16, Tenant)>,
}

impl Protocol {
    pub(super) fn bind(
        &mut self,
        transport: &mut impl Transport,
        wanted: Option<&Address>,
    ) -> Result<(PortId, Address)> {
        let wanted = wanted.map(|address| transport.resolve(address)).transpose()?;
        let identity = Identity(random_u64()?);
        let (port, address) = transport.bind(wanted.as_ref())?;
        self.ports.insert(port, Port { address: address.clone(), identity, lanes: Vec::new() });
        Ok((port, address))
    }

    pub fn listen(
        &mut self,
        transport: &mut impl Transport,
        wanted: Option<&Address>,
        events: Id<Events>,
    ) -> Result<(PortId, Address)> {
        self.check_type(EndpointType::Msg)?;
        let (port, address) = self.bind(transport, wanted)?;
        self.open_lane(port, 0, Tenant::Listener(events));
        Ok((port, address))
    }

    pub(super) fn tenant(&self, port: PortId, lane: u16) -> Option<Tenant> {
        let lanes = &self.ports.get(&port)?.lanes;
        lanes.iter().find(|(number, _)| *number == lane).map(|(_, tenant)| *tenant)
    }

    pub(super) fn open_lane(&mut self, port: PortId, lane: u16, tenant: Tenant) {
        self.ports.entry(port).and_modify(|port| port.lanes.push((lane, tenant)));
    }

    /// Frees a lane, and with the last one the address. Requests already reported stay open.
    pub fn close_lane(&mut self, transport: &mut impl Transport, id: PortId, lane: u16) {
        let Some(port) = self.ports.get_mut(&id) else { return };
        port.lanes.retain(|(number, _)| *number != lane);
        if !port.lanes.is_empty() {
            return;
        }
        self.ports.remove(&id);
        transport.unbind(id);
        let unheard =
            |guest: &Guest| guest.port == Some(id) && matches!(guest.visit, Visit::Arrived);
        for guest in self.lobby.guests.select(unheard) {
            let link = self.lobby.guests[guest].link;
            self.lobby.leave(link);
            self.close_link(transport, link);
        }
    }
}
