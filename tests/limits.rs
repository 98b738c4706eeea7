//! The limits at their defaults, under a cap on memory and on processor time. Past one, the refusal
//! names the limit and gives the buffer back. `LIMITS_PROVIDERS` lists other providers to try, and
//! `LIMITS_SECONDS` sets the cap on time for an emulated processor.

mod common;

use std::sync::{Arc, Mutex};

use common::{Node, QUEUE_SIZE};
use rustix::process::{Resource, Rlimit, setrlimit};
use selvedge::{
    Access, Address, Atomic, AtomicOp, Backpressure, Buffer, Endpoint, EndpointOptions,
    EndpointType, Error, Failure, Hints, Memory, Message, PeerId, Receive, SharedBuffer, Token,
};

const MEMORY_CAP: u64 = 4 << 30;
const SECONDS_CAP: u64 = 300;

impl Node {
    fn open(provider: &str, endpoint_type: EndpointType) -> Self {
        Self::hinted(Hints::new().provider(provider).endpoint_type(endpoint_type))
    }

    /// One whose sends are limited only in number.
    fn with_no_byte_limit(provider: &str) -> Self {
        let mut node = Self::open(provider, EndpointType::Rdm);
        node.endpoint =
            node.domain.endpoint(EndpointOptions::new(&node.queue).peer_bytes(usize::MAX)).unwrap();
        node
    }

    /// A new endpoint of `idle`, which makes no call, so that whatever waits for it stays outstanding.
    fn idle_peer(&self, idle: &Self) -> (PeerId, Arc<dyn Endpoint>) {
        let peer = idle.domain.endpoint(EndpointOptions::new(&idle.queue)).unwrap();
        (self.insert(peer.address()), peer)
    }

    /// Closes, and counts the buffers that come back.
    fn cancel_all(self) -> usize {
        let _ = self.endpoint.close(std::time::Duration::ZERO);
        self.read().iter_mut().filter_map(|entry| entry.take_buffer()).count()
    }
}

fn on_each_provider(test: impl Fn(&str)) {
    // The caps are for the whole process.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    // AddressSanitizer reserves terabytes.
    let memory = std::env::var_os("ASAN_OPTIONS").is_none().then_some((Resource::As, MEMORY_CAP));
    let seconds = std::env::var("LIMITS_SECONDS").map_or(SECONDS_CAP, |text| text.parse().unwrap());
    for (resource, cap) in memory.into_iter().chain([(Resource::Cpu, seconds)]) {
        setrlimit(resource, Rlimit { current: Some(cap), maximum: Some(cap) }).unwrap();
    }
    std::env::var("LIMITS_PROVIDERS")
        .as_deref()
        .unwrap_or("shm,tcp,scif")
        .split(',')
        .for_each(test);
}

/// Posts until one is refused, and returns how many were accepted and why that one was not.
fn fill(mut post: impl FnMut() -> Result<(), Failure>) -> (usize, Error) {
    let (accepted, failure) = (0..).find_map(|accepted| Some((accepted, post().err()?))).unwrap();
    assert!(failure.buffer.is_some(), "{failure}");
    (accepted, failure.error)
}

