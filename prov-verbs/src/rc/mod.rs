//! Frames over reliable connected queue pairs.
//!
//! Each link has one pair for frames. RDMA uses further pairs (see [`rdma`]), so that a refused
//! access, which kills its pair, costs no message.
#![allow(unsafe_code)]

mod beacon;
mod closing;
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

use std::time::{Duration, Instant};

use beacon::Beacon;
use closing::Closing;
use connect::Windows;
use link::{Link, Message, Note, PACKET};
use rustc_hash::FxHashMap;

use selvedge_core::{Address, Buffer, EndpointType, Memory, Result, Token};
use selvedge_engine::cause::{ENDED, cut_off};
use selvedge_engine::{
    Cause, FrameHeader, LinkId, Move, Offer, Outgoing, PortId, Rest, Shape, Sink, Ticket, Transport,
};
use slab::Slab;

use crate::fabric::{Fabric, Label, local};
use crate::inbox::is_receive;
use crate::ports::ActivePort;
use crate::sys::{Network, QueuePair, Registration, Service, WorkCompletion};

pub(crate) const SHAPE: Shape = Shape::new(PACKET - FrameHeader::LEN)
    .share(256 << 10)
    .settles_later()
    .confirms()
    .probes_hosts()
    .types(&[EndpointType::Rdm, EndpointType::Msg]);
/// A card locks 64 bytes for each, so this many take 4 MiB.
const MOST_COMPLETIONS: usize = 64 << 10;
/// Bytes of the limit on locked memory for each entry of the completion queue.
const LIMIT_PER_COMPLETION: usize = 2 << 10;
/// How long halted pairs are given to drain. Cards take microseconds.
const DRAIN_PATIENCE: Duration = Duration::from_millis(10);

/// Frames that are being sent take this part of the limit, but a link may always have one.
const LIMIT_PER_FRAME: usize = 16 * PACKET;

/// What a queue pair is to its link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Frames,
    Rdma,
    /// The index is among those that are closing.
    Closing,
}

pub(crate) struct RcTransport {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    links: Slab<Link>,
    closing: Slab<Closing>,

    beacon: Option<Beacon>,
    regions: FxHashMap<u64, (Registration, Memory)>,
    fabric: Fabric,
    duties: FxHashMap<u32, (usize, Duty)>,
    windows: Windows,
    /// Entries of the completion queue that links may fill.
    promised: usize,
    /// Links with something to post.
    unflushed: Vec<usize>,
    /// Frames of all links whose sends have not completed, and how many there may be.
    frames: usize,
    most_frames: usize,
    dying: Vec<(usize, Cause)>,
    /// Moves that have yet to be reported, each with whether the device had it.
    revoked: Vec<(Ticket, bool)>,
    /// When to look for links to probe, unless none is watched.
    next_look: Option<Instant>,
}

impl RcTransport {
    pub fn new(scheme: &str, active: ActivePort) -> Result<Self> {
        let limit = active.device.memlock_limit();
        // Drivers add one, and round up to a power of two.
        let entries =
            (1 << (limit / LIMIT_PER_COMPLETION).clamp(256, MOST_COMPLETIONS).ilog2()) - 1;
        let (windows, fabric) = (
            Windows::new(&active.device, limit),
            Fabric::new(scheme, active, Service::Connections, entries)?,
        );
        let beacon = (fabric.active.port.network == Network::Iwarp)
            .then(|| Beacon::new(&fabric.active.device))
            .transpose()?;
        let (links, regions, duties, unflushed, closing, dying, revoked) = Default::default();
        Ok(Self {
            links,
            beacon,
            regions,
            fabric,
            duties,
            windows,
            promised: 0,
            unflushed,
            closing,
            frames: 0,
            most_frames: limit / LIMIT_PER_FRAME,
            dying,
            revoked,
            next_look: None,
        })
    }

    fn network(&self) -> Network {
        self.fabric.active.port.network
    }

