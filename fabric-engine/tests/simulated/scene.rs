//! A victim between a liar, whose frames the test writes, and an honest friend.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use selvedge_core::*;
use selvedge_engine::{LinkId, PortId, Transport};

use crate::forger::{self, ACK, DATA, FETCHES, Kind, Lie, MAX_BODY, OFFER, SUM_OF_U64, TAG};
use crate::link::{Frame, Host, Network};
use crate::node::{Node, REGION, bytes, run_until};

const FRIEND_TAG: u64 = 0x5eed_f00d;

/// The victim's endpoint that faces the liar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Face {
    /// The one that the friend uses too.
    Rdm,
    Dgram,
    Connector,
    Acceptor,
}

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// From the victim, a send that waits for its delivery. From the liar, a whole message.
    Eager,
    /// From the victim, a send that does not. From the liar, an announcement.
    Announced,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Copy, Debug)]
pub enum Act {
    /// The victim starts an operation on the liar.
    Post(Work, usize),
    Recv(usize),
    /// The victim takes a message from anyone: in pieces, into the pool, or by a claim.
    Gather(u8),
    /// The liar opens a link, under one of a few identities.
    Greet(u64),
    /// The liar starts an operation on the victim, with any of these flags.
    Start(Work, usize, u64),
    /// The liar answers the oldest frame that it has heard.
    Answer,
    /// The liar sends a frame of the victim's back to it, perhaps one of an earlier link.
    Echo(usize),
    HangUp,
    /// The friend and the victim each send the other so many bytes.
    Chat(usize),
    Read,
}

pub struct Scene {
    /// The victim and the friend.
    pub nodes: [Node; 2],
    pub liar: Host,
    pub heard: Vec<Frame>,
    face: Face,
    confirms: bool,
    has_accepted: bool,
    exposed: (Arc<dyn Endpoint>, Option<PeerId>),
    events: Arc<dyn EventQueue>,
    listener: Arc<dyn Listener>,
    door: (PortId, Address),
    unanswered: VecDeque<(LinkId, Frame)>,
    /// The liar knows its key, but may only read it.
    guarded: Region,
    /// The length of each buffer that waits on the liar.
    pub lent: BTreeMap<u64, usize>,
    chats: Vec<([u64; 2], Vec<u8>)>,
}

impl Scene {
    pub fn new(face: Face, confirms: bool) -> Self {
        let network = Network::new(confirms);
        let (nodes, mut liar) = (Node::pair(&network), network.host());
        let door = liar.bind(Some(&"sim://the-liar".parse().unwrap())).unwrap();
        let Node { domain, queue, endpoint, .. } = &nodes[0];
        let events = domain.event_queue().unwrap();
        let open = |kind| {
            let options = EndpointOptions::new(queue).endpoint_type(kind).unexpected_cap(1000);
            domain.endpoint(options.events(&events)).unwrap()
        };
        let know = |endpoint: Arc<dyn Endpoint>| {
            (endpoint.clone(), Some(endpoint.peers().insert(&door.1).unwrap()))
        };
        let exposed = match face {
            Face::Rdm => know(endpoint.clone()),
            Face::Dgram => know(open(EndpointType::Dgram)),
            Face::Connector | Face::Acceptor => (open(EndpointType::Msg), None),
        };
        if face == Face::Connector {
            exposed.0.connect(&door.1, b"private").unwrap();
        }
        let listener = domain.listen(None, &events).unwrap();
        let guarded = domain.register(Memory::new(REGION).unwrap(), Access::READ).unwrap();
        let (heard, unanswered, lent, chats) = Default::default();
        Self {
            nodes,
            liar,
            heard,
            face,
            confirms,
            has_accepted: false,
            exposed,
            events,
            listener,
            door,
            unanswered,
            guarded,
            lent,
            chats,
        }
    }

    /// Plays `act`. If that makes the liar speak, `lie` changes what it says.
    pub fn play(&mut self, act: Act, lie: Option<(Lie, usize)>) {
        let mut link = self.liar.links().last().map(|(link, _)| *link);
        let mut frames = Vec::new();
        match act {
            Act::Post(work, len) => self.facing_liar(len, |victim| post(victim, work, len)),
            Act::Recv(room) => self.facing_liar(room, |victim| victim.recv(room, 0)),
            Act::Gather(way) => self.gather(way),
            Act::Greet(identity) => {
                let (to, kind) = match self.face {
                    Face::Rdm => (self.exposed.0.address(), EndpointType::Rdm),
                    Face::Dgram => (self.exposed.0.address(), EndpointType::Dgram),
                    _ => (self.listener.address(), EndpointType::Msg),
                };
                link = self.liar.connect(None, to).ok();
                frames.push(forger::hello(kind, &self.door.1, identity));
            }
            Act::Start(work, len, flags) => frames = self.request(work, len, flags),
            Act::Answer => {
                let is_awaited = self.face == Face::Connector || self.confirms;
                let Some((own, heard)) = self.unanswered.pop_front() else { return };
                (link, frames) = (Some(own), forger::answers(&heard, is_awaited));
            }
            Act::Echo(choice) => {
                frames.extend(self.heard.get(choice % self.heard.len().max(1)).cloned());
            }
            Act::HangUp => link.take().into_iter().for_each(|link| self.liar.close(link)),
            Act::Chat(len) => self.chat(len),
            Act::Read => self.read(),
        }
        lie.into_iter().for_each(|(lie, choice)| lie.tell(&mut frames, choice));
        for frame in frames {
            link.into_iter().for_each(|link| self.liar.put(link, frame.clone()));
        }
    }

