//! The transport: small frames through rings in mapped windows, and large ones [in bulk](super::bulk).

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustix::io::Errno;
use selvedge_core::provider::{EventFd, Span, random_u64};
use selvedge_core::{Address, Error, Memory, Result, Token};
use selvedge_engine::direct::{Direct, Reached};
use selvedge_engine::poller::Poller;
use selvedge_engine::ring::{Bell, Carrier, Channel, Rings};
use selvedge_engine::{FrameHeader, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport};
use slab::Slab;

use super::dial::Dial;
use super::link::Link;
use super::loans::Loans;
use super::note::Note;
use super::service::Source;
use super::{NAME, bulk};
use crate::{Bound, Listener, Node, Port, PortAddress};

pub(super) const SHAPE: Shape = Shape::new(bulk::MAX_PAYLOAD).max_eager(8 << 10);
const BACKLOG: u16 = 4096;
const RANDOM_PORT_TRIES: usize = 16;

pub(super) struct ScifTransport {
    node: Node,
    /// Declared before the links, so that windows are unmapped before their connections close.
    pub rings: Rings,
    pub links: Slab<Link>,
    pub listeners: Slab<Listener>,
    pub dialing: Vec<usize>,
    pub dialed: EventFd,
    /// Links whose next frame waits for a slot, and whose notes are therefore polled.
    pub awaiting_bulk: Vec<usize>,
    /// Links that had more notes than one turn takes.
    pub unread: Vec<usize>,
    pub loans: Loans,
    pub poller: Poller,
    pub retry_at: Option<Instant>,
}

fn parse(address: &Address) -> Result<PortAddress> {
    let bad = |reason: &str| Error::bad_address(address.as_str(), reason);
    if address.scheme() != NAME {
        return Err(bad("this domain takes only scif:// addresses"));
    }
    address.location().parse().map_err(|error: crate::Error| bad(error.reason()))
}

impl ScifTransport {
    pub fn new(node: Node) -> Result<Self> {
        let poller = Poller::new()?;
        let dialed = EventFd::new()?;
        poller.watch_edges(Source::Dials, &dialed)?;
        Ok(Self {
            node: node.withheld_from_children(),
            rings: Rings::default(),
            links: Slab::new(),
            listeners: Slab::new(),
            dialing: Vec::new(),
            dialed,
            awaiting_bulk: Vec::new(),
            unread: Vec::new(),
            loans: Loans::default(),
            poller,
            retry_at: None,
        })
    }

    pub fn add(&mut self, link: Link) -> usize {
        let index = self.links.insert(link);
        self.rings.insert(LinkId(index));
        index
    }

    /// A node gives a freed port straight to the next taker, who would get its last owner's mail.
    fn bind_fresh(&self) -> Result<Bound> {
        for _ in 0..RANDOM_PORT_TRIES {
            if let Ok(bound) = self.node.bind(Port(random_u64()? as u16 | 0x8000)) {
                return Ok(bound);
            }
        }
        Ok(self.node.bind(Port::ANY)?)
    }

    fn bind_at(&self, address: &Address) -> Result<Bound> {
        let (PortAddress { node, port }, own) = (parse(address)?, self.node.id());
        if node != own {
            return Err(Error::bad_address(address.as_str(), format!("this is node {}", own.0)));
        }
        match port {
            Port::ANY => self.bind_fresh(),
            _ => self.node.bind(port).map_err(|error| match error.is(Errno::INVAL) {
                true => Error::AddressInUse(address.clone()),
                false => error.into(),
            }),
        }
    }

    /// Lets the rings use the links.
    pub fn with_rings<R>(&mut self, body: impl FnOnce(&mut Rings, &mut Lines<'_>) -> R) -> R {
        let mut lines = Lines { links: &mut self.links, is_stuck: false };
        let result = body(&mut self.rings, &mut lines);
        if lines.is_stuck {
            self.retry_later();
        }
        result
    }

    fn send_in_bulk(&mut self, id: LinkId, frame: Outgoing<'_>) -> bool {
        let has_space = self.rings.has_space(id);
        let Some(line) = self.links[id.0].line().filter(|_| has_space) else { return false };
        let (true, Some(outlet)) = (line.has_bulk_room(), &mut line.outlet) else {
            if line.has_unsent_notes() {
                self.retry_later();
            }
            self.awaiting_bulk.retain(|other| *other != id.0);
            self.awaiting_bulk.push(id.0);
            return false;
        };
        let sent = outlet.send(&line.connection, frame, |lead| self.rings.send(id, lead));
        // At once, so that the peer copies one slot out while the next is filled.
        self.flush();
        sent.unwrap_or_else(|error| self.fail(id, error))
    }
}

pub(super) struct Lines<'a> {
    links: &'a mut Slab<Link>,
    /// Whether a note has to be sent again later.
    is_stuck: bool,
}

