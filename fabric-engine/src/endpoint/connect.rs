//! How an endpoint comes by its peers: by dialing, by being greeted, or by `connect` and `accept`.

use selvedge_core::provider::Span;
use selvedge_core::{Address, EndpointType, Error, EventKind, PeerId, Result};

use super::{Connection, Context, Endpoint};
use crate::peer::Peer;
use crate::transport::{LinkId, Transport};
use crate::util::{PeerKey, PendingKey};
use crate::wire::{Frame, Incarnation, MAX_PRIVATE_DATA, Violation};
use crate::wireup::{
    Candidate, Greeting, Handshake, Verdict, arbitrate, earlier_incarnations, shared_link,
    supersession,
};

pub(super) fn names_a_peer() -> Error {
    Error::invalid("a connected endpoint has one peer, so its posts name none")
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
        let address = match (self.kind, id, &self.connection) {
            (EndpointType::Msg, None, Connection::Ended(error)) => return Err(Error::clone(error)),
            (EndpointType::Msg, None, _) => return Err(Error::NotConnected),
            (EndpointType::Msg, Some(_), _) => return Err(names_a_peer()),
            (_, None, _) => return Err(Error::invalid("name the peer with .to(peer)")),
            (_, Some(id), _) => cx.vectors[self.vector].lookup(id)?.clone(),
        };
        self.refusals.remove(&address).map_or(Ok(()), Err)?;
        let key = match self.peers.at(&address).first() {
            Some(key) => *key,
            None => {
                let key = self.dial(cx, transport, address, &[])?;
                // Where frames settle later, the peer's own link may be long dead and not known to be.
                let may_share = !cx.shape.confirms && !cx.shape.settles_later;
                self.peers[key].wire_up(|handshake| handshake.set_tentative(may_share));
                key
            }
        };
        self.peers.set_route(id, key);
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
        let known = self.peers.handshakes_at(&own.address);
        let key = shared_link(&own.address, own.handshake(), &known).unwrap_or(key);
        self.peers.set_route(id, key);
        Ok(key)
    }

    /// Whether its links carry nothing until their greeting is answered.
    fn awaits_answers(&self, cx: &Context) -> bool {
        self.kind == EndpointType::Msg || self.kind == EndpointType::Rdm && cx.shape.confirms
    }

    fn incarnation(&self) -> Incarnation {
        self.lane.map(|lane| lane.incarnation).unwrap_or_default()
    }

    /// Starts a link and queues its greeting.
    fn dial(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        address: Address,
        private_data: &[u8],
    ) -> Result<PeerKey> {
        let link = transport.connect(self.lane.map(|lane| lane.port), &address)?;
        tracing::debug!(%address, "connecting");
        if cx.shape.is_lossy {
            return Ok(self.attach(cx, link, address, Handshake::default()));
        }
        let greeting = Greeting {
            endpoint_type: self.kind,
            lane: self.lane.map_or(0, |lane| lane.number),
            incarnation: self.incarnation(),
            address: transport.introduce(link, &self.address),
            private_data: private_data.into(),
        };
        let (frame, body) = greeting.to_frame();
        let handshake = Handshake::dialed(greeting.address, self.awaits_answers(cx));
        let key = self.attach(cx, link, address, handshake);
        self.peers[key].tell(&mut cx.agenda, frame, body);
        Ok(key)
    }

    /// Makes a new peer of whoever is at the other end of a link.
    pub fn attach(
        &mut self,
        cx: &mut Context,
        link: LinkId,
        address: Address,
        handshake: Handshake,
    ) -> PeerKey {
        let id = cx.vectors[self.vector].id_of(&address).filter(|_| self.kind != EndpointType::Msg);
        let key = self.peers.insert_with(|key| Peer::new(key, address, link, handshake, cx.shape));
        self.peers[key].id = id;
        cx.pending.remove(link);
        cx.links.set(link, Some((self.ptr, self.peers.ptr(key))));
        key
    }

    /// Takes a link on which a connectionless peer has greeted.
    pub fn handle_greeting(&mut self, cx: &mut Context, candidate: Candidate) {
        let Candidate { key: pending, link, ref address, introduction } = candidate;
        let handshake = Handshake::greeted(introduction);
        if !self.awaits_answers(cx) {
            let key = self.attach(cx, link, address.clone(), handshake);
            self.peers[key].wire_up(Handshake::reach);
            for earlier in earlier_incarnations(&self.peers.handshakes_at(address)) {
                self.supersede(cx, earlier);
                self.peers.unroute(earlier);
            }
            return;
        }
        let key = match arbitrate(address, introduction, &self.peers.handshakes_at(address)) {
            Verdict::TurnAway => {
                return cx.refuse(
                    pending,
                    Frame::TurnAway,
                    supersession(address).as_bytes().into(),
                );
            }
            Verdict::Supersede(earlier) => {
                self.supersede(cx, earlier);
                return self.defer(cx, candidate, earlier);
            }
            Verdict::AwaitOwn(own) => return self.defer(cx, candidate, own),
            Verdict::ReplaceOwn(own) => {
                self.release_rivals(cx, own);
                let old = self.peers[own].replace_rail(link, handshake);
                cx.pending.remove(link);
                cx.links.set(link, Some((self.ptr, self.peers.ptr(own))));
                cx.links.set(old, None);
                cx.pending.insert_dismissed(old);
                cx.agenda.tasks().failed.push((old, "it was given up for the peer's link".into()));
                own
            }
            // Not yet reached: it may be a link that its dialer has since given up for ours.
            Verdict::Admit => self.attach(cx, link, address.clone(), handshake),
        };
        let incarnation = self.incarnation().0.to_le_bytes();
        self.peers[key].tell(&mut cx.agenda, Frame::Accept, incarnation.into());
    }

    fn supersede(&mut self, cx: &mut Context, key: PeerKey) {
        let peer = &mut self.peers[key];
        if peer.wire_up(Handshake::supersede) {
            cx.agenda.tasks().failed.push((peer.link(), supersession(&peer.address)));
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
        let peer = &mut self.peers[key];
        peer.handshake().check_answer()?;
        match (self.kind, answer) {
            (EndpointType::Rdm, Frame::Accept) => {
                let (word, _) = body.split_off().ok_or("an answer with no identity")?;
                let introduction = cx.pending.introduce(Incarnation(u64::from_le(word)));
                peer.wire_up(|handshake| handshake.handle_accept(Some(introduction)));
                // Any frame but a message tells the peer that the link is wanted.
                peer.tell(&mut cx.agenda, Frame::Credit, Vec::new());
                self.release_rivals(cx, key);
            }
            (EndpointType::Msg, Frame::Accept) if body.len() <= MAX_PRIVATE_DATA => {
                peer.wire_up(|handshake| handshake.handle_accept(None));
                peer.wake(&mut cx.agenda);
                self.connection = Connection::Connected;
                self.report(&mut cx.queues, EventKind::connected(body.to_vec()));
            }
            (EndpointType::Msg, _) if body.len() <= MAX_PRIVATE_DATA => {
                let cause = "it rejected the connection";
                peer.fail(&mut cx.agenda, cause.into());
                self.connection =
                    Connection::Ended(Error::peer_gone(peer.address.clone(), cause).into());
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
        let address = transport.resolve(address)?;
        let key = self.dial(cx, transport, address, private_data)?;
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
        let Some(link) = cx.pending.asking(request) else {
            return Err(Error::peer_gone(address, "it gave up before it was accepted"));
        };
        let key = self.attach(cx, link, address, Handshake::default());
        self.peers[key].tell(&mut cx.agenda, Frame::Accept, private_data.into());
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
