//! `fi_getinfo`: which offers suit a caller, and how each is described.

mod attributes;
mod capabilities;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

pub use attributes::{IOV_LIMIT, endpoint_type, has_device_keys, is_served_by_device};
pub use capabilities::ORDER_IN_FRAMES;
use selvedge::{Candidate, Hints, Info};
use selvedge_engine::auto::AUTO;

use crate::abi::{
    AddressFormat, DomainAttr, EpAttr, FabricAttr, Flags, Opaque, RxAttr, TxAttr, Version,
};
use crate::code::{Code, Result};
use crate::naming::{Name, Naming};
use crate::settings::{self, log};

/// An `fi_info` that owns its parts. The names in its attributes are null, and kept beside them.
#[derive(Clone, Debug, Default)]
pub struct Description {
    pub caps: Flags,
    pub format: AddressFormat,
    pub source: Option<Name>,
    pub destination: Option<Name>,
    pub handle: Opaque,
    pub tx: TxAttr,
    pub rx: RxAttr,
    pub ep: EpAttr,
    pub domain: DomainAttr,
    pub fabric: FabricAttr,
    pub domain_name: Option<String>,
    pub fabric_name: Option<String>,
    pub provider_name: Option<String>,
}

pub struct Query {
    pub version: Version,
    pub node: Option<String>,
    pub service: Option<String>,
    pub flags: Flags,
    pub hints: Option<Description>,
}

/// What an offer lacks, worded to follow its name.
type Lack = &'static str;

/// The name of both an offer's fabric and its domain, such as `shm` or `verbs:mlx5_0`. A fabric is
/// one device, because its event queues and listeners need a selvedge domain to live in.
pub fn device_name(offer: &Info) -> String {
    if offer.provider == offer.domain {
        offer.domain.clone()
    } else {
        format!("{}:{}", offer.provider, offer.domain)
    }
}

/// The same, except under another provider's name: then a program expects that of a network interface.
pub fn domain_name(offer: &Info) -> String {
    match settings::alias() {
        Some(_) if offer.provider == "tcp" => offer.domain.clone(),
        Some(_) if offer.provider == "shm" => "lo".to_owned(),
        _ => device_name(offer),
    }
}

/// Every offer on this machine, best first.
pub fn candidates() -> Vec<Candidate> {
    let found = selvedge::discover(&Hints::new());
    found.mismatches.iter().for_each(log);
    found.candidates
}

/// What a node and service may mean, most likely first. With no node, or "*", this host.
pub fn resolve(node: Option<&str>, service: Option<&str>, flags: Flags) -> Option<Vec<Name>> {
    if let Some(text) = node.filter(|node| node.contains("://")) {
        return Some(vec![Name::from_text(text)?]);
    }
    let port = service.map_or(Some(0), |service| service.parse().ok())?;
    let at = |ip: IpAddr| SocketAddr::new(ip, port);
    let sockets = match node.filter(|node| *node != "*") {
        None if flags.contains(Flags::SOURCE) => {
            vec![at(Ipv4Addr::UNSPECIFIED.into()), at(Ipv6Addr::UNSPECIFIED.into())]
        }
        None => vec![at(Ipv4Addr::LOCALHOST.into()), at(Ipv6Addr::LOCALHOST.into())],
        Some(node) if flags.contains(Flags::NUMERICHOST) => vec![at(node.parse().ok()?)],
        Some(node) => (node, port).to_socket_addrs().ok()?.collect(),
    };
    Some(sockets.into_iter().map(Name::Socket).collect())
}

/// A query with its addresses resolved.
struct Search {
    version: Version,
    hints: Description,
    sources: Vec<Name>,
    destinations: Vec<Name>,
}

/// Lower is better: off the route to the destination, then confined to loopback.
type Rank = (bool, bool);

