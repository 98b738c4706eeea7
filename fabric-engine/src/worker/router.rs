//! Takes the transport's news to the endpoint and the peer that it concerns.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::hint::cold_path;
use std::ptr;
use std::sync::Arc;

use selvedge_core::provider::{Rejecter, Span};
use selvedge_core::{
    Address, CauseKind, ConnectRequest, EndpointType, Event, EventKind, Identity, Incarnation,
    ObjectId,
};

use super::endpoints::EndpointIndex;
use super::ports::{Ports, Tenant};
use crate::endpoint::{Context, Endpoint};
use crate::transport::{
    Arrivals, Blank, Cause, LinkId, PortId, Remainder, Shape, Sink, Subject, Ticket, Transport,
    sealed,
};
use crate::util::{EndpointKey, PeerKey, PendingKey, StableMap, Word};
use crate::wire::{Frame, FrameHeader, Received, Role, SessionId};
use crate::wireup::{Breaks, Candidate, Greeting, Handshake, Introduction};

/// Room for bytes that have nowhere to go, such as those of a refused write.
const SPARE: usize = 64 << 10;

const RESTARTED: Cause = Cause::fixed(CauseKind::Restarted, "another endpoint has its address now");
const NOT_RESUMED: Cause = Cause::fixed(
    CauseKind::Restarted,
    "the connection broke, and it has since restarted or given it up",
);

fn incompatible(reason: impl Display) -> Cause {
    Cause::new(CauseKind::Incompatible, reason)
}

/// All of a worker but its transport.
pub(crate) struct Router {
    pub cx: Context,
    pub endpoints: StableMap<EndpointKey, Endpoint>,
    pub(super) index: EndpointIndex,
    pub(super) ports: Ports,
    /// The domain's serial number, for the ids of connection requests.
    domain: u64,
    rejecter: Arc<dyn Rejecter>,
}

impl Router {
    pub fn new(cx: Context, domain: u64, rejecter: Arc<dyn Rejecter>) -> Self {
        // SAFETY: its pointers go to an endpoint's handle, whose drop closes and then removes the endpoint,
        // and to the link table, from which closing clears them.
        let endpoints = unsafe { StableMap::new() };
        let (index, ports) = Default::default();
        Self { cx, endpoints, index, ports, domain, rejecter }
    }

    /// What `selvedge top` shows.
    pub(super) fn report(&mut self, transport: &impl Transport) -> String {
        let (mut text, keys) =
            (String::new(), Vec::from_iter(self.endpoints.iter().map(|(key, _)| key)));
        for key in keys {
            let _ = self.endpoints[key].write_report(&self.cx, transport, &mut text);
        }
        text
    }

    /// The owner of a link, unless that is pending or closed.
    pub(super) fn owner(&mut self, link: LinkId) -> Option<(&mut Endpoint, &mut Context, PeerKey)> {
        let (endpoint, peer) = self.cx.links.get(link)?;
        let endpoint = &mut self.endpoints[endpoint];
        let peer = endpoint.peer_key(peer);
        Some((endpoint, &mut self.cx, peer))
    }

    /// Takes a frame from a pending link. Only the first counts.
    #[inline(never)]
    fn greet(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        if let Some((key, frames)) = self.cx.pending.resume(link) {
            let answer = Frame::Resumed { received: Received { frames, missing: 0 } };
            return self.cx.agenda.tasks().answers.push((key, answer, Vec::new()));
        }
        let Some((key, port, arrival, shape)) = self.cx.pending.ungreeted(link) else { return };
        let admitted = match Frame::decode(header, payload) {
            Some((Frame::Resume { session, from, received }, ..)) => {
                self.resume((key, link), (session, from), received)
            }
            _ => Greeting::parse(header, payload).map_err(incompatible).and_then(|greeting| {
                let Greeting { incarnation, session, awaits_answer, .. } = greeting;
                let (address, introduction) =
                    (greeting.address.clone(), Introduction { incarnation, arrival });
                let introduced_as = address.clone();
                self.admit(
                    port,
                    Candidate {
                        key,
                        link,
                        shape,
                        address,
                        introduced_as,
                        introduction,
                        session,
                        awaits_answer,
                    },
                    greeting,
                )
            }),
        };
        if let Err(cause) = admitted {
            tracing::warn!(%cause, "turned a peer away");
            self.cx.turn_away(key, &cause);
        }
    }

