//! Keeps an endpoint in step with its address vector.
//!
//! Removal forgets an id, and the link is [closed](super::disconnect) only once it is idle. A program also removes a peer to get its buffers back from one
//! that is stopped. So what waits for that peer's answer ends at once, and the rest goes on unless it stands still.

use std::mem;

use rustc_hash::FxHashSet;
use selvedge_core::{
    Address, Cause, CauseKind, EndpointType, Error, Identity, Incarnation, PeerId,
};

use super::{Context, Endpoint, Timer};
use crate::peer::{Removal, Source};
use crate::proto::{Stage, Work};
use crate::transport::Transport;
use crate::util::{OpKey, PeerKey, RndvKey};
use crate::wire::Frame;
use crate::wireup::LinkState;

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
    pub fn handle_removed(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        address: &Address,
        id: PeerId,
    ) {
        let (error, keys) =
            (Error::peer_gone(address.clone(), REMOVED), self.peers.with_id(address, Some(id)));
        for key in &keys {
            self.peers.unroute(*key);
            self.peers[*key].id = None;
        }
        self.receiver.unexpected.forget_sender(address, &self.peers.at(address), id);
        self.fail_bound_from(cx, id, &error);
        self.handle_departed(cx, id, &error);
        for key in keys {
            if self.kind == EndpointType::Dgram {
                self.end_peer(cx, transport, key, &error);
                continue;
            }
            let (mut ops, mut receives) = self.under_way(key);
            ops.retain(|op| self.sender.ops[*op].needs_answer());
            receives.retain(|receive| self.receiver.rndv.is_named(*receive));
            self.stop_waiting(cx, transport, key, Removal { ops, receives });
            self.start_grace(cx, key);
        }
    }

    /// Gives what is under way with a peer that has no id a while to finish.
    pub(super) fn start_grace(&mut self, cx: &mut Context, key: PeerKey) {
        let (mut ops, receives) = self.under_way(key);
        // An inject holds no buffer of the program's, so it can wait as long as its peer lives.
        ops.retain(|op| self.sender.ops[*op].buffer.is_some() && !self.sender.ops[*op].is_copy());
        // A review that is due already must not cut this short.
        self.peers[key].has_headway = self.peers[key].removal.is_some();
        if self.peers[key].removal.replace(Removal { ops, receives }.into()).is_none() {
            cx.timers.set(cx.shape.removal_grace, self.key, Timer::Removal(key));
        }
    }

    fn under_way(&self, key: PeerKey) -> (Vec<OpKey>, Vec<RndvKey>) {
        let (peer, rndv) = (&self.peers[key], &self.receiver.rndv);
        (
            peer.all_ops(&self.sender.ops),
            rndv.of(peer).filter(|fetch| !rndv.is_read_ahead(*fetch)).collect(),
        )
    }

    /// Gives up what went on when a peer was removed, if nothing has moved for a while. Then closes its link.
    pub(super) fn review_removal(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
    ) {
        let Some(mut rest) = self.peers[key].removal.take() else { return };
        rest.ops.retain(|op| self.sender.ops.get(*op).is_some());
        rest.receives.retain(|receive| self.is_receiving(*receive));
        let peer = &mut self.peers[key];
        // A link that is still opening has a time-out of its own.
        let is_opening = peer.handshake().state() == LinkState::Requested && rest.is_empty();
        if mem::take(&mut peer.has_headway)
            && (!rest.is_empty() || peer.id.is_none() && !peer.is_idle())
            || is_opening && peer.id.is_none()
        {
            peer.removal = Some(rest);
            return cx.timers.set(cx.shape.removal_grace, self.key, Timer::Removal(key));
        }
        self.stop_waiting(cx, transport, key, *rest);
        self.ask_to_disconnect(cx, key);
    }

    /// Fails these operations and receives, and tells the peer.
    fn stop_waiting(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
        Removal { mut ops, receives }: Removal,
    ) {
        let (peer, all) = (&mut self.peers[key], &self.sender.ops);
        let must_abort =
            ops.iter().any(|op| all.has_left(*op) && all.stage(*op) != Stage::Settling);
        if must_abort {
            // The peer will then answer none.
            let chosen: FxHashSet<_> = ops.into_iter().collect();
            ops = peer.all_ops(all);
            ops.retain(|op| {
                chosen.contains(op) || all.stage(*op) == Stage::Sent || !all[*op].is_send()
            });
        }
        let is_lent = |op: &OpKey| {
            all.stage(*op) == Stage::Moving
                || matches!(&all[*op].work, Work::Send { rndv, .. } if rndv.offer().is_some())
        };
        let must_revoke = ops.iter().any(is_lent)
            || receives.iter().any(|receive| self.receiver.rndv.is_moving(*receive));
        if must_revoke && !transport.revoke(peer.link()) {
            return peer.fail(&mut cx.agenda, REMOVED);
        }
        if must_abort {
            peer.tell(&mut cx.agenda, Frame::Abort, Vec::new());
        }
        peer.has_strays |= must_abort || !receives.is_empty();
        let error = Error::peer_gone(peer.address().clone(), REMOVED);
        ops.into_iter().for_each(|op| self.give_up(cx, op, &error));
        for receive in receives {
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

    /// The peer has given up all its operations that this side has yet to answer.
    pub(super) fn handle_abort(&mut self, cx: &mut Context, key: PeerKey) {
        let peer = &mut self.peers[key];
        peer.inbound.rma = Default::default();
        peer.inbound.streams.retain(|stream| !matches!(stream.source, Source::Region { .. }));
        let error = Error::peer_gone(peer.address().clone(), REMOVED_US);
        self.lose_requests(cx, key, &error);
    }
}
