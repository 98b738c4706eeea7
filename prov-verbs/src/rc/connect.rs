//! Sets links up through the connection manager.

use selvedge_core::{Error, Result};
use selvedge_engine::{Cause, LinkId, PortId, Sink, Transport};

use super::beacon::Beacon;
use super::greeting::{Greeting, REFUSAL, read_refusal};
use super::link::{Link, Provisions};
use super::{RcTransport, rdma};
use crate::fabric::{Label, local};
use crate::sys::{CmEvent, CmId, Device, Network};

const WIDE_WINDOW: usize = 64;
const MOST_WIDE_LINKS: usize = 8;
/// Bytes of the limit on locked memory for each wide link, which takes half a mebibyte.
const LIMIT_PER_WIDE_LINK: usize = 8 << 20;
/// Under a limit that is below this, a crowd's windows are narrower still. Then 64 peers fit in 8 MiB, even while each has two links.
const AMPLE_LIMIT: usize = 64 << 20;

/// The first few links get a wide window; a crowd gets a narrow one each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Windows {
    wide_links: usize,
    wide: usize,
    narrow: usize,
}

impl Windows {
    pub fn new(device: &Device, limit: usize) -> Self {
        let most = (device.limits.max_qp_wr as usize / 3).max(2);
        let narrow = if limit < AMPLE_LIMIT { 3 } else { 8 };
        Self {
            wide_links: MOST_WIDE_LINKS.min(limit / LIMIT_PER_WIDE_LINK),
            wide: WIDE_WINDOW.min(most),
            narrow: most.min(narrow),
        }
    }
}

impl RcTransport {
    fn reads(&self) -> u8 {
        self.fabric.active.device.read_depth()
    }

    fn greeting(&self, index: usize) -> Vec<u8> {
        let beacon = self.beacon.as_ref().map(Beacon::place).unwrap_or_default();
        Greeting { window: self.links[index].own.window as u8, reads: self.reads(), beacon }
            .to_bytes()
    }

    pub(super) fn completions_for(&self, window: usize) -> usize {
        Provisions::completions(self.network(), window) + rdma::DEPTH
    }

    pub(super) fn provision(&mut self) -> Result<Provisions> {
        let (Windows { wide_links, wide, narrow }, peers) = (self.windows, self.links.len());
        let (window, capacity) =
            (if peers < wide_links { wide } else { narrow }, self.fabric.completions.capacity);
        if self.promised + self.completions_for(window) > capacity {
            return Err(Error::invalid(format!(
                "{peers} peers fill the {capacity} entries that the device and RLIMIT_MEMLOCK allow a completion queue; \
                 raise ulimit -l, or use verbs-ud"
            )));
        }
        Provisions::new(&self.fabric.completions, self.network(), self.links.vacant_key(), window)
    }

    pub(super) fn add_link(&mut self, id: CmId, provisions: Provisions) -> usize {
        self.promised += self.completions_for(provisions.window);
        self.links.insert(Link::new(id, provisions))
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
            (Label::Closing(index), _) => self.on_closing_event(index),
            (Label::Door(_) | Label::Inquiry(_), _) => {}
        }
    }

    pub(super) fn accept(&mut self, mut id: CmId, data: &[u8]) -> Result<usize, Cause> {
        let (theirs, provisions) = Greeting::read(data)
            .and_then(|theirs| Ok((theirs, self.provision().map_err(local)?)))
            .inspect_err(|_| drop(id.reject(REFUSAL)))?;
        id.relabel(Label::Link(self.links.vacant_key()).into());
        let index = self.add_link(id, provisions);
        let (greeting, reads, network) =
            (self.greeting(index), theirs.reads.min(self.reads()), self.network());
        let link = self.open(index, theirs);
        let accepted = link
            .prepare(network)
            .and_then(|()| {
                if network == Network::Iwarp { Ok(()) } else { link.pair().connect(&link.id, None) }
            })
            .and_then(|()| link.id.accept(link.pair().number, reads, &greeting));
        link.is_down = accepted.is_err();
        accepted.map(|()| index).map_err(local).inspect_err(|_| self.close(LinkId(index)))
    }

    fn open(&mut self, index: usize, theirs: Greeting) -> &mut Link {
        let link = &mut self.links[index];
        (link.credit, link.is_open) = (theirs.window.into(), true);
        link.ping = self.beacon.as_ref().map(|own| own.ping(theirs.beacon));
        link
    }

    /// The peer has accepted a link that this side dialed.
    fn on_answer(&mut self, index: usize, data: &[u8], sink: &mut impl Sink) -> Result<(), Cause> {
        let (theirs, link) = (Greeting::read(data)?, &self.links[index]);
        if self.network() != Network::Iwarp {
            link.pair()
                .connect(&link.id, None)
                .and_then(|()| link.id.establish())
                .map_err(local)?;
        }
        self.open(index, theirs);
        self.hear(index);
        self.touch(index);
        sink.writable(LinkId(index));
        Ok(())
    }

    fn advance(&mut self, index: usize, event: CmEvent, sink: &mut impl Sink) -> Result<(), Cause> {
        let (greeting, reads, network) = (self.greeting(index), self.reads(), self.network());
        let link = &mut self.links[index];
        link.is_calling = false;
        match event {
            _ if link.is_down => Ok(()),
            CmEvent::AddressResolved => link.id.resolve_route().map_err(local),
            CmEvent::RouteResolved => {
                link.prepare(network).map_err(local)?;
                link.id
                    .connect(link.pair().number, reads, &greeting)
                    .map(|()| link.is_calling = true)
            }
            CmEvent::Response { data } => self.on_answer(index, &data, sink),
            CmEvent::Established { data, .. } if !link.is_open && network == Network::Iwarp => {
                self.on_answer(index, &data, sink)
            }
            // On iWARP the side that dialed must send first, so the other does not probe it yet.
            CmEvent::Established { .. } if network != Network::Iwarp => {
                self.hear(index);
                Ok(())
            }
            CmEvent::Refused { data } => Err(read_refusal(&data)),
            CmEvent::Ended(cause) => Err(cause),
            _ => Ok(()),
        }
    }
}
