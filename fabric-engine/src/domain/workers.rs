//! What the workers of a domain have in common.
//!
//! Each worker has its own copy of the domain's regions, and of any address vector that it shares, so that a post or an
//! arrival takes no lock but that worker's. Changes to those are made to every copy, one change at a time.

use std::cell::RefCell;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, ReentrantMutex};
use rustc_hash::FxHashMap;
use selvedge_core::provider::{Arena, Chunk};
use selvedge_core::{AddressVector, DomainOptions, Info, ObjectId, Result};

use super::{Progress, Shared};
use crate::transport::Transport;

#[derive(Clone)]
pub(super) struct CommonArena(pub Arc<dyn Arena>);

impl Arena for CommonArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        self.0.grow(len)
    }
}

pub(super) struct Workers<T: Transport> {
    pub info: Info,
    pub options: DomainOptions,
    pub arena: CommonArena,
    /// Reentrant, since leaving a worker's lock may drop a buffer whose owner has a region.
    all: ReentrantMutex<RefCell<Vec<Weak<Progress<T>>>>>,
    /// Whether progress threads have been stopped for good.
    pub is_stopped: AtomicBool,
    /// By the vector that was given, and by the worker that it was given to.
    pub replicas: Mutex<FxHashMap<(ObjectId, u64), Weak<dyn AddressVector>>>,
}

impl<T: Transport> Workers<T> {
    pub fn new(info: Info, options: DomainOptions, arena: CommonArena) -> Self {
        Self {
            info,
            options,
            arena,
            all: ReentrantMutex::default(),
            is_stopped: AtomicBool::default(),
            replicas: Mutex::default(),
        }
    }

    pub fn enrol(&self, worker: &Arc<Progress<T>>) {
        let all = self.all.lock();
        all.borrow_mut().retain(|other| other.strong_count() > 0);
        all.borrow_mut().push(Arc::downgrade(worker));
    }
}

impl<T: Transport> Shared<T> {
    /// Runs `body` on the domain's workers, while no other such change is made.
    pub fn among_workers<R>(
        &self,
        body: impl FnOnce(&[Arc<Progress<T>>]) -> Result<R>,
    ) -> Result<R> {
        self.origin.check()?;
        let guard = self.workers.all.lock();
        let all: Vec<_> = guard.borrow().iter().filter_map(Weak::upgrade).collect();
        let result = body(&all);
        // This may be the last hold on a worker, whose end waits for its thread.
        drop(guard);
        result
    }
}
