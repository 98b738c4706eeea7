//! Messages that a receive took before it was dropped. The endpoint can't take those back, so the
//! ledger gives them to other receives itself, ahead of any later message.

use std::mem;

use selvedge_core::Identity;

use super::outcome::{Kind, Outcome};
use super::{Ledger, Op, OpId, Owner, Stage};
use crate::tokio::request::failure;
use crate::tokio::terms::relabel;
use crate::{Buffer, Completion, Error, Filter, PeerId};

impl Ledger {
    pub(super) fn admits(&self, filter: &Filter, message: &Completion) -> bool {
        // The sender may have been inserted since its message came.
        let inserted = filter.source.filter(|source| {
            message.stranger().is_some_and(|stranger| self.stands_for(*source, &stranger))
        });
        filter.admits(message.label(), message.peer().or(inserted))
    }

    fn stands_for(&self, id: PeerId, stranger: &Identity) -> bool {
        let peers = self.endpoint.peers();
        let has_its_address = peers.lookup(id).map(|address| address == *stranger.address());
        if !id.is_transient() {
            return has_its_address == Ok(true);
        }
        // An id from `insert_sender` is for one holder of an address, which may have left.
        has_its_address != Ok(false) && peers.insert_stranger(stranger) == Ok(id)
    }

    /// The dropped receives whose messages are still to come, oldest first.
    fn unsettled(&self) -> impl Iterator<Item = (OpId, super::Wanted)> {
        self.unsettled.iter().filter_map(|id| Some((*id, self.ops.get(id)?.wanted?)))
    }

    /// The message that a dropped receive waits for, if its sender is one of several.
    fn arriving(&self, dropped: OpId) -> Option<Completion> {
        self.endpoint
            .arriving(dropped)
            .ok()?
            .filter(|message| message.peer().is_some() || message.unknown_sender().is_some())
    }

    /// Whether a message may be from the sender of one that is `arriving`.
    fn may_share_sender(&self, message: &Completion, arriving: &Completion) -> bool {
        match (message.peer(), message.stranger(), arriving.stranger()) {
            // A sender that was removed is a stranger now, or has another id.
            (Some(id), ..) => {
                arriving.peer() == Some(id)
                    || !id.is_transient() && self.endpoint.peers().lookup(id).is_err()
            }
            (None, Some(one), Some(other)) => one == other,
            (None, Some(one), None) => arriving.peer().is_some_and(|id| self.stands_for(id, &one)),
            (None, None, _) => true,
        }
    }

    /// Whether a dropped receive may yet bring a message that was sent before this one. The endpoint keeps that order
    /// only among pooled receives.
    pub(super) fn must_wait(&self, outcome: &Outcome) -> bool {
        self.unsettled().any(|(id, wanted)| {
            id < outcome.op
                && !(wanted.is_pooled() && outcome.is_pooled())
                && outcome.is_message()
                && self.admits(&wanted.filter, &outcome.entry)
                && self
                    .arriving(id)
                    .is_none_or(|earlier| self.may_share_sender(&outcome.entry, &earlier))
        })
    }

    /// Reads as far as the entries of the pooled receives that were too late to cancel. A new receive
    /// would otherwise take the message after theirs, for which it might be too short.
    pub(super) fn catch_up(&mut self) {
        while self.unsettled().any(|(_, wanted)| matches!(wanted.kind, Kind::Pooled | Kind::Multi))
            && !self.inbox.holds_back()
            && self.read_queue() == Ok(true)
        {}
    }

    /// Takes the first stray that passes `filter`, and need not wait.
    pub(super) fn take_stray(&mut self, filter: &Filter) -> Option<Outcome> {
        self.strays.remove(self.find_stray(filter)?)
    }

    pub(super) fn find_stray(&self, filter: &Filter) -> Option<usize> {
        self.strays
            .iter()
            .position(|stray| self.admits(filter, &stray.entry) && !self.must_wait(stray))
    }

    /// Lets a new receive carry on a dropped one with the same filter, unless a stray or another
    /// receive comes first, or it could be serving other senders.
    pub(super) fn resumable(&self, filter: &Filter) -> Option<OpId> {
        let (id, _) = self.unsettled().find(|(_, wanted)| {
            wanted.filter == *filter && matches!(wanted.kind, Kind::Single | Kind::Pooled)
        })?;
        let comes_first = |stray: &Outcome| stray.op < id && self.admits(filter, &stray.entry);
        let has_choice = filter.source.is_none() && self.arriving(id).is_some();
        (!has_choice && !self.strays.iter().any(comes_first) && !self.may_have_heir(id))
            .then_some(id)
    }

