//! The one place where a receive completes.

use std::sync::Arc;

use selvedge_core::provider::{Pool, Span};
use selvedge_core::{
    Buffer, Completion, CompletionKind, Counted, EndpointOptions, EndpointType, Error, Filter,
    Identity, Label, PeerId,
};

use super::landing::{Landing, PostedRecv, Turn};
use super::{Bindings, Context, Counters};
use crate::matching::Cancellable;
use crate::queue::{QueuePtr, Queues};

/// What a receiver learns of a message.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub label: Label,
    pub len: usize,
    pub sender: Option<PeerId>,
}

impl Envelope {
    #[inline(always)]
    fn entry(self, kind: CompletionKind, context: u64, buffer: Option<Buffer>) -> Completion {
        Completion::new(kind, context, self.len, buffer)
            .with_label(self.label)
            .with_peer(self.sender)
    }
}

/// Copies a whole message to a receive that takes it as it is, which is then spent, and returns the entry. Otherwise it
/// changes nothing. The sender must be no [stranger](Delivery::is_stranger), and the entry must be [counted](Delivery::count_plain).
#[inline(always)]
pub(super) fn deliver_plain(
    receive: &mut PostedRecv,
    envelope: Envelope,
    bytes: Span<'_>,
    pool: Option<&Pool>,
) -> Option<Completion> {
    let buffer = receive.fill_at_once(bytes, pool)?;
    Some(envelope.entry(CompletionKind::Recv, receive.context(), Some(buffer)))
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

    /// Whether entries have to give this sender's address.
    #[inline(always)]
    pub fn is_stranger(&self, sender: Option<PeerId>) -> bool {
        sender.is_none() && self.names_strangers
    }

    /// An entry that tells of a message, or of a peer's write, and holds no buffer.
    pub fn describe(
        &self,
        kind: CompletionKind,
        context: u64,
        envelope: Envelope,
        sender: &Identity,
    ) -> Completion {
        let is_stranger = self.is_stranger(envelope.sender);
        let entry =
            envelope.entry(kind, context, None).with_stranger(is_stranger.then(|| sender.clone()));
        match is_stranger && self.fails_strangers {
            true => entry.with_error(Error::os(
                "find the sender in the address vector",
                libc::EADDRNOTAVAIL,
            )),
            false => entry,
        }
    }

    /// Does all that [`deliver_plain`] asks for one message, if the queue has a slot at hand. `deliver` calls it, with the pool.
    #[inline(always)]
    pub fn try_deliver(
        &mut self,
        cx: &mut Context,
        envelope: Envelope,
        deliver: impl FnOnce(Option<&Pool>) -> Option<Completion>,
    ) -> bool {
        if !self.is_stranger(envelope.sender)
            && let Some(slot) = cx.queues.spare_slot(self.queue)
            && let Some(entry) = deliver(Some(&cx.pool))
        {
            slot.fill(entry);
            self.count_plain(&mut cx.queues, 1, envelope.len);
            return true;
        }
        false
    }

    /// Counts receives that [`deliver_plain`] has completed.
    #[inline(always)]
    pub fn count_plain(&mut self, queues: &mut Queues, messages: usize, bytes: usize) {
        self.add_to_totals(messages, bytes);
        self.outstanding -= messages;
        self.counters.count(queues, Counted::Receives, messages, true);
    }

    #[inline(always)]
    fn add_to_totals(&mut self, messages: usize, bytes: usize) {
        self.messages += messages as u64;
        self.bytes = self.bytes.wrapping_add(bytes as u64);
    }

    /// Copies a whole message to any receive, and completes that.
    pub fn deliver(
        &mut self,
        queues: &mut Queues,
        mut landing: Landing,
        envelope: Envelope,
        bytes: Span<'_>,
        sender: &Identity,
    ) {
        landing.buffer.write_at(0, bytes);
        self.complete(queues, landing, envelope, None, sender);
    }

    /// Completes a receive whose buffer has all that it will get of its message, unless that is `lost`.
    pub fn complete(
        &mut self,
        queues: &mut Queues,
        landing: Landing,
        envelope: Envelope,
        lost: Option<Error>,
        sender: &Identity,
    ) {
        let Landing { buffer, context, silent, turn } = landing;
        let room = buffer.len();
        let len = if lost.is_none() { envelope.len.min(room) } else { 0 };
        self.add_to_totals(lost.is_none().into(), len);
        let entry =
            self.describe(CompletionKind::Recv, context, Envelope { len, ..envelope }, sender);
        let cut = || (envelope.len > room).then(|| Error::truncated(envelope.len, room));
        self.end(queues, entry.with_buffer(buffer), silent, turn, lost.or_else(cut));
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
        self.outstanding -= usize::from(is_last || self.is_shared);
        self.counters.count(queues, Counted::Receives, 1, error.is_none());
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
