//! The TCP connection over which the two sides agree, and trade addresses and figures.

use std::io::{self, ErrorKind, IsTerminal, stderr};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use selvedge::{Tcp, TcpChannel};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

use crate::stderr::say;

/// A client keeps trying this long, since scripts start both sides at once.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
pub const OTHER_VERSION: &str = "the other side is not this version of selvedge";
const FOR_OTHER_HOSTS: &str =
    "to reach or serve another host, set SELVEDGE_TCP_KEY to the same long random text on both";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
}

pub struct Control {
    pub role: Role,
    channel: TcpChannel,
}

pub fn is_readable(fd: impl AsFd, timeout: Duration) -> Result<bool> {
    Ok(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::try_from(timeout)?))? > 0)
}

fn lost(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("the other side did not answer"),
        ErrorKind::UnexpectedEof => anyhow!("the other side has gone"),
        _ => anyhow!("the other side has gone: {error}"),
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(libc::SOMAXCONN).map(|()| socket.into())
}

impl Control {
    pub fn new(role: Role, stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        // A server that a silent caller holds up must be free again before its client gives up.
        let patience = GREETING_PATIENCE * if role == Role::Client { 2 } else { 1 };
        let channel = TcpChannel::open(&Tcp::new(), stream, role == Role::Client, patience)
            .map_err(|error| match error.kind() {
                ErrorKind::Other => anyhow!("the other side can't be used: {error}"),
                _ => lost(error),
            })?;
        Ok(Self { role, channel })
    }

    /// Listens on every interface only if an endpoint may too. A caller that fails the handshake is passed over.
    pub fn listen(port: u16, verbose: bool) -> Result<Self> {
        let is_open = Tcp::new().check_listener(Ipv4Addr::UNSPECIFIED.into()).is_ok();
        let (v4, v6) = match is_open {
            true => (Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
            false => (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
        };
        let listener = bind((v4, port).into())
            .with_context(|| format!("could not listen on port {port} (set by -P)"))?;
        let port = listener.local_addr()?.port();
        // A host may have no IPv6.
        let listeners = Vec::from_iter([listener].into_iter().chain(bind((v6, port).into())));
        if verbose {
            say(format_args!("waiting for a client on port {port}"));
        }
        if !is_open && (verbose || stderr().is_terminal()) {
            say(format_args!("listening on loopback only; {FOR_OTHER_HOSTS}"));
        }
        loop {
            let mut fds = Vec::from_iter(
                listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)),
            );
            retry_on_intr(|| poll(&mut fds, None))?;
            let called = fds.iter().position(|fd| !fd.revents().is_empty()).unwrap_or_default();
            let (stream, caller) = listeners[called].accept()?;
            match Self::new(Role::Server, stream) {
                Ok(control) => return Ok(control),
                Err(error) => say(format_args!("turned {caller} away: {error}")),
            }
        }
    }

    pub fn connect(host: &str, port: u16, ipv6: bool) -> Result<Self> {
        let found = (host, port)
            .to_socket_addrs()
            .with_context(|| format!("could not resolve {host:?}"))?;
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|address| address.is_ipv6() != ipv6);
        let (start, (address, others)) = (
            Instant::now(),
            found.split_first().with_context(|| format!("{host:?} has no address"))?,
        );
        let call = |address| TcpStream::connect_timeout(address, CONNECT_PATIENCE);
        loop {
            match call(address)
                .or_else(|error| others.iter().find_map(|other| call(other).ok()).ok_or(error))
            {
                Ok(stream) => return Self::new(Role::Client, stream),
                Err(error) if start.elapsed() >= CONNECT_PATIENCE => {
                    let is_keyless = Tcp::new().check_listener(address.ip()).is_err();
                    let advice = if is_keyless {
                        FOR_OTHER_HOSTS
                    } else {
                        "start one first, or use --local"
                    };
                    bail!("no server at {address}: {error}; {advice}")
                }
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    }

    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.channel.stream.local_addr()?.ip().to_canonical())
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        self.channel.send(&serde_json::to_vec(value)?).map_err(lost)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let message = self.channel.receive().map_err(lost)?;
        serde_json::from_slice(&message).context(OTHER_VERSION)
    }

    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<T> {
        self.send(own)?;
        self.receive()
    }

    /// Whether the other side has spoken or gone.
    pub fn has_news(&self) -> Result<bool> {
        self.await_news(Duration::ZERO)
    }

    pub fn await_news(&self, timeout: Duration) -> Result<bool> {
        is_readable(&self.channel.stream, timeout)
    }

    /// The first exchange, which the other side has no reason to put off.
    pub fn greet<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<T> {
        self.channel.stream.set_read_timeout(Some(GREETING_PATIENCE))?;
        let theirs = self.exchange(own)?;
        self.channel.stream.set_read_timeout(None)?;
        Ok(theirs)
    }

    /// Checks that the other side has come to the same settings.
    pub fn agree(&mut self, options: &[(&str, String)]) -> Result<()> {
        let own: Vec<_> = options.iter().map(|(_, value)| value.clone()).collect();
        let theirs = self.exchange(&own)?;
        ensure!(theirs.len() == own.len(), OTHER_VERSION);
        for ((name, here), there) in options.iter().zip(&theirs) {
            ensure!(here == there, "the two sides differ in {name}: {here} here, {there} there");
        }
        Ok(())
    }
}
