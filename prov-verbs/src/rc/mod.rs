//! Frames over reliable connected queue pairs.
//!
//! Each link has one pair for frames. RDMA uses further pairs (see [`rdma`]), so that a refused
//! access, which kills its pair, costs no message.
#![allow(unsafe_code)]

mod connect;
#[cfg(all(test, feature = "guest-tests"))]
mod forged;
mod greeting;
mod jobs;
mod link;
mod offers;
mod rdma;
mod vigil;

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use link::{Link, Message, Note};
use rustc_hash::FxHashMap;
use selvedge_core::provider::Span;
use selvedge_core::{Address, Buffer, EndpointType, Memory, Result, Token};
use selvedge_engine::cause::cut_off;
use selvedge_engine::{
    Cause, FrameHeader, LinkId, Move, Offer, Outgoing, PortId, Rest, Shape, Sink, Ticket, Transport,
};
use slab::Slab;

use crate::fabric::{Fabric, Label, local};
use crate::memory::Inbox;
use crate::ports::ActivePort;
use crate::sys::{QueuePair, Registration, Service, SharedReceives, WorkCompletion};

const PACKET: usize = 8 << 10;
pub(crate) const SHAPE: Shape = Shape::new(PACKET - FrameHeader::LEN)
    .share(256 << 10)
    .settles_later()
    .probes_hosts()
    .types(&[EndpointType::Rdm, EndpointType::Msg]);
const COMPLETIONS: usize = 64 << 10;

/// What a queue pair is to its link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Frames,
    Rdma,
}

pub(crate) struct RcTransport {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    links: Slab<Link>,
    receives: Arc<SharedReceives>,
    inbox: Inbox,
    regions: FxHashMap<u64, (Registration, Memory)>,
    fabric: Fabric,
    duties: FxHashMap<u32, (usize, Duty)>,
    /// Receive buffers that peers have been promised.
    promised: usize,
    /// Links with something to post.
    unflushed: Vec<usize>,
    dying: Vec<(usize, Cause)>,
    /// Moves that have yet to be reported, each with whether the device had it.
    revoked: Vec<(Ticket, bool)>,
    /// When to look for links to probe, unless none is watched.
    next_look: Option<Instant>,
}

impl RcTransport {
    pub fn new(scheme: &str, active: ActivePort) -> Result<Self> {
        let fabric = Fabric::new(scheme, active, Service::Connections, COMPLETIONS)?;
        // A link's sends and RDMA can leave no more completions than twice its receives.
        let receives = SharedReceives::new(&fabric.active.device, fabric.completions.capacity / 3)?;
        let (links, inbox, regions, duties, unflushed, dying, revoked) = Default::default();
        Ok(Self {
            links,
            receives,
            inbox,
            regions,
            fabric,
            duties,
            promised: 0,
            unflushed,
            dying,
            revoked,
            next_look: None,
        })
    }

    #[inline]
    fn touch(&mut self, index: usize) {
        if !mem::replace(&mut self.links[index].unflushed, true) {
            self.unflushed.push(index);
        }
    }

    fn fail(&mut self, index: usize, cause: Cause) {
        self.dying.push((index, cause));
    }

    fn refill(&mut self) -> Result<()> {
        // SAFETY: the inbox outlives the queue, and reads a buffer only once it has completed.
        unsafe { self.receives.post(&mut self.inbox.spent) }
    }

    /// Makes sure that nothing more is heard of a pair that is about to be destroyed.
    fn retire(&mut self, pair: &QueuePair) {
        self.duties.remove(&pair.number);
        self.fabric.retire(pair);
    }

    fn handle_polled(&mut self, sink: &mut impl Sink) {
        // By index, since handling one may retire a pair, which polls more.
        let mut next = 0;
        while let Some(&done) = self.fabric.polled.get(next) {
            self.handle(done, sink);
            next += 1;
        }
        self.fabric.polled.clear();
        // Before any credit is returned that the slack does not cover.
        if self.inbox.is_due()
            && let Err(error) = self.refill()
        {
            self.dying.extend(self.links.iter().map(|(index, _)| (index, local(error.clone()))));
        }
    }

