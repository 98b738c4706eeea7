//! Sorts the frames that come from a peer.

use std::hint::cold_path;
use std::{mem, ptr};

use selvedge_core::provider::Span;
use selvedge_core::{Cause, CauseKind, EndpointType, Error, Label};

use super::delivery::{Envelope, deliver_plain};
use super::landing::Landing;
use super::receiver::Receiver;
use super::removal::REMOVED_US;
use super::unexpected::{Body, Origin};
use super::{Context, Endpoint, Phase};
use crate::matching::Place;
use crate::peer::{Peer, PeerPtr, Source, Stream};
use crate::proto::atomic::{AtomicRequest, MALFORMED};
use crate::proto::rndv::Rts;
use crate::proto::{Op, eager};
use crate::transport::cause::ENDED;
use crate::util::{OpKey, PeerKey, RndvKey, Word};
use crate::wire::{Frame, FrameHeader, Role, Violation};
use crate::wireup::{Handshake, LinkState};

/// A peer's reason for turning this side away goes to logs and terminals.
fn printable(reason: Span<'_>) -> String {
    String::from_utf8_lossy(&reason.take(200).to_vec()).replace(char::is_control, "\u{fffd}")
}

/// Charges a peer for a frame that is a message and nothing more, unless its credit then calls for anything.
#[inline(always)]
fn admit_bare(peer: &mut Peer, header: FrameHeader, payload: Span<'_>) -> Option<Label> {
    let label = header.bare_label().filter(|_| peer.try_charge(eager::cost(payload.len())))?;
    peer.count_arrivals(1, payload.len());
    Some(label)
}

impl Endpoint {
    #[inline(always)]
    pub fn handle_frame(
        &mut self,
        cx: &mut Context,
        ptr: PeerPtr,
        header: FrameHeader,
        payload: Span<'_>,
    ) {
        if let Some(label) = admit_bare(&mut self.peers[ptr], header, payload) {
            return self.handle_eager(cx, ptr, label, payload);
        }
        cold_path();
        let FrameHeader([control, first, second]) = header;
        self.handle_other(cx, ptr, (control, first), second, payload);
    }

    /// Takes a whole message, for which its peer has been charged.
    #[inline(always)]
    fn handle_eager(&mut self, cx: &mut Context, ptr: PeerPtr, label: Label, bytes: Span<'_>) {
        let peer = &self.peers[ptr];
        let envelope = Envelope { label, len: bytes.len(), sender: peer.id };
        let is_taken = self.receiver.deliver_in_order(cx, envelope, bytes)
            || self.receiver.posted.is_empty() && self.store_at_once(peer.key(), envelope, bytes);
        if !is_taken {
            self.search_or_store(cx, ptr, label.words().into(), label.presence(), bytes);
        }
    }

    /// The label comes in pieces, or every caller would have to build it in memory.
    #[cold]
    #[inline(never)]
    fn search_or_store(
        &mut self,
        cx: &mut Context,
        ptr: PeerPtr,
        (tag, data): (u64, u64),
        presence: u16,
        bytes: Span<'_>,
    ) {
        let (peer, label) = (&self.peers[ptr], Label::from_words([tag, data], presence));
        let (key, envelope) = (peer.key(), Envelope { label, len: bytes.len(), sender: peer.id });
        let Some(place) = self.find_posted(key, envelope) else {
            return self.store_eager(cx, key, envelope, bytes);
        };
        let Receiver { posted, delivery, .. } = &mut self.receiver;
        if !self.peers[ptr].inbound.has_bound
            && let Some((_, receive)) = posted.get_mut(place)
            && delivery
                .try_deliver(cx, envelope, |pool| deliver_plain(receive, envelope, bytes, pool))
        {
            // It owns nothing now, and saying so spares a check.
            return mem::forget(posted.remove(place));
        }
        match self.land_posted(cx, key, place, envelope) {
            Some(landing) => {
                let sender = &self.peers[ptr].identity;
                self.receiver.delivery.deliver(&mut cx.queues, landing, envelope, bytes, sender)
            }
            None => self.bind_arrival(
                cx,
                place,
                Origin::Peer(key),
                envelope,
                Body::Long(bytes.to_vec()),
            ),
        }
    }

    /// The oldest receive that may take a message which arrives now.
    #[inline(always)]
    fn find_posted(&mut self, key: PeerKey, envelope: Envelope) -> Option<Place> {
        let place = self.receiver.posted.find(envelope.label, envelope.sender)?;
        if self.peers[key].inbound.has_bound {
            self.find_without_overtaking(key, envelope, place)
        } else {
            Some(place)
        }
    }

    /// Makes room for a message in the receive at `place`, unless that is pooled and must wait.
    fn land_posted(
        &mut self,
        cx: &Context,
        key: PeerKey,
        place: Place,
        envelope: Envelope,
    ) -> Option<Landing> {
        let Receiver { posted, bound, .. } = &mut self.receiver;
        let (filter, receive) = posted.get_mut(place)?;
        if self.peers[key].inbound.has_bound && bound.must_wait(&Origin::Peer(key), filter, receive)
        {
            return None;
        }
        let landing = receive.land(envelope.len, &cx.pool).ok()?;
        if receive.is_spent() {
            posted.remove(place);
        }
        Some(landing)
    }

