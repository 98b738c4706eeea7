//! The addresses of the two ports.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::abi::AhAttr;
use crate::profile::{Network, Profile};

/// The default partition is the port's only as a limited member, so a program has to look further.
pub(crate) const PARTITIONS: [u16; 2] = [0x7fff, 0x8001];

/// One of the two cards, each of which has one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Card(pub usize);

impl Card {
    pub const BOTH: [Self; 2] = [Self(0), Self(1)];

    pub fn ip(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 1 + self.0 as u8)
    }

    pub fn lid(self) -> u16 {
        7 + self.0 as u16
    }

    pub fn gid(self, profile: &Profile) -> [u8; 16] {
        let last = 1 + self.0 as u16;
        let gid = match profile.network {
            Network::InfiniBand | Network::Efa => {
                Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0xc903, 0xa, last)
            }
            Network::Roce => self.ip().to_ipv6_mapped(),
            // Its MAC address.
            Network::Iwarp => Ipv6Addr::new(0x3cfd, 0xfe12, last, 0, 0, 0, 0, 0),
        };
        gid.octets()
    }

    /// The way to it, as the connection manager finds it. Within an InfiniBand subnet that has no GID.
    pub fn path(self, profile: &Profile) -> AhAttr {
        let path = AhAttr { port_num: 1, ..Default::default() };
        match profile.network {
            Network::InfiniBand => AhAttr { dlid: self.lid(), ..path },
            _ => AhAttr { dgid: self.gid(profile), is_global: 1, ..path },
        }
    }

    /// The card that a path leads to.
    pub fn at(path: &AhAttr, profile: &Profile) -> Option<Self> {
        Self::BOTH.into_iter().find(|card| match profile.network {
            Network::InfiniBand => path.dlid == card.lid(),
            _ => path.is_global == 1 && path.dgid == card.gid(profile),
        })
    }
}
