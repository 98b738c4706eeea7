//! How a peer ends, and every operation on it with it.

use std::mem;

use selvedge_core::provider::Span;
use selvedge_core::{
    CauseKind, Completion, CompletionKind, CompletionLevel, EndpointType, Error, EventKind, Label,
    PeerId, Post,
};

use super::unexpected::Origin;
use super::{Connection, Context, Endpoint};
use crate::peer::Errand;
use crate::proto::rndv::RndvSend;
use crate::proto::{Class, Op, Work};
use crate::transport::{Cause, Transport};
use crate::util::PeerKey;
use crate::wire::{Frame, FrameHeader};
use crate::wireup::{Disconnect, LinkState, supersession};

impl Endpoint {
    /// Whether anything would fail, or be freed, if the peer died.
    pub fn awaits(&mut self, key: PeerKey) -> bool {
        let peer = &self.peers[key];
        peer.outstanding() > 0
            || self.receiver.rndv.of(peer).any(|fetch| !self.receiver.rndv.is_read_ahead(fetch))
            || self.kind == EndpointType::Msg && self.receiver.delivery.outstanding > 0
            || self.receiver.sharing.is_member()
            || self.kind == EndpointType::Rdm && peer.id.is_some_and(|id| self.receiver.names(id))
    }

    pub fn handle_down(&mut self, cx: &mut Context, key: PeerKey, cause: Cause) {
        self.peers[key].fail(&mut cx.agenda, cause);
    }

    /// Takes back a frame that a peer which has ended never read.
    pub fn handle_unread(&mut self, key: PeerKey, header: FrameHeader, payload: Span<'_>) {
        let peer = &mut self.peers[key];
        if self.kind == EndpointType::Rdm
            && !peer.is_silent_successor()
            && let Some((Frame::Eager { label, ack: None }, _, body)) =
                Frame::decode(header, payload)
        {
            peer.unread.push((label, body.to_vec()));
        }
    }

    /// Deals with a peer whose link has failed or was superseded.
    pub fn tear_down(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        cause: Cause,
    ) {
        let peer = &mut self.peers[key];
        match (peer.handshake().is_superseded(), peer.handshake().state()) {
            (false, _)
                if peer.handshake().disconnect == Disconnect::Agreed
                    && matches!(cause.kind(), CauseKind::Ended | CauseKind::Other) =>
            {
                self.end_by_agreement(cx, transport, key)
            }
            (true, LinkState::Failed) => {
                // With its end seen, nothing is in doubt.
                let is_in_doubt = cause.kind() != CauseKind::Ended;
                let cause = supersession(peer.address());
                self.end_and_report(cx, transport, key, cause, is_in_doubt);
            }
            (true, _) => {
                tracing::warn!(%cause, "ending a link");
                peer.tell(
                    &mut cx.agenda,
                    Frame::TurnAway { kind: cause.kind() },
                    cause.as_bytes().into(),
                );
                self.pump(cx, transport, key);
                transport.hang_up(self.peers[key].link());
            }
            (false, _) => {
                let is_in_doubt = !matches!(cause.kind(), CauseKind::Ended | CauseKind::Absent);
                self.end_and_report(cx, transport, key, cause, is_in_doubt);
            }
        }
    }

    /// Ends a link that this side did not choose to end, and tells the program. `is_in_doubt` says that the peer
    /// may live on without the messages that it has not confirmed.
    fn end_and_report(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        cause: Cause,
        is_in_doubt: bool,
    ) {
        // If the program is told of the death, it may take its last messages for lost, so they must not arrive.
        let is_awaited = !self.peers[key].unread.is_empty() && self.awaits(key);
        let peer = &mut self.peers[key];
        let (address, id, is_reached) =
            (peer.address().clone(), peer.id, peer.handshake().is_reached());
        let (unread, unconfirmed) = (
            mem::take(&mut peer.unread),
            if is_in_doubt || peer.is_silent_successor() { peer.unconfirmed() } else { 0 },
        );
        tracing::debug!(%address, %cause, "link down");
        if unconfirmed > 0 && self.kind != EndpointType::Dgram {
            self.report_undelivered(
                cx,
                id,
                Error::undelivered(address.clone(), cause.clone(), unconfirmed as u64),
            );
        }
        let may_be_unstarted =
            matches!(cause.kind(), CauseKind::Absent | CauseKind::Unreachable | CauseKind::Other);
        let error = Error::peer_gone(address.clone(), cause.clone());
        self.end_peer(cx, transport, key, &error);
        if self.kind == EndpointType::Msg {
            return self.end_connection(cx, error);
        }
        let others = self.peers.with_id(&address, id);
        if is_reached && others.is_empty() {
            self.report(&mut cx.queues, EventKind::peer_left(address.clone(), id));
        }
        let Some(id) = id else { return };
        let entry = cx.vectors[self.vector].get_mut(id).ok();
        let is_transient = entry.as_ref().is_none_or(|entry| entry.holder.is_some());
        let has_started = entry.is_none_or(|entry| {
            entry.has_started |= is_reached;
            entry.has_started
        });
        // A link that is left may be that of a new process at the same address.
        if self.kind == EndpointType::Rdm
            && (is_reached || others.is_empty() && (has_started || !may_be_unstarted))
        {
            self.receiver.fail_all(&mut cx.queues, Some(id), &error);
        } else {
            // Receives that stay posted may have been watching only the link that is gone.
            let probing =
                others.iter().map(|other| &self.peers[*other]).filter(|other| other.shape.probes);
            probing.for_each(|other| transport.watch(other.link()));
        }
        match others[..] {
            _ if is_transient => cx.agenda.tasks().errands.push(Errand::Departure(self.vector, id)),
            _ if is_awaited || unread.is_empty() => {}
            [] => self.redeliver(cx, transport, id, unread),
            [other, ..] if self.peers[other].handshake().state() == LinkState::Failed => {
                self.peers[other].unread.extend(unread)
            }
            // It has restarted and called, and newer messages may be ahead of these.
            [other, ..] if self.peers[other].is_chosen => self.report_undelivered(
                cx,
                Some(id),
                Error::undelivered(address, cause, unread.len() as u64),
            ),
            _ => self.redeliver(cx, transport, id, unread),
        }
    }