    /// Takes a link that replaces a broken one. The error is what to tell its dialer.
    fn resume(
        &mut self,
        (key, link): (PendingKey, LinkId),
        (session, from): (SessionId, Role),
        received: Received,
    ) -> Result<(), Cause> {
        let own = if from == Role::Dialer { Role::Acceptor } else { Role::Dialer };
        let &(endpoint, peer) = self.cx.sessions.get(&(session, own)).ok_or(NOT_RESUMED)?;
        if own == Role::Dialer {
            // It has only to hear that the session lives. This side dials.
            self.cx.pending.dismiss(key);
            return Ok(());
        }
        self.endpoints[endpoint]
            .handle_resume(&mut self.cx, peer, link, received)
            .then_some(())
            .ok_or(NOT_RESUMED)
    }

    /// The error is what to tell the dialer.
    fn admit(
        &mut self,
        port: PortId,
        mut candidate: Candidate,
        greeting: Greeting,
    ) -> Result<(), Cause> {
        let alias = greeting.alias().filter(|_| self.cx.shape.is_composite);
        let Greeting { endpoint_type, lane, wanted, address, private_data, .. } = greeting;
        let (tenant, bound) = self
            .ports
            .tenant(port, lane)
            .ok_or_else(|| incompatible(format_args!("its lane {lane} is not open")))?;
        let own_type = match tenant {
            Tenant::Endpoint(key) => self.endpoints[key].kind(),
            Tenant::Listener(_) => EndpointType::Msg,
        };
        match tenant {
            _ if own_type != endpoint_type => {
                return Err(incompatible(format_args!(
                    "its endpoint type is {own_type}, not {endpoint_type}"
                )));
            }
            Tenant::Endpoint(key)
                if ![Incarnation::default(), self.endpoints[key].incarnation()]
                    .contains(&wanted) =>
            {
                return Err(RESTARTED);
            }
            Tenant::Endpoint(key) => {
                tracing::debug!(%address, "peer connected");
                let vector = &self.cx.vectors[self.endpoints[key].vector()];
                if let Some(alias) =
                    alias.filter(|alias| vector.holds(alias) || !vector.holds(&address))
                {
                    candidate.address = alias;
                }
                self.endpoints[key].handle_greeting(&mut self.cx, candidate);
            }
            Tenant::Listener(events) => {
                self.cx.pending.ask(candidate.key, candidate.session, candidate.shape);
                let (id, rejecter) =
                    (ObjectId::new(self.domain, candidate.key.word()), self.rejecter.clone());
                let request =
                    ConnectRequest::new(id, bound.clone(), address, private_data, rejecter);
                self.cx.queues.report(events, Event::new(0, EventKind::ConnectRequest(request)));
            }
        }
        Ok(())
    }
}

impl sealed::Engine for Router {}

impl Sink for Router {
    fn accepted(&mut self, link: LinkId, port: PortId) {
        self.accepted_as(link, port, self.cx.shape);
    }

    fn accepted_as(&mut self, link: LinkId, port: PortId, shape: Shape) {
        self.cx.pending.insert(link, port, shape);
    }

    fn met(&mut self, link: LinkId, port: PortId, address: Address) {
        if let Some((Tenant::Endpoint(key), _)) = self.ports.tenant(port, 0) {
            let identity = Identity::new(address, Incarnation::default());
            let link = (link, self.cx.shape);
            self.endpoints[key].attach(&mut self.cx, link, identity, Handshake::default(), None);
        }
    }

    #[inline(always)]
    fn frame(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        if let Some((endpoint, peer)) = self.cx.links.get(link) {
            self.endpoints[endpoint].handle_frame(&mut self.cx, peer, header, payload);
        } else {
            cold_path();
            // Built anew, so that only this branch needs it in memory.
            let FrameHeader([control, first, second]) = header;
            self.greet(link, FrameHeader([control, first, second]), payload);
        }
    }

    #[inline(always)]
    fn frames(&mut self, link: LinkId, frames: impl Arrivals) -> usize {
        let Some((endpoint, peer)) = self.cx.links.get(link) else { return 0 };
        self.endpoints[endpoint].handle_frames(&mut self.cx, peer, frames)
    }

