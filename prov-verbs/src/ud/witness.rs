//! Lets a process's kernel vouch for it while it is stopped.
//!
//! A witness is a listener whose requests are never read. Its first fills the backlog, and from then
//! on the kernel refuses each one by itself. When the process ends, the kernel says instead that
//! nothing listens there. A dead host says neither.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use selvedge_core::Result;
use selvedge_core::provider::{OsContext, Span};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ports::ActivePort;
use crate::sys::{CmChannel, CmId, Network, Service};

/// Another process may come to hold the port of a dead one's witness, but hardly those of both.
const WITNESSES: usize = 2;

/// What each side of a link tells the other first.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Introduction {
    ip: [u8; 16],
    ports: [U16; WITNESSES],
    pub mtu: U16,
    pub queue_pair: U32,
}

impl Introduction {
    /// Private data that holds none is all zeroes.
    pub fn read(bytes: Span<'_>) -> Option<Self> {
        bytes.split_off::<Self>().map(|(read, _)| read).filter(|read| read.mtu != 0)
    }

    /// Or its IP address.
    pub fn gid(&self) -> Ipv6Addr {
        self.ip.into()
    }

    /// The witnesses take turns.
    pub fn witness(&self, turn: usize) -> SocketAddr {
        SocketAddr::new(self.gid().to_canonical(), self.ports[turn % WITNESSES].get())
    }
}

/// This side's witnesses. On EFA there are none.
pub(super) struct Witnesses {
    pub introduction: Introduction,
    listeners: Vec<CmId>,
}

impl Witnesses {
    pub fn new(active: &ActivePort, queue_pair: u32) -> Result<Self> {
        let channel = (active.port.network != Network::Efa)
            .then(|| CmChannel::new(active.naming))
            .transpose()?;
        let (mut ports, mut listeners) = ([U16::ZERO; WITNESSES], Vec::new());
        for (port, channel) in ports.iter_mut().zip(channel.iter().cycle()) {
            let id = channel.id(Service::Datagrams, 0)?;
            let bound = id
                .bind(SocketAddr::new(active.ip, 0))
                .and_then(|bound| id.listen(1).map(|()| bound));
            *port = bound.os(format_args!("listen on {}", active.ip))?.port().into();
            listeners.push(id);
        }
        let ip = match active.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mtu = (active.port.mtu as u16).into();
        Ok(Self {
            introduction: Introduction {
                ip: ip.octets(),
                ports,
                mtu,
                queue_pair: queue_pair.into(),
            },
            listeners,
        })
    }

    /// For when this side will never answer again, though its process lives.
    pub fn dismiss(&mut self) {
        self.listeners.clear();
    }
}
