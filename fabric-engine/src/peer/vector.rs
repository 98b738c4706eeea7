//! Address vectors.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Error, PeerId, Result};

#[derive(Default)]
pub(crate) struct Vector {
    /// Each index's generation and present address.
    places: Vec<(u8, Option<Address>)>,
    free: BinaryHeap<Reverse<usize>>,
    ids: FxHashMap<Address, PeerId>,
}

impl Vector {
    pub fn peer_at(&self, index: usize) -> Option<PeerId> {
        let (generation, address) = self.places.get(index)?;
        address.as_ref().map(|_| PeerId::new(index, *generation))
    }

    pub fn id_of(&self, address: &Address) -> Option<PeerId> {
        self.ids.get(address).copied()
    }

    pub fn lookup(&self, peer: PeerId) -> Result<&Address> {
        let place =
            self.places.get(peer.index()).filter(|_| self.peer_at(peer.index()) == Some(peer));
        place.and_then(|(_, address)| address.as_ref()).ok_or(Error::UnknownPeer(peer))
    }

    /// Adds an address that it does not hold.
    pub fn add(&mut self, address: &Address) -> Result<PeerId> {
        if self.ids.len() == PeerId::CAPACITY {
            let limit = PeerId::CAPACITY;
            return Err(Error::invalid(format!("an address vector holds at most {limit} peers")));
        }
        let Reverse(index) = self.free.pop().unwrap_or_else(|| {
            self.places.push((0, None));
            Reverse(self.places.len() - 1)
        });
        self.places[index].1 = Some(address.clone());
        let peer = PeerId::new(index, self.places[index].0);
        self.ids.insert(address.clone(), peer);
        Ok(peer)
    }

    pub fn remove(&mut self, peer: PeerId) -> Result<Address> {
        let address = self.lookup(peer)?.clone();
        let place = &mut self.places[peer.index()];
        *place = (place.0.wrapping_add(1), None);
        self.free.push(Reverse(peer.index()));
        self.ids.remove(&address);
        Ok(address)
    }
}
