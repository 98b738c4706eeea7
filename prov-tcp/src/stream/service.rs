//! Acts on the sockets' events, and on the timers.

use std::io::ErrorKind;
use std::mem;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use selvedge_core::Result;
use selvedge_engine::poller::{self, Key};
use selvedge_engine::{Cause, CauseKind, LinkId, Sink, Transport};

use super::TcpTransport;
use crate::inflow::SCRATCH_OFFSET;
use crate::link::{Link, Origin, Phase, cause, probe_period};
use crate::outflow::Holdup;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Listener(usize),
    Link(usize),
}

impl From<Source> for Key {
    fn from(source: Source) -> Self {
        match source {
            Source::Listener(index) => Key(0, index),
            Source::Link(index) => Key(1, index),
        }
    }
}

impl From<Key> for Source {
    fn from(Key(kind, index): Key) -> Self {
        match kind {
            0 => Self::Listener(index),
            _ => Self::Link(index),
        }
    }
}

impl TcpTransport {
    /// Adds a link whose handshake may take `patience`.
    pub(super) fn add(&mut self, link: Link, patience: Duration) -> Result<usize> {
        self.poller.watch(Source::Link(self.links.vacant_key()), &link.socket, link.watched)?;
        let index = self.links.insert(link);
        self.set_timer(index, Some(patience));
        Ok(index)
    }

    pub(super) fn set_timer(&mut self, index: usize, delay: Option<Duration>) {
        let (at, source) = (delay.map(|delay| Instant::now() + delay), Source::Link(index));
        if let Some(before) = mem::replace(&mut self.links[index].timer, at) {
            self.timers.remove(&(before, source));
        }
        self.timers.extend(at.map(|at| (at, source)));
    }

    /// Returns whether there were any.
    pub(super) fn serve_events(&mut self, sink: &mut impl Sink) -> bool {
        let mut space = poller::SPACE;
        let ready = self.poller.ready(&mut space);
        let is_news = ready.len() > 0;
        for (key, events) in ready {
            let goes_on =
                Source::from(key) == Source::Link(self.latest) && events == EventFlags::IN;
            self.streak = if goes_on { self.streak.saturating_add(1) } else { 0 };
            match key.into() {
                Source::Listener(index) => self.accept_all(index, sink),
                Source::Link(index) => self.serve_link(index, events, sink),
            }
        }
        is_news
    }

    fn serve_link(&mut self, index: usize, events: EventFlags, sink: &mut impl Sink) {
        match self.links.get(index).map(|link| &link.phase) {
            Some(Phase::Greeting(..)) => self.greet(index, sink),
            Some(Phase::Up) => {
                if events.contains(EventFlags::OUT) {
                    self.write(index);
                }
                if events != EventFlags::OUT {
                    self.read(index, sink);
                }
            }
            _ => {}
        }
    }

    pub(super) fn rewatch(&mut self, index: usize) {
        let link = &mut self.links[index];
        let wanted = link.wanted_events();
        if mem::replace(&mut link.watched, wanted) != wanted
            && let Err(errno) = self.poller.rewatch(Source::Link(index), &link.socket, wanted)
        {
            link.break_off(errno.into());
        }
    }

    /// Returns whether there was anything.
    pub(super) fn read(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        self.latest = index;
        let link = &mut self.links[index];
        match link.inflow.drain(
            LinkId(index),
            &link.socket,
            &mut self.scratch[SCRATCH_OFFSET..],
            sink,
        ) {
            Ok(is_busy) => {
                link.outage.take_if(|outage| is_busy && !outage.is_probing);
                is_busy
            }
            Err(error) => {
                // What is wrong with the bytes themselves matters more than a failed write.
                let error =
                    link.broken.take().filter(|_| error.get_ref().is_none()).unwrap_or(error);
                self.handle_break(index, &error, sink);
                true
            }
        }
    }

    pub(super) fn write(&mut self, index: usize) {
        let link = &mut self.links[index];
        let was_held_up = link.holdup != Holdup::None;
        let flushed = link
            .outflow
            .flush(&link.socket)
            .and_then(|(settled, holdup)| link.hold_up(holdup, &self.settings).map(|()| settled));
        match flushed {
            Ok(0) if !link.is_blocked || link.holdup == Holdup::FullSocket => {}
            Ok(settled) => self.settled.push((index, settled)),
            Err(error) => link.break_off(error),
        }
        if was_held_up != (link.holdup != Holdup::None) {
            self.set_timer(index, (!was_held_up).then(|| probe_period(&self.settings)));
            self.rewatch(index);
        }
    }

    /// Returns whether there was anything.
    pub(super) fn report_settled(&mut self, sink: &mut impl Sink) -> bool {
        let is_news = !self.settled.is_empty();
        for (index, frames) in self.settled.drain(..) {
            sink.settled(LinkId(index), frames);
            let link = &mut self.links[index];
            if link.holdup != Holdup::FullSocket && mem::take(&mut link.is_blocked) {
                sink.writable(LinkId(index));
            }
        }
        is_news
    }

    pub(super) fn serve_timers(&mut self, sink: &mut impl Sink) {
        while let Some(&(at, source)) = self.timers.first()
            && at <= Instant::now()
        {
            self.timers.pop_first();
            match source {
                Source::Listener(index) => self.accept_all(index, sink),
                Source::Link(index) => self.time_out(index, sink),
            }
        }
    }

    pub(super) fn time_out(&mut self, index: usize, sink: &mut impl Sink) {
        let at = self.links[index].timer;
        // It may be this side that was busy, and the peer's bytes may have come long ago.
        self.serve_link(index, EventFlags::IN, sink);
        let Some(link) = self.links.get(index).filter(|link| link.timer == at) else {
            return;
        };

        let cause = match (&link.phase, link.origin) {
            (Phase::Down, _) => return,
            (Phase::Forsaken, _) => self.not_resumed(),
            (phase, _) if link.is_hung_up || matches!(phase, Phase::Up) && link.is_probing() => {
                self.not_resumed()
            }
            (Phase::Greeting(..), Origin::Accepted(_)) => {
                link.dismiss();
                "its handshake took too long".into()
            }
            (Phase::Pausing, Origin::Dialed(call)) if Instant::now() < call.deadline => {
                return self.call_again(index, call, sink);
            }
            (Phase::Greeting(..) | Phase::Pausing, Origin::Dialed(_)) => {
                let limit = self.settings.answer_timeout;
                Cause::new(
                    CauseKind::Unreachable,
                    format_args!(
                        "it did not answer within {limit:?} (SELVEDGE_TCP_ANSWER_TIMEOUT_MS)"
                    ),
                )
            }
            _ if link.has_gone_silent(&self.settings) => {
                cause(&ErrorKind::TimedOut.into(), &self.settings)
            }
            _ => return self.set_timer(index, Some(probe_period(&self.settings))),
        };
        self.end(index, cause, sink);
    }

    pub(super) fn end(&mut self, index: usize, cause: Cause, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        if let (Phase::Greeting(..), Origin::Accepted(_)) =
            (mem::replace(&mut link.phase, Phase::Down), link.origin)
        {
            let caller = link.socket.peer_addr().ok().and_then(|caller| caller.as_socket());
            tracing::warn!(?caller, %cause, "turned a caller away");
            return self.close(LinkId(index));
        }
        self.set_timer(index, None);
        self.report_settled(sink);
        sink.down(LinkId(index), cause);
    }
}
