//! Where a matched message goes, and the one place where a receive completes.

use std::hint::cold_path;
use std::mem;
use std::sync::Arc;

use selvedge_core::provider::{Carver, Pool, Span};
use selvedge_core::{
    Address, Buffer, Completion, CompletionKind, Counted, Destination, EndpointType, Error, Filter,
    Label, PeerId,
};

use super::{Bindings, Counters};
use crate::matching::Cancellable;
use crate::queue::{QueuePtr, Queues};

/// What a receiver learns of a message.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub label: Label,
    pub len: usize,
    pub sender: Option<PeerId>,
}

/// Held by a multi-receive and by each of its unfinished messages. The last holder's entry is last.
type Turn = Arc<()>;

struct Multi {
    carver: Carver,
    min_free: usize,
    turn: Turn,
}

enum Target {
    Single(Buffer),
    Pooled(usize),
    Multi(Box<Multi>),
    /// It has taken its last message.
    Spent,
}

impl Target {
    #[cold]
    fn multi(buffer: Buffer, min_free: usize) -> Self {
        let (carver, turn) = (Carver::new(buffer), Turn::default());
        Self::Multi(Box::new(Multi { carver, min_free: min_free.max(1), turn }))
    }
}

/// A receive that can take a message.
pub(super) struct PostedRecv {
    target: Target,
    context: u64,
    silent: bool,
}

impl Cancellable for PostedRecv {
    fn context(&self) -> u64 {
        self.context
    }
}

/// Where one matched message goes.
pub(super) struct Landing {
    pub buffer: Buffer,
    context: u64,
    silent: bool,
    turn: Option<Turn>,
}

impl PostedRecv {
    #[inline(always)]
    pub fn new(destination: Destination, context: u64, silent: bool) -> Self {
        let target = match destination {
            Destination::Single(buffer) => Target::Single(buffer),
            Destination::Pooled(cap) => Target::Pooled(cap),
            Destination::Multi(buffer, min_free) => Target::multi(buffer, min_free),
        };
        Self { target, context, silent }
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        matches!(self.target, Target::Spent)
    }

    /// Makes room for a message of `len` bytes, if that takes no more than a buffer which is at hand.
    #[inline(always)]
    pub fn land_at_once(&mut self, len: usize, pool: &Pool) -> Option<Landing> {
        let buffer = match mem::replace(&mut self.target, Target::Spent) {
            Target::Single(buffer) => buffer,
            Target::Pooled(cap) if let Some(buffer) = pool.alloc_at_once(len.min(cap)) => buffer,
            other => {
                cold_path();
                mem::forget(mem::replace(&mut self.target, other));
                return None;
            }
        };
        Some(self.landing(buffer, None))
    }

    /// Makes room in any case, unless the pool is full for now.
    pub fn land(&mut self, len: usize, pool: &Pool) -> Result<Landing, Box<Error>> {
        let (buffer, turn) = match mem::replace(&mut self.target, Target::Spent) {
            Target::Single(buffer) => (buffer, None),
            Target::Pooled(cap) => (pool.alloc(len.min(cap)).or_else(make_do)?, None),
            Target::Multi(mut multi) => {
                let piece = (multi.carver.cut(len), Some(multi.turn.clone()));
                if multi.carver.remaining() >= multi.min_free {
                    self.target = Target::Multi(multi);
                }
                piece
            }
            Target::Spent => unreachable!("a spent receive is no longer posted"),
        };
        Ok(self.landing(buffer, turn))
    }

    #[inline(always)]
    fn landing(&self, buffer: Buffer, turn: Option<Turn>) -> Landing {
        Landing { buffer, context: self.context, silent: self.silent, turn }
    }
}

/// Keeping a message that no pool buffer could ever hold would fail every later receive.
#[cold]
fn make_do(error: Error) -> Result<Buffer, Box<Error>> {
    match error {
        Error::PoolExhausted { len, cap, .. }
            if len.checked_next_power_of_two().is_none_or(|size| size > cap) =>
        {
            Ok(Buffer::zeroed(0))
        }
        error => Err(Box::new(error)),
    }
}

/// Completes an endpoint's receives.
// The totals lie apart for the reason that the sender's do.
#[repr(C)]
pub(super) struct Delivery {
    messages: u64,
    pub queue: QueuePtr,
    pub counters: Counters,
    /// Receives and standing peeks that have not completed.
    pub outstanding: usize,
    /// Whether an entry gives the address of a sender that is not in the address vector.
    names_strangers: bool,
    bytes: u64,
}

impl Delivery {
    pub fn new(kind: EndpointType, bindings: &Bindings, queues: &Queues) -> Self {
        Self {
            queue: queues.ptr(bindings.recv_queue),
            counters: Counters::of(&bindings.counters, &[Counted::Receives]),
            outstanding: 0,
            names_strangers: kind != EndpointType::Msg,
            messages: 0,
            bytes: 0,
        }
    }

