//! Bound addresses, and the endpoints or listeners on their lanes.

use rustc_hash::FxHashMap;
use selvedge_core::provider::random_u64;
use selvedge_core::{Address, Result};

use crate::endpoint::Lane;
use crate::transport::{PortId, Transport};
use crate::util::{EndpointKey, EventsKey};
use crate::wire::Incarnation;

#[derive(Clone, Copy)]
pub(super) enum Tenant {
    Endpoint(EndpointKey),
    Listener(EventsKey),
}

struct Port {
    address: Address,
    lanes: Vec<(u16, Tenant)>,
}

#[derive(Default)]
pub(super) struct Ports(FxHashMap<PortId, Port>);

impl Ports {
    /// Returns the address and its lane 0, which must then be [opened](Self::open).
    pub fn bind(
        &mut self,
        transport: &mut impl Transport,
        wanted: Option<&Address>,
    ) -> Result<(Address, Lane)> {
        let wanted = wanted.map(|address| transport.resolve(address)).transpose()?;
        let incarnation = Incarnation(random_u64()?);
        let (port, address) = transport.bind(wanted.as_ref())?;
        self.0.insert(port, Port { address: address.clone(), lanes: Vec::new() });
        Ok((address, Lane { port, number: 0, incarnation }))
    }

    /// Who is on a lane, and the port's address.
    pub fn tenant(&self, port: PortId, lane: u16) -> Option<(Tenant, &Address)> {
        let Port { address, lanes } = self.0.get(&port)?;
        lanes.iter().find(|(number, _)| *number == lane).map(|(_, tenant)| (*tenant, address))
    }

    pub fn is_bound(&self, port: PortId) -> bool {
        self.0.contains_key(&port)
    }

    pub fn open(&mut self, lane: Lane, tenant: Tenant) {
        self.0.entry(lane.port).and_modify(|port| port.lanes.push((lane.number, tenant)));
    }

    /// Frees a lane. Returns whether it was the last, and so the port must be unbound.
    pub fn close(&mut self, lane: Lane) -> bool {
        let Some(port) = self.0.get_mut(&lane.port) else { return false };
        port.lanes.retain(|(number, _)| *number != lane.number);
        port.lanes.is_empty() && self.0.remove(&lane.port).is_some()
    }
}
