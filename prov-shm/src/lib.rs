//! The shared-memory provider: processes on one host, and by default of one user.
//!
//! Peers meet on a Unix socket and pass sealed memfds, so a killed process leaves nothing behind.
//! `shm://name` is an abstract socket. `shm:///path` is a socket file, for containers that share a
//! folder but no network namespace.

mod bell;
mod chunks;
mod copy;
mod link;
mod meeting;
mod note;
mod regions;
mod service;
mod sys;
mod transport;

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use selvedge_core::provider::Arena;
use selvedge_core::{Capabilities, Domain, DomainOptions, Error, Info, Provider, Result, Setting};
use selvedge_engine::Transport;

use crate::chunks::SharedArena;
use crate::transport::{SHAPE, ShmTransport};

const NAME: &str = "shm";

const FOLDER: Setting = Setting::new(
    "SELVEDGE_SHM_DIR",
    "Path",
    "Make fresh addresses as socket files in this folder, for containers (default: abstract sockets)",
);
const CROSS_MEMORY: Setting = Setting::new(
    "SELVEDGE_SHM_CROSS_MEMORY",
    "Boolean",
    "Copy large heap messages and RMA to private memory with process_vm_readv and process_vm_writev where that is allowed (default: 1)",
);
const AIO: Setting = Setting::new(
    "SELVEDGE_SHM_AIO",
    "Boolean",
    "Use Linux AIO to spare a polling program its system calls (default: 1)",
);
const ALLOW_USERS: Setting = Setting::new(
    "SELVEDGE_SHM_ALLOW_USERS",
    "String",
    "Other users' ids, joined by commas, whose processes may be peers (default: none)",
);

/// The shared-memory provider.
#[derive(Clone, Debug)]
#[must_use]
pub struct Shm {
    folder: Option<PathBuf>,
    cross_memory: bool,
    aio: bool,
    allowed_users: Vec<u32>,
}

impl Default for Shm {
    fn default() -> Self {
        Self {
            folder: FOLDER.value().map(PathBuf::from),
            cross_memory: CROSS_MEMORY.flag() != Ok(Some(false)),
            aio: AIO.flag() != Ok(Some(false)),
            allowed_users: Vec::new(),
        }
    }
}

impl Shm {
    /// The provider, with the settings in the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes fresh addresses as socket files in `folder`.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Whether the kernel copies large heap messages, and RMA to memory that peers can't map. Otherwise they go through the ring.
    pub fn cross_memory(self, cross_memory: bool) -> Self {
        Self { cross_memory, ..self }
    }

    /// Whether to use Linux AIO, which spares a polling program its system calls.
    pub fn aio(self, aio: bool) -> Self {
        Self { aio, ..self }
    }

    /// Lets processes of the user with this id be peers, if they allow this one too. They are never
    /// given a pool, so their large messages go through the ring.
    pub fn allow_user(mut self, id: u32) -> Self {
        self.allowed_users.push(id);
        self
    }
}

/// For the `auto` provider.
#[doc(hidden)]
impl Shm {
    pub fn parts(&self) -> Result<(impl Transport + use<>, impl Arena + use<>)> {
        CROSS_MEMORY.flag()?;
        AIO.flag()?;
        let settings = users_in(&ALLOW_USERS.text().unwrap_or_default())?
            .into_iter()
            .fold(self.clone(), Self::allow_user);
        Ok((ShmTransport::new(settings)?, SharedArena))
    }

    pub fn may_use_aio(&self) -> bool {
        self.aio
    }
}

fn users_in(list: &str) -> Result<Vec<u32>> {
    let ids: Result<_, _> = list.split_terminator(',').map(|id| id.trim().parse()).collect();
    ids.map_err(|_| {
        Error::invalid(format!(
            "{} is {list:?}; write user ids, such as 1000,1001",
            ALLOW_USERS.name
        ))
    })
}

impl Provider for Shm {
    fn name(&self) -> &str {
        NAME
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn offers(&self) -> Result<Vec<Info>> {
        Ok(SHAPE.offers(NAME, NAME, NAME, Capabilities::LOCAL_COMM))
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        let (transport, arena) = self.parts()?;
        selvedge_engine::open_domain(transport, arena, info, options)
    }

    fn settings(&self) -> &[Setting] {
        &[FOLDER, CROSS_MEMORY, AIO, ALLOW_USERS]
    }
}
