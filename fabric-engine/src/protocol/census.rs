//! What a domain must know of its endpoints, kept so that nothing has to visit them all.

use rustc_hash::FxHashSet;
use selvedge_core::Counted::{RemoteReads, RemoteWrites};
use selvedge_core::EndpointType;

use super::{Endpoint, Protocol, Vector};
use crate::chains::Chains;
use crate::table::Id;

/// Endpoints are listed by index.
#[derive(Default)]
pub(super) struct Census {
    /// The connectionless ones, by the index of their address vector.
    by_vector: Chains<usize>,
    counting_remote_accesses: FxHashSet<usize>,
}

impl Protocol {
    pub(super) fn insert_endpoint(&mut self, endpoint: Endpoint) -> Id<Endpoint> {
        let id = self.endpoints.insert(endpoint);
        let Endpoint { kind, bindings, .. } = &self.endpoints[id];
        if *kind != EndpointType::Msg {
            self.census.by_vector.push(bindings.vector.index(), id.index());
        }
        if bindings.counters.iter().any(|(class, _)| matches!(class, RemoteReads | RemoteWrites)) {
            self.census.counting_remote_accesses.insert(id.index());
        }
        id
    }

    /// Returns the endpoint, which must be dropped outside the lock.
    pub fn remove_endpoint(&mut self, id: Id<Endpoint>) -> Option<Endpoint> {
        let endpoint = self.endpoints.remove(id)?;
        if endpoint.kind != EndpointType::Msg {
            self.census.by_vector.remove(endpoint.bindings.vector.index(), id.index());
        }
        self.census.counting_remote_accesses.remove(&id.index());
        Some(endpoint)
    }

    pub(super) fn users_of(&self, vector: Id<Vector>) -> Vec<Id<Endpoint>> {
        let users = self.census.by_vector.iter(&vector.index());
        users.map(|index| self.endpoints.id_at(index)).collect()
    }

    /// Whether peers' accesses must all pass through the engine, to be counted.
    pub fn counts_remote_accesses(&self) -> bool {
        !self.census.counting_remote_accesses.is_empty()
    }
}
