//! Keeps an endpoint in step with its address vector.
//!
//! Removal forgets an id, and leaves the link alone. What was under way goes on, unless it stands still: a program
//! also removes a peer to get its buffers back from one that is stopped.

use std::mem;
use std::time::Duration;

use selvedge_core::{Address, Cause, CauseKind, Error, Identity, Incarnation, PeerId};

use super::{Context, Endpoint, Timer};
use crate::peer::{Removal, Source};
use crate::proto::{Stage, Work};
use crate::transport::Transport;
use crate::util::PeerKey;
use crate::wire::Frame;

/// How long a removed peer's operations may stand still.
const GRACE: Duration = Duration::from_secs(1);
const REMOVED: Cause = Cause::fixed(CauseKind::Removed, "it was removed from the address vector");
pub(super) const REMOVED_US: Cause = Cause::fixed(
    CauseKind::Removed,
    "it removed this endpoint from its address vector, and gave the transfer up",
);

impl Endpoint {
    /// Its address vector has given `address` an id, for one `holder` or for whoever has it.
    pub fn handle_inserted(&mut self, address: &Address, holder: Option<Incarnation>, id: PeerId) {
        let strangers = self.peers.with_id(address, None);
        let incarnation = |key: &PeerKey| self.peers[*key].identity.incarnation();
        // Strangers may share an address. It goes to the one that came last.
        let chosen = holder.or(self.peers.latest_of(&strangers).as_ref().map(incarnation));
        let keys: Vec<_> = strangers
            .iter()
            .filter(|key| {
                chosen.is_some_and(|chosen| {
                    incarnation(key) == chosen || incarnation(key) == Incarnation::default()
                })
            })
            .copied()
            .collect();
        keys.iter().for_each(|key| self.peers[*key].id = Some(id));
        self.receiver.unexpected.name_sender(address, &self.peers.at(address), (&keys, holder), id);
    }

    /// Whether it has a link to this holder of an address.
    pub fn knows(&self, stranger: &Identity) -> bool {
        let is_it =
            |key: &PeerKey| self.peers[*key].identity.incarnation() == stranger.incarnation();
        self.peers.at(stranger.address()).iter().any(is_it)
    }

    /// Whether that link has this id.
    pub fn knows_as(&self, stranger: &Identity, id: PeerId) -> bool {
        let is_it =
            |key: &PeerKey| self.peers[*key].identity.incarnation() == stranger.incarnation();
        self.peers.with_id(stranger.address(), Some(id)).iter().any(is_it)
    }

    pub fn has_link_to(&self, address: &Address, id: PeerId) -> bool {
        !self.peers.with_id(address, Some(id)).is_empty()
    }

    /// A transient id's peer has left. What it delivered keeps the id.
    pub fn handle_departed(&mut self, cx: &mut Context, id: PeerId, error: &Error) {
        if self.receiver.names(id) {
            self.receiver.fail_all(&mut cx.queues, Some(id), error);
        }
        self.broken_fences.remove(&Some(id));
    }

    /// Receives that were waiting for a peer to start must now see whether it is there.
    pub fn handle_started(&mut self, cx: &mut Context, transport: &mut impl Transport, id: PeerId) {
        if self.receiver.names(id)
            && let Err(error) = self.attend(cx, transport, Some(id))
        {
            self.receiver.fail_all(&mut cx.queues, Some(id), &error);
        }
    }

    /// Its address vector has dropped `address`, which had this id.
    pub fn handle_removed(&mut self, cx: &mut Context, address: &Address, id: PeerId) {
        for key in self.peers.with_id(address, Some(id)) {
            self.peers.unroute(key);
            let (peer, ops) = (&mut self.peers[key], &self.sender.ops);
            // An inject holds no buffer of the program's, so it can wait as long as its peer lives.
            let held: Vec<_> =
                peer.all_ops(ops).into_iter().filter(|op| ops[*op].holds_the_program()).collect();
            let removal = Removal { ops: held, receives: self.receiver.rndv.of(peer).collect() };
            (peer.id, peer.has_headway) = (None, false);
            if removal.ops.len() + removal.receives.len() > 0
                && peer.removal.replace(removal.into()).is_none()
            {
                cx.timers.set(GRACE, self.key, Timer::Removal(key));
            }
        }
        self.handle_departed(cx, id, &Error::peer_gone(address.clone(), REMOVED));
        self.receiver.unexpected.forget_sender(address, &self.peers.at(address), id);
    }

    /// Gives up what was under way when a peer was removed, if nothing has moved for a while.
    pub(super) fn review_removal(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
    ) {
        let Some(mut removal) = self.peers[key].removal.take() else { return };
        removal.ops.retain(|op| self.sender.ops.get(*op).is_some());
        removal.receives.retain(|receive| self.is_receiving(*receive));
        let peer = &mut self.peers[key];
        let error = Error::peer_gone(peer.address().clone(), REMOVED);
        if removal.ops.len() + removal.receives.len() == 0 {
            return;
        }
        // A device that reads an offer does not wait for its peer.
        if mem::take(&mut peer.has_headway)
            || removal.receives.iter().any(|receive| self.receiver.rndv.is_pulling(*receive))
        {
            peer.removal = Some(removal);
            return cx.timers.set(GRACE, self.key, Timer::Removal(key));
        }
        peer.has_strays = true;
        if !removal.ops.is_empty() && !self.abort(cx, transport, key, &error) {
            return self.peers[key].fail(&mut cx.agenda, REMOVED);
        }
        for receive in removal.receives {
            if let Some(rts) = self.receiver.rndv.rts(receive) {
                self.peers[key].tell(
                    &mut cx.agenda,
                    Frame::Decline { op: rts.op, kind: CauseKind::Removed },
                    Vec::new(),
                );
                self.end_rndv(cx, receive, Some(error.clone()));
            }
        }
    }

    /// Ends the operations on a peer, and tells it so. False if only closing its link would free their buffers.
    fn abort(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        error: &Error,
    ) -> bool {
        let (peer, ops) = (&mut self.peers[key], &self.sender.ops);
        let mut all = peer.all_ops(ops);
        // Injects stay, unless they wait for an answer, which the peer will no longer give.
        all.retain(|op| ops.stage(*op) == Stage::Sent || ops[*op].holds_the_program());
        let is_lent = |op: &_| {
            ops.stage(*op) == Stage::Moving
                || matches!(&ops[*op].work, Work::Send { rndv, .. } if rndv.offer().is_some())
        };
        if all.iter().any(is_lent) && !transport.revoke(peer.link()) {
            return false;
        }
        if all.iter().any(|op| ops.has_left(*op)) {
            peer.tell(&mut cx.agenda, Frame::Abort, Vec::new());
        }
        all.into_iter().for_each(|op| self.give_up(cx, op, error));
        true
    }

    /// The peer has given up all its operations that this side has yet to answer.
    pub(super) fn handle_abort(&mut self, cx: &mut Context, key: PeerKey) {
        let peer = &mut self.peers[key];
        peer.inbound.rma = Default::default();
        peer.inbound.streams.retain(|stream| !matches!(stream.source, Source::Region { .. }));
        let error = Error::peer_gone(peer.address().clone(), REMOVED_US);
        self.lose_requests(cx, key, &error);
    }
}
