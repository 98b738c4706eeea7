//! The TCP connection over which the two sides agree, and trade addresses and figures.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use crate::stderr::say;
use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A client keeps trying this long, since scripts start both sides at once.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const MAX_LINE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
}

pub struct Control {
    pub role: Role,
    stream: BufReader<TcpStream>,
}

pub fn is_readable(fd: impl AsFd, timeout: Duration) -> Result<bool> {
    Ok(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::try_from(timeout)?))? > 0)
}

impl Control {
    pub fn new(role: Role, stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { role, stream: BufReader::new(stream) })
    }

    pub fn listen(port: u16, ipv6: bool, verbose: bool) -> Result<Self> {
        let any: IpAddr =
            if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let listener = TcpListener::bind((any, port))
            .with_context(|| format!("could not listen on port {port} (set by -B)"))?;
        if verbose {
            say(format_args!("waiting for a client on port {}", listener.local_addr()?.port()));
        }
        Self::new(Role::Server, listener.accept()?.0)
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
                    bail!("no server at {address}: {error}; start one first, or use --local")
                }
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    }

    pub fn local_ip(&self) -> Result<IpAddr> {
        Ok(self.stream.get_ref().local_addr()?.ip().to_canonical())
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.stream.get_mut().write_all(line.as_bytes()).context("the other side has gone")
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        match (&mut self.stream).take(MAX_LINE).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the other side did not answer")
            }
            read => read.context("the other side has gone")?,
        };
        ensure!(!line.is_empty(), "the other side has gone");
        serde_json::from_slice(&line).context("the other side is not this version of selvedge")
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
        Ok(!self.stream.buffer().is_empty() || is_readable(self.stream.get_ref(), timeout)?)
    }

    /// Checks that the other side has the same options.
    pub fn agree(&mut self, options: &[(&str, String)]) -> Result<()> {
        self.stream.get_ref().set_read_timeout(Some(GREETING_PATIENCE))?;
        let own: Vec<_> = options.iter().map(|(_, value)| value.clone()).collect();
        let theirs = self.exchange(&own)?;
        ensure!(theirs.len() == own.len(), "the other side is not this version of selvedge");
        for ((name, here), there) in options.iter().zip(&theirs) {
            ensure!(here == there, "the two sides differ in {name}: {here} here, {there} there");
        }
        Ok(self.stream.get_ref().set_read_timeout(None)?)
    }
}
