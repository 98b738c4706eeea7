//! Changes address vectors, and keeps their endpoints in step.

use selvedge_core::{Address, Identity, Incarnation, PeerId, Result};

use super::{Router, Worker};
use crate::endpoint::{Context, Endpoint};
use crate::transport::Transport;
use crate::util::VectorKey;

impl Router {
    fn each_user(&mut self, vector: VectorKey, mut visit: impl FnMut(&mut Endpoint, &mut Context)) {
        self.index
            .by_vector
            .iter(&vector)
            .for_each(|key| visit(&mut self.endpoints[key], &mut self.cx));
    }

    fn any_user(&self, vector: VectorKey, holds: impl Fn(&Endpoint) -> bool) -> bool {
        self.index.by_vector.iter(&vector).any(|key| holds(&self.endpoints[key]))
    }

    fn add_peer(
        &mut self,
        vector: VectorKey,
        address: &Address,
        holder: Option<Incarnation>,
    ) -> Result<PeerId> {
        let id = self.cx.vectors[vector].add(address, holder)?;
        self.each_user(vector, |endpoint, _| endpoint.handle_inserted(address, holder, id));
        Ok(id)
    }
}

impl<T: Transport> Worker<T> {
    /// Returns the id, and the address as the vector spells it.
    pub fn insert_peer(
        &mut self,
        vector: VectorKey,
        address: &Address,
    ) -> Result<(PeerId, Address)> {
        let address = self.transport.resolve(address)?;
        let kept = self.router.cx.vectors[vector].keep(&address);
        Ok((kept.map_or_else(|| self.router.add_peer(vector, &address, None), Ok)?, address))
    }

    /// Takes on an id that another replica has given out.
    pub fn adopt_peer(&mut self, vector: VectorKey, id: PeerId, address: &Address) {
        if self.router.cx.vectors[vector].get(id).is_err() {
            self.router.cx.vectors[vector].put(id, address, None);
            self.router
                .each_user(vector, |endpoint, _| endpoint.handle_inserted(address, None, id));
        }
    }

    /// The id by which to answer a stranger. If it has left already, that id has departed too.
    pub fn insert_stranger(&mut self, key: VectorKey, stranger: &Identity) -> Result<PeerId> {
        let (router, address, holder) =
            (&mut self.router, stranger.address(), stranger.incarnation());
        let (is_linked, vector) =
            (router.any_user(key, |endpoint| endpoint.knows(stranger)), &router.cx.vectors[key]);
        let is_here = is_linked || vector.is_disconnected(stranger);
        // The address may have been inserted since the message came.
        let inserted = || {
            vector.exact_id(address, None).filter(|id| {
                is_here
                    && (!is_linked
                        || router.any_user(key, |endpoint| endpoint.knows_as(stranger, *id)))
            })
        };
        let known = vector
            .exact_id(address, Some(holder))
            .or_else(inserted)
            .or_else(|| vector.departed_id(stranger).filter(|_| !is_here));
        let id = known.map_or_else(|| router.add_peer(key, address, Some(holder)), Ok)?;
        if !is_here {
            self.review_departure(key, id);
        }
        Ok(id)
    }

    /// Forgets a transient id once no endpoint has a link to its peer, and fails the receives that wait for it.
    pub(super) fn review_departure(&mut self, key: VectorKey, id: PeerId) {
        let router = &mut self.router;
        let Some(vector) = router.cx.vectors.get(key) else { return };
        if vector.get(id).is_ok_and(|entry| {
            entry.holder.is_some()
                && !router.any_user(key, |endpoint| endpoint.has_link_to(&entry.address, id))
        }) {
            router.cx.vectors[key].depart(id);
        }
        if let Some(error) = router.cx.vectors[key].departure(id) {
            router.each_user(key, |endpoint, cx| endpoint.handle_departed(cx, id, &error));
        }
    }

    pub fn assume_started(&mut self, vector: VectorKey, id: PeerId) -> Result<()> {
        self.router.cx.vectors[vector].get_mut(id)?.has_started = true;
        self.router
            .each_user(vector, |endpoint, cx| endpoint.handle_started(cx, &mut self.transport, id));
        Ok(())
    }

    pub fn remove_peer(&mut self, key: VectorKey, id: PeerId) -> Result<()> {
        let vector = &mut self.router.cx.vectors[key];
        if vector.departure(id).is_none() {
            let address = vector.remove(id)?.address;
            self.router.each_user(key, |endpoint, cx| {
                endpoint.handle_removed(cx, &mut self.transport, &address, id)
            });
        }
        Ok(())
    }
}
