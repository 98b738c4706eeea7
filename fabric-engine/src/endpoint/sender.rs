//! The limits on an endpoint's sends, RMA and atomics, and their completions.

use selvedge_core::{
    Backpressure, Buffer, Completion, CompletionKind, Counted, EndpointOptions, Error, Post,
};

use super::{Bindings, Counters};
use crate::peer::{MAX_COPIED_BYTES, Ops, Peer};
use crate::proto::{Op, Work};
use crate::queue::Queues;
use crate::transport::Direction;
use crate::util::QueueKey;

/// What an operation's entry and counters tell of it.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    kind: CompletionKind,
    class: Counted,
    post: Post,
    tag: Option<u64>,
    len: usize,
}

impl Summary {
    #[inline(always)]
    pub fn of_send(post: Post, tag: Option<u64>, len: usize) -> Self {
        Self { kind: CompletionKind::Send, class: Counted::Sends, post, tag, len }
    }

    pub fn of(op: &Op) -> Self {
        let kind = match &op.work {
            Work::Send { label, .. } => return Self::of_send(op.post, label.tag(), op.len),
            Work::Rma(rma) if rma.direction() == Direction::Read => CompletionKind::Read,
            Work::Rma(_) => CompletionKind::Write,
            Work::Atomic(_) => CompletionKind::Atomic,
        };
        let class = if op.expects_reply() { Counted::Reads } else { Counted::Writes };
        Self { kind, class, post: op.post, tag: None, len: op.len }
    }
}

pub(super) struct Sender {
    pub ops: Ops,
    pub queue: QueueKey,
    pub counters: Counters,
    send_depth: usize,
    peer_depth: usize,
    messages: u64,
    bytes: u64,
}

impl Sender {
    pub fn new(options: &EndpointOptions, bindings: &Bindings) -> Self {
        let classes = [Counted::Sends, Counted::Reads, Counted::Writes];
        Self {
            ops: Ops::default(),
            queue: bindings.send_queue,
            counters: Counters::of(&bindings.counters, &classes),
            send_depth: options.send_depth,
            peer_depth: options.peer_depth,
            messages: 0,
            bytes: 0,
        }
    }

    /// The messages sent, and the bytes in them.
    pub fn totals(&self) -> (u64, u64) {
        (self.messages, self.bytes)
    }

    /// The limit that stops a post to this peer now, if any.
    #[inline(always)]
    pub fn backpressure(&self, queues: &Queues, peer: Option<&Peer>) -> Option<Backpressure> {
        if let Some(full) = queues.completions(self.queue).backpressure() {
            return Some(full);
        }
        // Every peer may have one, so that stalled peers can't stop traffic with the others.
        let peer = peer.filter(|peer| peer.outstanding() > 0)?;
        if self.ops.len() >= self.send_depth {
            Some(Backpressure::SendDepth(self.send_depth))
        } else if peer.outstanding() >= self.peer_depth {
            Some(Backpressure::PeerDepth(self.peer_depth))
        } else {
            (peer.copied_bytes() >= MAX_COPIED_BYTES)
                .then_some(Backpressure::InjectedBytes(MAX_COPIED_BYTES))
        }
    }

    #[inline(always)]
    pub fn succeed(&mut self, queues: &mut Queues, summary: Summary, buffer: Option<Buffer>) {
        let Summary { kind, class, post, tag, len } = summary;
        if kind == CompletionKind::Send {
            self.messages += 1;
            self.bytes += len as u64;
        }
        if post.silent {
            queues.drop_later(buffer);
        } else {
            let slot = queues.slot(&self.queue);
            slot.fill(
                Completion::new(kind, post.context, len, buffer).with_tag(tag).with_peer(post.peer),
            );
        }
        self.counters.count(queues, class, true);
    }

    pub fn fail(
        &self,
        queues: &mut Queues,
        summary: Summary,
        buffer: Option<Buffer>,
        error: Error,
    ) {
        let Summary { kind, class, post, tag, .. } = summary;
        if post.unreported {
            queues.drop_later(buffer);
        } else {
            let entry = Completion::new(kind, post.context, 0, buffer).with_error(error);
            queues.complete(self.queue, entry.with_tag(tag).with_peer(post.peer));
        }
        self.counters.count(queues, class, false);
    }
}
