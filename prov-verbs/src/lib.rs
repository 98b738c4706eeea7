//! The providers for InfiniBand, RoCE and iWARP.
//!
//! [`Verbs`] gives each peer a reliable queue pair, and has native RDMA. [`VerbsUd`] reaches every
//! peer through one datagram queue pair, for jobs too large for that. Both load libibverbs and
//! librdmacm at run time, and name endpoints by IP address: `verbs://192.0.2.1:7000`.

mod arena;
mod fabric;
mod inbox;
#[cfg(all(test, feature = "guest-tests"))]
mod meddled;
mod packets;
mod ports;
mod rc;
mod sys;
mod ud;
#[cfg(all(test, feature = "guest-tests"))]
mod victim;

use std::sync::Arc;

use selvedge_core::provider::Arena;
use selvedge_core::{
    Capabilities, Domain, DomainOptions, EndpointType, Error, Info, Provider, Result, Setting,
};
use selvedge_engine::{Shape, Transport, open_domain};

use crate::arena::RegisteredArena;
use crate::ports::ActivePort;
use crate::rc::RcTransport;
use crate::sys::Network;
use crate::ud::UdTransport;

const GID_INDEX: Setting = Setting::new(
    "SELVEDGE_VERBS_GID_INDEX",
    "Integer",
    "On RoCE, use the address in this entry of the GID table (default: a routable RoCE v2 entry)",
);
const PATIENCE: Setting = Setting::new(
    "SELVEDGE_VERBS_UD_TIMEOUT_MS",
    "Integer",
    "Over datagram queue pairs, how long an awaited peer's host may be silent before the peer is gone (default: 4000)",
);

/// `connected` is offered on every port, and endpoints of these types on each port that has datagram pairs.
fn offers(
    provider: &str,
    connected: Option<Shape>,
    on_datagrams: &'static [EndpointType],
) -> Result<Vec<Info>> {
    let (ports, mut offers) = (ActivePort::all(GID_INDEX.number()?)?, Vec::new());
    for active in &ports {
        let (network, reach) =
            (active.port.network, Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM);
        let shapes = connected
            .into_iter()
            .chain((network != Network::Iwarp).then(|| ud::shape(active, on_datagrams)));
        for mut offer in
            shapes.flat_map(|shape| shape.offers(provider, network.name(), &active.name, reach))
        {
            offer.ip = Some(active.ip);
            offers.push(offer);
        }
    }
    match ports.first().filter(|_| offers.is_empty()) {
        Some(active) => Err(Error::invalid(format!(
            "{} is an iWARP device, which has no datagram queue pairs",
            active.name
        ))),
        None => Ok(offers),
    }
}

fn open_datagram_pair(
    info: &Info,
    options: &DomainOptions,
    types: &'static [EndpointType],
) -> Result<Arc<dyn Domain>> {
    let active = ActivePort::named(&info.domain, GID_INDEX.number()?)?;
    let patience = PATIENCE.timeout(None, 4000)?;
    let transport = UdTransport::new(&info.provider, active, types, patience)?;
    // With a thread to answer for it, a peer that is only computing does not look dead.
    open_domain(
        transport,
        selvedge_core::provider::HeapArena,
        info,
        &options.clone().automatic_progress(),
    )
}

macro_rules! identity {
    ($name:literal) => {
        fn name(&self) -> &str {
            $name
        }

        fn version(&self) -> &str {
            env!("CARGO_PKG_VERSION")
        }

        fn settings(&self) -> &[Setting] {
            &[GID_INDEX, PATIENCE]
        }
    };
}

/// Reliable endpoints on connected queue pairs, and datagram endpoints on a datagram one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Verbs;

impl Verbs {
    /// The provider.
    pub fn new() -> Self {
        Self
    }

    /// For the `doctor` command: the name of each port, or why it can't be used.
    #[doc(hidden)]
    pub fn ports() -> Result<Vec<Result<String>>> {
        Ok(ActivePort::each(GID_INDEX.number()?)?.into_iter().map(|port| Ok(port?.name)).collect())
    }

    /// For the same: the bytes that this process may lock.
    #[doc(hidden)]
    pub fn locked_memory_limit() -> usize {
        let ports = ActivePort::all(None).unwrap_or_default();
        ports.iter().map(|active| active.device.memlock_limit()).min().unwrap_or(usize::MAX)
    }

    /// For the `auto` provider.
    #[doc(hidden)]
    pub fn parts(&self, info: &Info) -> Result<(impl Transport + use<>, impl Arena + use<>)> {
        let active = ActivePort::named(&info.domain, GID_INDEX.number()?)?;
        let arena = RegisteredArena::new(&active);
        Ok((RcTransport::new(self.name(), active)?, arena))
    }
}

impl Provider for Verbs {
    identity!("verbs");

    fn offers(&self) -> Result<Vec<Info>> {
        offers(self.name(), Some(rc::SHAPE), &[EndpointType::Dgram])
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        if info.endpoint_type == EndpointType::Dgram {
            return open_datagram_pair(info, options, &[EndpointType::Dgram]);
        }
        let (transport, arena) = self.parts(info)?;
        open_domain(transport, arena, info, options)
    }
}

/// Reliable connectionless endpoints on one datagram queue pair.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct VerbsUd;

impl VerbsUd {
    /// The provider.
    pub fn new() -> Self {
        Self
    }
}

impl Provider for VerbsUd {
    identity!("verbs-ud");

    fn offers(&self) -> Result<Vec<Info>> {
        offers(self.name(), None, &[EndpointType::Rdm])
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        open_datagram_pair(info, options, &[EndpointType::Rdm])
    }
}
