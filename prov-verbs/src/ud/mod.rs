//! Links over one datagram queue pair. The engine's [`Session`] makes each one reliable.
//!
//! The connection manager only looks up the queue pair behind an address; on EFA the address holds its number. A link's
//! first packet then opens it at the other side, under the random number that both sides know it by. The answer
//! to the lookup and the first frame of each side hold an [`Introduction`].
#![allow(unsafe_code)]

mod arrivals;
#[cfg(all(test, feature = "guest-tests"))]
mod forged;
mod meeting;
mod silence;
mod witness;

use std::collections::VecDeque;
use std::mem;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use meeting::Search;
use rustc_hash::FxHashMap;
use selvedge_core::provider::Span;
use selvedge_core::{Address, EndpointType, Error, Result};
use selvedge_engine::reliable::{Header, STAMP_DELAY, Session};
use selvedge_engine::{Cause, FrameHeader, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport};
use silence::Inquiry;
use slab::Slab;
use witness::{Introduction, Witnesses};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabric::{Fabric, Label, local};
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::ports::ActivePort;
use crate::sys::{Action, AddressHandle, AhAttr, Chain, CmEvent, Network, QueuePair, Service};
use crate::work::Work;

const DEPTH: usize = 512;
const VERSION: u8 = 5;
/// Every port takes packets of the first length. A frame fills two of the second, so that a page goes eagerly.
const LEAST_MTU: usize = 256;
const MOST_MTU: usize = 4096;
/// Closed links are remembered, so that a late copy of a first packet opens nothing.
const REMEMBERED: usize = 4096;

/// Every version keeps this as it is, and answers another with a reset, so a mismatch can be named.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Lead {
    version: u8,
    is_reset: u8,
    /// The listener's port, until the link's opener has been answered; otherwise 0.
    door: U16,
    /// The receiver's name for the link. The two sides' names differ in the lowest bit.
    name: U64,
    header: Header,
}

const SHAPE: Shape = Shape::new(2 * (MOST_MTU - size_of::<Lead>()) - FrameHeader::LEN)
    .share(256 << 10)
    .settles_later()
    .probes()
    .stands_by();

pub(crate) fn shape(types: &'static [EndpointType]) -> Shape {
    SHAPE.types(types)
}

#[derive(Clone, Copy)]
struct Route {
    /// An index into the transport's handles.
    handle: usize,
    queue_pair: u32,
}

enum Way {
    Seeking(Search),
    Known(Route),
}

struct Link {
    session: Session,
    name: u64,
    door: u16,
    way: Way,
    /// Each side's first frame is an introduction, and none of the engine's.
    is_introduced: bool,
    has_been_answered: bool,
    peer: Option<Introduction>,
    inquiries: Vec<usize>,
    /// How often the peer's witnesses have vouched for it.
    testimonies: usize,
    blocked: bool,
    unflushed: bool,
    /// Once the engine has been told so it takes no frames, and so none may be acknowledged.
    is_down: bool,
}

pub(crate) struct UdTransport {
    // The queue pair is declared, and so dropped, before what it uses.
    outbox: Outbox,
    inbox: Inbox,
    handles: Vec<AddressHandle>,
    paths: FxHashMap<AhAttr, usize>,
    links: Slab<Link>,
    inquiries: Slab<Inquiry>,
    witnesses: Witnesses,
    fabric: Fabric,
    names: FxHashMap<u64, usize>,
    /// The link that the last packet was for, if it is still there.
    last_heard: usize,
    closed: VecDeque<u64>,
    unflushed: VecDeque<usize>,
    dying: Vec<(usize, Cause)>,
    timer: Option<Instant>,
    /// Whether there has been traffic since the timer last ran, for which it has been set.
    is_stirred: bool,
    types: &'static [EndpointType],
    patience: Duration,
    /// Why the queue pair has stopped for good, if it has.
    broken: Option<Cause>,
}

