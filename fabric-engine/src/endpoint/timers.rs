//! What a worker's endpoints have to do at a later time. With nothing under way, there is none.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Context, Endpoint};
use crate::transport::Transport;
use crate::util::{EndpointKey, PeerKey};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// See whether a removed peer's operations have stalled.
    Removal(PeerKey),
    /// See to the pooled receives that are held up.
    Pooled,
}

#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Instant, EndpointKey, Timer)>);

impl Timers {
    pub(super) fn set(&mut self, delay: Duration, endpoint: EndpointKey, timer: Timer) {
        self.0.insert((Instant::now() + delay, endpoint, timer));
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, ..)| *at)
    }

    pub fn pop_due(&mut self) -> Option<(EndpointKey, Timer)> {
        self.next().filter(|at| *at <= Instant::now())?;
        self.0.pop_first().map(|(_, endpoint, timer)| (endpoint, timer))
    }

    pub(super) fn clear(&mut self, endpoint: EndpointKey) {
        self.0.retain(|(_, owner, _)| *owner != endpoint);
    }
}

impl Endpoint {
    pub fn handle_timer(&mut self, cx: &mut Context, transport: &mut impl Transport, timer: Timer) {
        match timer {
            Timer::Removal(key) if self.peers.contains(key) => {
                self.review_removal(cx, transport, key)
            }
            Timer::Removal(_) => {}
            Timer::Pooled => self.review_bound(cx),
        }
    }
}