    fn handle_rts(&mut self, cx: &mut Context, key: PeerKey, envelope: Envelope, rts: Rts) {
        if !self.receiver.unexpected.is_past_cap() {
            self.peers[key].release_share(&mut cx.agenda);
        }
        let Some(place) = self.find_posted(key, envelope) else {
            self.store_rts(cx, key, envelope, rts);
            if self.phase == Phase::Lingering {
                self.decline_requests(cx, key);
            }
            return;
        };
        let Some((filter, receive)) = self.receiver.posted.get_mut(place) else { return };
        let (is_named, is_pooled) = (filter.source.is_some(), receive.pooled_cap().is_some());
        match if is_pooled { None } else { self.land_posted(cx, key, place, envelope) } {
            Some(landing) => self.start_rndv(cx, key, rts, (landing, is_named), envelope),
            None => self.bind_arrival(cx, place, Origin::Peer(key), envelope, Body::Rts(rts)),
        }
    }

    /// Takes a frame that is more than a message. The header comes in pieces, or every caller would have to build it in memory.
    #[cold]
    #[inline(never)]
    fn handle_other(
        &mut self,
        cx: &mut Context,
        ptr: PeerPtr,
        (control, first): (u64, u64),
        second: u64,
        payload: Span<'_>,
    ) {
        let (peer, header) = (&mut self.peers[ptr], FrameHeader([control, first, second]));
        // Where both sides send, every few messages bring credit.
        let (rest, grant) = header.without_credit();
        let Some(label) = admit_bare(peer, rest, payload) else {
            return self.decode(cx, ptr, header, payload);
        };
        match peer.handle_grant(&mut cx.agenda, grant) {
            Ok(()) => self.handle_eager(cx, ptr, label, payload),
            Err(violation) => peer.cut_off(&mut cx.agenda, violation),
        }
    }

    #[inline(never)]
    fn decode(&mut self, cx: &mut Context, ptr: PeerPtr, header: FrameHeader, payload: Span<'_>) {
        let peer = &mut self.peers[ptr];
        let key = peer.key();
        if peer.handshake().state() == LinkState::Failed {
            return;
        }
        let (decoded, was_heard) = (Frame::decode(header, payload), peer.handshake().is_heard());
        let checked = decoded.ok_or("a malformed frame").and_then(|(frame, grant, body)| {
            let is_numbered = match frame {
                Frame::Resume { .. } | Frame::Resumed { .. } => false,
                // Otherwise it comes from a link that was never admitted.
                Frame::TurnAway { .. } => {
                    peer.is_open() && peer.session().is_some_and(|session| !session.is_broken())
                }
                _ => true,
            };
            if is_numbered && let Some(session) = peer.session_mut() {
                session.handle_frame(grant.received)?;
                if session.is_ack_due() {
                    peer.wake(&mut cx.agenda);
                }
            }
            peer.handle_grant(&mut cx.agenda, grant)?;
            if !matches!(frame, Frame::Accept { .. }) {
                peer.wire_up(Handshake::handle_frame);
            }
            peer.check_demands().map(|()| (frame, body))
        });
        if !was_heard && peer.handshake().is_heard() {
            self.pair_links(cx, ptr);
        }
        if let Err(violation) = checked.and_then(|(frame, body)| self.obey(cx, key, frame, body)) {
            self.peers[key].cut_off(&mut cx.agenda, violation);
        }
        self.notify_if_closing(&mut cx.queues);
    }

