//! Closes a link while both its ends live, with nothing lost or reordered.
//!
//! The side that has removed its peer asks, once the link is idle. The other agrees if it has no use for the link
//! either, and the first closes it on hearing so. By then each has read all that the other sent. What is posted
//! meanwhile waits, and then goes on a new link.

use selvedge_core::{EndpointType, Error, Identity};

use super::unexpected::Origin;
use super::{Context, Endpoint};
use crate::peer::Errand;
use crate::transport::Transport;
use crate::transport::cause::ENDED;
use crate::util::PeerKey;
use crate::wire::{Frame, Violation};
use crate::wireup::Disconnect;

impl Endpoint {
    fn has_no_use_for(&mut self, key: PeerKey) -> bool {
        self.peers[key].is_idle()
            && !self.awaits(key)
            && !self.receiver.bound.has_any_from(&Origin::Peer(key))
    }

    pub(super) fn ask_to_disconnect(&mut self, cx: &mut Context, key: PeerKey) {
        let peer = &self.peers[key];
        if peer.id.is_none()
            && peer.handshake().disconnect == Disconnect::No
            && self.has_no_use_for(key)
        {
            self.peers[key].wire_up(|handshake| handshake.disconnect = Disconnect::Asked);
            self.peers[key].tell(&mut cx.agenda, Frame::Disconnect, Vec::new());
        }
    }

    pub(super) fn handle_disconnect(&mut self, cx: &mut Context, key: PeerKey) {
        let (is_agreed, peer) =
            (self.kind == EndpointType::Rdm && self.has_no_use_for(key), &mut self.peers[key]);
        if is_agreed {
            peer.wire_up(|handshake| handshake.disconnect = Disconnect::Agreed);
        }
        peer.tell(&mut cx.agenda, Frame::DisconnectReply { is_agreed }, Vec::new());
    }

    pub(super) fn handle_disconnect_reply(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        is_agreed: bool,
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[key];
        match (peer.handshake().disconnect, is_agreed) {
            (Disconnect::No, _) => return Err("an answer to no request"),
            (_, true) => {
                peer.wire_up(|handshake| handshake.disconnect = Disconnect::Agreed);
                peer.fail(&mut cx.agenda, ENDED);
            }
            (Disconnect::Asked, false) => {
                peer.wire_up(|handshake| handshake.disconnect = Disconnect::No);
                peer.wake(&mut cx.agenda);
            }
            // Both asked, and the peer closes the link on this side's answer.
            (Disconnect::Agreed, false) => {}
        }
        Ok(())
    }

    /// Ends a link by agreement, and dials again for whatever has been posted since.
    pub(super) fn end_by_agreement(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: PeerKey,
    ) {
        let (peer, all) = (&mut self.peers[key], &mut self.sender.ops);
        let waiting: Vec<_> =
            peer.all_ops(all).into_iter().filter(|op| !all.has_left(*op)).collect();
        // Newest first, so that none passes its fence on.
        let mut waiting: Vec<_> =
            waiting.into_iter().rev().filter_map(|op| peer.remove_op(all, op)).collect();
        let (identity, id) = (peer.identity.clone(), peer.id);
        let is_transient = id.is_some_and(|id| {
            cx.vectors[self.vector].get(id).is_ok_and(|entry| entry.holder.is_some())
        });
        self.end_peer(cx, transport, key, &Error::peer_gone(identity.address().clone(), ENDED));
        id.and_then(|id| cx.vectors[self.vector].get_mut(id).ok())
            .into_iter()
            .for_each(|entry| entry.has_started = true);
        if id.is_none() || is_transient {
            let forgotten = cx.vectors[self.vector].note_disconnected(identity.clone());
            cx.agenda
                .tasks()
                .errands
                .extend(forgotten.map(|id| Errand::Departure(self.vector, id)));
        }
        if !waiting.is_empty() {
            let wanted = if id.is_none() || is_transient {
                identity
            } else {
                Identity::new(identity.address().clone(), Default::default())
            };
            let successor = self.link_to(cx, transport, wanted, id);
            while let Some(mut op) = waiting.pop() {
                match &successor {
                    Ok(key) => {
                        op.peer = *key;
                        self.enqueue(cx, transport, op);
                    }
                    Err(error) => self.fail(cx, op, error.clone()),
                }
            }
            if let Ok(key) = successor {
                self.peers[key].wire_up(|handshake| handshake.set_tentative(false));
                if id.is_none() {
                    self.start_grace(cx, key);
                }
            }
        }
        id.into_iter().for_each(|id| self.handle_started(cx, transport, id));
    }
}
