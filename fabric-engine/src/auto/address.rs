//! `auto://` addresses: the rails, joined by commas, then `/` and a name. Either may be left out.
//!
//! A rail is a tcp location, or `provider=location`. The name is that of a shm address. A fresh one is random, and so
//! also tells the endpoint from any other that has the same IP address and port, in another container.

use std::net::{IpAddr, SocketAddr};

use selvedge_core::{Address, Error, Result};

pub const AUTO: &str = "auto";
pub(super) const LOCAL: &str = "shm";
pub(super) const TCP: &str = "tcp";
/// The providers, best first.
pub(super) const PREFERENCE: [&str; 4] = [LOCAL, "verbs", "scif", TCP];
const FORMS: &str =
    "write it as auto://host:7000, auto://192.0.2.1:7000,198.51.100.1:7000 or auto:///name";

pub fn is_auto(address: &Address) -> bool {
    address.scheme() == AUTO
}

/// The first part of an `auto` address that this provider takes.
pub fn part(address: &Address, provider: &str) -> Option<Address> {
    Parts::of(is_auto(address).then_some(address)?)
        .ok()?
        .all()
        .find(|part| part.scheme() == provider)
}

/// A rail's IP address and port, if it has such.
pub fn socket(rail: &Address) -> Option<SocketAddr> {
    rail.location().parse().ok()
}

pub(super) fn is_loopback(rail: &Address) -> bool {
    socket(rail).is_some_and(|socket| socket.ip().is_loopback())
}

/// How many leading bits two IP addresses share, which is most within a subnet.
pub(super) fn closeness(own: Option<IpAddr>, rail: &Address) -> u32 {
    match (own, socket(rail).map(|socket| socket.ip())) {
        (Some(IpAddr::V4(own)), Some(IpAddr::V4(other))) => {
            1 + (own.to_bits() ^ other.to_bits()).leading_zeros()
        }
        (Some(IpAddr::V6(own)), Some(IpAddr::V6(other))) => {
            1 + (own.to_bits() ^ other.to_bits()).leading_zeros()
        }
        _ => 0,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts {
    /// Best provider first.
    pub rails: Vec<Address>,
    pub name: Option<String>,
}

impl Parts {
    pub fn of(address: &Address) -> Result<Self> {
        let bad = || Error::bad_address(address.as_str(), FORMS);
        let location = Some(address.location()).filter(|_| is_auto(address)).ok_or_else(bad)?;
        let (rails, name) = location.split_once('/').unwrap_or((location, ""));
        let rail = |text: &str| {
            let (provider, location) = text.split_once('=').unwrap_or((TCP, text));
            let rail = Address::new(&provider.trim().to_lowercase(), location.trim());
            rail.ok().filter(|rail| ![AUTO, LOCAL].contains(&rail.scheme())).ok_or_else(bad)
        };
        let mut rails: Vec<_> = rails.split_terminator(',').map(rail).collect::<Result<_>>()?;
        rails.sort_by_key(|rail| PREFERENCE.iter().position(|provider| *provider == rail.scheme()));
        let parts = Self { rails, name: Some(name.to_owned()).filter(|name| !name.is_empty()) };
        if parts == Self::default() { Err(bad()) } else { Ok(parts) }
    }

    pub fn to_address(&self) -> Result<Address> {
        let rail = |rail: &Address| match rail.scheme() {
            TCP => rail.location().to_owned(),
            provider => format!("{provider}={}", rail.location()),
        };
        let rails: Vec<_> = self.rails.iter().map(rail).collect();
        let name = self.name.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
        Address::new(AUTO, rails.join(",") + &name)
    }

    /// The single-provider addresses that it stands for, shm's first.
    pub fn all(&self) -> impl Iterator<Item = Address> {
        self.local().take(1).chain(self.rails.iter().cloned())
    }

    /// Its shm addresses. With no name, each tcp rail lends one: such names and IP addresses both belong to a
    /// network namespace, so the name is found just where the IP address is local.
    pub(super) fn local(&self) -> impl Iterator<Item = Address> {
        let lenders = self.rails.iter().filter(|rail| self.name.is_none() && rail.scheme() == TCP);
        let names = self
            .name
            .clone()
            .into_iter()
            .chain(lenders.map(|rail| format!("{AUTO}/{}", rail.location())));
        names.filter_map(|name| Address::new(LOCAL, name).ok())
    }

    pub(super) fn map_rails(
        mut self,
        map: impl FnMut(&Address) -> Result<Address>,
    ) -> Result<Address> {
        self.rails = self.rails.iter().map(map).collect::<Result<_>>()?;
        self.to_address()
    }

    /// Keeps the rails that fit, in print and packed. Each provider's first is kept before any second.
    pub(super) fn fit(&mut self) {
        let all = std::mem::take(&mut self.rails);
        let rank = |index: usize| {
            all[..index].iter().filter(|other| other.scheme() == all[index].scheme()).count()
        };
        let mut order: Vec<_> = (0..all.len()).collect();
        order.sort_by_key(|index| rank(*index));
        let (must_pack, mut kept) = (self.pack().is_some(), Vec::new());
        for index in order {
            let mut more = [&kept[..], &[index]].concat();
            more.sort_unstable();
            let wider = Self {
                rails: more.iter().map(|index| all[*index].clone()).collect(),
                ..self.clone()
            };
            if wider.to_address().is_ok() && (!must_pack || wider.pack().is_some()) {
                (*self, kept) = (wider, more);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> Result<Parts> {
        Parts::of(&text.parse().unwrap())
    }

    #[test]
    fn printing_and_parsing_agree() {
        for text in [
            "auto:///a",
            "auto:////run/a,b",
            "auto://[::1]:7",
            "auto://verbs=192.0.2.1:1,scif=0:2,192.0.2.1:3/a",
        ] {
            assert_eq!(parts(text).unwrap().to_address().unwrap().as_str(), text);
        }
        assert_eq!(parts("auto://TCP=a:1, Verbs=b:2,/"), parts("auto://verbs=b:2,a:1"));
        for text in ["auto:///", "auto://a:1,,b:2", "auto://shm=a", "auto://=a", "tcp://a:1"] {
            assert!(matches!(parts(text), Err(Error::BadAddress { .. })), "{text}");
        }
    }

    #[test]
    fn a_host_with_many_ports_still_names_each_provider() {
        let rails = |provider| {
            (0..8).map(move |port| {
                Address::new(provider, format!("192.168.10{port}.100:40000")).unwrap()
            })
        };
        let mut parts = Parts {
            rails: rails("verbs").chain(rails("tcp")).collect(),
            name: Some("0123456789ab".into()),
        };
        parts.fit();
        assert_eq!(
            Vec::from_iter(parts.rails.iter().map(Address::scheme)),
            ["verbs", "verbs", "tcp", "tcp"]
        );
    }
}
