//! What needs system calls: connections, notes and deaths.

use std::mem::{self};
use std::time::{Duration, Instant};

use selvedge_core::provider::Signal;
use selvedge_engine::cause::local;
use selvedge_engine::poller::{self, Key};
use selvedge_engine::{LinkId, PortId, Sink, Transport};

use super::link::{Line, Link, News, cause, unreached};
use super::transport::ScifTransport;

pub(super) const RETRY_DELAY: Duration = Duration::from_millis(10);

/// An fd in the epoll set.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Dials,
    Listener(usize),
    Link(usize),
}

impl From<Source> for Key {
    fn from(source: Source) -> Self {
        match source {
            Source::Dials => Key(0, 0),
            Source::Listener(index) => Key(1, index),
            Source::Link(index) => Key(2, index),
        }
    }
}

impl From<Key> for Source {
    fn from(Key(kind, index): Key) -> Self {
        match kind {
            0 => Self::Dials,
            1 => Self::Listener(index),
            _ => Self::Link(index),
        }
    }
}

impl ScifTransport {
    pub fn serve_sources(&mut self, sink: &mut impl Sink) {
        if self.retry_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.retry(sink);
        }
        let mut space = poller::SPACE;
        loop {
            let ready = self.poller.ready(&mut space);
            let count = ready.len();
            ready.for_each(|(key, _)| match key.into() {
                Source::Dials => self.finish_dials(sink),
                Source::Listener(index) => self.accept_all(index, sink),
                Source::Link(index) => self.read_notes(index, sink),
            });
            if !self.rings.must_look_again(count) {
                return;
            }
        }
    }

    pub fn retry_later(&mut self) {
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_DELAY);
    }

    fn retry(&mut self, sink: &mut impl Sink) {
        for index in self.listeners.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.accept_all(index, sink);
        }
        for index in mem::take(&mut self.unread) {
            self.read_notes(index, sink);
        }
        let mut is_stuck = false;
        for (_, link) in &mut self.links {
            is_stuck |= matches!(link, Link::Connected(line) if line.has_unsent_notes())
                && link.line().is_some_and(Line::send_notes);
        }
        if is_stuck {
            self.retry_later();
        }
    }

    fn finish_dials(&mut self, sink: &mut impl Sink) {
        self.dialed.lower();
        for index in mem::take(&mut self.dialing) {
            let Link::Dialing(dial) = &mut self.links[index] else { continue };
            let Some(connected) = dial.take_outcome() else {
                self.dialing.push(index);
                continue;
            };
            self.links[index] = Link::Vacant;
            match connected
                .map_err(|error| unreached(&error))
                .and_then(|connection| Line::dialed(connection, &self.loans))
            {
                Ok(line) => self.follow(index, line, sink),
                Err(cause) => self.rings.fail(LinkId(index), cause),
            }
        }
    }

    fn accept_all(&mut self, listener: usize, sink: &mut impl Sink) {
        loop {
            match self.listeners[listener].try_accept() {
                Ok(None) => return,
                Ok(Some(connection)) => {
                    let index = self.add(Link::Vacant);
                    self.follow(
                        index,
                        Line::accepted(connection, PortId(listener), &self.loans),
                        sink,
                    );
                }
                Err(error) => {
                    tracing::warn!(%error, "will retry");
                    return self.retry_later();
                }
            }
        }
    }

    fn follow(&mut self, index: usize, line: Box<Line>, sink: &mut impl Sink) {
        let watched = self.poller.watch_edges(Source::Link(index), &line.connection);
        self.links[index] = Link::Connected(line);
        match watched {
            Ok(()) => self.read_notes(index, sink),
            Err(error) => self.end(index, local(error)),
        }
    }

    pub fn read_notes(&mut self, index: usize, sink: &mut impl Sink) {
        let (id, Some(line)) = (LinkId(index), self.links.get_mut(index).and_then(Link::line))
        else {
            return;
        };
        let outcome = line.read_notes(|news| match news {
            News::Opened(channel, port) => {
                self.rings.open(id, *channel);
                port.into_iter().for_each(|port| sink.accepted(id, port));
            }
            News::BulkRoom => {
                self.awaiting_bulk.retain(|other| *other != index);
                sink.writable(id);
            }
        });
        self.rings.hear_bell(id);
        if line.has_unsent_notes() {
            self.retry_later();
        }
        match outcome {
            // They make no new edge.
            Ok(true) if !self.unread.contains(&index) => {
                self.unread.push(index);
                self.retry_later();
            }
            Ok(_) => {}
            Err(cause) => self.end(index, cause),
        }
    }

    fn end(&mut self, index: usize, cause: selvedge_engine::Cause) {
        if self.links[index].line().is_some_and(|line| line.arriving_at().is_some()) {
            tracing::debug!(%cause, "a connection failed");
            self.close(LinkId(index));
        } else {
            self.rings.fail(LinkId(index), cause);
        }
    }

    #[cold]
    pub fn report_deaths(&mut self, sink: &mut impl Sink) {
        let deaths = self.rings.take_deaths();
        self.serve_sources(sink);
        self.with_rings(|rings, lines| rings.report_deaths(deaths, sink, lines));
    }

    pub fn fail(&mut self, LinkId(index): LinkId, error: crate::Error) -> bool {
        self.rings.fail(LinkId(index), cause(error));
        false
    }
}
