//! The way to one peer of a datagram queue pair.

use std::ffi::c_void;
use std::net::Ipv6Addr;
use std::sync::Arc;

use selvedge_core::Result;
use selvedge_core::provider::{OsContext, Span};

use super::Device;
use super::abi::*;
use super::library::{done, made};

/// The way to a port: its LID on InfiniBand, its GID on RoCE.
pub(crate) struct AddressHandle {
    pub(super) handle: *mut c_void,
    device: Arc<Device>,
}

// SAFETY: as for `Device`.
unsafe impl Send for AddressHandle {}
// SAFETY: as for `Device`.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    /// The routing header that leads each received datagram.
    pub const HEADER: usize = 40;

    pub fn new(device: &Arc<Device>, mut path: AhAttr) -> Result<Self> {
        // SAFETY: the protection domain is alive.
        let handle = made(unsafe { (device.call.ibv_create_ah)(device.domain, &mut path) })
            .os("make an address handle")?;
        Ok(Self { handle, device: device.clone() })
    }

    /// The path to a GID, on a network that needs no more.
    pub fn path_to(gid: Ipv6Addr, port_num: u8) -> AhAttr {
        AhAttr { dgid: gid.octets(), is_global: 1, port_num, ..Default::default() }
    }

    /// The path back to the sender of `datagram`.
    pub fn return_path(
        device: &Device,
        port: u8,
        mut completion: WorkCompletion,
        datagram: Span<'_>,
    ) -> Result<AhAttr> {
        let routed = datagram.split_off().filter(|_| completion.wc_flags & IBV_WC_GRH != 0);
        let (mut header, mut path) =
            (routed.map_or([0; 5], |(header, _)| header), AhAttr::default());
        // SAFETY: the context is open, and the other arguments are locals of the right types.
        done(unsafe {
            (device.call.ibv_init_ah_from_wc)(
                device.context,
                port,
                &mut completion,
                &mut header,
                &mut path,
            )
        })
        .os("find the way back to a peer")?;
        Ok(path)
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { (self.device.call.ibv_destroy_ah)(self.handle) };
    }
}
