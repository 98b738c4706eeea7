//! What waits for room: refused posts, and entries that peers caused while the queue was full.

use selvedge_core::{Backpressure, Completion, CompletionKind, Error, PeerId};

use super::{Endpoint, Protocol};
use crate::LinkId;
use crate::table::Id;

/// A refused post that is owed a room entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    Send(Option<PeerId>),
    Recv,
}

/// The entry for a peer's write. That write completes only once the entry is queued, so the
/// peer's own depth bounds these.
pub(super) struct HeldEntry {
    /// Whom to answer, while the link lives.
    pub writer: Option<(LinkId, u64)>,
    entry: Completion,
}

impl Protocol {
    fn mark_cramped(&mut self, id: Id<Endpoint>) {
        if !self.cramped.contains(&id) {
            self.cramped.push(id);
        }
    }

    #[cold]
    pub(super) fn would_block(
        &mut self,
        id: Id<Endpoint>,
        want: Want,
        limit: Backpressure,
    ) -> Error {
        self.stalled = true;
        let endpoint = &mut self.endpoints[id];
        endpoint.statistics.stalls += 1;
        if endpoint.settings.room_entries && !endpoint.wants.contains(&want) {
            endpoint.wants.push(want);
            self.mark_cramped(id);
        }
        Error::WouldBlock(limit)
    }

    pub(super) fn hold_entry(&mut self, link: LinkId, op: u64, entry: Completion) {
        let id = self.links[link].endpoint;
        self.links[link].held += 1;
        self.endpoints[id].held.push_back(HeldEntry { writer: Some((link, op)), entry });
        self.release_held(id, false);
        if !self.endpoints[id].held.is_empty() {
            self.mark_cramped(id);
        }
    }

    /// Queues held entries while there is room, or all of them if `regardless`.
    pub(super) fn release_held(&mut self, id: Id<Endpoint>, regardless: bool) {
        let endpoint = &mut self.endpoints[id];
        let queue = endpoint.bindings.recv_queue;
        while let Some(held) =
            endpoint.held.pop_front_if(|_| regardless || self.queues.full(queue).is_none())
        {
            self.queues.complete(queue, held.entry);
            if let Some((link, op)) = held.writer {
                self.links[link].held -= 1;
                self.links.answer(link, op, None);
            }
        }
    }

    #[inline]
    pub fn is_cramped(&self) -> bool {
        !self.cramped.is_empty()
    }

    /// Gives out the entries that now have room.
    pub fn review_room(&mut self) {
        let mut cramped = std::mem::take(&mut self.cramped);
        cramped.retain(|id| self.relieve(*id));
        self.cramped = cramped;
    }

    /// Returns whether the endpoint still waits.
    fn relieve(&mut self, id: Id<Endpoint>) -> bool {
        let mut wants = std::mem::take(&mut self.endpoints[id].wants);
        wants.retain(|want| {
            let bindings = &self.endpoints[id].bindings;
            let (limit, queue, peer) = match *want {
                Want::Send(peer) => {
                    (self.send_limit(id, self.endpoints[id].route(peer)), bindings.send_queue, peer)
                }
                Want::Recv => (self.recv_limit(id), bindings.recv_queue, None),
            };
            if limit.is_none() {
                let entry = Completion::new(
                    CompletionKind::Room,
                    self.endpoints[id].settings.context,
                    0,
                    None,
                );
                self.queues.complete(queue, entry.with_peer(peer));
            }
            limit.is_some()
        });
        self.release_held(id, false);
        let endpoint = &mut self.endpoints[id];
        endpoint.wants = wants;
        !(endpoint.wants.is_empty() && endpoint.held.is_empty())
    }
}