    /// Whether a receive that came after a dropped one may be due its message.
    fn may_have_heir(&self, dropped: OpId) -> bool {
        let message = self.endpoint.arriving(dropped).ok().flatten();
        let futures = self.ops.iter().filter(|(id, _)| **id >= dropped).map(|(_, op)| op);
        let futures = futures.filter(|op| matches!(op.owner, Owner::Future(_)));
        let feeds = self.feeds.values().map(|feed| feed.filter);
        (futures.filter_map(|op| Some(op.wanted?.filter)).chain(feeds))
            .any(|filter| message.as_ref().is_none_or(|message| self.admits(&filter, message)))
    }

    /// A dropped receive has ended, or has an owner again.
    pub(super) fn settle(&mut self, id: OpId) {
        if self.unsettled.remove(&id) {
            let finished = self.ops.values_mut().filter(|op| matches!(op.stage, Stage::Done(_)));
            self.deferred.wakers.extend(finished.filter_map(Op::take_waker));
            self.deferred.wakers.extend(self.feeds.values_mut().filter_map(|f| f.waker.take()));
        }
    }

    /// Gives a message to the oldest receive or feed that wants it, or else keeps it for a later one.
    /// A receive that has a later message takes this instead, and passes its own on.
    pub(super) fn rehome(&mut self, mut message: Outcome) {
        let mut first = 0;
        while message.is_message() {
            let feed = self.feed_for(&message);
            let Some((heir, is_cancelled)) =
                self.recall_receive_for(&message, first, feed.unwrap_or(OpId::MAX))
            else {
                let Some(feed) = feed.map(|id| self.feed(id)) else {
                    message.insert_in(&mut self.strays);
                    return self.renew_peeks();
                };
                message.insert_in(&mut feed.ready);
                let waker = feed.waker.take();
                return self.deferred.wakers.extend(waker);
            };
            let Some(displaced) = self.hand_over(message, heir, is_cancelled) else { return };
            (message, first) = (displaced, heir + 1);
        }
        self.deferred.buffers.extend(message.entry.take_buffer());
    }

    fn feed_for(&self, message: &Outcome) -> Option<OpId> {
        self.feeds.iter().find_map(|(id, feed)| {
            let has_later = feed.ready.back().is_some_and(|last| message.precedes(last));
            let has_room = has_later || feed.unfinished > 0;
            (has_room && self.admits(&feed.filter, &message.entry)).then_some(*id)
        })
    }

    /// Finds the first future in `first..end` that is to have the message, and keeps it from matching.
    /// Also returns whether that cancelled its post.
    fn recall_receive_for(
        &self,
        message: &Outcome,
        first: OpId,
        end: OpId,
    ) -> Option<(OpId, bool)> {
        let may_take_it = |id, op: &Op| {
            (first..end).contains(&id)
                && matches!(op.owner, Owner::Future(_))
                && op.wanted.is_some_and(|wanted| {
                    wanted.kind != Kind::Claimed && self.admits(&wanted.filter, &message.entry)
                })
        };
        self.ops_where(may_take_it).iter().find_map(|id| {
            let (op, wanted) = (&self.ops[id], self.ops[id].wanted?);
            let takes_it = match &op.stage {
                Stage::AwaitingRoom(_) => true,
                Stage::Posted if self.endpoint.cancel(*id) == Ok(true) => return Some((*id, true)),
                // It has a message whose entry is still to come.
                Stage::Posted => *id > message.op || wanted.is_pooled() && message.is_pooled(),
                Stage::Recalled { message: held, .. } | Stage::Done(held) => message.precedes(held),
            };
            takes_it.then_some((*id, false))
        })
    }

    /// Returns what the heir had before.
    fn hand_over(&mut self, message: Outcome, heir: OpId, is_cancelled: bool) -> Option<Outcome> {
        let op = self.ops.get_mut(&heir)?;
        match &mut op.stage {
            Stage::Recalled { message: held, .. } => return Some(mem::replace(held, message)),
            Stage::Done(held) => {
                let displaced = mem::replace(held, message);
                return Some(op.reclaim_buffer(displaced));
            }
            Stage::AwaitingRoom(_) | Stage::Posted => {}
        }
        // A posted heir goes on when its own entry brings its buffer back.
        let recalled = Stage::Recalled { message, is_cancelled };
        if let Stage::AwaitingRoom(request) = mem::replace(&mut op.stage, recalled) {
            self.lines.remove(&(request.line(), heir));
            self.finish(heir, failure(Error::Cancelled, request.into_buffer()));
        }
        None
    }
}

impl Op {
    /// Takes the future's buffer out of an outcome that it will not get, and leaves a copy there.
    pub(super) fn reclaim_buffer(&mut self, mut outcome: Outcome) -> Outcome {
        if mem::take(&mut self.has_lent_buffer) {
            let entry = &mut outcome.entry;
            let copy = Buffer::from(entry.bytes().to_vec());
            self.own_buffer = entry.take_buffer();
            *entry = relabel(entry, entry.context(), entry.len(), Some(copy));
        }
        outcome
    }
}
