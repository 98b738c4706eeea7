//! Messages that matched a receive which was then dropped. A match can't be undone, so the ledger
//! gives them to other receives itself.

use super::{BATCH, Ledger, Op, OpId, Stage};
use crate::{Buffer, Completion, Error, Filter};

/// Whether the entry tells of a message, even a lost one, and not only of its receive's end.
fn tells_of_a_message(entry: &Completion, filter: Option<Filter>) -> bool {
    match entry.error() {
        None | Some(Error::Truncated { .. }) => true,
        // A receive that names the dead peer will learn of it anyway.
        Some(Error::PeerGone { .. }) => {
            let names_sender = entry.peer().is_some() || entry.unknown_sender().is_some();
            names_sender && filter.is_some_and(|filter| filter.source.is_none())
        }
        Some(_) => false,
    }
}

impl Ledger {
    fn admits(&self, filter: &Filter, message: &Completion) -> bool {
        // The sender may have been inserted since its message came.
        let inserted = filter.source.filter(|source| {
            message.unknown_sender().is_some_and(|stranger| {
                self.endpoint.peers().lookup(*source).is_ok_and(|address| address == *stranger)
            })
        });
        filter.admits(message.label(), message.peer().or(inserted))
    }

    /// The oldest stray that a new receive can take. Until a message has all arrived, its tag and
    /// sender are unknown, so only a receive with the same filter is sure to want it. If that admits
    /// many senders it does not wait, since this one may have stalled.
    pub(super) fn stray_for(&mut self, filter: &Filter) -> Option<OpId> {
        self.catch_up_with_strays();
        // While the inbox holds the queue back, no other message could be had either.
        let waits = filter.source.is_some() || self.is_connection || self.inbox.holds_back();
        self.strays.iter().copied().find(|id| {
            self.ops.get(id).is_some_and(|op| match &op.stage {
                Stage::Done(message) => self.admits(filter, message),
                _ => waits && op.filter == Some(*filter),
            })
        })
    }

    /// Reads the entries that strays may already have, so that no message that is here is overtaken.
    fn catch_up_with_strays(&mut self) {
        // The queue holds no more than this, and peers that refill it must not keep us here.
        for _ in 0..=self.ops.len().saturating_add(self.inbox.size) / BATCH {
            let is_unfinished = |id| self.ops.get(id).is_some_and(|op| op.entry().is_none());
            let may_gain = self.strays.iter().any(is_unfinished) && !self.inbox.holds_back();
            if !may_gain || self.read_queue() != Ok(true) {
                break;
            }
        }
    }

    pub(super) fn adopt(&mut self, stray: OpId, own_buffer: Option<Buffer>) {
        self.strays.remove(&stray);
        if let Some(op) = self.ops.get_mut(&stray) {
            (op.abandoned, op.own_buffer) = (false, own_buffer);
        }
    }

    /// Gives a finished stray to a receive that already waits, or else keeps it for a later one.
    pub(super) fn rehome(&mut self, stray: OpId) {
        let Some(op) = self.ops.get(&stray) else { return };
        let heir = match op.entry().filter(|entry| tells_of_a_message(entry, op.filter)) {
            Some(message) => match self.recall_receive_for(message) {
                None => return,
                heir => heir,
            },
            None => None,
        };
        self.strays.remove(&stray);
        if let Some(Op { stage: Stage::Done(message), .. }) = self.ops.remove(&stray)
            && let Some(heir) = heir
        {
            self.hand_over(message, heir);
        }
    }

    /// Finds the oldest unmatched receive that wants the message, and keeps it from matching.
    fn recall_receive_for(&self, message: &Completion) -> Option<OpId> {
        let mut wanting = self.ops.iter().filter(|(_, op)| {
            !op.abandoned && op.filter.is_some_and(|filter| self.admits(&filter, message))
        });
        wanting.find_map(|(id, op)| match op.stage {
            Stage::AwaitingRoom(_) => Some(*id),
            Stage::Posted if self.endpoint.cancel(*id) == Ok(true) => Some(*id),
            _ => None,
        })
    }

    fn hand_over(&mut self, message: Completion, heir: OpId) {
        let Some(op) = self.ops.get_mut(&heir) else { return };
        // A posted heir goes on when the entry of its cancellation brings its buffer back.
        if let Stage::AwaitingRoom(request) =
            std::mem::replace(&mut op.stage, Stage::Recalled(message))
        {
            self.lines.remove(&(request.line(), heir));
            self.finish(heir, super::failure(Error::Cancelled, request.into_buffer()));
        }
    }
}
