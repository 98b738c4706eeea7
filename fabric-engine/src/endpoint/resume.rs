//! An endpoint's part when a peer's connection breaks, and a new one takes its place.

use selvedge_core::{Cause, CauseKind, Identity};

use super::{Context, Endpoint};
use crate::peer::{Peer, Session};
use crate::transport::LinkId;
use crate::util::PeerKey;
use crate::wire::{Received, Role, Violation};
use crate::wireup::Handshake;

impl Endpoint {
    pub fn handle_interrupted(&mut self, cx: &mut Context, key: PeerKey) {
        tracing::debug!(address = %self.peers[key].address(), "connection broken");
        // It was connected, so somebody is there.
        self.peers[key].wire_up(Handshake::reach);
        self.peers[key].handle_interrupted(&mut cx.agenda);
    }

    /// Moves a peer to the pending link on which it asks to resume, unless it has been given up.
    pub fn handle_resume(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        link: LinkId,
        received: Received,
    ) -> bool {
        let peer = &mut self.peers[key];
        if !peer.is_open() || peer.handshake().is_superseded() {
            return false;
        }
        cx.discard_link(peer.move_to(link));
        self.claim_link(cx, key);
        if let Err(violation) = self.handle_count(cx, key, received) {
            self.peers[key].cut_off(&mut cx.agenda, violation);
        }
        true
    }

    /// A peer has greeted anew. Returns any broken link to it, whose fate must be known first so that its messages
    /// keep their order. If that link waits for the peer to resume it, the peer has given it up.
    pub(super) fn broken_link_to(&mut self, cx: &mut Context, who: &Identity) -> Option<PeerKey> {
        let is_it = |peer: &Peer| {
            peer.identity.incarnation() == who.incarnation()
                && peer.session().is_some_and(Session::is_broken)
        };
        let key = self.peers.at(who.address()).into_iter().find(|key| is_it(&self.peers[*key]))?;
        if self.peers[key].session().is_some_and(|session| session.name().1 == Role::Acceptor) {
            self.peers[key].fail(
                &mut cx.agenda,
                Cause::fixed(CauseKind::Unreachable, "the connection broke, and it gave that up"),
            );
        }
        Some(key)
    }

    /// Goes on from what the peer says that it has.
    pub(super) fn handle_count(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        received: Received,
    ) -> Result<(), Violation> {
        self.peers[key].handle_count(&mut cx.agenda, received)?;
        self.count_retry();
        self.release_rivals(cx, key);
        self.handle_settled(cx, key, 0);
        Ok(())
    }

    /// Notes that the latest frame from a peer lacks so many bytes yet.
    pub fn note_missing(&mut self, key: PeerKey, missing: usize) {
        let peer = &mut self.peers[key];
        if peer.is_open()
            && let Some(session) = peer.session_mut()
        {
            session.handle_part(missing);
        }
    }
}
