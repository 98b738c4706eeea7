//! What a bond needs of its members after news has come, and as time passes.

use std::mem;
use std::time::{Duration, Instant};

use super::Bond;
use super::note::{Join, Note, RailId};
use super::rail::{Rail, Stage};
use crate::auto::links::Connections;
use crate::auto::member::MemberLink;
use crate::transport::{Cause, CauseKind, Sink, Ticket, Transit, cause};

const STALLED: Cause = Cause::fixed(CauseKind::Unreachable, "its host fell silent on this rail");

impl Bond {
    pub(super) fn joining(&mut self, link: MemberLink, place: usize) -> Rail {
        self.latest_rail = RailId(self.latest_rail.0.wrapping_add(1).max(1));
        let mut rail = Rail::new(link, self.latest_rail, place, Stage::Joining);
        let (dialer, acceptor, address) = (self.dialer, self.acceptor, self.address.clone());
        rail.tell(Note::Join(Join { dialer, acceptor, rail: rail.id, address, place }));
        rail
    }

    /// Closes the rails that are lost. Their devices then let go of the moves that `in_doubt` is given.
    pub fn close_lost(&mut self, connections: &mut Connections, mut in_doubt: impl FnMut(Ticket)) {
        for rail in self.rails.extract_if(.., |rail| rail.stage == Stage::Lost) {
            // The member knows which its device never had, and reports them all itself.
            let transport = &mut connections.members[rail.link.member].transport;
            let is_revoked = rail.moves.is_empty() || transport.revoke(rail.link.link);
            connections.abort(rail.link);
            rail.moves.into_iter().filter(|_| !is_revoked).for_each(&mut in_doubt);
        }
        self.choose_primary();
    }

    /// Sends notes, and reports what follows from the news. `patience` is how long it may have no rail.
    pub fn tend(&mut self, connections: &mut Connections, patience: Duration, sink: &mut dyn Sink) {
        if self.is_down {
            return;
        }
        for rail in &mut self.rails {
            if rail.untold > 0 {
                let stripes = mem::take(&mut rail.untold);
                rail.tell(Note::Got(stripes));
            }
            rail.send_notes(&mut connections.members[rail.link.member]);
        }
        self.report_settled(sink);
        match self.fate(patience) {
            Some(cause) => self.end(cause, sink),
            None if self.primary.is_some() => self.report_writable(sink),
            None => {}
        }
    }

    /// Why the peer is gone, if it is.
    fn fate(&self, patience: Duration) -> Option<Cause> {
        if self.primary.is_some() {
            return None;
        }
        let Some(outage) = &self.outage else {
            return (self.rails.is_empty() || self.is_hung_up).then(|| self.best_failure());
        };
        let is_over =
            self.is_hung_up || self.rails.is_empty() && outage.since.elapsed() >= patience;
        let text = format_args!(
            "every rail broke, and none was back within {patience:?} (SELVEDGE_TCP_TIMEOUT_MS)"
        );
        // A firewall may refuse one rail while another is only waiting for a busy peer.
        let has_hope = self.rails.iter().any(|rail| self.places[rail.place].has_worked);
        let verdict = outage
            .verdict
            .clone()
            .filter(|cause| cause.kind() == CauseKind::Ended || self.is_hung_up || !has_hope);
        verdict.or_else(|| is_over.then(|| Cause::new(CauseKind::Unreachable, text)))
    }

    /// Of the reasons why no rail could be made, the one that tells most.
    fn best_failure(&self) -> Cause {
        let rank = |cause: &&Cause| match cause.kind() {
            CauseKind::Denied | CauseKind::Incompatible => 0,
            CauseKind::Absent => 1,
            CauseKind::Other => 3,
            _ => 2,
        };
        // That shm finds nobody says nothing of a peer on another host.
        let local = self.local_failure.iter().filter(|cause| cause.kind() != CauseKind::Absent);
        let all = local.chain(self.places.iter().filter_map(|place| place.failure.as_ref()));
        all.min_by_key(rank).cloned().unwrap_or(cause::ABSENT)
    }

    /// Whether it must be checked from now on.
    #[inline]
    pub fn needs_watching(&self) -> bool {
        !self.is_watched && !self.is_down && (self.has_choice() || self.outage.is_some())
    }

    /// Drops stalled rails, and calls those that are missing. Returns whether to check again, which an idle bond never needs.
    pub fn check(
        &mut self,
        connections: &mut Connections,
        route: usize,
        patience: Duration,
        now: Instant,
    ) -> bool {
        if self.is_down {
            return false;
        }
        let has_sent = mem::take(&mut self.has_sent);
        let is_busy = self.drop_stalled(connections) | has_sent;
        if is_busy {
            self.last_traffic = Some(now);
        }
        let is_stranded = self.primary.is_none() && self.outage.is_some();
        let is_recent = |since: Instant| now - since < patience;
        let may_call = match &self.outage {
            _ if self.is_hung_up => false,
            Some(outage) if is_stranded => is_recent(outage.since),
            // Each is tried once, as a first call by one provider is.
            _ if self.acceptor.is_none() => self.latest_rail == RailId::default(),
            _ => self.last_traffic.is_some_and(is_recent),
        };
        let mut misses_one = false;
        for index in (0..self.places.len()).filter(|_| may_call) {
            if self
                .rails
                .iter()
                .all(|rail| rail.place != index || rail.is_joined() && rail.was_stalled)
            {
                self.call(connections, route, index, now);
            }
            let place = &self.places[index];
            misses_one |= place.has_worked
                && place.caller.is_some()
                && self.joined().all(|rail| rail.place != index);
        }
        self.is_dirty |= self.primary.is_none();
        is_busy || is_stranded || misses_one
    }

    /// Returns whether frames are on their way on any rail.
    fn drop_stalled(&mut self, connections: &Connections) -> bool {
        let mut is_busy = false;
        for index in (0..self.rails.len())
            .filter(|_| self.has_choice() && self.acceptor.is_some())
            .collect::<Vec<_>>()
        {
            // The last rail is left to its own transport, which is more patient.
            let is_spare = self.joined().count() > 1
                || self.outage.as_ref().is_some_and(|outage| outage.verdict.is_some());
            let rail = &mut self.rails[index];
            let transit = connections.members[rail.link.member].transport.transit(rail.link.link);
            let is_stalled = transit == Transit::Stalled;
            is_busy |= transit != Transit::Clear && rail.is_joined();
            // One lost packet looks the same for a moment.
            let is_dead = mem::replace(&mut rail.was_stalled, is_stalled) && is_stalled;
            if is_dead && (rail.stage == Stage::Joining || rail.is_joined() && is_spare) {
                self.fail_rail(index, STALLED, false);
            }
        }
        is_busy
    }

    fn call(&mut self, connections: &mut Connections, route: usize, index: usize, now: Instant) {
        let place = &mut self.places[index];
        let Some((member, from)) = place.caller.filter(|_| place.is_due(now)) else { return };
        place.handle_called(now);
        self.is_dirty = true;
        match connections.connect(member, from, &place.address, route) {
            Ok(link) => {
                let rail = self.joining(link, index);
                self.rails.push(rail);
            }
            Err(error) => place.failure = Some(cause::local(error)),
        }
    }

    /// Has it end after the frames that are already here.
    pub fn hang_up(&mut self, connections: &mut Connections) {
        (self.is_hung_up, self.is_dirty) = (true, true);
        for rail in self.rails.iter().filter(|rail| rail.is_joined()) {
            connections.members[rail.link.member].transport.hang_up(rail.link.link);
        }
    }
}
