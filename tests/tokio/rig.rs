//! Runs a test on every provider and runtime, and what the tests share.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::poll_immediate;
use selvedge::tokio::Endpoint;
use selvedge::{
    Domain, EndpointOptions, EndpointType, Error, Hints, Message, PeerId, Result, open, providers,
};
use tokio::runtime::{self, Runtime};
use tokio::task::coop;
use tokio::time::sleep;

pub const WATCHDOG: Duration = Duration::from_secs(120);
/// Over every provider's eager limit.
pub const LONG: usize = 1 << 20;

pub fn provider_names() -> Vec<String> {
    let names = providers().into_iter().map(|provider| provider.name().to_owned());
    let names: Vec<_> = names.filter(|name| ["shm", "tcp", "scif"].contains(&&**name)).collect();
    assert!(!names.is_empty());
    names
}

pub fn current_thread() -> Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn multi_thread() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

/// Runs `body` on a thread of its own, so that even a blocked runtime fails the test.
pub fn watched(case: &str, body: impl FnOnce() -> Result<()> + Send + 'static) {
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || done.send(body()));
    assert_eq!(outcome.recv_timeout(WATCHDOG), Ok(Ok(())), "{case}");
}

/// Spawning the test also shows that its futures are `Send`.
pub fn everywhere<F: Future<Output = Result<()>> + Send + 'static>(test: fn(Fabric) -> F) {
    for name in provider_names() {
        for runtime in [current_thread(), multi_thread()] {
            let case = format!("{name}, {:?}", runtime.handle().runtime_flavor());
            let test = test(Fabric(name.clone()));
            watched(&case, move || runtime.block_on(runtime.spawn(test)).unwrap());
        }
    }
}

pub struct Fabric(pub String);

/// Two endpoints, each in its own domain.
pub struct Pair {
    pub alice: Endpoint,
    pub bob: Endpoint,
    pub to_bob: PeerId,
    pub bobs_domain: Arc<dyn Domain>,
}

impl Fabric {
    pub fn domain(&self, kind: EndpointType) -> Result<Arc<dyn Domain>> {
        open(&Hints::new().provider(&self.0).endpoint_type(kind))
    }

    pub fn pair(&self) -> Result<Pair> {
        self.pair_with(4096, |options| options)
    }

    pub fn cramped_pair(&self) -> Result<Pair> {
        self.pair_with(1, |options| options.send_depth(1).peer_depth(1).recv_depth(1))
    }

    pub fn pair_with(
        &self,
        size: usize,
        change: fn(EndpointOptions) -> EndpointOptions,
    ) -> Result<Pair> {
        let open = |domain| Endpoint::builder(domain).queue_size(size).options(change).open();
        let domains = [self.domain(EndpointType::Rdm)?, self.domain(EndpointType::Rdm)?];
        let (alice, bob) = (open(&domains[0])?, open(&domains[1])?);
        let to_bob = alice.peers().insert(bob.address())?;
        Ok(Pair { alice, bob, to_bob, bobs_domain: domains[1].clone() })
    }
}

pub fn numbered(number: u64, len: usize) -> Message {
    let mut bytes = vec![number as u8; len];
    bytes[..8].copy_from_slice(&number.to_ne_bytes());
    Message::new(bytes)
}

pub fn number_in(bytes: &[u8]) -> u64 {
    let number = u64::from_ne_bytes(bytes[..8].try_into().unwrap());
    assert!(bytes[8..].iter().all(|byte| *byte == number as u8), "message {number} is damaged");
    number
}

/// Polls a future once, which posts its operation, and checks that it has to wait.
pub async fn start(future: Pin<&mut impl Future>) {
    assert!(poll_immediate(coop::unconstrained(future)).await.is_none());
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

pub async fn until_received(endpoint: &Endpoint, count: u64) {
    until(|| endpoint.statistics().unwrap().messages_received >= count).await;
}

pub fn is_peer_gone(error: impl Into<Error>) -> bool {
    matches!(error.into(), Error::PeerGone { .. })
}
