//! Address vectors.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Error, PeerId, Result, Stamp};

pub(crate) struct Vector {
    /// That of each index's first id.
    stamp: Stamp,
    places: Vec<Option<(PeerId, Address)>>,
    free: BinaryHeap<Reverse<usize>>,
    ids: FxHashMap<Address, PeerId>,
}

impl Default for Vector {
    fn default() -> Self {
        let (places, free, ids) = Default::default();
        Self { stamp: Stamp::draw(), places, free, ids }
    }
}

impl Vector {
    pub fn peer_at(&self, index: usize) -> Option<PeerId> {
        Some(self.places.get(index)?.as_ref()?.0)
    }

    pub fn id_of(&self, address: &Address) -> Option<PeerId> {
        self.ids.get(address).copied()
    }

    pub fn lookup(&self, peer: PeerId) -> Result<&Address> {
        let place =
            self.places.get(peer.index()).filter(|_| self.peer_at(peer.index()) == Some(peer));
        place.and_then(|place| Some(&place.as_ref()?.1)).ok_or(Error::UnknownPeer(peer))
    }

    /// Adds an address that it does not hold.
    pub fn add(&mut self, address: &Address) -> Result<PeerId> {
        if self.ids.len() == PeerId::CAPACITY {
            let limit = PeerId::CAPACITY;
            return Err(Error::invalid(format!("an address vector holds at most {limit} peers")));
        }
        let peer = match self.free.pop() {
            Some(Reverse(index)) => PeerId::new(index, Stamp::draw()),
            None => {
                self.places.push(None);
                PeerId::new(self.places.len() - 1, self.stamp)
            }
        };
        self.places[peer.index()] = Some((peer, address.clone()));
        self.ids.insert(address.clone(), peer);
        Ok(peer)
    }

    pub fn remove(&mut self, peer: PeerId) -> Result<Address> {
        let address = self.lookup(peer)?.clone();
        self.places[peer.index()] = None;
        self.free.push(Reverse(peer.index()));
        self.ids.remove(&address);
        Ok(address)
    }
}
