//! An endpoint's peers, by key, by address and by id.
#![allow(unsafe_code)]

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Incarnation, PeerId};
use smallvec::SmallVec;

use super::{Peer, PeerPtr};
use crate::util::{PeerKey, StableMap};
use crate::wireup::Handshake;

pub(crate) struct Directory {
    peers: StableMap<PeerKey, Peer>,
    /// An address has two if both sides dialed at once, or while one incarnation supersedes another.
    by_address: FxHashMap<Address, SmallVec<[PeerKey; 2]>>,
    /// Who gets the posts to each id, by its index.
    routes: Vec<Route>,
}

/// The pointer is followed only for a post that has this id's word, so one test does for both.
#[derive(Clone, Copy)]
struct Route {
    word: u64,
    peer: PeerPtr,
}

/// The word of no id, not even of none.
const UNROUTED: u64 = 2;

/// A connected endpoint's posts name nobody, and no other endpoint's do.
#[inline(always)]
fn route_index(id: Option<PeerId>) -> usize {
    id.map_or(0, PeerId::index)
}

impl Default for Directory {
    fn default() -> Self {
        // SAFETY: its pointers are kept only in its routes, and in the link table beside its endpoint's.
        // Both are voided before a peer is removed.
        let peers = unsafe { StableMap::new() };
        Self { peers, by_address: FxHashMap::default(), routes: Vec::new() }
    }
}

impl Directory {
    pub fn insert_with(&mut self, make: impl FnOnce(PeerKey) -> Peer) -> PeerKey {
        let key = self.peers.insert_with(|key, _| make(key));
        self.by_address.entry(self.peers[key].address().clone()).or_default().push(key);
        key
    }

    pub fn ptr(&self, key: PeerKey) -> PeerPtr {
        self.peers.ptr(key)
    }

    pub fn remove(&mut self, key: PeerKey) -> Option<Box<Peer>> {
        self.unroute(key);
        let peer = self.peers.remove(key)?;
        if let Some(listed) = self.by_address.get_mut(peer.address()) {
            listed.retain(|other| *other != key);
            if listed.is_empty() {
                self.by_address.remove(peer.address());
            }
        }
        Some(peer)
    }

    /// The peers at an address, with the one to send to first.
    pub fn at(&self, address: &Address) -> SmallVec<[PeerKey; 2]> {
        let mut keys = self.by_address.get(address).cloned().unwrap_or_default();
        keys.sort_by_key(|key| (self[*key].handshake().is_superseded(), !self[*key].is_chosen));
        keys
    }

    /// Those of them that have this id.
    pub fn with_id(&self, address: &Address, id: Option<PeerId>) -> SmallVec<[PeerKey; 2]> {
        let mut keys = self.at(address);
        keys.retain(|key| self[*key].id == id);
        keys
    }

    /// The links that may lead to this holder of an address, and those that vie with it for its id.
    pub fn rivals_of(
        &self,
        address: &Address,
        incarnation: Incarnation,
        id: Option<PeerId>,
    ) -> Vec<(PeerKey, &Handshake)> {
        let is_rival = |peer: &Peer| {
            id.is_some() && peer.id == id
                || [incarnation, Incarnation::default()].contains(&peer.identity.incarnation())
        };
        let keys = self.by_address.get(address).into_iter().flatten();
        keys.filter(|key| is_rival(&self[**key]))
            .map(|key| (*key, self[*key].handshake()))
            .collect()
    }

    /// The one that came last, among some at one address.
    pub fn latest_of(&self, keys: &[PeerKey]) -> Option<PeerKey> {
        let all = self.by_address.get(self[*keys.first()?].address())?;
        let is_known = |key: &PeerKey| self[*key].identity.incarnation() != Incarnation::default();
        all.iter().copied().filter(|key| keys.contains(key)).max_by_key(is_known)
    }

    /// How many different addresses its peers have.
    pub fn addresses(&self) -> usize {
        self.by_address.len()
    }

    pub fn contains(&self, key: PeerKey) -> bool {
        self.peers.find(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerKey, &Peer)> {
        self.peers.iter()
    }

    /// The peer that gets posts to `id`, if one has been chosen.
    #[inline(always)]
    pub fn route(&self, id: Option<PeerId>) -> Option<PeerPtr> {
        let Route { word, peer } = *self.routes.get(route_index(id))?;
        (word == PeerId::word(id)).then_some(peer)
    }

    /// Makes it the first of the peers that have its address and id.
    pub fn choose(&mut self, key: PeerKey) {
        for other in self.with_id(self[key].address(), self[key].id) {
            self[other].is_chosen = other == key;
        }
    }

    pub fn set_route(&mut self, id: Option<PeerId>, key: PeerKey) {
        let peer = self.ptr(key);
        self.routes
            .resize(self.routes.len().max(route_index(id) + 1), Route { word: UNROUTED, peer });
        self.routes[route_index(id)] = Route { word: PeerId::word(id), peer };
    }

    /// Makes the next post that would go to this peer choose again.
    pub fn unroute(&mut self, key: PeerKey) {
        let peer = self.ptr(key);
        if let Some(route) = self.routes.get_mut(route_index(self.peers[peer].id))
            && route.peer == peer
        {
            route.word = UNROUTED;
        }
    }

    pub fn clear_routes(&mut self) {
        self.routes = Vec::new();
    }
}

/// By key or by pointer.
impl<I> Index<I> for Directory
where
    StableMap<PeerKey, Peer>: Index<I, Output = Peer>,
{
    type Output = Peer;

    #[inline(always)]
    fn index(&self, index: I) -> &Peer {
        &self.peers[index]
    }
}

impl<I> IndexMut<I> for Directory
where
    StableMap<PeerKey, Peer>: IndexMut<I, Output = Peer>,
{
    #[inline(always)]
    fn index_mut(&mut self, index: I) -> &mut Peer {
        &mut self.peers[index]
    }
}
