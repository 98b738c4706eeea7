//! Registered memory.

use std::sync::Arc;

use rustix::param::page_size;
use selvedge_core::Result;
use selvedge_core::provider::{Mapping, Span};

use super::Device;
use super::abi::*;
use super::library::made;
use super::memlock::{Charge, explain};

#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
}

pub(crate) struct Registration {
    pub device: Arc<Device>,
    pub local_key: u32,
    pub remote_key: u32,
    region: *mut Mr,
    _charge: Option<Charge>,
}

// SAFETY: as for `Device`.
unsafe impl Send for Registration {}
// SAFETY: as for `Device`.
unsafe impl Sync for Registration {}

impl Device {
    /// Registers `bytes`, which the device then knows as starting at `start`.
    ///
    /// # Safety
    /// The bytes stay mapped until the registration is dropped, and may change as `rights` allow.
    pub unsafe fn register(
        self: &Arc<Self>,
        bytes: Span<'_>,
        start: u64,
        rights: Rights,
    ) -> Result<Registration> {
        let flag = |wanted: bool, flag| if wanted { flag } else { 0 };
        let flags = flag(rights.local_write || rights.remote_write, IBV_ACCESS_LOCAL_WRITE)
            | flag(rights.remote_read, IBV_ACCESS_REMOTE_READ)
            | flag(rights.remote_write, IBV_ACCESS_REMOTE_WRITE);
        let region = loop {
            // SAFETY: the caller vouches for the bytes.
            match made(unsafe {
                (self.call.ibv_reg_mr_iova2)(self.domain, bytes.as_ptr(), bytes.len(), start, flags)
            }) {
                Ok(region) => break region,
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) && self.cache.evict() => {}
                Err(error) => {
                    return Err(explain(
                        format_args!("register {} bytes with {}", bytes.len(), self.name),
                        &error,
                    ));
                }
            }
        };
        // SAFETY: the region was just made.
        let Mr { lkey, rkey, .. } = unsafe { *region };
        Ok(Registration {
            device: self.clone(),
            region,
            local_key: lkey,
            remote_key: rkey,
            _charge: None,
        })
    }

    /// New pages for sends and receives, which no peer can name.
    ///
    /// # Safety
    /// The registration is dropped before the pages.
    pub unsafe fn map_local(self: &Arc<Self>, len: usize) -> Result<(Mapping, Registration)> {
        let (pages, rights) = (
            Mapping::anonymous(len)?,
            Rights { local_write: true, remote_read: false, remote_write: false },
        );
        // SAFETY: the caller's promise.
        let registration =
            unsafe { self.register(pages.span(), pages.as_ptr().addr() as u64, rights) }?;
        Ok((pages, registration))
    }

    /// [Registers](Self::register) memory that can go in frames instead. So it leaves links the locked memory that they need.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_for_rdma(
        self: &Arc<Self>,
        bytes: Span<'_>,
        start: u64,
        rights: Rights,
    ) -> Option<Registration> {
        // Each registration locks whole pages.
        let len = (bytes.as_ptr().addr() % page_size() + bytes.len()).next_multiple_of(page_size());
        let charge = self.charge_for_rdma(len)?;
        // SAFETY: the caller's promise.
        let registered = unsafe { self.register(bytes, start, rights) };
        let mut registration =
            registered.inspect_err(|error| tracing::info!(%error, "it goes in frames")).ok()?;
        registration._charge = Some(charge);
        Some(registration)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.device.origin.is_inherited() {
            // SAFETY: the region is not used again.
            let errno = unsafe { (self.device.call.ibv_dereg_mr)(self.region) };
            if errno != 0 {
                tracing::error!(errno, "could not deregister memory");
            }
        }
    }
}
