//! The one place where a receive completes.

use std::hint::cold_path;
use std::mem;
use std::sync::Arc;

use selvedge_core::provider::{Slot, Span};
use selvedge_core::{
    Completion, CompletionKind, Counted, EndpointOptions, EndpointType, Error, Filter, Identity,
    Label, PeerId,
};

use super::landing::{Landing, PostedRecv, Turn};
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

/// A message whose entry has been [placed](Delivery::place).
#[must_use]
pub(super) struct Placed<'a> {
    /// Whether that entry is right as it is, and the bytes are in its buffer.
    is_plain: bool,
    bytes: Span<'a>,
    silent: bool,
    turn: Option<Turn>,
}

/// Completes an endpoint's receives.
// With the two totals side by side, the compiler would add to them as a vector, which takes longer.
#[repr(C)]
pub(super) struct Delivery {
    messages: u64,
    pub queue: QueuePtr,
    pub counters: Counters,
    /// Receives and standing peeks that have not completed.
    pub outstanding: usize,
    /// Whether an entry gives the address of a sender that is not in the address vector.
    names_strangers: bool,
    fails_strangers: bool,
    /// Whether each entry counts as a receive's last. A shared multi-receive's last may come on any endpoint.
    pub is_shared: bool,
    bytes: u64,
    pub failures: u64,
}

impl Delivery {
    pub fn new(
        kind: EndpointType,
        options: &EndpointOptions,
        bindings: &Bindings,
        queues: &mut Queues,
    ) -> Self {
        Self {
            queue: queues.hold(bindings.recv_queue),
            counters: Counters::of(&bindings.counters, &[Counted::Receives]),
            outstanding: 0,
            names_strangers: kind != EndpointType::Msg,
            fails_strangers: options.fails_strangers,
            is_shared: bindings.shared_receives.is_some(),
            messages: 0,
            bytes: 0,
            failures: 0,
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
        sender: &Identity,
    ) -> Completion {
        let entry = Completion::new(kind, context, envelope.len, None).with_label(envelope.label);
        let is_stranger = self.is_stranger(envelope);
        let entry =
            entry.with_peer(envelope.sender).with_stranger(is_stranger.then(|| sender.clone()));
        match is_stranger && self.fails_strangers {
            true => entry.with_error(Error::os(
                "find the sender in the address vector",
                libc::EADDRNOTAVAIL,
            )),
            false => entry,
        }
    }

    /// Copies a whole message to its receive, and completes that.
    #[inline(always)]
    pub fn deliver<'a>(
        &mut self,
        queues: &mut Queues,
        landing: Landing,
        envelope: Envelope,
        bytes: Span<'_>,
        sender: impl FnOnce() -> &'a Identity,
    ) {
        let placed = self.place(queues.slot(self.queue), landing, envelope, bytes);
        self.conclude(queues, placed, sender);
    }

    /// The first half of a delivery: the bytes, and an entry that says that all went well.
    #[inline(always)]
    pub fn place<'a>(
        &mut self,
        slot: Slot<'_, Completion>,
        landing: Landing,
        envelope: Envelope,
        bytes: Span<'a>,
    ) -> Placed<'a> {
        let Landing { buffer, context, silent, turn } = landing;
        self.messages += 1;
        self.bytes = self.bytes.wrapping_add(envelope.len as u64);
        let entry = Completion::new(CompletionKind::Recv, context, envelope.len, Some(buffer));
        let entry = slot.fill(entry.with_label(envelope.label).with_peer(envelope.sender));
        let is_plain =
            !silent && turn.is_none() && !self.is_stranger(envelope) && entry.try_write(bytes);
        Placed { is_plain, bytes, silent, turn }
    }

    /// The second half.
    #[inline(always)]
    pub fn conclude<'a>(
        &mut self,
        queues: &mut Queues,
        placed: Placed<'_>,
        sender: impl FnOnce() -> &'a Identity,
    ) {
        let Placed { is_plain, bytes, silent, turn } = placed;
        if is_plain {
            mem::forget(turn);
            self.count(queues, true, true);
        } else {
            cold_path();
            self.amend(queues, bytes, (silent, turn), None, sender());
        }
    }

    /// Completes a receive whose message came in pieces, unless that is `lost`.
    pub fn complete(
        &mut self,
        queues: &mut Queues,
        landing: Landing,
        envelope: Envelope,
        lost: Option<Error>,
        sender: &Identity,
    ) {
        let Placed { bytes, silent, turn, .. } =
            self.place(queues.slot(self.queue), landing, envelope, Span::EMPTY);
        self.amend(queues, bytes, (silent, turn), lost.map(Box::new), sender);
    }

    /// Takes back the entry that was just placed, for all that sets a receive apart from a plain one.
    #[cold]
    #[inline(never)]
    fn amend(
        &mut self,
        queues: &mut Queues,
        bytes: Span<'_>,
        (silent, turn): (bool, Option<Turn>),
        lost: Option<Box<Error>>,
        sender: &Identity,
    ) {
        let Some(mut placed) = queues.take_back(self.queue) else { return };
        let Some(mut buffer) = placed.take_buffer() else { return };
        buffer.write_at(0, bytes);
        let envelope = Envelope { label: placed.label(), len: placed.len(), sender: placed.peer() };
        let room = buffer.len();
        let len = if lost.is_none() { envelope.len.min(room) } else { 0 };
        self.messages -= u64::from(lost.is_some());
        self.bytes = self.bytes.wrapping_sub((envelope.len - len) as u64);
        let entry = self.describe(
            CompletionKind::Recv,
            placed.context(),
            Envelope { len, ..envelope },
            sender,
        );
        let cut = || (envelope.len > room).then(|| Error::truncated(envelope.len, room));
        self.end(
            queues,
            entry.with_buffer(buffer),
            silent,
            turn,
            lost.map(|lost| *lost).or_else(cut),
        );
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
        self.count(queues, is_last || self.is_shared, error.is_none());
        let mut entry = entry.with_last(is_last).with_multi(is_multi);
        match error {
            Some(error) => {
                self.failures += u64::from(error != Error::Cancelled);
                queues.complete(self.queue, entry.with_error(error))
            }
            // Even a silent multi-receive says when its buffer is free.
            None if silent && !is_last => {}
            None if silent && !is_multi => queues.drop_later(entry.take_buffer()),
            None => queues.complete(self.queue, entry),
        }
    }

    /// Fails a receive that has no message.
    #[cold]
    pub fn fail(&mut self, queues: &mut Queues, filter: Filter, receive: PostedRecv, error: Error) {
        let (context, (buffer, turn)) = (receive.context(), receive.give_up());
        let entry = Completion::new(CompletionKind::Recv, context, 0, buffer);
        let entry = entry.with_tag(filter.tag()).with_peer(filter.source);
        self.end(queues, entry, false, turn, Some(error));
    }
}
