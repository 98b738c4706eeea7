//! What the device reports, and the end of the links that have failed.

use std::hint::cold_path;
use std::mem;
use std::time::{Duration, Instant};

use selvedge_engine::cause::{ENDED, cut_off};
use selvedge_engine::{LinkId, Sink};

use super::RcTransport;
use super::link::{Link, Message, Note, Short};
use super::vigil::Vigil;
use crate::sys::WorkCompletion;
use crate::work::{Work, WorkId};

/// How long halted pairs are given to drain. Cards take microseconds.
const DRAIN_PATIENCE: Duration = Duration::from_millis(100);

impl RcTransport {
    pub(super) fn handle_upsets(&mut self) {
        for (pair, cause) in self.fabric.take_upsets() {
            let hit = self
                .links
                .iter()
                .filter(|(_, link)| pair.is_none_or(|number| number == link.pair().number));
            self.dying.extend(hit.map(|(index, _)| (index, cause.clone())));
        }
    }

    #[inline(always)]
    pub(super) fn handle_polled(&mut self, sink: &mut impl Sink) {
        // By index, since handling one may retire a pair, which polls more.
        let mut next = 0;
        while let Some(done) = self.fabric.polled.get(next) {
            next += 1;
            let (id, len) = (WorkId::of(done), done.byte_len);
            let is_its_own = |link: &&mut Link| link.pair().number == done.qp_num;
            match self.links.get_mut(id.link).filter(is_its_own) {
                Some(link) if id.work == Work::Receive && !done.has_failed() => {
                    match link.on_received(id, len) {
                        Ok(Message::Frame(header, payload)) => {
                            sink.frame(LinkId(id.link), header, payload)
                        }
                        Ok(Message::Short(short)) => {
                            self.handle_short(id.link, short, sink);
                            continue;
                        }
                        Err(violation) => {
                            cold_path();
                            self.fail(id.link, cut_off(violation));
                            continue;
                        }
                    }
                    if link.own.inbox.is_due() || link.is_stuck() || link.vigil != Vigil::Heard {
                        self.follow_up(id.link, false, sink);
                    }
                }
                _ => self.handle_other(*done, sink),
            }
        }
        self.fabric.polled.clear();
    }

    /// Takes any completion but that of a receive that has succeeded.
    #[inline(never)]
    fn handle_other(&mut self, done: WorkCompletion, sink: &mut impl Sink) {
        let id = WorkId::of(&done);
        match self.links.get_mut(id.link).filter(|link| link.pair().number == done.qp_num) {
            Some(_) if done.has_failed() => self.handle_failure(done, sink),
            Some(link) => {
                if let more @ 1.. = link.on_sent(id, &mut self.fabric.staging) {
                    sink.settled(LinkId(id.link), more);
                }
                self.follow_up(id.link, false, sink);
            }
            None if id.work == Work::Rdma => self.on_rdma_done(done, sink),
            None => self.on_closing_done(done),
        }
    }

    /// Does what a completion has made possible or due.
    #[inline(never)]
    fn follow_up(&mut self, index: usize, must_refill: bool, sink: &mut impl Sink) {
        self.hear(index);
        let link = &mut self.links[index];
        if (must_refill || link.own.inbox.is_due())
            && !link.is_down
            && let Err(error) = link.refill()
        {
            return self.fail_post(index, error);
        }
        if link.blocked && link.has_room() {
            link.blocked = false;
            sink.writable(LinkId(index));
        }
        if link.has_chores() {
            self.touch(index);
        }
    }

    #[inline(never)]
    fn handle_short(&mut self, index: usize, short: Short, sink: &mut impl Sink) {
        match short {
            Short::Note(Note::OpenRdma(number)) => self.open_target(index, number),
            Short::Note(Note::RdmaOpened(number)) => self.on_rdma_opened(index, number, sink),
            Short::Note(Note::Revoked(epoch)) => self.on_revoked(index, epoch, sink),
            Short::Farewell(received) => {
                sink.settled(LinkId(index), self.links[index].settle_for_good(received));
                return self.fail(index, ENDED);
            }
            Short::Credit => {}
        }
        // No credit guards the buffer of a send that only returned credit, so that one goes back at once.
        self.follow_up(index, matches!(short, Short::Credit), sink);
        self.touch(index);
    }

    #[cold]
    fn handle_failure(&mut self, done: WorkCompletion, sink: &mut impl Sink) {
        let id = WorkId::of(&done);
        let link = &mut self.links[id.link];
        if id.work == Work::Receive {
            link.is_drained = true;
        } else if let more @ 1.. = link.on_send_failed(id) {
            sink.settled(LinkId(id.link), more);
        }
        // Until then, the connection manager says why.
        if link.is_open {
            self.fail(id.link, self.fabric.blame(&done));
        }
    }

    /// What the device has acknowledged counts as arrived at its sender, so all that goes first.
    #[cold]
    pub(super) fn report_deaths(&mut self, sink: &mut impl Sink) {
        self.post_staged();
        let mut dead = mem::take(&mut self.dying);
        dead.retain(|(index, _)| !mem::replace(&mut self.links[*index].is_down, true));
        dead.iter().for_each(|(index, _)| self.links[*index].halt(&mut self.fabric.staging));
        let deadline = Instant::now() + DRAIN_PATIENCE;
        loop {
            self.fabric.drain();
            self.handle_polled(sink);
            if dead.iter().all(|(index, _)| self.links[*index].is_still())
                || Instant::now() > deadline
            {
                break;
            }
            std::thread::yield_now();
        }
        dead.into_iter().for_each(|(index, cause)| sink.down(LinkId(index), cause));
    }
}