    fn begin_frame(
        &mut self,
        link: LinkId,
        header: FrameHeader,
        start: Span<'_>,
        len: usize,
    ) -> Option<Remainder> {
        let ((endpoint, _, peer), (frame, _, body)) =
            (self.owner(link)?, Frame::decode(header, start)?);
        let mut rest = Remainder { frame, len: len.checked_sub(start.len())? + body.len() };
        rest.advance(body.len()).filter(|()| endpoint.is_open_to(peer))?;
        self.frame(link, header, start);
        self.owner(link)
            .into_iter()
            .for_each(|(endpoint, _, peer)| endpoint.note_missing(peer, rest.len));
        Some(rest)
    }

    fn fill_frame(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: &mut dyn FnMut(&mut Blank<'_>),
    ) {
        let (mut owner, mut spare, left) = (self.owner(link), Vec::new(), rest.len);
        let room = owner
            .as_mut()
            .and_then(|(endpoint, cx, peer)| endpoint.room_for_part(cx, *peer, rest.frame));
        let room = room.filter(|room| !room.is_empty()).unwrap_or_else(|| {
            spare.resize(SPARE, 0);
            ptr::from_mut(&mut spare[..])
        });
        let take = |bytes: Span<'_>| {
            if let Some((endpoint, cx, peer)) = owner {
                endpoint.handle_part(cx, peer, rest.frame, bytes);
                endpoint.note_missing(peer, left - bytes.len());
            }
            rest.advance(bytes.len());
        };
        // SAFETY: the room is `spare`, or stays as `room_for_part` says.
        unsafe { Blank::lend(room, left, fill, take) }
    }

    fn writable(&mut self, link: LinkId) {
        if let Some((endpoint, cx, peer)) = self.owner(link) {
            endpoint.wake(cx, peer);
        }
    }

    fn settled(&mut self, link: LinkId, frames: u64) {
        if let Some((endpoint, cx, peer)) = self.owner(link) {
            endpoint.handle_settled(cx, peer, frames);
        } else if let Some(breaks) = self.cx.pending.breaks(link) {
            breaks.unnumbered = breaks.unnumbered.saturating_sub(frames);
        }
    }

    fn retried(&mut self, link: LinkId) {
        if let Some((endpoint, ..)) = self.owner(link) {
            endpoint.count_retry();
        }
    }

    fn moved(&mut self, Ticket(endpoint, subject): Ticket, succeeded: bool) {
        let Some(endpoint) = self.endpoints.get_mut(endpoint) else { return };
        match subject {
            Subject::Op(key) => endpoint.handle_moved(&mut self.cx, key, succeeded),
            Subject::Rndv(key) => endpoint.handle_pulled(&mut self.cx, key, succeeded),
        }
    }

    fn moved_in_doubt(&mut self, ticket: Ticket, cause: Cause) {
        match (self.endpoints.get_mut(ticket.0), ticket.1) {
            (Some(endpoint), Subject::Op(key)) => endpoint.handle_doubt(&mut self.cx, key, cause),
            _ => self.moved(ticket, false),
        }
    }

    fn is_awaited(&mut self, link: LinkId) -> bool {
        match self.owner(link) {
            Some((endpoint, _, peer)) => endpoint.awaits(peer),
            None => self.cx.pending.is_awaited(link),
        }
    }

    fn interrupted(&mut self, link: LinkId) {
        match self.owner(link) {
            Some((endpoint, cx, peer)) => endpoint.handle_interrupted(cx, peer),
            None => match self.cx.pending.breaks(link) {
                Some(breaks) => *breaks = Breaks { is_broken: true, unnumbered: 0 },
                None => self.down(link, "its connection broke".into()),
            },
        }
    }

    fn unread(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        if let Some((endpoint, _, peer)) = self.owner(link) {
            endpoint.handle_unread(peer, header, payload);
        }
    }

    fn down(&mut self, link: LinkId, cause: Cause) {
        match self.owner(link) {
            Some((endpoint, cx, peer)) => endpoint.handle_down(cx, peer, cause),
            None => self.cx.agenda.tasks().failed.push((link, cause)),
        }
    }
}
