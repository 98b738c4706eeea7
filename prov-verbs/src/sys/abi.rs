//! The structures and constants of `infiniband/verbs.h` and `rdma/rdma_cma.h` that are used here.
//!
//! A structure marked `prefix` is made by the library, and only its first fields are declared.
//! A field with `as` has that path in C; one whose name starts with `_` is only padding.

use std::ffi::{c_char, c_int, c_void};

macro_rules! structures {
    ($($(#[$attribute:meta])* $name:ident = $c:literal $($prefix:ident)? { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(#[repr(C)]
        #[derive(Clone, Copy)]
        $(#[$attribute])*
        pub(crate) struct $name { $(pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        })*

        /// C expressions, each with the value that these declarations give it.
        #[cfg(all(test, feature = "guest-tests"))]
        pub(super) fn layouts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(if concat!($(stringify!($prefix))?).is_empty() {
                facts.push((format!("sizeof(struct {})", $c), size_of::<$name>()));
            }
            $(if !stringify!($field).starts_with('_') {
                let path = [$($path,)? stringify!($field)][0];
                facts.push((format!("offsetof(struct {}, {path})", $c), std::mem::offset_of!($name, $field)));
                facts.push((format!("sizeof(((struct {} *)0)->{path})", $c), size_of::<$type>()));
            })*)*
            facts
        }
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $type = $value;)*

        #[cfg(all(test, feature = "guest-tests"))]
        pub(super) const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name as usize)),*];
    };
}

type Opaque = *mut c_void;
pub(super) type Poll =
    Option<unsafe extern "C" fn(*mut c_void, c_int, *mut WorkCompletion) -> c_int>;
pub(super) type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

