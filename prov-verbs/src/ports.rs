//! Finds the ports that can be used, and the address of each.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use selvedge_core::provider::OsContext;
use selvedge_core::{Error, Result};

use crate::sys::{
    CmChannel, Device, Gid, GidKind, Naming, Network, Port, Service, guard_against_fork,
};

/// An active port with an address: one domain.
#[derive(Clone)]
pub(crate) struct ActivePort {
    /// The device's name, and for any port but the first, `:` and its number.
    pub name: String,
    pub device: Arc<Device>,
    pub port: Port,
    /// Its IP address, or its GID, which is written alike.
    pub ip: IpAddr,
    pub naming: Naming,
}

fn is_routable(ip: &IpAddr) -> bool {
    !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
        && !ip.is_loopback()
        && !ip.is_unspecified()
}

/// On RoCE a GID is an IP address. Version 2 crosses routers, and peers most often have IPv4.
/// The table also holds the addresses of other containers, which are not among `own`.
fn choose_gid(
    gids: impl Iterator<Item = Gid>,
    own: &[IpAddr],
    wanted: Option<u32>,
) -> Option<IpAddr> {
    let allowed = gids.filter(|gid| wanted.is_none_or(|index| gid.index == index));
    let routable = allowed
        .map(|gid| (gid, Ipv6Addr::from(gid.bytes).to_canonical()))
        .filter(|(_, ip)| is_routable(ip) && own.contains(ip));
    routable
        .min_by_key(|(gid, ip)| (gid.kind != GidKind::RoceV2, ip.is_ipv6(), gid.index))
        .map(|(_, ip)| ip)
}

/// On InfiniBand and iWARP the address is that of an interface, which binding reveals.
fn find_interface(device: &Device, port: Port, own: &[IpAddr]) -> Result<Option<IpAddr>> {
    let channel = CmChannel::new(Naming::Ip)?;
    let is_on_port = |ip: &IpAddr| {
        channel.id(Service::Connections, 0).is_ok_and(|id| {
            id.bind(SocketAddr::new(*ip, 0)).is_ok()
                && id.port() == Some((device.name.clone(), port.number))
        })
    };
    Ok(own.iter().copied().filter(is_routable).filter(is_on_port).min())
}

impl ActivePort {
    fn new(device: &Arc<Device>, number: u8, gid_index: Option<u32>) -> Result<Self> {
        let name =
            if number == 1 { device.name.clone() } else { format!("{}:{number}", device.name) };
        let port = device.port(number)?;
        if !port.is_active {
            return Err(Error::invalid(format!(
                "the port of {name} is down; check its cable and its interface, or on InfiniBand the subnet manager"
            )));
        }
        let interfaces = if_addrs::get_if_addrs().os("list the network interfaces")?;
        let own = Vec::from_iter(interfaces.iter().map(if_addrs::Interface::ip));
        let ip = match port.network {
            Network::Roce => choose_gid(device.gids(port)?.into_iter(), &own, gid_index),
            Network::InfiniBand | Network::Iwarp => find_interface(device, port, &own)?,
            Network::Efa => None,
        };
        let (ip, naming) = match (ip, port.network, gid_index) {
            (Some(ip), ..) => (ip, Naming::Ip),
            (None, Network::InfiniBand | Network::Efa, _) => {
                let gid = device.gids(port)?.into_iter().min_by_key(|gid| gid.index);
                let gid = gid.ok_or_else(|| Error::invalid(format!("{name} has no GID")))?;
                (gid.bytes.into(), Naming::Gid { partition: device.partition(port)? })
            }
            (None, Network::Roce, Some(index)) => {
                return Err(Error::invalid(format!(
                    "GID {index} of {name} holds no routable IP address of this host"
                )));
            }
            (None, ..) => {
                return Err(Error::invalid(format!(
                    "{name} has no routable IP address; give its interface one"
                )));
            }
        };
        Ok(Self { name, device: device.clone(), port, ip, naming })
    }

    /// Checks that a peer's address is of the kind that this port has. An InfiniBand GID starts with its subnet's prefix,
    /// which is link-local unless the subnet manager has changed it.
    pub fn check_kin(&self, peer: IpAddr) -> Result<()> {
        let is_link_local = matches!(peer, IpAddr::V6(peer) if peer.is_unicast_link_local());
        let (has, lacks) = match self.naming {
            Naming::Gid { .. } if peer.is_ipv4() => ("a GID", "an IP address"),
            Naming::Ip if is_link_local && self.port.network == Network::InfiniBand => {
                ("an IP address", "a GID")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!(
            "{} is named by {has}, and the peer by {lacks}; configure IPoIB on both hosts, or on neither",
            self.name
        )))
    }

    /// Whether its GID table has lost the address.
    pub fn has_lost_address(&self) -> bool {
        let lacks = |gids: Vec<Gid>| choose_gid(gids.into_iter(), &[self.ip], None).is_none();
        self.port.network == Network::Roce && self.device.gids(self.port).is_ok_and(lacks)
    }

    pub fn each(gid_index: Option<u32>) -> Result<Vec<Result<Self>>> {
        let ports = |device: Result<Arc<Device>>| match device {
            Ok(device) => (1..=device.limits.phys_port_cnt)
                .map(|number| Self::new(&device, number, gid_index))
                .collect(),
            Err(error) => vec![Err(error)],
        };
        Ok(Device::open_all(|_| true)?.into_iter().flat_map(ports).collect())
    }

    pub fn named(name: &str, gid_index: Option<u32>) -> Result<Self> {
        let (device, port) = name.split_once(':').unwrap_or((name, "1"));
        let missing = || Error::invalid(format!("there is no RDMA device and port {name}"));
        guard_against_fork();
        let device = Device::open_all(|found| found == device)?.pop().ok_or_else(missing)??;
        Self::new(&device, port.parse().map_err(|_| missing())?, gid_index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routable_version_2_entry_is_chosen_from_any_order_unless_overridden() {
        let entries = [
            ("fe80::1", GidKind::RoceV1),
            ("fe80::1", GidKind::RoceV2),
            ("::ffff:192.0.2.9", GidKind::RoceV1),
            ("2001:db8::1", GidKind::RoceV2),
            ("::ffff:192.0.2.1", GidKind::RoceV2),
        ];
        for mut order in 0..120 {
            let mut table = entries;
            for last in 0..table.len() {
                table.swap(last, order % (last + 1));
                order /= last + 1;
            }
            let gids = || {
                (0..).zip(table).map(|(index, (text, kind))| Gid {
                    index,
                    bytes: text.parse::<Ipv6Addr>().unwrap().octets(),
                    kind,
                })
            };
            let own = ["192.0.2.9", "2001:db8::1", "192.0.2.1"].map(|ip| ip.parse().unwrap());
            assert_eq!(choose_gid(gids(), &own, None), Some(own[2]));
            assert_eq!(
                choose_gid(gids(), &own[..2], None),
                Some(own[1]),
                "another container's was chosen"
            );
            let global =
                table.iter().position(|(text, _)| text.starts_with("2001")).unwrap() as u32;
            assert_eq!(choose_gid(gids(), &own, Some(global)), "2001:db8::1".parse().ok());
            assert_eq!(choose_gid(gids(), &own, Some(99)), None);
        }
    }
}
