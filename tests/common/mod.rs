//! An endpoint with a domain and a queue of its own, for the tests that need no more.

// Each test program uses a part of it.
#![allow(dead_code)]

use std::sync::Arc;
use std::time::Duration;

use selvedge::{
    Address, Completion, CompletionQueue, Domain, Endpoint, EndpointOptions, Hints, PeerId,
};

pub const WATCHDOG: Duration = Duration::from_secs(300);
pub const QUEUE_SIZE: usize = 1024;

pub struct Node {
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub endpoint: Arc<dyn Endpoint>,
}

impl Node {
    pub fn of(domain: Arc<dyn Domain>, queue_size: usize) -> Self {
        let queue = domain.completion_queue(queue_size).unwrap();
        Self { endpoint: domain.endpoint(EndpointOptions::new(&queue)).unwrap(), domain, queue }
    }

    pub fn hinted(hints: Hints) -> Self {
        Self::of(selvedge::open(&hints).unwrap(), QUEUE_SIZE)
    }

    /// Keeps it moving between calls.
    pub fn driven(self) -> Self {
        self.queue.wait_fd().unwrap();
        self
    }

    pub fn insert(&self, address: &Address) -> PeerId {
        self.endpoint.peers().insert(address).unwrap()
    }

    pub fn know(&self, other: &Self) -> PeerId {
        self.insert(other.endpoint.address())
    }

    pub fn next(&self) -> Completion {
        self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came")
    }

    /// Every entry that is pending.
    pub fn read(&self) -> Vec<Completion> {
        let mut entries = Vec::new();
        self.queue.read(&mut entries, usize::MAX).unwrap();
        entries
    }
}
