use std::sync::Arc;

use selvedge_core::{Address, AddressVector, ObjectId, PeerId, Result};

use super::Shared;
use crate::Transport;
use crate::protocol::Vector;
use crate::table::Id;

pub(super) struct VectorHandle<T: Transport> {
    pub shared: Arc<Shared<T>>,
    pub id: Id<Vector>,
}

impl<T: Transport> AddressVector for VectorHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.id)
    }

    fn insert(&self, address: &Address) -> Result<PeerId> {
        self.shared.with(|engine| {
            engine.protocol.insert_peer(self.id, &engine.transport.resolve(address)?)
        })?
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        self.shared.with(|engine| engine.protocol.vectors[self.id].lookup(peer).cloned())?
    }

    fn peer_at(&self, index: usize) -> Result<Option<PeerId>> {
        self.shared.with(|engine| engine.protocol.vectors[self.id].peer_at(index))
    }

    fn remove(&self, peer: PeerId) -> Result<()> {
        self.shared.act(|engine| engine.protocol.remove_peer(&mut engine.transport, self.id, peer))
    }
}

impl<T: Transport> Drop for VectorHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|engine| engine.protocol.vectors.remove(self.id));
    }
}