    /// On iWARP a further pair would need a connection of its own, and a write's completion would not show that it has landed.
    fn has_rdma(&self) -> bool {
        self.network() != Network::Iwarp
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

    fn retire(&mut self, pair: QueuePair) {
        self.duties.remove(&pair.number);
        self.fabric.retire(pair);
    }

    fn handle_upsets(&mut self) {
        for (pair, cause) in self.fabric.take_upsets() {
            let hit = self
                .links
                .iter()
                .filter(|(_, link)| pair.is_none_or(|number| number == link.own.pair.number));
            self.dying.extend(hit.map(|(index, _)| (index, cause.clone())));
        }
    }

    fn handle_polled(&mut self, sink: &mut impl Sink) {
        // By index, since handling one may retire a pair, which polls more.
        let mut next = 0;
        while let Some(&done) = self.fabric.polled.get(next) {
            self.handle(done, sink);
            next += 1;
        }
        self.fabric.polled.clear();
    }

    fn handle(&mut self, done: WorkCompletion, sink: &mut impl Sink) {
        let Some(&(index, duty)) = self.duties.get(&done.qp_num) else { return };
        if duty == Duty::Closing {
            return self.on_closing_done(index, &done);
        }
        if !done.has_failed() {
            self.hear(index);
        }
        let link = &mut self.links[index];
        if duty == Duty::Rdma {
            return self.on_rdma_done(index, done, sink);
        }
        if done.has_failed() {
            link.is_drained |= is_receive(&done);
            // Until then, the connection manager says why.
            if link.is_open {
                self.fail(index, self.fabric.blame(&done));
            }
            return;
        }
        if is_receive(&done) {
            if let Err(cause) = self.on_received(index, &done, sink) {
                return self.fail(index, cause);
            }
        } else {
            self.frames -= link.frames;
            sink.settled(LinkId(index), link.on_sent(done.wr_id, &mut self.fabric.packets));
            self.frames += link.frames;
        }
        let link = &mut self.links[index];
        if link.blocked && link.has_room() {
            link.blocked = false;
            sink.writable(LinkId(index));
        }
        self.touch(index);
    }

    #[inline]
    fn on_received(
        &mut self,
        index: usize,
        done: &WorkCompletion,
        sink: &mut impl Sink,
    ) -> Result<(), Cause> {
        let message = self.links[index].on_received(done).map_err(cut_off)?;
        let was_credit = matches!(message, Message::Credit);
        match message {
            Message::Frame(header, payload) => sink.frame(LinkId(index), header, payload),
            Message::Note(Note::OpenRdma(number)) => self.open_target(index, number),
            Message::Note(Note::RdmaOpened(number)) => self.on_rdma_opened(index, number, sink),
            Message::Note(Note::Revoked(epoch)) => self.on_revoked(index, epoch, sink),
            Message::Farewell(received) => {
                sink.settled(LinkId(index), self.links[index].on_farewell(received));
                return Err(ENDED);
            }
            Message::Credit => {}
        }
        self.links[index].after_receive(was_credit).map_err(|error| self.fabric.blame_post(error))
    }

    /// What the device has acknowledged counts as arrived at its sender, so all that goes first.
    fn report_deaths(&mut self, sink: &mut impl Sink) {
        let mut dead = mem::take(&mut self.dying);
        dead.retain(|(index, _)| !mem::replace(&mut self.links[*index].is_down, true));
        dead.iter().for_each(|(index, _)| self.links[*index].own.pair.halt());
        let deadline = Instant::now() + DRAIN_PATIENCE;
        loop {
            self.fabric.drain();
            self.handle_polled(sink);
            // A pair's receives complete in order, so its first that fails follows its last message.
            if dead
                .iter()
                .map(|(index, _)| &self.links[*index])
                .all(|link| link.is_drained || !link.is_open)
                || Instant::now() > deadline
            {
                break;
            }
            std::thread::yield_now();
        }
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
        self.frames -= link.frames;
        self.let_go(link);
        self.unflushed.retain(|other| *other != index);
        self.dying.retain(|(other, _)| *other != index);
    }

    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let link = &mut self.links[index];
        link.blocked = !link.has_room() || link.frames > 0 && self.frames >= self.most_frames;
        if link.blocked {
            self.attend(index);
            return false;
        }
        match link.stage_frame(frame, &mut self.fabric.packets) {
            Ok(()) => {
                self.frames += 1;
                self.touch(index);
                return true;
            }
            Err(_) if link.frames > 0 => link.blocked = true,
            Err(error) => self.fail(index, local(error)),
        }
        false
    }

    fn needs_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    fn flush(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            let link = &mut self.links[index];
            link.unflushed = false;
            if let Err(error) =
                link.post().and_then(|()| link.rdma.post(self.fabric.active.port.max_message))
            {
                self.fail(index, self.fabric.blame_post(error));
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
        self.handle_upsets();
        while let Some((label, event)) = self.fabric.next_event() {
            self.on_cm_event(label, event, sink);
        }
        if self.fabric.has_upsets() {
            self.handle_upsets();
        }
        // A notice stands for any number of completions.
        self.fabric.drain();
        self.look_if_due(sink);
        self.give_up_farewells();
    }

    fn arm(&mut self) -> Rest {
        if self.fabric.arm() || !self.dying.is_empty() || !self.revoked.is_empty() {
            Rest::Busy
        } else {
            Rest::Until(self.next_look.into_iter().chain(self.closing_deadline()).min())
        }
    }

    fn watch(&mut self, link: LinkId) {
        self.attend(link.0);
    }

    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        self.has_rdma().then_some(())?;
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
        self.has_rdma() && self.start_rdma(link.0, job)
    }

    fn expose(&mut self, memory: &Memory, token: Token) -> Result<Option<u32>> {
        let exposed =
            self.has_rdma().then(|| rdma::expose(&self.fabric.active.device, memory, token));
        let Some(registration) = exposed.flatten() else { return Ok(None) };
        let key = registration.remote_key;
        self.regions.insert(token.key(), (registration, memory.clone()));
        Ok(Some(key))
    }

    fn conceal(&mut self, token: Token) {
        self.regions.remove(&token.key());
    }
}
