//! One process's endpoint in a case, with short ways to say the usual things.

use std::sync::Arc;

use selvedge::{
    Access, Address, Buffer, Completion, CompletionQueue, Counter, Domain, Endpoint,
    EndpointOptions, EndpointType, Error, EventKind, EventQueue, Limits, Memory, Message, PeerId,
    Receive, Region, Token,
};

use crate::rig::{Partner, Setup};
use crate::watcher::QUIET;

/// `len` bytes that differ by position and by `seed`.
pub(crate) fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let word = |index: usize| {
        ((seed << 32 | 0x5e1) ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
    };
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, place) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *place = word(index).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub(crate) fn assert_holds(entry: &Completion, len: usize, seed: u64) {
    assert_eq!((entry.error(), entry.len()), (None, len));
    assert!(
        entry.bytes() == pattern(len, seed),
        "a message of {len} bytes is not the one sent as {seed}"
    );
}

#[track_caller]
pub(crate) fn assert_peer_gone(entry: &Completion) {
    assert!(
        matches!(entry.error(), Some(Error::PeerGone { .. })),
        "expected a peer-gone error: {entry:?}"
    );
}

/// The next entry, whether or not it succeeded. A lost one is left to the watchdog.
pub(crate) fn next(queue: &Arc<dyn CompletionQueue>) -> Completion {
    queue.next(None).unwrap().expect("a wait with no time-out returned nothing")
}

pub(crate) fn next_event(events: &Arc<dyn EventQueue>) -> EventKind {
    events.wait(None).unwrap().expect("a wait with no time-out returned nothing").kind
}

pub(crate) fn parse_address(bytes: &[u8]) -> Address {
    str::from_utf8(bytes).unwrap().parse().unwrap()
}

pub(crate) struct Node<'a> {
    pub endpoint: Arc<dyn Endpoint>,
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
    pub counters: Vec<Arc<dyn Counter>>,
    /// `None` on a connected endpoint.
    pub peer: Option<PeerId>,
    pub partner: &'a mut Partner,
    pub limits: Limits,
    is_lead: bool,
    bulk: usize,
}

/// Makes an endpoint that knows the one that the other process makes at the same time.
fn introduce(
    domain: &Arc<dyn Domain>,
    options: EndpointOptions,
    events: &Arc<dyn EventQueue>,
    is_lead: bool,
    partner: &mut Partner,
) -> (Arc<dyn Endpoint>, Option<PeerId>) {
    let endpoint = domain.endpoint(options.events(events)).unwrap();
    if domain.info().endpoint_type != EndpointType::Msg {
        let theirs = parse_address(&partner.swap(endpoint.address().as_str().as_bytes()));
        let peer = endpoint.peers().insert(&theirs).unwrap();
        return (endpoint, Some(peer));
    }
    let listener = is_lead.then(|| domain.listen(None, events).unwrap());
    match &listener {
        Some(listener) => partner.tell(listener.address().as_str().as_bytes()),
        None => endpoint.connect(&parse_address(&partner.hear()), &[]).unwrap(),
    }
    loop {
        match next_event(events) {
            EventKind::ConnectRequest(request) => endpoint.accept(request, &[]).unwrap(),
            EventKind::Connected { .. } => break,
            // That of an earlier endpoint.
            EventKind::Shutdown(_) => {}
            other => panic!("could not connect: {other:?}"),
        }
    }
    partner.sync_driving(domain);
    (endpoint, None)
}

impl<'a> Node<'a> {
    pub fn meet(
        domain: Arc<dyn Domain>,
        setup: Setup,
        is_lead: bool,
        bulk: usize,
        partner: &'a mut Partner,
    ) -> Self {
        let (queue, events) =
            (domain.completion_queue(setup.queue_size).unwrap(), domain.event_queue().unwrap());
        let counters: Vec<_> = setup.counted.iter().map(|_| domain.counter().unwrap()).collect();
        let mut options = (setup.endpoint)(EndpointOptions::new(&queue));
        for (counted, counter) in setup.counted.iter().zip(&counters) {
            options = options.counter(*counted, counter);
        }
        let (endpoint, peer) = introduce(&domain, options, &events, is_lead, partner);
        Self {
            endpoint,
            limits: domain.info().limits,
            domain,
            queue,
            events,
            counters,
            peer,
            partner,
            is_lead,
            bulk,
        }
    }

