//! Which address of each member the others can reach.
//!
//! tcp has addresses that mean something else on another host: wildcards, and loopback. An `auto` address may
//! lead nowhere from there.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use selvedge_core::{Address, Error, Result};

const TCP: &str = "tcp";

/// A digest of a boot and a network namespace, within which loopback and shm's names mean the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Host(pub u64);

impl Host {
    pub fn here() -> Self {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |found| found.ino());
        Self(
            boot.into_iter()
                .fold(network, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into())),
        )
    }
}

/// What rank 0 knows of a member.
pub(super) struct Member {
    /// Where its greeting came from.
    pub heard: Address,
    #[cfg_attr(not(feature = "auto"), allow(dead_code))]
    pub host: Host,
    /// What its endpoint is bound to.
    pub bound: Option<SocketAddr>,
    /// Where it found rank 0.
    pub called: Option<SocketAddr>,
}

pub(super) fn socket(address: &Address) -> Option<SocketAddr> {
    address.location().parse().ok().filter(|_| address.scheme() == TCP)
}

/// Whether `published` may stand for an endpoint that is bound to `bound`.
pub(super) fn stands_for(published: &Address, bound: &Address) -> bool {
    published == bound
        || socket(published).zip(socket(bound)).is_some_and(|(published, bound)| {
            bound.ip().is_unspecified() && bound.port() == published.port()
        })
}

fn is_vague(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback()
}

fn ips_of_this_host() -> Result<Vec<IpAddr>> {
    let tcp = crate::providers().into_iter().find(|provider| provider.name() == TCP);
    let offers = tcp.map(|tcp| tcp.offers()).transpose()?;
    Ok(offers.iter().flatten().filter_map(|offer| offer.ip).collect())
}

/// Whether it is an `auto` address that has only loopback, and a name that is no path.
#[cfg(feature = "auto")]
fn stays_on_its_host(address: &Address) -> bool {
    let is_local = |part: &Address| match part.scheme() {
        "shm" => !part.location().starts_with('/'),
        _ => socket(part).is_some_and(|socket| socket.ip().is_loopback()),
    };
    crate::Auto::parts(address).is_ok_and(|parts| parts.iter().all(is_local))
}

/// The addresses to publish, by rank. This runs on rank 0.
pub(super) fn publish(members: &[Member]) -> Result<Vec<Address>> {
    #[cfg(feature = "auto")]
    if members.iter().any(|member| member.host != members[0].host)
        && let Some(rank) = members.iter().position(|member| stays_on_its_host(&member.heard))
    {
        let address = &members[rank].heard;
        return Err(Error::invalid(format!(
            "rank {rank} listens on {address}, at which members on other hosts can't reach it; ask for REMOTE_COMM"
        )));
    }
    if !members.iter().filter_map(|member| member.bound).any(|bound| is_vague(bound.ip())) {
        return Ok(members.iter().map(|member| member.heard.clone()).collect());
    }
    let own_ips = ips_of_this_host()?;
    let is_here = |ip: IpAddr| is_vague(ip) || own_ips.contains(&ip);
    let is_away = |member: &Member| socket(&member.heard).is_some_and(|heard| !is_here(heard.ip()));
    let spans_hosts = members.iter().any(is_away);

    // The names that this host may go by, best first. A wildcard's calls come from the address that
    // they go to, so beside a member on loopback it is on loopback too.
    let bound = members.iter().filter_map(|member| member.bound).map(|bound| bound.ip());
    let (away, here): (Vec<_>, Vec<_>) = members.iter().partition(|member| is_away(member));
    let called = away.iter().chain(&here).filter_map(|member| member.called).map(|at| at.ip());
    let loopbacks = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let plain = called.chain(bound.clone().filter(|ip| is_here(*ip))).filter(|ip| !is_vague(*ip));
    let names = bound.filter(IpAddr::is_loopback).chain(plain);
    let names: Vec<_> =
        names.chain(loopbacks).filter(|ip| !(spans_hosts && ip.is_loopback())).collect();

    let publish = |(rank, member): (usize, &Member)| {
        let Some(bound) = member.bound.filter(|bound| is_vague(bound.ip())) else {
            return Ok(member.heard.clone());
        };
        // Only rank 0's port is known to be forwarded from an address that is not this host's.
        let fits = |ip: &&IpAddr| (ip.is_ipv4() || bound.is_ipv6()) && (rank == 0 || is_here(**ip));
        match (bound.ip().is_loopback(), names.iter().find(fits)) {
            (true, _) if !spans_hosts => Ok(member.heard.clone()),
            (false, _) if is_away(member) => Ok(member.heard.clone()),
            (false, Some(ip)) => Address::new(TCP, SocketAddr::new(*ip, bound.port())),
            _ => Err(Error::invalid(format!(
                "rank {rank} listens on {TCP}://{bound}, at which members on other hosts can't reach it; \
                 bind its endpoint to an address of its host, or ask for REMOTE_COMM"
            ))),
        }
    };
    members.iter().enumerate().map(publish).collect()
}
