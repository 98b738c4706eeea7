//! Turns what waits for a peer into frames: control first, then the backlog and streams by turns.

use selvedge_core::provider::Span;
use selvedge_core::{Access, CompletionLevel, Counted};

use super::{Context, Endpoint};
use crate::peer::{Keep, Source, Stream};
use crate::proto::rma::PIECE;
use crate::proto::{Op, Stage, Work, eager};
use crate::transport::{Direction, LinkId, Move, Subject, Ticket, Transport};
use crate::util::{OpKey, PeerKey, Word};
use crate::wire::{Caching, Frame, Handling, MAX_EXTRA};
use crate::wireup::LinkState;

/// Frames to one peer before the others, and other threads, get their turn.
const BURST: usize = 256;
/// With less than this to go, narrow frames let the peer start sooner.
const WORTH_WIDENING: usize = 128 << 10;
const CACHE_LINE: usize = 64;

/// As much of `bytes` as goes in one frame. The rest starts on a cache line, which copies faster.
fn next_piece<'a>(transport: &mut impl Transport, link: LinkId, bytes: Span<'a>) -> Span<'a> {
    let wide = if bytes.len() >= WORTH_WIDENING { transport.widen(link) } else { None };
    let most = wide.map_or(transport.shape_of(link).max_body, |payload| payload - MAX_EXTRA);
    if bytes.len() <= most {
        bytes
    } else {
        bytes.take(most - (bytes.as_ptr().addr() + most) % CACHE_LINE)
    }
}

/// What came of trying to send an operation's next frame.
enum Step {
    Blocked,
    Partway,
    /// All of it has left, and it is at this stage, or complete.
    Left(Option<Stage>),
}

impl Endpoint {
    /// Pumps a peer that was on the agenda.
    pub fn pump_woken(&mut self, cx: &mut Context, transport: &mut impl Transport, key: PeerKey) {
        self.peers[key].woken();
        self.pump(cx, transport, key);
    }

    pub fn wake(&mut self, cx: &mut Context, key: PeerKey) {
        self.peers[key].wake(&mut cx.agenda);
    }

    pub fn pump(&mut self, cx: &mut Context, transport: &mut impl Transport, key: PeerKey) {
        let peer = &mut self.peers[key];
        if peer.handshake().state() == LinkState::Failed
            || transport.may_resume() && !peer.catch_up(transport, &self.sender.ops, &cx.regions)
        {
            return;
        }
        let mut copied = 0;
        for _ in 0..BURST {
            let has_moved = if self.peers[key].has_control() {
                self.notify_if_closing(&mut cx.queues);
                self.peers[key].send_control(transport)
            } else {
                self.pump_backlog(cx, transport, key, &mut copied)
                    | self.pump_stream(cx, transport, key)
            };
            if !has_moved {
                return self.peers[key].send_grant_if_due(transport);
            }
            if copied >= PIECE {
                break;
            }
        }
        self.wake(cx, key);
    }

    /// Moves the oldest queued operation on, by a frame or by a piece that it adds to `copied`. Returns whether it did.
    fn pump_backlog(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        copied: &mut usize,
    ) -> bool {
        let Some(op) = self.peers[key].next_op(&self.sender.ops) else { return false };
        if let Some(doom) = self.sender.ops[op].doom.take() {
            self.finish(cx, op, Some(*doom));
            return true;
        }
        if self.reach_queued(cx, transport, op, copied) {
            return true;
        }
        match self.step(transport, key, op) {
            Step::Blocked => return false,
            Step::Partway => self.peers[key].has_headway = true,
            Step::Left(Some(stage)) => self.peers[key].launch_op(&mut self.sender.ops, op, stage),
            Step::Left(None) => {
                let peer = &mut self.peers[key];
                peer.promise(peer.shape.settles_later);
                self.finish(cx, op, None);
            }
        }
        true
    }

