//! The suite, on every provider that needs no device.

use std::sync::Arc;

use selvedge::scif::SoftwareNode;
use selvedge::{Auto, Scif, Shm, Tcp};
use selvedge_conformance::conformance;

conformance!(shm, Arc::new(Shm::new()));
conformance!(shm_through_the_ring, Arc::new(Shm::new().cross_memory(false)));
// Landing late, so that the provider would fail for want of a fence.
conformance!(scif, Arc::new(Scif::new().software(SoftwareNode::new().land_late(true))));
conformance!(tcp, Arc::new(Tcp::new().key("so that the proofs are tested too")));
conformance!(auto, Arc::new(Auto::new()));
conformance!(auto_on_two_rails, Arc::new(on_two_rails().providers("tcp")));
conformance!(auto_on_mixed_paths, Arc::new(mixed()));

fn on_two_rails() -> Auto {
    Auto::new().interfaces("127.0.0.1,127.0.0.2")
}

/// A case's peers are numbered. The odd ones call by tcp, though they are called by shm.
fn mixed() -> Auto {
    let order = std::env::var("SELVEDGE_CONFORMANCE_ORDER").unwrap_or_default();
    let number: usize = order.lines().next().map_or(0, |line| line.parse().unwrap());
    on_two_rails().providers(["shm,tcp", "tcp"][number % 2])
}
