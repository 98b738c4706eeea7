//! The vocabulary and traits of selvedge. Programs use them through the `selvedge` crate;
//! providers implement them through `selvedge-engine`, with the parts in [`provider`].
//!
//! Items that are hidden from these pages serve selvedge's own crates, and may change in any release.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("selvedge needs 64-bit Linux");

mod address;
mod atomic;
mod buffer;
mod cause;
mod completion;
mod debug;
mod discovery;
mod domain;
mod endpoint;
mod error;
mod event;
mod exact;
mod info;
mod label;
mod memory;
mod message;
mod options;
mod path;
mod peer;
mod porthole;
mod queue;
mod rma;
#[cfg(feature = "serde")]
mod serialize;
mod setting;
mod statistics;
mod sys;
mod wait;

pub use address::Address;
pub use atomic::{Atomic, AtomicOp, Element, ElementType};
pub use buffer::{Buffer, SharedBuffer};
pub use cause::{Cause, CauseKind};
pub use completion::{Claim, Completion, CompletionKind};
pub use discovery::{Candidate, Discovery, Hints, Mismatch, Provider};
pub use domain::{Domain, ObjectId};
pub use endpoint::{Endpoint, Listener};
pub use error::{AccessFault, Backpressure, Error, Failure, Result};
pub use event::{ConnectRequest, Event, EventKind};
pub use info::{Capabilities, EndpointType, Info, Limits};
pub use memory::{Memory, Region};
pub use message::{CompletionLevel, Message, Peek, Receive};
pub use options::{Counted, DomainOptions, EndpointOptions, KeyChoice, RegionOptions};
pub use path::{Path, Rail, RailState};
pub use peer::{AddressVector, PeerId};
pub use queue::{CompletionQueue, Counter, EventQueue};
pub use rma::{Access, Remote, Rma, Token};
pub use setting::Setting;
pub use statistics::{Metrics, Statistics};
pub use wait::{WaitFd, WaitObject};
#[doc(hidden)]
pub use {
    completion::Identity,
    label::{Filter, Label},
    message::{Destination, Post},
    peer::{Incarnation, Stamp},
};

/// Parts for those who write a provider.
pub mod provider {
    pub use crate::buffer::{Arena, Chunk, HeapArena, Site};
    pub use crate::error::OsContext;
    pub use crate::sys::{Mapping, Origin, Span, Uninherited, random_u64};
    #[doc(hidden)]
    pub use crate::{
        atomic::{ElementUpdate, Operands},
        buffer::{Carver, Pool},
        event::Rejecter,
        exact::{ExactQueue, Readiness, Signal},
        memory::Hold,
        message::Report,
        options::Legend,
        porthole::{Porthole, Viewer},
        sys::{
            BiasedGuard, BiasedLock, Credentials, EventFd, Slot, copy_inherited_fd, fence_bus,
            random_key, spawn_without_signals,
        },
        wait::{Drive, Subscription, time_left},
    };
}