impl Carrier for Lines<'_> {
    fn ring_bell(&mut self, link: LinkId, _: Bell) {
        self.is_stuck |= self.links[link.0].line().is_some_and(|line| line.tell(Note::Bell));
    }

    /// A private header says where its frame lies in the bulk window.
    fn deliver(
        &mut self,
        sink: &mut impl Sink,
        link: LinkId,
        header: FrameHeader,
        payload: Span<'_>,
    ) -> bool {
        let Some(place) = header.as_private() else {
            sink.frame(link, header, payload);
            return true;
        };
        let Some(line) = self.links[link.0].line() else { return true };
        let found = line.inlet.as_ref().and_then(|inlet| inlet.frame(place, payload));
        let Some((header, payload)) = found else { return false };
        sink.frame(link, header, payload);
        self.is_stuck |= line.tell(Note::Freed);
        true
    }
}

impl Transport for ScifTransport {
    #[inline]
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.node.clone())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        Address::new(NAME, parse(address)?)
    }

    fn anonymous(&mut self) -> Result<Address> {
        Address::new(NAME, PortAddress { node: self.node.id(), port: Port::ANY })
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let bound = address.map_or_else(|| self.bind_fresh(), |address| self.bind_at(address))?;
        let listener = bound.listen(BACKLOG)?;
        let address = Address::new(NAME, listener.address())?;
        self.poller.watch_edges(Source::Listener(self.listeners.vacant_key()), &listener)?;
        Ok((PortId(self.listeners.insert(listener)), address))
    }

    fn unbind(&mut self, port: PortId) {
        self.poller.forget(self.listeners.remove(port.0));
        let arrives = |(index, link): (usize, &mut Link)| {
            (link.line()?.arriving_at()? == port).then_some(index)
        };
        for index in self.links.iter_mut().filter_map(arrives).collect::<Vec<_>>() {
            self.close(LinkId(index));
        }
    }

    fn connect(&mut self, _from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let dial = Dial::start(self.node.clone(), parse(address)?, self.dialed.clone())?;
        let index = self.add(Link::Dialing(dial));
        self.dialing.push(index);
        Ok(LinkId(index))
    }

    fn may_send_unanswered(&self, _: LinkId) -> bool {
        false
    }

    fn close(&mut self, LinkId(index): LinkId) {
        self.rings.remove(LinkId(index));
        if let Link::Connected(line) = self.links.remove(index) {
            self.poller.forget(&line.connection);
        }
        self.dialing.retain(|other| *other != index);
        self.awaiting_bulk.retain(|other| *other != index);
    }

    #[inline]
    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        if frame.payload_len() > Channel::MAX_PAYLOAD {
            return self.send_in_bulk(link, frame);
        }
        self.rings.send(link, frame)
    }

    fn publish(&mut self, memory: &Memory, token: Token) {
        self.loans.publish(memory, token);
    }

    fn withdraw(&mut self, token: Token) {
        self.loans.withdraw(token.key());
    }

    fn conceal(&mut self, token: Token) {
        self.withdraw(token);
    }

    fn reach(&mut self, LinkId(index): LinkId, direct: Direct<'_>) -> Reached {
        let Some(line) = self.links[index].line().filter(|line| line.is_up()) else {
            return Reached::Declined;
        };
        let moved = line.reach(direct);
        if line.has_unsent_notes() {
            self.retry_later();
        }
        moved.map_or(Reached::Declined, Reached::Moved)
    }

    fn pair(&mut self, links: [LinkId; 2]) {
        self.rings.pair(links);
    }

    fn flush(&mut self) {
        self.with_rings(|rings, lines| rings.flush(lines));
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if !self.awaiting_bulk.is_empty() {
            // One link each time, so that stalled peers cost the others little.
            self.awaiting_bulk.rotate_left(1);
            self.read_notes(self.awaiting_bulk[0], sink);
        }
        let busy = self.with_rings(|rings, lines| rings.poll(sink, lines));
        if self.rings.has_deaths() {
            self.report_deaths(sink);
        }
        busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        self.serve_sources(sink);
        self.rings.park_idle();
    }

    fn arm(&mut self) -> Rest {
        if self.rings.listen() { Rest::Busy } else { Rest::Until(self.retry_at) }
    }
}
