//! Links that the engine has closed, but that iWARP can't let go yet.
//!
//! One may have a [farewell](Link::bid_farewell) under way. Or its call may be unanswered, and until it is, destroying
//! its pair would wait in the kernel.

use std::time::{Duration, Instant};

use super::RcTransport;
use super::link::Link;
use crate::fabric::Label;

use crate::sys::{Network, WorkCompletion};
use crate::work::{Work, WorkId};

/// It takes one round trip, unless the peer's host has died.
const FAREWELL_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Closing {
    link: Link,
    /// A call has none, since the connection manager gives that up.
    deadline: Option<Instant>,
}

impl RcTransport {
    pub(super) fn let_go(&mut self, mut link: Link) {
        let deadline =
            link.bid_farewell(&mut self.fabric.staging).then(|| Instant::now() + FAREWELL_PATIENCE);
        if deadline.is_none() && !(link.is_calling && self.network() == Network::Iwarp) {
            return self.destroy(link);
        }
        let index = self.closing.vacant_key();
        link.id.relabel(Label::Closing(index).into());

        self.closing.insert(Closing { link, deadline });
    }

    fn destroy(&mut self, mut link: Link) {
        self.promised -= self.completions_for(link.own.window);
        link.rdma.take_pairs().for_each(|pair| self.fabric.retire(pair));
        link.own.outbox.close(|pair| {
            self.fabric.retire(pair);
            &mut self.fabric.staging.packets
        });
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

    /// Takes a completion that is for no open link.
    #[cold]
    pub(super) fn on_closing_done(&mut self, done: WorkCompletion) {
        let is_its =
            |(_, closing): &(usize, &mut Closing)| closing.link.pair().number == done.qp_num;
        let Some((index, Closing { link, deadline })) = self.closing.iter_mut().find(is_its) else {
            return;
        };
        let id = WorkId::of(&done);
        if id.work != Work::Receive {
            link.on_sent(id, &mut self.fabric.staging);
        }
        if deadline.is_some() && (done.has_failed() || link.own.outbox.len() == 0) {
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
            let mut next = 0;
            while let Some(&done) = self.fabric.polled.get(next) {
                self.on_closing_done(done);
                next += 1;
            }
            self.fabric.polled.clear();
            self.give_up_farewells();
            std::thread::yield_now();
        }
    }
}
