//! The `scif` provider. It uses only this crate's API, so a card and the software node run the
//! same code.

mod bulk;
mod dial;
mod link;
mod loans;
mod note;
mod reach;
mod service;
mod transport;

use std::sync::Arc;

use selvedge_core::provider::HeapArena;
use selvedge_core::{Capabilities, Domain, DomainOptions, Info, Provider, Result, Setting};

use self::transport::{SHAPE, ScifTransport};
use crate::device::Device;
use crate::software::{LATE_SETTING, NAME_SETTING};
use crate::{Driver, Node, SoftwareNode};

const NAME: &str = "scif";
const DEVICE: &str = "device";
const SOFTWARE: &str = "software";

/// The SCIF provider. Its domains are `device`, where there is one, and then `software`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scif {
    software: SoftwareNode,
}

impl Scif {
    /// The provider, with the settings in the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `software` for the domain of that name.
    pub fn software(self, software: SoftwareNode) -> Self {
        Self { software }
    }

    /// For the `auto` provider: the transport, and whether it needs a progress thread.
    #[doc(hidden)]
    pub fn parts(&self, info: &Info) -> Result<(impl selvedge_engine::Transport + use<>, bool)> {
        LATE_SETTING.flag()?;
        let node =
            if info.domain == SOFTWARE { self.software.clone().into() } else { Node::device()? };
        // There, a request that waits until its connect times out hangs the accept that takes it.
        let needs_thread = node.driver() == Some(Driver::Mpss4);
        Ok((ScifTransport::new(node)?, needs_thread))
    }
}

impl Provider for Scif {
    fn name(&self) -> &str {
        NAME
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn offers(&self) -> Result<Vec<Info>> {
        let (local, remote) = (Capabilities::LOCAL_COMM, Capabilities::REMOTE_COMM);
        // A device that won't open is still offered, so that its error is seen and not bypassed.
        let device = Device::path().map(|_| SHAPE.offers(NAME, NAME, DEVICE, local | remote));
        let software = SHAPE.offers(NAME, "scif-software", SOFTWARE, local);
        Ok(device.into_iter().flatten().chain(software).collect())
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        let (transport, needs_thread) = self.parts(info)?;
        let mut options = options.clone();
        options.automatic_progress |= needs_thread;
        selvedge_engine::open_domain(transport, HeapArena, info, &options)
    }

    fn settings(&self) -> &[Setting] {
        &[NAME_SETTING, LATE_SETTING]
    }
}
