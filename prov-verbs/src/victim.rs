//! An endpoint that has a good peer, for the tests that forge a bad one's packets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use selvedge_core::{
    Address, Cause, Completion, CompletionLevel, CompletionQueue, DomainOptions, Endpoint,
    EndpointOptions, EndpointType, Error, Message, Provider, Receive,
};

use crate::ports::ActivePort;

pub(crate) const WATCHDOG: Duration = Duration::from_secs(120);

pub(crate) fn port() -> ActivePort {
    ActivePort::each(None).unwrap().remove(0).unwrap()
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < WATCHDOG, "it never came about");
        std::thread::yield_now();
    }
}

/// One generator for each round. `PROPTEST_CASES` sets how many, as for the property tests.
pub(crate) fn rounds() -> impl Iterator<Item = Rng> {
    (0..std::env::var("PROPTEST_CASES").map_or(20, |cases| cases.parse().unwrap()))
        .map(Rng::with_seed)
}

/// Up to `most` bytes. Many are small, as kinds, flags and lengths are.
pub(crate) fn garbage(random: &mut Rng, most: usize) -> Vec<u8> {
    let len = if random.bool() { random.usize(..=most) } else { random.usize(..40) };
    (0..len).map(|_| [0, random.u8(..16), random.u8(..)][random.usize(..3)]).collect()
}

pub(crate) struct Victim {
    pub endpoint: Arc<dyn Endpoint>,
    friend: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
}

impl Victim {
    pub fn new(provider: impl Provider) -> Self {
        let offers = provider.offers().unwrap();
        let info = offers.iter().find(|offer| offer.endpoint_type == EndpointType::Rdm).unwrap();
        let domain = provider.open(info, &DomainOptions::new().automatic_progress()).unwrap();
        let queue = domain.completion_queue(64).unwrap();
        let [endpoint, friend] =
            [0; 2].map(|_| domain.endpoint(EndpointOptions::new(&queue)).unwrap());
        Self { endpoint, friend, queue }
    }

    /// Starts a send and a receive that wait on `address`.
    pub fn engage(&self, address: &Address) {
        let peer = self.endpoint.peers().insert(address).unwrap();
        // Garbage can say that nothing is there yet.
        self.endpoint.peers().assume_started(peer).unwrap();
        let message = Message::new(vec![1; 8]).level(CompletionLevel::Delivery);
        self.endpoint.send(message.to(peer)).unwrap();
        self.endpoint.recv(Receive::new(vec![0; 8]).from(peer).tag(u64::MAX)).unwrap();
    }

    fn next_two(&self) -> [Completion; 2] {
        [0; 2].map(|_| self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came"))
    }

    /// Waits for both to end, checks that the good peer is still served, and says why the bad one is gone.
    pub fn cause(&self) -> Cause {
        let mut ended = self.next_two();
        assert!(ended.iter_mut().all(|entry| entry.take_buffer().is_some()));

        let own = self.friend.peers().insert(self.endpoint.address()).unwrap();
        let friend = self.endpoint.peers().insert(self.friend.address()).unwrap();
        self.friend.send(Message::new(vec![7; 100]).to(own)).unwrap();
        self.endpoint.recv(Receive::new(vec![0; 100]).from(friend)).unwrap();
        for entry in self.next_two() {
            assert_eq!(
                (entry.error(), entry.bytes()),
                (None, &[7; 100][..]),
                "the good peer suffered"
            );
        }

        let cause = ended.iter().find_map(|entry| match entry.error()? {
            Error::PeerGone { cause, .. } => Some(cause.clone()),
            _ => None,
        });
        cause.expect("no operation failed")
    }
}
