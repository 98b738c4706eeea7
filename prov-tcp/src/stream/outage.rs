//! Tells a broken connection from a peer's end, and connects again.
//!
//! The dialer calls again, and the engine resumes on the new connection. An acceptor waits for that. If it can, it
//! calls too, but only to learn quickly of a death.

use std::io::{self, ErrorKind};
use std::time::Instant;

use selvedge_engine::cause::ENDED;
use selvedge_engine::{Cause, CauseKind, LinkId, Sink};

use super::TcpTransport;
use crate::inflow::Inflow;
use crate::link::{Call, Origin, Outage, Phase, cause};
use crate::outflow::{Holdup, Outflow};

/// Most likely a death, but a firewall can do the same.
const REFUSED: Cause = Cause::fixed(
    CauseKind::Unreachable,
    "the connection was reset and a new one refused, as when a process ends",
);

impl TcpTransport {
    /// Why a link ends that could not be resumed.
    pub(super) fn not_resumed(&self) -> Cause {
        let limit = self.settings.timeout;
        Cause::new(
            CauseKind::Unreachable,
            format_args!(
                "the connection broke, and was not made again within {limit:?} (SELVEDGE_TCP_TIMEOUT_MS)"
            ),
        )
    }

    /// A connection that was up has given its last byte.
    pub(super) fn handle_break(&mut self, index: usize, error: &io::Error, sink: &mut impl Sink) {
        use ErrorKind::{
            BrokenPipe, ConnectionAborted, ConnectionReset, NotConnected, UnexpectedEof,
        };
        let link = &self.links[index];
        let to = match link.origin {
            Origin::Dialed(call) => Some((call.to, call.from, call.source)),
            Origin::Accepted(_) => link.path.callback.map(|to| (to, None, None)),
        };
        let has_ended = match error.kind() {
            _ if link.inflow.has_farewell => true,
            // A write fails like this only after a FIN.
            UnexpectedEof | BrokenPipe => link.path.is_direct && !link.is_probing(),
            // With nobody to ask, a reset from within this host is far more likely a death.
            ConnectionReset => to.is_none() && link.path.is_local,
            ConnectionAborted | NotConnected => false,
            _ => return self.end(index, cause(error, &self.settings), sink),
        };
        if has_ended {
            return self.end(index, ENDED, sink);
        }
        let now = Instant::now();
        if link.is_hung_up || link.outage.is_some_and(|outage| outage.until <= now) {
            return self.end(index, self.not_resumed(), sink);
        }
        self.report_settled(sink);
        self.unflushed.retain(|other| *other != index);
        let link = &mut self.links[index];
        (link.inflow, link.outflow, link.holdup, link.is_unflushed) =
            (Inflow::default(), Outflow::default(), Holdup::None, false);
        let restarts = if let (Origin::Dialed(call), Some(_)) = (link.origin, link.outage) {
            call.restarts
        } else {
            0
        };
        link.outage.get_or_insert(Outage {
            until: now + self.settings.timeout,
            is_probing: matches!(link.origin, Origin::Accepted(_)),
        });
        sink.interrupted(LinkId(index));
        match to {
            Some((to, from, source)) => self.pause(
                index,
                Call { to, from, source, deadline: now + self.settings.answer_timeout, restarts },
            ),
            None => {
                link.phase = Phase::Forsaken;
                self.forget(&self.links[index].socket);
                self.set_timer(index, Some(self.settings.timeout));
            }
        }
    }

    /// A handshake has failed. After a break, that may only mean that the path is not back yet.
    pub(super) fn handle_failed_call(&mut self, index: usize, cause: Cause, sink: &mut impl Sink) {
        let link = &self.links[index];
        let (Some(outage), Origin::Dialed(call)) = (link.outage, link.origin) else {
            return self.end(index, cause, sink);
        };
        match cause.kind() {
            CauseKind::Absent if link.path.is_local => self.end(index, ENDED, sink),
            CauseKind::Absent if link.path.is_direct => self.end(index, REFUSED, sink),
            CauseKind::Denied | CauseKind::Incompatible => self.end(index, cause, sink),
            _ if link.is_hung_up || outage.until <= Instant::now() => {
                self.end(index, self.not_resumed(), sink)
            }
            _ => self.pause(index, call),
        }
    }
}