#[track_caller]
fn assert_names(error: Error, words: &[&str]) {
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn outstanding_sends() {
    on_each_provider(|provider| {
        let [node, idle] = [0; 2].map(|_| Node::with_no_byte_limit(provider));
        let mut peers = Vec::new();
        let large = SharedBuffer::new(vec![0; node.domain.info().limits.max_eager + 1]);
        let mut fill_another = || {
            let peer = peers.push_mut(node.idle_peer(&idle)).0;
            fill(|| node.endpoint.send(Message::new(large.view()).to(peer)))
        };
        for _ in 0..7 {
            assert_eq!(
                fill_another(),
                (1 << 17, Error::WouldBlock(Backpressure::PeerDepth(1 << 17)))
            );
        }
        let (accepted, error) = fill_another();
        assert_eq!(
            (accepted, &error),
            (1 << 17, &Error::WouldBlock(Backpressure::SendDepth(1 << 20)))
        );
        // Each further peer may have one, and the limit that is named stays the same.
        assert_eq!(fill_another(), (1, error.clone()));
        assert_names(error, &["1048576", "send_depth"]);
        assert_eq!(node.cancel_all(), (1 << 20) + 1);
    });
}

#[test]
fn bytes_of_sends_to_one_peer() {
    on_each_provider(|provider| {
        let [node, idle] = [0; 2].map(|_| Node::open(provider, EndpointType::Rdm));
        let (peer, large) = (node.know(&idle), SharedBuffer::new(vec![0; 1 << 20]));
        let (accepted, error) = fill(|| node.endpoint.send(Message::new(large.view()).to(peer)));
        assert_names(error, &["67108864", "peer_bytes"]);
        assert_eq!((accepted, node.cancel_all()), (64, 64));
    });
}

#[test]
fn outstanding_receives() {
    on_each_provider(|provider| {
        let node = Node::open(provider, EndpointType::Rdm);
        let (accepted, error) = fill(|| node.endpoint.recv(Receive::new(Buffer::zeroed(0))));
        assert_names(error, &["1048576", "recv_depth"]);
        assert_eq!((accepted, node.cancel_all()), (1 << 20, 1 << 20));
    });
}

#[test]
fn unread_entries_and_waiting_injects() {
    on_each_provider(|provider| {
        let [node, idle] = [0; 2].map(|_| Node::open(provider, EndpointType::Rdm));
        let peer = node.know(&idle);
        // No multiple of this is the limit, so what waits differs from what must be named.
        let payload = [0; 3000];
        let inject = || node.endpoint.inject(Message::borrowed(&payload).to(peer));
        assert_names((0..).find_map(|_| inject().err()).unwrap(), &["16777216 injected bytes"]);

        (0..QUEUE_SIZE).for_each(|_| node.queue.push(0).unwrap());
        let (accepted, error) = fill(|| node.endpoint.recv(Receive::new(Buffer::zeroed(1))));
        assert_eq!((accepted, error), (0, Error::WouldBlock(Backpressure::QueueSize(QUEUE_SIZE))));
        node.cancel_all();
    });
}

#[test]
fn unmatched_bytes() {
    on_each_provider(|provider| {
        let (node, sender) =
            (Node::open(provider, EndpointType::Rdm), Node::with_no_byte_limit(provider));
        let peer = sender.know(&node);
        let payload = SharedBuffer::new(vec![0; 4096]);
        let (accepted, error) = fill(|| {
            assert_eq!(node.queue.read(&mut Vec::new(), 1), Ok(0));
            sender.read();
            sender.endpoint.send(Message::new(payload.view()).to(peer))
        });
        assert_names(error, &["131072", "peer_depth"]);
        let held = node.endpoint.statistics().unwrap().unexpected_bytes;
        // The cap, the sender's own share, and a record of each message whose payload stayed there.
        assert!(accepted >= 1 << 17 && held <= (16 << 20) + (512 << 10) + (200 << 17), "{held}");
        sender.cancel_all();
    });
}

#[test]
fn sizes() {
    on_each_provider(|provider| {
        let past = |limit: usize| vec![0u8; limit + 1];
        let check = |error, what: &str, limit: usize| {
            assert_names(error, &[what, &format!("limit of {limit} bytes")])
        };

        let [node, idle] = [0; 2].map(|_| Node::open(provider, EndpointType::Rdm));
        let (peer, limits) = (node.know(&idle), node.domain.info().limits);
        let error = node.endpoint.inject(Message::borrowed(&past(limits.max_inject)).to(peer));
        check(error.unwrap_err(), "an inject", limits.max_inject);
        let atomic = Atomic::new(AtomicOp::Sum, &past(limits.max_atomic), Token::from_key(1).at(0));
        check(
            node.endpoint.atomic(atomic.to(peer)).unwrap_err().error,
            "an atomic",
            limits.max_atomic,
        );

        // Its endpoints are all of the type above.
        if provider == "verbs-ud" {
            return;
        }

        let [node, idle] = [0; 2].map(|_| Node::open(provider, EndpointType::Dgram));
        let (peer, limit) = (node.know(&idle), node.domain.info().limits.max_message);
        check(
            fill(|| node.endpoint.send(Message::new(past(limit)).to(peer))).1,
            "a datagram",
            limit,
        );

        let node = Node::open(provider, EndpointType::Msg);
        let limit = node.domain.info().limits.max_private_data;
        let error = node.endpoint.connect(node.endpoint.address(), &past(limit));
        check(error.unwrap_err(), "private data", limit);
    });
    assert_names(Address::new("shm", "x".repeat(Address::MAX_LEN)).unwrap_err(), &["128 bytes"]);
}

#[test]
fn pools_and_registered_memory() {
    on_each_provider(|provider| {
        let Node { domain, .. } = Node::open(provider, EndpointType::Rdm);
        let mut buffers: Vec<_> = (0..1024).map(|_| domain.alloc(1 << 20).unwrap()).collect();
        assert_names(domain.alloc(1 << 20).unwrap_err(), &["1073741824", "pool_cap"]);
        buffers.pop();
        domain.alloc(1 << 20).unwrap();

        let register = || domain.register(Memory::new(1 << 30)?, Access::all());
        let mut regions = Vec::new();
        let error = (0..).find_map(|_| register().map(|region| regions.push(region)).err());
        assert_names(error.unwrap(), &["1073741824 bytes", "RLIMIT_AS is 4294967296"]);
        regions.pop().unwrap();
        register().unwrap();
    });
}

#[test]
fn a_batch_stops_where_its_queue_is_full() {
    let (mut node, idle) =
        (Node::open("shm", EndpointType::Rdm), Node::open("shm", EndpointType::Rdm));
    node.queue = node.domain.completion_queue(6).unwrap();
    node.endpoint = node.domain.endpoint(EndpointOptions::new(&node.queue)).unwrap();
    let (peer, _alive) = node.idle_peer(&idle);
    let message = |number: u64| Message::new(&number.to_ne_bytes()).to(peer).context(number);
    node.endpoint.send(message(0)).unwrap();
    // The queue takes over this room, which is more than its size.
    let mut entries = Vec::with_capacity(64);
    node.queue.wait(&mut entries, 64, None).unwrap();
    let mut batch = (1..100).map(message).collect();
    for first in [1, 7, 13] {
        assert_eq!(
            node.endpoint.send_batch(&mut batch),
            Err(Error::WouldBlock(Backpressure::QueueSize(6)))
        );
        entries.clear();
        node.queue.read(&mut entries, 64).unwrap();
        assert!(entries.iter().map(|entry| entry.context()).eq(first..first + 6));
        assert_eq!(batch.len() as u64, 100 - first - 6);
    }
}
