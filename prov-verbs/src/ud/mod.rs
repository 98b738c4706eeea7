//! Links over one datagram queue pair. The engine's [`Session`] makes each one reliable.
//!
//! The connection manager only looks up the queue pair behind an address. A link's first packet
//! then opens it at the other side, under the random number that both sides know it by. The answer
//! to the lookup and the opener's first frame each hold an [`Introduction`].
#![allow(unsafe_code)]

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
use selvedge_core::provider::{Span, random_u64};
use selvedge_core::{Address, EndpointType, Error, Result};
use selvedge_engine::cause::{ABSENT, ENDED, cut_off, other_version};
use selvedge_engine::reliable::{Header, Session};
use selvedge_engine::{Cause, FrameHeader, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport};
use silence::Inquiry;
use slab::Slab;
use witness::{Introduction, Witnesses};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fabric::{Fabric, Label, local};
use crate::inbox::{Inbox, is_receive};
use crate::packets::Packet;
use crate::ports::ActivePort;
use crate::sys::{
    Action, AddressHandle, AhAttr, CmEvent, QueuePair, Request, Service, WorkCompletion,
};

const DEPTH: usize = 512;
const VERSION: u8 = 3;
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

pub(crate) fn shape(active: &ActivePort, types: &'static [EndpointType]) -> Shape {
    let payload = active.port.mtu.saturating_sub(size_of::<Lead>() + FrameHeader::LEN);
    Shape::new(payload.max(Shape::MIN_PAYLOAD))
        .share(256 << 10)
        .settles_later()
        .probes()
        .types(types)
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

/// Where the opener's first frame is, which is no frame of the engine's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Unacknowledged,
    Awaited,
    Over,
}

struct Link {
    session: Session,
    name: u64,
    door: u16,
    way: Way,
    opening: Opening,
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
    pair: QueuePair,
    inbox: Inbox,
    /// Sends that have not completed; those from `posted` on wait for the next flush.
    sends: VecDeque<(Route, Packet)>,
    posted: usize,
    handles: Vec<AddressHandle>,
    paths: FxHashMap<AhAttr, usize>,
    links: Slab<Link>,
    inquiries: Slab<Inquiry>,
    witnesses: Witnesses,
    fabric: Fabric,
    names: FxHashMap<u64, usize>,
    closed: VecDeque<u64>,
    unflushed: VecDeque<usize>,
    dying: Vec<(usize, Cause)>,
    timer: Option<Instant>,
    shape: Shape,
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
        let (shape, port) = (shape(&active, types), active.port);
        if port.mtu < 512 {
            return Err(Error::unsupported("datagram queue pairs on an MTU under 512 bytes"));
        }
        let fabric = Fabric::new(scheme, active, Service::Datagrams, 2 * DEPTH)?;
        let pair = QueuePair::datagram(
            &fabric.completions,
            &fabric.bound_id()?,
            fabric.completions.capacity / 2,
        )?;
        let inbox =
            Inbox::new(&fabric.active.device, pair.depth, AddressHandle::HEADER + port.mtu, 0)?;
        let witnesses = Witnesses::new(&fabric.active, pair.number)?;
        let (sends, handles, paths, links, names, closed, unflushed, dying) = Default::default();
        let mut this = Self {
            types,
            pair,
            inbox,
            sends,
            posted: 0,
            handles,
            paths,
            links,
            inquiries: Slab::new(),
            witnesses,
            fabric,
            names,
            closed,
            unflushed,
            dying,
            timer: None,
            shape,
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
        unsafe { self.inbox.refill(&self.pair) }
    }

