//! The limit on locked memory, which a device's queues and every registration count against.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use selvedge_core::Error;

use super::Device;
use super::abi::IBV_TRANSPORT_IWARP;

/// The inode of the first user namespace. In any other, a capability does not lift the limit.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
/// Links need the rest.
const SHARE_FOR_RDMA: usize = 4;

impl Device {
    /// In bytes. It is the whole process's.
    pub fn memlock_limit(&self) -> usize {
        // The `siw` driver exempts nobody.
        let is_exempt = || {
            self.transport != IBV_TRANSPORT_IWARP
                && capabilities(None)
                    .is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
                && fs::metadata("/proc/self/ns/user")
                    .is_ok_and(|file| file.ino() == FIRST_USER_NAMESPACE)
        };
        getrlimit(Resource::Memlock)
            .current
            .filter(|_| !is_exempt())
            .map_or(usize::MAX, |bytes| bytes as usize)
    }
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

impl Charge {
    pub fn most(device: &Device) -> usize {
        device.memlock_limit() / SHARE_FOR_RDMA
    }

    pub fn new(len: usize, most: usize) -> Option<Self> {
        CHARGED
            .fetch_update(Relaxed, Relaxed, |sum| sum.checked_add(len).filter(|sum| *sum <= most))
            .ok()
            .map(|_| Self(len))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        CHARGED.fetch_sub(self.0, Relaxed);
    }
}
