//! How links begin.

use std::collections::hash_map::Entry;
use std::net::{SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};

use selvedge_core::provider::random_u64;
use selvedge_core::{Address, Error, Result};
use selvedge_engine::reliable::{Header, Session};
use selvedge_engine::{Cause, CauseKind, LinkId, PortId, Sink, Transport};
use zerocopy::IntoBytes;

use super::witness::Introduction;
use super::{LEAST_MTU, Lead, Link, Route, UdTransport, VERSION, Way};
use crate::fabric::{Label, REFUSED, local};
use crate::sys::{AddressHandle, AhAttr, CmEvent, CmId, Network, WorkCompletion};
use crate::work::WorkId;

/// The connection manager takes seconds to repeat a lost lookup, so a new one is made sooner.
const LOOKUP_AGAIN: Duration = Duration::from_secs(1);
/// These take a minute, at the usual patience.
const LOOKUPS: u32 = 18;
/// Nothing can listen on it, so a host that lives says so at once.
const VACANT_PORT: u16 = 0;

/// The lookups for a link's queue pair.
pub(super) struct Search {
    /// The latest, unless it was refused.
    id: Option<CmId>,
    to: SocketAddr,
    again: Instant,
    made: u32,
    /// Those made since the host last showed that a listener has them, and has yet to read them.
    fruitless: u32,
}

impl Search {
    pub fn new(to: SocketAddr) -> Self {
        Self { id: None, to, again: Instant::now(), made: 0, fruitless: 0 }
    }

    /// A host that answers would have turned the lookups down, had it no listener.
    pub fn handle_host_answer(&mut self) {
        self.fruitless = 0;
    }
}

