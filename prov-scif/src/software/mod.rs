//! The back end with no driver.
//!
//! A port is an abstract Unix socket, and a connection's stream goes through it. Each end's offset
//! space is one huge sparse memfd that both ends hold, so a transfer or a mapping needs nothing from
//! the peer's process, and nothing here needs a thread.

mod endpoint;
mod late;
mod ledger;
mod lent;
mod lock;
mod meeting;
mod slot;
mod socket;
mod space;
mod stream;
mod turn;

use std::time::Duration;

pub(crate) use ledger::MOST_WINDOWS;
use selvedge_core::Setting;

pub(crate) const NAME_SETTING: Setting = Setting::new(
    "SELVEDGE_SCIF_NAME",
    "String",
    "The software node to join; each name has its own ports (default: none)",
);
pub(crate) const LATE_SETTING: Setting = Setting::new(
    "SELVEDGE_SCIF_LATE",
    "Boolean",
    "On the software node, hold transfers back until a fence covers them (default: 0)",
);

/// Node 0 of a SCIF network that the processes of one user form, with no driver.
///
/// ```
/// use selvedge_scif::{Node, SoftwareNode};
///
/// let node = Node::from(SoftwareNode::new().land_late(true));
/// assert_eq!(node.driver(), None);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SoftwareNode {
    name: String,
    lands_late: bool,
    connect_timeout: Duration,
}

impl Default for SoftwareNode {
    fn default() -> Self {
        Self {
            name: NAME_SETTING.text().unwrap_or_default(),
            lands_late: LATE_SETTING.flag() == Ok(Some(true)),
            connect_timeout: Duration::from_secs(30),
        }
    }
}

impl SoftwareNode {
    /// The node that `SELVEDGE_SCIF_NAME` and `SELVEDGE_SCIF_LATE` describe.
    pub fn new() -> Self {
        Self::default()
    }

    /// Joins the node of this name, whose ports are apart from every other's.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Sets how long a connect waits to be accepted: 30 s by default, as with MPSS 3.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// Whether a transfer that DMA would make lands only when a fence covers it, or its connection
    /// is dropped. A program that lacks a fence then fails here as it could on a card.
    pub fn land_late(self, lands_late: bool) -> Self {
        Self { lands_late, ..self }
    }
}
