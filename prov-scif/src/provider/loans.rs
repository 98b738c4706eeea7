//! Regions as windows, so that peers read and write them with no help from this side.
//!
//! A window belongs to one connection, and pins its pages. So one is made only when that connection's peer asks for it, and is
//! then kept until its region or its connection closes, or until a ring needs the locked memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use selvedge_core::{Access, Memory};

use crate::backend::Connected;
use crate::identity::Identity;
use crate::window::whole_pages;
use crate::{Connection, Protection, Token};

const MOST_LOANS: usize = 4096;

/// Where a peer finds a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RegionWindow {
    pub window: Token,
    /// The offset that names the region's first byte.
    pub first_offset: u64,
}

struct Loan {
    endpoint: Arc<dyn Connected>,
    memory: Memory,
    place: RegionWindow,
    /// In whole pages.
    size: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.endpoint.recall(self.place.window.offset, self.size) {
            self.memory.note_stalled_access(0..self.memory.len());
        }
    }
}

#[derive(Default)]
struct Table {
    regions: FxHashMap<u64, (Memory, selvedge_core::Token)>,
    /// By the region's key, and then by the connection's identity.
    loans: BTreeMap<(u64, u64), Loan>,
}

/// A transport shares them with its links.
#[derive(Clone, Default)]
pub(super) struct Loans(Arc<Mutex<Table>>);

impl Loans {
    /// Only memory that owns whole pages can be a window.
    pub fn publish(&self, memory: &Memory, token: selvedge_core::Token) {
        if memory.shared_place().is_some() {
            self.0.lock().regions.insert(token.key(), (memory.clone(), token));
        }
    }

    pub fn withdraw(&self, key: u64) {
        let mut table = self.0.lock();
        table.regions.remove(&key);
        table.loans.extract_if((key, 0)..=(key, u64::MAX), |_, _| true).for_each(drop);
    }

    /// `None` if the region has to be served in frames.
    pub fn lend(&self, key: u64, connection: &Connection) -> Option<RegionWindow> {
        let (Table { regions, loans }, owner) = (&mut *self.0.lock(), connection.identities.own);
        if let Some(loan) = loans.get(&(key, owner.0)) {
            return Some(loan.place);
        }
        let (memory, token) = regions.get(&key).filter(|_| loans.len() < MOST_LOANS)?;
        let (size, endpoint, mut protection) =
            (whole_pages(memory.len())?, connection.endpoint.clone(), Protection::empty());
        protection.set(Protection::READ, token.access().contains(Access::READ));
        protection.set(Protection::WRITE, token.access().contains(Access::WRITE));
        let ((), offset) =
            connection.offsets.place(size, |at| endpoint.lend(memory, at, protection)).ok()?;
        let window = Token { owner, offset, len: token.size(), protection, witness: None };
        let place = RegionWindow { window, first_offset: token.first_offset() };
        loans.insert((key, owner.0), Loan { endpoint, memory: memory.clone(), place, size });
        Some(place)
    }

    pub fn recall_from(&self, Identity(owner): Identity) {
        self.0.lock().loans.retain(|(_, connection), _| *connection != owner);
    }

    /// Returns whether there were any.
    pub fn recall_all(&self) -> bool {
        !std::mem::take(&mut self.0.lock().loans).is_empty()
    }
}
