//! libibverbs.

use std::ffi::{c_int, c_uint, c_void};
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{env, fs, ptr, slice};

use super::{File, ask, boxed, code, profile, status};
use crate::Model;
use crate::abi::*;
use crate::call::{AddressHandle, Call, Handle, Ring};
use crate::host::{Card, PARTITIONS};
use crate::profile::Network;

#[repr(C)]
pub(super) struct Device {
    public: DeviceName,
    card: Card,
}

/// The device list, which ends with a null.
pub(super) fn devices() -> &'static [*mut Device; 3] {
    struct List([*mut Device; 3]);
    // SAFETY: the devices never change.
    unsafe impl Sync for List {}
    // SAFETY: as above.
    unsafe impl Send for List {}
    static LIST: LazyLock<List> = LazyLock::new(|| {
        let transport_type = match profile().network {
            Network::InfiniBand | Network::Roce => IBV_TRANSPORT_IB,
            Network::Iwarp => IBV_TRANSPORT_IWARP,
            Network::Efa => IBV_TRANSPORT_UNSPECIFIED,
        };
        let [first, second] = Card::BOTH.map(|card| {
            let mut public = DeviceName { transport_type, ..Default::default() };
            public
                .name
                .iter_mut()
                .zip(profile().devices[card.0].bytes())
                .for_each(|(to, byte)| *to = byte as _);
            boxed(Ok(Device { public, card }))
        });
        List([first, second, ptr::null_mut()])
    });
    &LIST.0
}

/// An open device. It serves as its own protection domain.
#[repr(C)]
struct Open {
    public: Context,
    card: Card,
    file: File,
}

#[repr(C)]
struct Channel {
    public: CompChannel,
    file: File,
}

