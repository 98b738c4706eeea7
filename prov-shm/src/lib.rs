//! The shared-memory provider: processes of one user on one host.
//!
//! Peers meet on a Unix socket and pass sealed memfds, so a killed process leaves nothing behind.
//! `shm://name` is an abstract socket. `shm:///path` is a socket file, for containers that share a
//! folder but no network namespace.

mod bell;
mod copy;
mod link;
mod meeting;
mod note;
mod service;
mod sys;
mod transport;

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use selvedge_core::{Capabilities, Domain, DomainOptions, Info, Provider, Result, Setting};

use crate::transport::{SHAPE, ShmTransport};

const NAME: &str = "shm";

const FOLDER: Setting = Setting::new(
    "SELVEDGE_SHM_DIR",
    "Path",
    "Make fresh addresses as socket files in this folder, for containers (default: abstract sockets)",
);
const CROSS_MEMORY: Setting = Setting::new(
    "SELVEDGE_SHM_CROSS_MEMORY",
    "Boolean (0/1)",
    "Copy large heap messages with process_vm_readv where that is allowed (default: 1)",
);

/// The shared-memory provider.
#[derive(Clone, Debug)]
#[must_use]
pub struct Shm {
    folder: Option<PathBuf>,
    cross_memory: bool,
}

impl Default for Shm {
    fn default() -> Self {
        Self {
            folder: FOLDER.value().map(PathBuf::from),
            cross_memory: CROSS_MEMORY.flag() != Ok(Some(false)),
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

    /// Whether to read large heap messages with `process_vm_readv`, rather than through the ring.
    pub fn cross_memory(self, cross_memory: bool) -> Self {
        Self { cross_memory, ..self }
    }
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
        CROSS_MEMORY.flag()?;
        selvedge_engine::open_domain(
            ShmTransport::new(self.clone())?,
            copy::SharedArena,
            info,
            options,
        )
    }

    fn settings(&self) -> &[Setting] {
        &[FOLDER, CROSS_MEMORY]
    }
}
