//! A domain on the simulated network, which keeps account of its posts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::*;

use crate::link::Network;

/// Rounds of progress within which anything that can finish does.
const ROUNDS: usize = 20_000;
pub const REGION: usize = 4096;

pub struct Node {
    pub domain: Arc<dyn Domain>,
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    pub region: Region,
    pub peer: Option<PeerId>,
    pub entries: BTreeMap<u64, Completion>,
    /// Entries with no context, such as those of a peer's writes.
    pub unasked: Vec<Completion>,
    pub accepted: u64,
}

impl Node {
    fn new(network: &Network) -> Self {
        let domain = network.domain();
        // Only the test decides when anything moves.
        domain.stop_progress().unwrap();
        let queue = domain.completion_queue(usize::MAX).unwrap();
        let endpoint = domain.endpoint(EndpointOptions::new(&queue).unexpected_cap(1000)).unwrap();
        let region = domain.register(Memory::new(REGION).unwrap(), Access::all()).unwrap();
        let (peer, entries, unasked, accepted) = Default::default();
        Self { domain, endpoint, queue, region, peer, entries, unasked, accepted }
    }

    pub fn pair(network: &Network) -> [Self; 2] {
        let mut nodes = [0; 2].map(|_| Self::new(network));
        for side in 0..2 {
            nodes[side].peer =
                nodes[side].endpoint.peers().insert(nodes[1 - side].endpoint.address()).ok();
        }
        nodes
    }

    pub fn context(&mut self) -> u64 {
        self.accepted += 1;
        self.accepted
    }

    /// Files a refusal as a failed entry, since it too ends the post and gives the buffer back.
    pub fn post(&mut self, context: u64, posted: Result<(), Failure>) {
        if let Err(Failure { error, buffer, .. }) = posted {
            assert!(buffer.is_some(), "a refusal kept the buffer");
            self.entries.insert(
                context,
                Completion::new(CompletionKind::User, context, 0, buffer).with_error(error),
            );
        }
    }

    pub fn send(&mut self, bytes: Vec<u8>, tag: u64, level: CompletionLevel) -> u64 {
        let context = self.context();
        let message = Message::new(bytes).to(self.peer).tag(tag).level(level);
        self.post(context, self.endpoint.send(message.context(context)));
        context
    }

    pub fn recv(&mut self, room: usize, tag: u64) -> u64 {
        let context = self.context();
        let receive = Receive::new(vec![0; room]).from(self.peer).tag(tag);
        self.post(context, self.endpoint.recv(receive.context(context)));
        context
    }

    pub fn read(&mut self) {
        let mut entries = Vec::new();
        self.queue.read(&mut entries, usize::MAX).unwrap();
        self.unasked.extend(entries.extract_if(.., |entry| entry.context() == 0));
        for entry in entries {
            assert!(self.entries.insert(entry.context(), entry).is_none(), "a second completion");
        }
    }

    pub fn is_done(&self) -> bool {
        self.entries.len() as u64 == self.accepted
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.endpoint.close(Duration::ZERO);
    }
}

pub fn run_until(nodes: &mut [Node; 2], holds: impl Fn(&[Node; 2]) -> bool) -> bool {
    (0..ROUNDS).any(|_| {
        nodes.iter_mut().for_each(Node::read);
        holds(nodes)
    })
}

pub fn bytes(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + index / 251 + seed * 7) as u8).collect()
}
