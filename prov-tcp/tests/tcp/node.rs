use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit, setrlimit};
use selvedge_core::*;
use selvedge_tcp::Tcp;

pub const WATCHDOG: Duration = Duration::from_secs(120);

pub const GREETING_LEN: usize = 36;

pub struct Node {
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub endpoint: Arc<dyn Endpoint>,
}

impl Node {
    pub fn open(provider: Tcp, kind: EndpointType, address: Option<&str>) -> Result<Self> {
        let provider: Arc<dyn Provider> = Arc::new(provider);
        let domain =
            Discovery::among(&[provider], &Hints::new().endpoint_type(kind)).best()?.open()?;
        let queue = domain.completion_queue(1 << 20)?;
        let mut options = EndpointOptions::new(&queue);
        options.address = address.map(str::parse).transpose()?;
        Ok(Self { endpoint: domain.endpoint(options)?, domain, queue })
    }

    /// One that moves only when the test reads its queue.
    pub fn manual(provider: Tcp) -> Self {
        Self::open(provider, EndpointType::Rdm, None).unwrap()
    }

    pub fn new(provider: Tcp) -> Self {
        Self::manual(provider).driven()
    }

    pub fn driven(self) -> Self {
        self.queue.wait_fd().unwrap();
        self
    }

    /// Another endpoint in the same domain.
    pub fn beside(&self) -> Self {
        let queue = self.domain.completion_queue(1 << 20).unwrap();
        let endpoint = self.domain.endpoint(EndpointOptions::new(&queue)).unwrap();
        Self { domain: self.domain.clone(), queue, endpoint }
    }

    pub fn place(&self) -> std::net::SocketAddr {
        self.endpoint.address().location().parse().unwrap()
    }

    pub fn know(&self, address: impl ToString) -> PeerId {
        self.endpoint.peers().insert(&address.to_string().parse().unwrap()).unwrap()
    }

    pub fn next(&self) -> Completion {
        self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came")
    }

    pub fn send(&self, to: impl ToString, bytes: &[u8]) -> Result<()> {
        self.endpoint.send(Message::new(bytes).to(self.know(to)))?;
        self.next().into_result().map(drop).map_err(Error::from)
    }

    pub fn receive(&self) -> Completion {
        self.endpoint.recv(Receive::pooled(1 << 20)).unwrap();
        self.next().into_result().unwrap()
    }

    #[track_caller]
    pub fn assert_reaches(&self, other: &Self) {
        self.send(other.endpoint.address(), b"hello").unwrap();
        assert_eq!(other.receive().bytes(), b"hello");
    }
}

#[track_caller]
pub fn assert_gone(error: &Error, because: &str) {
    assert!(matches!(error, Error::PeerGone { cause, .. } if cause.contains(because)), "{error}");
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < WATCHDOG, "it never came about");
        std::thread::yield_now();
    }
}

pub fn allow_many_fds() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
}

/// A seeded generator.
pub fn dice(mut state: u64) -> impl FnMut() -> u64 {
    move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state >> 33
    }
}
