//! The registration cache, which lets a heap buffer be sent again without being registered again.
//!
//! A buffer owns its entry, so no registration outlives its bytes, and the allocator needs no hooks. The device only
//! lists the entries, so that it can evict the least recently used.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use selvedge_core::Buffer;
use selvedge_core::provider::Origin;

use super::{Device, Registration, Rights};

const MOST_ENTRIES: usize = 1024;
const MOST_BYTES: usize = 1 << 30;
/// A count of uses, which tells the older of two.
type Use = u64;

struct Entry {
    device: Weak<Device>,
    /// With its last use. Changed only under the cache's lock, or as the entry is dropped.
    registration: Mutex<Option<(Arc<Registration>, Use)>>,
}

#[derive(Default)]
struct Entries {
    /// With their lengths.
    by_use: BTreeMap<Use, (Weak<Entry>, usize)>,
    bytes: usize,
    uses: Use,
}

#[derive(Default)]
pub(crate) struct Cache(Mutex<Entries>);

impl Entries {
    fn list(&mut self, entry: &Arc<Entry>, registration: Arc<Registration>, len: usize) {
        (self.uses, self.bytes) = (self.uses + 1, self.bytes + len);
        self.by_use.insert(self.uses, (Arc::downgrade(entry), len));
        *entry.registration.lock() = Some((registration, self.uses));
    }

    fn unlist(&mut self, entry: &Entry) -> Option<Arc<Registration>> {
        let (registration, used) = entry.registration.lock().take()?;
        self.bytes -= self.by_use.remove(&used).map_or(0, |(_, len)| len);
        Some(registration)
    }
}

impl Cache {
    /// Evicts the oldest entry if `is_needed`, and returns whether it did. An operation that uses it keeps it until it ends.
    fn evict_if(&self, is_needed: impl Fn(&Entries) -> bool) -> bool {
        let mut entries = self.0.lock();
        let oldest = is_needed(&entries)
            .then(|| entries.by_use.values().find_map(|(entry, _)| entry.upgrade()))
            .flatten();
        let Some(oldest) = oldest else { return false };
        // Its buffer can't free the bytes meanwhile: see `Owned`.
        drop(entries.unlist(&oldest));
        true
    }

    /// Makes room for another registration, and returns whether there was anything to evict.
    pub fn evict(&self) -> bool {
        self.evict_if(|_| true)
    }
}

/// A buffer's hold on its entry. Dropping it deregisters, under the cache's lock, so that an eviction is never halfway.
struct Owned(Arc<Entry>, Origin);

impl Drop for Owned {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if let Some(device) = self.0.device.upgrade().filter(|_| !self.1.is_inherited()) {
            let mut entries = device.cache.0.lock();
            drop(entries.unlist(&self.0));
        }
    }
}

impl Device {
    /// The registration of all of a heap buffer, with the rights of a pool. `None` if it can't be cached.
    ///
    /// # Safety
    /// The result is dropped before the buffer is.
    pub unsafe fn register_cached(self: &Arc<Self>, buffer: &Buffer) -> Option<Arc<Registration>> {
        let (allocation, device) = (buffer.allocation()?, Arc::downgrade(self));
        let new = || {
            Owned(
                Arc::new(Entry { device: device.clone(), registration: Mutex::default() }),
                Origin::current(),
            )
        };
        let Owned(entry, _) = &*allocation
            .registrations
            .find_or_add(|Owned(entry, _)| entry.device.ptr_eq(&device), new);
        let (bytes, len) = (allocation.bytes, allocation.bytes.len());
        let mut entries = self.cache.0.lock();
        let registration = match entries.unlist(entry) {
            Some(known) => known,
            None => {
                drop(entries);
                let room = MOST_BYTES.checked_sub(len)?;
                while self.cache.evict_if(|entries| {
                    entries.bytes > room || entries.by_use.len() >= MOST_ENTRIES
                }) {}
                let rights = Rights {
                    local_write: allocation.is_writable,
                    remote_read: true,
                    remote_write: false,
                };
                // SAFETY: the buffer drops its entry before its bytes, and the caller drops the result before the buffer.
                let new = Arc::new(unsafe {
                    self.register_for_rdma(bytes, bytes.as_ptr().addr() as u64, rights)
                }?);
                entries = self.cache.0.lock();
                // Another worker may have registered a view of the same buffer meanwhile.
                entries.unlist(entry).unwrap_or(new)
            }
        };
        entries.list(entry, registration.clone(), len);
        Some(registration)
    }
}
