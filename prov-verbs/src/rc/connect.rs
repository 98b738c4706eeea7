//! Sets links up through the connection manager.

use selvedge_core::{Error, Result};
use selvedge_engine::{Cause, LinkId, PortId, Sink, Transport};

use super::greeting::{Greeting, REFUSAL, read_refusal};
use super::link::Link;
use super::{Duty, PACKET, RcTransport};
use crate::fabric::{Label, local};
use crate::memory::Inbox;
use crate::sys::{CmEvent, CmId, QueuePair};

/// The first few links get a wide window; a crowd gets a narrow one each.
const WIDE_LINKS: usize = 8;
const WIDE_WINDOW: usize = 64;
const NARROW_WINDOW: usize = 8;

impl RcTransport {
    fn reads(&self) -> u8 {
        self.fabric.active.device.read_depth()
    }

    fn greeting(&self, index: usize) -> Vec<u8> {
        Greeting { window: self.links[index].window as u8, reads: self.reads() }.to_bytes()
    }

    /// Makes a link's queue pair, and posts the receives that its peer will be promised. Returns the window too.
    pub(super) fn provision(&mut self) -> Result<(QueuePair, usize)> {
        let window = if self.links.len() < WIDE_LINKS { WIDE_WINDOW } else { NARROW_WINDOW };
        let promised = self.promised + Link::receives_for(window);
        // With the slack on top, every credit has a posted receive even while spent ones wait.
        let (needed, limit) = (promised + Inbox::SLACK, self.receives.capacity);
        if needed > limit {
            let peers = self.links.len();
            return Err(Error::invalid(format!(
                "{peers} peers use all {limit} shared receives of the device; use verbs-ud"
            )));
        }
        self.inbox.grow_to(needed, PACKET, &self.fabric.packets)?;
        self.refill()?;
        Ok((QueuePair::reliable(&self.fabric.completions, &self.receives, window)?, window))
    }

    pub(super) fn add_link(&mut self, id: CmId, (pair, window): (QueuePair, usize)) -> usize {
        self.duties.insert(pair.number, (self.links.vacant_key(), Duty::Frames));
        self.promised += Link::receives_for(window);
        self.links.insert(Link::new(id, pair, window))
    }

    pub(super) fn on_cm_event(&mut self, label: Label, event: CmEvent, sink: &mut impl Sink) {
        match (label, event) {
            (Label::Door(door), CmEvent::Request { id, data }) => match self.accept(id, &data) {
                Ok(index) => sink.accepted(LinkId(index), PortId(door)),
                Err(cause) => tracing::warn!(%cause, "turned a peer away"),
            },
            (Label::Link(index), event) => {
                if let Err(cause) = self.advance(index, event, sink) {
                    self.fail(index, cause);
                }
            }
            (Label::Door(_) | Label::Inquiry(_), _) => {}
        }
    }

    pub(super) fn accept(&mut self, mut id: CmId, data: &[u8]) -> Result<usize, Cause> {
        let (Greeting { window, reads }, provisions) = Greeting::read(data)
            .and_then(|theirs| Ok((theirs, self.provision().map_err(local)?)))
            .inspect_err(|_| drop(id.reject(REFUSAL)))?;
        id.relabel(Label::Link(self.links.vacant_key()).into());
        let index = self.add_link(id, provisions);
        let (link, greeting) = (&self.links[index], self.greeting(index));
        let accepted = link
            .pair
            .connect(&link.id, None)
            .and_then(|()| link.id.accept(link.pair.number, reads.min(self.reads()), &greeting));
        self.links[index].credit = window.into();
        accepted.map(|()| index).map_err(local).inspect_err(|_| self.close(LinkId(index)))
    }

    fn advance(&mut self, index: usize, event: CmEvent, sink: &mut impl Sink) -> Result<(), Cause> {
        let link = &self.links[index];
        match event {
            CmEvent::AddressResolved => link.id.resolve_route().map_err(local),
            CmEvent::RouteResolved => link
                .id
                .connect(link.pair.number, self.reads(), &self.greeting(index))
                .map_err(local),
            CmEvent::Response { data } => {
                let Greeting { window, .. } = Greeting::read(&data)?;
                link.pair
                    .connect(&link.id, None)
                    .and_then(|()| link.id.establish())
                    .map_err(local)?;
                self.links[index].credit = window.into();
                self.hear(index);
                self.touch(index);
                sink.writable(LinkId(index));
                Ok(())
            }
            CmEvent::Established { .. } => {
                self.hear(index);
                Ok(())
            }
            CmEvent::Refused { data } => Err(read_refusal(&data)),
            CmEvent::Ended(cause) => Err(cause),
            _ => Ok(()),
        }
    }
}
