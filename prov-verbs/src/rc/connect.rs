//! Sets links up through the connection manager.

use selvedge_core::{Error, Result};
use selvedge_engine::{LinkId, PortId, Sink, Transport};

use super::link::Link;
use super::{Duty, PACKET, RcTransport};
use crate::fabric::Label;
use crate::memory::Inbox;
use crate::sys::{CmEvent, CmId, QueuePair};

/// A connection's private data is this, then the sender's window and its depth of RDMA reads.
const GREETING: [u8; 4] = *b"slv1";
/// The first few links get a wide window; a crowd gets a narrow one each.
const WIDE_LINKS: usize = 8;
const WIDE_WINDOW: usize = 64;
const NARROW_WINDOW: usize = 8;

fn read_greeting(data: &[u8]) -> Result<(usize, u8)> {
    match data.split_first_chunk() {
        Some((&GREETING, &[window @ 1..=u8::MAX, reads, ..])) => Ok((window.into(), reads)),
        _ => Err(Error::invalid("it does not speak version 1 of the verbs provider's protocol")),
    }
}

impl RcTransport {
    fn reads(&self) -> u8 {
        self.fabric.active.device.read_depth()
    }

    fn greeting(&self, index: usize) -> Vec<u8> {
        [&GREETING[..], &[self.links[index].window as u8, self.reads()]].concat()
    }

    /// Makes a link's queue pair, and posts the receives that its peer will be promised.
    pub(super) fn add_link(&mut self, id: CmId) -> Result<usize> {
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
        let pair = QueuePair::reliable(&self.fabric.completions, &self.receives, window)?;
        self.duties.insert(pair.number, (self.links.vacant_key(), Duty::Frames));
        self.promised = promised;
        Ok(self.links.insert(Link::new(id, pair, window)))
    }

    pub(super) fn on_cm_event(&mut self, label: Label, event: CmEvent, sink: &mut impl Sink) {
        match (label, event) {
            (Label::Door(door), CmEvent::Request { id, data }) => match self.accept(id, &data) {
                Ok(index) => sink.accepted(LinkId(index), PortId(door)),
                Err(error) => tracing::warn!(%error, "turned a peer away"),
            },
            (Label::Link(index), CmEvent::Ended(cause)) => self.fail(index, cause),
            (Label::Link(index), event) => {
                if let Err(error) = self.advance(index, event, sink) {
                    self.fail(index, error);
                }
            }
            (Label::Door(_), _) => {}
        }
    }

    pub(super) fn accept(&mut self, mut id: CmId, data: &[u8]) -> Result<usize> {
        let (credit, reads) = read_greeting(data)?;
        id.relabel(Label::Link(self.links.vacant_key()).into());
        let index = self.add_link(id)?;
        let (link, greeting) = (&self.links[index], self.greeting(index));
        let accepted = link
            .pair
            .connect(&link.id, None)
            .and_then(|()| link.id.accept(link.pair.number, reads.min(self.reads()), &greeting));
        self.links[index].credit = credit;
        accepted.map(|()| index).inspect_err(|_| self.close(LinkId(index)))
    }

    fn advance(&mut self, index: usize, event: CmEvent, sink: &mut impl Sink) -> Result<()> {
        let link = &self.links[index];
        match event {
            CmEvent::AddressResolved => link.id.resolve_route(),
            CmEvent::RouteResolved => {
                link.id.connect(link.pair.number, self.reads(), &self.greeting(index))
            }
            CmEvent::Response { data } => {
                let (credit, _) = read_greeting(&data)?;
                link.pair.connect(&link.id, None)?;
                link.id.establish()?;
                self.links[index].credit = credit;
                self.touch(index);
                sink.writable(LinkId(index));
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

#[test]
fn only_a_whole_greeting_with_a_window_is_taken() {
    // The connection manager pads private data with zeroes.
    let valid = *b"slv1\x08\x10\0\0";
    for (at, byte) in (0..valid.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
        let mut data = valid;
        data[at] = byte;
        for len in 0..=data.len() {
            let is_valid = len >= 6 && data.starts_with(b"slv1") && data[4] > 0;
            let read = read_greeting(&data[..len]).ok();
            assert_eq!(read, is_valid.then_some((data[4].into(), data[5])));
        }
    }
}
