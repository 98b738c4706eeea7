//! The transport of reliable endpoints: a TCP connection for each link.

mod opening;
mod outage;
mod service;

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use selvedge_core::provider::{Span, Uninherited};
use selvedge_core::{Address, EndpointType, Result};
use selvedge_engine::poller::Poller;
use selvedge_engine::{LinkId, Outgoing, PortId, Rest, Shape, Sink, Transit, Transport};
use slab::Slab;
use socket2::{Socket, Type};

use self::service::Source;
use crate::link::{Call, Link, Origin, Phase};
use crate::outflow::Holdup;
use crate::{Settings, inflow, place, sys};

pub(crate) const SHAPE: Shape = Shape::new(inflow::MAX_PAYLOAD)
    .max_eager(64 << 10)
    .share(512 << 10)
    .settles_later()
    .confirms()
    .resumes()
    .types(&[EndpointType::Rdm, EndpointType::Msg]);

const LONG_STREAK: u32 = 16;
/// During a streak, how often the other links are looked at.
const POLLS_PER_EPOLL: u32 = 32;

pub(crate) struct TcpTransport {
    settings: Settings,
    poller: Poller,
    listeners: Slab<Uninherited<Socket>>,
    links: Slab<Link>,
    /// The accepted links that are still greeting, oldest first, and when each came.
    callers: VecDeque<(usize, Instant)>,
    most_callers: usize,
    unflushed: Vec<usize>,
    /// Frames that a flush found to have settled, for the next poll to report.
    settled: Vec<(usize, u64)>,
    timers: BTreeSet<(Instant, Source)>,
    scratch: Box<[u8]>,
    /// The link that was read last.
    latest: usize,
    /// How many events in a row have been bytes from that link.
    streak: u32,
    polls: u32,
}

impl TcpTransport {
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            settings,
            poller: Poller::new()?,
            listeners: Slab::new(),
            links: Slab::new(),
            callers: VecDeque::new(),
            most_callers: opening::most_callers(),
            unflushed: Vec::new(),
            settled: Vec::new(),
            timers: BTreeSet::new(),
            scratch: vec![0; inflow::SCRATCH_OFFSET + inflow::SCRATCH].into(),
            latest: 0,
            streak: 0,
            polls: 0,
        })
    }

    /// Closing would not be enough while a process that is being spawned holds a copy of the fd.
    fn forget(&self, socket: &Socket) {
        self.poller.forget(socket);
        let _ = socket.shutdown(Shutdown::Both);
    }

    fn remove(&mut self, index: usize) -> Link {
        self.set_timer(index, None);
        self.callers.retain(|(other, _)| *other != index);
        self.unflushed.retain(|other| *other != index);
        self.settled.retain(|(other, _)| *other != index);
        self.links.remove(index)
    }

    /// Whether this poll should read the latest link and not ask epoll, which saves a call when that link is next to speak.
    fn bets_on_latest(&mut self) -> bool {
        let is_plain = |link: &Link| matches!(link.phase, Phase::Up) && link.holdup == Holdup::None;
        self.polls = self.polls.wrapping_add(1);
        let is_likely = self.streak >= LONG_STREAK && !self.polls.is_multiple_of(POLLS_PER_EPOLL);
        (self.links.len() == 1 || is_likely) && self.links.get(self.latest).is_some_and(is_plain)
    }
}

impl TcpTransport {
    fn call(
        &mut self,
        to: &Address,
        from: Option<SocketAddr>,
        source: Option<SocketAddr>,
    ) -> Result<LinkId> {
        let (to, patience) = (place::parse(to)?, self.settings.answer_timeout);
        let call = Call { to, from, source, deadline: Instant::now() + patience, restarts: 0 };
        self.add(Link::dial(call, &self.settings)?, patience).map(LinkId)
    }
}

impl Transport for TcpTransport {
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

    fn look_up(address: &Address) -> Result<Address> {
        place::look_up(address)
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        place::print(place::parse(address)?)
    }

    fn anonymous(&mut self) -> Result<Address> {
        place::print((self.settings.ip, 0).into())
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let (socket, address) = place::bind(address, Type::STREAM, &self.settings)?;
        // By edges, so that a listener which can't be served now does not keep a sleeper awake.
        let source = Source::Listener(self.listeners.vacant_key());
        self.poller.watch_edges(source, &socket)?;
        Ok((PortId(self.listeners.insert(socket)), address))
    }

