//! The transport of datagram endpoints: one UDP datagram for each message, sent once.
//!
//! A datagram is two bytes of mark and version and a frame. With a key, see [`sessions`](crate::sessions).

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::epoll;
use rustix::net::{RecvFlags, recvfrom};
use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_core::{Address, Error, Result};
use selvedge_engine::poller;
use selvedge_engine::poller::Poller;
use selvedge_engine::{FrameHeader, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport};
use slab::Slab;
use socket2::{Socket, Type};

use crate::handshake::VERSION;
use crate::sessions::{Fate, OFFER_PERIOD, Route, Sessions};
use crate::{Settings, place};

const MAX_MESSAGE: usize = 8 << 10;
/// Room for a message, and all that goes around it.
const MAX_DATAGRAM: usize = MAX_MESSAGE + 256;
pub(crate) const SHAPE: Shape = Shape::new(MAX_DATAGRAM).max_eager(MAX_MESSAGE).datagrams();
const LEAD: [u8; 2] = [b's', VERSION];

/// Anyone can send from any address, so only the latest of these are remembered.
const MOST_SENDERS: usize = 4096;
/// The kernel grants as much of this as `net.core.rmem_max` allows.
const RECEIVE_BUFFER: usize = 4 << 20;
const RETRY_DELAY: Duration = Duration::from_micros(200);
/// Datagrams from one socket before the others get their turn.
const BURST: usize = 64;

pub(crate) struct UdpTransport {
    settings: Settings,
    poller: Poller,
    sockets: Slab<Uninherited<Socket>>,
    links: Slab<Route>,
    by_peer: FxHashMap<Route, LinkId>,
    /// The links that peers began, oldest first.
    senders: VecDeque<LinkId>,
    /// The links that have refused a frame, and how soon the first should be tried again.
    blocked: Vec<LinkId>,
    pause: Option<Duration>,
    sessions: Option<Sessions>,
    frame: Vec<u8>,
    datagram: Vec<u8>,
}

impl UdpTransport {
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            sessions: settings.key.clone().map(|key| Sessions::new(key, MOST_SENDERS)),
            pause: None,
            frame: Vec::new(),
            settings,
            poller: Poller::new()?,
            sockets: Slab::new(),
            links: Slab::new(),
            by_peer: FxHashMap::default(),
            senders: VecDeque::new(),
            blocked: Vec::new(),
            datagram: Vec::new(),
        })
    }

    fn add(&mut self, port: PortId, peer: SocketAddr) -> LinkId {
        let link = LinkId(self.links.insert((port, peer)));
        self.by_peer.insert((port, peer), link);
        link
    }

    fn block(&mut self, link: LinkId, pause: Duration) -> bool {
        self.blocked.retain(|other| *other != link);
        self.blocked.push(link);
        self.pause = Some(self.pause.map_or(pause, |other| other.min(pause)));
        false
    }

    /// Sends `self.datagram`, if that holds anything. Returns false if the socket is full.
    fn transmit(&self, (port, peer): Route) -> bool {
        if self.datagram.is_empty() {
            return true;
        }
        match self.sockets[port.0].send_to(&self.datagram, &peer.into()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Err(error) => tracing::warn!(%peer, %error, "a datagram was dropped"),
            Ok(_) => {}
        }
        true
    }

    fn receive(
        &mut self,
        (port, mut from): Route,
        datagram: &[u8],
        sink: &mut impl Sink,
    ) -> Option<()> {
        from.set_ip(from.ip().to_canonical());
        let Some(sessions) = &mut self.sessions else {
            return self.deliver((port, from), datagram.strip_prefix(&LEAD)?, sink);
        };
        // To answer an offer that was reflected would be to take this side's own datagrams for the peer's.
        if sessions.offerer(datagram).is_some_and(|own| {
            !self.sockets.get(own.0).is_some_and(|own| place::is_bound_to(own, from))
        }) {
            return None;
        }
        let mut plain = mem::take(&mut self.frame);
        plain.resize(datagram.len(), 0);
        self.datagram.clear();
        match sessions.receive((port, from), datagram, &mut plain, &mut self.datagram) {
            Some(len) => _ = self.deliver((port, from), &plain[..len], sink),
            None => _ = self.transmit((port, from)),
        }
        self.frame = plain;
        Some(())
    }

    fn deliver(&mut self, (port, from): Route, frame: &[u8], sink: &mut impl Sink) -> Option<()> {
        let (header, payload) = FrameHeader::split_off(frame.into())?;
        if !self.by_peer.contains_key(&(port, from)) {
            let (address, link) = (place::print(from).ok()?, self.add(port, from));
            sink.met(link, port, address);
            self.senders.push_back(link);
            if self.senders.len() > MOST_SENDERS {
                sink.down(self.senders.pop_front()?, "it was forgotten for newer senders".into());
            }
        }
        sink.frame(self.by_peer[&(port, from)], header, payload);
        Some(())
    }
}