structures! {
    DeviceName = "ibv_device" prefix {
        _ops: [Opaque; 2],
        _node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    Context = "ibv_context" prefix {
        _device_and_ops: [Opaque; 12],
        poll_cq as "ops.poll_cq": Poll,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut c_void, c_int) -> c_int>,
        _srq_and_qp_ops: [Opaque; 12],
        post_send as "ops.post_send": Post<Qp, SendRequest>,
        post_recv as "ops.post_recv": Post<Qp, RecvRequest>,
        _other_ops: [Opaque; 5],
        _cmd_fd: c_int,
        async_fd: c_int,
    }
    DeviceAttr = "ibv_device_attr" {
        _identity: [u64; 10],
        max_mr_size: u64,
        _page_sizes: u64,
        vendor_id: u32,
        _model: [u32; 2],
        max_qp: c_int,
        max_qp_wr: c_int,
        _sges: [c_int; 4],
        max_cqe: c_int,
        _counts: [c_int; 2],
        max_qp_rd_atom: c_int,
        _atoms: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _rare: [c_int; 16],
        _pkeys_and_delay: [u8; 3],
        phys_port_cnt: u8,
    }
    PortAttr = "ibv_port_attr" prefix {
        state: u32,
        _max_mtu: u32,
        active_mtu: u32,
        _gids_and_flags: [u32; 2],
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        _lids: [u16; 2],
        _widths: [u8; 8],
        link_layer: u8,
        // Room for the fields that newer libraries fill.
        _rest: [u8; 81],
    }
    GidEntry = "ibv_gid_entry" {
        _aligned: [u64; 0],
        gid: [u8; 16],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        _interface: u32,
    }
    AsyncEvent = "ibv_async_event" {
        element: Opaque,
        event_type: u32,
    }
    WorkCompletion = "ibv_wc" {
        wr_id: u64,
        status: u32,
        _opcode_and_vendor_err: [u32; 2],
        byte_len: u32,
        _imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _pkey_index: u16,
        slid: u16,
        _path: [u8; 2],
    }
    Mr = "ibv_mr" prefix {
        _owners: [Opaque; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }
    CompChannel = "ibv_comp_channel" prefix {
        _context: Opaque,
        fd: c_int,
    }
    #[derive(PartialEq, Eq, Hash)]
    AhAttr = "ibv_ah_attr" {
        _aligned: [u64; 0],
        dgid as "grh.dgid": [u8; 16],
        flow_label as "grh.flow_label": u32,
        _route: [u8; 4],
        dlid: u16,
        _path: [u8; 3],
        is_global: u8,
        port_num: u8,
        _end: u8,
    }
    QpInitAttr = "ibv_qp_init_attr" {
        _context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        _srq: Opaque,
        max_send_wr as "cap.max_send_wr": u32,
        max_recv_wr as "cap.max_recv_wr": u32,
        max_send_sge as "cap.max_send_sge": u32,
        max_recv_sge as "cap.max_recv_sge": u32,
        max_inline_data as "cap.max_inline_data": u32,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    QpAttr = "ibv_qp_attr" {
        qp_state: u32,
        _path: [u32; 3],
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        _cap: [u32; 5],
        ah_attr: AhAttr,
        _alternate_path: AhAttr,
        pkey_index: u16,
        _alternate_pkey_and_draining: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        _rate_limit: u32,
    }
    Qp = "ibv_qp" prefix {
        _owners: [Opaque; 6],
        _handle: u32,
        qp_num: u32,
    }
    Sge = "ibv_sge" {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    SendRequest = "ibv_send_wr" {
        wr_id: u64,
        next: *mut SendRequest,
        sg_list: *mut Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        _imm_data: u32,
        // For a datagram, the next two hold `wr.ud.ah` and `wr.ud.remote_qpn`.
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        remote_qkey as "wr.ud.remote_qkey": u32,
        _rest: [u64; 9],
    }
    RecvRequest = "ibv_recv_wr" {
        wr_id: u64,
        next: *mut RecvRequest,
        sg_list: *mut Sge,
        num_sge: c_int,
    }
    EventChannel = "rdma_event_channel" {
        fd: c_int,
    }
    Id = "rdma_cm_id" prefix {
        verbs: *mut *mut DeviceName,
        _channel: Opaque,
        context: Opaque,
        _qp: Opaque,
        source as "route.addr.src_storage": libc::sockaddr_storage,
        _route: [u64; 23],
        ps: u32,
        port_num: u8,
    }
    GidAddress = "sockaddr_ib" {
        sib_family: u16,
        sib_pkey: u16,
        _flow: u32,
        sib_addr: [u8; 16],
        sib_sid: u64,
        sib_sid_mask: u64,
        _scope: u64,
    }
    ConnParam = "rdma_conn_param" {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        _flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        _srq: u8,
        qp_num: u32,
    }
    IdEvent = "rdma_cm_event" {
        id: *mut Id,
        _listen_id: Opaque,
        event: u32,
        status: c_int,
        // Connection and datagram events start alike.
        private_data as "param.conn.private_data": *const u8,
        private_data_len as "param.ud.private_data_len": u8,
        ah_attr as "param.ud.ah_attr": AhAttr,
        qp_num as "param.ud.qp_num": u32,
        qkey as "param.ud.qkey": u32,
    }
}

constants! {
    IBV_TRANSPORT_IB: c_int = 0;
    IBV_TRANSPORT_IWARP: c_int = 1;
    IBV_TRANSPORT_UNSPECIFIED: c_int = 4;
    IBV_PORT_ACTIVE: u32 = 4;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_GID_TYPE_ROCE_V2: u32 = 2;
    IBV_FORK_UNNEEDED: c_int = 2;
    IBV_EVENT_CQ_ERR: u32 = 0;
    IBV_EVENT_QP_FATAL: u32 = 1;
    IBV_EVENT_QP_REQ_ERR: u32 = 2;
    IBV_EVENT_DEVICE_FATAL: u32 = 8;
    IBV_EVENT_PORT_ERR: u32 = 10;
    IBV_EVENT_GID_CHANGE: u32 = 18;
    IBV_WC_WR_FLUSH_ERR: u32 = 5;
    IBV_WC_BAD_RESP_ERR: u32 = 7;
    IBV_WC_REM_ACCESS_ERR: u32 = 10;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
    IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    IBV_WC_RESP_TIMEOUT_ERR: u32 = 20;
    IBV_WC_TM_RNDV_INCOMPLETE: u32 = 23;
    IBV_WC_GRH: u32 = 1;
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 2;
    IBV_ACCESS_REMOTE_READ: u32 = 4;
    IBV_QPT_RC: u32 = 2;
    IBV_QPT_UD: u32 = 4;
    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;
    IBV_QPS_ERR: u32 = 6;
    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_QKEY: c_int = 1 << 6;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_WR_RDMA_WRITE: u32 = 0;
    IBV_WR_SEND: u32 = 2;
    IBV_WR_RDMA_READ: u32 = 4;
    IBV_SEND_SIGNALED: u32 = 2;
    IBV_SEND_INLINE: u32 = 8;
    AF_IB: u16 = 27;
    RDMA_PS_TCP: u32 = 0x106;
    RDMA_PS_UDP: u32 = 0x111;
    RDMA_UDP_QKEY: u32 = 0x0123_4567;
    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_REUSEADDR: c_int = 1;
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_ROUTE_ERROR: u32 = 3;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
    RDMA_CM_EVENT_CONNECT_ERROR: u32 = 6;
    RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
    RDMA_CM_EVENT_REJECTED: u32 = 8;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
    RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
    RDMA_CM_EVENT_DEVICE_REMOVAL: u32 = 11;
}