    fn handle(&mut self, done: WorkCompletion, sink: &mut impl Sink) {
        let is_receive = self.inbox.spend(&done);
        let Some(&(index, duty)) = self.duties.get(&done.qp_num) else { return };
        self.hear(index);
        let received = is_receive.then(|| self.inbox.bytes(&done));
        let link = &mut self.links[index];
        let outcome = match (duty, done.has_failed(), received) {
            (Duty::Rdma, _, None) => return self.on_rdma_done(index, done, sink),
            (Duty::Rdma, _, Some(_)) => Err("a message on a queue pair that is for RDMA"),
            (_, true, _) => return self.fail(index, self.fabric.blame(&done)),
            (_, false, None) => {
                sink.settled(LinkId(index), link.on_sent(done.wr_id, &mut self.fabric.packets));
                Ok(None)
            }
            (_, false, Some(bytes)) => {
                link.on_received(done.immediate(), bytes).map(|message| match message {
                    Message::Frame(header, payload) => {
                        sink.frame(LinkId(index), header, payload);
                        None
                    }
                    Message::Note(note) => Some(note),
                    Message::Credit => None,
                })
            }
        };
        if link.blocked && link.has_room() {
            link.blocked = false;
            sink.writable(LinkId(index));
        }
        self.touch(index);
        match outcome {
            Ok(Some(Note::OpenRdma(number))) => self.open_target(index, number),
            Ok(Some(Note::RdmaOpened(number))) => self.on_rdma_opened(index, number, sink),
            Ok(Some(Note::Revoked(epoch))) => self.on_revoked(index, epoch, sink),
            Ok(None) => {}
            Err(violation) => self.fail(index, cut_off(violation)),
        }
    }

    /// What the device has acknowledged counts as arrived at its sender, so all that goes first.
    fn report_deaths(&mut self, sink: &mut impl Sink) {
        let mut dead = mem::take(&mut self.dying);
        dead.retain(|(index, _)| !mem::replace(&mut self.links[*index].is_down, true));
        dead.iter().for_each(|(index, _)| self.fabric.halt(&self.links[*index].pair));
        self.handle_polled(sink);
        dead.into_iter().for_each(|(index, cause)| sink.down(LinkId(index), cause));
    }
}

impl Transport for RcTransport {
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(&self.fabric.scheme, self.fabric.active.clone())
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
        let id =
            self.fabric.seek(Label::Link(self.links.vacant_key()), self.fabric.parse(address)?)?;
        self.provision().map(|provisions| LinkId(self.add_link(id, provisions)))
    }

    fn may_send_unanswered(&self, _: LinkId) -> bool {
        false
    }

    fn close(&mut self, LinkId(index): LinkId) {
        let link = self.links.remove(index);
        self.promised -= link.promised();
        link.rdma.pairs().chain([&link.pair]).for_each(|pair| self.retire(pair));
        self.unflushed.retain(|other| *other != index);
        self.dying.retain(|(other, _)| *other != index);
    }

    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let link = &mut self.links[index];
        link.blocked = !link.has_room();
        if link.blocked {
            self.attend(index);
            return false;
        }
        let packet = self.fabric.packets.of([
            Span::from(&frame.header.to_bytes()),
            frame.prefix.into(),
            frame.body,
        ]);
        let staged = packet
            .map(|packet| link.stage_frame(packet))
            .map_err(|error| self.fail(index, local(error)));
        self.touch(index);
        staged.is_ok()
    }

    fn flush(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            let link = &mut self.links[index];
            link.unflushed = false;
            if let Err(error) = link
                .post(&mut self.fabric.packets)
                .and_then(|()| link.rdma.post(self.fabric.active.port.max_message))
            {
                self.fail(index, local(error));
            }
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.fabric.poll();
        let busy = !self.fabric.polled.is_empty();
        if busy {
            self.handle_polled(sink);
        }
        if !self.revoked.is_empty() {
            self.report_revoked(sink);
        }
        if !self.dying.is_empty() {
            self.report_deaths(sink);
        }
        busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        for (pair, cause) in self.fabric.take_upsets() {
            let hit = self
                .links
                .iter()
                .filter(|(_, link)| pair.is_none_or(|number| number == link.pair.number));
            self.dying.extend(hit.map(|(index, _)| (index, cause.clone())));
        }
        while let Some((label, event)) = self.fabric.channel.next_event() {
            self.on_cm_event(label.into(), event, sink);
        }
        // A notice stands for any number of completions.
        self.fabric.drain();
        self.look_if_due(sink);
    }

    fn arm(&mut self) -> Rest {
        if self.fabric.arm() || !self.dying.is_empty() || !self.revoked.is_empty() {
            Rest::Busy
        } else {
            Rest::Until(self.next_look)
        }
    }

    fn watch(&mut self, link: LinkId) {
        self.attend(link.0);
    }

    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        self.links[link.0].rdma.offers.make(&self.fabric.active.device, buffer)
    }

    fn retract(&mut self, link: LinkId, offer: Offer) {
        self.links[link.0].rdma.offers.retract(offer);
    }

    fn revoke(&mut self, link: LinkId) -> bool {
        self.revoke_rdma(link.0);
        true
    }

    fn start(&mut self, link: LinkId, job: Move<'_>) -> bool {
        self.start_rdma(link.0, job)
    }

    fn expose(&mut self, memory: &Memory, token: Token) -> Result<Option<u32>> {
        let registration = rdma::expose(&self.fabric.active.device, memory, token)?;
        let key = registration.remote_key;
        self.regions.insert(token.key(), (registration, memory.clone()));
        Ok(Some(key))
    }

    fn conceal(&mut self, token: Token) {
        self.regions.remove(&token.key());
    }
}
