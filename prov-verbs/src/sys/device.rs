//! An open device with its protection domain, its ports and registered memory.

use std::ffi::{CStr, c_void};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use rustix::process::{Resource, getrlimit};
use selvedge_core::provider::{Origin, OsContext, Span};
use selvedge_core::{Error, Result};

use super::abi::*;
use super::cache::Cache;
use super::library::{Functions, done, functions, made};
use super::mailbox::Mailboxes;

pub(crate) struct Device {
    pub name: String,
    pub limits: DeviceAttr,
    pub mailboxes: Mailboxes,
    pub cache: Cache,
    pub(super) call: &'static Functions,
    pub(super) context: *mut Context,
    pub(super) domain: *mut c_void,
    origin: Origin,
}

// SAFETY: libibverbs is thread-safe, and its objects belong to no thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub number: u8,
    pub is_active: bool,
    pub is_ethernet: bool,
    pub mtu: usize,
    pub max_message: usize,
    gid_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u32,
    pub bytes: [u8; 16],
    pub kind: GidKind,
}

/// An asynchronous event.
#[derive(Clone, Copy)]
pub(crate) enum Upset {
    Device(&'static str),
    PortDown(u8),
    QueuePair(u32),
    /// A halted pair has given up its last shared receive.
    Drained(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
}

/// # Safety
/// `device` came from the library and is alive.
pub(super) unsafe fn name_of(device: *mut DeviceName) -> String {
    // SAFETY: the library ends the name with a NUL.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into_owned()
}

impl Device {
    /// Opens each device whose name passes `wanted`.
    pub fn open_all(wanted: impl Fn(&str) -> bool) -> Result<Vec<Result<Arc<Self>>>> {
        let (call, mut count) = (functions()?, 0);
        // SAFETY: the list holds `count` live devices until it is freed, and open ones outlive it.
        unsafe {
            // A kernel without RDMA gives no list at all.
            let Ok(list) = made((call.ibv_get_device_list)(&mut count)) else {
                return Ok(Vec::new());
            };
            let devices = slice::from_raw_parts(list, count as usize)
                .iter()
                .map(|device| (*device, name_of(*device)));
            let opened = devices
                .filter(|(_, name)| wanted(name))
                .map(|(device, name)| Self::open(call, device, name))
                .collect();
            (call.ibv_free_device_list)(list);
            Ok(opened)
        }
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(
        call: &'static Functions,
        device: *mut DeviceName,
        name: String,
    ) -> Result<Arc<Self>> {
        let action = format!("open {name}");
        // SAFETY: the device is alive, and the later calls get the context that was just opened.
        unsafe {
            let context = made((call.ibv_open_device)(device)).os(&action)?;
            let (limits, domain, origin) =
                (DeviceAttr::default(), ptr::null_mut(), Origin::current());
            let mut device = Self {
                name,
                limits,
                mailboxes: Mailboxes::default(),
                cache: Cache::default(),
                call,
                context,
                domain,
                origin,
            };
            done((call.ibv_query_device)(context, &mut device.limits)).os(&action)?;
            device.domain = made((call.ibv_alloc_pd)(context)).os(&action)?;
            rustix::io::ioctl_fionbio(device.events_fd(), true).os(&action)?;
            Ok(Arc::new(device))
        }
    }

    pub fn port(&self, number: u8) -> Result<Port> {
        let mut port = PortAttr::default();
        // SAFETY: the context is open, and `port` has room for the whole structure.
        done(unsafe { (self.call.ibv_query_port)(self.context, number, &mut port) })
            .os(format_args!("query port {number} of {}", self.name))?;
        Ok(Port {
            number,
            is_active: port.state == IBV_PORT_ACTIVE,
            is_ethernet: port.link_layer == IBV_LINK_LAYER_ETHERNET,
            mtu: 128 << port.active_mtu.min(5),
            max_message: port.max_msg_sz as usize,
            gid_count: port.gid_tbl_len as u32,
        })
    }

    pub fn gids(&self, port: Port) -> impl Iterator<Item = Gid> {
        let query = move |index| {
            let mut entry = GidEntry::default();
            // SAFETY: the context is open, and `entry` has the size given.
            let code = unsafe {
                (self.call._ibv_query_gid_ex)(
                    self.context,
                    port.number.into(),
                    index,
                    &mut entry,
                    0,
                    size_of::<GidEntry>(),
                )
            };
            let kind = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            (code == 0).then_some(Gid { index: entry.gid_index, bytes: entry.gid, kind })
        };
        // Tables fill from the front, so a long run of empty entries is the end.
        let mut empty = 0;
        (0..port.gid_count)
            .map(query)
            .take_while(move |gid| {
                empty = if gid.is_some() { 0 } else { empty + 1 };
                empty < 32
            })
            .flatten()
    }

    /// How many RDMA reads may be under way in each direction of a pair.
    pub fn read_depth(&self) -> u8 {
        self.limits.max_qp_rd_atom.min(self.limits.max_qp_init_rd_atom).min(16) as u8
    }

    /// Whether heap pages stay with the device after a fork, as they do since Linux 5.12.
    pub fn can_register_heap(&self) -> bool {
        // SAFETY: the call has no requirements.
        unsafe { (self.call.ibv_is_fork_initialized)() == IBV_FORK_UNNEEDED }
    }

    pub fn events_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the fd is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) }
    }