    fn obey(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        frame: Frame,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[key];
        match frame {
            Frame::TurnAway { kind } => {
                peer.wire_up(Handshake::handle_turn_away);
                peer.fail(&mut cx.agenda, Cause::new(kind, printable(body)));
            }
            Frame::Resumed { received } => self.handle_count(cx, key, received)?,
            // A link of several rails outlives the one that broke.
            Frame::Resume { session, from: Role::Dialer, received }
                if peer.session().is_some_and(|own| {
                    own.is_broken() && own.name() == (session, Role::Acceptor)
                }) =>
            {
                self.handle_count(cx, key, received)?
            }
            Frame::Accept { .. } | Frame::Reject => self.handle_answer(cx, key, frame, body)?,
            Frame::Hello { .. } | Frame::Resume { .. } => return Err("a second greeting"),
            _ if !peer.is_open() => return Err("traffic before its answer"),
            Frame::Credit => {}
            Frame::AckRequest => {
                peer.session_mut().into_iter().for_each(|session| session.want_ack());
                peer.wake(&mut cx.agenda);
            }
            Frame::Eager { label, ack } if ack.is_none() || self.kind != EndpointType::Dgram => {
                peer.charge(&mut cx.agenda, eager::cost(body.len()))?;
                peer.count_arrivals(1, body.len());
                let (has_bound, ptr) = (peer.inbound.has_bound, self.peers.ptr(key));
                if has_bound {
                    self.search_or_store(cx, ptr, label.words().into(), label.presence(), body);
                } else {
                    self.handle_eager(cx, ptr, label, body);
                }
                ack.into_iter().for_each(|op| self.peers[key].ack(&mut cx.agenda, op, None));
            }
            Frame::Eager { .. } => return Err(NOT_A_DATAGRAM),
            _ if self.kind == EndpointType::Dgram => return Err(NOT_A_DATAGRAM),
            Frame::Rts { label, op, len, offer } => {
                peer.count_arrivals(1, len);
                let envelope = Envelope { label, len, sender: peer.id };
                self.handle_rts(cx, key, envelope, Rts { op, offer });
            }
            Frame::Cts { op, .. }
            | Frame::Reply { op, .. }
            | Frame::Ack { op, .. }
            | Frame::Decline { op, .. }
                if peer.has_strays && self.sender.ops.get(OpKey::from_word(op)).is_none() => {}
            Frame::Cts { op, recv, len, caching } => {
                self.awaiting(key, op)?.check_cts(len)?;
                let source = Source::Message { op: OpKey::from_word(op), recv, caching };
                self.start_stream(cx, key, source, len);
            }
            Frame::Chunk { recv, at } => {
                peer.has_headway = true;
                self.handle_chunk(cx, key, RndvKey::from_word(recv), at, body)?;
            }
            Frame::Reply { op, at } => {
                peer.has_headway = true;
                self.awaiting(key, op)?.handle_reply(at, body)?;
            }
            Frame::Ack { op, fault } => {
                if let Some(fault) = self.awaiting(key, op)?.handle_ack(fault)? {
                    self.finish(cx, OpKey::from_word(op), fault.map(Error::Access));
                }
            }
            Frame::Decline { op, kind } => {
                let cause = if kind == CauseKind::Removed { REMOVED_US } else { ENDED };
                let error = Error::peer_gone(peer.address().clone(), cause);
                self.awaiting(key, op)?.check_cts(0)?;
                self.finish(cx, OpKey::from_word(op), Some(error));
            }
            Frame::Abort => self.handle_abort(cx, key),
            Frame::Disconnect => self.handle_disconnect(cx, key),
            Frame::DisconnectReply { is_agreed } => {
                self.handle_disconnect_reply(cx, key, is_agreed)?
            }
            Frame::Write { op, range, at, data } => {
                self.handle_write(cx, key, (op, range, at, data), body)?
            }
            Frame::Read { op, range } => {
                self.start_stream(cx, key, Source::Region { op, range }, range.len)
            }
            // Its reply would not fit in a frame.
            Frame::Atomic { range, .. } if range.len > peer.shape.max_body => {
                return Err(MALFORMED);
            }
            Frame::Atomic { op, range, action, element, fetches } => {
                let request =
                    AtomicRequest::new(range, action, element, fetches, body.to_vec().into())?;
                self.handle_atomic(cx, key, op, &request);
            }
        }
        Ok(())
    }

    /// The operation that a peer names, if it is waiting on that peer.
    fn awaiting(&mut self, peer: PeerKey, op: u64) -> Result<&mut Op, Violation> {
        self.sender.ops.awaiting(OpKey::from_word(op), peer).ok_or("an answer to no operation")
    }

    fn start_stream(&mut self, cx: &mut Context, key: PeerKey, source: Source, len: usize) {
        self.peers[key].inbound.streams.push_back(Stream { source, at: 0, len });
        self.wake(cx, key);
    }

    pub fn is_open_to(&self, key: PeerKey) -> bool {
        self.peers[key].is_open()
    }

    /// Where the body of a part of a long frame belongs, if anywhere. It is memory of an operation or
    /// a region, which is never lent as a slice, and is dropped only once the worker is unlocked.
    pub fn room_for_part(&mut self, cx: &Context, key: PeerKey, part: Frame) -> Option<*mut [u8]> {
        match part {
            _ if !self.is_open_to(key) => None,
            Frame::Chunk { recv, at } => self.room_for_chunk(key, RndvKey::from_word(recv), at),
            Frame::Reply { op, at } => self.awaiting(key, op).ok()?.room_for_reply(at),
            Frame::Write { range, at, .. } => {
                let room = self.peers[key].inbound.rma.room_for_write(&cx.regions, range, at)?;
                Some(ptr::slice_from_raw_parts_mut(room.as_ptr().cast_mut(), room.len()))
            }
            _ => None,
        }
    }

    /// Checks a part as a frame of its own would be. Copying its bytes onto themselves costs nothing.
    pub fn handle_part(&mut self, cx: &mut Context, key: PeerKey, part: Frame, bytes: Span<'_>) {
        if !bytes.is_empty()
            && self.is_open_to(key)
            && let Err(violation) = self.obey(cx, key, part, bytes)
        {
            self.peers[key].cut_off(&mut cx.agenda, violation);
        }
    }
}

const NOT_A_DATAGRAM: Violation = "more than datagrams";
