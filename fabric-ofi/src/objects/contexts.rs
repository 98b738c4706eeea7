//! The contexts that endpoints share.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use selvedge::{EndpointOptions, EndpointType};

use super::bindings::{Bindings, BoundQueue};
use super::endpoint::Active;
use super::{CompletionQueue, Domain, Endpoint, Shared};
use crate::abi::{CqAttr, Flags};
use crate::calls::Object;
use crate::code::{Code, Result, require};

/// A shared transmit context. Endpoints have no queue of their own to save, so binding one changes nothing,
/// and it may be closed before them, as Sandia OpenSHMEM does.
pub struct SharedTransmit {
    pub domain: Shared<Domain>,
}

/// What makes an endpoint a shared receive context. Its receives complete on the endpoints that take them, and only
/// those that are cancelled complete here.
pub(super) struct SharedReceive {
    own: Shared<CompletionQueue>,
    /// The first that was bound to it, or to one of those endpoints. The program may close that first.
    reporting: Mutex<Weak<Object<CompletionQueue>>>,
}

impl SharedReceive {
    pub fn report_to(&self, queue: &Shared<CompletionQueue>) {
        let mut reporting = self.reporting.lock();
        if reporting.strong_count() == 0 {
            *reporting = Arc::downgrade(queue);
        }
    }

    pub fn pass_on_failures(&self) -> Result<()> {
        while let Some(entry) = self.own.inner.read_failure()? {
            self.reporting
                .lock()
                .upgrade()
                .map_or(Ok(()), |queue| queue.inner.push_entry(entry))?;
        }
        Ok(())
    }
}

impl Endpoint {
    pub fn open_shared_receive(domain: Shared<Domain>, op_flags: Flags) -> Result<Self> {
        let mut info = domain.info.clone();
        (info.handle, info.rx.op_flags) = (0, op_flags);
        let mut context = Self::open(domain.clone(), &info)?;
        require(context.kind == EndpointType::Msg, Code::ENOSYS, "only FI_EP_MSG shares receives")?;
        let own = Object::new(CompletionQueue::open(domain.clone(), &mut CqAttr::default())?, 0);
        let inner =
            domain.inner.endpoint(EndpointOptions::new(&own.inner).endpoint_type(context.kind))?;
        let receives = Some(BoundQueue { queue: own.clone(), is_selective: false });
        let bindings = Bindings { receives, ..Bindings::default() };
        context.active = Active { inner, bindings }.into();
        context.shared_receive = Some(SharedReceive { own, reporting: Mutex::default() });
        Ok(context)
    }
}
