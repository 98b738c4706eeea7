//! The suite, on every provider that needs no device.

use std::sync::Arc;

use selvedge::Shm;
use selvedge_conformance::conformance;

conformance!(shm, Arc::new(Shm::new()));
conformance!(shm_through_the_ring, Arc::new(Shm::new().cross_memory(false)));