impl UdTransport {
    pub fn new(
        scheme: &str,
        active: ActivePort,
        types: &'static [EndpointType],
        patience: Duration,
    ) -> Result<Self> {
        let (port, fabric) =
            (active.port, Fabric::new(scheme, active, Service::Datagrams, 2 * DEPTH)?);
        let bound = (port.network != Network::Efa).then(|| fabric.bound_id()).transpose()?;
        let pair = QueuePair::datagram(
            &fabric.completions,
            bound.as_ref(),
            fabric.completions.capacity / 2,
        )?;
        let inbox =
            Inbox::new(&fabric.active.device, 0, pair.depth, AddressHandle::HEADER + port.mtu)?;
        let witnesses = Witnesses::new(&fabric.active, pair.number)?;
        let (handles, paths, links, inquiries, names, closed, unflushed, dying) =
            Default::default();
        let mut this = Self {
            outbox: Outbox::new(pair, 0, true),
            inbox,
            handles,
            paths,
            links,
            inquiries,
            witnesses,
            fabric,
            names,
            last_heard: 0,
            closed,
            unflushed,
            dying,
            timer: None,
            is_stirred: false,
            types,
            patience,
            broken: None,
        };
        this.refill().map(|()| this)
    }

    fn refill(&mut self) -> Result<()> {
        // A broken pair would only flush them again.
        if self.broken.is_some() {
            return Ok(());
        }
        // SAFETY: the pair is declared, and so dropped, first.
        unsafe { self.inbox.refill(&self.outbox.pair) }
    }

    #[inline]
    fn touch(&mut self, index: usize) {
        if !mem::replace(&mut self.links[index].unflushed, true) {
            self.unflushed.push_back(index);
        }
    }

    fn wake_by(&mut self, time: Option<Instant>) {
        self.timer = self.timer.into_iter().chain(time).min();
    }

    /// Follows any traffic.
    #[inline(always)]
    fn stir(&mut self) {
        if !self.is_stirred {
            std::hint::cold_path();
            self.is_stirred = true;
            self.wake_by(Some(Instant::now() + STAMP_DELAY));
        }
    }

    /// Tells the other side that a link is over. If this is lost, its next packet gets another.
    fn reset(&mut self, route: Route, name: u64, header: Header) {
        let lead = Lead {
            version: VERSION,
            is_reset: 1,
            door: U16::ZERO,
            name: (name ^ 1).into(),
            header,
        };
        if self.outbox.len() < self.outbox.pair.depth {
            let to =
                Action::Datagram { to: &self.handles[route.handle], queue_pair: route.queue_pair };
            let _ = self.outbox.stage(
                &mut self.fabric.staging,
                Work::Control,
                to,
                [lead.as_bytes().into()],
            );
            self.post();
        }
    }

    #[inline(always)]
    fn post(&mut self) {
        // SAFETY: the handles outlive the pair.
        if let Err(error) = unsafe { self.outbox.post(&mut self.fabric.staging.chain) } {
            self.break_down(local(error));
        }
    }

    /// Adds a link's due packets to the chain. Returns whether the pair and the chain had room for them all.
    #[inline(always)]
    fn transmit(&mut self, index: usize) -> bool {
        let link = &mut self.links[index];
        let Way::Known(route) = link.way else { return true };
        let (door, name) = (link.door.into(), (link.name ^ 1).into());
        let to = Action::Datagram { to: &self.handles[route.handle], queue_pair: route.queue_pair };
        let (outbox, staging) = (&mut self.outbox, &mut self.fabric.staging);
        let is_done = link.session.transmit(
            Instant::now,
            #[inline(always)]
            |header, data| {
                let lead = Lead { version: VERSION, is_reset: 0, door, name, header };
                // With no packet and none to wait for, it counts as lost, and is repeated.
                outbox.len() < outbox.pair.depth
                    && staging.chain.len() < Chain::CAPACITY
                    && (outbox
                        .stage(staging, Work::Control, to, [lead.as_bytes().into(), data.into()])
                        .is_ok()
                        || !outbox.holds_packets())
            },
        );
        self.stir();
        is_done
    }

    #[inline(never)]
    fn flush_links(&mut self) {
        while let Some(&index) = self.unflushed.front() {
            if self.transmit(index) {
                self.links[index].unflushed = false;
                self.unflushed.pop_front();
            } else if self.fabric.staging.chain.len() > 0 {
                self.post();
            } else {
                // The others go first, once sends have completed.
                return self.unflushed.rotate_left(1);
            }
        }
        self.post();
    }

    #[cold]
    fn break_down(&mut self, cause: Cause) {
        self.broken.get_or_insert_with(|| cause.clone());
        self.witnesses.dismiss();
        self.fail_all(cause);
    }

