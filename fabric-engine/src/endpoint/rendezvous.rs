//! Drives a matched RTS until its payload is in.

use std::ptr;

use selvedge_core::provider::Span;
use selvedge_core::{Buffer, Completion, CompletionKind, Error, Label};
use slotmap::SlotMap;

use super::delivery::Envelope;
use super::landing::Landing;
use super::unexpected::Body;
use super::{Context, Endpoint};
use crate::peer::Peer;
use crate::proto::race::Record;
use crate::proto::rndv::{RndvRecv, Rts, UNASKED};
use crate::transport::{Direction, Far, Move, Subject, Ticket, Transport};
use crate::util::{BoundKey, Neighbours, PeerKey, RndvKey};
use crate::wire::{Caching, Violation};

/// Bytes to copy directly before other peers and threads get their turn.
pub(crate) const PULL_BURST: usize = 1 << 20;

/// What becomes of a payload that is fetched into a buffer other than the program's.
pub(super) enum Sequel {
    /// It goes to the pooled receive that waits for it.
    Bound(BoundKey),
    /// That receive has been given another message, and this one is among the unexpected.
    Store,
    /// A receive with a buffer of its own has since matched it.
    Receive(Landing),
    Discard,
    /// It is [read ahead](super::read_ahead), and waits here for a receive to match its message.
    Ahead,
}

struct Matched {
    peer: PeerKey,
    /// With none, `landing` is the receive's, and its entry follows.
    sequel: Option<Sequel>,
    /// Whether its receive names the sender.
    is_named: bool,
    /// Whether a device is writing its buffer.
    is_moving: bool,
    /// How it ends once the device has let go.
    doom: Option<Box<Error>>,
    landing: Landing,
    envelope: Envelope,
    rndv: RndvRecv,
}

#[derive(Default)]
pub(super) struct RndvRecvs {
    table: SlotMap<RndvKey, Matched>,
    /// Each is in its peer's list.
    order: Neighbours<RndvKey>,
}

impl RndvRecvs {
    pub fn of(&self, peer: &Peer) -> impl Iterator<Item = RndvKey> {
        peer.inbound.receives.iter(&self.order)
    }

    pub fn rts(&self, key: RndvKey) -> Option<Rts> {
        Some(self.table.get(key)?.rndv.rts())
    }

    pub fn is_named(&self, key: RndvKey) -> bool {
        self.table[key].is_named
    }

    pub fn is_moving(&self, key: RndvKey) -> bool {
        self.table[key].is_moving
    }

    pub fn is_stored(&self, key: RndvKey) -> bool {
        self.table.get(key).is_some_and(|one| matches!(one.sequel, Some(Sequel::Store)))
    }

    pub fn is_read_ahead(&self, key: RndvKey) -> bool {
        matches!(self.table[key].sequel, Some(Sequel::Ahead))
    }

    /// Whether any payload is on its way to the pool.
    pub fn fills_pool_buffers(&self) -> bool {
        self.table
            .values()
            .any(|one| !matches!(one.sequel, None | Some(Sequel::Ahead)) && one.rndv.len() > 0)
    }

    /// No device writes to the buffers of a link that has been closed.
    pub fn note_link_closed(&mut self, peer: &Peer) {
        peer.inbound.receives.iter(&self.order).for_each(|key| self.table[key].is_moving = false);
    }

    /// Hands a payload that is being fetched to a receive with a buffer of its own.
    pub fn hand_over(&mut self, key: RndvKey, landing: Landing, is_named: bool) {
        self.table[key].is_named = is_named;
        self.redirect(key, Sequel::Receive(landing));
    }

    pub fn redirect(&mut self, key: RndvKey, sequel: Sequel) {
        self.table[key].sequel = Some(sequel);
    }

    /// The labels of a peer's lagging messages.
    pub fn lagging(&self, peer: &Peer) -> impl Iterator<Item = Label> {
        let all = self.of(peer).map(|key| &self.table[key]);
        all.filter(|one| matches!(one.sequel, Some(Sequel::Store))).map(|one| one.envelope.label)
    }
}

/// How far a receive has got, while its offer can be pulled and its link lives.
#[derive(Clone, Copy)]
pub(crate) struct Headway {
    pub peer: PeerKey,
    pub len: usize,
    pub left: usize,
    pub asked_for: Option<Caching>,
}

