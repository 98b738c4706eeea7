//! Address vectors.
//!
//! An id stands for an address, whoever holds it. But a *transient* one, from `insert_sender`, stands for one
//! incarnation, and is forgotten when that leaves.
//!
//! Workers that share a vector have a replica each. A transient id is in that of the worker which met its peer, and any other is in all.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use selvedge_core::{
    Address, Cause, CauseKind, Error, Identity, Incarnation, PeerId, Result, Stamp,
};
use smallvec::SmallVec;

use crate::util::VectorKey;

/// So many departed peers are remembered, for their addresses in errors.
const DEPARTED_KEPT: usize = 64;

/// So many strangers can still be answered after their links were closed by agreement. Their deaths go unseen.
const DISCONNECTED_KEPT: usize = 1024;

pub(crate) struct Entry {
    pub id: PeerId,
    pub address: Address,
    /// The incarnation that a transient id stands for.
    pub holder: Option<Incarnation>,
    /// Whether somebody is known to have been at the address.
    pub has_started: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Replica {
    /// Its worker's serial number.
    pub worker: u64,
    pub key: VectorKey,
}

/// What the replicas agree on.
struct Indices {
    /// That of each index's first id.
    stamp: Stamp,
    used: usize,
    free: BTreeSet<usize>,
    replicas: Vec<Replica>,
}

impl Default for Indices {
    fn default() -> Self {
        Self { stamp: Stamp::draw(), used: 0, free: BTreeSet::new(), replicas: Vec::new() }
    }
}

impl Indices {
    fn draw(&mut self) -> Result<PeerId> {
        match self.free.pop_first() {
            Some(index) => Ok(PeerId::new(index, Stamp::draw())),
            None if self.used == PeerId::CAPACITY => Err(Error::invalid(format!(
                "an address vector holds at most {} peers",
                PeerId::CAPACITY
            ))),
            None => {
                self.used += 1;
                Ok(PeerId::new(self.used - 1, self.stamp))
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Vector {
    indices: Arc<Mutex<Indices>>,
    name: Option<Replica>,
    entries: Vec<Option<Entry>>,
    /// An address has several only if strangers share it. The newest is last.
    ids: FxHashMap<Address, SmallVec<[PeerId; 1]>>,
    /// The latest, newest last.
    departed: VecDeque<Entry>,
    disconnected: VecDeque<Identity>,
}

impl Drop for Vector {
    fn drop(&mut self) {
        let mut indices = self.indices.lock();
        indices.replicas.retain(|replica| Some(*replica) != self.name);
        let transient = self.entries.iter().flatten().filter(|entry| entry.holder.is_some());
        indices.free.extend(transient.map(|entry| entry.id.index()));
    }
}

impl Vector {
    pub fn enrolled(mut self, name: Replica) -> Self {
        self.indices.lock().replicas.push(name);
        self.name = Some(name);
        self
    }

    pub fn replicate(&self) -> Self {
        let mut replica = Self::default();
        replica.indices = self.indices.clone();
        for entry in self.entries.iter().flatten().filter(|entry| entry.holder.is_none()) {
            replica.put(entry.id, &entry.address, None).has_started = entry.has_started;
        }
        replica
    }

    pub fn other_replicas(&self) -> Vec<Replica> {
        self.indices
            .lock()
            .replicas
            .iter()
            .copied()
            .filter(|replica| Some(*replica) != self.name)
            .collect()
    }

    pub fn peer_at(&self, index: usize) -> Option<PeerId> {
        Some(self.entries.get(index)?.as_ref()?.id)
    }

    pub fn get(&self, peer: PeerId) -> Result<&Entry> {
        let entry = self.entries.get(peer.index()).and_then(Option::as_ref);
        entry.filter(|entry| entry.id == peer).ok_or(Error::UnknownPeer(peer))
    }

    pub fn get_mut(&mut self, peer: PeerId) -> Result<&mut Entry> {
        let entry = self.entries.get_mut(peer.index()).and_then(Option::as_mut);
        entry.filter(|entry| entry.id == peer).ok_or(Error::UnknownPeer(peer))
    }

    pub fn holds(&self, address: &Address) -> bool {
        self.ids.contains_key(address)
    }

    /// The id that stands for this holder, or with `None` for whoever has the address.
    pub fn exact_id(&self, address: &Address, holder: Option<Incarnation>) -> Option<PeerId> {
        let is_it = |id: &PeerId| self.get(*id).is_ok_and(|entry| entry.holder == holder);
        self.ids.get(address)?.iter().copied().find(is_it)
    }

    /// The id that this holder's messages bear.
    pub fn id_of(&self, address: &Address, holder: Incarnation) -> Option<PeerId> {
        self.exact_id(address, Some(holder)).or_else(|| self.exact_id(address, None))
    }

    /// The id of an address that it holds, which from now on stands for whoever is there.
    pub fn keep(&mut self, address: &Address) -> Option<PeerId> {
        let id = self.exact_id(address, None).or(self.ids.get(address)?.last().copied())?;
        self.get_mut(id).ok()?.holder = None;
        Some(id)
    }

    /// Adds an id, which is transient if it is for one `holder`.
    pub fn add(&mut self, address: &Address, holder: Option<Incarnation>) -> Result<PeerId> {
        let id = self.indices.lock().draw()?;
        Ok(self.put(if holder.is_some() { id.transient() } else { id }, address, holder).id)
    }

    pub fn put(
        &mut self,
        id: PeerId,
        address: &Address,
        holder: Option<Incarnation>,
    ) -> &mut Entry {
        self.ids.entry(address.clone()).or_default().push(id);
        self.entries.resize_with(self.entries.len().max(id.index() + 1), || None);
        self.entries[id.index()].insert(Entry {
            id,
            address: address.clone(),
            holder,
            has_started: holder.is_some(),
        })
    }

    pub fn remove(&mut self, peer: PeerId) -> Result<Entry> {
        let entry = self
            .entries
            .get_mut(peer.index())
            .and_then(|entry| entry.take_if(|entry| entry.id == peer));
        let entry = entry.ok_or(Error::UnknownPeer(peer))?;
        self.indices.lock().free.insert(peer.index());
        if let Some(ids) = self.ids.get_mut(&entry.address) {
            ids.retain(|other| *other != peer);
            if ids.is_empty() {
                self.ids.remove(&entry.address);
            }
        }
        Ok(entry)
    }

    /// Forgets a transient id whose peer has left.
    pub fn depart(&mut self, peer: PeerId) {
        let entry = self.remove(peer).ok();
        if let Some(Entry { address, holder: Some(holder), .. }) = &entry {
            self.disconnected
                .retain(|other| (other.incarnation(), other.address()) != (*holder, address));
        }
        self.departed.extend(entry);
        if self.departed.len() > DEPARTED_KEPT {
            self.departed.pop_front();
        }
    }

    /// Remembers a stranger that lives on with no link. Returns the id of one that this makes it forget.
    pub fn note_disconnected(&mut self, stranger: Identity) -> Option<PeerId> {
        self.disconnected.retain(|other| *other != stranger);
        self.disconnected.push_back(stranger);
        let is_over = self.disconnected.len() > DISCONNECTED_KEPT;
        let oldest = self.disconnected.pop_front_if(|_| is_over)?;
        self.exact_id(oldest.address(), Some(oldest.incarnation()))
    }

    pub fn is_disconnected(&self, stranger: &Identity) -> bool {
        self.disconnected.contains(stranger)
    }

    /// The id that a stranger had, if it left lately.
    pub fn departed_id(&self, stranger: &Identity) -> Option<PeerId> {
        let is_it = |entry: &&Entry| {
            entry.holder == Some(stranger.incarnation()) && entry.address == *stranger.address()
        };
        Some(self.departed.iter().find(is_it)?.id)
    }

    /// How operations on `peer` end, if it was transient and has left.
    pub fn departure(&self, peer: PeerId) -> Option<Error> {
        if !peer.is_transient() || self.get(peer).is_ok() {
            return None;
        }
        let address = match self.departed.iter().find(|entry| entry.id == peer) {
            Some(entry) => entry.address.clone(),
            None if self.departed.len() == DEPARTED_KEPT => {
                Address::new("departed", peer.index()).ok()?
            }
            None => return None,
        };
        Some(Error::peer_gone(address, Cause::fixed(CauseKind::Ended, "it has left")))
    }
}
