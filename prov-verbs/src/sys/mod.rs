//! A typed layer over libibverbs and librdmacm, which are loaded at run time.
#![allow(unsafe_code)]

mod abi;
mod address_handle;
mod cache;
mod cm;
mod device;
#[cfg(all(test, feature = "guest-tests"))]
mod layout;
mod library;
mod mailbox;
mod memlock;
mod pair;
mod queues;
mod registration;
mod requests;

pub(crate) use abi::{AhAttr, WorkCompletion};
pub(crate) use address_handle::AddressHandle;
pub(crate) use cm::{CmChannel, CmEvent, CmId, Naming, Service};
pub(crate) use device::{Device, Gid, GidKind, Network, Port, Upset};
pub(crate) use library::{copies_on_fork, guard_against_fork};
pub(crate) use mailbox::Mailbox;
pub(crate) use pair::QueuePair;
pub(crate) use queues::{Completions, Polled};
pub(crate) use registration::{Registration, Rights};
pub(crate) use requests::{Action, Chain, Receives, Request, Segment};
