//! How an endpoint comes by its peers: by dialing, by being greeted, or by `connect` and `accept`.

use std::mem;

use selvedge_core::provider::{Span, random_u64};
use selvedge_core::{
    Address, Cause, CauseKind, EndpointType, Error, EventKind, Identity, PeerId, Result,
};

use super::{Connection, Context, Endpoint};
use crate::auto;
use crate::peer::{Errand, Peer, PeerPtr, Session};
use crate::transport::{LinkId, Shape, Transport};
use crate::util::{PeerKey, PendingKey};
use crate::wire::{Frame, Incarnation, MAX_PRIVATE_DATA, Role, SessionId, Violation};
use crate::wireup::{
    Candidate, Greeting, Handshake, Verdict, arbitrate, earlier_incarnations, shared_link,
    supersession,
};

pub(super) fn names_a_peer() -> Error {
    Error::invalid("a connected endpoint has one peer, so its posts name none")
}

/// The session of a new link, if that can be resumed.
fn session_of(shape: Shape, id: SessionId, role: Role) -> Option<Session> {
    shape.resumes.then(|| Session::new(id, role))
}

impl Context {
    /// Turns a connection request down, unless it is answered or gone.
    pub fn reject(&mut self, request: PendingKey, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data)?;
        if self.pending.asking(request).is_some() {
            self.refuse(request, Frame::Reject, private_data.into());
        }
        Ok(())
    }
}

fn check_private_data(data: &[u8]) -> Result<()> {
    super::send::check_size("private data", data.len(), MAX_PRIVATE_DATA)
}

impl Endpoint {
    /// The peer that gets posts to `id`, which is dialed if there is none.
    pub(super) fn route(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        id: Option<PeerId>,
    ) -> Result<PeerKey> {
        if let Some(peer) = self.peers.route(id) {
            return Ok(self.peer_key(peer));
        }
        self.check_open()?;
        let entry = match (self.kind, id, &self.connection) {
            (EndpointType::Msg, None, Connection::Ended(error)) => return Err(Error::clone(error)),
            (EndpointType::Msg, None, _) => return Err(Error::NotConnected),
            (EndpointType::Msg, Some(_), _) => return Err(names_a_peer()),
            (_, None, _) => return Err(Error::invalid("name the peer with .to(peer)")),
            (_, Some(id), _) => cx.vectors[self.vector].get(id)?,
        };
        let wanted = Identity::new(entry.address.clone(), entry.holder.unwrap_or_default());
        let key = self.link_to(cx, transport, wanted, id)?;
        self.peers.set_route(id, key);
        Ok(key)
    }

    /// Chooses among the peers that have this address and id, or dials.
    pub(super) fn link_to(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        wanted: Identity,
        id: Option<PeerId>,
    ) -> Result<PeerKey> {
        let will_do = |key: &PeerKey| id.is_some() || self.peers[*key].identity == wanted;
        let key = match self.peers.with_id(wanted.address(), id).into_iter().find(will_do) {
            Some(key) => key,
            None => {
                let key = self.dial(cx, transport, wanted, &[])?;
                // Where frames settle later, the peer's own link may be long dead and not known to be.
                let Shape { confirms, settles_later, .. } = self.peers[key].shape;
                let may_share = !confirms && !settles_later;
                self.peers[key].wire_up(|handshake| handshake.set_tentative(may_share));
                key
            }
        };
        self.peers.choose(key);
        Ok(key)
    }

    /// The same for a post that sends, after which the choice stands.
    pub(super) fn route_post(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        id: Option<PeerId>,
    ) -> Result<PeerKey> {
        let key = self.route(cx, transport, id)?;
        if !self.peers[key].handshake().is_tentative() {
            return Ok(key);
        }
        self.peers[key].wire_up(|handshake| handshake.set_tentative(false));
        let own = &self.peers[key];
        let known: Vec<_> = self
            .peers
            .with_id(own.address(), id)
            .iter()
            .map(|key| (*key, self.peers[*key].handshake()))
            .collect();
        let key = shared_link(own.address(), own.handshake(), &known).unwrap_or(key);
        self.peers.choose(key);
        self.peers.set_route(id, key);
        Ok(key)
    }

