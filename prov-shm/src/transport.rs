//! The transport: frames through channels. Sockets are left to [`service`](crate::service).

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustc_hash::FxHashSet;
use rustix::event::epoll;
use selvedge_core::provider::{Mapping, OsContext};
use selvedge_core::{Address, Buffer, Result};
use selvedge_engine::ring::{Channel, Side};
use selvedge_engine::{Cause, LinkId, Offer, Outgoing, PortId, Rest, Shape, Sink, Transport};
use slab::Slab;

use crate::Shm;
use crate::link::{Link, Phase};
use crate::meeting::{Door, fresh_address, new_socket, socket_address};
use crate::service::Source;

pub(crate) const SHAPE: Shape = Shape::new(Channel::MAX_PAYLOAD).max_eager(8 << 10);

pub(crate) struct ShmTransport {
    pub links: Slab<Link>,
    /// The links that are polled. The others have asked their peers to ring.
    pub active: Vec<usize>,
    unflushed: Vec<usize>,
    /// Dead links, to report once all that their peers sent has been delivered.
    pub dying: Vec<(usize, Cause)>,
    pub arriving: FxHashSet<usize>,
    pub doors: Slab<Door>,
    pub epoll: OwnedFd,
    pub retries: Vec<Source>,
    pub retry_at: Option<Instant>,
    pub settings: Shm,
}

impl ShmTransport {
    pub fn new(settings: Shm) -> Result<Self> {
        Ok(Self {
            links: Slab::new(),
            active: Vec::new(),
            unflushed: Vec::new(),
            dying: Vec::new(),
            arriving: FxHashSet::default(),
            doors: Slab::new(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).os("make an epoll fd")?,
            retries: Vec::new(),
            retry_at: None,
            settings,
        })
    }

    #[inline]
    pub fn activate(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.used = true;
        if !std::mem::replace(&mut link.active, true) {
            self.active.push(index);
        }
    }

    /// Delivers a link's frames and its news of space. Returns whether there was any.
    #[inline]
    pub fn poll_link(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let link = &mut self.links[index];
        let Some(channel) = &mut link.channel else { return false };
        let unblocked = link.blocked && channel.has_space();
        if unblocked {
            link.blocked = false;
            sink.writable(LinkId(index));
        }
        if !channel.has_frames() {
            return unblocked;
        }
        link.used = true;
        if std::mem::take(&mut link.listening) {
            channel.stop_listening();
        }
        let drained = channel.drain(|header, payload| sink.frame(LinkId(index), header, payload));
        if channel.give_back() {
            link.ring_bell();
        }
        if drained.is_err() {
            self.dying.push((index, "it was cut off, having corrupted its ring".into()));
        }
        true
    }
}

impl Transport for ShmTransport {
    #[inline]
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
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
        Source::Door(self.doors.vacant_key()).watch(&self.epoll, &door.socket)?;
        Ok((PortId(self.doors.insert(door)), address))
    }

    fn unbind(&mut self, port: PortId) {
        let _ = epoll::delete(&self.epoll, &self.doors.remove(port.0).socket);
        self.retries.retain(|source| *source != Source::Door(port.0));
        for index in self.arriving.clone() {
            if matches!(self.links[index].phase, Phase::Arriving(door) if door == port) {
                self.close(LinkId(index));
            }
        }
    }

    fn connect(&mut self, address: &Address) -> Result<LinkId> {
        let (place, socket) = (Box::new(socket_address(address)?), new_socket()?);
        let (pages, memfd) = Mapping::share("selvedge-channel", Channel::SIZE, true)?;
        let channel = Channel::new(pages, Side::Connector)?;
        let index = self.links.insert(Link::new(socket, Phase::Dialing { place, channel, memfd }));
        self.dial(index);
        Ok(LinkId(index))
    }

    fn close(&mut self, LinkId(index): LinkId) {
        let link = self.links.remove(index);
        link.channel.iter().for_each(Channel::close);
        // A forked child may hold copies of these fds, so closing them would not be enough.
        let _ = rustix::net::shutdown(&link.socket, rustix::net::Shutdown::Both);
        for fd in link.pidfd.iter().chain([&link.socket]) {
            let _ = epoll::delete(&self.epoll, fd);
        }
        self.active.retain(|other| *other != index);
        self.unflushed.retain(|other| *other != index);
        self.dying.retain(|(other, _)| *other != index);
        self.retries.retain(|source| *source != Source::Socket(index));
        self.arriving.remove(&index);
    }

    #[inline(always)]
    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let link = &mut self.links[index];
        let sent = link.channel.as_mut().is_some_and(|channel| channel.push(frame));
        if !sent {
            link.blocked = true;
            self.activate(index);
        } else if !std::mem::replace(&mut link.unflushed, true) {
            self.unflushed.push(index);
        }
        sent
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            let link = &mut self.links[index];
            link.unflushed = false;
            if link.channel.as_ref().is_some_and(Channel::must_wake_reader) {
                link.ring_bell();
            }
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut busy = false;
        for position in 0..self.active.len() {
            busy |= self.poll_link(self.active[position], sink);
        }
        if !self.dying.is_empty() {
            self.report_deaths(sink);
        }
        busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        self.serve_sources(sink);
        self.park_idle();
    }

    fn arm(&mut self) -> Rest {
        let has_news =
            !self.dying.is_empty() || self.active.iter().any(|index| self.links[*index].listen());
        if has_news { Rest::Busy } else { Rest::Until(self.retry_at) }
    }

    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        self.links[link.0].offer(buffer)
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
        let link = &mut self.links[index];
        link.readable_pid.take_if(|_| !self.settings.cross_memory);
        link.pull(offer, at, len, into)
    }
}
