//! An `auto` address in 64 bytes, which is all the room that many libfabric programs give a name.
//!
//! It is a mark, the name's length, the name, and then the rails. Each is a kind, a port, and 4 or 16 bytes of an IP
//! address or 2 of a SCIF node. Zeroes fill the rest.

use std::net::{IpAddr, SocketAddr};

use selvedge_core::Address;

use super::address::{Parts, socket};

/// By kind, from 1: the provider, and the bytes that name the host.
const KINDS: [(&str, usize); 5] =
    [("tcp", 4), ("tcp", 16), ("verbs", 4), ("verbs", 16), ("scif", 2)];

fn host_and_port(rail: &Address) -> Option<(Vec<u8>, u16)> {
    match socket(rail) {
        Some(SocketAddr::V4(place)) => Some((place.ip().octets().into(), place.port())),
        Some(SocketAddr::V6(place)) => {
            (place.scope_id() == 0).then(|| (place.ip().octets().into(), place.port()))
        }
        None => {
            let (node, port) = rail.location().split_once(':')?;
            Some((node.parse::<u16>().ok()?.to_be_bytes().into(), port.parse().ok()?))
        }
    }
}

fn location(host: &[u8], port: u16) -> Option<String> {
    let ip = <[u8; 4]>::try_from(host)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(host).map(IpAddr::from));
    Some(match ip {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{}:{port}", u16::from_be_bytes(host.try_into().ok()?)),
    })
}

impl Parts {
    pub const PACKED_LEN: usize = 64;
    /// No text and no socket address starts like this.
    pub const MARK: [u8; 2] = [0xff, 0xa1];

    /// `None` if it does not fit. A fresh address does, unless its name is a long path.
    pub fn pack(&self) -> Option<[u8; Self::PACKED_LEN]> {
        let name = self.name.as_deref().unwrap_or_default().as_bytes();
        let mut bytes = [&Self::MARK[..], &[name.len().try_into().ok()?], name].concat();
        for rail in &self.rails {
            let (host, port) = host_and_port(rail)?;
            let kind = KINDS.iter().position(|kind| *kind == (rail.scheme(), host.len()))?;
            bytes.extend([&[kind as u8 + 1], &port.to_be_bytes()[..], &host].concat());
        }
        bytes.resize(bytes.len().max(Self::PACKED_LEN), 0);
        bytes.try_into().ok()
    }

    pub fn unpack(bytes: &[u8; Self::PACKED_LEN]) -> Option<Self> {
        let (len, rest) = bytes.strip_prefix(&Self::MARK)?.split_first()?;
        let (name, mut rest) = rest.split_at_checked((*len).into())?;
        let name = Some(str::from_utf8(name).ok()?.to_owned()).filter(|name| !name.is_empty());
        let mut rails = Vec::new();
        while let [kind @ 1..=255, high, low, more @ ..] = rest {
            let (provider, host_len) = KINDS.get(usize::from(kind - 1))?;
            let host;
            (host, rest) = more.split_at_checked(*host_len)?;
            rails.push(
                Address::new(provider, location(host, u16::from_be_bytes([*high, *low]))?).ok()?,
            );
        }
        Some(Self { rails, name })
    }
}

#[test]
fn every_kind_of_rail_comes_back_and_garbage_does_not() {
    let text = "auto://verbs=192.0.2.1:1,scif=3:2000,192.0.2.1:3,[2001:db8::1]:4/0123456789ab";
    let parts = Parts::of(&text.parse().unwrap()).unwrap();
    let mut packed = parts.pack().unwrap();
    assert_eq!(Parts::unpack(&packed), Some(parts));
    packed[2] = 62;
    assert_eq!(Parts::unpack(&packed), None);
}
