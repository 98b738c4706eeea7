//! What a worker's endpoints share.

use std::sync::Arc;

use selvedge_core::provider::Pool;
use slotmap::SlotMap;

use super::EndpointPtr;
use crate::peer::{Agenda, PeerPtr, Vector};
use crate::proto::Regions;
use crate::queue::Queues;
use crate::transport::{LinkId, Shape, Transport};
use crate::util::{EndpointKey, PendingKey, VectorKey};
use crate::wire::Frame;
use crate::wireup::PendingLinks;

/// Whose each link is, by the transport's number for it.
#[derive(Default)]
pub(crate) struct LinkTable(Vec<Option<(EndpointPtr, PeerPtr)>>);

impl LinkTable {
    #[inline(always)]
    pub fn get(&self, link: LinkId) -> Option<(EndpointPtr, PeerPtr)> {
        *self.0.get(link.0)?
    }

    pub(super) fn set(&mut self, link: LinkId, owner: Option<(EndpointPtr, PeerPtr)>) {
        self.0.resize(self.0.len().max(link.0 + 1), None);
        self.0[link.0] = owner;
    }
}

pub(crate) struct Context {
    pub shape: Shape,
    pub pool: Arc<Pool>,
    pub queues: Queues,
    pub vectors: SlotMap<VectorKey, Vector>,
    pub regions: Regions,
    pub links: LinkTable,
    pub pending: PendingLinks,
    pub agenda: Agenda,
    /// Endpoints that owe a room entry, or hold entries back for lack of room.
    pub backpressured: Vec<EndpointKey>,
    /// Set when a chunk of a message goes out.
    pub has_streamed: bool,
    pub(super) claims_made: u64,
}

impl Context {
    pub fn new(shape: Shape, pool: Arc<Pool>) -> Self {
        let (queues, vectors, regions, links, pending, agenda, backpressured) = Default::default();
        Self {
            shape,
            pool,
            queues,
            vectors,
            regions,
            links,
            pending,
            agenda,
            backpressured,
            has_streamed: false,
            claims_made: 0,
        }
    }

    /// Answers a pending link with `frame`. Its peer closes it once it has heard.
    pub fn refuse(&mut self, key: PendingKey, frame: Frame, body: Vec<u8>) {
        self.pending.dismiss(key);
        self.agenda.tasks().refusals.push((key, frame, body));
    }

    pub fn close_link(&mut self, transport: &mut impl Transport, link: LinkId) {
        transport.close(link);
        // The transport may now give the number to a new link.
        self.agenda.tasks().failed.retain(|(failed, _)| *failed != link);
    }
}
