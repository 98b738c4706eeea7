use selvedge_core::{Address, AddressVector, Identity, ObjectId, PeerId, Result};

use super::Shared;
use crate::transport::Transport;
use crate::util::VectorKey;

pub(super) struct VectorHandle<T: Transport> {
    pub shared: Shared<T>,
    pub key: VectorKey,
}

impl<T: Transport> AddressVector for VectorHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn insert(&self, address: &Address) -> Result<PeerId> {
        let address = self.shared.look_up_peer(address)?;
        self.shared.with(|worker| worker.insert_peer(self.key, &address))?
    }

    fn insert_stranger(&self, stranger: &Identity) -> Result<PeerId> {
        self.shared.with(|worker| worker.insert_stranger(self.key, stranger))?
    }

    fn assume_started(&self, peer: PeerId) -> Result<()> {
        self.shared.act(|worker| worker.assume_started(self.key, peer))
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        self.shared
            .with(|worker| Ok(worker.router.cx.vectors[self.key].get(peer)?.address.clone()))?
    }

    fn peer_at(&self, index: usize) -> Result<Option<PeerId>> {
        self.shared.with(|worker| worker.router.cx.vectors[self.key].peer_at(index))
    }

    fn remove(&self, peer: PeerId) -> Result<()> {
        self.shared.act(|worker| worker.remove_peer(self.key, peer))
    }
}

impl<T: Transport> Drop for VectorHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.router.cx.vectors.remove(self.key));
    }
}