    fn facing_liar(&mut self, len: usize, post: impl FnOnce(&mut Node) -> u64) {
        let (victim, (endpoint, peer)) = (&mut self.nodes[0], self.exposed.clone());
        let own = (mem::replace(&mut victim.endpoint, endpoint), victim.peer);
        victim.peer = peer;
        self.lent.insert(post(victim), len);
        (victim.endpoint, victim.peer) = own;
    }

    /// A connected endpoint refuses these once its connection has ended.
    fn gather(&self, way: u8) {
        let endpoint = &self.exposed.0;
        let claim = || endpoint.peek(Peek::new().tag(0).claim()).ok()??.claim();
        let _ = match way % 4 {
            0 => endpoint.recv(Receive::multi(vec![0; 1000], 100).tag(0)),
            1 => endpoint.recv(Receive::pooled(REGION).tag(0)),
            2 => claim().map_or(Ok(()), |it| endpoint.recv(Receive::pooled(REGION).claimed(it))),
            _ => return claim().into_iter().for_each(|it| endpoint.discard(it).unwrap()),
        };
    }

    fn request(&self, work: Work, len: usize, flags: u64) -> Vec<Frame> {
        let region = if flags & TAG == 0 { &self.guarded } else { &self.nodes[0].region };
        let (key, size, body) = (region.token().key(), len as u64, vec![9; len]);
        let part = |at: usize| &body[at..len.min(at + MAX_BODY)];
        vec![match work {
            Work::Eager if flags & ACK == 0 => Kind::Eager.frame(TAG, &[0, 0], part(0)),
            Work::Eager => Kind::Eager.frame(TAG | ACK | flags & DATA, &[0, 0, 1], part(0)),
            Work::Announced => Kind::Rts.frame(TAG | flags & OFFER, &[0, 0, 1, size, 0, 0, 0], &[]),
            Work::Write => {
                let words = |at| [1, 0, key, 0, size, at as u64];
                let piece = |at| Kind::Write.frame(flags & DATA, &words(at), part(at));
                return (0..len.max(1)).step_by(MAX_BODY).map(piece).collect();
            }
            Work::Read => Kind::Read.frame(0, &[1, 0, key, 0, size], &[]),
            Work::Atomic => {
                Kind::Atomic.frame(flags & FETCHES, &[1, SUM_OF_U64, key, 8, 16], &[9; 16])
            }
        }]
    }

    fn chat(&mut self, len: usize) {
        let text = bytes(len, self.chats.len());
        let receives = self.nodes.each_mut().map(|node| {
            node.send(text.clone(), FRIEND_TAG, CompletionLevel::Delivery);
            node.recv(len, FRIEND_TAG)
        });
        self.chats.push((receives, text));
    }

    fn read(&mut self) {
        self.nodes.iter_mut().for_each(Node::read);
        while let Some(event) = self.events.read().unwrap() {
            if let (EventKind::ConnectRequest(request), Face::Acceptor) = (event.kind, self.face) {
                // Only the first can be taken, and dropping the others rejects them.
                self.has_accepted |= self.exposed.0.accept(request, b"private").is_ok();
            }
        }
        for (link, is_open) in self.liar.links() {
            for frame in self.liar.take(link) {
                self.heard.push(frame.clone());
                self.unanswered.push_back((link, frame));
            }
            if !is_open {
                self.liar.close(link);
            }
        }
    }

    /// The liar leaves. All that waited on it must end, and nothing else may have suffered.
    pub fn conclude(mut self) {
        self.read();
        self.liar.unbind(self.door.0);
        self.liar.links().into_iter().for_each(|(link, _)| self.liar.close(link));
        self.chat(1000);
        if self.face == Face::Dgram || self.face == Face::Acceptor && !self.has_accepted {
            // These receives wait on no link.
            self.lent.keys().for_each(|context| drop(self.exposed.0.cancel(*context)));
        }
        assert!(run_until(&mut self.nodes, |nodes| nodes.iter().all(Node::is_done)), "stuck");
        for (context, len) in &self.lent {
            let mut entry = self.nodes[0].entries.remove(context).unwrap();
            let buffer = entry.take_buffer().expect("a buffer was lost");
            assert!(buffer.capacity() >= *len && entry.len() <= *len, "{entry:?}");
        }
        for (side, node) in self.nodes.iter().enumerate() {
            assert_eq!(node.entries.values().find_map(Completion::error), None);
            assert!(self.chats.iter().all(|(ids, text)| node.entries[&ids[side]].bytes() == text));
        }
        let mut guarded = [1; REGION];
        self.guarded.copy_out(0, &mut guarded).unwrap();
        assert!(guarded == [0; REGION], "a read-only region was written");
    }
}

fn post(victim: &mut Node, work: Work, len: usize) -> u64 {
    let (place, peer, buffer) = (Token::from_key(1).at(0), victim.peer, vec![0; len]);
    let context = match work {
        Work::Eager => return victim.send(buffer, 0, CompletionLevel::Delivery),
        Work::Announced => return victim.send(buffer, 0, CompletionLevel::Transmit),
        _ => victim.context(),
    };
    let rma = |buffer| Rma::new(buffer, place).to(peer).context(context);
    let posted = match work {
        Work::Write => victim.endpoint.write(rma(buffer)),
        Work::Read => victim.endpoint.read(rma(buffer)),
        _ => {
            let sum = Atomic::new(AtomicOp::Sum, &[1u64], place).fetch(buffer);
            victim.endpoint.atomic(sum.to(peer).context(context))
        }
    };
    victim.post(context, posted);
    context
}