/// Copies bytes that are in no cache. Reading four places by turns keeps more misses in flight, and is
/// half as fast again.
fn write_interleaved(buffer: &mut Buffer, at: usize, bytes: Span<'_>) {
    const PIECE: usize = 256;
    let quarter = bytes.len().div_ceil(4).next_multiple_of(PIECE);
    for step in (0..quarter).step_by(PIECE) {
        for start in [0, 1, 2, 3].map(|rank| rank * quarter + step) {
            buffer.write_at(at + start, bytes.skip(start).take(PIECE));
        }
    }
}

impl Endpoint {
    #[inline(never)]
    pub(super) fn start_rndv(
        &mut self,
        cx: &mut Context,
        peer: PeerKey,
        rts: Rts,
        (landing, is_named): (Landing, bool),
        envelope: Envelope,
    ) {
        let is_empty = envelope.len.min(landing.buffer.len()) == 0;
        let key = self.fetch(cx, (peer, rts, envelope), landing, None);
        self.receiver.rndv.table[key].is_named = is_named;
        if is_empty {
            self.end_rndv(cx, key, None);
        }
    }

    /// Fills a buffer with a payload, of which some or all may have been read ahead.
    pub(super) fn fetch(
        &mut self,
        cx: &mut Context,
        message: (PeerKey, Rts, Envelope),
        mut landing: Landing,
        sequel: Option<Sequel>,
    ) -> RndvKey {
        let (peer, rts, envelope) = message;
        if landing.buffer.is_empty() {
            self.forget_read_ahead(peer, rts.op);
        }
        let Some(key) = self.receiver.read_ahead.take(peer, rts.op) else {
            return self.start_fetch(cx, message, landing, sequel);
        };
        let matched = &mut self.receiver.rndv.table[key];
        landing.buffer.write_at(0, matched.landing.buffer.span_at(0));
        (matched.landing, matched.sequel, matched.envelope) = (landing, sequel, envelope);
        if matched.rndv.left() == 0 {
            cx.agenda.tasks().pulls.push_back((self.key, key));
        }
        key
    }

    /// Drops what was read ahead for a message that needs none of it.
    pub(super) fn forget_read_ahead(&mut self, peer: PeerKey, op: u64) {
        if let Some(key) = self.receiver.read_ahead.take(peer, op) {
            let RndvRecvs { table, order } = &mut self.receiver.rndv;
            table.remove(key);
            self.peers[peer].inbound.receives.remove(order, key);
            self.peers[peer].has_strays = true;
        }
    }

    /// Starts to fill a buffer with a payload. If none of it fits, nothing follows.
    pub(super) fn start_fetch(
        &mut self,
        cx: &mut Context,
        (peer, rts, envelope): (PeerKey, Rts, Envelope),
        landing: Landing,
        sequel: Option<Sequel>,
    ) -> RndvKey {
        let len = envelope.len.min(landing.buffer.len());
        let RndvRecvs { table, order } = &mut self.receiver.rndv;
        let key = table.insert(Matched {
            peer,
            sequel,
            is_named: false,
            is_moving: false,
            doom: None,
            landing,
            envelope,
            rndv: RndvRecv::new(rts, len),
        });
        self.peers[peer].inbound.receives.push_back(order, key);
        match rts.offer {
            _ if len == 0 => {}
            Some(_) => cx.agenda.tasks().pulls.push_back((self.key, key)),
            None => self.ask_for_chunks(cx, key, Caching::Usual),
        }
        key
    }

    /// Sends a CTS, unless there has been one.
    pub fn ask_for_chunks(&mut self, cx: &mut Context, key: RndvKey, caching: Caching) {
        let Matched { peer, rndv, .. } = &mut self.receiver.rndv.table[key];
        if let Some(cts) = rndv.poll_cts(key, caching) {
            self.peers[*peer].tell(&mut cx.agenda, cts, Vec::new());
        }
    }

    fn give_up_offer(&mut self, cx: &mut Context, key: RndvKey) {
        let Matched { rndv, is_moving, .. } = &mut self.receiver.rndv.table[key];
        rndv.give_up_offer();
        *is_moving = false;
        self.ask_for_chunks(cx, key, Caching::Usual);
    }

    /// Describes the message that is on its way to the buffer of the receive with this context.
    pub fn arriving(&self, context: u64) -> Option<Completion> {
        let is_it = |one: &&Matched| match &one.sequel {
            None => one.landing.context == context,
            Some(Sequel::Receive(own)) => own.context == context,
            Some(_) => false,
        };
        let Matched { peer, envelope, .. } = self.receiver.rndv.table.values().find(is_it)?;
        let peer = &self.peers[*peer];
        Some(self.receiver.delivery.describe(
            CompletionKind::Peek,
            context,
            Envelope { sender: peer.id, ..*envelope },
            &peer.identity,
        ))
    }