    /// Tells the transport if a peer's first frames come on another link than this side has sent on.
    pub(super) fn pair_links(&self, cx: &mut Context, theirs: PeerPtr) {
        if let Some(own) = self.peers.route(self.peers[theirs].id).filter(|own| *own != theirs)
            && !self.peers[own].handshake().is_tentative()
            && *self.peers[own].address() != self.address
        {
            let links = [own, theirs].map(|peer| self.peers[peer].link());
            cx.agenda.tasks().errands.push(Errand::Pair(links));
        }
    }

    /// Whether two sides that dial each other at once end with one link.
    fn arbitrates(&self, shape: Shape) -> bool {
        self.kind == EndpointType::Rdm && shape.confirms
    }

    pub fn incarnation(&self) -> Incarnation {
        self.lane.map(|lane| lane.incarnation).unwrap_or_default()
    }

    /// Starts a link and queues its greeting.
    fn dial(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        wanted: Identity,
        private_data: &[u8],
    ) -> Result<PeerKey> {
        let session = SessionId(random_u64()?);
        let link = match self.binds_source {
            true => transport.connect_from(&self.address, wanted.address())?,
            false => transport.connect(self.lane.map(|lane| lane.port), wanted.address())?,
        };
        tracing::debug!(address = %wanted.address(), "connecting");
        let shape = transport.shape_of(link);
        if shape.is_lossy {
            return Ok(self.attach(cx, (link, shape), wanted, Handshake::default(), None));
        }
        let awaits_answer = match self.kind {
            EndpointType::Dgram => false,
            EndpointType::Rdm => shape.confirms || !transport.may_send_unanswered(link),
            _ => true,
        };
        let address = match auto::is_auto(&self.address) && auto::is_auto(wanted.address()) {
            true => self.address.clone(),
            false => transport.introduce(link, &self.address),
        };
        let has_alias = self.kind != EndpointType::Msg && address.scheme() != self.address.scheme();
        let private_data = if has_alias { self.address.as_str().as_bytes() } else { private_data };
        let greeting = Greeting {
            endpoint_type: self.kind,
            lane: self.lane.map_or(0, |lane| lane.number),
            incarnation: self.incarnation(),
            wanted: wanted.incarnation(),
            session,
            awaits_answer,
            address,
            private_data: private_data.into(),
        };
        let (frame, body) = greeting.to_frame();
        let handshake = Handshake::dialed(greeting.address, awaits_answer);
        let key = self.attach(
            cx,
            (link, shape),
            wanted,
            handshake,
            session_of(shape, session, Role::Dialer),
        );
        self.peers[key].tell(&mut cx.agenda, frame, body);
        Ok(key)
    }

    /// Makes a new peer of whoever is at the other end of a link.
    pub fn attach(
        &mut self,
        cx: &mut Context,
        (link, shape): (LinkId, Shape),
        identity: Identity,
        handshake: Handshake,
        session: Option<Session>,
    ) -> PeerKey {
        let id = cx.vectors[self.vector].id_of(identity.address(), identity.incarnation());
        let key =
            self.peers.insert_with(|key| Peer::new(key, identity, link, handshake, session, shape));
        self.peers[key].id = id.filter(|_| self.kind != EndpointType::Msg);
        self.claim_link(cx, key);
        self.adopt_bound(key);
        key
    }

    /// Has the news of a peer's link come to it.
    pub(super) fn claim_link(&mut self, cx: &mut Context, key: PeerKey) {
        let link = self.peers[key].link();
        cx.pending.breaks(link).into_iter().for_each(|breaks| self.peers[key].inherit(*breaks));
        let peer = &self.peers[key];
        cx.pending.remove(link);
        cx.links.set(peer.link(), Some((self.ptr, self.peers.ptr(key))));
        cx.sessions.extend(peer.session().map(|session| (session.name(), (self.key, key))));
        if peer.shape.probes {
            cx.agenda.tasks().errands.push(Errand::Watch(peer.link()));
        }
    }

