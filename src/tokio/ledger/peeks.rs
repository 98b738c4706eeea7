//! Peeks, which must see the messages of dropped receives too.

use std::mem;

use super::outcome::Outcome;
use super::{Ledger, Stage};
use crate::tokio::request::{Line, failure};
use crate::{Claim, Completion, CompletionKind, Error, Peek, Result};

impl Ledger {
    /// Describes the oldest message that a receive with this filter would take now.
    pub fn peek(&mut self, peek: Peek) -> Result<Option<Completion>> {
        let Some(place) = self.find_stray(&peek.filter) else {
            return self.endpoint.peek(peek.passive());
        };
        let Outcome { entry, turn, .. } = &self.strays[place];
        let found = Completion::new(CompletionKind::Peek, peek.context, entry.len(), None);
        let found =
            found.with_label(entry.label()).with_peer(entry.peer()).with_stranger(entry.stranger());
        if !peek.claim {
            return Ok(Some(found));
        }
        // The endpoint counts its own claims up from 0.
        let claim = Claim::new(u64::MAX - 1 - turn);
        self.claimed.extend(self.strays.remove(place).map(|stray| (claim, stray)));
        Ok(Some(found.with_claim(claim)))
    }

    pub(super) fn take_claimed(&mut self, claim: Claim) -> Option<Outcome> {
        self.claimed.extract_if(.., |(other, _)| *other == claim).next().map(|(_, stray)| stray)
    }

    pub fn discard_claimed(&mut self, claim: Claim) -> Result<()> {
        let Some(mut stray) = self.take_claimed(claim) else { return self.endpoint.discard(claim) };
        self.deferred.buffers.extend(stray.entry.take_buffer());
        Ok(())
    }

    /// Cancels the standing peeks, so that they look again.
    pub(super) fn renew_peeks(&mut self) {
        for id in self.peeks.clone() {
            let Some(op) = self.ops.get_mut(&id) else { continue };
            if let Stage::AwaitingRoom(_) = op.stage {
                drop(mem::replace(&mut op.stage, Stage::Posted));
                self.lines.remove(&(Line::Receives, id));
                self.finish(id, failure(Error::Cancelled, None));
            } else {
                let _ = self.endpoint.cancel(id);
            }
        }
    }
}
