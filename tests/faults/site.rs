//! The provider under test, at addresses that nothing outside the run can take over.

use std::sync::Arc;

use selvedge::scif::SoftwareNode;
use selvedge::{
    Address, Candidate, CompletionQueue, Discovery, EndpointOptions, EndpointType, Hints, Scif,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Lead,
    Peer,
}

#[derive(Clone)]
pub struct Site {
    pub provider: String,
    /// The lead's process id.
    pub run: u32,
    pub side: Side,
}

impl Site {
    /// Whether it runs in the emulated guest, where everything takes far longer.
    pub fn is_emulated(&self) -> bool {
        self.provider.starts_with("verbs")
    }

    pub fn longest_message(&self) -> usize {
        if self.is_emulated() { 256 << 10 } else { 2 << 20 }
    }

    pub fn offer(&self, endpoint_type: EndpointType) -> Option<Candidate> {
        let hints = Hints::new().provider(&self.provider).endpoint_type(endpoint_type);
        let found = match &*self.provider {
            "scif" => {
                let node = SoftwareNode::new().name(format!("faults-{}", self.run));
                let provider = Arc::new(Scif::new().software(node));
                Discovery::among(&[provider], &hints.domain("software"))
            }
            "tcp" => selvedge::discover(&hints.domain("lo")),
            "shm" => selvedge::discover(&hints),
            _ if self.side == Side::Lead => selvedge::discover(&hints.domain("rxe0")),
            _ => selvedge::discover(&hints.domain("rxe1")),
        };
        match found.best() {
            Err(error) if endpoint_type == EndpointType::Rdm => panic!("{error}"),
            best => best.ok(),
        }
    }

    /// A dead peer's port is called again, so on tcp the run has a loopback address to itself.
    pub fn fresh_address(&self) -> Option<Address> {
        let [_, high, middle, low] = self.run.to_be_bytes();
        let own = format!("tcp://127.{}.{middle}.{low}:0", high + 64);
        (self.provider == "tcp").then(|| own.parse().unwrap())
    }

    pub fn options(&self, queue: &Arc<dyn CompletionQueue>) -> EndpointOptions {
        self.fresh_address().into_iter().fold(EndpointOptions::new(queue), EndpointOptions::address)
    }
}
