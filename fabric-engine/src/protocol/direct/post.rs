//! Plain receives that can do nothing but wait.

use std::collections::VecDeque;

use selvedge_core::{Destination, Receive};

use crate::matching::Slot;
use crate::protocol::endpoint::Phase;
use crate::protocol::receive::{Target, Waiting};
use crate::protocol::{Endpoint, Protocol};
use crate::table::Id;

/// An endpoint that takes receives, and has no stored message for them to match.
pub(crate) struct Vacancy<'a> {
    endpoint: &'a mut Endpoint,
    probes: bool,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub fn takes(&self, receive: &Receive) -> bool {
        matches!(&receive.destination, Destination::Single(buffer) if buffer.is_writable())
            && receive.claim.is_none()
            && self.endpoint.receives < self.endpoint.settings.recv_depth
            && self.endpoint.attends(receive.filter.source, self.probes)
    }

    /// Posts a receive that it [takes](Self::takes).
    #[inline(always)]
    pub fn post(&mut self, Receive { destination, filter, context, silent, .. }: Receive) {
        let Some(buffer) = destination.into_buffer() else { return };
        self.slot().fill(filter, Waiting { context, silent, target: Target::Single(buffer) });
    }

    #[inline(always)]
    fn slot(&mut self) -> Slot<'_, Waiting> {
        self.endpoint.receives += 1;
        self.endpoint.posted.slot()
    }
}

impl Protocol {
    #[inline(always)]
    pub fn vacancy(&mut self, id: Id<Endpoint>) -> Option<Vacancy<'_>> {
        let endpoint = &mut self.endpoints[id];
        let is_vacant = endpoint.phase == Phase::Open
            && endpoint.unexpected.is_empty()
            && self.queues.full(endpoint.bindings.recv_queue).is_none();
        is_vacant.then_some(Vacancy { endpoint, probes: self.shape.probes })
    }

    /// Posts receives from the front, for as long as they are plain. Returns whether any was.
    #[inline(never)]
    pub fn post_run(&mut self, id: Id<Endpoint>, receives: &mut VecDeque<Receive>) -> bool {
        let Some(mut vacancy) = self.vacancy(id) else { return false };
        let before = receives.len();
        while let Some(&Receive { filter, context, silent, .. }) =
            receives.front().filter(|next| vacancy.takes(next))
        {
            // With the place found first, the receive is not copied through the stack.
            let slot = vacancy.slot();
            let buffer = receives.pop_front().and_then(Receive::into_buffer);
            let target = Target::Single(buffer.expect("a plain receive has a buffer"));
            slot.fill(filter, Waiting { context, silent, target });
        }
        receives.len() < before
    }
}
