//! An endpoint's receiving side: what waits for a message, what waits for a receive, and the limits.

use std::mem;

use selvedge_core::{Backpressure, EndpointOptions, Error, Peek, PeerId};

use super::Context;
use super::delivery::{Delivery, Envelope};
use super::landing::{Landing, PostedRecv};
use super::rendezvous::RndvRecvs;
use super::unexpected::Unexpected;
use crate::matching::{Place, PostedQueue};
use crate::queue::Queues;

pub(super) struct Receiver {
    pub posted: PostedQueue<PostedRecv>,
    pub unexpected: Unexpected,
    /// Standing peeks.
    pub watches: Vec<Peek>,
    pub rndv: RndvRecvs,
    pub delivery: Delivery,
    pub depth: usize,
    /// The depth, or 0 if a new receive may find a message, a closed endpoint or an ended connection.
    pub ceiling: usize,
}

impl Receiver {
    pub fn new(options: &EndpointOptions, delivery: Delivery) -> Self {
        Self {
            posted: PostedQueue::default(),
            unexpected: Unexpected::new(options.unexpected_cap),
            watches: Vec::new(),
            rndv: RndvRecvs::default(),
            delivery,
            depth: options.recv_depth,
            ceiling: options.recv_depth,
        }
    }

    /// The limit that stops a receive now, if any.
    #[inline(always)]
    pub fn backpressure(&self, queues: &Queues) -> Option<Backpressure> {
        let is_deep = self.delivery.outstanding >= self.depth;
        let full = queues.completions(self.delivery.queue).backpressure();
        full.or(is_deep.then_some(Backpressure::RecvDepth(self.depth)))
    }

    /// Where an arriving message goes, if any receive wants it.
    #[inline(always)]
    pub fn match_posted(&mut self, cx: &mut Context, envelope: Envelope) -> Option<Landing> {
        loop {
            let place = self.posted.find(envelope.label, envelope.sender)?;
            let receive = self.posted.get_mut(place)?;
            match receive.land(envelope.len, &cx.pool) {
                Ok(landing) => {
                    if receive.is_spent() {
                        // It owns nothing now, and saying so spares a check.
                        mem::forget(self.posted.remove(place));
                    }
                    return Some(landing);
                }
                // The message is kept for the next receive.
                Err(error) => self.fail_posted(&mut cx.queues, place, error),
            }
        }
    }

    #[cold]
    #[expect(clippy::boxed_local, reason = "it is boxed to keep its caller's frame small")]
    fn fail_posted(&mut self, queues: &mut Queues, place: Place, error: Box<Error>) {
        if let Some((filter, receive)) = self.posted.remove(place) {
            self.delivery.fail(queues, filter, receive, *error);
        }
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
