//! Runs and times the [races](crate::proto::race) between chunks and pulls.

use std::mem;
use std::time::{Duration, Instant};

use super::Worker;
use crate::endpoint::{EndpointPtr, Headway, PULL_BURST};
use crate::transport::Transport;
use crate::util::RndvKey;

/// How long chunks may pause.
const PATIENCE: Duration = Duration::from_micros(8);
/// Each further pull during one pause is twice as long.
const FIRST_PULL: usize = 32 << 10;

impl<T: Transport> Worker<T> {
    pub(super) fn run_races(&mut self) {
        let mut budget = PULL_BURST;
        while budget > 0
            && let Some((owner, key)) = self.router.cx.agenda.tasks().races.pop_front()
        {
            if let Some(owner) = self.router.endpoints.find(owner)
                && let Some(from) = self.router.endpoints[owner].headway(key)
            {
                budget = budget.saturating_sub(self.run_leg(owner, key, from));
            }
        }
    }

    /// Moves a bounded share of one message, and returns how many bytes.
    fn run_leg(&mut self, owner: EndpointPtr, key: RndvKey, from: Headway) -> usize {
        let (endpoint, cx, transport) = self.endpoint(owner);
        let record = endpoint.race_record(from);
        let way = if from.left == from.len { record.choose() } else { from.asked_for };
        let start = Instant::now();
        if let Some(caching) = way {
            endpoint.ask_for_chunks(cx, key, caching);
            self.race(owner, key, from.left.saturating_sub(PULL_BURST));
        } else {
            endpoint.pull_tail(cx, transport, key, PULL_BURST);
        }
        let (endpoint, cx, transport) = self.endpoint(owner);
        let moved = match endpoint.headway(key) {
            Some(rest) => {
                cx.agenda.tasks().races.push_back((endpoint.key(), key));
                from.left - rest.left
            }
            None if endpoint.is_receiving(key) => return 0,
            None => from.left,
        };
        endpoint.race_record(from).learn(way, start.elapsed().as_secs_f32() / moved as f32);
        // The sender hears at once that it is done.
        endpoint.pump(cx, transport, from.peer);
        moved
    }

    /// Goes on until no more than `goal` bytes are left.
    fn race(&mut self, owner: EndpointPtr, key: RndvKey, goal: usize) {
        let (mut left, mut pause, mut pull) = (usize::MAX, None, FIRST_PULL);
        loop {
            let (endpoint, cx, transport) = self.endpoint(owner);
            let Some(headway) = endpoint.headway(key).filter(|headway| headway.left > goal) else {
                return;
            };
            if mem::replace(&mut left, headway.left) != headway.left {
                (pause, pull) = (None, FIRST_PULL);
            } else if pause.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                endpoint.pull_tail(cx, transport, key, pull);
                (left, pull) = (left.saturating_sub(pull), pull * 2);
            }
            // The peer may be racing for a message from this side.
            endpoint.pump(cx, transport, headway.peer);
            self.transport.flush();
            self.transport.poll(&mut self.router);
        }
    }
}