    /// A further endpoint, paired with the other process's further one.
    pub fn another(&mut self, options: EndpointOptions) -> (Arc<dyn Endpoint>, Option<PeerId>) {
        introduce(&self.domain, options, &self.events, self.is_lead, self.partner)
    }

    /// Keeps the domain moving until the other process has played its part too.
    pub fn linger(&self) {
        self.partner.hang_up();
        self.partner.await_driving(&self.domain);
    }

    /// Waits for the other process to call this too, keeping the domain moving.
    pub fn sync(&mut self) {
        self.partner.sync_driving(&self.domain);
    }

    /// Keeps the domain moving, without reading the queue, until `holds`.
    pub fn drive_until(&self, mut holds: impl FnMut() -> bool) {
        let idle = self.domain.completion_queue(1).unwrap();
        while !holds() {
            idle.next(Some(QUIET / 100)).unwrap();
        }
    }

    /// A length that is not sent before its receive is posted, or the longest datagram.
    pub fn large(&self) -> usize {
        (self.limits.max_eager * 4).max(300_001).min(self.limits.max_message)
    }

    /// Lengths on both sides of each switch of protocol that a provider is likely to have.
    pub fn sizes(&self) -> Vec<usize> {
        let switches = [
            1,
            32,
            64,
            256,
            1024,
            4096,
            self.limits.max_inject,
            self.limits.max_eager,
            16 << 10,
            64 << 10,
            self.bulk,
        ];
        let mut sizes: Vec<_> =
            switches.into_iter().flat_map(|len| [len.saturating_sub(1), len, len + 1]).collect();
        sizes.retain(|len| *len <= self.limits.max_message);
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// A patterned message to the peer, with its seed as its context.
    pub fn message(&self, len: usize, seed: u64) -> Message {
        Message::new(pattern(len, seed)).to(self.peer).context(seed)
    }

    #[track_caller]
    pub fn send(&self, message: Message) {
        self.endpoint.send(message).unwrap();
    }

    /// Sends, and waits for success.
    #[track_caller]
    pub fn send_whole(&self, message: Message) {
        self.send(message);
        self.expect_ok();
    }

    #[track_caller]
    pub fn inject(&self, len: usize, seed: u64) {
        self.endpoint
            .inject(Message::borrowed(&pattern(len, seed)).to(self.peer).context(seed))
            .unwrap();
    }

    #[track_caller]
    pub fn post(&self, receive: Receive) {
        self.endpoint.recv(receive).unwrap();
    }

    /// Receives an untagged message, and checks it.
    #[track_caller]
    pub fn expect_message(&self, len: usize, seed: u64) -> Completion {
        self.post(room(len));
        let entry = self.next();
        assert_holds(&entry, len, seed);
        entry
    }

    pub fn next(&self) -> Completion {
        next(&self.queue)
    }

    #[track_caller]
    pub fn expect_ok(&self) -> Completion {
        self.next().into_result().unwrap()
    }

    /// The next `count` entries, ordered by context.
    pub fn sorted(&self, count: usize) -> Vec<Completion> {
        let mut entries: Vec<_> = (0..count).map(|_| self.next()).collect();
        entries.sort_by_key(Completion::context);
        entries
    }

    #[track_caller]
    pub fn expect_successes(&self, count: usize) {
        (0..count).for_each(|_| drop(self.expect_ok()));
    }

    #[track_caller]
    pub fn expect_nothing(&self) {
        if let Some(entry) = self.queue.next(Some(QUIET)).unwrap() {
            panic!("an entry that nothing called for: {entry:?}");
        }
    }

    /// Registers `len` patterned bytes, and gives the other process their token.
    pub fn expose(&mut self, len: usize, access: Access) -> Region {
        let memory = Memory::new(len).unwrap();
        memory.copy_in(0, &pattern(len, 0)).unwrap();
        self.offer(memory, access)
    }

    /// Registers `memory`, and gives the other process its token.
    pub fn offer(&mut self, memory: Memory, access: Access) -> Region {
        let region = self.domain.register(memory, access).unwrap();
        self.partner.tell(&region.token().to_bytes());
        region
    }

    pub fn token(&mut self) -> Token {
        self.partner.await_driving(&self.domain);
        Token::from_bytes(&self.partner.hear()).unwrap()
    }
}

/// A receive with room for `len` bytes.
pub(crate) fn room(len: usize) -> Receive {
    Receive::new(Buffer::zeroed(len))
}

pub(crate) fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.copy_out(0, &mut bytes).unwrap();
    bytes
}