impl UdTransport {
    pub(super) fn learn(&mut self, mut path: AhAttr, queue_pair: u32) -> Result<Route> {
        // Each lookup has a label of its own, which would cost a handle each.
        path.flow_label = 0;
        let handle = match self.paths.entry(path) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(vacant) => {
                self.handles.push(AddressHandle::new(&self.fabric.active.device, path)?);
                *vacant.insert(self.handles.len() - 1)
            }
        };
        Ok(Route { handle, queue_pair })
    }

    pub(super) fn is_on_efa(&self) -> bool {
        self.fabric.active.port.network == Network::Efa
    }

    /// With no connection manager to ask, an address holds its queue pair's number, as the zone of its GID.
    pub(super) fn bind_on_efa(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let (SocketAddr::V6(mut place), own) =
            (self.fabric.wanted(address)?, self.outbox.pair.number)
        else {
            unreachable!("an EFA port is named by its GID")
        };
        if let Some(address) = address.filter(|_| ![0, own].contains(&place.scope_id())) {
            return Err(Error::bad_address(
                address.as_str(),
                format!(
                    "on EFA an address holds a queue pair's number, and the device gave this domain {own}"
                ),
            ));
        }
        let is_free = |port: &u16| self.fabric.doors.iter().all(|(_, (_, taken))| taken != port);
        let ports = match place.port() {
            // At random, so that a later process with this pair's number hardly has these addresses.
            0 => (random_u64()? as u16).max(1)..=u16::MAX,
            port => port..=port,
        };
        let port = ports.chain((1..=u16::MAX).filter(|_| place.port() == 0)).find(is_free);
        place = SocketAddrV6::new(*place.ip(), port.unwrap_or(place.port()), 0, own);
        let address = Address::new(&self.fabric.scheme, place)?;
        match port {
            Some(port) => Ok((PortId(self.fabric.doors.insert((None, port))), address)),
            None => Err(Error::AddressInUse(address)),
        }
    }

    fn add_link(&mut self, name: u64, door: u16, way: Way) -> usize {
        let mut session = Session::new(self.patience, LEAST_MTU - size_of::<Lead>());
        session.push([self.witnesses.introduction.as_bytes().into()], true);
        let index = self.links.insert(Link {
            session,
            name,
            door,
            way,
            is_introduced: false,
            has_been_answered: false,
            peer: None,
            inquiries: Vec::new(),
            testimonies: 0,
            blocked: false,
            unflushed: false,
            is_down: false,
        });
        self.names.insert(name, index);
        self.touch(index);
        index
    }

    pub(super) fn dial(&mut self, address: &Address) -> Result<LinkId> {
        let to = self.fabric.parse(address)?;
        let way = match to {
            _ if !self.is_on_efa() => Way::Seeking(Search::new(to)),
            SocketAddr::V6(to) if to.scope_id() != 0 => Way::Known(self.learn(
                AddressHandle::path_to(*to.ip(), self.fabric.active.port.number),
                to.scope_id(),
            )?),
            _ => {
                return Err(Error::bad_address(
                    address.as_str(),
                    "on EFA an address is [GID%PAIR]:PORT, as an endpoint prints it",
                ));
            }
        };
        let link = LinkId(self.add_link(random_u64()?, to.port(), way));
        self.look_up(link.0, Instant::now()).map(|()| link).inspect_err(|_| self.close(link))
    }

    /// Packets may now be as long as both ports take.
    #[cold]
    pub(super) fn take_introduction(&mut self, index: usize, theirs: Introduction) {
        let (link, mtu) = (
            &mut self.links[index],
            usize::from(theirs.mtu.get()).min(self.fabric.active.port.mtu).max(LEAST_MTU),
        );
        link.session.set_room(mtu - size_of::<Lead>());
        link.peer = Some(theirs);
        // Broadcom's driver garbles a sender's number above 65,535.
        if let Way::Known(route) = &mut link.way {
            route.queue_pair = theirs.queue_pair.get();
        }
    }

    /// The way to a packet's sender. EFA does not tell it, so there only an introduction does.
    pub(super) fn return_route(&mut self, lead: Lead, done: WorkCompletion) -> Option<Route> {
        let (active, datagram) =
            (&self.fabric.active, self.inbox.bytes(WorkId::of(&done), done.byte_len));
        let data = datagram.skip(AddressHandle::HEADER + size_of::<Lead>());
        let theirs = Introduction::read(data).filter(|_| lead.header.is_first());
        let path = match self.is_on_efa() {
            true => AddressHandle::path_to(theirs?.gid(), active.port.number),
            false => AddressHandle::return_path(&active.device, active.port.number, done, datagram)
                .ok()?,
        };
        self.learn(
            path,
            theirs
                .filter(|_| lead.version == VERSION)
                .map_or(done.src_qp, |theirs| theirs.queue_pair.get()),
        )
        .ok()
    }

    /// Opens the link of a first packet, or tells its sender that there is none.
    #[cold]
    pub(super) fn greet(
        &mut self,
        lead: Lead,
        done: WorkCompletion,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        (lead.is_reset == 0).then_some(())?;
        let (route, name) = (self.return_route(lead, done)?, lead.name.get());
        let door = self
            .fabric
            .doors
            .iter()
            .find(|(_, (_, port))| *port == lead.door.get())
            .map(|(door, _)| door);
        let Some(door) = door.filter(|_| lead.version == VERSION && !self.closed.contains(&name))
        else {
            self.reset(route, name, Header::default());
            return None;
        };
        let index = self.add_link(name, 0, Way::Known(route));
        sink.accepted(LinkId(index), PortId(door));
        Some(index)
    }

    pub(super) fn on_cm_event(&mut self, index: usize, event: CmEvent) -> Result<(), Cause> {
        let Way::Seeking(search) = &mut self.links[index].way else { return Ok(()) };
        let Some(id) = &search.id else { return Ok(()) };
        match event {
            CmEvent::AddressResolved => id.resolve_route().map_err(local)?,
            CmEvent::RouteResolved => id.connect(self.outbox.pair.number, 0, &[])?,
            CmEvent::Established { path, queue_pair, data } => {
                self.links[index].way = Way::Known(self.learn(path, queue_pair).map_err(local)?);
                Introduction::read((&data).into())
                    .into_iter()
                    .for_each(|theirs| self.take_introduction(index, theirs));
                self.end_inquiries(index);
                self.touch(index);
            }
            // A listener's backlog fills while it is stopped, so this is tried again.
            CmEvent::Refused { .. } => search.id = None,
            CmEvent::Ended(cause) => return Err(cause),
            _ => {}
        }
        Ok(())
    }

    /// Makes a link's next lookup.
    pub(super) fn look_up(&mut self, index: usize, now: Instant) -> Result<()> {
        let Way::Seeking(search) = &mut self.links[index].way else { return Ok(()) };
        let was_unanswered = search.id.take().is_some();
        search.id = Some(self.fabric.seek(Label::Link(index), search.to)?);
        let steps = (1 + search.made / 2).min(4);
        search.again = now + LOOKUP_AGAIN.min(self.patience / 4) * steps;
        (search.made, search.fruitless) = (search.made + 1, search.fruitless + 1);
        let (again, host) = (search.again, SocketAddr::new(search.to.ip(), VACANT_PORT));
        self.wake_by(Some(again));
        if was_unanswered {
            self.inquire(index, host);
        }
        Ok(())
    }

    pub(super) fn on_timer(
        &mut self,
        index: usize,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Result<(), Cause> {
        match &self.links[index].way {
            Way::Known(_) => self.tend(index, now, sink),
            &Way::Seeking(Search { again, .. }) if now < again => {
                self.wake_by(Some(again));
                Ok(())
            }
            Way::Seeking(Search { fruitless: LOOKUPS, id: None, .. }) => Err(REFUSED),
            Way::Seeking(Search { fruitless: LOOKUPS, .. }) => {
                Err(Cause::fixed(CauseKind::Unreachable, "it did not answer"))
            }
            Way::Seeking(_) => {
                sink.retried(LinkId(index));
                self.look_up(index, now).map_err(local)
            }
        }
    }
}
