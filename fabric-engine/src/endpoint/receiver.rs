//! An endpoint's receiving side: what waits for a message, what waits for a receive, and the limits.

use selvedge_core::{Backpressure, EndpointOptions, Error, Peek, PeerId};

use super::Bindings;
use super::delivery::Delivery;
use super::landing::PostedRecv;
use super::pooled::BoundRecvs;
use super::read_ahead::ReadAhead;
use super::rendezvous::RndvRecvs;
use super::shared::Sharing;
use super::unexpected::Unexpected;
use crate::matching::PostedQueue;
use crate::queue::Queues;

pub(super) struct Receiver {
    pub posted: PostedQueue<PostedRecv>,
    pub unexpected: Unexpected,
    /// Standing peeks.
    pub watches: Vec<Peek>,
    pub rndv: RndvRecvs,
    pub bound: BoundRecvs,
    pub read_ahead: ReadAhead,
    pub sharing: Sharing,
    pub delivery: Delivery,
    pub depth: usize,
    /// The depth, or 0 if a new receive may find a message, a closed endpoint or an ended connection.
    pub ceiling: usize,
}

impl Receiver {
    pub fn new(options: &EndpointOptions, bindings: &Bindings, delivery: Delivery) -> Self {
        let depth = if bindings.shared_receives.is_some() { 0 } else { options.recv_depth };
        Self {
            posted: PostedQueue::default(),
            unexpected: Unexpected::new(options.unexpected_cap),
            watches: Vec::new(),
            rndv: RndvRecvs::default(),
            bound: BoundRecvs::default(),
            read_ahead: ReadAhead::default(),
            sharing: Sharing::new(bindings.shared_receives),
            delivery,
            depth,
            ceiling: depth,
        }
    }

    /// The limit that stops a receive now, if any.
    #[inline(always)]
    pub fn backpressure(&self, queues: &Queues) -> Option<Backpressure> {
        let is_deep = self.delivery.outstanding >= self.depth;
        let full = queues.completions(self.delivery.queue).backpressure();
        full.or(is_deep.then_some(Backpressure::RecvDepth(self.depth)))
    }

    /// Fails the receives and standing peeks that name `source`, or with `None` every one.
    pub fn fail_all(&mut self, queues: &mut Queues, source: Option<PeerId>, error: &Error) {
        self.ceiling = 0;
        for (filter, receive) in self.posted.remove_all(source) {
            self.delivery.fail(queues, filter, receive, error.clone());
        }
        let fails = |peek: &mut Peek| source.is_none() || peek.filter.source == source;
        for peek in self.watches.extract_if(.., fails) {
            self.delivery.fail_watch(queues, peek, error.clone());
        }
    }

    /// Whether a receive or a standing peek waits for this peer alone.
    pub fn names(&mut self, peer: PeerId) -> bool {
        self.posted.names(peer) || self.watches.iter().any(|peek| peek.filter.source == Some(peer))
    }

    /// Cancels the oldest receive with this context, or else a standing peek.
    pub fn cancel(&mut self, queues: &mut Queues, context: u64) -> bool {
        if let Some((filter, receive)) = self.posted.cancel(context) {
            self.delivery.fail(queues, filter, receive, Error::Cancelled);
        } else if let Some(index) = self.watches.iter().position(|peek| peek.context == context) {
            self.delivery.fail_watch(queues, self.watches.remove(index), Error::Cancelled);
        } else {
            return false;
        }
        true
    }
}
