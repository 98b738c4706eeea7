//! An open device with its protection domain, its ports and its events.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use selvedge_core::provider::{Origin, OsContext};
use selvedge_core::{Error, Result};

use super::abi::*;
use super::cache::Cache;
use super::library::{Functions, done, functions, made};
use super::mailbox::Mailboxes;
use super::memlock;

pub(crate) struct Device {
    pub name: String,
    pub limits: DeviceAttr,
    /// The bytes that the process could lock when this was opened.
    pub memlock_limit: usize,
    pub mailboxes: Mailboxes,
    pub cache: Cache,
    pub(super) call: &'static Functions,
    pub(super) context: *mut Context,
    pub(super) domain: *mut c_void,
    pub(super) origin: Origin,
    /// As the library numbers them.
    pub(super) transport: c_int,
}

// SAFETY: libibverbs is thread-safe, and its objects belong to no thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// The makers whose drivers need to be told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Vendor {
    Amazon,
    Broadcom,
    Intel,
    Mellanox,
    SoftRoce,
    Other,
}

/// The bit of a P_Key that lets its port reach all of the partition.
const FULL_MEMBER: u16 = 0x8000;

/// The most that one call can return.
const MOST_GIDS: usize = u16::MAX as usize / size_of::<GidEntry>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    InfiniBand,
    Roce,
    Iwarp,
    /// Amazon's, which has only datagram pairs, and no connection manager.
    Efa,
}

impl Network {
    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
            Self::Efa => "EFA",
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub number: u8,
    pub is_active: bool,
    pub network: Network,
    pub mtu: usize,
    pub max_message: usize,
    partitions: u16,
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
    /// A port's addresses have changed.
    Addresses(u8),
    /// The device has been taken away, and its fds will stay readable.
    Removed,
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
                memlock_limit: memlock::limit((*device).transport_type == IBV_TRANSPORT_IWARP),
                mailboxes: Mailboxes::default(),
                cache: Cache::default(),
                call,
                context,
                domain,
                origin,
                transport: (*device).transport_type,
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
        let network = match (self.transport, port.link_layer) {
            (IBV_TRANSPORT_IB, IBV_LINK_LAYER_ETHERNET) => Network::Roce,
            (IBV_TRANSPORT_IB, _) => Network::InfiniBand,
            (IBV_TRANSPORT_IWARP, _) => Network::Iwarp,
            _ if self.is_efa() => Network::Efa,
            _ => {
                return Err(Error::invalid(format!(
                    "{} is no InfiniBand, RoCE, iWARP or EFA device",
                    self.name
                )));
            }
        };
        Ok(Port {
            number,
            is_active: port.state == IBV_PORT_ACTIVE,
            network,
            mtu: 128 << port.active_mtu.min(5),
            max_message: port.max_msg_sz as usize,
            partitions: port.pkey_tbl_len,
        })
    }

    /// Those of every network namespace that shares the card.
    pub fn gids(&self, port: Port) -> Result<Vec<Gid>> {
        let mut table = vec![GidEntry::default(); MOST_GIDS];
        // SAFETY: the context is open, and the table has the sizes given.
        let count = unsafe {
            (self.call._ibv_query_gid_table)(
                self.context,
                table.as_mut_ptr(),
                table.len(),
                0,
                size_of::<GidEntry>(),
            )
        };
        let count = usize::try_from(count)
            .map_err(|_| Error::os(format!("read the GIDs of {}", self.name), -count as i32))?;
        let gid = |entry: &GidEntry| {
            let kind = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            };
            Gid { index: entry.gid_index, bytes: entry.gid, kind }
        };
        Ok(table
            .iter()
            .take(count)
            .filter(|entry| entry.port_num == port.number.into())
            .map(gid)
            .collect())
    }

    /// The P_Key of the first partition that the port is a full member of, or else of its first.
    pub fn partition(&self, port: Port) -> Result<u16> {
        let key_at = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open, and the key is a local.
            done(unsafe {
                (self.call.ibv_query_pkey)(self.context, port.number, index.into(), &mut key)
            })
            .os(format_args!("read the P_Keys of {}", self.name))
            .map(|()| u16::from_be(key))
        };
        let full = (0..port.partitions).flat_map(key_at).find(|key| *key > FULL_MEMBER);
        full.map_or_else(|| key_at(0), Ok)
    }

    pub(super) fn vendor(&self) -> Vendor {
        match self.limits.vendor_id {
            0x1d0f => Vendor::Amazon,
            0x14e4 => Vendor::Broadcom,
            0x8086 => Vendor::Intel,
            0x02c9 => Vendor::Mellanox,
            0xff_ffff => Vendor::SoftRoce,
            _ => Vendor::Other,
        }
    }

    /// Its driver refuses a send that is not signalled.
    pub fn is_efa(&self) -> bool {
        self.transport == IBV_TRANSPORT_UNSPECIFIED && self.vendor() == Vendor::Amazon
    }

    /// Whether a pair's failure tells which unsignalled sends had succeeded. Drivers that flush in software, such as
    /// Intel's and Broadcom's, fail those too.
    pub fn flushes_exactly(&self) -> bool {
        matches!(self.vendor(), Vendor::Mellanox | Vendor::SoftRoce)
    }

    /// How many RDMA reads may be under way in each direction of a pair.
    pub fn read_depth(&self) -> u8 {
        self.limits.max_qp_rd_atom.min(self.limits.max_qp_init_rd_atom).min(16) as u8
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
                if let Err(error) = done((self.call.ibv_get_async_event)(self.context, &mut event))
                {
                    let is_passing = matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    );
                    return (!is_passing).then_some(Upset::Removed);
                }
                let port = (&raw const event.element).cast::<i32>().read() as u8;
                let upset = match event.event_type {
                    IBV_EVENT_CQ_ERR => {
                        Some(Upset::Device("the device's completion queue here overran"))
                    }
                    IBV_EVENT_DEVICE_FATAL => Some(Upset::Device("the device here failed")),
                    IBV_EVENT_PORT_ERR => Some(Upset::PortDown(port)),
                    IBV_EVENT_GID_CHANGE => Some(Upset::Addresses(port)),
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR => {
                        Some(Upset::QueuePair((*event.element.cast::<Qp>()).qp_num))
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
