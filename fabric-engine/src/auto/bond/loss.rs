//! What follows the loss of a rail.
//!
//! Frames go on being delivered until the peer has answered. If it has ended instead, nothing that it got through is lost.

use std::time::Instant;

use super::note::{Note, RailId};
use super::order::{Generation, Position, Reorder};
use super::rail::{Rail, Stage};
use super::{Bond, MOST_RAILS};
use crate::auto::member::MemberLink;
use crate::transport::{Cause, CauseKind, Shape, Sink};
use crate::wire::{Role, Violation};

const RESET: Cause = Cause::fixed(CauseKind::Unreachable, "the connection was reset");
const DROPPED: Cause = Cause::fixed(CauseKind::Unreachable, "the peer found the connection broken");
/// Most likely a death, but a firewall can do the same.
const REFUSED: Cause = Cause::fixed(
    CauseKind::Unreachable,
    "the connection broke and a new one was refused, as when a process ends",
);

/// From a loss to the next generation.
pub(super) struct Outage {
    /// When the latest rail was lost.
    pub since: Instant,
    lost: Vec<RailId>,
    /// The oldest frame that had not settled on those.
    pub first_unsettled: Option<u64>,
    /// What showed that the peer has gone. That stands once no rail is left.
    pub verdict: Option<Cause>,
}

impl Bond {
    /// Marks a rail for closing. `is_verdict` says that the cause lies with the peer and not with the path.
    pub(super) fn fail_rail(&mut self, index: usize, cause: Cause, is_verdict: bool) {
        self.retire(index, Stage::Lost, cause.clone());
        if let Some(outage) = self.outage.as_mut().filter(|_| is_verdict)
            && outage.verdict.as_ref().is_none_or(|earlier| earlier.kind() != CauseKind::Ended)
        {
            outage.verdict = Some(cause);
        }
    }

    fn retire(&mut self, index: usize, stage: Stage, cause: Cause) {
        let rail = &mut self.rails[index];
        let (was_joined, id, unsettled) = (rail.is_joined(), rail.id, rail.first_unsettled());
        tracing::debug!(rail = %self.places[rail.place].address, %cause, "rail down");
        (rail.stage, self.places[rail.place].failure, self.is_dirty) = (stage, Some(cause), true);
        if was_joined {
            let outage = self.announce(id);
            outage.since = Instant::now();
            outage.first_unsettled = outage.first_unsettled.into_iter().chain(unsettled).min();
            self.choose_primary();
        }
    }

    pub(super) fn announce(&mut self, lost: RailId) -> &mut Outage {
        let outage = self.outage.get_or_insert_with(|| Outage {
            since: Instant::now(),
            lost: Vec::new(),
            first_unsettled: None,
            verdict: None,
        });
        if !outage.lost.contains(&lost) && outage.lost.len() < MOST_RAILS {
            outage.lost.push(lost);
            let others = self.rails.iter_mut().filter(|rail| rail.is_joined());
            others.for_each(|rail| rail.tell(Note::Lost(self.next_out.generation, lost)));
            self.is_dirty = true;
        }
        outage
    }

    /// Tells the peer of the losses so far, on a rail that has just joined.
    pub(super) fn repeat_losses(&mut self, index: usize) {
        for lost in self.outage.iter().flat_map(|outage| &outage.lost) {
            self.rails[index].tell(Note::Lost(self.next_out.generation, *lost));
        }
    }

    pub(super) fn handle_lost(
        &mut self,
        generation: Generation,
        lost: RailId,
        sink: &mut dyn Sink,
    ) -> Result<(), Violation> {
        self.follow(generation, sink)?;
        if let Some(index) = self.rails.iter().position(|rail| {
            rail.id == lost && matches!(rail.stage, Stage::Joining | Stage::Joined)
        }) {
            self.fail_rail(index, DROPPED, false);
        }
        match self.role {
            _ if generation < self.next_out.generation => {}
            Role::Dialer => self.restart(Generation(generation.0 + 1), sink),
            Role::Acceptor => _ = self.announce(lost),
        }
        Ok(())
    }

    /// The acceptor learns of each generation from the first note that names it.
    pub(super) fn follow(
        &mut self,
        generation: Generation,
        sink: &mut dyn Sink,
    ) -> Result<(), Violation> {
        match self.role {
            _ if generation <= self.next_out.generation => {}
            Role::Dialer => return Err("a generation that never began"),
            Role::Acceptor => self.restart(generation, sink),
        }
        Ok(())
    }

    fn restart(&mut self, generation: Generation, sink: &mut dyn Sink) {
        (self.next_out, self.order) = (Position { generation, frame: 0 }, Reorder::new(generation));
        (self.outage, self.settled, self.is_dirty) = (None, 0, true);
        for rail in &mut self.rails {
            rail.disown_frames();
            if rail.stage == Stage::Probing {
                rail.stage = Stage::Lost;
            }
        }
        sink.interrupted(self.link);
    }

    /// The rail's own transport calls again, which shows soonest whether the peer has gone.
    pub fn handle_interrupted(&mut self, link: MemberLink) {
        let Some(index) =
            self.index_of(link).filter(|index| self.rails[*index].stage != Stage::Lost)
        else {
            return;
        };
        self.retire(index, Stage::Probing, RESET);
        let Rail { id, place, .. } = self.rails[index];
        self.rails[index] = match self.role {
            Role::Dialer => self.joining(link, place),
            Role::Acceptor => Rail::new(link, id, place, Stage::Probing),
        };
        self.rails[index].is_recalling = true;
    }

    pub fn handle_writable(&mut self, link: MemberLink) {
        self.is_dirty = true;
        // So the peer lives, and it is for the peer to call.
        if let Some(index) =
            self.index_of(link).filter(|index| self.rails[*index].stage == Stage::Probing)
        {
            self.rails[index].stage = Stage::Lost;
        }
    }

    /// `shape` is that of the rail's transport. One that resumes can tell a peer's end from a broken connection.
    pub fn handle_down(&mut self, link: MemberLink, shape: Shape, cause: Cause) {
        let Some(index) =
            self.index_of(link).filter(|index| self.rails[*index].stage != Stage::Lost)
        else {
            return;
        };
        let rail = &self.rails[index];
        let (cause, is_verdict) = match cause.kind() {
            _ if !self.places[rail.place].has_worked => (cause, false),
            CauseKind::Absent => (REFUSED, true),
            CauseKind::Denied | CauseKind::Incompatible | CauseKind::Faulty => (cause, true),
            CauseKind::Ended if shape.resumes => (cause, true),
            _ => (cause, rail.is_recalling || self.is_hung_up || !self.has_choice()),
        };
        self.fail_rail(index, cause, is_verdict);
    }

    pub(super) fn end(&mut self, cause: Cause, sink: &mut dyn Sink) {
        if !std::mem::replace(&mut self.is_down, true) {
            self.primary = None;
            sink.down(self.link, cause);
        }
    }
}
