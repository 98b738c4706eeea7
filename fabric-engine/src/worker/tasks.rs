//! Works through the agenda, a bounded share at a time.

use std::mem;

use super::Worker;
use crate::endpoint::{Endpoint, PULL_BURST};
use crate::peer::Errand;
use crate::transport::Transport;
use crate::transport::cause::ENDED;
use crate::wire::Grant;

impl<T: Transport> Worker<T> {
    #[inline(never)]
    pub(super) fn run_tasks(&mut self) {
        for (link, offer) in self.router.cx.agenda.tasks().spent_offers.drain(..) {
            self.transport.retract(link, offer);
        }
        self.tear_down_failed();
        self.answer_pending();
        self.run_errands();
        self.run_pulls();
        self.run_races();
        for _ in 0..self.router.cx.agenda.tasks().ready.len() {
            let link = self.router.cx.agenda.tasks().ready.pop_front();
            if let Some((endpoint, cx, peer)) = link.and_then(|link| self.router.owner(link)) {
                endpoint.pump_woken(cx, &mut self.transport, peer);
            }
        }
        self.router.cx.agenda.review();
    }

    fn tear_down_failed(&mut self) {
        for (link, cause) in mem::take(&mut self.router.cx.agenda.tasks().failed) {
            if let Some((endpoint, cx, peer)) = self.router.owner(link) {
                endpoint.tear_down(cx, &mut self.transport, peer, cause);
            } else if self.router.cx.pending.remove(link) {
                self.router.cx.close_link(&mut self.transport, link);
            }
        }
    }

    fn run_errands(&mut self) {
        for errand in mem::take(&mut self.router.cx.agenda.tasks().errands) {
            match errand {
                Errand::Departure(vector, id) => self.review_departure(vector, id),
                Errand::SharedArrival(member, label) => Endpoint::share_arrival(
                    &mut self.router.endpoints,
                    &mut self.router.cx,
                    member,
                    label,
                ),
                Errand::SharedReceive(holder, filter) => Endpoint::share_receive(
                    &mut self.router.endpoints,
                    &mut self.router.cx,
                    holder,
                    filter,
                ),
                Errand::Watch(link) => {
                    if self
                        .router
                        .owner(link)
                        .is_some_and(|(endpoint, _, peer)| endpoint.awaits(peer))
                    {
                        self.transport.watch(link);
                    }
                }
                Errand::Pair(links) => {
                    if links.iter().all(|link| self.router.owner(*link).is_some()) {
                        self.transport.pair(links);
                    }
                }
                Errand::ShowFull(port, is_full) => {
                    if self.router.ports.is_bound(port) {
                        self.transport.show_full(port, is_full);
                    }
                }
            }
        }
    }

    pub(super) fn run_timers(&mut self) {
        while let Some((key, timer)) = self.router.cx.timers.pop_due() {
            if let Some(endpoint) = self.router.endpoints.get_mut(key) {
                endpoint.handle_timer(&mut self.router.cx, &mut self.transport, timer);
            }
        }
    }

    fn answer_pending(&mut self) {
        let cx = &mut self.router.cx;
        // First, since a rival that is admitted is no longer pending.
        for (key, frame, body) in cx.agenda.tasks().answers.drain(..) {
            if let Some(link) = cx.pending.link(key) {
                frame.encode(Grant::default(), (&body).into(), |frame| {
                    self.transport.send(link, frame)
                });
            }
        }
        for key in mem::take(&mut cx.agenda.tasks().rivals) {
            let Some((endpoint, candidate)) = cx.pending.deferred(key) else { continue };
            match self
                .router
                .endpoints
                .get_mut(endpoint)
                .filter(|endpoint| endpoint.lane().is_some())
            {
                Some(endpoint) => endpoint.handle_greeting(cx, candidate),
                None => cx.turn_away(key, &ENDED),
            }
        }
    }

    fn run_pulls(&mut self) {
        let (cx, mut budget) = (&mut self.router.cx, PULL_BURST);
        while budget > 0
            && let Some((endpoint, key)) = cx.agenda.tasks().pulls.pop_front()
        {
            if let Some(endpoint) = self.router.endpoints.get_mut(endpoint) {
                budget = budget.saturating_sub(endpoint.pull(cx, &mut self.transport, key));
            }
        }
    }
}
