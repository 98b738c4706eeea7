//! Gathers the counts that the endpoint's parts keep.

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Statistics};

use super::Endpoint;
use super::unexpected::Origin;

impl Endpoint {
    pub fn count_retry(&mut self) {
        self.counts.retries += 1;
    }

    pub fn statistics(&self) -> Statistics {
        let (mut all, delivery) = (self.counts, &self.receiver.delivery);
        for (_, peer) in self.peers.iter() {
            all += peer.counts;
            all.pending_sends += peer.outstanding() as u64;
        }
        (all.messages_received, all.bytes_received) = delivery.totals();
        all.failures += delivery.failures;
        all.posted_receives = delivery.outstanding as u64;
        all.unmatched_messages = self.receiver.unexpected.iter().count() as u64;
        all.unexpected_bytes = self.receiver.unexpected.bytes() as u64;
        all.peers = self.peers.addresses() as u64;
        all
    }

    pub fn peer_statistics(&self) -> Vec<(Address, Statistics)> {
        let (mut all, mut named) =
            (FxHashMap::<&Address, Statistics>::default(), FxHashMap::default());
        for source in self.receiver.posted.filters().filter_map(|filter| filter.source) {
            *named.entry(source).or_default() += 1;
        }
        for (_, peer) in self.peers.iter() {
            let counts = all.entry(peer.address()).or_default();
            *counts += peer.counts;
            counts.pending_sends += peer.outstanding() as u64;
            counts.posted_receives += peer.id.and_then(|id| named.remove(&id)).unwrap_or(0);
        }
        for message in self.receiver.unexpected.iter() {
            if let Origin::Peer(key) = message.origin
                && let Some(counts) = all.get_mut(self.peers[key].address())
            {
                counts.unmatched_messages += 1;
                counts.unexpected_bytes += message.cost() as u64;
            }
        }
        all.into_iter().map(|(address, counts)| (address.clone(), counts)).collect()
    }
}