    /// The messages received, and the bytes placed.
    pub fn totals(&self) -> (u64, u64) {
        (self.messages, self.bytes)
    }

    #[inline(always)]
    fn is_stranger(&self, envelope: Envelope) -> bool {
        envelope.sender.is_none() && self.names_strangers
    }

    /// An entry that tells of a message, or of a peer's write, and holds no buffer.
    pub fn describe(
        &self,
        kind: CompletionKind,
        context: u64,
        envelope: Envelope,
        address: &Address,
    ) -> Completion {
        let entry = Completion::new(kind, context, envelope.len, None).with_label(envelope.label);
        entry
            .with_peer(envelope.sender)
            .with_unknown_sender(self.is_stranger(envelope).then(|| address.clone()))
    }

    /// Copies a whole message to its receive, and completes that.
    #[inline(always)]
    pub fn deliver<'a>(
        &mut self,
        queues: &mut Queues,
        landing: Landing,
        envelope: Envelope,
        bytes: Span<'_>,
        address: impl FnOnce() -> &'a Address,
    ) {
        let Landing { mut buffer, context, silent, turn } = landing;
        let is_plain = !silent && turn.is_none() && !self.is_stranger(envelope);
        if is_plain
            && bytes.len() <= buffer.len()
            && let Some(slot) = queues.spare_slot(self.queue)
        {
            // The copy comes last, so that little is left to keep across it.
            slot.fill(self.entry(context, envelope, bytes.len(), buffer)).write(bytes);
            return self.count(queues, true, true);
        }
        cold_path();
        let (Envelope { label, len, sender }, address) = (envelope, address());
        buffer.write_at(0, bytes);
        let landing = Landing { buffer, context, silent, turn };
        self.complete(queues, landing, Envelope { label, len, sender }, None, address);
    }

    /// The entry for a message of which `len` bytes were placed.
    #[inline(always)]
    fn entry(
        &mut self,
        context: u64,
        envelope: Envelope,
        len: usize,
        buffer: Buffer,
    ) -> Completion {
        self.messages += 1;
        self.bytes += len as u64;
        let entry = Completion::new(CompletionKind::Recv, context, len, Some(buffer));
        entry.with_label(envelope.label).with_peer(envelope.sender)
    }

    /// Completes a receive whose message is in its buffer, unless that is `lost`.
    #[inline(never)]
    pub fn complete(
        &mut self,
        queues: &mut Queues,
        landing: Landing,
        envelope: Envelope,
        lost: Option<Error>,
        address: &Address,
    ) {
        let Landing { buffer, context, silent, turn } = landing;
        let room = buffer.len();
        let len = if lost.is_none() { envelope.len.min(room) } else { 0 };
        let stranger = self.is_stranger(envelope).then(|| address.clone());
        let entry = self.entry(context, envelope, len, buffer).with_unknown_sender(stranger);
        self.messages -= u64::from(lost.is_some());
        let error = lost.or((envelope.len > room).then(|| Error::truncated(envelope.len, room)));
        self.end(queues, entry, silent, turn, error);
    }

    #[inline(always)]
    fn count(&mut self, queues: &mut Queues, is_last: bool, succeeded: bool) {
        self.outstanding -= usize::from(is_last);
        self.counters.count(queues, Counted::Receives, succeeded);
    }

    #[inline]
    fn end(
        &mut self,
        queues: &mut Queues,
        entry: Completion,
        silent: bool,
        turn: Option<Turn>,
        error: Option<Error>,
    ) {
        let is_multi = turn.is_some();
        let is_last = turn.is_none_or(|turn| Arc::into_inner(turn).is_some());
        self.count(queues, is_last, error.is_none());
        let mut entry = entry.with_last(is_last).with_multi(is_multi);
        match error {
            Some(error) => queues.complete(self.queue, entry.with_error(error)),
            // Even a silent multi-receive says when its buffer is free.
            None if silent && !is_last => {}
            None if silent && !is_multi => queues.drop_later(entry.take_buffer()),
            None => queues.complete(self.queue, entry),
        }
    }

    /// Fails a receive that has no message.
    #[cold]
    pub fn fail(&mut self, queues: &mut Queues, filter: Filter, receive: PostedRecv, error: Error) {
        let (buffer, turn) = match receive.target {
            Target::Single(buffer) => (Some(buffer), None),
            Target::Multi(multi) => (Some(multi.carver.finish()), Some(multi.turn)),
            Target::Pooled(_) | Target::Spent => (None, None),
        };
        let entry = Completion::new(CompletionKind::Recv, receive.context, 0, buffer);
        let entry = entry.with_tag(filter.tag()).with_peer(filter.source);
        self.end(queues, entry, false, turn, Some(error));
    }
}
