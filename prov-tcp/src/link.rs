//! One connection: its handshake, and how its socket is watched.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use selvedge_core::Result;
use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_engine::cause::{ABSENT, ENDED, cut_off};
use selvedge_engine::{Cause, CauseKind, PortId};
use socket2::{Socket, TcpKeepalive, Type};

use crate::handshake::{Handshake, Progress, Role, TOO_SLOW};
use crate::inflow::Inflow;
use crate::outflow::{Holdup, Outflow};
use crate::path::{Ends, Path};
use crate::records::Forged;
use crate::{Settings, place, sys};

/// A link's attempts to reach its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call {
    pub to: SocketAddr,
    /// The dialing endpoint's own address.
    pub from: Option<SocketAddr>,
    /// Where the socket must be bound.
    pub source: Option<SocketAddr>,
    pub deadline: Instant,
    pub restarts: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Dialed(Call),
    /// The engine does not know the link until its handshake is done.
    Accepted(PortId),
}

pub(crate) enum Phase {
    /// With what the socket has yet to take.
    Greeting(Box<Handshake>, Vec<u8>),
    /// Until it calls again.
    Pausing,
    /// An acceptor whose connection broke, until its peer calls again.
    Forsaken,
    Up,
    /// Reported down, or about to be.
    Down,
}

/// The time from a connection's break until frames come on another.
#[derive(Clone, Copy)]
pub(crate) struct Outage {
    /// After this, a failed call is the last.
    pub until: Instant,
    /// Whether this side had accepted, and calls only to see whether its peer lives.
    pub is_probing: bool,
}

pub(crate) struct Link {
    ends: Ends,
    pub path: Path,
    pub outage: Option<Outage>,
    /// Whether the engine has hung up, so that nothing is resumed.
    pub is_hung_up: bool,
    pub socket: Uninherited<Socket>,
    pub origin: Origin,
    pub phase: Phase,
    pub inflow: Inflow,
    pub outflow: Outflow,
    pub holdup: Holdup,
    /// The events that epoll has been asked for.
    pub watched: EventFlags,
    pub timer: Option<Instant>,
    pub is_blocked: bool,
    pub is_unflushed: bool,
    /// Why a write failed. The link ends once all that came in has been read.
    pub broken: Option<io::Error>,
}

