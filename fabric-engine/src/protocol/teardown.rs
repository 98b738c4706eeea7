//! How links and endpoints end, and every operation on them with them.
//!
//! A `Sink` handler can only `doom` a link; `work` then ends it.

use selvedge_core::{Completion, EndpointType, Error, EventKind};

use super::endpoint::{Connection, Phase};
use super::link::Standing;
use super::queues::Queues;
use super::{Endpoint, Protocol, namesakes};
use crate::table::Id;
use crate::{Cause, LinkId, Transport};

impl Endpoint {
    /// A thread in `close` waits for frames that make no entry.
    pub(super) fn stir_if_closing(&self, queues: &mut Queues) {
        if self.phase == Phase::Closing {
            queues.stir();
        }
    }
}

impl Protocol {
    /// Whether anything would fail, or be freed, if the link's peer died.
    pub(super) fn awaits(&mut self, id: LinkId) -> bool {
        let Some(link) = self.links.get_mut(id) else { return self.lobby.awaits(id) };
        let (endpoint, peer) = (&mut self.endpoints[link.endpoint], link.peer);
        let is_named = |peer| {
            endpoint.posted.names(peer)
                || endpoint.watches.iter().any(|peek| peek.filter.source == Some(peer))
        };
        link.outstanding + link.transfers > 0
            || endpoint.kind == EndpointType::Rdm && peer.is_some_and(is_named)
    }

    /// Marks a link for teardown, which needs the transport. The first cause stands.
    pub(super) fn doom(&mut self, id: LinkId, cause: Cause) {
        let before = self
            .links
            .get_mut(id)
            .map(|link| std::mem::replace(&mut link.standing, Standing::Doomed));
        if before != Some(Standing::Doomed) {
            self.doomed.push((id, cause));
        }
    }

    pub(super) fn close_link(&mut self, transport: &mut impl Transport, id: LinkId) {
        transport.close(id);
        // The transport may now give the number to a new link.
        self.doomed.retain(|(doomed, _)| *doomed != id);
    }

    pub(super) fn bury_doomed(&mut self, transport: &mut impl Transport) {
        for (id, cause) in std::mem::take(&mut self.doomed) {
            if self.lobby.leave(id).is_some() {
                self.close_link(transport, id);
            } else if let Some(link) = self.links.get_mut(id) {
                match (link.is_ousted, link.standing) {
                    (false, _) => self.end_and_report(transport, id, cause),
                    (true, Standing::Doomed) => {
                        let cause = namesakes::cause(&link.address);
                        self.end_and_report(transport, id, cause);
                    }
                    (true, _) => self.hang_up(transport, id, cause),
                }
            }
        }
    }

    /// Ends a link that the peer ended, and tells the program.
    fn end_and_report(&mut self, transport: &mut impl Transport, link: LinkId, cause: Cause) {
        let lost = &self.links[link];
        let (id, address, peer, reached) =
            (lost.endpoint, lost.address.clone(), lost.peer, lost.reached);
        tracing::debug!(%address, %cause, "link down");
        let error = Error::peer_gone(address.clone(), cause);
        let lost_sends = lost.refused && lost.frames_sent > 1 && lost.outstanding == 0;
        self.end_link(transport, link, &error);
        let endpoint = &mut self.endpoints[id];
        if lost_sends && peer.is_some() && endpoint.kind == EndpointType::Rdm {
            endpoint.refusals.insert(address.clone(), error.clone());
        }
        if endpoint.kind == EndpointType::Msg {
            if let Connection::Linked(_) = endpoint.connection {
                endpoint.connection = Connection::Ended(error.clone());
                let event = if endpoint.was_connected {
                    EventKind::Shutdown
                } else {
                    EventKind::ConnectFailed
                };
                endpoint.report(&mut self.queues, event(error.clone()));
            }
            self.fail_receives(id, None, &error);
            return;
        }
        let was_last = !endpoint.links.contains_key(&address);
        if reached && was_last {
            endpoint.report(&mut self.queues, EventKind::peer_left(address.clone(), peer));
        }
        // A link that is left may be that of a new process at the same address.
        if (reached || was_last) && peer.is_some() && endpoint.kind == EndpointType::Rdm {
            self.fail_receives(id, peer, &error);
        } else if self.shape.probes {
            // Receives that stay posted may have been watching only the link that is gone.
            let left = endpoint.links.get(&address).into_iter().flatten();
            left.for_each(|link| transport.watch(*link));
        }
    }

