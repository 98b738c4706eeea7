use std::sync::{Arc, Weak};

use selvedge_core::{Address, AddressVector, Identity, ObjectId, PeerId, Result};

use super::Shared;
use crate::peer::{Replica, Vector};
use crate::transport::Transport;
use crate::util::{VectorKey, Word};
use crate::worker::Worker;

/// One worker's replica of an address vector.
pub(super) struct VectorHandle<T: Transport> {
    shared: Shared<T>,
    key: VectorKey,
}

impl<T: Transport> VectorHandle<T> {
    pub fn new(shared: &Shared<T>, vector: Vector) -> Result<Self> {
        let key = shared.with(|worker| {
            worker
                .router
                .cx
                .vectors
                .insert_with_key(|key| vector.enrolled(Replica { worker: shared.serial, key }))
        })?;
        Ok(Self { shared: shared.clone(), key })
    }

    /// `given`, or this worker's replica of it if it is another worker's.
    pub fn on_this_worker(
        shared: &Shared<T>,
        given: Arc<dyn AddressVector>,
    ) -> Result<Arc<dyn AddressVector>> {
        shared.among_workers(|all| {
            let (replicas, name) = (&shared.workers.replicas, (given.id(), shared.serial));
            if let Some(known) = replicas.lock().get(&name).and_then(Weak::upgrade) {
                return Ok(known);
            }
            let mut others = all.iter().filter(|other| other.serial != shared.serial);
            let replica = others.find_map(|other| {
                let key = VectorKey::from_word(given.id().index_in(other.serial, "").ok()?);
                other
                    .monitor
                    .with(|worker| worker.router.cx.vectors.get(key).map(Vector::replicate))
            });
            let Some(vector) = replica else { return Ok(given) };
            let (new, mut replicas): (Arc<dyn AddressVector>, _) =
                (Arc::new(Self::new(shared, vector)?), replicas.lock());
            replicas.retain(|_, replica| replica.strong_count() > 0);
            replicas.insert(name, Arc::downgrade(&new));
            Ok(new)
        })
    }

    /// Makes a change here, and if it succeeds, has every other replica `follow` it.
    fn change<R>(
        &self,
        lead: impl FnOnce(&mut Worker<T>) -> Result<R>,
        follow: impl Fn(&mut Worker<T>, VectorKey, &R),
    ) -> Result<R> {
        self.shared.among_workers(|all| {
            let (result, replicas) = self.shared.act(|worker| {
                Ok((lead(worker)?, worker.router.cx.vectors[self.key].other_replicas()))
            })?;
            for Replica { worker, key } in replicas {
                all.iter().filter(|other| other.serial == worker).for_each(|other| {
                    other.monitor.with(|worker| {
                        if worker.router.cx.vectors.contains_key(key) {
                            follow(worker, key, &result);
                            worker.push_out();
                        }
                    })
                });
            }
            Ok(result)
        })
    }
}

impl<T: Transport> AddressVector for VectorHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn insert(&self, address: &Address) -> Result<PeerId> {
        let address = self.shared.look_up_peer(address)?;
        let insert = |worker: &mut Worker<T>| worker.insert_peer(self.key, &address);
        Ok(self
            .change(insert, |worker, key, (id, address)| worker.adopt_peer(key, *id, address))?
            .0)
    }

    fn insert_stranger(&self, stranger: &Identity) -> Result<PeerId> {
        // It takes an index, which must not be one that a removal has yet to clear everywhere.
        self.shared.among_workers(|_| {
            self.shared.with(|worker| worker.insert_stranger(self.key, stranger))?
        })
    }

    fn assume_started(&self, peer: PeerId) -> Result<()> {
        self.change(
            |worker| worker.assume_started(self.key, peer),
            |worker, key, ()| drop(worker.assume_started(key, peer)),
        )
    }

    fn lookup(&self, peer: PeerId) -> Result<Address> {
        self.shared
            .with(|worker| Ok(worker.router.cx.vectors[self.key].get(peer)?.address.clone()))?
    }

    fn peer_at(&self, index: usize) -> Result<Option<PeerId>> {
        self.shared.with(|worker| worker.router.cx.vectors[self.key].peer_at(index))
    }

    fn remove(&self, peer: PeerId) -> Result<()> {
        self.change(
            |worker| worker.remove_peer(self.key, peer),
            |worker, key, ()| drop(worker.remove_peer(key, peer)),
        )
    }
}

impl<T: Transport> Drop for VectorHandle<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.router.cx.vectors.remove(self.key));
    }
}
