//! Sends, RMA and atomics between their acceptance and their completion.

use selvedge_core::provider::Span;
use selvedge_core::{
    AccessFault, AtomicOp, Buffer, Completion, CompletionKind, CompletionLevel, Counted,
    ElementType, EndpointType, Error, Post,
};

use super::link::Stream;
use super::underway::Job;
use super::{Endpoint, Protocol, Violation};
use crate::table::Id;
use crate::transport::Caching;
use crate::wire::{Label, Reach};
use crate::{LinkId, Offer};

pub(super) enum Work {
    Send { label: Label, level: CompletionLevel },
    Write { reach: Reach, data: Option<u64> },
    Read { reach: Reach },
    Atomic { reach: Reach, action: AtomicOp, element: ElementType, body: Vec<u8> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// In the link's backlog. Part of a write may have left.
    Queued,
    /// With the transport, which has yet to vouch for it.
    Settling,
    /// The device is moving it.
    Moving,
    /// The peer may fetch it, and will answer.
    Announced,
    /// The peer will answer.
    Sent,
}

pub(super) struct Op {
    pub link: LinkId,
    pub serial: u64,
    pub post: Post,
    pub work: Work,
    pub buffer: Option<Buffer>,
    /// Whether the buffer is the engine's copy of an inject.
    pub injected: bool,
    pub len: usize,
    /// Bytes of a write that have left, or of a reply that have come.
    pub moved: usize,
    pub stage: Stage,
    pub offer: Option<Offer>,
    /// Until the device has been asked, the key by which it could do the work.
    pub device_key: Option<u32>,
}

impl Job for Op {
    fn link(&self) -> LinkId {
        self.link
    }

    fn context(&self) -> u64 {
        self.post.context
    }

    fn serial(&self) -> u64 {
        self.serial
    }
}

impl Op {
    pub fn new(
        link: LinkId,
        serial: u64,
        post: Post,
        work: Work,
        len: usize,
        buffer: Option<Buffer>,
    ) -> Self {
        Self {
            link,
            serial,
            post,
            work,
            buffer,
            injected: false,
            len,
            moved: 0,
            stage: Stage::Queued,
            offer: None,
            device_key: None,
        }
    }

    /// The buffer's contiguous bytes from `at` on.
    pub fn span_at(&self, at: usize) -> Span<'_> {
        self.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.span_at(at))
    }

    /// Bytes that the engines hold for it, here or in a reply.
    pub fn copied_bytes(&self) -> usize {
        if self.injected || matches!(self.work, Work::Atomic { .. }) { self.len } else { 0 }
    }

    fn expects_reply(&self) -> bool {
        matches!(self.work, Work::Read { .. } | Work::Atomic { .. }) && self.buffer.is_some()
    }
}

impl Protocol {
    /// Ends an operation that is no longer in its link's backlog.
    pub(super) fn finish(&mut self, id: Id<Op>, mut error: Option<Error>) {
        let Some(mut op) = self.ops.remove(id) else { return };
        let link = &mut self.links[op.link];
        let endpoint = &mut self.endpoints[link.endpoint];
        self.spent_offers.extend(op.offer.map(|offer| (op.link, offer)));
        link.outstanding -= 1;
        endpoint.sends -= 1;
        let fetched = op.buffer.is_some();
        link.injected_bytes -= op.copied_bytes();
        if op.injected {
            self.litter.extend(op.buffer.take());
        }
        // A fence may be waiting for this.
        if !link.backlog.is_empty() {
            self.links.wake(op.link);
        }
        self.queues.stir();
        if endpoint.kind == EndpointType::Dgram && matches!(error, Some(Error::PeerGone { .. })) {
            endpoint.statistics.drops += 1;
            error = None;
        }
        let (kind, class, tag) = match op.work {
            Work::Send { label, .. } => (CompletionKind::Send, Counted::Sends, label.tag),
            Work::Write { .. } => (CompletionKind::Write, Counted::Writes, None),
            Work::Read { .. } => (CompletionKind::Read, Counted::Reads, None),
            Work::Atomic { .. } if fetched => (CompletionKind::Atomic, Counted::Reads, None),
            Work::Atomic { .. } => (CompletionKind::Atomic, Counted::Writes, None),
        };
        if kind == CompletionKind::Send && error.is_none() {
            endpoint.statistics.messages_sent += 1;
            endpoint.statistics.bytes_sent += op.len as u64;
        }
        endpoint.count(&mut self.queues, class, error.is_none());
        let entry = match error {
            _ if op.post.unreported => return self.litter.extend(op.buffer),
            None if op.post.silent => return self.litter.extend(op.buffer),
            None => Completion::new(kind, op.post.context, op.len, op.buffer),
            Some(error) => Completion::new(kind, op.post.context, 0, op.buffer).with_error(error),
        };
        self.queues
            .complete(endpoint.bindings.send_queue, entry.with_tag(tag).with_peer(op.post.peer));
    }

