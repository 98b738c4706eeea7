//! Pool memory that peers can map, but never write.
//!
//! The seals that keep a peer from writing a chunk also keep its owner from freeing the pages, which
//! last until every peer has unmapped them. So a chunk ends with a byte that says it is retired. Its
//! owner sets that and rings each peer, which looks whenever it has read its notes.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustc_hash::FxHashMap;
use selvedge_core::provider::{Arena, Chunk, Mapping};
use selvedge_core::{Memory, Result};

use crate::note::Note;

/// In an offer, marks memory that is in no pool.
pub(crate) const NO_CHUNK: u64 = 0;
const MOST_MAPPED: usize = 1024;

pub(crate) struct SharedArena;

impl Arena for SharedArena {
    fn grow(&self, len: usize) -> Result<Chunk> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(NO_CHUNK + 1);
        let (pages, fd) = Mapping::share("selvedge-pool", len + 1, false)?;
        // SAFETY: the pool uses only `len` bytes, and drops a chunk's registration before its pages.
        let retired = unsafe { Memory::from_raw(pages.as_ptr().add(len), 1) };
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Chunk::new(pages, SharedChunk { id, fd, retired, holders: Mutex::default() }))
    }
}

pub(crate) struct SharedChunk {
    /// No later chunk of this process has it.
    pub id: u64,
    fd: OwnedFd,
    retired: Memory,
    /// The sockets that it went over, by address. A weak pointer keeps that from being used again.
    holders: Mutex<FxHashMap<usize, Weak<OwnedFd>>>,
}

impl SharedChunk {
    /// Passes it to the peer on `socket`, once. Returns whether that peer has it.
    pub fn share(&self, socket: &Arc<OwnedFd>) -> bool {
        let mut holders = self.holders.lock().unwrap_or_else(PoisonError::into_inner);
        let key = Arc::as_ptr(socket).addr();
        if holders.contains_key(&key) {
            return true;
        }
        if (Note::Chunk { id: self.id }).send(socket, Some(self.fd.as_fd())).is_err() {
            return false;
        }
        if holders.len() == holders.capacity() {
            holders.retain(|_, holder| holder.strong_count() > 0);
        }
        holders.insert(key, Arc::downgrade(socket));
        true
    }
}

impl Drop for SharedChunk {
    fn drop(&mut self) {
        // It fails only in a forked child, whose parent still has the chunk.
        if self.retired.copy_in(0, &[1]).is_ok() {
            let holders = self.holders.get_mut().unwrap_or_else(PoisonError::into_inner);
            for socket in holders.values().filter_map(Weak::upgrade) {
                // If the socket is full, the peer has notes to read already.
                let _ = Note::Bell.send(&socket, None);
            }
        }
    }
}

/// The chunks of a peer's pool that are mapped here. Messages in others come by a slower path.
#[derive(Default)]
pub(crate) struct PeerChunks(FxHashMap<u64, Mapping>);

impl PeerChunks {
    pub fn get(&self, id: u64) -> Option<&Mapping> {
        self.0.get(&id)
    }

    pub fn map(&mut self, id: u64, memfd: OwnedFd) {
        if self.0.len() >= MOST_MAPPED {
            self.unmap_retired();
        }
        if self.0.len() < MOST_MAPPED {
            self.0.extend(Mapping::attach(memfd, false).map(|pages| (id, pages)));
        }
    }

    pub fn unmap_retired(&mut self) {
        self.0.retain(|_, pages| {
            let mut retired = [0];
            pages.span().skip(pages.size() - 1).copy_to(&mut retired);
            retired == [0]
        });
    }
}