    pub fn is_receiving(&self, key: RndvKey) -> bool {
        self.receiver.rndv.table.contains_key(key)
    }

    pub fn headway(&self, key: RndvKey) -> Option<Headway> {
        let &Matched { peer, ref rndv, .. } = self.receiver.rndv.table.get(key)?;
        let headway =
            Headway { peer, len: rndv.len(), left: rndv.left(), asked_for: rndv.asked_for() };
        (rndv.offer().is_some() && self.peers[peer].is_open()).then_some(headway)
    }

    pub fn race_record(&mut self, Headway { peer, len, .. }: Headway) -> &mut Record {
        // Chunks may come after a pull has ended their receive.
        self.peers[peer].has_strays = true;
        self.peers[peer].inbound.races.get_or_insert_default().of(len)
    }

    /// Takes one turn at a receive's offer. Returns the bytes that it set out to copy here.
    pub fn pull(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: RndvKey,
    ) -> usize {
        let Some(Matched { peer, landing, rndv, is_moving, .. }) =
            self.receiver.rndv.table.get_mut(key)
        else {
            return 0;
        };
        if rndv.left() == 0 {
            self.end_rndv(cx, key, None);
            return 0;
        }
        let Some(offer) = rndv.offer() else { return 0 };
        let (link, len, left) = (self.peers[*peer].link(), rndv.len(), rndv.left());
        if transport.pulls_slowly(link, offer) {
            cx.agenda.tasks().races.push_back((self.key, key));
            return 0;
        }
        let (ticket, far) = (Ticket(self.key, Subject::Rndv(key)), Far::Offered(offer));
        let job =
            Move { ticket, direction: Direction::Read, far, len, buffer: &mut landing.buffer };
        if left == len && transport.start(link, job) {
            *is_moving = true;
            return 0;
        }
        self.pull_tail(cx, transport, key, PULL_BURST);
        if self.receiver.rndv.table.get(key).is_some_and(|rest| rest.rndv.asked_for().is_none()) {
            cx.agenda.tasks().pulls.push_back((self.key, key));
        }
        left
    }

    /// Copies up to `most` bytes from the back of the offer.
    pub fn pull_tail(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: RndvKey,
        most: usize,
    ) {
        let Matched { peer, landing, rndv, .. } = &mut self.receiver.rndv.table[key];
        let (link, tail) = (self.peers[*peer].link(), rndv.tail(most));
        let mut at = tail.start;
        while at < tail.end {
            let pull = |offer| transport.pull(link, offer, at, tail.end - at, &mut landing.buffer);
            match rndv.offer().and_then(pull) {
                Some(copied @ 1..) => at += copied,
                _ => return self.give_up_offer(cx, key),
            }
        }
        rndv.pulled(tail.start);
        if rndv.left() == 0 {
            self.end_rndv(cx, key, None);
        }
    }

    /// The device has read an offer, or has failed to.
    pub fn handle_pulled(&mut self, cx: &mut Context, key: RndvKey, succeeded: bool) {
        let doom = self.receiver.rndv.table.get_mut(key).and_then(|matched| matched.doom.take());
        if succeeded || doom.is_some() {
            self.end_rndv(cx, key, doom.map(|error| *error));
        } else if self.is_receiving(key) {
            self.give_up_offer(cx, key);
        }
    }

    pub(super) fn room_for_chunk(
        &mut self,
        peer: PeerKey,
        key: RndvKey,
        at: usize,
    ) -> Option<*mut [u8]> {
        let matched =
            self.receiver.rndv.table.get_mut(key).filter(|matched| matched.peer == peer)?;
        let (most, room) = (matched.rndv.room_for_chunk(at)?, matched.landing.buffer.room_at(at));
        Some(ptr::slice_from_raw_parts_mut(room.cast(), room.len().min(most)))
    }