    /// Cancels the oldest operation with this context that has not begun to leave.
    pub(super) fn cancel_queued(&mut self, id: Id<Endpoint>, context: u64) -> bool {
        let can_go = |op: &Op| {
            op.stage == Stage::Queued
                && op.moved == 0
                && !op.injected
                && self.links[op.link].endpoint == id
        };
        let Some(found) = self.ops.with_context(context, can_go) else { return false };
        let Op { link, post, .. } = self.ops[found];
        let backlog = &mut self.links[link].backlog;
        // Later operations were promised that they would wait behind its fence.
        if post.fence
            && let Some(next) = backlog.behind(&self.order, found)
        {
            self.ops[next].post.fence = true;
        }
        backlog.remove(&mut self.order, found);
        self.finish(found, Some(Error::Cancelled));
        true
    }

    /// The operation that a peer names, if it is waiting on that peer.
    fn awaiting(&mut self, link: LinkId, op: u64) -> Result<&mut Op, Violation> {
        let waits =
            |op: &&mut Op| op.link == link && matches!(op.stage, Stage::Sent | Stage::Announced);
        self.ops.get_mut(Id::from_word(op)).filter(waits).ok_or("an answer to no operation")
    }

    pub(super) fn on_done(
        &mut self,
        link: LinkId,
        op: u64,
        fault: Option<AccessFault>,
    ) -> Result<(), Violation> {
        let found = self.awaiting(link, op)?;
        if fault.is_none() && found.expects_reply() && found.moved != found.len {
            return Err("too short a reply");
        }
        self.finish(Id::from_word(op), fault.map(Error::Access));
        Ok(())
    }

    pub(super) fn room_for_reply(&mut self, link: LinkId, op: u64, at: usize) -> Option<*mut [u8]> {
        let op = self.awaiting(link, op).ok().filter(|op| op.expects_reply() && op.moved == at)?;
        Some(op.buffer.as_mut()?.room_at(at))
    }

    pub(super) fn on_reply(
        &mut self,
        link: LinkId,
        op: u64,
        at: usize,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let op = self.awaiting(link, op)?;
        if !op.expects_reply() || at != op.moved || body.len() > op.len - at {
            return Err("a reply that does not fit its request");
        }
        op.buffer.iter_mut().for_each(|buffer| buffer.write_at(at, body));
        op.moved += body.len();
        Ok(())
    }

    pub(super) fn on_fetch(
        &mut self,
        link: LinkId,
        op: u64,
        transfer: u64,
        len: usize,
        caching: Caching,
    ) -> Result<(), Violation> {
        let found = self.awaiting(link, op)?;
        if found.stage != Stage::Announced || len > found.len {
            return Err("a request for bytes that were not announced");
        }
        found.stage = Stage::Sent;
        self.links[link].streams.push_back(Stream::Message {
            op: Id::from_word(op),
            transfer,
            at: 0,
            len,
            caching,
        });
        self.links.wake(link);
        Ok(())
    }

    pub(super) fn on_settled(&mut self, id: LinkId, frames: u64) {
        let Some(link) = self.links.get_mut(id) else { return };
        link.frames_settled += frames;
        link.reached |= !self.shape.confirms;
        let settled = link.frames_settled;
        while let Some((_, op)) =
            self.links[id].settling.pop_front_if(|(frame, _)| *frame <= settled)
        {
            self.finish(op, None);
        }
        self.queues.stir();
    }
}
