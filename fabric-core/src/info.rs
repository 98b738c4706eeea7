use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// How an endpoint reaches its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EndpointType {
    /// Reliable and connectionless: any peer in the address vector.
    Rdm,
    /// Reliable and connected: one peer, through a listener.
    Msg,
    /// Datagrams: whole messages or nothing, with no promise of arrival or order.
    Dgram,
}

impl EndpointType {
    /// Every type.
    pub const ALL: &[Self] = &[Self::Rdm, Self::Msg, Self::Dgram];

    /// The short name: `rdm`, `msg` or `dgram`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rdm => "rdm",
            Self::Msg => "msg",
            Self::Dgram => "dgram",
        }
    }
}

impl fmt::Display for EndpointType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes the short name or libfabric's, such as `FI_EP_RDM`, in any case.
impl FromStr for EndpointType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        let name = lower.strip_prefix("fi_ep_").unwrap_or(&lower);
        Self::ALL.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
            Error::invalid(format!("unknown endpoint type {text:?}; choose rdm, msg or dgram"))
        })
    }
}

bitflags::bitflags! {
    /// What an endpoint can do. The names are libfabric's, without `FI_`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// Untagged messages.
        const MSG = 1;
        /// Tagged messages.
        const TAGGED = 1 << 1;
        /// Remote reads and writes.
        const RMA = 1 << 2;
        /// Remote atomics.
        const ATOMIC = 1 << 3;
        /// Receives that name their source.
        const DIRECTED_RECV = 1 << 4;
        /// One receive buffer for many messages.
        const MULTI_RECV = 1 << 5;
        /// Completions name the sender.
        const SOURCE = 1 << 6;
        /// Operations that wait for those before them.
        const FENCE = 1 << 7;
        /// A word that travels to the peer's completion.
        const REMOTE_CQ_DATA = 1 << 8;
        /// Peers on this host.
        const LOCAL_COMM = 1 << 9;
        /// Peers on other hosts.
        const REMOTE_COMM = 1 << 10;
        /// A peer's death is reported even while no operation waits on it. Ours alone.
        const PEER_EVENTS = 1 << 11;
        /// A program can choose an address in advance, and a later process can take it over. Ours alone.
        const WELL_KNOWN_ADDRESS = 1 << 12;
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// Takes names joined by `|` or `,`, with or without `FI_`, in any case.
impl FromStr for Capabilities {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse_one = |word: &str| {
            let upper = word.trim().to_uppercase();
            Self::from_name(upper.strip_prefix("FI_").unwrap_or(&upper)).ok_or_else(|| {
                Error::invalid(format!("unknown capability {word:?}; choose from {}", Self::all()))
            })
        };
        text.split(['|', ',']).map(parse_one).collect()
    }
}

/// An endpoint's fixed sizes, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest message or RMA.
    pub max_message: usize,
    /// The longest inject.
    pub max_inject: usize,
    /// The longest message that can leave before its receive is posted.
    pub max_eager: usize,
    /// The most operand bytes in one atomic.
    pub max_atomic: usize,
    /// The most private data in a connect, accept or reject.
    pub max_private_data: usize,
}

/// One thing that a provider offers: an endpoint type on a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The provider's name, which is also the scheme of its addresses.
    pub provider: String,
    /// The network that the domain belongs to.
    pub fabric: String,
    /// The device or interface.
    pub domain: String,
    /// The domain's IP address, if its endpoints are named by one.
    pub ip: Option<std::net::IpAddr>,
    /// The type of the domain's endpoints, unless their options name another.
    pub endpoint_type: EndpointType,
    /// What those endpoints can do.
    pub capabilities: Capabilities,
    /// Their fixed sizes.
    pub limits: Limits,
}

impl Info {
    /// An offer with no capabilities or limits yet.
    pub fn new(provider: &str, fabric: &str, domain: &str, endpoint_type: EndpointType) -> Self {
        Self {
            provider: provider.to_owned(),
            fabric: fabric.to_owned(),
            domain: domain.to_owned(),
            ip: None,
            endpoint_type,
            capabilities: Capabilities::empty(),
            limits: Limits::default(),
        }
    }
}
