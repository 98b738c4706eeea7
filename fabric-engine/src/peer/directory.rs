//! An endpoint's peers, by key, by address and by id.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use selvedge_core::{Address, PeerId};
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::Peer;
use crate::util::PeerKey;
use crate::wireup::Handshake;

#[derive(Default)]
pub(crate) struct Directory {
    peers: SlotMap<PeerKey, Peer>,
    /// An address has two if both sides dialed at once, or while one incarnation supersedes another.
    by_address: FxHashMap<Address, SmallVec<[PeerKey; 2]>>,
    /// Who gets the posts to each id, by its index.
    routes: Vec<Option<(PeerId, PeerKey)>>,
    /// Who gets those that name nobody.
    connected: Option<PeerKey>,
}

impl Directory {
    pub fn insert(&mut self, peer: Peer) -> PeerKey {
        let (address, key) = (peer.address.clone(), self.peers.insert(peer));
        self.by_address.entry(address).or_default().push(key);
        key
    }

    pub fn remove(&mut self, key: PeerKey) -> Option<Peer> {
        self.unroute(key);
        let peer = self.peers.remove(key)?;
        if let Some(listed) = self.by_address.get_mut(&peer.address) {
            listed.retain(|other| *other != key);
            if listed.is_empty() {
                self.by_address.remove(&peer.address);
            }
        }
        Some(peer)
    }

    /// The peers at an address, with the one to send to first.
    pub fn at(&self, address: &Address) -> SmallVec<[PeerKey; 2]> {
        let mut keys = self.by_address.get(address).cloned().unwrap_or_default();
        keys.sort_by_key(|key| self[*key].handshake().is_superseded());
        keys
    }

    pub fn handshakes_at(&self, address: &Address) -> Vec<(PeerKey, &Handshake)> {
        let keys = self.by_address.get(address).into_iter().flatten();
        keys.map(|key| (*key, self[*key].handshake())).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerKey, &Peer)> {
        self.peers.iter()
    }

    /// The peer that gets posts to `id`, if one has been chosen.
    #[inline(always)]
    pub fn route(&self, id: Option<PeerId>) -> Option<PeerKey> {
        let Some(id) = id else { return self.connected };
        let (known, key) = (*self.routes.get(id.index())?)?;
        (known == id).then_some(key)
    }

    pub fn set_route(&mut self, id: Option<PeerId>, key: PeerKey) {
        let Some(id) = id else { return self.connected = Some(key) };
        self.routes.resize(self.routes.len().max(id.index() + 1), None);
        self.routes[id.index()] = Some((id, key));
    }

    /// Makes the next post that would go to this peer choose again.
    pub fn unroute(&mut self, key: PeerKey) {
        self.connected.take_if(|routed| *routed == key);
        if let Some(route) = self[key].id.and_then(|id| self.routes.get_mut(id.index())) {
            route.take_if(|(_, routed)| *routed == key);
        }
    }

    pub fn clear_routes(&mut self) {
        (self.routes, self.connected) = Default::default();
    }
}

impl Index<PeerKey> for Directory {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, key: PeerKey) -> &Peer {
        &self.peers[key]
    }
}

impl IndexMut<PeerKey> for Directory {
    #[inline(always)]
    fn index_mut(&mut self, key: PeerKey) -> &mut Peer {
        &mut self.peers[key]
    }
}
