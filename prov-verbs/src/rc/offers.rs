//! Buffers that the peer may read, and the taking back of them all.
//!
//! The key of a pool, or of a cached registration, outlives any offer, so offers belong to an epoch. Taking them back starts the next,
//! and the peer hears of that before it can open another pair.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use selvedge_core::Buffer;
use selvedge_engine::Offer;

use super::rdma::register_heap;
use crate::arena::registration;
use crate::sys::{Device, Registration, Rights};

/// An [`Offer`], word by word. The epoch and `is_heap` share the last.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub address: u64,
    pub key: u32,
    pub epoch: u32,
    /// Whether the key is the buffer's alone.
    is_heap: bool,
}

impl From<Offer> for Terms {
    fn from(Offer([address, key, last]): Offer) -> Self {
        Self { address, key: key as u32, epoch: (last >> 1) as u32, is_heap: last & 1 == 1 }
    }
}

impl From<Terms> for Offer {
    fn from(Terms { address, key, epoch, is_heap }: Terms) -> Self {
        Self([address, key.into(), u64::from(epoch) << 1 | u64::from(is_heap)])
    }
}

#[derive(Default)]
pub(super) struct Offers {
    epoch: u32,
    /// How many of this epoch have not been retracted.
    open: usize,
    /// By key, once for each offer.
    heap: FxHashMap<u32, Vec<Arc<Registration>>>,
}

impl Offers {
    pub fn make(&mut self, device: &Arc<Device>, buffer: &Buffer) -> Option<Offer> {
        let (key, is_heap) = match registration(buffer, device) {
            Some(pooled) => (pooled.remote_key, false),
            None => {
                let rights = Rights { local_write: false, remote_read: true, remote_write: false };
                let heap = register_heap(device, buffer, rights)?;
                let key = heap.remote_key;
                self.heap.entry(key).or_default().push(heap);
                (key, true)
            }
        };
        self.open += 1;
        let address = buffer.span_at(0).as_ptr().addr() as u64;
        Some(Terms { address, key, epoch: self.epoch, is_heap }.into())
    }

    pub fn retract(&mut self, offer: Offer) {
        let Terms { key, epoch, is_heap, .. } = offer.into();
        if epoch == self.epoch {
            self.open -= 1;
            if let (true, Entry::Occupied(mut offered)) = (is_heap, self.heap.entry(key)) {
                offered.get_mut().pop();
                if offered.get().is_empty() {
                    offered.remove();
                }
            }
        }
    }

    /// Ends all that are open, if any is, and then returns the new epoch.
    pub fn revoke(&mut self) -> Option<u32> {
        (self.open > 0).then(|| {
            *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
            self.epoch
        })
    }
}
