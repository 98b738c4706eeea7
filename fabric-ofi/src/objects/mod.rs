//! libfabric's objects, each in terms of selvedge's.

mod atomics;
mod bindings;
mod completions;
mod contexts;
mod counter;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod listener;
pub mod open;
mod posts;
mod region;
mod vector;
mod waiting;

pub use atomics::{AtomicKind, Update};
pub use completions::CompletionQueue;
pub use contexts::SharedTransmit;
pub use counter::Counter;
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use events::{ErrorEvent, EventQueue, Notice};
pub use fabric::{Fabric, stop_all_threads};
pub use listener::{PassiveEndpoint, Request};
pub use posts::{Call, Envelope, Place, Target};
pub use region::Region;
pub use vector::Vector;
pub use waiting::{Wait, timeout_of};

/// Keeps an object open: closing it meanwhile fails with `FI_EBUSY`.
pub type Shared<T> = std::sync::Arc<crate::calls::Object<T>>;
