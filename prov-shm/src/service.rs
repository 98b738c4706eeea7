//! What needs system calls: connections, bells and deaths.

use std::mem::{self};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use selvedge_core::Error;
use selvedge_core::provider::OsContext;
use selvedge_engine::cause::ENDED;
use selvedge_engine::poller::{self, Key};
use selvedge_engine::{LinkId, PortId, Sink, Transport};

use crate::link::{Link, Phase, Setback};
use crate::transport::ShmTransport;

const RETRY_DELAY: Duration = Duration::from_millis(10);

/// An fd in the epoll set, with the index of its door or link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Door(usize),
    Socket(usize),
    Process(usize),
}

impl From<Source> for Key {
    fn from(source: Source) -> Self {
        match source {
            Source::Door(index) => Key(0, index),
            Source::Socket(index) => Key(1, index),
            Source::Process(index) => Key(2, index),
        }
    }
}

impl From<Key> for Source {
    fn from(Key(kind, index): Key) -> Self {
        match kind {
            0 => Self::Door(index),
            1 => Self::Socket(index),
            _ => Self::Process(index),
        }
    }
}

impl ShmTransport {
    /// Serves every fd that is ready, and returns whether any was.
    pub fn serve_ready(&mut self, sink: &mut impl Sink) -> bool {
        let (mut space, mut found) = (poller::SPACE, false);
        loop {
            let ready = self.poller.ready(&mut space);
            let count = ready.len();
            ready.for_each(|(key, _)| self.serve(key.into(), sink));
            found |= count > 0;
            if !self.rings.must_look_again(count) {
                return found;
            }
        }
    }

    /// Whether it is time to try again what was set back.
    pub fn is_retry_due(&self) -> bool {
        self.retry_at.is_some_and(|at| at <= Instant::now())
    }

    /// A link may open here, so a look must follow.
    pub fn serve_retries(&mut self, sink: &mut impl Sink) {
        self.retry_at = None;
        mem::take(&mut self.retries).into_iter().for_each(|source| self.serve(source, sink));
    }

    fn serve(&mut self, source: Source, sink: &mut impl Sink) {
        let index = match source {
            Source::Door(door) => return self.accept_all(door, sink),
            Source::Socket(index) | Source::Process(index) => index,
        };
        let Some(link) = self.links.get_mut(index) else { return };
        link.exited |= source == Source::Process(index);
        match link.phase {
            _ if self.rings.is_down(LinkId(index)) => {}
            Phase::Dialing { .. } => {
                sink.retried(LinkId(index));
                self.dial(index);
            }
            Phase::Arriving(port) => self.welcome(index, port, sink),
            Phase::Up => self.read_notes(index),
        }
    }

    fn retry_later(&mut self, source: Source, error: &Error) {
        tracing::warn!(%error, "will retry");
        self.come_back_to(source);
    }

    fn come_back_to(&mut self, source: Source) {
        if !self.retries.contains(&source) {
            self.retries.push(source);
        }
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_DELAY);
    }

    pub fn dial(&mut self, index: usize) {
        let link = &mut self.links[index];
        let dialed = link.dial(&self.settings);
        let watch = |channel| {
            self.poller.watch_edges(Source::Socket(index), &link.socket)?;
            Ok(channel)
        };
        match dialed.and_then(watch) {
            Ok(channel) => {
                self.rings.open(LinkId(index), channel);
                self.follow(index);
            }
            Err(Setback::Wait) => {}
            Err(Setback::Retry(error)) => self.retry_later(Source::Socket(index), &error),
            Err(Setback::Fatal(cause)) => self.rings.fail(LinkId(index), cause),
        }
    }

    fn accept_all(&mut self, door: usize, sink: &mut impl Sink) {
        loop {
            let accepted = match self.doors[door].accept() {
                Err(Errno::AGAIN) => return,
                accepted => accepted.os("accept a peer"),
            };
            let source = Source::Socket(self.links.vacant_key());
            match accepted
                .and_then(|socket| self.poller.watch_edges(source, &socket).map(|()| socket))
            {
                Ok(socket) => {
                    let index = self.add(Link::new(socket, Phase::Arriving(PortId(door))));
                    self.arriving.insert(index);
                    self.welcome(index, PortId(door), sink);
                }
                Err(error) => return self.retry_later(Source::Door(door), &error),
            }
        }
    }

    fn welcome(&mut self, index: usize, port: PortId, sink: &mut impl Sink) {
        match self.links[index].welcome(&self.settings) {
            Ok(channel) => {
                self.arriving.remove(&index);
                self.rings.open(LinkId(index), channel);
                sink.accepted(LinkId(index), port);
                self.read_notes(index);
            }
            Err(Setback::Wait) => {}
            Err(Setback::Retry(error)) => self.retry_later(Source::Socket(index), &error),
            Err(Setback::Fatal(cause)) => {
                tracing::debug!(%cause, "a connection failed");
                self.close(LinkId(index));
            }
        }
    }

    pub fn read_notes(&mut self, index: usize) {
        match self.links[index].read_notes(&self.bell) {
            // They make no new edge.
            Ok(true) => self.come_back_to(Source::Socket(index)),
            Ok(false) => {}
            Err(cause) => self.rings.fail(LinkId(index), cause),
        }
        self.follow(index);
    }

    /// Polls a link that is up, invites its peer to the regions, and watches that peer's process.
    fn follow(&mut self, index: usize) {
        self.rings.hear_bell(LinkId(index));
        let link = &mut self.links[index];
        self.regions.iter().for_each(|regions| regions.invite(link));
        if let (Some(pidfd), false) = (&link.pidfd, link.watching_pidfd) {
            link.watching_pidfd = self.poller.watch_edges(Source::Process(index), pidfd).is_ok();
        }
        if link.exited {
            self.rings.fail(LinkId(index), ENDED);
        }
    }

    #[cold]
    pub fn report_deaths(&mut self, sink: &mut impl Sink) {
        let deaths = self.rings.take_deaths();
        self.serve_retries(sink);
        self.serve_ready(sink);
        self.rings.report_deaths(deaths, sink, &mut self.links);
    }
}
