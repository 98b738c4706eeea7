//! The vocabulary and traits of selvedge. Programs use them through the `selvedge` crate;
//! providers implement them, with the parts in [`provider`].

mod address;
mod atomic;
mod buffer;
mod completion;
mod discovery;
mod domain;
mod endpoint;
mod error;
mod event;
mod exact;
mod info;
mod memory;
mod message;
mod options;
mod peer;
mod queue;
mod rma;
#[cfg(feature = "serde")]
mod serialize;
mod sys;
mod wait;

pub use address::Address;
pub use atomic::{Atomic, AtomicOp, Element, ElementType};
pub use buffer::{Buffer, SharedBuffer};
pub use completion::{Claim, Completion, CompletionKind};
pub use discovery::{Candidate, Discovery, Hints, Mismatch, Provider, Setting};
pub use domain::{Domain, ObjectId};
pub use endpoint::{Endpoint, Listener, Statistics};
pub use error::{AccessFault, Error, Limit, Refused, Result};
pub use event::{ConnectRequest, Event, EventKind};
pub use info::{Capabilities, EndpointType, Info, Limits};
pub use memory::{Memory, Region};
pub use message::{CompletionLevel, Filter, Message, Peek, Post, Receive, Room};
pub use options::{Counted, DomainOptions, EndpointOptions, KeyChoice, RegionOptions};
pub use peer::{AddressVector, PeerId};
pub use queue::{CompletionQueue, Counter, EventQueue};
pub use rma::{Access, Remote, Rma, Token};
pub use wait::{WaitFd, WaitObject};

/// Parts for those who write a provider.
pub mod provider {
    pub use crate::buffer::{Arena, Carver, Chunk, HeapArena, Pool, Site};
    pub use crate::error::OsContext;
    pub use crate::event::Rejecter;
    pub use crate::exact::{ExactQueue, Readiness, Signal};
    pub use crate::sys::{
        Credentials, EventFd, Mapping, Origin, Slot, Span, Uninherited, random_u64,
        spawn_without_signals,
    };
}