    /// Takes a link on which a connectionless peer has greeted.
    pub fn handle_greeting(&mut self, cx: &mut Context, candidate: Candidate) {
        let Candidate {
            key: pending, link, shape, ref address, introduction, awaits_answer, ..
        } = candidate;
        let (handshake, session) = (
            Handshake::greeted(introduction),
            session_of(shape, candidate.session, Role::Acceptor),
        );
        let (identity, id) = (
            Identity::new(address.clone(), introduction.incarnation),
            cx.vectors[self.vector].exact_id(address, None),
        );
        if let Some(broken) = self.broken_link_to(cx, &identity) {
            return self.defer(cx, candidate, broken);
        }
        let verdict = match self.arbitrates(shape) {
            true => arbitrate(
                &candidate.introduced_as,
                introduction,
                &self.peers.rivals_of(address, introduction.incarnation, id),
            ),
            false => Verdict::Admit,
        };
        let key = match verdict {
            Verdict::TurnAway => return cx.turn_away(pending, &supersession(address)),
            Verdict::Supersede(earlier) => {
                self.supersede(cx, earlier);
                return self.defer(cx, candidate, earlier);
            }
            Verdict::AwaitOwn(own) => return self.defer(cx, candidate, own),
            Verdict::ReplaceOwn(own) => {
                self.release_rivals(cx, own);
                let peer = &mut self.peers[own];
                peer.session().map(|old| cx.sessions.remove(&old.name()));
                peer.identity = identity;
                cx.discard_link(peer.replace_link((link, shape), handshake, session));
                self.claim_link(cx, own);
                own
            }
            Verdict::Admit => self.attach(cx, (link, shape), identity, handshake, session),
        };
        // Otherwise it is not reached yet: it may be a link that its dialer has since given up for ours.
        if !self.arbitrates(shape) {
            self.peers[key].wire_up(Handshake::reach);
            for earlier in
                earlier_incarnations(&self.peers.rivals_of(address, introduction.incarnation, id))
            {
                self.supersede(cx, earlier);
                self.peers.unroute(earlier);
            }
        }
        if self.kind == EndpointType::Rdm {
            let (is_full, incarnation) =
                (self.show_fullness(cx) && awaits_answer, self.incarnation());
            if is_full {
                self.peers[key].start_without_credit();
            }
            self.peers[key].tell(
                &mut cx.agenda,
                Frame::Accept { is_full },
                incarnation.0.to_le_bytes().into(),
            );
        }
    }

    /// Lets dialers know whether peers that have left put it past its cap on unmatched messages, and returns that.
    pub(super) fn show_fullness(&mut self, cx: &mut Context) -> bool {
        let is_full = self.kind == EndpointType::Rdm && self.receiver.unexpected.is_past_cap();
        if mem::replace(&mut self.is_shown_full, is_full) || is_full {
            cx.agenda
                .tasks()
                .errands
                .extend(self.lane.map(|lane| Errand::ShowFull(lane.port, is_full)));
        }
        is_full
    }

    fn supersede(&mut self, cx: &mut Context, key: PeerKey) {
        let peer = &mut self.peers[key];
        if peer.wire_up(Handshake::supersede) {
            cx.agenda.tasks().failed.push((peer.link(), supersession(peer.address())));
        }
    }

    /// Leaves a link pending until that of `rival` is answered or lost.
    fn defer(&mut self, cx: &mut Context, candidate: Candidate, rival: PeerKey) {
        self.peers[rival].wire_up(|handshake| handshake.add_rival(candidate.key));
        cx.pending.defer(self.key, candidate);
    }

    pub(super) fn release_rivals(&mut self, cx: &mut Context, key: PeerKey) {
        cx.agenda.tasks().rivals.extend(self.peers[key].wire_up(Handshake::take_rivals));
    }

