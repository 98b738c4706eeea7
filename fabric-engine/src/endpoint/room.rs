//! What waits for room: refused posts, and entries that peers caused while the queue was full.

use std::collections::VecDeque;
use std::mem;

use selvedge_core::{Backpressure, Completion, CompletionKind, Error, PeerId};

use super::{Context, Endpoint};
use crate::proto::Class;
use crate::util::PeerKey;

/// A refused post that is owed a room entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    Send(Option<PeerId>, Option<Class>),
    Recv,
}

/// The entry for a peer's write. That write completes only once the entry is queued, so the
/// peer's own depth bounds these.
struct HeldEntry {
    /// Whom to answer, while it lives.
    writer: Option<(PeerKey, u64)>,
    entry: Completion,
}

pub(super) struct Room {
    gives_entries: bool,
    wants: Vec<Want>,
    held: VecDeque<HeldEntry>,
}

impl Room {
    pub fn new(gives_entries: bool) -> Self {
        Self { gives_entries, wants: Vec::new(), held: VecDeque::new() }
    }

    pub fn forget_writer(&mut self, peer: PeerKey) {
        for held in &mut self.held {
            held.writer.take_if(|(writer, _)| *writer == peer);
        }
    }
}

impl Endpoint {
    fn mark_backpressured(&self, cx: &mut Context) {
        cx.queues.unsettle();
        if !cx.backpressured.contains(&self.key) {
            cx.backpressured.push(self.key);
        }
    }

    /// Notes that a post was held up.
    pub(super) fn stall(&mut self, cx: &mut Context) {
        cx.agenda.stall();
        self.counts.stalls += 1;
    }

    #[cold]
    pub(super) fn would_block(
        &mut self,
        cx: &mut Context,
        want: Want,
        limit: Backpressure,
    ) -> Error {
        self.stall(cx);
        let is_alike = |other: &Want| match (*other, want) {
            (Want::Send(theirs, _), Want::Send(ours, _)) => theirs == ours,
            (other, want) => other == want,
        };
        if self.room.gives_entries && !self.room.wants.iter().any(is_alike) {
            self.room.wants.push(want);
            self.mark_backpressured(cx);
        }
        Error::WouldBlock(limit)
    }

    pub(super) fn hold_entry(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        op: u64,
        entry: Completion,
    ) {
        self.peers[key].inbound.held += 1;
        self.room.held.push_back(HeldEntry { writer: Some((key, op)), entry });
        self.release_held(cx, false);
        if !self.room.held.is_empty() {
            self.mark_backpressured(cx);
        }
    }

    /// Queues held entries while there is room, or all of them if `regardless`.
    pub(super) fn release_held(&mut self, cx: &mut Context, regardless: bool) {
        let queue = self.receiver.delivery.queue;
        let may_go =
            |cx: &Context| regardless || cx.queues.completions(queue).backpressure().is_none();
        while let Some(held) = self.room.held.pop_front_if(|_| may_go(cx)) {
            cx.queues.complete(queue, held.entry);
            if let Some((key, op)) = held.writer {
                self.peers[key].inbound.held -= 1;
                self.peers[key].ack(&mut cx.agenda, op, None);
            }
        }
    }

    /// Gives out the entries that now have room. Returns whether it still waits.
    pub fn relieve(&mut self, cx: &mut Context) -> bool {
        let mut wants = mem::take(&mut self.room.wants);
        wants.retain(|want| {
            let (limit, queue, id) = match *want {
                Want::Send(id, class) => {
                    let peer = self.peers.route(id).map(|key| &self.peers[key]);
                    (self.sender.backpressure(&cx.queues, peer, class), self.sender.queue, id)
                }
                Want::Recv => {
                    (self.receiver.backpressure(&cx.queues), self.receiver.delivery.queue, None)
                }
            };
            if limit.is_none() {
                let entry = Completion::new(CompletionKind::Room, self.context, 0, None);
                cx.queues.complete(queue, entry.with_peer(id));
            }
            limit.is_some()
        });
        self.room.wants = wants;
        self.release_held(cx, false);
        !(self.room.wants.is_empty() && self.room.held.is_empty())
    }
}
