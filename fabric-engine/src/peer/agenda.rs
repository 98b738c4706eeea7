//! What a worker has to hand to its transport. Arrivals can't call the transport, so they leave it here.

use std::collections::VecDeque;
use std::mem;

use selvedge_core::{Filter, Label, PeerId};

use crate::transport::{Cause, LinkId, PortId};
use crate::util::{EndpointKey, PendingKey, RndvKey, VectorKey};
use crate::wire::{Frame, Offer};

/// What is seldom needed.
pub(crate) enum Errand {
    /// The last link of a transient id may have ended, or a receive names one that has departed.
    Departure(VectorKey, PeerId),
    /// A new link, on which receives may already wait.
    Watch(LinkId),
    /// Links that each carry one direction of the traffic with a peer.
    Pair([LinkId; 2]),
    ShowFull(PortId, bool),
    /// An endpoint that takes shared receives has stored a message.
    SharedArrival(EndpointKey, Label),
    /// The endpoint that holds them has got another.
    SharedReceive(EndpointKey, Filter),
}

#[derive(Default)]
pub(crate) struct Tasks {
    pub errands: Vec<Errand>,
    pub spent_offers: Vec<(LinkId, Offer)>,
    /// Links to tear down.
    pub failed: Vec<(LinkId, Cause)>,
    /// Pending links that waited for another to be answered or lost.
    pub rivals: Vec<PendingKey>,
    /// Frames for pending links, most of which turn them away.
    pub answers: Vec<(PendingKey, Frame, Vec<u8>)>,
    /// Matched messages to copy straight from their senders.
    pub pulls: VecDeque<(EndpointKey, RndvKey)>,
    /// Those that chunks may bring sooner.
    pub races: VecDeque<(EndpointKey, RndvKey)>,
    /// Links that may have something to send.
    pub ready: VecDeque<LinkId>,
}

#[derive(Default)]
pub(crate) struct Agenda {
    tasks: Tasks,
    is_due: bool,
    /// Whether the post that holds the lock was held up.
    is_stalled: bool,
}

impl Agenda {
    /// Whether it may hold anything.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// The tasks, which count as due until the next [`review`](Self::review).
    #[inline]
    pub fn tasks(&mut self) -> &mut Tasks {
        self.is_due = true;
        &mut self.tasks
    }

    pub fn review(&mut self) {
        let Tasks { errands, spent_offers, failed, rivals, answers, pulls, races, ready } =
            &self.tasks;
        let rare = errands.len() + spent_offers.len() + failed.len() + rivals.len() + answers.len();
        self.is_due = rare + pulls.len() + races.len() + ready.len() > 0;
    }

    pub fn stall(&mut self) {
        (self.is_stalled, self.is_due) = (true, true);
    }

    pub fn take_stalled(&mut self) -> bool {
        mem::take(&mut self.is_stalled)
    }
}
