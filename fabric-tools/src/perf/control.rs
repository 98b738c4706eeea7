//! The TCP connection over which the two sides agree, and trade addresses and figures.

use std::io::{self, ErrorKind, IsTerminal, stderr};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge::{Tcp, TcpChannel};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::stderr::say;

/// A client keeps trying this long, since scripts start both sides at once.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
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
    pub fn listen(port: u16, ipv6: bool, verbose: bool) -> Result<Self> {
        let [any, loopback]: [IpAddr; 2] = match ipv6 {
            true => [Ipv6Addr::UNSPECIFIED, Ipv6Addr::LOCALHOST].map(Into::into),
            false => [Ipv4Addr::UNSPECIFIED, Ipv4Addr::LOCALHOST].map(Into::into),
        };
        let is_open = Tcp::new().check_listener(any).is_ok();
        let listener = TcpListener::bind((if is_open { any } else { loopback }, port))
            .with_context(|| format!("could not listen on port {port} (set by -B)"))?;
        if verbose {
            say(format_args!("waiting for a client on port {}", listener.local_addr()?.port()));
        }
        if !is_open && (verbose || stderr().is_terminal()) {
            say(format_args!("listening on loopback only; {FOR_OTHER_HOSTS}"));
        }
        loop {
            let (stream, caller) = listener.accept()?;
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
        let address = found
            .min_by_key(|address| address.is_ipv6() != ipv6)
            .with_context(|| format!("{host:?} has no address"))?;
        let start = Instant::now();
        loop {
            match TcpStream::connect_timeout(&address, CONNECT_PATIENCE) {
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
        serde_json::from_slice(&message).context("the other side is not this version of selvedge")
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

    /// Checks that the other side has the same options.
    pub fn agree(&mut self, options: &[(&str, String)]) -> Result<()> {
        self.channel.stream.set_read_timeout(Some(GREETING_PATIENCE))?;
        let own: Vec<_> = options.iter().map(|(_, value)| value.clone()).collect();
        let theirs = self.exchange(&own)?;
        ensure!(theirs.len() == own.len(), "the other side is not this version of selvedge");
        for ((name, here), there) in options.iter().zip(&theirs) {
            ensure!(here == there, "the two sides differ in {name}: {here} here, {there} there");
        }
        Ok(self.channel.stream.set_read_timeout(None)?)
    }
}
