//! Nodes, and the steps to a connection. Each step is a type, so a call can't come out of turn.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::backend::{Connected, Patience, Unconnected, poll};
use crate::descriptor::OnFork;
use crate::device::Device;
use crate::software::LATE_SETTING;
use crate::{Connection, Driver, Error, NodeId, Port, PortAddress, Result, SoftwareNode};

#[derive(Clone, Debug)]
enum Backend {
    Device(Device),
    Software(SoftwareNode),
}

/// This machine's way into a SCIF network.
#[derive(Clone, Debug)]
pub struct Node {
    backend: Backend,
    on_fork: OnFork,
}

impl From<SoftwareNode> for Node {
    fn from(node: SoftwareNode) -> Self {
        Self::on(Backend::Software(node))
    }
}

impl Node {
    fn on(backend: Backend) -> Self {
        Self { backend, on_fork: OnFork::Share }
    }

    /// Keeps its endpoints from forked children, which may only drop them.
    pub(crate) fn withheld_from_children(self) -> Self {
        Self { on_fork: OnFork::Withhold, ..self }
    }

    /// The device, or the software node if this machine has no SCIF device at all. A device that
    /// is there but can't be used is an error.
    pub fn open() -> Result<Self> {
        if Device::path().is_some() {
            return Self::device();
        }
        LATE_SETTING.flag().map_err(|error| {
            Error::new(Errno::INVAL, "open the software node", error.to_string())
        })?;
        Ok(SoftwareNode::new().into())
    }

    /// The driver's device: `/dev/mic/scif` or `/dev/scif`.
    pub fn device() -> Result<Self> {
        Device::open().map(|device| Self::on(Backend::Device(device)))
    }

    /// The driver behind it; `None` for a software node.
    pub fn driver(&self) -> Option<Driver> {
        match &self.backend {
            Backend::Device(device) => Some(device.driver),
            Backend::Software(_) => None,
        }
    }

    /// Its own id.
    pub fn id(&self) -> NodeId {
        match &self.backend {
            Backend::Device(device) => device.id,
            Backend::Software(_) => NodeId::HOST,
        }
    }

    /// The nodes that are online, this one among them.
    pub fn online(&self) -> Result<Vec<NodeId>> {
        match &self.backend {
            Backend::Device(device) => device.online(),
            Backend::Software(_) => Ok(vec![NodeId::HOST]),
        }
    }

    /// Makes an endpoint at `port`.
    pub fn bind(&self, port: Port) -> Result<Bound> {
        let endpoint = match &self.backend {
            Backend::Device(device) => device.endpoint(self.on_fork),
            Backend::Software(node) => node.endpoint(self.on_fork),
        };
        let endpoint = endpoint.map_err(|errno| Error::plain(errno, "open a SCIF endpoint"))?;
        let action = format_args!("bind port {}", port.0);
        let port = endpoint.bind(port).map_err(|errno| match errno {
            Errno::INVAL => Error::new(errno, action, "another endpoint holds it"),
            Errno::ACCESS => Error::new(errno, action, "ports below 1024 need root"),
            Errno::NOSPC => Error::new(errno, action, "every port is taken"),
            _ => Error::plain(errno, action),
        })?;
        let address = PortAddress { node: self.id(), port };
        Ok(Bound { endpoint, address, is_software: self.driver().is_none() })
    }

    /// [Connects](Bound::connect) from any free port.
    pub fn connect(&self, to: PortAddress) -> Result<Connection> {
        self.bind(Port::ANY)?.connect(to)
    }
}

/// An endpoint that holds a port, and can go on to listen or to connect.
pub struct Bound {
    endpoint: Box<dyn Unconnected>,
    address: PortAddress,
    is_software: bool,
}

fn connect_error(errno: Errno, to: PortAddress, is_software: bool) -> Error {
    let reason = match errno {
        Errno::CONNREFUSED if is_software => {
            "nothing listens there for this user, its backlog is full, or it never accepted"
        }
        Errno::CONNREFUSED => "nothing listens there, its backlog is full, or it never accepted",
        Errno::NODEV => "the node is not online, or the listener did not accept in time",
        Errno::INVAL => "no endpoint can have that port",
        Errno::ACCESS => "another user's process holds the port",
        Errno::TOOMANYREFS => "this user has more fds in flight than the listener's RLIMIT_NOFILE",
        Errno::PROTO => "the listener runs another version of the software node",
        _ => return Error::plain(errno, format_args!("connect to {to}")),
    };
    Error::new(errno, format_args!("connect to {to}"), reason)
}

