//! An address is bound on each transport that it names.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Index;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Error, Result};
use slab::Slab;

use super::Auto;
use super::address::{LOCAL, Parts, closeness, is_auto, socket};
use super::links::Owner;
use crate::transport::{PortId, Transport};

/// A port of the local transport, or of a member.
#[derive(Clone, Copy)]
pub(super) struct Door {
    pub member: Option<usize>,
    pub port: PortId,
    ip: Option<IpAddr>,
}

#[derive(Default)]
pub(super) struct Port {
    pub name: Option<String>,
    /// The provider, if the address is that of one alone.
    pub provider: Option<String>,
    pub doors: Vec<Door>,
}

impl Port {
    /// The member's port at which a peer at `address` could best call back.
    pub fn facing(&self, member: usize, address: &Address) -> Option<PortId> {
        let own = self.doors.iter().filter(|door| door.member == Some(member));
        own.max_by_key(|door| closeness(door.ip, address)).map(|door| door.port)
    }
}

#[derive(Default)]
pub(super) struct Ports {
    all: Slab<Port>,
    owners: FxHashMap<(Option<usize>, PortId), PortId>,
}

impl Ports {
    pub fn owner(&self, member: Option<usize>, port: PortId) -> Option<PortId> {
        self.owners.get(&(member, port)).copied()
    }
}

impl Index<PortId> for Ports {
    type Output = Port;

    fn index(&self, port: PortId) -> &Port {
        &self.all[port.0]
    }
}

/// Whether a later try may succeed, so that an endpoint which did without would be the poorer for good.
fn is_passing(error: &Error) -> bool {
    matches!(error, Error::Os { errno: libc::EMFILE | libc::ENFILE | libc::ENOBUFS, .. })
}

/// There is no key, or no port left in the range. The user must hear of that, and not get an endpoint that few can reach.
fn is_against_a_setting(error: &Error) -> bool {
    matches!(error, Error::Os { errno: libc::EACCES | libc::EADDRINUSE, .. })
}

impl<L: Transport, N: Transport> Auto<L, N> {
    pub(super) fn bind_port(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let mut port = Port::default();
        let bound = match address {
            None => self.bind_fresh(&mut port),
            Some(address) if is_auto(address) => {
                Parts::of(address).and_then(|parts| self.bind_parts(&mut port, parts))
            }
            Some(address) => {
                port.provider = Some(address.scheme().into());
                self.bind_single(&mut port, address)
            }
        };
        let address = bound.inspect_err(|_| self.close_doors(&port)).map_err(|error| {
            match (error, address) {
                (Error::AddressInUse(_), Some(whole)) => Error::AddressInUse(whole.clone()),
                (error, _) => error,
            }
        })?;
        let Ports { all, owners } = &mut self.shared.ports;
        let id = PortId(all.vacant_key());
        owners.extend(port.doors.iter().map(|door| ((door.member, door.port), id)));
        all.insert(port);
        Ok((id, address))
    }

    pub(super) fn unbind_port(&mut self, id: PortId) {
        let port = self.shared.ports.all.remove(id.0);
        port.doors
            .iter()
            .for_each(|door| _ = self.shared.ports.owners.remove(&(door.member, door.port)));
        self.close_doors(&port);
        let connections = &mut self.network.connections;
        connections
            .owners
            .all_of(Owner::Arriving(id))
            .into_iter()
            .for_each(|link| connections.close(link));
    }

    /// The local door is the first to open and the last to close, so that no local peer is sent to the network.
    fn close_doors(&mut self, port: &Port) {
        for door in port.doors.iter().rev() {
            match door.member {
                None => self.local.unbind(door.port),
                Some(member) => {
                    self.network.connections.members[member].transport.unbind(door.port)
                }
            }
        }
    }

    fn open_door(
        &mut self,
        port: &mut Port,
        member: Option<usize>,
        address: Option<&Address>,
    ) -> Result<Address> {
        let (id, bound) = match member {
            None => self.local.bind(address),
            Some(member) => self.network.connections.members[member].transport.bind(address),
        }?;
        port.doors.push(Door { member, port: id, ip: socket(&bound).map(|place| place.ip()) });
        Ok(bound)
    }

    fn bind_single(&mut self, port: &mut Port, address: &Address) -> Result<Address> {
        let member =
            (address.scheme() != LOCAL).then(|| self.network.member_for(address)).transpose()?;
        self.open_door(port, member, Some(address))
    }

    fn bind_fresh(&mut self, port: &mut Port) -> Result<Address> {
        port.name = Some(self.open_door(port, None, None)?.location().into());
        let mut parts = Parts { rails: Vec::new(), name: port.name.clone() };
        for member in 0..self.network.connections.members.len() {
            for home in self.network.connections.members[member].homes.clone() {
                match self.open_door(port, Some(member), home.as_ref()) {
                    Ok(rail) => parts.rails.push(rail),
                    Err(error) if is_passing(&error) || is_against_a_setting(&error) => {
                        return Err(error);
                    }
                    Err(error) => tracing::warn!(%error, "an endpoint does without a rail"),
                }
            }
        }
        let all = parts.rails.clone();
        parts.fit();
        let mut is_named = all.iter().map(|rail| parts.rails.contains(rail));
        let unnamed = port.doors.extract_if(1.., |_| is_named.next() == Some(false)).collect();
        self.close_doors(&Port { doors: unnamed, ..Port::default() });
        parts.to_address()
    }

    /// A wildcard is published as the address of each interface. Other hosts may have some of those too, so it gets a name.
    fn bind_parts(&mut self, port: &mut Port, Parts { rails, name }: Parts) -> Result<Address> {
        let mut parts = Parts { rails: Vec::new(), name };
        let (mut unpublished, mut has_wildcard) = (Vec::new(), false);
        parts.local().try_for_each(|local| self.open_door(port, None, Some(&local)).map(drop))?;
        for rail in rails {
            let bound = self.bind_single(port, &rail)?;
            let Some(any) = socket(&bound).filter(|place| place.ip().is_unspecified()) else {
                parts.rails.push(bound);
                continue;
            };
            let at = |ip: &IpAddr| Address::new(bound.scheme(), SocketAddr::new(*ip, any.port()));
            let ips: Vec<_> = self
                .network
                .options
                .interfaces
                .iter()
                .filter(|ip| ip.is_ipv4() || any.is_ipv6())
                .collect();
            let home = if ips.is_empty() { &mut parts.rails } else { &mut unpublished };
            home.push(at(&Ipv4Addr::LOCALHOST.into())?);
            parts.rails.extend(ips.into_iter().map(at).collect::<Result<Vec<_>>>()?);
            has_wildcard = true;
        }
        if parts.name.is_none() {
            let lenders = Parts { rails: [&parts.rails[..], &unpublished].concat(), name: None };
            lenders
                .local()
                .try_for_each(|local| self.open_door(port, None, Some(&local)).map(drop))?;
        }
        if has_wildcard {
            if parts.name.is_none() {
                parts.name = Some(self.open_door(port, None, None)?.location().into());
            }
            parts.fit();
        }
        port.name = parts.name.clone();
        parts.to_address()
    }
}
