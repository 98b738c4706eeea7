//! The limits on an endpoint's sends, RMA and atomics, and their completions.

use std::hint::cold_path;

use selvedge_core::{
    Backpressure, Buffer, Completion, CompletionKind, Counted, EndpointOptions, Error, Label,
    PeerId, Post, Statistics,
};

use super::{Bindings, Counters};
use crate::peer::{MAX_COPIED_BYTES, Ops, Peer};
use crate::proto::{Class, Op, Work};
use crate::queue::{QueuePtr, Queues};
use crate::transport::Direction;

/// What an operation's entry and counters tell of it.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    kind: CompletionKind,
    class: Counted,
    post: Post,
    label: Label,
    len: usize,
}

impl Summary {
    #[inline(always)]
    pub fn of_send(post: Post, label: Label, len: usize) -> Self {
        Self {
            kind: CompletionKind::Send,
            class: Counted::Sends,
            post,
            label: label.without_data(),
            len,
        }
    }

    #[inline(always)]
    pub fn of_rma(post: Post, direction: Direction, len: usize) -> Self {
        let (kind, class) = match direction {
            Direction::Read => (CompletionKind::Read, Counted::Reads),
            Direction::Write => (CompletionKind::Write, Counted::Writes),
        };
        Self { kind, class, post, label: Label::default(), len }
    }

    #[inline(always)]
    pub fn of_atomic(post: Post, fetches: bool, len: usize) -> Self {
        let class = if fetches { Counted::Reads } else { Counted::Writes };
        Self { kind: CompletionKind::Atomic, class, post, label: Label::default(), len }
    }

    pub fn peer(&self) -> Option<PeerId> {
        self.post.peer
    }

    /// Adds a success to the statistics.
    #[inline(always)]
    pub fn count(&self, counts: &mut Statistics) {
        let (operations, bytes) = match self.kind {
            CompletionKind::Send => (&mut counts.messages_sent, &mut counts.bytes_sent),
            CompletionKind::Read => (&mut counts.reads, &mut counts.bytes_read),
            CompletionKind::Write => (&mut counts.writes, &mut counts.bytes_written),
            _ => (&mut counts.atomics, &mut 0),
        };
        *operations += 1;
        *bytes += self.len as u64;
    }

    /// The entry of a success.
    #[inline(always)]
    pub fn entry(self, buffer: Option<Buffer>) -> Completion {
        let Self { kind, post, label, len, .. } = self;
        Completion::new(kind, post.context, len, buffer).with_label(label).with_peer(post.peer)
    }

    pub fn of(op: &Op) -> Self {
        match &op.work {
            Work::Send { label, .. } => Self::of_send(op.post, *label, op.len),
            Work::Rma(rma) => Self::of_rma(op.post, rma.direction(), op.len),
            Work::Atomic(request) => Self::of_atomic(op.post, request.fetches(), op.len),
        }
    }
}

pub(super) struct Sender {
    pub ops: Ops,
    pub queue: QueuePtr,
    pub counters: Counters,
    send_depth: usize,
    peer_depth: usize,
    peer_bytes: usize,
}

impl Sender {
    pub fn new(options: &EndpointOptions, bindings: &Bindings, queues: &mut Queues) -> Self {
        Self {
            ops: Ops::default(),
            queue: queues.hold(bindings.send_queue),
            counters: Counters::of(&bindings.counters, &Counters::OUTGOING),
            send_depth: options.send_depth,
            peer_depth: options.peer_depth,
            peer_bytes: options.peer_bytes,
        }
    }

    /// The limit that stops a post to this peer now, if any.
    #[inline(always)]
    pub fn backpressure(
        &self,
        queues: &Queues,
        peer: Option<&Peer>,
        class: Option<Class>,
    ) -> Option<Backpressure> {
        match queues.completions(self.queue).backpressure() {
            None => self.backpressure_of(peer?, class),
            full => full,
        }
    }

    /// The same, but for the queue's.
    #[inline(always)]
    pub fn backpressure_of(&self, peer: &Peer, class: Option<Class>) -> Option<Backpressure> {
        // Every peer may have one, so that stalled peers can't stop traffic with the others.
        if peer.outstanding() == 0 {
            None
        } else if self.ops.len() >= self.send_depth {
            Some(Backpressure::SendDepth(self.send_depth))
        } else if peer.outstanding() >= self.peer_depth {
            Some(Backpressure::PeerDepth(self.peer_depth))
        } else if class.is_some_and(|class| peer.message_bytes(class) >= self.peer_bytes) {
            Some(Backpressure::PeerBytes(self.peer_bytes))
        } else {
            (peer.copied_bytes() >= MAX_COPIED_BYTES)
                .then_some(Backpressure::InjectedBytes(MAX_COPIED_BYTES))
        }
    }

    #[inline(always)]
    pub fn succeed(
        &self,
        queues: &mut Queues,
        counts: &mut Statistics,
        summary: Summary,
        buffer: Option<Buffer>,
    ) {
        summary.count(counts);
        if summary.post.silent {
            queues.drop_later(buffer);
        } else if let Some(slot) = queues.spare_slot(self.queue) {
            slot.fill(summary.entry(buffer));
        } else {
            cold_path();
            queues.complete(self.queue, summary.entry(buffer));
        }
        self.counters.count(queues, summary.class, 1, true);
    }

    #[inline(always)]
    pub fn fail(
        &self,
        queues: &mut Queues,
        counts: &mut Statistics,
        summary: Summary,
        buffer: Option<Buffer>,
        error: Error,
    ) {
        let Summary { kind, class, post, label, .. } = summary;
        counts.failures += u64::from(error != Error::Cancelled);
        if post.unreported {
            queues.drop_later(buffer);
        } else {
            let entry = Completion::new(kind, post.context, 0, buffer).with_error(error);
            queues.complete(self.queue, entry.with_label(label).with_peer(post.peer));
        }
        self.counters.count(queues, class, 1, false);
    }
}
