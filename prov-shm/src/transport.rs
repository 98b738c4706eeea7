//! The transport: frames through channels. Sockets are left to [`service`](crate::service).

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rustc_hash::FxHashSet;
use selvedge_core::provider::{EventFd, Mapping};
use selvedge_core::{Address, Buffer, Memory, Result, Token};
use selvedge_engine::direct::{Direct, Reached};
use selvedge_engine::lookout::Lookout;
use selvedge_engine::poller::Poller;
use selvedge_engine::ring::{Bell, Carrier, Channel, Rings, Side};
use selvedge_engine::{Cause, LinkId, Offer, Outgoing, PortId, Rest, Shape, Sink, Transport};
use slab::Slab;

use crate::Shm;
use crate::link::{Link, Phase};

use crate::meeting::{Door, fresh_address, is_full, new_socket, socket_address};
use crate::regions::{OwnRegions, Seats};
use crate::service::Source;

pub(crate) const SHAPE: Shape = Shape::new(Channel::MAX_PAYLOAD).max_eager(8 << 10);

/// Wide frames leave 512 KiB resident, so only this many of a domain's links may send them.
const WIDE_LINKS: usize = 8;

pub(crate) struct ShmTransport {
    pub links: Links,
    pub rings: Rings,
    pub arriving: FxHashSet<usize>,
    wide: FxHashSet<LinkId>,
    pub doors: Slab<Door>,
    pub poller: Poller,
    lookout: Lookout,
    pub bell: EventFd,
    pub retries: Vec<Source>,
    pub retry_at: Option<Instant>,
    pub settings: Shm,
    /// Made for the first region.
    pub regions: Option<OwnRegions>,
}

impl ShmTransport {
    pub fn new(settings: Shm) -> Result<Self> {
        Ok(Self {
            links: Links::default(),
            rings: Rings::default(),
            arriving: FxHashSet::default(),
            wide: FxHashSet::default(),
            doors: Slab::new(),
            poller: Poller::new()?,
            lookout: Lookout::new(settings.aio),
            bell: EventFd::new()?,
            retries: Vec::new(),
            retry_at: None,
            settings,
            regions: None,
        })
    }

    #[inline(never)]
    fn poll_all(&mut self, sink: &mut impl Sink) -> bool {
        let is_busy = self.rings.poll(sink, &mut self.links);
        if self.rings.has_deaths() {
            self.report_deaths(sink);
        }
        is_busy
    }

    pub fn add(&mut self, link: Link) -> usize {
        let index = self.links.insert(link);
        self.rings.insert(LinkId(index));
        index
    }
}

/// The links, by their numbers.
#[derive(Default)]
pub(crate) struct Links(Slab<Link>);

impl Deref for Links {
    type Target = Slab<Link>;

    fn deref(&self) -> &Slab<Link> {
        &self.0
    }
}

impl DerefMut for Links {
    fn deref_mut(&mut self) -> &mut Slab<Link> {
        &mut self.0
    }
}

impl Carrier for Links {
    fn ring_bell(&mut self, link: LinkId, bell: Bell) {
        self[link.0].ring(bell);
    }
}