    fn report_undelivered(&mut self, cx: &mut Context, id: Option<PeerId>, error: Error) {
        tracing::warn!(%error);
        if !self.is_open() {
            self.late_loss = Some(error.clone().into());
        }
        let entry = Completion::new(CompletionKind::Send, self.context, 0, None);
        cx.queues.complete(self.sender.queue, entry.with_peer(id).with_error(error));
    }

    /// Sends what a peer never read to whoever has its address now. A sender on shared memory makes no system call,
    /// so it can't know that a server has restarted until after it has sent.
    fn redeliver(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        id: PeerId,
        unread: Vec<(Label, Vec<u8>)>,
    ) {
        let Ok(key) = self.route_post(cx, transport, Some(id)) else { return };
        self.peers[key].is_successor = true;
        let mut post = Post::default();
        (post.peer, post.silent, post.unreported) = (Some(id), true, true);
        for (label, bytes) in unread {
            let work = Work::Send {
                label,
                level: CompletionLevel::Transmit,
                is_copy: true,
                class: Class::Short,
                rndv: RndvSend::default(),
            };
            let mut op = Op::new(key, post, work, bytes.len(), Some(bytes.into()));
            op.is_repeat = true;
            self.queue(cx, transport, op);
        }
    }

    fn end_connection(&mut self, cx: &mut Context, error: Error) {
        let event = match self.connection {
            Connection::Connecting => Some(EventKind::ConnectFailed(error.clone())),
            Connection::Connected => Some(EventKind::Shutdown(error.clone())),
            Connection::Unused | Connection::Ended(_) => None,
        };
        if let Some(event) = event {
            self.connection = Connection::Ended(error.clone().into());
            self.report(&mut cx.queues, event);
        }
        self.receiver.fail_all(&mut cx.queues, None, &error);
    }

    /// Closes a peer's link, and ends what was under way with it with `error`.
    pub(super) fn end_peer(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        error: &Error,
    ) {
        let peer = &self.peers[key];
        let link = peer.link();
        peer.session().map(|session| cx.sessions.remove(&session.name()));
        // First, so that the peer can't go on copying from buffers that are about to be given back.
        cx.close_link(transport, link);
        cx.links.set(link, None);
        self.peers[key].key_injects(&mut self.sender.ops);
        for op in self.peers[key].all_ops(&self.sender.ops) {
            self.give_up(cx, op, error);
        }
        cx.agenda.tasks().spent_offers.retain(|(offered_on, _)| *offered_on != link);
        self.receiver.rndv.note_link_closed(&self.peers[key]);
        self.lose_requests(cx, key, error);
        self.release_rivals(cx, key);
        self.notify_if_closing(&mut cx.queues);
        self.orphan_bound(key);
        let identity = &self.peers[key].identity;
        self.receiver.unexpected.orphan(key, identity, &self.peers.at(identity.address()));
        self.show_fullness(cx);
        self.room.forget_writer(key);
        self.counts += self.peers[key].counts;
        self.peers.remove(key);
    }

    /// Ends the messages whose payloads a peer will now never send.
    pub(super) fn lose_requests(&mut self, cx: &mut Context, key: PeerKey, error: &Error) {
        let peer = &mut self.peers[key];
        if peer.inbound.unmatched > 0 {
            peer.inbound.unmatched -= self.receiver.unexpected.lose_requests(key, error);
        }
        self.lose_bound(key, error);
        for receive in self.receiver.rndv.of(&self.peers[key]).collect::<Vec<_>>() {
            self.lose_rndv(cx, receive, error);
        }
        self.advance_bound(cx, &Origin::Peer(key));
    }
}