    /// Closes a link, and ends what was under way on it with `error`.
    pub(super) fn end_link(&mut self, transport: &mut impl Transport, id: LinkId, error: &Error) {
        // First, so that the peer can't go on copying from buffers that are about to be given back.
        self.close_link(transport, id);
        self.links[id].backlog = Default::default();
        if self.links[id].outstanding > 0 {
            self.ops.on_link(id).into_iter().for_each(|op| self.finish(op, Some(error.clone())));
        }
        self.spent_offers.retain(|(link, _)| *link != id);
        self.fail_transfers(id, error);
        let Some(link) = self.links.remove(id) else { return };
        let endpoint = &mut self.endpoints[link.endpoint];
        endpoint.stir_if_closing(&mut self.queues);
        endpoint.orphan_stored(id, &link.address, error);
        for held in &mut endpoint.held {
            held.writer.take_if(|(writer, _)| *writer == id);
        }
        endpoint.unroute(&link);
        if let Some(links) = endpoint.links.get_mut(&link.address) {
            links.retain(|other| *other != id);
            if links.is_empty() {
                endpoint.links.remove(&link.address);
            }
        }
    }

    /// Refuses further posts.
    pub fn begin_close(&mut self, id: Id<Endpoint>) {
        let endpoint = &mut self.endpoints[id];
        if endpoint.phase == Phase::Open {
            endpoint.phase = Phase::Closing;
        }
    }

    /// Whether closing now would lose nothing that was accepted or promised.
    pub fn is_flushed(&self, id: Id<Endpoint>) -> bool {
        self.endpoints[id].sends == 0 && self.has_sent_silent_posts(id)
    }

    /// Whether all has left that the program has no entry to wait for.
    pub fn has_sent_silent_posts(&self, id: Id<Endpoint>) -> bool {
        let mut links = self.endpoints[id].links.values().flatten().map(|link| &self.links[*link]);
        links.all(|link| {
            let has_settled = !self.shape.settles_later || link.frames_settled == link.frames_sent;
            (link.has_only_greeted() || link.control.is_empty() && has_settled)
                && !link.backlog.iter(&self.order).any(|op| self.ops[op].post.silent)
        })
    }

    /// Closes, and returns the entries that this would have made, to be dropped outside the lock.
    pub fn abandon(&mut self, transport: &mut impl Transport, id: Id<Endpoint>) -> Vec<Completion> {
        self.endpoints[id].bindings.counters.clear();
        self.queues.diverted = Some(Vec::new());
        self.finish_close(transport, id);
        self.queues.diverted.take().unwrap_or_default()
    }

    /// Cancels all that is left. Returns how many sends, RMA and atomics were among it.
    pub fn finish_close(&mut self, transport: &mut impl Transport, id: Id<Endpoint>) -> usize {
        let endpoint = &mut self.endpoints[id];
        let (unsent, lane) = (endpoint.sends, endpoint.lane());
        endpoint.phase = Phase::Closed;
        endpoint.connection = Connection::Ended(Error::Closed);
        // The address goes first, so that a peer that sees its link die can't connect again.
        if let Some(port) = endpoint.port.take() {
            self.close_lane(transport, port, lane);
        }
        for link in self.endpoints[id].all_links() {
            self.end_link(transport, link, &Error::Cancelled);
        }
        self.fail_receives(id, None, &Error::Cancelled);
        self.release_held(id, true);
        self.cramped.retain(|cramped| *cramped != id);
        let endpoint = &mut self.endpoints[id];
        (endpoint.unexpected, endpoint.claimed, endpoint.stored_from) = Default::default();
        endpoint.statistics.unexpected_bytes = 0;
        tracing::debug!(address = %endpoint.address, unsent, "endpoint closed");
        unsent
    }
}
