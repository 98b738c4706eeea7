//! Loads the two libraries, once.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use libloading::Library;
use selvedge_core::{Error, Result};

use super::abi::*;

type Opaque = *mut c_void;

macro_rules! functions {
    ($($library:literal from $package:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub(super) struct Functions {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        fn load() -> Result<Functions, String> {
            $(
                let missing = |error| format!("{} is missing or too old ({error}); install {}", $library, $package);
                // SAFETY: the library's initialisers only register its drivers. It is never unloaded.
                let library = ManuallyDrop::new(unsafe { Library::new($library) }.map_err(missing)?);
                // SAFETY: each function has the type that the header gives it.
                $(let $name = *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(missing)?;)*
            )*
            Ok(Functions { $($($name,)*)* })
        }
    };
}

functions! {
    "libibverbs.so.1" from "libibverbs1 and ibverbs-providers" {
        ibv_get_device_list(*mut c_int) -> *mut *mut DeviceName;
        ibv_free_device_list(*mut *mut DeviceName);
        ibv_open_device(*mut DeviceName) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
        ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
        ibv_fork_init() -> c_int;
        ibv_is_fork_initialized() -> c_int;
        ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event(*mut AsyncEvent);
        ibv_alloc_pd(*mut Context) -> Opaque;
        ibv_dealloc_pd(Opaque) -> c_int;
        ibv_reg_mr_iova2(Opaque, *const u8, usize, u64, c_uint) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
        ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        ibv_create_cq(*mut Context, c_int, Opaque, *mut CompChannel, c_int) -> Opaque;
        ibv_destroy_cq(Opaque) -> c_int;
        ibv_get_cq_event(*mut CompChannel, *mut Opaque, *mut Opaque) -> c_int;
        ibv_ack_cq_events(Opaque, c_uint);
        ibv_create_qp(Opaque, *mut QpInitAttr) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
        ibv_init_ah_from_wc(*mut Context, u8, *mut WorkCompletion, *mut [u64; 5], *mut AhAttr) -> c_int;
        ibv_create_ah(Opaque, *mut AhAttr) -> Opaque;
        ibv_destroy_ah(Opaque) -> c_int;
    }
    "librdmacm.so.1" from "librdmacm1" {
        rdma_create_event_channel() -> *mut EventChannel;
        rdma_destroy_event_channel(*mut EventChannel);
        rdma_create_id(*mut EventChannel, *mut *mut Id, Opaque, u32) -> c_int;
        rdma_destroy_id(*mut Id) -> c_int;
        rdma_set_option(*mut Id, c_int, c_int, *const c_int, usize) -> c_int;
        rdma_bind_addr(*mut Id, *const c_void) -> c_int;
        rdma_listen(*mut Id, c_int) -> c_int;
        rdma_resolve_addr(*mut Id, *const c_void, *const c_void, c_int) -> c_int;
        rdma_resolve_route(*mut Id, c_int) -> c_int;
        rdma_connect(*mut Id, *mut ConnParam) -> c_int;
        rdma_accept(*mut Id, *mut ConnParam) -> c_int;
        rdma_reject(*mut Id, *const u8, u8) -> c_int;
        rdma_establish(*mut Id) -> c_int;
        rdma_init_qp_attr(*mut Id, *mut QpAttr, *mut c_int) -> c_int;
        rdma_get_cm_event(*mut EventChannel, *mut *mut IdEvent) -> c_int;
        rdma_ack_cm_event(*mut IdEvent) -> c_int;
    }
}

pub(super) fn functions() -> Result<&'static Functions> {
    static LOADED: LazyLock<Result<Functions, String>> = LazyLock::new(load);
    LOADED.as_ref().map_err(|reason| Error::unsupported(reason.as_str()))
}

/// Whether registered pages stay with the device after a fork, as they do since Linux 5.13. The library asks the kernel anew each time.
pub(crate) fn copies_on_fork() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: the call has no requirements.
        functions()
            .is_ok_and(|call| unsafe { (call.ibv_is_fork_initialized)() } == IBV_FORK_UNNEEDED)
    });
    *ANSWER
}

/// On older kernels, a fork would part this process from the rings that its device reads. This changes how all the process's
/// libraries register memory, so mere discovery does not call it.
pub(crate) fn guard_against_fork() {
    if let (false, Ok(call)) = (copies_on_fork(), functions()) {
        // SAFETY: the call has no requirements. It fails only if the program has registered memory itself.
        unsafe { (call.ibv_fork_init)() };
    }
}

/// For calls that return null and set errno.
pub(super) fn made<T>(pointer: *mut T) -> io::Result<*mut T> {
    if pointer.is_null() { Err(io::Error::last_os_error()) } else { Ok(pointer) }
}

/// For calls that return 0, or else an error number, or -1 and set errno.
pub(super) fn done(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}
