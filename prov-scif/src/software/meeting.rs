//! Ports, and how a connection is made: the acceptor answers with both offset spaces.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use selvedge_core::provider::Credentials;

use super::endpoint::Endpoint;
use super::space::Space;
use super::{SoftwareNode, socket};
use crate::backend::{Connected, Patience, Unconnected, poll};
use crate::descriptor::{Descriptor, OnFork};
use crate::{NodeId, Port, PortAddress};

/// The version of the answer and of the ledger's layout. It is the answer's only byte.
const VERSION: u8 = 5;
/// In its place, says that the acceptor's user has too many fds in flight to pass these.
const CROWDED: u8 = 0;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const FIRST_AUTOMATIC_PORT: u16 = 1088;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

impl SoftwareNode {
    pub(crate) fn endpoint(&self, on_fork: OnFork) -> Result<Box<dyn Unconnected>> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        let socket = Descriptor::new(socket, on_fork);
        socket::widen(socket.as_fd())?;
        Ok(Box::new(Door { socket, node: self.clone(), on_fork, request: None }))
    }

    fn place(&self, Port(port): Port) -> Result<SocketAddrUnix> {
        let name = format!("selvedge-scif/{}/{}/{port}", geteuid().as_raw(), self.name);
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

fn port_of(place: SocketAddrUnix) -> Option<Port> {
    str::from_utf8(place.abstract_name()?).ok()?.rsplit('/').next()?.parse().ok().map(Port)
}

fn is_own_user(socket: &Descriptor) -> bool {
    Credentials::of_peer(socket).is_ok_and(|peer| peer.user == geteuid().as_raw())
}

struct Door {
    socket: Descriptor,
    node: SoftwareNode,
    on_fork: OnFork,
    /// When a connect was sent, or why it was refused. A driver too tells that only when asked.
    request: Option<Result<Instant>>,
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Door {
    fn ask(&self, to: PortAddress) -> Result<Instant> {
        if to.node != NodeId::HOST {
            return Err(Errno::NODEV);
        }
        match net::connect(&self.socket, &self.node.place(to.port)?) {
            Err(Errno::AGAIN) => Err(Errno::CONNREFUSED),
            Ok(()) if !is_own_user(&self.socket) => {
                net::shutdown(&self.socket, net::Shutdown::Both).and(Err(Errno::ACCESS))
            }
            asked => asked.map(|()| Instant::now()),
        }
    }

    fn time_left(&self, asked: Instant) -> Duration {
        self.node.connect_timeout.saturating_sub(asked.elapsed())
    }

    /// The acceptor's space, and then the connector's.
    fn take_answer(&self) -> Result<[OwnedFd; 2]> {
        let (mut version, mut space) =
            ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let bytes = &mut [IoSliceMut::new(&mut version)];
        let flags = match net::recvmsg(&self.socket, bytes, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::CONNRESET) => return Err(Errno::CONNREFUSED),
            Ok(answer) if answer.bytes == 0 => return Err(Errno::CONNREFUSED),
            Ok(_) if version == [CROWDED] => return Err(Errno::TOOMANYREFS),
            received => received?.flags,
        };
        let spaces = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => Some(Vec::from_iter(fds)),
            _ => None,
        });
        match (spaces.unwrap_or_default(), flags.contains(ReturnFlags::CTRUNC)) {
            (spaces, false) if version == [VERSION] => spaces.try_into().map_err(|_| Errno::PROTO),
            (spaces, true) if spaces.len() < 2 => Err(Errno::MFILE),
            _ => Err(Errno::PROTO),
        }
    }
}

fn answer(socket: &Descriptor, spaces: &[Space; 2]) -> Result<()> {
    let fds = spaces.each_ref().map(Space::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(socket, &[IoSlice::new(&[VERSION])], &mut control, SendFlags::NOSIGNAL).map(drop)
}

impl Unconnected for Door {
    fn bind(&self, port: Port) -> Result<Port> {
        let take = |port| net::bind(&self.socket, &self.node.place(port)?).map(|()| port);
        match port {
            Port::ANY => (FIRST_AUTOMATIC_PORT..=u16::MAX)
                .map(|number| take(Port(number)))
                .find(|taken| *taken != Err(Errno::ADDRINUSE))
                .unwrap_or(Err(Errno::NOSPC)),
            Port(..FIRST_UNPRIVILEGED_PORT) if !geteuid().is_root() => Err(Errno::ACCESS),
            _ => take(port)
                .map_err(|errno| if errno == Errno::ADDRINUSE { Errno::INVAL } else { errno }),
        }
    }

    fn listen(&self, backlog: u16) -> Result<()> {
        // A Unix socket lets one more than its backlog wait.
        net::listen(&self.socket, i32::from(backlog) - 1)
    }

    fn accept(&self, patience: Patience) -> Result<(Box<dyn Connected>, PortAddress)> {
        loop {
            let timeout = (patience == Patience::Try).then_some(Duration::ZERO);
            if poll(self.as_fd(), PollFlags::IN, timeout)?.is_empty() {
                return Err(Errno::AGAIN);
            }
            // Made first, so that running out of fds leaves the request waiting.
            let spaces = [Space::new(self.on_fork)?, Space::new(self.on_fork)?];
            let (socket, place) = match net::acceptfrom_with(&self.socket, FLAGS) {
                Err(Errno::AGAIN) => continue,
                accepted => accepted?,
            };
            let socket = Descriptor::new(socket, self.on_fork);
            let port = place.and_then(|place| port_of(place.try_into().ok()?));
            let Some(port) = port.filter(|_| is_own_user(&socket)) else { continue };
            socket::widen(socket.as_fd())?;
            match answer(&socket, &spaces) {
                // It gave up.
                Err(Errno::PIPE | Errno::CONNRESET) => continue,
                // Otherwise the connector would take the hang-up for an absent listener.
                Err(Errno::TOOMANYREFS) => {
                    let _ = net::send(&socket, &[CROWDED], SendFlags::NOSIGNAL);
                    return Err(Errno::TOOMANYREFS);
                }
                answered => answered?,
            }
            let [ours, theirs] = spaces;
            let endpoint = Endpoint::new(socket, ours, theirs, self.node.lands_late);
            return Ok((Box::new(endpoint), PortAddress { node: NodeId::HOST, port }));
        }
    }

    fn start_connect(&mut self, to: PortAddress) -> Result<()> {
        self.request = Some(self.ask(to));
        Ok(())
    }

    fn poll_answer(&self, timeout: Option<Duration>) -> Result<bool> {
        let Some(Ok(asked)) = self.request else { return Ok(true) };
        let left = self.time_left(asked);
        let wait = timeout.map_or(left, |timeout| timeout.min(left));
        Ok(!poll(self.as_fd(), PollFlags::IN, Some(wait))?.is_empty() || wait == left)
    }

    fn connect(self: Box<Self>, to: PortAddress) -> Result<Box<dyn Connected>> {
        let asked = self.request.unwrap_or_else(|| self.ask(to))?;
        if poll(self.as_fd(), PollFlags::IN, Some(self.time_left(asked)))?.is_empty() {
            return Err(Errno::NODEV);
        }
        let [theirs, ours] = self.take_answer()?.map(|file| Space::attach(file, self.on_fork));
        Ok(Box::new(Endpoint::new(self.socket, ours?, theirs?, self.node.lands_late)))
    }
}
