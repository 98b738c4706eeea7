use std::fmt;
use std::str::FromStr;

use rustix::io::Errno;

use crate::{Error, Result};

/// A machine on the SCIF network. Cards count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u16);

impl NodeId {
    /// The host, and a software node.
    pub const HOST: Self = Self(0);
}

/// A port on a node. Those below 1024 need root, and Intel's services use those below 1088.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port(pub u16);

impl Port {
    /// Asks [`Node::bind`](crate::Node::bind) for the lowest free port above the reserved ones.
    pub const ANY: Self = Self(0);
}

/// Where an endpoint is. It prints and parses as `node:port`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortAddress {
    /// Its node.
    pub node: NodeId,
    /// Its port.
    pub port: Port,
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.node.0, self.port.0)
    }
}

impl FromStr for PortAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(node, port): (&str, &str)| {
            Some(Self { node: NodeId(node.parse().ok()?), port: Port(port.parse().ok()?) })
        };
        text.split_once(':').and_then(parse).ok_or_else(|| {
            let reason = "write it as node:port, such as 0:2000, with each below 65536";
            Error::new(Errno::INVAL, format_args!("read the address {text:?}"), reason)
        })
    }
}