    fn handle_upsets(&mut self) {
        for (pair, cause) in self.fabric.take_upsets() {
            match pair {
                None => self.fail_all(cause),
                Some(number) if number == self.outbox.pair.number => self.break_down(cause),
                // It is another worker's.
                Some(_) => {}
            }
        }
    }

    fn fail_all(&mut self, cause: Cause) {
        self.dying.extend(self.links.iter().map(|(index, _)| (index, cause.clone())));
    }

    #[cold]
    fn report_deaths(&mut self, sink: &mut impl Sink) {
        for (index, cause) in self.dying.drain(..) {
            if !mem::replace(&mut self.links[index].is_down, true) {
                sink.down(LinkId(index), cause);
            }
        }
    }
}

impl Transport for UdTransport {
    #[inline(always)]
    fn shape(&self) -> Shape {
        shape(self.types)
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(&self.fabric.scheme, self.fabric.active.clone(), self.types, self.patience)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fabric.fd()
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        self.fabric.resolve(address)
    }

    fn anonymous(&mut self) -> Result<Address> {
        self.fabric.anonymous()
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        if self.is_on_efa() { self.bind_on_efa(address) } else { self.fabric.bind(address) }
    }

    fn unbind(&mut self, port: PortId) {
        self.fabric.doors.remove(port.0);
    }

    fn connect(&mut self, _from: Option<PortId>, address: &Address) -> Result<LinkId> {
        if let Some(cause) = &self.broken {
            return Err(Error::invalid(format!(
                "the queue pair has failed ({cause}); open a new domain"
            )));
        }
        self.dial(address)
    }

    fn may_send_unanswered(&self, _: LinkId) -> bool {
        false
    }

    fn close(&mut self, LinkId(index): LinkId) {
        self.end_inquiries(index);
        let link = self.links.remove(index);
        self.names.remove(&link.name);
        self.closed.push_front(link.name);
        self.closed.truncate(REMEMBERED);
        self.unflushed.retain(|other| *other != index);
        if let Way::Known(route) = link.way {
            self.reset(route, link.name, link.session.acknowledgement());
        }
        self.dying.retain(|(other, _)| *other != index);
    }

    #[inline(always)]
    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let (link, header) = (&mut self.links[index], frame.header.to_bytes());
        if !link
            .session
            .push([Span::from(&header), frame.prefix.into(), frame.body], frame.is_awaited())
        {
            link.blocked = true;
            return false;
        }
        if !(frame.is_last() && self.unflushed.is_empty() && self.transmit(index)) {
            self.touch(index);
        }
        self.post();
        true
    }

    #[inline(always)]
    fn needs_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.needs_flush() {
            self.flush_links();
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.fabric.poll();
        let busy = !self.fabric.polled.is_empty();
        if busy {
            self.handle_polled(sink);
        }
        if !self.dying.is_empty() {
            self.report_deaths(sink);
        }
        busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        self.handle_upsets();
        while let Some(event) = self.fabric.next_event() {
            match event {
                (Label::Door(_), CmEvent::Request { id, .. }) => drop(id.accept(
                    self.outbox.pair.number,
                    0,
                    self.witnesses.introduction.as_bytes(),
                )),
                (Label::Link(index), event) => {
                    let failure = self.on_cm_event(index, event).err();
                    self.dying.extend(failure.map(|cause| (index, cause)));
                }
                (Label::Inquiry(inquiry), event) => self.on_inquiry_event(inquiry, event),
                (Label::Door(_) | Label::Closing(_), _) => {}
            }
        }
        if self.fabric.has_upsets() {
            self.handle_upsets();
        }
        // What has arrived is heard first, so that a delay here is not blamed on a peer.
        let now = Instant::now();
        self.fabric.drain();
        self.poll(sink);
        if self.timer.take_if(|at| *at <= now).is_some() {
            self.is_stirred = false;
            for index in self.links.iter().map(|(index, _)| index).collect::<Vec<_>>() {
                let failure = self.on_timer(index, now, sink).err();
                self.dying.extend(failure.map(|cause| (index, cause)));
            }
        }
    }

    fn arm(&mut self) -> Rest {
        if self.fabric.arm() || !self.dying.is_empty() {
            Rest::Busy
        } else {
            Rest::Until(self.timer)
        }
    }

    fn watch(&mut self, LinkId(index): LinkId) {
        if self.links[index].session.watch() {
            self.stir();
        }
    }
}
