//! What a worker's endpoints share.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use selvedge_core::provider::Pool;
use slotmap::SlotMap;

use super::EndpointPtr;
use super::timers::Timers;
use crate::peer::{Agenda, PeerPtr, Vector};
use crate::proto::Regions;
use crate::queue::Queues;
use crate::transport::{Cause, LinkId, Shape, Transport};
use crate::util::{EndpointKey, PeerKey, PendingKey, VectorKey};
use crate::wire::{Frame, Role, SessionId};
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
    /// Whose each session is. A domain that dials itself has both ends.
    pub sessions: FxHashMap<(SessionId, Role), (EndpointKey, PeerKey)>,
    pub agenda: Agenda,
    pub timers: Timers,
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
            sessions: FxHashMap::default(),
            timers: Timers::default(),
            has_streamed: false,
            claims_made: 0,
        }
    }

    /// Answers a pending link with `frame`. Its peer closes it once it has heard.
    pub fn refuse(&mut self, key: PendingKey, frame: Frame, body: Vec<u8>) {
        self.pending.dismiss(key);
        self.agenda.tasks().answers.push((key, frame, body));
    }

    pub fn turn_away(&mut self, key: PendingKey, cause: &Cause) {
        self.refuse(key, Frame::TurnAway { kind: cause.kind() }, cause.as_bytes().into());
    }

    /// Has a link closed that its peer has no more use for.
    pub(super) fn discard_link(&mut self, link: LinkId) {
        self.links.set(link, None);
        self.pending.insert_dismissed(link);
        self.agenda.tasks().failed.push((link, "it was given up for another link".into()));
    }

    pub fn close_link(&mut self, transport: &mut impl Transport, link: LinkId) {
        transport.close(link);
        // The transport may now give the number to a new link.
        self.agenda.tasks().failed.retain(|(failed, _)| *failed != link);
    }
}
