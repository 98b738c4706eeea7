//! The providers for InfiniBand, RoCE, iWARP and EFA.
//!
//! [`Verbs`] gives each peer a reliable queue pair, and has native RDMA. [`VerbsUd`] reaches every
//! peer through one datagram queue pair, for jobs too large for that. Both load libibverbs and
//! librdmacm at run time, and name endpoints by IP address, or by GID on a port that has none: `verbs://192.0.2.1:7000`.

mod arena;
mod fabric;
mod inbox;
#[cfg(all(test, feature = "guest-tests"))]
mod meddled;
mod outbox;
mod packets;
mod ports;
mod rc;
mod sys;
mod ud;
#[cfg(all(test, feature = "guest-tests"))]
mod victim;
mod work;

use std::sync::Arc;

use selvedge_core::provider::{Arena, HeapArena};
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

/// What `shapes` gives for each usable port. It refuses a port that lacks the provider's kind of queue pair.
fn offers(provider: &str, shapes: impl Fn(&ActivePort) -> Result<Vec<Shape>>) -> Result<Vec<Info>> {
    let reach = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM;
    let offers_on = |active: Result<ActivePort>| {
        let active = active?;
        let offers =
            |shape: Shape| shape.offers(provider, active.port.network.name(), &active.name, reach);
        let mut offers: Vec<Info> = shapes(&active)?.into_iter().flat_map(offers).collect();
        for offer in &mut offers {
            offer.ip = Some(active.ip);
            offer
                .capabilities
                .set(Capabilities::WELL_KNOWN_ADDRESS, active.port.network != Network::Efa);
        }
        Ok(offers)
    };
    let (mut offers, mut reasons) = (Vec::new(), Vec::new());
    for found in ActivePort::each(GID_INDEX.number()?)?.into_iter().map(offers_on) {
        found.map_or_else(
            |error: Error| reasons.push(error.to_string()),
            |found| offers.extend(found),
        );
    }
    if offers.is_empty() && !reasons.is_empty() {
        Err(Error::invalid(reasons.join(", ")))
    } else {
        Ok(offers)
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
    open_domain(transport, HeapArena, info, options)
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
        let ports = ActivePort::each(None).unwrap_or_default();
        ports.iter().flatten().map(|active| active.device.memlock_limit).min().unwrap_or(usize::MAX)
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
        offers(self.name(), |active| match active.port.network {
            Network::Efa => Err(Error::invalid(format!(
                "{} is an EFA device, which has no connected queue pairs; use verbs-ud",
                active.name
            ))),
            Network::Iwarp => Ok(vec![rc::SHAPE]),
            Network::InfiniBand | Network::Roce => {
                Ok(vec![rc::SHAPE, ud::shape(&[EndpointType::Dgram])])
            }
        })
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
        offers(self.name(), |active| match active.port.network {
            Network::Iwarp => Err(Error::invalid(format!(
                "{} is an iWARP device, which has no datagram queue pairs; use verbs",
                active.name
            ))),
            _ => Ok(vec![ud::shape(&[EndpointType::Rdm])]),
        })
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        open_datagram_pair(info, options, &[EndpointType::Rdm])
    }
}