struct Queue {
    ring: Box<Ring>,
    slots: *mut [WorkCompletion],
    handle: Handle,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *const *mut Device {
    *count = Card::BOTH.len() as c_int;
    devices().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: *const c_void) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: &Device) -> *mut Open {
    boxed(File::open().map(|file| {
        let public = Context {
            poll_cq: Some(poll_cq),
            req_notify_cq: Some(req_notify_cq),
            post_send: Some(post_send),
            post_recv: Some(post_recv),
            async_fd: file.socket.as_raw_fd(),
            ..Default::default()
        };
        Open { public, card: device.card, file }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(_: Box<Open>) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(_: &Open, out: &mut DeviceAttr) -> c_int {
    let (profile, reads) = (profile(), profile().max_reads.into());
    (out.vendor_id, out.phys_port_cnt, out.max_mr_size, out.max_qp) =
        (profile.vendor, 1, u64::MAX, 65536);
    (out.max_qp_wr, out.max_cqe) = (profile.max_requests as _, profile.max_completions as _);
    (out.max_qp_rd_atom, out.max_qp_init_rd_atom) = (reads, reads);
    0
}

fn partitions() -> &'static [u16] {
    match profile().network {
        Network::InfiniBand => &PARTITIONS,
        Network::Roce | Network::Efa => &[0xffff],
        Network::Iwarp => &[],
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(open: &Open, number: u8, out: &mut PortAttr) -> c_int {
    (out.state, out.max_msg_sz) = (IBV_PORT_ACTIVE, profile().max_message);
    (out.active_mtu, out.pkey_tbl_len) =
        ((profile().mtus[open.card.0] / 128).ilog2(), partitions().len() as u16);
    out.link_layer = match profile().network {
        Network::Efa => 0,
        Network::InfiniBand => 1,
        Network::Roce | Network::Iwarp => IBV_LINK_LAYER_ETHERNET,
    };
    if number == 1 { 0 } else { libc::EINVAL }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(_: &Open, _: u8, index: c_int, out: &mut u16) -> c_int {
    status(partitions().get(index as usize).map(|key| *out = key.to_be()).ok_or(libc::EINVAL))
}

/// On RoCE each address has an entry for each version, and the link-local one comes first.
#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    open: &Open,
    table: *mut GidEntry,
    room: usize,
    _: u32,
    _: usize,
) -> isize {
    let (gid, local) =
        (open.card.gid(profile()), Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).octets());
    let entries = match profile().network {
        Network::Roce => &[(local, 1), (local, 2), (gid, 1), (gid, 2)][..],
        _ => &[(gid, 0)],
    };
    for ((gid_index, &(gid, gid_type)), out) in
        (0..).zip(entries).zip(slice::from_raw_parts_mut(table, room))
    {
        *out = GidEntry { gid, gid_index, port_num: 1, gid_type, ..Default::default() };
    }
    entries.len() as isize
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    env::var_os(Model::OLD_KERNEL)
        .map_or(0, |witness| fs::write(witness, "").map_or(libc::EIO, |()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    if env::var_os(Model::OLD_KERNEL).is_some() { 0 } else { IBV_FORK_UNNEEDED }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(_: &Open, _: *mut AsyncEvent) -> c_int {
    status::<()>(Err(libc::EAGAIN))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(_: *mut AsyncEvent) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(open: *mut Open) -> *mut Open {
    open
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(_: *mut Open) -> c_int {
    0
}

/// Its keys are its handle.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    open: &Open,
    start: *const u8,
    len: usize,
    known_as: u64,
    access: c_uint,
) -> *mut Mr {
    let key = ask(Call::Register {
        file: open.file.handle,
        start: start.expose_provenance(),
        len,
        known_as,
        access,
    });
    boxed(key.map(|key| Mr { lkey: key as u32, rkey: key as u32, ..Default::default() }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(region: Box<Mr>) -> c_int {
    code(ask(Call::Deregister(region.lkey as Handle)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(_: &Open) -> *mut Channel {
    let public = |file: &File| CompChannel { fd: file.socket.as_raw_fd(), ..Default::default() };
    boxed(File::open().map(|file| Channel { public: public(&file), file }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(_: Box<Channel>) -> c_int {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    open: &Open,
    entries: c_int,
    _: *mut c_void,
    channel: &Channel,
    _: c_int,
) -> *mut Queue {
    let (ring, entries) = (Box::<Ring>::default(), entries as usize);
    // Zeroed by the system, so that a long queue costs only the pages that it uses.
    let slots = Box::into_raw(Box::new_zeroed_slice(entries).assume_init());
    let handle = ask(Call::CreateQueue {
        file: open.file.handle,
        entries,
        ring: ptr::from_ref(&*ring).expose_provenance(),
        slots: slots.expose_provenance(),
        channel: channel.file.handle,
    });
    boxed(
        handle
            .map(|handle| Queue { ring, slots, handle })
            .inspect_err(|_| drop(Box::from_raw(slots))),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(queue: Box<Queue>) -> c_int {
    code(ask(Call::DestroyQueue(queue.handle)).map(|_| Box::from_raw(queue.slots)))
}

unsafe extern "C" fn poll_cq(queue: *mut c_void, room: c_int, out: *mut WorkCompletion) -> c_int {
    let Queue { ring, slots, .. } = &*queue.cast();
    let first = ring.consumed.load(Acquire);
    // The machine's write is not atomic, so the count is believed only once it stands still.
    let produced = std::iter::repeat_with(|| [0; 2].map(|_| ring.produced.load(Acquire)))
        .find_map(|[once, again]| (once == again).then_some(once))
        .unwrap_or(first);
    let count = produced.saturating_sub(first).min(room as u64) as usize;
    for offset in 0..count {
        let slot = slots.cast::<WorkCompletion>().add((first as usize + offset) % slots.len());
        out.add(offset).write(slot.read_volatile());
    }
    ring.consumed.store(first + count as u64, Release);
    count as c_int
}

unsafe extern "C" fn req_notify_cq(queue: *mut c_void, _: c_int) -> c_int {
    code(ask(Call::Notify((*queue.cast::<Queue>()).handle)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(channel: &Channel, _: *mut c_void, _: *mut c_void) -> c_int {
    status(channel.file.take_byte())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(_: *mut c_void, _: c_uint) {}

/// Its number is its handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(open: &Open, attributes: *mut QpInitAttr) -> *mut Qp {
    if let Some(most) = env::var(Model::LOWERED_INLINE).ok().and_then(|most| most.parse().ok()) {
        (*attributes).max_inline_data = (*attributes).max_inline_data.min(most);
    }
    let (queue, attributes) =
        ((*(*attributes).send_cq.cast::<Queue>()).handle, attributes.expose_provenance());
    let number =
        ask(Call::CreatePair { file: open.file.handle, card: open.card, queue, attributes });
    boxed(number.map(|number| Qp { qp_num: number as u32, ..Default::default() }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(pair: &Qp, attributes: *mut QpAttr, mask: c_int) -> c_int {
    code(ask(Call::ModifyPair {
        pair: pair.qp_num as Handle,
        attributes: attributes.expose_provenance(),
        mask,
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(pair: Box<Qp>) -> c_int {
    code(ask(Call::DestroyPair(pair.qp_num as Handle)))
}

unsafe extern "C" fn post_send(
    pair: *mut Qp,
    first: *mut SendRequest,
    _: *mut *mut SendRequest,
) -> c_int {
    code(ask(Call::PostSends { pair: (*pair).qp_num as Handle, first: first.expose_provenance() }))
}

unsafe extern "C" fn post_recv(
    pair: *mut Qp,
    first: *mut RecvRequest,
    _: *mut *mut RecvRequest,
) -> c_int {
    code(ask(Call::PostReceives {
        pair: (*pair).qp_num as Handle,
        first: first.expose_provenance(),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    _: &Open,
    port_num: u8,
    done: &WorkCompletion,
    header: &[u8; 40],
    out: &mut AhAttr,
) -> c_int {
    *out = AhAttr { dlid: done.slid, port_num, ..Default::default() };
    if done.wc_flags & IBV_WC_GRH != 0 {
        out.is_global = 1;
        out.dgid.copy_from_slice(&header[8..24]);
    }
    0
}

/// `ib_create_ah` in the kernel demands a GID of every path but InfiniBand's.
#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(_: &Open, path: &AhAttr) -> *mut AddressHandle {
    let is_whole =
        path.port_num == 1 && (path.is_global == 1 || profile().network == Network::InfiniBand);
    boxed(if is_whole { Ok(*path) } else { Err(libc::EINVAL) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(_: Box<AddressHandle>) -> c_int {
    0
}
