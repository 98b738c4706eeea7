//! How peers and endpoints end, and every operation on them with them.

use selvedge_core::{Address, EndpointType, Error, EventKind, PeerId};

use super::unexpected::Unexpected;
use super::{Connection, Context, Endpoint, Phase};
use crate::queue::{Completions, Queues};
use crate::transport::{Cause, Transport};
use crate::util::PeerKey;
use crate::wire::Frame;
use crate::wireup::{LinkState, supersession};

impl Endpoint {
    /// A thread in `close` waits for frames that make no entry.
    pub(super) fn notify_if_closing(&self, queues: &mut Queues) {
        if self.phase == Phase::Closing {
            queues.notify();
        }
    }

    /// Whether anything would fail, or be freed, if the peer died.
    pub fn awaits(&mut self, key: PeerKey) -> bool {
        let peer = &self.peers[key];
        peer.outstanding() + peer.inbound.receives.len() > 0
            || self.kind == EndpointType::Rdm && peer.id.is_some_and(|id| self.receiver.names(id))
    }

    pub fn handle_down(&mut self, cx: &mut Context, key: PeerKey, cause: Cause) {
        self.peers[key].fail(&mut cx.agenda, cause);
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
            (false, _) => self.end_and_report(cx, transport, key, cause),
            (true, LinkState::Failed) => {
                let cause = supersession(&peer.address);
                self.end_and_report(cx, transport, key, cause);
            }
            (true, _) => {
                tracing::warn!(%cause, "ending a link");
                peer.tell(&mut cx.agenda, Frame::TurnAway, cause.as_bytes().into());
                self.pump(cx, transport, key);
                transport.hang_up(self.peers[key].link());
            }
        }
    }

    /// Ends a link that the peer ended, and tells the program.
    fn end_and_report(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        cause: Cause,
    ) {
        let peer = &self.peers[key];
        let (address, id, is_reached) =
            (peer.address.clone(), peer.id, peer.handshake().is_reached());
        tracing::debug!(%address, %cause, "link down");
        let error = Error::peer_gone(address.clone(), cause);
        let is_named = id.is_some() && self.kind == EndpointType::Rdm;
        if is_named && peer.has_refused_unseen() {
            self.refusals.insert(address.clone(), error.clone());
        }
        self.end_peer(cx, transport, key, &error);
        if self.kind == EndpointType::Msg {
            return self.end_connection(cx, error);
        }
        let others = self.peers.at(&address);
        if is_reached && others.is_empty() {
            self.report(&mut cx.queues, EventKind::peer_left(address, id));
        }
        // A link that is left may be that of a new process at the same address.
        if is_named && (is_reached || others.is_empty()) {
            self.receiver.fail_all(&mut cx.queues, id, &error);
        } else if cx.shape.probes {
            // Receives that stay posted may have been watching only the link that is gone.
            others.into_iter().for_each(|other| transport.watch(self.peers[other].link()));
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
    fn end_peer(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        error: &Error,
    ) {
        let link = self.peers[key].link();
        // First, so that the peer can't go on copying from buffers that are about to be given back.
        cx.close_link(transport, link);
        cx.links.set(link, None);
        for op in self.peers[key].all_ops(&self.sender.ops) {
            self.finish(cx, op, Some(error.clone()));
        }
        cx.agenda.tasks().spent_offers.retain(|(offered_on, _)| *offered_on != link);
        while let Some(receive) = self.peers[key].inbound.receives.front() {
            self.end_rndv(cx, receive, Some(error.clone()));
        }
        self.release_rivals(cx, key);
        self.notify_if_closing(&mut cx.queues);
        let address = &self.peers[key].address;
        self.receiver.unexpected.orphan(key, address, &self.peers.at(address), error);
        self.room.forget_writer(key);
        self.peers.remove(key);
    }

    /// Its address vector has given `address` an id.
    pub fn handle_inserted(&mut self, address: &Address, id: PeerId) {
        let keys = self.peers.at(address);
        keys.iter().for_each(|key| self.peers[*key].id = Some(id));
        self.receiver.unexpected.rename_sender(address, &keys, Some(id));
    }

    /// Its address vector has dropped `address`, which had this id.
    pub fn handle_removed(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        address: &Address,
        id: PeerId,
    ) {
        let error = Error::peer_gone(address.clone(), "it was removed from the address vector");
        for key in self.peers.at(address) {
            self.end_peer(cx, transport, key, &error);
        }
        self.receiver.fail_all(&mut cx.queues, Some(id), &error);
        self.receiver.unexpected.rename_sender(address, &[], None);
        self.refusals.remove(address);
    }

    /// Cancels all that is under way with any peer, and every receive.
    pub(super) fn end_all(&mut self, cx: &mut Context, transport: &mut impl Transport) {
        self.connection = Connection::Ended(Error::Closed.into());
        for key in self.peers.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.end_peer(cx, transport, key, &Error::Cancelled);
        }
        self.receiver.fail_all(&mut cx.queues, None, &Error::Cancelled);
    }

    /// Refuses further posts.
    pub fn begin_close(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Closing;
            // A post that has a route looks no further.
            self.peers.clear_routes();
            self.receiver.ceiling = 0;
        }
    }

    /// Whether closing now would lose nothing that was accepted or promised.
    pub fn is_flushed(&self, cx: &Context) -> bool {
        self.sender.ops.len() == 0 && self.has_sent_silent_posts(cx)
    }

    /// Whether all has left that the program has no entry to wait for.
    pub fn has_sent_silent_posts(&self, cx: &Context) -> bool {
        let ops = &self.sender.ops;
        self.peers
            .iter()
            .all(|(_, peer)| peer.is_flushed(cx.shape) && !peer.has_silent_backlog(ops))
    }

    /// Cancels all that is left, once its lane has been closed. Returns how many sends, RMA and
    /// atomics were among it.
    pub fn finish_close(&mut self, cx: &mut Context, transport: &mut impl Transport) -> usize {
        let unsent = self.sender.ops.len();
        (self.phase, self.lane) = (Phase::Closed, None);
        self.end_all(cx, transport);
        self.release_held(cx, true);
        cx.backpressured.retain(|other| *other != self.key);
        self.receiver.unexpected = Unexpected::new(0);
        tracing::debug!(address = %self.address, unsent, "endpoint closed");
        unsent
    }

    /// Lets go of its queues, and returns any that nobody else holds.
    pub fn leave_queues(&self, queues: &mut Queues) -> [Option<Box<Completions>>; 2] {
        [self.sender.queue, self.receiver.delivery.queue].map(|queue| queues.let_go(queue))
    }

    /// Closes with no count, and returns a queue of the entries that this would have made, to be
    /// dropped outside the lock.
    pub fn abandon(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
    ) -> Option<Box<Completions>> {
        let ((_, bin), own) =
            (cx.queues.open_completions(1), (self.sender.queue, self.receiver.delivery.queue));
        (self.sender.counters, self.receiver.delivery.counters) = Default::default();
        (self.sender.queue, self.receiver.delivery.queue) = (bin, bin);
        self.finish_close(cx, transport);
        (self.sender.queue, self.receiver.delivery.queue) = own;
        cx.queues.let_go(bin)
    }
}
