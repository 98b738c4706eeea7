//! The `tcp` provider: reliable endpoints over TCP, and datagram endpoints over UDP.
//!
//! Addresses are `tcp://127.0.0.1:7000` or `tcp://[::1]:7000`. With a [key](Tcp::key), all traffic is encrypted.

mod channel;
mod datagram;
mod handshake;
mod inflow;
mod key;
mod link;
mod outflow;
mod owner;
mod path;
mod place;
mod records;
mod sessions;
mod settings;
mod stream;
mod sys;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::provider::{HeapArena, OsContext};
use selvedge_core::{
    Capabilities, Domain, DomainOptions, EndpointType, Error, Info, Provider, Result, Setting,
};
use selvedge_engine::{Transport, open_domain};

#[doc(hidden)]
pub use crate::channel::Channel;
use crate::datagram::UdpTransport;
use crate::key::Key;
use crate::settings::Settings;
use crate::stream::TcpTransport;

const NAME: &str = "tcp";

/// The TCP provider. It has a domain for each local IP address, and loopback comes first.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tcp {
    key: Option<Key>,
    is_insecure: bool,
    ports: Option<RangeInclusive<u16>>,
    timeout: Option<Duration>,
    answer_timeout: Option<Duration>,
}

impl Tcp {
    /// The provider. What no method sets comes from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Encrypts all traffic, and admits only peers that hold `key`, which should be long and random.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(Key::new(key.as_ref())), ..self }
    }

    /// Sets how long a peer's host may be silent before the operations that wait on it fail, and
    /// how long a caller may take over its handshake. 20 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets how long a new link waits for a peer whose host is up, but which makes no progress.
    /// 10 minutes by default, since such a peer may only be computing.
    pub fn answer_timeout(self, timeout: Duration) -> Self {
        Self { answer_timeout: Some(timeout), ..self }
    }

    /// Lets an endpoint that has no key listen beyond loopback. Anyone who reaches its port can then send to it and read its traffic.
    pub fn insecure(self) -> Self {
        Self { is_insecure: true, ..self }
    }

    /// Takes fresh ports from this range, which a firewall can then let through.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// For the command: whether a listener may have this address.
    #[doc(hidden)]
    pub fn check_listener(&self, ip: IpAddr) -> Result<()> {
        Settings::of(self, None)?.check_listener(ip)
    }

    /// For the `auto` provider: the transport, its time-out, and whether it has a key. With none, it can be private.
    #[doc(hidden)]
    pub fn parts(&self, is_private: bool) -> Result<(impl Transport + use<>, Duration, bool)> {
        let settings = Settings::of(self, None)?;
        let (timeout, has_key) = (settings.timeout, settings.key.is_some());
        Ok((
            TcpTransport::new(Settings { is_private: is_private && !has_key, ..settings })?,
            timeout,
            has_key,
        ))
    }
}

impl Provider for Tcp {
    fn name(&self) -> &str {
        NAME
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn offers(&self) -> Result<Vec<Info>> {
        let all = if_addrs::get_if_addrs().os("list the network interfaces")?;
        let (down, mut interfaces): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|interface| sys::is_down(&interface.name));
        if let ([], [first, ..]) = (&interfaces[..], &down[..]) {
            return Err(Error::invalid(format!("the interface {} is down", first.name)));
        }
        interfaces.sort_by_key(|interface| (!interface.is_loopback(), interface.ip().is_ipv6()));
        let mut offers = Vec::<Info>::new();
        for interface in interfaces {
            let (name, ip) = (&interface.name, interface.ip());
            let is_first = !offers.iter().any(|offer| offer.domain == *name);
            let domain = if is_first { name.clone() } else { format!("{name}/{ip}") };
            let mut reach = Capabilities::LOCAL_COMM;
            reach.set(Capabilities::REMOTE_COMM, !interface.is_loopback());
            for shape in [stream::SHAPE, datagram::SHAPE] {
                offers.extend(shape.offers(NAME, "ip", &domain, reach).into_iter().map(
                    |mut offer| {
                        offer.ip = Some(ip);
                        offer
                    },
                ));
            }
        }
        Ok(offers)
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        let settings = Settings::of(self, info.ip)?;
        match info.endpoint_type {
            EndpointType::Dgram => {
                open_domain(UdpTransport::new(settings)?, HeapArena, info, options)
            }
            _ => open_domain(TcpTransport::new(settings)?, HeapArena, info, options),
        }
    }

    fn settings(&self) -> &[Setting] {
        &settings::ALL
    }
}
