//! A libfabric-style fabric framework whose wait fd is readable exactly when an entry is pending.
//!
//! ```
//! use selvedge::{EndpointOptions, Hints, Message, Receive};
//!
//! let domain = selvedge::open(&Hints::new())?;
//! let queue = domain.completion_queue(1024)?;
//! let alice = domain.endpoint(EndpointOptions::new(&queue))?;
//! let bob = domain.endpoint(EndpointOptions::new(&queue))?;
//!
//! // An address prints and parses, so Bob could as well be in another process.
//! let to_bob = alice.peers().insert(bob.address())?;
//! bob.recv(Receive::new(domain.alloc(64)?).tag(7))?;
//! alice.inject(Message::borrowed(b"hello").to(to_bob).tag(7))?;
//!
//! let entry = queue.next(None)?.expect("there is no time-out").into_result()?;
//! assert_eq!(entry.bytes(), b"hello");
//! # Ok::<(), selvedge::Error>(())
//! ```
//!
//! [`WaitFd`] states the readiness contract, and [`Endpoint`] what a post promises.
//!
//! It needs 64-bit Linux. `auto`, `shm`, `tcp`, `scif` and `verbs` are default features; `tokio`, `serde` and
//! `bytes` are optional.
//!
//! Items that are hidden from these pages serve selvedge's own crates, and may change in any release.

#[cfg(feature = "auto")]
mod auto;
mod discovery;
mod group;
#[cfg(feature = "auto")]
mod job;
#[cfg(feature = "tokio")]
pub mod tokio;

#[cfg(feature = "auto")]
pub use auto::Auto;
pub use discovery::{PROVIDER_SETTING, discover, open, providers};
pub use group::{Group, GroupOptions};
#[cfg(feature = "auto")]
pub use job::{Job, JobOptions};
pub use selvedge_core::{
    Access, AccessFault, Address, AddressVector, Atomic, AtomicOp, Backpressure, Buffer, Candidate,
    Capabilities, Cause, CauseKind, Claim, Completion, CompletionKind, CompletionLevel,
    CompletionQueue, ConnectRequest, Counted, Counter, Discovery, Domain, DomainOptions, Element,
    ElementType, Endpoint, EndpointOptions, EndpointType, Error, Event, EventKind, EventQueue,
    Failure, Hints, Info, KeyChoice, Limits, Listener, Memory, Message, Metrics, Mismatch,
    ObjectId, Path, Peek, PeerId, Provider, Rail, RailState, Receive, Region, RegionOptions,
    Remote, Result, Rma, Setting, SharedBuffer, Statistics, Token, WaitFd, WaitObject,
};
#[cfg(feature = "tokio")]
use selvedge_core::{Destination, Filter, provider};
#[cfg(feature = "scif")]
pub use selvedge_scif::{self as scif, Scif};
#[cfg(feature = "shm")]
pub use selvedge_shm::Shm;
#[cfg(feature = "tcp")]
#[doc(hidden)]
pub use selvedge_tcp::Channel as TcpChannel;
#[cfg(feature = "tcp")]
pub use selvedge_tcp::Tcp;
#[cfg(feature = "verbs")]
pub use selvedge_verbs::{Verbs, VerbsUd};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/concepts.md")]
#[doc = include_str!("../docs/delivery.md")]
#[doc = include_str!("../docs/from-libfabric.md")]
#[doc = include_str!("../docs/groups.md")]
#[doc = include_str!("../docs/jobs.md")]
#[doc = include_str!("../docs/limits.md")]
#[doc = include_str!("../docs/metrics.md")]
#[doc = include_str!("../docs/paths.md")]
#[doc = include_str!("../docs/providers.md")]
#[doc = include_str!("../docs/rma.md")]
#[doc = include_str!("../docs/scif.md")]
#[doc = include_str!("../docs/shm.md")]
#[doc = include_str!("../docs/tcp.md")]
#[doc = include_str!("../docs/tutorial.md")]
struct Manual;
