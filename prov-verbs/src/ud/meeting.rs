//! How links begin, and how a peer that never answers, or falls silent, is given up.

use std::collections::hash_map::Entry;
use std::time::Instant;

use selvedge_core::Result;
use selvedge_engine::reliable::Header;
use selvedge_engine::{Cause, CauseKind, LinkId, PortId, Sink};

use super::{LOOKUP_AGAIN, Lead, Route, UdTransport, VERSION, Way};
use crate::fabric::{REFUSED, local};
use crate::sys::{AddressHandle, AhAttr, CmEvent, WorkCompletion};

const LOOKUPS: u32 = 15;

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
        let index = self.add_link(name, 0, Way::Known(route));
        // Its opener may fall silent before it has sent a frame.
        self.links[index].session.watch();
        sink.accepted(LinkId(index), PortId(door));
        Some(index)
    }

    pub(super) fn on_cm_event(&mut self, index: usize, event: CmEvent) -> Result<(), Cause> {
        let Way::Seeking { id: Some(id), .. } = &self.links[index].way else { return Ok(()) };
        let stepped = match event {
            CmEvent::AddressResolved => id.resolve_route(),
            CmEvent::RouteResolved => id.connect(self.pair.number, 0, &[]),
            CmEvent::Established { path, queue_pair } => {
                self.learn(path, queue_pair).map(|route| {
                    self.links[index].way = Way::Known(route);
                    self.touch(index);
                })
            }
            CmEvent::Refused { .. } => return Err(REFUSED),
            CmEvent::Ended(cause) => return Err(cause),
            _ => Ok(()),
        };
        stepped.map_err(local)
    }

    pub(super) fn on_timer(
        &mut self,
        index: usize,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Result<(), Cause> {
        let link = &mut self.links[index];
        match &mut link.way {
            Way::Known(_) => {
                let repeats = link.session.on_timer(now, || sink.is_awaited(LinkId(index)));
                let repeats = repeats.map_err(|_| {
                    Cause::new(
                        CauseKind::Unreachable,
                        format_args!("it was silent for {:?}", self.patience),
                    )
                })?;
                (0..repeats).for_each(|_| sink.retried(LinkId(index)));
                self.touch(index);
            }
            Way::Seeking { lookups: LOOKUPS, .. } => {
                return Err(Cause::fixed(CauseKind::Unreachable, "it did not answer"));
            }
            Way::Seeking { id, to, again, lookups } => {
                if *again <= now {
                    sink.retried(LinkId(index));
                    *id = None;
                    *id = Some(self.fabric.seek(index, *to).map_err(local)?);
                    (*again, *lookups) = (now + LOOKUP_AGAIN * (1 + *lookups / 2), *lookups + 1);
                }
                let again = *again;
                self.wake_by(Some(again));
            }
        }
        Ok(())
    }
}