    fn step(&mut self, transport: &mut impl Transport, peer: PeerKey, key: OpKey) -> Step {
        let (peer, Op { work, buffer, len, .. }) =
            (&mut self.peers[peer], &mut self.sender.ops[key]);
        let (link, len, shape, usual) =
            (peer.link(), *len, transport.shape_of(peer.link()), Handling::default());
        let left = |has_gone, stage| if has_gone { Step::Left(stage) } else { Step::Blocked };
        match (work, buffer) {
            (Work::Send { label, level, rndv, .. }, Some(buffer)) => {
                let is_short = len <= shape.max_eager;
                // Only an RTS is answered at its match.
                let may_be_eager = is_short && *level < CompletionLevel::Match;
                if may_be_eager && eager::cost(len) <= peer.credits().available() {
                    let ack = (*level == CompletionLevel::Delivery).then_some(key.word());
                    let gathered =
                        if buffer.is_contiguous() { Vec::new() } else { buffer.gather() };
                    let bytes = buffer.span().unwrap_or((&gathered).into());
                    let has_gone =
                        peer.send_eager(&mut peer.outlet(transport, usual), (*label, ack), bytes);
                    return left(has_gone, eager::stage_after(*level, shape));
                }
                if may_be_eager && !peer.credits().is_peer_congested() {
                    // The credit is on its way back, and waiting for it keeps the message eager.
                    return Step::Blocked;
                }
                let offer = || if is_short { None } else { transport.offer(link, buffer) };
                let rts = rndv.rts(key, *label, len, offer);
                let has_gone = peer.emit(transport, rts, Span::EMPTY, usual);
                if has_gone {
                    rndv.rts_sent();
                }
                left(has_gone, Some(Stage::Sent))
            }
            (Work::Rma(rma), Some(buffer)) => {
                let (ticket, direction) = (Ticket(self.key, Subject::Op(key)), rma.direction());
                if let Some(far) = rma.poll_move()
                    && transport.start(link, Move { ticket, direction, far, len, buffer })
                {
                    return Step::Left(Some(Stage::Moving));
                }
                let body = match direction {
                    Direction::Read => Span::EMPTY,
                    Direction::Write => {
                        next_piece(transport, link, buffer.span_at(rma.position()).take(rma.left()))
                    }
                };
                let place = Keep::InOp { op: key, at: rma.position() };
                match peer.emit_part(transport, rma.frame(key), (body, place), usual) {
                    true if !rma.sent(body.len()) => Step::Partway,
                    has_gone => left(has_gone, Some(Stage::Sent)),
                }
            }
            (Work::Atomic(request), _) => {
                let (frame, body) = request.frame(key);
                left(peer.emit(transport, frame, body, usual), Some(Stage::Sent))
            }
            (_, None) => unreachable!("a queued send or RMA has its buffer"),
        }
    }

    /// Sends the next frame of the oldest stream. Returns whether the stream moved or ended.
    fn pump_stream(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
    ) -> bool {
        let peer = &mut self.peers[key];
        let Some(Stream { source, at, len }) = peer.inbound.streams.pop_front() else {
            return false;
        };
        let (frame, bytes, place, caching) = match source {
            Source::Message { op, recv, caching } => {
                // The peer has pulled the rest, and has acknowledged the message.
                let Some(found) = self.sender.ops.get(op) else { return true };
                (Frame::Chunk { recv, at }, found.span_at(at), Keep::InOp { op, at }, caching)
            }
            // The key is checked for each frame, since the region may go at any time.
            Source::Region { op, range } => match cx.regions.span(range, Access::READ) {
                Ok(bytes) => (
                    Frame::Reply { op, at },
                    bytes.skip(at),
                    Keep::InRegion { range, at },
                    Caching::Usual,
                ),
                Err(fault) => {
                    peer.ack(&mut cx.agenda, op, Some(fault));
                    return true;
                }
            },
        };
        let bytes = next_piece(transport, peer.link(), bytes.take(len - at));
        let has_gone = peer.emit_part(
            transport,
            frame,
            (bytes, place),
            Handling { caching, ..Handling::default() },
        );
        peer.has_headway |= has_gone;
        let at = at + if has_gone { bytes.len() } else { 0 };
        cx.has_streamed |= has_gone && matches!(source, Source::Message { .. });
        if !has_gone || at < len {
            peer.inbound.streams.push_front(Stream { source, at, len });
        } else if let Source::Region { op, .. } = source {
            self.remote_counters.count(&mut cx.queues, Counted::RemoteReads, 1, true);
            peer.ack(&mut cx.agenda, op, None);
        }
        has_gone
    }
}