    pub(super) fn handle_chunk(
        &mut self,
        cx: &mut Context,
        peer: PeerKey,
        key: RndvKey,
        at: usize,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let matched = match self.receiver.rndv.table.get_mut(key) {
            Some(matched) if matched.peer == peer => matched,
            None if self.peers[peer].has_strays => return Ok(()),
            _ => return Err(UNASKED),
        };
        matched.rndv.handle_chunk(at, body.len())?;
        match matched.rndv.asked_for() {
            Some(Caching::Bypass) => write_interleaved(&mut matched.landing.buffer, at, body),
            _ => matched.landing.buffer.write_at(at, body),
        }
        if matched.rndv.left() == 0 && !matches!(matched.sequel, Some(Sequel::Ahead)) {
            self.end_rndv(cx, key, None);
        }
        Ok(())
    }

    /// Fails a receive whose payload will never come, as soon as no device has its buffer.
    pub(super) fn lose_rndv(&mut self, cx: &mut Context, key: RndvKey, error: &Error) {
        match self.receiver.rndv.table.get_mut(key) {
            Some(matched) if matched.is_moving => matched.doom = Some(error.clone().into()),
            _ => self.end_rndv(cx, key, Some(error.clone())),
        }
    }

    pub(super) fn end_rndv(&mut self, cx: &mut Context, key: RndvKey, lost: Option<Error>) {
        let RndvRecvs { table, order } = &mut self.receiver.rndv;
        let Some(Matched { peer: from, sequel, is_named, landing, envelope, rndv, .. }) =
            table.remove(key)
        else {
            return;
        };
        let (peer, rts, delivery) =
            (&mut self.peers[from], rndv.rts(), &mut self.receiver.delivery);
        peer.inbound.receives.remove(order, key);
        match (sequel, lost) {
            (None, lost) => {
                if lost.is_none() {
                    peer.ack(&mut cx.agenda, rts.op, None);
                }
                return delivery.complete(&mut cx.queues, landing, envelope, lost, &peer.identity);
            }
            (Some(Sequel::Bound(bound)), None) => {
                return self.handle_fetched(cx, bound, Body::Rts(rts), Some(landing.buffer));
            }
            (Some(Sequel::Bound(bound)), Some(error)) => {
                self.handle_fetched(cx, bound, Body::Lost(error.into()), None)
            }
            (Some(Sequel::Store), lost) => {
                let body = lost.map_or_else(
                    || self.keep_fetched(cx, (from, rts, envelope), &landing.buffer),
                    |error| Body::Lost(error.into()),
                );
                let is_whole = self.receiver.unexpected.end_lag(from, key, body);
                self.peers[from].inbound.unmatched -= usize::from(is_whole);
                self.rematch(cx);
            }
            (Some(Sequel::Receive(own)), None)
                if landing.buffer.len() < envelope.len.min(own.buffer.len()) =>
            {
                self.start_rndv(cx, from, rts, (own, is_named), envelope)
            }
            (Some(Sequel::Receive(own)), None) => {
                peer.ack(&mut cx.agenda, rts.op, None);
                delivery.deliver(
                    &mut cx.queues,
                    own,
                    envelope,
                    landing.buffer.span_at(0),
                    &peer.identity,
                );
            }
            (Some(Sequel::Receive(own)), lost) => {
                delivery.complete(&mut cx.queues, own, envelope, lost, &peer.identity)
            }
            (Some(Sequel::Discard), None) => peer.ack(&mut cx.agenda, rts.op, None),
            (Some(Sequel::Discard), Some(_)) => {}
            (Some(Sequel::Ahead), _) => _ = self.receiver.read_ahead.take(from, rts.op),
        }
        cx.queues.drop_later(Some(landing.buffer));
    }

    /// The body with which a message is stored once its payload has been fetched. If only its start was, it
    /// stays an RTS, since a later receive may take more.
    pub(super) fn keep_fetched(
        &mut self,
        cx: &mut Context,
        (peer, rts, envelope): (PeerKey, Rts, Envelope),
        fetched: &Buffer,
    ) -> Body {
        if fetched.len() < envelope.len {
            return Body::Rts(rts);
        }
        self.peers[peer].ack(&mut cx.agenda, rts.op, None);
        Body::Long(fetched.to_vec())
    }
}

#[test]
fn an_interleaved_copy_places_every_byte_and_no_other() {
    for len in [0, 1, 255, 1024, 1025, 65_496] {
        let (bytes, mut buffer) =
            (Vec::from_iter((0..len).map(|at| (at % 251) as u8 + 1)), Buffer::zeroed(len + 10));
        write_interleaved(&mut buffer, 3, (&bytes).into());
        assert!(*buffer == [&[0; 3][..], &bytes, &[0; 7]].concat(), "{len}");
    }
}