impl Transport for ShmTransport {
    #[inline]
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.settings.clone())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn bell(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.as_fd())
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        socket_address(address).map(|_| address.clone())
    }

    fn anonymous(&mut self) -> Result<Address> {
        fresh_address(None)
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let address =
            address.cloned().map_or_else(|| fresh_address(self.settings.folder.as_deref()), Ok)?;
        let door = Door::open(&address)?;
        self.poller.watch_edges(Source::Door(self.doors.vacant_key()), &door.socket)?;
        Ok((PortId(self.doors.insert(door)), address))
    }

    fn unbind(&mut self, port: PortId) {
        self.poller.forget(&self.doors.remove(port.0).socket);
        self.retries.retain(|source| *source != Source::Door(port.0));
        for index in self.arriving.clone() {
            if matches!(self.links[index].phase, Phase::Arriving(door) if door == port) {
                self.close(LinkId(index));
            }
        }
    }

    fn connect(&mut self, _from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let (place, socket) = (Box::new(socket_address(address)?), new_socket()?);
        let (pages, memfd) = Mapping::share("selvedge-channel", Channel::SIZE, true)?;
        let (seats, channel) = Seats::with_channel(pages, Side::Connector)?;
        let index = self.add(Link::new(socket, Phase::Dialing { place, channel, memfd }));
        (self.links[index].found_full, self.links[index].seats) = (is_full(address), Some(seats));
        self.dial(index);
        Ok(LinkId(index))
    }

    fn odometer(&self) -> u64 {
        self.rings.odometer()
    }

    fn refusal(&self, link: LinkId) -> Option<Cause> {
        self.rings.death_of(link)
    }

    fn may_send_unanswered(&self, link: LinkId) -> bool {
        !self.links[link.0].found_full
    }

    fn show_full(&mut self, port: PortId, is_full: bool) {
        if let Err(error) = self.doors[port.0].show_full(is_full) {
            tracing::warn!(%error, "new peers will not be held back");
        }
    }

    fn close(&mut self, LinkId(index): LinkId) {
        let link = self.links.remove(index);
        self.rings.remove(LinkId(index));
        // A forked child may hold copies of these fds, so closing them would not be enough.
        let _ = rustix::net::shutdown(&link.socket, rustix::net::Shutdown::Both);
        for fd in link.pidfd.iter().chain([&*link.socket]) {
            self.poller.forget(fd);
        }
        self.retries.retain(|source| *source != Source::Socket(index));
        self.arriving.remove(&index);
        self.wide.remove(&LinkId(index));
        if let Some(regions) = &mut self.regions {
            regions.dismiss(link);
        }
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        self.rings.send(link, frame)
    }

    #[inline(always)]
    fn lend(&mut self, link: LinkId) -> Option<impl FnMut(Outgoing<'_>) -> bool> {
        self.rings.lend(link)
    }

    fn pair(&mut self, links: [LinkId; 2]) {
        self.rings.pair(links);
    }

    fn widen(&mut self, link: LinkId) -> Option<usize> {
        let may =
            self.wide.contains(&link) || self.wide.len() < WIDE_LINKS && self.wide.insert(link);
        may.then_some(Channel::MAX_WIDE_PAYLOAD)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.rings.flush(&mut self.links);
    }

    #[inline(always)]
    fn needs_flush(&self) -> bool {
        self.rings.needs_flush()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.rings.poll_lone(sink, &mut self.links).unwrap_or_else(|| self.poll_all(sink))
    }

    fn service(&mut self, sink: &mut impl Sink) {
        if self.is_retry_due() {
            self.serve_retries(sink);
        }
        self.serve_ready(sink);
        self.rings.park_idle();
    }

    fn tick(&mut self, sink: &mut impl Sink) {
        if self.is_retry_due() {
            return self.service(sink);
        }
        if !self.lookout.sees_nothing() {
            if self.serve_ready(sink) {
                self.lookout.end_lull();
            } else {
                self.lookout.found_nothing(self.poller.as_fd());
            }
        }
        self.rings.park_idle();
    }

    fn arm(&mut self) -> Rest {
        self.lookout.end_lull();
        if self.rings.listen() { Rest::Busy } else { Rest::Until(self.retry_at) }
    }

    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        Some(&mut self.links[link.0]).filter(|link| !link.has_revoked)?.offer(buffer)
    }

    fn revoke(&mut self, link: LinkId) -> bool {
        self.links[link.0].has_revoked = true;
        self.rings.channel(link).into_iter().for_each(Channel::revoke);
        true
    }

    fn publish(&mut self, memory: &Memory, token: Token) {
        if self.regions.is_none()
            && let Some(regions) = OwnRegions::new(self.settings.cross_memory)
        {
            self.links.iter().for_each(|(_, link)| regions.invite(link));
            self.regions = Some(regions);
        }
        self.regions.iter_mut().for_each(|regions| regions.publish(memory, token));
    }

    fn withdraw(&mut self, token: Token) {
        self.regions.iter().for_each(|regions| regions.withdraw(token));
    }

    fn conceal(&mut self, token: Token) {
        self.regions
            .iter_mut()
            .for_each(|regions| regions.close(token, self.links.iter().map(|(_, link)| link)));
    }

    #[inline(always)]
    fn reach(&mut self, LinkId(index): LinkId, direct: Direct<'_>) -> Reached {
        let mut link = &mut self.links[index];
        if link.lacks_regions() {
            std::hint::cold_path();
            self.read_notes(index);
            link = &mut self.links[index];
        }
        link.reach(direct).unwrap_or(Reached::Declined)
    }

    fn pulls_slowly(&self, link: LinkId, offer: Offer) -> bool {
        self.links[link.0].needs_kernel(offer)
    }

    fn pull(
        &mut self,
        LinkId(index): LinkId,
        offer: Offer,
        at: usize,
        len: usize,
        into: &mut Buffer,
    ) -> Option<usize> {
        if self.links[index].lacks_chunk(offer) {
            self.read_notes(index);
        }
        let copied = self.links[index].pull(offer, at, len, into)?;
        // A sender that closed or revoked has its buffer back, and may have changed it under the copy.
        self.rings.channel(LinkId(index))?.are_offers_good().then_some(copied)
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        if let Some(regions) = &mut self.regions {
            self.links.drain().for_each(|link| regions.dismiss(link));
        }
    }
}
