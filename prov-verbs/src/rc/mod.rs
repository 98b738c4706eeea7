//! Frames over reliable connected queue pairs.
//!
//! Each link has one pair for frames. RDMA uses further pairs (see [`rdma`]), so that a refused
//! access, which kills its pair, costs no message.
#![allow(unsafe_code)]

mod beacon;
mod closing;
mod completions;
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
use std::time::Instant;

use beacon::Beacon;
use closing::Closing;
use connect::Windows;
use link::{Link, PACKET};
use rustc_hash::FxHashMap;
use selvedge_core::{Address, Buffer, EndpointType, Error, Memory, Result, Token};
use selvedge_engine::{
    Cause, FrameHeader, LinkId, Move, Offer, Outgoing, PortId, Rest, Shape, Sink, Ticket, Transport,
};
use slab::Slab;

use crate::fabric::{Fabric, Label, local};
use crate::ports::ActivePort;
use crate::sys::{Network, Registration, Service};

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
/// Packets that are being sent take this part of the limit, but a link may always have one.
const LIMIT_PER_PACKET: usize = 16 * PACKET;

pub(crate) struct RcTransport {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    links: Slab<Link>,
    closing: Slab<Closing>,
    beacon: Option<Beacon>,
    regions: FxHashMap<u64, (Registration, Memory)>,
    fabric: Fabric,

    windows: Windows,
    /// Entries of the completion queue that links may fill.
    promised: usize,
    /// Links with something to post.
    unflushed: Vec<usize>,
    /// The link whose sends the chain holds, if it holds any.
    staged: usize,
    /// Links whose last sends may not have been signalled.
    lagging: Vec<usize>,
    most_packets: usize,
    dying: Vec<(usize, Cause)>,
    /// Moves that have yet to be reported, each with whether the device had it.
    revoked: Vec<(Ticket, bool)>,
    /// When to look for links to probe, unless none is watched.
    next_look: Option<Instant>,
}

impl RcTransport {
    pub fn new(scheme: &str, active: ActivePort) -> Result<Self> {
        let limit = active.device.memlock_limit;
        // Each link's farewell and reads take more there.
        let affordable =
            (limit / LIMIT_PER_COMPLETION) << u8::from(active.port.network == Network::Iwarp);
        // Drivers add one, and round up to a power of two.
        let entries = (1 << affordable.clamp(256, MOST_COMPLETIONS).ilog2()) - 1;
        let (windows, fabric) = (
            Windows::new(&active.device, limit),
            Fabric::new(scheme, active, Service::Connections, entries)?,
        );
        let beacon = (fabric.active.port.network == Network::Iwarp)
            .then(|| Beacon::new(&fabric.active.device))
            .transpose()?;
        let (links, regions, lagging, unflushed, closing, dying, revoked) = Default::default();
        Ok(Self {
            links,
            beacon,
            regions,
            fabric,
            windows,
            promised: 0,
            unflushed,
            closing,
            staged: 0,
            lagging,
            most_packets: limit / LIMIT_PER_PACKET,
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

    #[cold]
    fn fail_post(&mut self, index: usize, error: Error) {
        self.fail(index, self.fabric.blame_post(error));
    }

    /// Rings the doorbell of the link whose sends the chain holds.
    fn post(&mut self, index: usize) {
        let link = &mut self.links[index];
        let posted = link.post(&mut self.fabric.staging).map(|()| link.starts_to_lag());
        self.after_post(index, posted);
    }

    #[inline(always)]
    fn after_post(&mut self, index: usize, starts_to_lag: Result<bool>) {
        match starts_to_lag {
            Ok(false) => {}
            Ok(true) => self.note_lag(index),
            Err(error) => self.fail_post(index, error),
        }
    }

    #[inline(never)]
    fn post_staged(&mut self) {
        if self.fabric.staging.chain.len() > 0 {
            self.post(self.staged);
        }
    }

    /// A frame that could not be staged waits for the link's packets to come back, if it has any out.
    #[cold]
    fn lack_packet(&mut self, index: usize, error: Error) {
        let link = &mut self.links[index];
        if link.own.outbox.holds_packets() {
            link.blocked = true
        } else {
            self.fail(index, local(error))
        }
    }

    #[inline(never)]
    fn flush_links(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            if index != self.staged {
                self.post_staged();
                self.staged = index;
            }
            let link = &mut self.links[index];
            link.unflushed = false;
            let staged = if link.has_chores() {
                link.stage_chores(&mut self.fabric.staging)
            } else {
                Ok(())
            };
            self.post(index);
            let (chain, longest) =
                (&mut self.fabric.staging.chain, self.fabric.active.port.max_message);
            if let Err(error) =
                staged.and_then(|()| self.links[index].rdma.post(chain, index, longest))
            {
                self.fail_post(index, error);
            }
        }
    }
}

impl RcTransport {
    fn dial(&mut self, port: u16, to: &Address) -> Result<LinkId> {
        let id = self.fabric.seek_from(
            port,
            Label::Link(self.links.vacant_key()),
            self.fabric.parse(to)?,
        )?;
        self.provision().map(|provisions| LinkId(self.add_link(id, provisions)))
    }
}

impl Transport for RcTransport {
    #[inline(always)]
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
        self.dial(0, address)
    }

    fn connect_from(&mut self, source: &Address, address: &Address) -> Result<LinkId> {
        self.dial(self.fabric.parse(source)?.port(), address)
    }

    fn may_send_unanswered(&self, _: LinkId) -> bool {
        false
    }

    fn close(&mut self, LinkId(index): LinkId) {
        self.post_staged();
        let link = self.links.remove(index);
        self.let_go(link);
        [&mut self.unflushed, &mut self.lagging]
            .into_iter()
            .for_each(|list| list.retain(|other| *other != index));
        self.dying.retain(|(other, _)| *other != index);
    }

    #[inline(always)]
    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        if self.fabric.staging.chain.len() > 0 && self.staged != index {
            self.post_staged();
        }
        let (link, staging) = (&mut self.links[index], &mut self.fabric.staging);
        if !link.has_room()
            || link.own.outbox.holds_packets() && staging.packets.lent >= self.most_packets
        {
            link.blocked = true;
            self.attend(index);
            return false;
        }
        if let Err(error) = link.stage_frame(staging, frame) {
            self.lack_packet(index, error);
            return false;
        }
        if frame.is_last() || Link::fills(&staging.chain) {
            let posted = link.post(staging).map(|()| link.starts_to_lag());
            self.after_post(index, posted);
        } else {
            self.staged = index;
            self.touch(index);
        }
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

    fn hasten(&mut self) {
        self.probe_lagging();
    }

    #[inline(always)]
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
