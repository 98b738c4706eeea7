use std::sync::{Arc, OnceLock};

use selvedge::EndpointType;

use super::vector::UserIds;
use super::{EventQueue, Fabric, Shared};
use crate::abi::{Flags, Progress};
use crate::code::{Code, Result, require};
use crate::discovery::Description;
use crate::naming::Naming;

pub struct Domain {
    pub inner: Arc<dyn selvedge::Domain>,
    pub naming: Naming,
    pub info: Description,
    /// For endpoints that have none of their own.
    pub events: OnceLock<Shared<EventQueue>>,
    pub user_ids: UserIds,
    pub fabric: Shared<Fabric>,
}

impl Domain {
    pub fn open(fabric: Shared<Fabric>, info: Description) -> Result<Self> {
        let (candidate, naming) = fabric.offer(&info)?;
        let inner = fabric.domain(candidate)?;
        // Only connections have control operations that outlast their call.
        let has_control = candidate.info.endpoint_type == EndpointType::Msg;
        if info.domain.data_progress == Progress::PROGRESS_AUTO
            || has_control && info.domain.control_progress == Progress::PROGRESS_AUTO
        {
            inner.start_progress()?;
        }
        Ok(Self {
            inner,
            naming,
            info,
            events: OnceLock::new(),
            user_ids: UserIds::default(),
            fabric,
        })
    }

    pub fn bind_events(&self, events: Shared<EventQueue>, flags: Flags) -> Result<()> {
        require(flags.is_empty(), Code::EBADFLAGS, "registration is never asynchronous")?;
        self.events.set(events).map_err(|_| Code::EINVAL.because("the domain has an event queue"))
    }
}