impl Search {
    fn new(Query { version, node, service, flags, hints }: Query) -> Result<Self> {
        let hints = hints.unwrap_or_default();
        let [mut sources, mut destinations] = [&hints.source, &hints.destination]
            .map(|name| Vec::from_iter(name.clone().filter(|name| !name.is_blank())));
        if node.is_some() || service.is_some() {
            let named =
                if flags.contains(Flags::SOURCE) { &mut sources } else { &mut destinations };
            *named = resolve(node.as_deref(), service.as_deref(), flags).ok_or_else(|| {
                Code::ENODATA
                    .because(format_args!("can't resolve node {node:?}, service {service:?}"))
            })?;
        }
        Ok(Self { version, hints, sources, destinations })
    }

    fn describe(&self, offer: &Info, granted: Flags) -> Result<(Rank, Description), Lack> {
        let (name, domain) = (device_name(offer), domain_name(offer));
        let is_named = |wanted: &String| [&name, &domain, &offer.domain].contains(&wanted);
        let wanted = [&self.hints.fabric_name, &self.hints.domain_name, &settings::chosen_domain()];
        // libfabric itself applies a name that starts with '^', which excludes.
        if !wanted.into_iter().flatten().all(|wanted| wanted.starts_with('^') || is_named(wanted)) {
            return Err("is not the fabric or domain that was named");
        }
        let mut found = attributes::negotiate(offer, &self.hints, self.version, granted)?;
        let naming = Naming::new(offer, self.hints.format).ok_or("has no such address format")?;
        let source = self.sources.iter().find_map(|name| naming.source(name));
        let destination = self.destinations.iter().find_map(|name| naming.destination(name));
        if source.is_none() != self.sources.is_empty() {
            return Err("can't have the source address");
        }
        if destination.is_none() != self.destinations.is_empty() {
            return Err("can't reach the destination address");
        }
        let is_on_route = destination.as_ref().is_some_and(|address| naming.is_on_route(address));
        found.format = naming.format();
        found.source = source.map(|address| naming.name(&address)).or_else(|| naming.any_source());
        found.destination = destination.map(|address| naming.name(&address));
        (found.fabric_name, found.domain_name) = (Some(name), Some(domain));
        Ok(((!is_on_route, offer.ip.is_some_and(|ip| ip.is_loopback())), found))
    }

    /// The offers that suit, if each is taken to have the `granted` capabilities too.
    fn among(&self, candidates: &[Candidate], granted: Flags) -> Vec<Description> {
        let mut all = Vec::new();
        for of_one_provider in candidates.chunk_by(|a, b| a.info.provider == b.info.provider) {
            let describe = |Candidate { info, .. }: &Candidate| {
                let explain = |lack: &Lack| {
                    log(format_args!("{} {} {lack}", device_name(info), info.endpoint_type))
                };
                self.describe(info, granted).inspect_err(explain).ok()
            };
            let mut ranked: Vec<_> = of_one_provider.iter().filter_map(describe).collect();
            ranked.sort_by_key(|(rank, _)| *rank);
            all.extend(ranked.into_iter().map(|(_, found)| found));
        }
        all
    }
}

pub fn answer(query: Query) -> Result<Vec<Description>> {
    if query.flags.contains(Flags::CORE_PROVIDER_ONLY) {
        return Err(Code::ENODATA);
    }
    let (search, mut candidates) = (Search::new(query)?, candidates());
    let mut found = search.among(&candidates, Flags::empty());
    // MPI libraries demand remote peers even on one host.
    let wants_remote = (search.hints.caps | search.hints.domain.caps).contains(Flags::REMOTE_COMM);
    if found.is_empty() && wants_remote {
        // So this host has no network, and `auto` reaches every peer that there can be.
        candidates.retain(|candidate| settings::is_chosen() || candidate.info.provider == AUTO);
        found = search.among(&candidates, Flags::REMOTE_COMM);
    }
    if found.is_empty() { Err(Code::ENODATA) } else { Ok(found) }
}
