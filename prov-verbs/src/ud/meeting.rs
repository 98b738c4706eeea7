//! How links begin.

use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use selvedge_core::Result;
use selvedge_engine::reliable::Header;
use selvedge_engine::{Cause, CauseKind, LinkId, PortId, Sink};

use super::witness::Introduction;
use super::{Lead, Opening, Route, UdTransport, VERSION, Way};
use crate::fabric::{Label, REFUSED, local};
use crate::sys::{AddressHandle, AhAttr, CmEvent, CmId, WorkCompletion};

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

    /// Opens the link of a first packet, or tells its sender that there is none.
    #[cold]
    pub(super) fn greet(
        &mut self,
        lead: Lead,
        done: WorkCompletion,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        let (active, name) = (&self.fabric.active, lead.name.get());
        let datagram = self.inbox.bytes(&done);
        let path = AddressHandle::return_path(&active.device, active.port.number, done, datagram)
            .ok()
            .filter(|_| lead.is_reset == 0)?;
        let route = self.learn(path, done.src_qp).ok()?;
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
        let index = self.add_link(name, 0, Way::Known(route), Opening::Awaited);
        // Its opener may fall silent before it has sent a frame.
        self.links[index].session.watch();
        sink.accepted(LinkId(index), PortId(door));
        Some(index)
    }

    pub(super) fn on_cm_event(&mut self, index: usize, event: CmEvent) -> Result<(), Cause> {
        let Way::Seeking(search) = &mut self.links[index].way else { return Ok(()) };
        let Some(id) = &search.id else { return Ok(()) };
        match event {
            CmEvent::AddressResolved => id.resolve_route().map_err(local)?,
            CmEvent::RouteResolved => id.connect(self.pair.number, 0, &[])?,
            CmEvent::Established { path, queue_pair, data } => {
                let peer = Introduction::read((&data).into());
                peer.map_or(Ok(()), |peer| self.check_mtu(peer))?;
                let route = self.learn(path, queue_pair).map_err(local)?;
                (self.links[index].way, self.links[index].peer) = (Way::Known(route), peer);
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

    /// One packet that is too long for its receive would break the queue pair for every peer.
    fn check_mtu(&self, peer: Introduction) -> Result<(), Cause> {
        let (theirs, ours) = (peer.mtu, self.witnesses.introduction.mtu);
        if theirs == ours {
            return Ok(());
        }
        let text = format_args!("its port's MTU is {theirs} bytes, not {ours}");
        Err(Cause::new(CauseKind::Incompatible, text))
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
