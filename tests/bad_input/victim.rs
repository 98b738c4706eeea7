//! An endpoint that has a bad peer and a good one. Nothing moves unless the test gives it a turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use selvedge::*;

pub use crate::common::Node;

pub const WATCHDOG: Duration = Duration::from_secs(120);
const CHAT: u64 = u64::MAX;
const FIRST: u64 = 1;
const LARGE: u64 = 2;
const NEVER: u64 = 3;

pub fn fresh_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("bad-input-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed))
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < WATCHDOG, "it never came about");
        std::thread::yield_now();
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(1..=251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

impl Node {
    pub fn open(provider: impl Provider + 'static, hints: &Hints) -> Self {
        let provider: Arc<dyn Provider> = Arc::new(provider);
        let domain = Discovery::among(&[provider], hints).best().unwrap().open().unwrap();
        Self::of(domain, 1 << 20)
    }

    /// Sends `len` bytes from the pool, and as many from the heap.
    fn send_both(&self, to: PeerId, tag: u64, len: usize, contexts: [u64; 2]) {
        let mut pooled = self.domain.alloc(len).unwrap();
        pooled.copy_from_slice(&pattern(len));
        for (buffer, context) in [pooled, pattern(len).into()].into_iter().zip(contexts) {
            self.endpoint.send(Message::new(buffer).to(to).tag(tag).context(context)).unwrap();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.endpoint.close(Duration::ZERO);
    }
}

pub struct Victim {
    pub node: Node,
    friend: Node,
    chats: usize,
    /// The length of each buffer that waits on the bad peer.
    lent: BTreeMap<u64, usize>,
    pub ended: Vec<Completion>,
}

impl Victim {
    pub fn new(provider: impl Provider + Clone + 'static, hints: &Hints) -> Self {
        let [node, friend] = [0; 2].map(|_| Node::open(provider.clone(), hints));
        Self { node, friend, chats: 0, lent: BTreeMap::new(), ended: Vec::new() }
    }

    /// Starts one of each operation on `address`, most of them of `len` bytes. One can only fail.
    pub fn engage(&mut self, address: &Address, token: Token, len: usize) {
        let (endpoint, peer) = (&self.node.endpoint, self.node.insert(address));
        let mut lend = |len| {
            let context = self.lent.len() as u64 + 1;
            self.lent.insert(context, len);
            context
        };
        let first = Message::new(pattern(8)).level(CompletionLevel::Delivery).tag(FIRST);
        endpoint.send(first.to(peer).context(lend(8))).unwrap();
        self.node.send_both(peer, LARGE, len, [lend(len), lend(len)]);
        for (tag, len) in [(FIRST, 8), (LARGE, len), (LARGE, len), (NEVER, 8)] {
            endpoint
                .recv(Receive::new(vec![0; len]).from(peer).tag(tag).context(lend(len)))
                .unwrap();
        }
        let sum = Atomic::new(AtomicOp::Sum, &[0u64], token.at(0)).fetch(vec![0; 8]);
        endpoint.atomic(sum.to(peer).context(lend(8))).unwrap();
        endpoint.read(Rma::new(vec![0; len], token.at(0)).to(peer).context(lend(len))).unwrap();
        endpoint.write(Rma::new(pattern(len), token.at(0)).to(peer).context(lend(len))).unwrap();
    }

    /// Starts messages of `len` bytes each way between it and the good peer.
    pub fn chat(&mut self, len: usize) {
        for (own, other) in [(&self.node, &self.friend), (&self.friend, &self.node)] {
            let peer = own.insert(other.endpoint.address());
            own.send_both(peer, CHAT, len, [CHAT; 2]);
            for _ in 0..2 {
                let receive = Receive::new(vec![0; len]).from(peer).tag(CHAT);
                own.endpoint.recv(receive.context(CHAT)).unwrap();
            }
            self.chats += 4;
        }
    }

    pub fn turn(&mut self) {
        for mut entry in self.node.read().into_iter().chain(self.friend.read()) {
            if entry.context() == CHAT {
                assert_eq!(entry.error(), None, "the good peer suffered");
                assert!(
                    entry.kind() == CompletionKind::Send || entry.bytes() == pattern(entry.len())
                );
                self.chats -= 1;
            } else if entry.kind() != CompletionKind::RemoteWrite
                && !matches!(entry.error(), Some(Error::Undelivered { .. }))
            {
                let len = self.lent.remove(&entry.context()).expect("a second completion");
                if entry.error().is_some() {
                    assert!(entry.take_buffer().is_some_and(|buffer| buffer.capacity() >= len));
                }
                self.ended.push(entry);
            }
        }
    }

    /// Takes turns until `attempt` succeeds.
    #[track_caller]
    pub fn until<T>(&mut self, mut attempt: impl FnMut(&Self) -> Option<T>) -> T {
        eventually(|| {
            self.turn();
            attempt(self)
        })
    }

    pub fn waiting(&self) -> usize {
        self.lent.len()
    }

    #[track_caller]
    pub fn assert_serves_its_friend(&mut self, len: usize) {
        self.chat(len);
        self.until(|victim| (victim.chats == 0).then_some(()));
    }

    /// Waits for all operations to end, and returns why the bad peer is gone.
    #[track_caller]
    pub fn cause(&mut self) -> String {
        self.until(|victim| victim.lent.is_empty().then_some(()));
        self.assert_serves_its_friend(100);
        let mut causes = self.ended.iter().filter_map(|entry| match entry.error()? {
            Error::PeerGone { cause, .. } => Some(cause.to_string()),
            _ => None,
        });
        let cause = causes.next().expect("no operation failed");
        assert!(causes.all(|other| other == cause));
        cause
    }
}

/// An honest counterpart to [`Victim::engage`], whose bytes a test damages on their way.
pub struct Partner {
    pub node: Node,
    pub region: Region,
    victim: PeerId,
}

impl Partner {
    pub fn new(node: Node, victim: &Victim, len: usize) -> Self {
        let region = node.domain.register(Memory::new(len).unwrap(), Access::all()).unwrap();
        // The thread that serves a region would write over the damage.
        node.domain.stop_progress().unwrap();
        region.copy_in(0, &pattern(len)).unwrap();
        for tag in [FIRST, LARGE, LARGE] {
            node.endpoint.recv(Receive::new(vec![0; len]).tag(tag).context(tag)).unwrap();
        }
        Self { victim: node.insert(victim.node.endpoint.address()), node, region }
    }

    pub fn turn(&self) {
        // Only now is there a link to answer on.
        if self.node.read().iter().any(|entry| entry.context() == FIRST) {
            let first = Message::new(pattern(8)).to(self.victim).tag(FIRST);
            if self.node.endpoint.send(first).is_ok() {
                self.node.send_both(self.victim, LARGE, self.region.len(), [0; 2]);
            }
        }
    }
}
