//! The limit on locked memory, which a device's queues and every registration count against.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use selvedge_core::Error;

use super::Device;
use super::device::Vendor;

/// The inode of the first user namespace. In any other, a capability does not lift the limit.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// In bytes. It is the whole process's.
pub(super) fn limit(is_iwarp: bool) -> usize {
    // The `siw` driver exempts nobody.
    let is_exempt = || {
        !is_iwarp
            && capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
            && fs::metadata("/proc/self/ns/user")
                .is_ok_and(|file| file.ino() == FIRST_USER_NAMESPACE)
    };
    getrlimit(Resource::Memlock)
        .current
        .filter(|_| !is_exempt())
        .map_or(usize::MAX, |bytes| bytes as usize)
}

/// The error of something that locks memory. Drivers differ in the number that they give for the limit.
pub(super) fn explain(action: impl std::fmt::Display, error: &io::Error) -> Error {
    let limit = getrlimit(Resource::Memlock)
        .current
        .map(|limit| format!(" (RLIMIT_MEMLOCK is {limit} bytes; ulimit -l raises it)"));
    Error::os(
        format!("{action}{}", limit.unwrap_or_default()),
        error.raw_os_error().unwrap_or(libc::ENOMEM),
    )
}

static CHARGED: AtomicUsize = AtomicUsize::new(0);

/// Bytes of the share that is for RDMA. What gets none goes in frames instead.
pub(super) struct Charge(usize);

impl Device {
    /// Evicts cached registrations if that makes room.
    pub(super) fn charge_for_rdma(&self, len: usize) -> Option<Charge> {
        // Links need the rest, and Broadcom's need more of it for their rings.
        let most = self.memlock_limit / if self.vendor() == Vendor::Broadcom { 8 } else { 4 };
        while CHARGED
            .fetch_update(Relaxed, Relaxed, |sum| sum.checked_add(len).filter(|sum| *sum <= most))
            .is_err()
        {
            if len > most || !self.cache.evict() {
                tracing::info!(
                    len,
                    most,
                    "RLIMIT_MEMLOCK leaves too little for RDMA on this; it goes in frames"
                );
                return None;
            }
        }
        Some(Charge(len))
    }

    /// What the rings of a shallow queue pair lock, by the drivers' sources.
    pub(super) fn ring_bytes(&self) -> usize {
        match self.vendor() {
            Vendor::Broadcom => 40 << 10,
            Vendor::Intel => 20 << 10,
            _ => 8 << 10,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        CHARGED.fetch_sub(self.0, Relaxed);
    }
}
