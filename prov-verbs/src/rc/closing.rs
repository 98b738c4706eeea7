//! Links that the engine has closed, but that iWARP can't let go yet.
//!
//! One may have a [farewell](Link::bid_farewell) under way. Or its call may be unanswered, and until it is, destroying
//! its pair would wait in the kernel.

use std::mem;
use std::time::{Duration, Instant};

use super::link::Link;
use super::{Duty, RcTransport};
use crate::fabric::Label;
use crate::inbox::is_receive;
use crate::sys::{Network, WorkCompletion};

/// It takes one round trip, unless the peer's host has died.
const FAREWELL_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Closing {
    link: Link,
    /// A call has none, since the connection manager gives that up.
    deadline: Option<Instant>,
}

impl RcTransport {
    pub(super) fn let_go(&mut self, mut link: Link) {
        let deadline = link.bid_farewell().then(|| Instant::now() + FAREWELL_PATIENCE);
        if deadline.is_none() && !(link.is_calling && self.network() == Network::Iwarp) {
            return self.destroy(link);
        }
        let index = self.closing.vacant_key();
        link.id.relabel(Label::Closing(index).into());
        self.duties.insert(link.own.pair.number, (index, Duty::Closing));
        self.closing.insert(Closing { link, deadline });
    }

    fn destroy(&mut self, mut link: Link) {
        self.promised -= self.completions_for(link.own.window);
        link.rdma.take_pairs().chain([link.own.pair]).for_each(|pair| self.retire(pair));
    }

    fn finish_closing(&mut self, index: usize) {
        let Closing { link, .. } = self.closing.remove(index);
        self.destroy(link);
    }

    /// A farewell is ended by its completion, which the end of its connection brings too.
    pub(super) fn on_closing_event(&mut self, index: usize) {
        if self.closing[index].deadline.is_none() {
            self.finish_closing(index);
        }
    }

    pub(super) fn on_closing_done(&mut self, index: usize, done: &WorkCompletion) {
        let Closing { link, deadline } = &mut self.closing[index];
        if !is_receive(done) {
            link.on_sent(done.wr_id, &mut self.fabric.packets);
        }
        if deadline.is_some() && (done.has_failed() || !link.is_sending()) {
            self.finish_closing(index);
        }
    }

    pub(super) fn closing_deadline(&self) -> Option<Instant> {
        self.closing.iter().filter_map(|(_, closing)| closing.deadline).min()
    }

    pub(super) fn give_up_farewells(&mut self) {
        let is_late = |closing: &Closing| closing.deadline.is_some_and(|at| at <= Instant::now());
        let late = self.closing.iter().filter(|(_, closing)| is_late(closing));
        for index in Vec::from_iter(late.map(|(index, _)| index)) {
            self.finish_closing(index);
        }
    }
}

impl Drop for RcTransport {
    fn drop(&mut self) {
        while self.closing_deadline().is_some() {
            self.fabric.drain();
            for done in mem::take(&mut self.fabric.polled) {
                if let Some(&(index, Duty::Closing)) = self.duties.get(&done.qp_num) {
                    self.on_closing_done(index, &done);
                }
            }
            self.give_up_farewells();
            std::thread::yield_now();
        }
    }
}