/// Why a link is over, worded to follow "peer … is gone:".
pub(crate) fn cause(error: &io::Error, settings: &Settings) -> Cause {
    match error.kind() {
        _ if error.get_ref().is_some_and(|inner| inner.is::<Forged>()) => {
            Cause::new(CauseKind::Denied, Forged)
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => ENDED,
        ErrorKind::ConnectionRefused => ABSENT,
        ErrorKind::InvalidData => cut_off("an impossible length"),
        ErrorKind::TimedOut => Cause::new(
            CauseKind::Unreachable,
            format_args!(
                "its host was silent for {:?} (SELVEDGE_TCP_TIMEOUT_MS)",
                settings.timeout
            ),
        ),
        _ => Cause::new(CauseKind::Unreachable, error),
    }
}

/// How often a host is asked whether it is still there.
pub(crate) fn probe_period(settings: &Settings) -> Duration {
    settings.timeout / 4
}

impl Link {
    /// `far` is where the socket is connected, or is connecting.
    pub fn new(
        socket: Uninherited<Socket>,
        (origin, far): (Origin, SocketAddr),
        settings: &Settings,
    ) -> Result<Self> {
        // The kernel probes an idle link and gives up on a silent one, so no thread wakes for that.
        let period = probe_period(settings).max(Duration::from_secs(1));
        let probes = TcpKeepalive::new().with_time(period).with_interval(period);
        (socket.set_tcp_nodelay(true))
            .and_then(|()| socket.set_tcp_keepalive(&probes))
            .and_then(|()| socket.set_tcp_user_timeout(Some(settings.timeout)))
            .os("set a socket's options")?;
        sys::probe_every(&socket, period);
        let (role, listener) = match origin {
            Origin::Dialed(call) => (Role::Dialer, call.from),
            Origin::Accepted(_) => (Role::Acceptor, None),
        };
        let ends = Ends::new(place::local_place(&socket).unwrap_or(far), far);
        let mut unsaid = Vec::new();
        let handshake =
            Handshake::start(role, settings.key.as_ref(), ends.view(listener), &mut unsaid)?;
        Ok(Self {
            ends,
            path: Path::default(),
            outage: None,
            is_hung_up: false,
            socket,
            origin,
            phase: Phase::Greeting(Box::new(handshake), unsaid),
            inflow: Inflow::default(),
            outflow: Outflow::default(),
            holdup: Holdup::None,
            watched: EventFlags::IN | EventFlags::OUT,
            timer: None,
            is_blocked: false,
            is_unflushed: false,
            broken: None,
        })
    }

    pub fn dial(call: Call, settings: &Settings) -> Result<Self> {
        let socket = place::new_socket(call.to, Type::STREAM)?;
        // The port that it is given may be one that a server is about to bind.
        socket.set_reuse_address(true).os("set a socket's options")?;
        if let Some(source) = call.source {
            socket.bind(&source.into()).map_err(|error| place::refusal(error, source))?;
        }
        let failure = socket.connect(&call.to.into()).err();
        // A call to the wildcard goes to loopback.
        let far = match place::local_place(&socket) {
            Some(near) if call.to.ip().is_unspecified() => {
                SocketAddr::new(near.ip(), call.to.port())
            }
            _ => call.to,
        };
        let mut link = Self::new(socket, (Origin::Dialed(call), far), settings)?;
        link.broken = failure.filter(|error| error.raw_os_error() != Some(libc::EINPROGRESS));
        Ok(link)
    }

    /// Reads as much of the handshake as has come. Any reply waits for [`Self::speak`].
    pub fn listen(&mut self, settings: &Settings) -> Result<Progress, Cause> {
        let Phase::Greeting(handshake, unsaid) = &mut self.phase else {
            return Ok(Progress::Waiting);
        };
        let mut heard = vec![0; handshake.wanted()];
        match (&*self.socket).read(&mut heard) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Progress::Waiting),
            Ok(count @ 1..) => handshake.hear(&heard[..count], unsaid),
            ended => {
                let error = self.broken.take().or(ended.err());
                Err(cause(&error.unwrap_or(ErrorKind::UnexpectedEof.into()), settings))
            }
        }
    }

    /// Ends the handshake.
    pub fn come_up(&mut self) {
        let Phase::Greeting(handshake, _) = std::mem::replace(&mut self.phase, Phase::Up) else {
            return;
        };
        let [incoming, outgoing] = handshake.records();
        (self.inflow, self.outflow) = (Inflow::new(incoming), Outflow::new(outgoing));
        if !self.is_probing() {
            self.path = handshake.their_view().map(|view| self.ends.path(view)).unwrap_or_default();
        }
    }

    pub fn is_probing(&self) -> bool {
        self.outage.is_some_and(|outage| outage.is_probing)
    }

    pub fn speak(&mut self) {
        let Phase::Greeting(_, unsaid) = &mut self.phase else { return };
        // A new socket has room for all of a handshake. A failed write is followed by a failed read.
        match self.socket.send_with_flags(unsaid, libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            sent => (*unsaid, self.broken) = (Vec::new(), self.broken.take().or(sent.err())),
        }
    }

    /// Whether it has heard the greeting of `other`, which is not its own connection's far end.
    pub fn is_relayed_from(&self, other: &Self) -> bool {
        let (Phase::Greeting(own, _), Phase::Greeting(theirs, _)) = (&self.phase, &other.phase)
        else {
            return false;
        };
        own.has_heard(theirs) && !place::are_joined(&self.socket, &other.socket)
    }

    /// Tells a caller that has taken too long to start again.
    pub fn dismiss(&self) {
        let _ = self.socket.send_with_flags(&[TOO_SLOW], libc::MSG_NOSIGNAL);
    }

    /// Sets the socket up for what now keeps its frames.
    pub fn hold_up(&mut self, holdup: Holdup, settings: &Settings) -> io::Result<()> {
        let before = std::mem::replace(&mut self.holdup, holdup);
        let changed = |kind| (before == kind) != (holdup == kind);
        // The kernel's time-out would also end a peer that is only slow to read.
        if changed(Holdup::None) {
            self.socket
                .set_tcp_user_timeout((holdup == Holdup::None).then_some(settings.timeout))?;
        }
        // At 1, the socket shows as writable only once it has sent everything.
        if changed(Holdup::FullPath) {
            self.socket.set_tcp_notsent_lowat((holdup == Holdup::FullPath).into())?;
        }
        Ok(())
    }

    pub fn break_off(&mut self, error: io::Error) {
        self.broken.get_or_insert(error);
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn has_gone_silent(&self, settings: &Settings) -> bool {
        sys::unanswered_for(&self.socket).is_some_and(|silence| silence >= settings.timeout)
    }

    pub fn wanted_events(&self) -> EventFlags {
        match &self.phase {
            Phase::Greeting(_, unsaid) if !unsaid.is_empty() => EventFlags::IN | EventFlags::OUT,
            Phase::Up if self.holdup != Holdup::None => EventFlags::IN | EventFlags::OUT,
            _ => EventFlags::IN,
        }
    }
}
