//! Takes connections from the first call to the end of their handshake.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use rustix::process::{Resource, geteuid, getrlimit};
use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_engine::cause::local;
use selvedge_engine::{LinkId, PortId, Sink};
use socket2::{SockAddr, Socket};

use super::TcpTransport;
use super::service::Source;
use crate::handshake::{Progress, denied};
use crate::link::{Call, Link, Origin, Phase};
use crate::owner::user_at;
use crate::place::local_place;

const RETRY_DELAY: Duration = Duration::from_millis(10);
/// How long a caller keeps its place while others wait for one.
const GRACE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Callers that have proved nothing must leave most fds to the peers and the program.
pub(super) fn most_callers() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).clamp(1, 256) as usize
}

impl TcpTransport {
    pub(super) fn accept_all(&mut self, listener: usize, sink: &mut impl Sink) {
        while self.make_room_for_a_caller(sink) {
            let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
            let accepted = match self.listeners[listener].accept4(flags) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                accepted => accepted.os("accept a peer"),
            };
            if accepted.as_ref().is_ok_and(|(socket, far)| !self.admits(listener, socket, far)) {
                tracing::warn!(
                    "turned away a caller that is not known to be this user's; see SELVEDGE_TCP_KEY"
                );
                continue;
            }
            let origin = Origin::Accepted(PortId(listener));
            let link = accepted.and_then(|(socket, far)| {
                let far = far.as_socket().unwrap_or((self.settings.ip, 0).into());
                Link::new(Uninherited::new(socket), (origin, far), &self.settings)
            });
            match link.and_then(|link| self.add(link, self.settings.timeout)) {
                Ok(index) => {
                    self.callers.push_back((index, Instant::now()));
                    self.greet(index, sink);
                }
                Err(error) => {
                    tracing::warn!(%error, "will retry");
                    break;
                }
            }
        }
        // The rest wait in the kernel's backlog, where they cost no fd.
        let source = Source::Listener(listener);
        self.timers.retain(|(_, other)| *other != source);
        self.timers.insert((Instant::now() + RETRY_DELAY, source));
    }

    fn admits(&self, listener: usize, socket: &Socket, far: &SockAddr) -> bool {
        let is_private = self.settings.is_private
            && local_place(&self.listeners[listener]).is_none_or(|place| place.ip().is_loopback());
        !is_private
            || far.as_socket().zip(local_place(socket)).and_then(|(far, near)| user_at(far, near))
                == Some(geteuid().as_raw())
    }

    /// Returns whether there is room.
    fn make_room_for_a_caller(&mut self, sink: &mut impl Sink) -> bool {
        if self.callers.len() > self.most_callers
            && let Some(&(oldest, came)) = self.callers.front()
            && came.elapsed() >= GRACE
        {
            self.time_out(oldest, sink);
        }
        self.callers.len() <= self.most_callers
    }

    /// Takes a link's handshake as far as it can go now.
    pub(super) fn greet(&mut self, index: usize, sink: &mut impl Sink) {
        let progress = self.links[index].listen(&self.settings);
        if self.is_reflected(index) {
            return self.end(index, denied("it relayed this domain's own greeting"), sink);
        }
        let link = &mut self.links[index];
        link.speak();
        match (progress, link.origin) {
            (Err(cause), _) => return self.handle_failed_call(index, cause, sink),
            (Ok(Progress::StartAgain), Origin::Dialed(call)) => return self.pause(index, call),
            (Ok(Progress::Done), origin) => {
                link.come_up();
                // A peer that lives now has to call, and this link is closed once it has.
                let patience = link.is_probing().then_some(self.settings.timeout);
                self.latest = index;
                self.set_timer(index, patience);
                self.callers.retain(|(other, _)| *other != index);
                match origin {
                    Origin::Accepted(port) => sink.accepted(LinkId(index), port),
                    Origin::Dialed(_) => sink.writable(LinkId(index)),
                }
            }
            _ => {}
        }
        self.rewatch(index);
    }

    /// Whether a dialer's proof would admit its listener to this very domain. The acceptor can't
    /// tell: by the time that the proof is replayed to it, the dialer may be gone.
    fn is_reflected(&self, index: usize) -> bool {
        let link = &self.links[index];
        self.settings.key.is_some()
            && matches!(link.origin, Origin::Dialed(_))
            && self.callers.iter().any(|(caller, _)| link.is_relayed_from(&self.links[*caller]))
    }

    /// Makes a dialer wait before it calls again, twice as long each time.
    pub(super) fn pause(&mut self, index: usize, mut call: Call) {
        let now = Instant::now();
        // This side was busy all that time, so the peer has yet to have its chance.
        if call.restarts == 0 && call.deadline <= now {
            call.deadline = now + self.settings.answer_timeout;
        }
        let pause = Duration::from_millis(2u64.saturating_pow(call.restarts)).min(LONGEST_PAUSE);
        call.restarts += 1;
        self.forget(&self.links[index].socket);
        let link = &mut self.links[index];
        (link.phase, link.origin) = (Phase::Pausing, Origin::Dialed(call));
        self.set_timer(index, Some(pause.min(call.deadline.saturating_duration_since(now))));
    }

    pub(super) fn call_again(&mut self, index: usize, call: Call, sink: &mut impl Sink) {
        sink.retried(LinkId(index));
        let watch = |link: Link| {
            self.poller.watch(Source::Link(index), &link.socket, link.watched).map(|()| link)
        };
        match Link::dial(call, &self.settings).and_then(watch) {
            Ok(mut fresh) => {
                self.set_timer(index, None);
                (fresh.path, fresh.outage) = (self.links[index].path, self.links[index].outage);
                self.links[index] = fresh;
                let left = call.deadline.saturating_duration_since(Instant::now());
                self.set_timer(index, Some(left));
            }
            Err(error) => self.handle_failed_call(index, local(error), sink),
        }
    }
}