    fn unbind(&mut self, port: PortId) {
        self.forget(&self.listeners[port.0]);
        self.listeners.remove(port.0);
        self.timers.retain(|(_, source)| *source != Source::Listener(port.0));
        let arrives = |link: &Link| {
            link.origin == Origin::Accepted(port) && matches!(link.phase, Phase::Greeting(..))
        };
        let arriving =
            self.links.iter().filter(|(_, link)| arrives(link)).map(|(index, _)| LinkId(index));
        arriving.collect::<Vec<_>>().into_iter().for_each(|link| self.close(link));
    }

    fn connect(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let from = from.and_then(|port| place::local_place(&self.listeners[port.0]));
        self.call(address, from, None)
    }

    fn connect_from(&mut self, source: &Address, address: &Address) -> Result<LinkId> {
        self.call(address, None, Some(place::parse(source)?))
    }

    /// A wildcard, or loopback to a peer on another host, would be the same name from every host.
    fn introduce(&self, link: LinkId, own: &Address) -> Address {
        let link = &self.links[link.0];
        let rename = || {
            let (own, from) = (place::parse(own).ok()?, place::local_place(&link.socket)?);
            // A call to one of this host's addresses comes from that same address, or from loopback.
            let leaves_host = matches!(link.origin, Origin::Dialed(Call { to, .. }) if to.ip() != from.ip() && !from.ip().is_loopback());
            let is_vague = own.ip().is_unspecified() || own.ip().is_loopback() && leaves_host;
            match own.port() {
                0 => place::print(from).ok(),
                port => place::print(SocketAddr::new(from.ip(), port)).ok().filter(|_| is_vague),
            }
        };
        rename().unwrap_or_else(|| own.clone())
    }

    fn close(&mut self, LinkId(index): LinkId) {
        let mut link = self.remove(index);
        if matches!(link.phase, Phase::Up) && !link.path.is_direct {
            let _ = link.outflow.push(
                &link.socket,
                &mut self.scratch,
                Outgoing::new(inflow::farewell(), &[], Span::EMPTY),
            );
        }
        // Sends at the inject level have completed, and may be all that is gathered.
        let _ = link.outflow.flush(&link.socket);
        self.forget(&link.socket);
    }

    /// A socket that lingers for no time is reset when it closes.
    fn abort(&mut self, LinkId(index): LinkId) {
        let link = self.remove(index);
        self.poller.forget(&link.socket);
        let _ = link.socket.set_linger(Some(Duration::ZERO));
    }

    fn hang_up(&mut self, LinkId(index): LinkId) {
        self.links[index].is_hung_up = true;
        if matches!(self.links[index].phase, Phase::Up) {
            self.write(index);
            self.links[index].break_off(ErrorKind::ConnectionAborted.into());
        } else {
            self.set_timer(index, Some(Duration::ZERO));
        }
    }

    fn may_break(&self, link: LinkId) -> bool {
        !self.links[link.0].path.is_local
    }

    fn transit(&self, link: LinkId) -> Transit {
        let link = &self.links[link.0];
        if matches!(link.phase, Phase::Up | Phase::Greeting(..)) {
            sys::transit(&link.socket)
        } else {
            Transit::Clear
        }
    }

    #[inline]
    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let link = &mut self.links[index];
        let is_up = matches!(link.phase, Phase::Up) && link.broken.is_none();
        match if is_up {
            link.outflow.push(&link.socket, &mut self.scratch, frame)
        } else {
            Ok(false)
        } {
            Ok(true) => {
                if !mem::replace(&mut link.is_unflushed, true) {
                    self.unflushed.push(index);
                }
                return true;
            }
            Ok(false) => link.is_blocked = true,
            Err(error) => link.break_off(error),
        }
        false
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(index) = self.unflushed.pop() {
            self.links[index].is_unflushed = false;
            self.write(index);
        }
    }

    fn report_flushed(&mut self, sink: &mut impl Sink) {
        self.report_settled(sink);
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let busy = match self.bets_on_latest() {
            true => self.read(self.latest, sink),
            false => self.serve_events(sink),
        };
        self.report_settled(sink) || busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        self.serve_events(sink);
        self.serve_timers(sink);
    }

    fn arm(&mut self) -> Rest {
        if self.settled.is_empty() {
            Rest::Until(self.timers.first().map(|(at, _)| *at))
        } else {
            Rest::Busy
        }
    }
}
