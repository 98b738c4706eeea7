//! The transport of datagram endpoints: one UDP datagram for each message, sent once.
//!
//! A datagram is two bytes of mark and version, a frame, and with a key, its proof.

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
use crate::key::{PROOF_LEN, Purpose};
use crate::{Settings, place};

const MAX_MESSAGE: usize = 8 << 10;
/// Room for a message, and all that goes around it.
const MAX_DATAGRAM: usize = MAX_MESSAGE + 256;
pub(crate) const SHAPE: Shape = Shape::new(MAX_DATAGRAM).max_eager(MAX_MESSAGE).datagrams();
const LEAD: [u8; 2] = [b's', VERSION];
/// With the same mark, a receiver that has no key would take the proof for payload.
const KEYED_LEAD: [u8; 2] = [b'S', VERSION];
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
    links: Slab<(PortId, SocketAddr)>,
    by_peer: FxHashMap<(PortId, SocketAddr), LinkId>,
    /// The links that peers began, oldest first.
    senders: VecDeque<LinkId>,
    blocked: Vec<LinkId>,
    datagram: Vec<u8>,
}

impl UdpTransport {
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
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

    /// The frame in a datagram, unless that is a stranger's.
    fn unwrap<'a>(&self, datagram: &'a [u8]) -> Option<&'a [u8]> {
        let Some(key) = &self.settings.key else { return datagram.strip_prefix(&LEAD) };
        let (proved, proof) = datagram.split_last_chunk::<PROOF_LEN>()?;
        proved.strip_prefix(&KEYED_LEAD).filter(|_| key.is_proof(Purpose::Datagram, proved, proof))
    }

    fn deliver(
        &mut self,
        port: PortId,
        mut from: SocketAddr,
        datagram: &[u8],
        sink: &mut impl Sink,
    ) -> Option<()> {
        let (header, payload) = FrameHeader::split_off(self.unwrap(datagram)?.into())?;
        from.set_ip(from.ip().to_canonical());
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
        SHAPE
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
    }

    fn connect(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let port = from.ok_or(Error::unsupported("connections on datagram endpoints"))?;
        Ok(self.add(port, place::parse(address)?))
    }

    fn close(&mut self, link: LinkId) {
        self.by_peer.remove(&self.links.remove(link.0));
        self.senders.retain(|other| *other != link);
        self.blocked.retain(|other| *other != link);
    }

    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        let ((port, peer), datagram) = (self.links[link.0], &mut self.datagram);
        datagram.clear();
        let lead = if self.settings.key.is_some() { KEYED_LEAD } else { LEAD };
        datagram.extend(lead.iter().chain(&frame.header.to_bytes()).chain(frame.prefix));
        frame.body.append_to(datagram);
        if let Some(key) = &self.settings.key {
            datagram.extend(key.prove(Purpose::Datagram, datagram));
        }
        let Err(error) = self.sockets[port.0].send_to(datagram, &peer.into()) else { return true };
        if error.kind() != ErrorKind::WouldBlock {
            tracing::warn!(%peer, %error, "a datagram was dropped");
            return true;
        }
        self.blocked.retain(|other| *other != link);
        self.blocked.push(link);
        false
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        mem::take(&mut self.blocked).into_iter().for_each(|link| sink.writable(link));
        let (mut space, mut room) = (poller::SPACE, [mem::MaybeUninit::uninit(); MAX_DATAGRAM]);
        let ready = self.poller.ready(&mut space);
        let is_news = ready.len() > 0;
        for port in ready.map(|(poller::Key(_, index), _)| PortId(index)) {
            for _ in 0..BURST {
                let received = recvfrom(&self.sockets[port.0], &mut room, RecvFlags::TRUNC);
                let Ok(((datagram, _), len, Some(from))) = received else { break };
                if let (true, Ok(from)) = (len == datagram.len(), from.try_into()) {
                    self.deliver(port, from, datagram, sink);
                }
            }
        }
        is_news
    }

    fn arm(&mut self) -> Rest {
        Rest::Until((!self.blocked.is_empty()).then(|| Instant::now() + RETRY_DELAY))
    }
}
