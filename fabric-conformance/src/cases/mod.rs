//! The cases. Each is a function that every one of its processes runs.

use selvedge::{Capabilities, EndpointType};

use crate::rig::Rig;

pub(crate) struct Case {
    path: &'static str,
    pub types: &'static [EndpointType],
    pub needs: Capabilities,
    /// Whether it runs both level- and edge-triggered.
    pub triggered: bool,
    pub run: fn(&Rig),
}

impl Case {
    pub fn name(&self) -> &'static str {
        self.path.split_once("::cases::").map_or(self.path, |(_, name)| name)
    }
}

const ALL: &[EndpointType] = EndpointType::ALL;
const RELIABLE: &[EndpointType] = &[EndpointType::Rdm, EndpointType::Msg];
const CONNECTIONLESS: &[EndpointType] = &[EndpointType::Rdm, EndpointType::Dgram];
const RDM: &[EndpointType] = &[EndpointType::Rdm];
const CONNECTED: &[EndpointType] = &[EndpointType::Msg];
const DATAGRAM: &[EndpointType] = &[EndpointType::Dgram];

/// Lists a module's cases: `function: endpoint types, capabilities needed;`.
macro_rules! cases {
    ($($name:ident $(/ $triggered:ident)?: $types:ident $(, $needs:ident)*;)*) => {
        pub(super) const CASES: &[super::Case] = &[$(super::Case {
            path: concat!(module_path!(), "::", stringify!($name)),
            types: super::$types,
            needs: selvedge::Capabilities::MSG$(.union(selvedge::Capabilities::$needs))*,
            triggered: !concat!($(stringify!($triggered))?).is_empty(),
            run: $name,
        }),*];
    };
}

mod adapters;
mod atomics;
mod batches;
mod connections;
mod counters;
mod flow;
mod forks;
mod groups;
mod interruptions;
mod lifecycle;
mod losses;
mod matching;
mod messages;
mod one_sided;
mod peers;
mod pool;
mod readiness;
mod receives;
mod rma;
mod servers;
mod threads;

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [
        readiness::CASES,
        messages::CASES,
        batches::CASES,
        matching::CASES,
        receives::CASES,
        pool::CASES,
        flow::CASES,
        peers::CASES,
        losses::CASES,
        servers::CASES,
        lifecycle::CASES,
        forks::CASES,
        interruptions::CASES,
        connections::CASES,
        rma::CASES,
        atomics::CASES,
        one_sided::CASES,
        counters::CASES,
        threads::CASES,
        groups::CASES,
        adapters::CASES,
    ]
    .into_iter()
    .flatten()
}