fn poll_error(errno: Errno) -> Error {
    Error::plain(errno, "poll an endpoint")
}

impl Bound {
    /// Its node and port.
    pub fn address(&self) -> PortAddress {
        self.address
    }

    /// Takes connections. While `backlog` of them wait to be accepted, more are refused.
    pub fn listen(self, backlog: u16) -> Result<Listener> {
        let action = format_args!("listen on {}", self.address);
        if backlog == 0 {
            return Err(Error::new(Errno::INVAL, action, "a backlog of 0 would refuse everyone"));
        }
        self.endpoint.listen(backlog).map_err(|errno| Error::plain(errno, action))?;
        Ok(Listener(self))
    }

    /// Blocks until the listener at `to` accepts.
    pub fn connect(self, to: PortAddress) -> Result<Connection> {
        let endpoint = self
            .endpoint
            .connect(to)
            .map_err(|errno| connect_error(errno, to, self.is_software))?;
        Connection::new(endpoint, self.address, to)
    }

    /// Asks the listener at `to`, without blocking.
    pub fn start_connect(mut self, to: PortAddress) -> Result<Connecting> {
        self.endpoint
            .start_connect(to)
            .map_err(|errno| connect_error(errno, to, self.is_software))?;
        Ok(Connecting { bound: self, to })
    }
}

/// A request that the listener may not have answered yet.
///
/// Its fd shows the answer as input or output. Add the fd to an epoll set anew once it is connected.
///
/// The drivers serve such requests from one queue for the whole machine, and finishing or dropping
/// one blocks until that queue is empty, for up to 30 s each. A blocking connect avoids the queue.
pub struct Connecting {
    bound: Bound,
    to: PortAddress,
}

impl Connecting {
    /// Waits up to `timeout` for an answer, yes or no, or for the connect to time out. Returns
    /// whether [`finish`](Self::finish) can tell which.
    pub fn poll(&self, timeout: Option<Duration>) -> Result<bool> {
        self.bound.endpoint.poll_answer(timeout).map_err(poll_error)
    }

    /// Takes the answer, blocking until there is one.
    pub fn finish(self) -> Result<Connection> {
        self.bound.connect(self.to)
    }
}

/// Takes connections until it is dropped. Its fd is readable while a request waits.
///
/// With a driver, it ends for every process as soon as one that has accepted on it closes it.
///
/// With [`Driver::Mpss4`], accept promptly. A connect that times out, after 10 s, stays in the
/// queue, and the accept that takes it waits in the kernel for as long as that node lives.
pub struct Listener(Bound);

impl Listener {
    /// Where peers connect.
    pub fn address(&self) -> PortAddress {
        self.0.address
    }

    /// Takes the oldest request, blocking until there is one.
    pub fn accept(&self) -> Result<Connection> {
        self.welcome(self.0.endpoint.accept(Patience::Block))
    }

    /// Takes the oldest request. `None` means that none waits, so a new one makes a new edge.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        loop {
            match self.0.endpoint.accept(Patience::Try) {
                // A driver says this too of a request that was withdrawn, with others behind it.
                Err(Errno::AGAIN) if self.poll(Some(Duration::ZERO))? => {}
                Err(Errno::AGAIN) => return Ok(None),
                accepted => return self.welcome(accepted).map(Some),
            }
        }
    }

    /// Waits up to `timeout` for a request. Returns whether one waits.
    pub fn poll(&self, timeout: Option<Duration>) -> Result<bool> {
        Ok(!poll(self.as_fd(), PollFlags::IN, timeout).map_err(poll_error)?.is_empty())
    }

    fn welcome(
        &self,
        accepted: Result<(Box<dyn Connected>, PortAddress), Errno>,
    ) -> Result<Connection> {
        let failed = |errno| Error::plain(errno, format_args!("accept on {}", self.address()));
        let (endpoint, peer) = accepted.map_err(failed)?;
        Connection::new(endpoint, self.address(), peer)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.endpoint.as_fd()
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bound.endpoint.as_fd()
    }
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bound({})", self.address)
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connecting({} to {})", self.bound.address, self.to)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.0.address)
    }
}