    /// The next asynchronous event that matters.
    pub(super) fn next_upset(&self) -> Option<Upset> {
        loop {
            let mut event = AsyncEvent::default();
            // SAFETY: the event's object can't be destroyed until it is acknowledged.
            let upset = unsafe {
                done((self.call.ibv_get_async_event)(self.context, &mut event)).ok()?;
                let upset = match event.event_type {
                    IBV_EVENT_CQ_ERR => {
                        Some(Upset::Device("the device's completion queue here overran"))
                    }
                    IBV_EVENT_DEVICE_FATAL | IBV_EVENT_SRQ_ERR => {
                        Some(Upset::Device("the device here failed"))
                    }
                    IBV_EVENT_PORT_ERR => {
                        Some(Upset::PortDown((&raw const event.element).cast::<i32>().read() as u8))
                    }
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR => {
                        Some(Upset::QueuePair((*event.element.cast::<Qp>()).qp_num))
                    }
                    IBV_EVENT_QP_LAST_WQE_REACHED => {
                        Some(Upset::Drained((*event.element.cast::<Qp>()).qp_num))
                    }
                    _ => None,
                };
                (self.call.ibv_ack_async_event)(&mut event);
                upset
            };
            if upset.is_some() {
                return upset;
            }
        }
    }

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
        let (len, limit) = (bytes.len(), self.limits.max_mr_size as usize);
        if len > limit {
            return Err(Error::too_large("a registration", len, limit));
        }
        let region = loop {
            // SAFETY: the caller vouches for the bytes.
            let region = made(unsafe {
                (self.call.ibv_reg_mr_iova2)(self.domain, bytes.as_ptr(), len, start, flags)
            });
            let is_at_limit =
                region.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM));
            if !(is_at_limit && self.cache.evict()) {
                break region;
            }
        };
        let explain = |error: io::Error| {
            let limit = getrlimit(Resource::Memlock)
                .current
                .map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
            let action = format!(
                "register {len} bytes with {} (RLIMIT_MEMLOCK is {limit}; ulimit -l raises it)",
                self.name
            );
            Error::os(action, error.raw_os_error().unwrap_or(libc::ENOMEM))
        };
        let region = region.map_err(explain)?;
        // SAFETY: the region was just made.
        let Mr { lkey, rkey, .. } = unsafe { *region };
        Ok(Registration { device: self.clone(), region, local_key: lkey, remote_key: rkey })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // In a child, these calls would destroy the parent's objects.
        if !self.origin.is_inherited() {
            // SAFETY: every object of the device holds it alive, so none is left.
            unsafe {
                if !self.domain.is_null() {
                    (self.call.ibv_dealloc_pd)(self.domain);
                }
                (self.call.ibv_close_device)(self.context);
            }
        }
    }
}

pub(crate) struct Registration {
    pub device: Arc<Device>,
    pub local_key: u32,
    pub remote_key: u32,
    region: *mut Mr,
}

// SAFETY: as for `Device`.
unsafe impl Send for Registration {}
// SAFETY: as for `Device`.
unsafe impl Sync for Registration {}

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