    fn add_link(&mut self, name: u64, door: u16, way: Way, opening: Opening) -> usize {
        let index = self.links.insert(Link {
            session: Session::new(self.patience),
            name,
            door,
            way,
            opening,
            peer: None,
            inquiries: Vec::new(),
            testimonies: 0,
            blocked: false,
            unflushed: false,
            is_down: false,
        });
        self.names.insert(name, index);
        index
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

    /// Tells the other side that a link is over. If this is lost, its next packet gets another.
    fn reset(&mut self, route: Route, name: u64, header: Header) {
        let lead = Lead {
            version: VERSION,
            is_reset: 1,
            door: U16::ZERO,
            name: (name ^ 1).into(),
            header,
        };
        if let Ok(packet) = self.fabric.packets.of([lead.as_bytes().into()])
            && self.sends.len() < self.pair.depth
        {
            self.sends.push_back((route, packet));
        }
    }

    fn post(&mut self) {
        if self.broken.is_some() {
            return;
        }
        let batch = self.sends.range(self.posted..);
        let count = batch.len() as u64;
        let request = |(route, packet): &(Route, Packet)| Request {
            action: Action::Datagram {
                to: &self.handles[route.handle],
                queue_pair: route.queue_pair,
            },
            bytes: Some(packet.segment),
        };
        // SAFETY: the packets stay in `sends` until their batch completes; they and the handles outlive the pair.
        let posted = unsafe { self.pair.post(batch.map(request), count) };
        self.posted = self.sends.len();
        posted.unwrap_or_else(|error| self.break_down(local(error)));
    }

    fn break_down(&mut self, cause: Cause) {
        self.broken.get_or_insert_with(|| cause.clone());
        self.witnesses.dismiss();
        self.fail_all(cause);
    }

    fn handle_upsets(&mut self) {
        for (pair, cause) in self.fabric.take_upsets() {
            match pair {
                None => self.fail_all(cause),
                Some(number) if number == self.pair.number => self.break_down(cause),
                // It is another worker's.
                Some(_) => {}
            }
        }
    }

    fn fail_all(&mut self, cause: Cause) {
        self.dying.extend(self.links.iter().map(|(index, _)| (index, cause.clone())));
    }

    fn handle_polled(&mut self, sink: &mut impl Sink) {
        let mut now = None;
        for next in 0..self.fabric.polled.len() {
            let done = self.fabric.polled[next];
            if done.has_failed() {
                self.break_down(self.fabric.blame(&done));
            } else if is_receive(&done) {
                self.inbox.spend(&done);
                self.on_received(done, *now.get_or_insert_with(Instant::now), sink);
            } else {
                self.on_sent(done.wr_id);
            }
        }
        self.fabric.polled.clear();
        if self.inbox.is_due() {
            self.refill().unwrap_or_else(|error| self.break_down(local(error)));
        }
    }

    fn report_deaths(&mut self, sink: &mut impl Sink) {
        for (index, cause) in self.dying.drain(..) {
            if !mem::replace(&mut self.links[index].is_down, true) {
                sink.down(LinkId(index), cause);
            }
        }
    }

    /// Ends a batch of `count` sends.
    fn on_sent(&mut self, count: u64) {
        let count = (count as usize).min(self.posted);
        self.posted -= count;
        for (_, packet) in (0..count).map_while(|_| self.sends.pop_front()) {
            self.fabric.packets.recycle(packet);
        }
    }

    fn on_received(&mut self, done: WorkCompletion, now: Instant, sink: &mut impl Sink) {
        let datagram = self.inbox.bytes(&done);
        let Some((lead, mut payload)) = datagram.skip(AddressHandle::HEADER).split_off::<Lead>()
        else {
            return;
        };
        let index = match self.names.get(&lead.name.get()) {
            Some(&index) if lead.version != VERSION => {
                return self.dying.push((index, other_version("verbs-ud", lead.version, VERSION)));
            }
            Some(&index) if self.links[index].is_down => return,
            Some(&index) => index,
            None => {
                let Some(index) = self.greet(lead, done, sink) else { return };
                // Borrowed anew, since greeting takes the whole transport.
                payload = self.inbox.bytes(&done).skip(AddressHandle::HEADER + size_of::<Lead>());
                index
            }
        };
        let link = &mut self.links[index];
        link.door = 0;
        let deliver = |frame: Span<'_>| {
            if link.opening == Opening::Awaited {
                (link.peer, link.opening) = (Introduction::read(frame), Opening::Over);
                // Broadcom's driver garbles a sender's number above 65,535.
                if let (Some(peer), Way::Known(route)) = (link.peer, &mut link.way) {
                    route.queue_pair = peer.queue_pair.get();
                }
            } else if let Some((header, rest)) = FrameHeader::split_off(frame) {
                sink.frame(LinkId(index), header, rest);
            } else {
                self.dying.push((index, cut_off("a malformed packet")));
            }
        };
        if let mut settled @ 1.. = link.session.receive(now, lead.header, payload, deliver) {
            if link.opening == Opening::Unacknowledged {
                (settled, link.opening) = (settled - 1, Opening::Over);
            }
            if settled > 0 {
                sink.settled(LinkId(index), settled);
            }
            if mem::take(&mut link.blocked) {
                sink.writable(LinkId(index));
            }
        }
        match (lead.is_reset, link.opening) {
            (0, _) => self.touch(index),
            (_, Opening::Unacknowledged) => self.dying.push((index, ABSENT)),
            _ => self.dying.push((index, ENDED)),
        }
    }
}

impl Transport for UdTransport {
    fn shape(&self) -> Shape {
        self.shape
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
        self.fabric.bind(address)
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
        let to = self.fabric.parse(address)?;
        let way = Way::Seeking(Search::new(to));
        let index = self.add_link(random_u64()?, to.port(), way, Opening::Unacknowledged);
        self.links[index].session.push(&[self.witnesses.introduction.as_bytes().into()]);
        let link = LinkId(index);
        self.look_up(index, Instant::now()).map(|()| link).inspect_err(|_| self.close(link))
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
        self.dying.retain(|(other, _)| *other != index);
        if let Way::Known(route) = link.way {
            self.reset(route, link.name, link.session.acknowledgement());
            self.post();
        }
    }

    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let link = &mut self.links[index];
        link.blocked = !link.session.push(&[
            Span::from(&frame.header.to_bytes()),
            frame.prefix.into(),
            frame.body,
        ]);
        self.touch(index);
        !self.links[index].blocked
    }

    fn flush(&mut self) {
        let mut now = None;
        while self.sends.len() < self.pair.depth
            && let Some(index) = self.unflushed.pop_front()
        {
            let link = &mut self.links[index];
            link.unflushed = false;
            let Way::Known(route) = link.way else { continue };
            let (door, name) = (link.door.into(), (link.name ^ 1).into());
            let is_done =
                link.session.transmit(*now.get_or_insert_with(Instant::now), |header, frame| {
                    let lead = Lead { version: VERSION, is_reset: 0, door, name, header };
                    if self.sends.len() == self.pair.depth {
                        return false;
                    }
                    match self.fabric.packets.of([lead.as_bytes().into(), frame.into()]) {
                        Ok(packet) => self.sends.push_back((route, packet)),
                        // With no send to wait for, it counts as lost, and is repeated.
                        Err(_) => return self.sends.is_empty(),
                    }
                    true
                });
            let deadline = link.session.deadline();
            self.wake_by(deadline);
            if !is_done {
                self.touch(index);
                break;
            }
        }
        if self.posted < self.sends.len() {
            self.post();
        }
    }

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
                (Label::Door(_), CmEvent::Request { id, .. }) => {
                    drop(id.accept(self.pair.number, 0, self.witnesses.introduction.as_bytes()))
                }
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
            self.touch(index);
        }
    }
}
