//! How an endpoint closes: what it waits for, and what becomes of the rest.

use selvedge_core::{CauseKind, EndpointType, Error};

use super::unexpected::Unexpected;
use super::{Connection, Context, Endpoint, Phase};
use crate::peer::{Errand, Peer, Session};
use crate::queue::{Completions, Queues};
use crate::transport::{Transit, Transport};
use crate::util::PeerKey;
use crate::wire::Frame;

/// How the messages that a peer has not acknowledged are getting on.
fn transit_of(peer: &Peer, transport: &impl Transport) -> Transit {
    if peer.session().is_some_and(Session::has_unacked_messages) {
        transport.transit(peer.link())
    } else {
        Transit::Clear
    }
}

impl Endpoint {
    /// A thread in `close` waits for frames that make no entry.
    pub(super) fn notify_if_closing(&self, queues: &mut Queues) {
        if !self.is_open() {
            queues.notify();
        }
    }

    fn peer_keys(&self, is_wanted: impl Fn(&Peer) -> bool) -> Vec<PeerKey> {
        self.peers.iter().filter(|(_, peer)| is_wanted(peer)).map(|(key, _)| key).collect()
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
    pub fn is_flushed(&self) -> bool {
        self.sender.ops.len() == 0 && self.is_quiet()
    }

    /// The same, but for the operations that have an entry to wait for.
    pub fn is_quiet(&self) -> bool {
        self.sender.ops.silent() == 0 && self.peers.iter().all(|(_, peer)| peer.is_flushed())
    }

    /// Whether closing now would lose no message whose sender can't be told.
    pub fn owes_nothing(&self) -> bool {
        self.sender.ops.silent() == 0 && !self.peers.iter().any(|(_, peer)| peer.is_owed_messages())
    }

    /// Declines the messages that no receive can now match. Their senders may be closing too, and waiting for them.
    pub fn linger(&mut self, cx: &mut Context) {
        if self.phase == Phase::Closing {
            self.phase = Phase::Lingering;
            for key in self.peer_keys(|peer| peer.inbound.unmatched > 0) {
                self.decline_requests(cx, key);
            }
        }
    }

    pub(super) fn decline_requests(&mut self, cx: &mut Context, key: PeerKey) {
        let ops = self.receiver.unexpected.withdraw_requests(key);
        self.peers[key].inbound.unmatched -= ops.len();
        for op in ops {
            self.forget_read_ahead(key, op);
            self.peers[key].tell(
                &mut cx.agenda,
                Frame::Decline { op, kind: CauseKind::Ended },
                Vec::new(),
            );
        }
    }

    /// Asks the peers whose paths could still lose completed sends to say that they have them. Returns those peers.
    pub fn ask_for_acks(&mut self, cx: &mut Context, transport: &impl Transport) -> Vec<PeerKey> {
        let unsure = self.peer_keys(|peer| {
            peer.session().is_some_and(Session::has_unacked_messages)
                && transport.may_break(peer.link())
        });
        unsure
            .iter()
            .for_each(|key| self.peers[*key].tell(&mut cx.agenda, Frame::AckRequest, Vec::new()));
        unsure
    }

    /// The peers that have been sent messages, and may yet turn this endpoint away.
    pub fn unanswered(&self) -> Vec<PeerKey> {
        self.peer_keys(|peer| {
            self.kind == EndpointType::Rdm
                && peer.handshake().is_unanswered()
                && peer.unconfirmed() > 0
        })
    }

    pub fn is_sure_of(&self, key: PeerKey) -> bool {
        !self.peers.contains(key) || self.peers[key].unconfirmed() == 0
    }

    /// Whether the peer's host has yet to get some completed sends.
    pub fn has_messages_in_transit(&self, transport: &impl Transport, key: PeerKey) -> bool {
        self.peers.contains(key) && transit_of(&self.peers[key], transport) != Transit::Clear
    }

    /// What was reported as undelivered while it was closing, when its queue may no longer be read.
    pub fn take_late_loss(&mut self) -> Option<Error> {
        self.late_loss.take().map(|error| *error)
    }

    /// Cancels all that is under way with any peer, and every receive.
    pub(super) fn end_all(&mut self, cx: &mut Context, transport: &mut impl Transport) {
        self.connection = Connection::Ended(Error::Closed.into());
        // First, so that none of them takes a message that a peer's end sets free.
        self.receiver.fail_all(&mut cx.queues, None, &Error::Cancelled);
        for key in self.peer_keys(|_| true) {
            let id = self.peers[key].id.filter(|id| id.is_transient());
            cx.agenda.tasks().errands.extend(id.map(|id| Errand::Departure(self.vector, id)));
            self.end_peer(cx, transport, key, &Error::Cancelled);
        }
        self.cancel_all_bound(cx);
    }

    /// The completed sends that closing now would lose.
    fn owed_messages(&self, transport: &impl Transport) -> usize {
        self.peers
            .iter()
            .filter(|(_, peer)| {
                peer.is_owed_messages() || transit_of(peer, transport) == Transit::Stalled
            })
            .map(|(_, peer)| peer.unconfirmed().max(1))
            .sum()
    }

    /// Cancels all that is left, once its lane has been closed. Returns how many sends, RMA and
    /// atomics were among it.
    pub fn finish_close(&mut self, cx: &mut Context, transport: &mut impl Transport) -> usize {
        let unsent = self.sender.ops.len() + self.owed_messages(transport);
        self.warn_of_unmatched(cx);
        (self.phase, self.lane) = (Phase::Closed, None);
        self.end_all(cx, transport);
        self.release_held(cx, true);
        cx.backpressured.retain(|other| *other != self.key);
        cx.timers.clear(self.key);
        self.receiver.unexpected = Unexpected::new(0);
        tracing::debug!(address = %self.address, unsent, "endpoint closed");
        unsent
    }

    /// Lets go of its queues, and returns any that nobody else holds.
    pub fn leave_queues(&self, queues: &mut Queues) -> [Option<Box<Completions>>; 2] {
        [self.sender.queue, self.receiver.delivery.queue].map(|queue| queues.let_go(queue))
    }

    /// Closes with no count. Returns how many silent posts were lost, and a queue of the entries that this would
    /// have made, to be dropped outside the lock.
    pub fn abandon(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
    ) -> (usize, Option<Box<Completions>>) {
        let lost = self.sender.ops.silent() + self.owed_messages(transport);
        let ((_, bin), own) =
            (cx.queues.open_completions(1), (self.sender.queue, self.receiver.delivery.queue));
        (self.sender.counters, self.receiver.delivery.counters) = Default::default();
        (self.sender.queue, self.receiver.delivery.queue) = (bin, bin);
        self.finish_close(cx, transport);
        (self.sender.queue, self.receiver.delivery.queue) = own;
        (lost, cx.queues.let_go(bin))
    }
}