impl Transport for UdpTransport {
    fn shape(&self) -> Shape {
        if self.sessions.is_some() { SHAPE.stands_by() } else { SHAPE }
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.settings.clone())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn look_up(address: &Address) -> Result<Address> {
        place::look_up(address)
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        place::print(place::parse(address)?)
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let (socket, address) = place::bind(address, Type::DGRAM, &self.settings)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER).os("size a socket's buffer")?;
        self.poller.watch(
            poller::Key(0, self.sockets.vacant_key()),
            &socket,
            epoll::EventFlags::IN,
        )?;
        Ok((PortId(self.sockets.insert(socket)), address))
    }

    fn unbind(&mut self, port: PortId) {
        self.poller.forget(self.sockets.remove(port.0));
        self.sessions.iter_mut().for_each(|all| all.end_inbound(port));
    }

    fn connect(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let port = from.ok_or(Error::unsupported("connections on datagram endpoints"))?;
        Ok(self.add(port, place::parse(address)?))
    }

    fn close(&mut self, link: LinkId) {
        let route = self.links.remove(link.0);
        self.by_peer.remove(&route);
        self.sessions.iter_mut().for_each(|all| all.end_outbound(route));
        self.senders.retain(|other| *other != link);
        self.blocked.retain(|other| *other != link);
    }

    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        let route = self.links[link.0];
        self.datagram.clear();
        self.frame.clear();
        let plain = if self.sessions.is_some() {
            &mut self.frame
        } else {
            self.datagram.extend(LEAD);
            &mut self.datagram
        };
        plain.extend(frame.header.to_bytes().iter().chain(frame.prefix));
        frame.body.append_to(plain);
        let fate = self
            .sessions
            .as_mut()
            .map(|all| all.send(route, &self.frame, Instant::now, &mut self.datagram));
        let has_left = self.transmit(route);
        match fate {
            None | Some(Ok(Fate::Encrypted)) => return has_left || self.block(link, RETRY_DELAY),
            Some(Ok(Fate::Waits)) => return self.block(link, OFFER_PERIOD),
            Some(Ok(Fate::Dropped)) => {
                tracing::warn!(peer = %route.1, "a datagram was dropped, since nobody there answers to the key")
            }
            Some(Err(error)) => tracing::warn!(peer = %route.1, %error, "a datagram was dropped"),
        }
        true
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (mut space, mut room) = (poller::SPACE, [mem::MaybeUninit::uninit(); MAX_DATAGRAM]);
        let ready = self.poller.ready(&mut space);
        let is_news = ready.len() > 0;
        for port in ready.map(|(poller::Key(_, index), _)| PortId(index)) {
            for _ in 0..BURST {
                let received = recvfrom(&self.sockets[port.0], &mut room, RecvFlags::TRUNC);
                let Ok(((datagram, _), len, Some(from))) = received else { break };
                if let (true, Ok(from)) = (len == datagram.len(), from.try_into()) {
                    self.receive((port, from), datagram, sink);
                }
            }
        }
        self.pause = None;
        mem::take(&mut self.blocked).into_iter().for_each(|link| sink.writable(link));
        is_news
    }

    fn arm(&mut self) -> Rest {
        Rest::Until(self.pause.map(|pause| Instant::now() + pause))
    }
}
