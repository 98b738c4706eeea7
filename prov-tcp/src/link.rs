//! One connection: its handshake, and how its socket is watched.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use selvedge_core::Result;
use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_engine::cause::ABSENT;
use selvedge_engine::cause::ENDED;
use selvedge_engine::{Cause, PortId};
use socket2::{Socket, TcpKeepalive, Type};

use crate::handshake::{Handshake, Progress, Role, TOO_SLOW};
use crate::inflow::Inflow;
use crate::outflow::{Holdup, Outflow};
use crate::{Settings, place, sys};

/// A link's attempts to reach its peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Call {
    pub to: SocketAddr,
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
    /// A dialer that was dismissed, until it calls again.
    Pausing,
    Up,
    /// Reported down, or about to be.
    Down,
}

pub(crate) struct Link {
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
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => ENDED,
        ErrorKind::ConnectionRefused => ABSENT,
        ErrorKind::InvalidData => "it was cut off, having sent an impossible length".into(),
        ErrorKind::TimedOut => {
            format!("its host was silent for {:?} (SELVEDGE_TCP_TIMEOUT_MS)", settings.timeout)
                .into()
        }
        _ => error.to_string().into(),
    }
}

/// How often a host is asked whether it is still there.
pub(crate) fn probe_period(settings: &Settings) -> Duration {
    settings.timeout / 4
}

impl Link {
    pub fn new(socket: Uninherited<Socket>, origin: Origin, settings: &Settings) -> Result<Self> {
        // The kernel probes an idle link and gives up on a silent one, so no thread wakes for that.
        let period = probe_period(settings).max(Duration::from_secs(1));
        let probes = TcpKeepalive::new().with_time(period).with_interval(period);
        (socket.set_tcp_nodelay(true))
            .and_then(|()| socket.set_tcp_keepalive(&probes))
            .and_then(|()| socket.set_tcp_user_timeout(Some(settings.timeout)))
            .os("set a socket's options")?;
        sys::probe_every(&socket, period);
        let role = if let Origin::Dialed(_) = origin { Role::Dialer } else { Role::Acceptor };
        let mut unsaid = Vec::new();
        let handshake = Handshake::start(role, settings.key.as_ref(), &mut unsaid)?;
        Ok(Self {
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
        let mut link =
            Self::new(place::new_socket(call.to, Type::STREAM)?, Origin::Dialed(call), settings)?;
        // The port that it is given may be one that a server is about to bind.
        link.socket.set_reuse_address(true).os("set a socket's options")?;
        let failure = link.socket.connect(&call.to.into()).err();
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