    /// Takes the `Accept` or `Reject` that answers this side's greeting.
    pub(super) fn handle_answer(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        answer: Frame,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let (arbitrates, peer) = (self.arbitrates(self.peers[key].shape), &mut self.peers[key]);
        peer.handshake().check_answer()?;
        match (self.kind, answer) {
            (EndpointType::Rdm, Frame::Accept { is_full }) => {
                let (word, _) = body.split_off().ok_or("an answer with no identity")?;
                let incarnation = Incarnation(u64::from_le(word));
                peer.identity = Identity::new(peer.address().clone(), incarnation);
                if is_full && !peer.is_open() {
                    peer.start_without_credit();
                }
                let introduction = arbitrates.then(|| cx.pending.introduce(incarnation));
                peer.wire_up(|handshake| handshake.handle_accept(introduction));
                if arbitrates {
                    // Any frame but a message tells the peer that the link is wanted.
                    peer.tell(&mut cx.agenda, Frame::Credit, Vec::new());
                }
                peer.wake(&mut cx.agenda);
                self.release_rivals(cx, key);
                self.adopt_bound(key);
            }
            (EndpointType::Msg, Frame::Accept { .. }) if body.len() <= MAX_PRIVATE_DATA => {
                peer.wire_up(|handshake| handshake.handle_accept(None));
                peer.wake(&mut cx.agenda);
                self.connection = Connection::Connected;
                self.report(&mut cx.queues, EventKind::connected(body.to_vec()));
            }
            (EndpointType::Msg, _) if body.len() <= MAX_PRIVATE_DATA => {
                peer.fail(&mut cx.agenda, Cause::REJECTED);
                self.connection = Connection::Ended(
                    Error::peer_gone(peer.address().clone(), Cause::REJECTED).into(),
                );
                self.receiver.ceiling = 0;
                self.report(&mut cx.queues, EventKind::rejected(body.to_vec()));
            }
            _ => return Err("an answer to no request"),
        }
        Ok(())
    }

    fn check_connected_type(&self) -> Result<()> {
        self.check_open()?;
        if self.kind != EndpointType::Msg {
            return Err(Error::unsupported(format!("connections on {} endpoints", self.kind)));
        }
        Ok(())
    }

    /// Checks that it may connect or accept, with this private data.
    pub fn check_unused(&self, private_data: &[u8]) -> Result<()> {
        self.check_connected_type()?;
        match self.connection {
            Connection::Unused => check_private_data(private_data),
            _ => Err(Error::invalid("an endpoint connects only once; make a new one")),
        }
    }

    pub fn connect(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        address: &Address,
        private_data: &[u8],
    ) -> Result<()> {
        self.check_unused(private_data)?;
        let wanted = Identity::new(transport.resolve(address)?, Incarnation::default());
        let key = self.dial(cx, transport, wanted, private_data)?;
        self.peers.set_route(None, key);
        self.connection = Connection::Connecting;
        Ok(())
    }

    pub fn accept(
        &mut self,
        cx: &mut Context,
        request: PendingKey,
        address: Address,
        private_data: &[u8],
    ) -> Result<()> {
        self.check_unused(private_data)?;
        let Some((link, session, shape)) = cx.pending.asking(request) else {
            return Err(Error::peer_gone(
                address,
                Cause::fixed(CauseKind::Ended, "it gave up before it was accepted"),
            ));
        };
        let (identity, session) = (
            Identity::new(address, Incarnation::default()),
            session_of(shape, session, Role::Acceptor),
        );
        let key = self.attach(cx, (link, shape), identity, Handshake::default(), session);
        self.peers[key].tell(&mut cx.agenda, Frame::Accept { is_full: false }, private_data.into());
        self.peers.set_route(None, key);
        self.connection = Connection::Connected;
        self.report(&mut cx.queues, EventKind::connected(Vec::new()));
        Ok(())
    }

    pub fn shutdown(&mut self, cx: &mut Context, transport: &mut impl Transport) -> Result<()> {
        self.check_connected_type()?;
        match self.connection {
            Connection::Unused => return Err(Error::NotConnected),
            Connection::Ended(_) => return Ok(()),
            Connection::Connecting | Connection::Connected => self.end_all(cx, transport),
        }
        Ok(())
    }
}
