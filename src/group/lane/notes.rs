//! What members tell each other outside their calls, by which a failure spreads.

use std::time::Duration;

use selvedge_core::{Cause, CauseKind, Completion, Error, Message, Receive, Result};

use super::{Lane, NEXT_NOTE, Sleeper, UNAWAITED};
use crate::group::butterfly;
use crate::group::call::{Call, Step, Tag};

/// How long a failing member tries to tell others why.
const FAREWELL: Duration = Duration::from_millis(200);
const LONGEST_NOTE: usize = 1024;
const GONE: Cause = Cause::fixed(CauseKind::Ended, "it died, failed or left its group");

/// Each is about the call that its sender was in, which may lie ahead of this member's.
#[derive(Default)]
pub(super) struct Notes {
    /// The first call that is known to have failed, and why.
    failure: Option<(u64, Error)>,
    /// The last call in which rank 0 said that it waits for a fan-in.
    fan_in: Option<u64>,
}

impl<S: Sleeper> Lane<S> {
    pub(super) fn await_note(&self) -> Result<()> {
        let any_note = Receive::new(vec![0; LONGEST_NOTE])
            .tag(Tag::join(self.id, 0, Step::Abort))
            .ignore(Tag::RANK | Tag::STEP & !Tag::NOTE);
        Ok(self.endpoint.recv(any_note.context(NEXT_NOTE))?)
    }

    pub(super) fn take_note(&mut self, note: &Completion) {
        let (call, text) = (note.data().unwrap_or_default(), String::from_utf8_lossy(note.bytes()));
        let error = match (Step::of(note), self.addresses.get(Tag::rank_of(note))) {
            (Some(Step::Abort), Some(sender)) => {
                Error::peer_gone(text.parse().unwrap_or_else(|_| sender.clone()), GONE)
            }
            (Some(Step::Dispute), _) => Error::invalid(text.into_owned()),
            (Some(Step::Timeout), _) => Error::TimedOut(text.into_owned().into()),
            (Some(Step::Reminder), _) => return self.notes.fan_in = Some(call),
            _ => return,
        };
        if self.notes.failure.as_ref().is_none_or(|(first, _)| call < *first) {
            self.notes.failure = Some((call, error));
        }
    }

    /// Fails if the notes so far show that the call in progress can't succeed.
    pub(super) fn heed_notes(&self) -> Result<()> {
        match &self.notes.failure {
            Some((call, error)) if *call <= self.calls_made => Err(error.clone()),
            _ if self.notes.fan_in == Some(self.calls_made) && self.call.step != Step::FanIn => {
                Err(self.disagreement(0, Call::plain(Step::FanIn)))
            }
            _ => Ok(()),
        }
    }

    /// Sends a note. If that fails the member has gone, which shows when it is needed.
    pub(super) fn tell(&self, rank: usize, step: Step, text: &[u8]) {
        if !self.left.contains(&self.peers[rank]) {
            let note = Message::new(text.to_vec()).tag(Tag::join(self.id, self.rank, step));
            let note = note.data(self.calls_made).to(self.peers[rank]).context(UNAWAITED);
            let _ = self.endpoint.send(note);
        }
    }

    /// Why `rank` has gone: what was said as it left, or else its own end, as `seen`.
    pub(super) fn blame(&mut self, rank: usize, seen: Option<&Error>) -> Error {
        while self
            .queue
            .wait(&mut self.entries, usize::MAX, Some(Duration::ZERO))
            .is_ok_and(|count| count > 0)
            && self.sift().is_ok()
        {}
        // The call is over, and forming may go on without them.
        self.entries.clear();
        match (&self.notes.failure, seen) {
            (Some((_, error)), _) => error.clone(),
            (None, Some(Error::PeerGone { cause, .. })) => {
                Error::peer_gone(self.addresses[rank].clone(), cause.clone())
            }
            (None, _) => Error::peer_gone(self.addresses[rank].clone(), GONE),
        }
    }

    /// Tells those who may wait on this member why it fails, and closes.
    pub(super) fn give_up(&mut self, error: &Error) {
        let (step, text) = match error {
            Error::Invalid(text) => (Step::Dispute, &**text),
            Error::TimedOut(text) => (Step::Timeout, &**text),
            Error::PeerGone { address, .. } => (Step::Abort, address.as_str()),
            _ => {
                let own = self.addresses.get(self.rank).unwrap_or(self.endpoint.address());
                (Step::Abort, own.as_str())
            }
        };
        // Rank 0 tells everyone, since a partner who is in no call passes nothing on.
        let direct = 0..if self.rank == 0 || self.is_direct { self.size() } else { 1 };
        let partners = butterfly::rounds(self.rank, self.size()).map(|round| round.partner);
        let mut ranks: Vec<_> = partners.chain(direct).collect();
        ranks.sort_unstable();
        ranks.dedup();
        for rank in ranks.into_iter().filter(|rank| *rank != self.rank && *rank < self.size()) {
            self.tell(rank, step, text.as_bytes());
        }
        let _ = self.endpoint.close(FAREWELL);
        self.failure = Some(error.clone());
    }
}
