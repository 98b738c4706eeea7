//! Turns what waits on a link into frames: control first, then the backlog and streams by turns.

use selvedge_core::provider::Span;
use selvedge_core::{Access, CompletionLevel, Counted};

use super::Protocol;
use super::link::{Standing, Stream, cost};
use super::outbound::{Op, Stage, Work};
use crate::table::Id;
use crate::transport::Caching;
use crate::wire::{Frame, Label, MAX_EXTRA};
use crate::{LinkId, Transport};

/// Frames from one link before the others, and other threads, get their turn.
const BURST: usize = 256;
/// With less than this to go, narrow frames let the peer start sooner.
const WORTH_WIDENING: usize = 128 << 10;
const CACHE_LINE: usize = 64;

/// As much of `bytes` as goes in one frame. The rest starts on a cache line, which copies faster.
fn next_piece<'a>(transport: &mut impl Transport, link: LinkId, bytes: Span<'a>) -> Span<'a> {
    let wide = if bytes.len() >= WORTH_WIDENING { transport.widen(link) } else { None };
    let most = wide.map_or(transport.shape().max_body, |payload| payload - MAX_EXTRA);
    if bytes.len() <= most {
        bytes
    } else {
        bytes.take(most - (bytes.as_ptr().addr() + most) % CACHE_LINE)
    }
}

impl Protocol {
    pub(super) fn pump_ready(&mut self, transport: &mut impl Transport) {
        for _ in 0..self.links.ready_count() {
            if let Some(link) = self.links.next_ready() {
                self.pump(transport, link);
            }
        }
    }

    pub(super) fn pump(&mut self, transport: &mut impl Transport, id: LinkId) {
        if self.links[id].standing == Standing::Doomed {
            return;
        }
        for _ in 0..BURST {
            let moved = if self.links[id].control.is_empty() {
                self.pump_backlog(transport, id) | self.pump_stream(transport, id)
            } else {
                self.pump_control(transport, id)
            };
            if !moved {
                let link = &mut self.links[id];
                if link.control.is_empty() && link.owes_grant(self.shape.share) {
                    link.emit(transport, Frame::Credit, Span::EMPTY);
                }
                return;
            }
        }
        self.links.wake(id);
    }

    fn pump_control(&mut self, transport: &mut impl Transport, id: LinkId) -> bool {
        let link = &mut self.links[id];
        let Some((frame, body)) = link.control.pop_front() else { return false };
        if !link.emit(transport, frame, (&body).into()) {
            link.control.push_front((frame, body));
            return false;
        }
        link.control_bytes -= body.len();
        link.reached |= !self.shape.settles_later && !self.shape.confirms;
        self.endpoints[link.endpoint].stir_if_closing(&mut self.queues);
        true
    }

    /// Sends the next frame of the oldest queued operation. Returns whether one went.
    fn pump_backlog(&mut self, transport: &mut impl Transport, link_id: LinkId) -> bool {
        let link = &mut self.links[link_id];
        let Some(id) = link.backlog.front().filter(|_| link.standing == Standing::Open) else {
            return false;
        };
        if self.ops[id].post.fence && link.outstanding > link.backlog.len() {
            return false;
        }
        if self.start_natively(transport, id) {
            return true;
        }
        let (link, op, word) = (&mut self.links[link_id], &mut self.ops[id], id.word());
        let (frame, body) = match op.work {
            Work::Send { label, level } => return self.pump_message(transport, id, label, level),
            Work::Write { reach, data } => (
                Frame::Write { op: word, reach, at: op.moved, data },
                next_piece(transport, link_id, op.span_at(op.moved)),
            ),
            Work::Read { reach } => (Frame::Read { op: word, reach }, Span::EMPTY),
            Work::Atomic { reach, action, element, ref body } => (
                Frame::Atomic { op: word, reach, action, element, fetches: op.buffer.is_some() },
                body.into(),
            ),
        };
        if !link.emit(transport, frame, body) {
            return false;
        }
        if matches!(frame, Frame::Write { .. }) {
            op.moved += body.len();
            if op.moved < op.len {
                return true;
            }
        }
        op.stage = Stage::Sent;
        link.backlog.remove(&mut self.order, id);
        true
    }

    fn pump_message(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Op>,
        label: Label,
        level: CompletionLevel,
    ) -> bool {
        let op = &mut self.ops[id];
        let (link, len) = (&mut self.links[op.link], op.len);
        let Some(buffer) = &op.buffer else { return false };
        let is_small = len <= self.shape.max_eager;
        if is_small && link.credit >= cost(len) {
            let ack = (level == CompletionLevel::Delivery).then_some(id.word());
            let bytes = if buffer.is_contiguous() { buffer.span_at(0) } else { buffer.into() };
            if !link.emit(transport, Frame::Eager { label, ack }, bytes) {
                return false;
            }
            link.credit -= cost(len);
            link.backlog.remove(&mut self.order, id);
            if ack.is_some() {
                op.stage = Stage::Sent;
            } else if self.shape.settles_later && level == CompletionLevel::Transmit {
                op.stage = Stage::Settling;
                link.settling.push_back((link.frames_sent, id));
            } else {
                self.finish(id, None);
            }
        } else if is_small && !link.peer_congested {
            // The credit is on its way back, and waiting for it keeps the message eager.
            return false;
        } else {
            if !is_small && op.offer.is_none() {
                op.offer = transport.offer(link.id, buffer);
            }
            let offer = op.offer;
            if !link.emit(
                transport,
                Frame::Announce { label, op: id.word(), len, offer },
                Span::EMPTY,
            ) {
                return false;
            }
            op.stage = Stage::Announced;
            link.backlog.remove(&mut self.order, id);
        }
        true
    }

    /// Sends the next frame of the oldest stream. Returns whether the stream moved or ended.
    fn pump_stream(&mut self, transport: &mut impl Transport, id: LinkId) -> bool {
        let link = &mut self.links[id];
        let Some(mut stream) = link.streams.pop_front() else { return false };
        let (frame, bytes, at, len, caching) = match &mut stream {
            Stream::Message { op, transfer, at, len, caching } => {
                let Some(op) = self.ops.get(*op) else { return true };
                (Frame::Chunk { transfer: *transfer, at: *at }, op.span_at(*at), at, *len, *caching)
            }
            // The key is checked for each frame, since the region may go at any time.
            Stream::Region { op, reach, at } => match self.regions.span(*reach, Access::READ) {
                Ok(bytes) => (
                    Frame::Reply { op: *op, at: *at },
                    bytes.skip(*at),
                    at,
                    reach.len,
                    Caching::Usual,
                ),
                Err(fault) => {
                    self.links.answer(id, *op, Some(fault));
                    return true;
                }
            },
        };
        let bytes = next_piece(transport, id, bytes.take(len - *at));
        let sent = link.emit_with(transport, frame, bytes, caching);
        *at += if sent { bytes.len() } else { 0 };
        self.streamed |= sent && matches!(frame, Frame::Chunk { .. });
        let endpoint = &self.endpoints[link.endpoint];
        if !sent || *at < len {
            link.streams.push_front(stream);
        } else if let Stream::Region { op, .. } = stream {
            endpoint.count(&mut self.queues, Counted::RemoteReads, true);
            self.links.answer(id, op, None);
        }
        sent
    }
}
