use std::ffi::{c_char, c_int};

use super::*;

structs! {
    Fid = fid { fclass: usize, context: Opaque, ops: Opaque }
    Provider = fi_provider {
        version: Version, fi_version: Version, context: [Opaque; 4], name: *const c_char,
        getinfo: *const (), fabric: *const (), cleanup: *const (),
    }

    Info = fi_info {
        next: *mut Info, caps: Flags, mode: u64, addr_format: AddressFormat, src_addrlen: usize,
        dest_addrlen: usize, src_addr: *mut u8, dest_addr: *mut u8, handle: Opaque,
        tx_attr: *mut TxAttr, rx_attr: *mut RxAttr, ep_attr: *mut EpAttr,
        domain_attr: *mut DomainAttr, fabric_attr: *mut FabricAttr, nic: Opaque,
    }
    TxAttr = fi_tx_attr {
        caps: Flags, mode: u64, op_flags: Flags, msg_order: Order, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    RxAttr = fi_rx_attr {
        caps: Flags, mode: u64, op_flags: Flags, msg_order: Order, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    EpAttr = fi_ep_attr {
        r#type: EpType, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: Opaque,
    }
    DomainAttr = fi_domain_attr {
        domain: Opaque, name: Opaque, threading: Threading, control_progress: Progress,
        data_progress: Progress, resource_mgmt: ResourceManagement, av_type: AvType,
        mr_mode: MrMode, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize,
        caps: Flags, mode: u64, auth_key: Opaque, auth_key_size: usize, max_err_data: usize,
        mr_cnt: usize, tclass: u32,
    }
    FabricAttr = fi_fabric_attr {
        fabric: Opaque, name: Opaque, prov_name: Opaque, prov_version: Version,
        api_version: Version,
    }

    AvAttr = fi_av_attr {
        r#type: AvType, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Opaque,
        map_addr: Opaque, flags: Flags,
    }
    MrAttr = fi_mr_attr {
        mr_iov: *const IoVec, iov_count: usize, access: Flags, offset: u64, requested_key: u64,
        context: Opaque, auth_key_size: usize, auth_key: Opaque, iface: u32, device: u64,
    }
    RawKeyQuery = fi_mr_raw_attr {
        flags: Flags, base_addr: *mut u64, raw_key: *mut u8, key_size: *mut usize,
    }
    RawKey = fi_mr_map_raw {
        flags: Flags, base_addr: u64, raw_key: *const u8, key_size: usize, key: *mut u64,
    }
    EqAttr = fi_eq_attr {
        size: usize, flags: Flags, wait_obj: WaitKind, signaling_vector: c_int, wait_set: Opaque,
    }
    CqAttr = fi_cq_attr {
        size: usize, flags: Flags, format: CqFormat, wait_obj: WaitKind, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Opaque,
    }
    CounterAttr = fi_cntr_attr {
        events: CounterEvents, wait_obj: WaitKind, wait_set: Opaque, flags: Flags,
    }
    AtomicAttr = fi_atomic_attr { count: usize, size: usize }

    CqEntry = fi_cq_tagged_entry {
        op_context: Opaque, flags: Flags, len: usize, buf: Opaque, data: u64, tag: u64,
    }
    CqError = fi_cq_err_entry {
        op_context: Opaque, flags: Flags, len: usize, buf: Opaque, data: u64, tag: u64,
        olen: usize, err: Code, prov_errno: Code, err_data: *mut u8, err_data_size: usize,
    }
    CmEntry = fi_eq_cm_entry { fid: Opaque, info: *mut Info }
    EqError = fi_eq_err_entry {
        fid: Opaque, context: Opaque, data: u64, err: Code, prov_errno: Code, err_data: *mut u8,
        err_data_size: usize,
    }

    IoVec = iovec { iov_base: *mut u8, iov_len: usize }
    Elements = fi_ioc { addr: *mut u8, count: usize }
    RemoteBytes = fi_rma_iov { addr: u64, len: usize, key: u64 }
    RemoteElements = fi_rma_ioc { addr: u64, count: usize, key: u64 }
    Msg = fi_msg {
        msg_iov: *const IoVec, desc: Opaque, iov_count: usize, addr: PeerIndex, context: Opaque,
        data: u64,
    }
    TaggedMsg = fi_msg_tagged {
        msg_iov: *const IoVec, desc: Opaque, iov_count: usize, addr: PeerIndex, tag: u64,
        ignore: u64, context: Opaque, data: u64,
    }
    RmaMsg = fi_msg_rma {
        msg_iov: *const IoVec, desc: Opaque, iov_count: usize, addr: PeerIndex,
        rma_iov: *const RemoteBytes, rma_iov_count: usize, context: Opaque, data: u64,
    }
    AtomicMsg = fi_msg_atomic {
        msg_iov: *const Elements, desc: Opaque, iov_count: usize, addr: PeerIndex,
        rma_iov: *const RemoteElements, rma_iov_count: usize, datatype: Datatype, op: Operation,
        context: Opaque, data: u64,
    }
}

/// `fi_domain_attr` as in 2.6. This much is always allocated, but only the start is ever read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LongDomainAttr {
    pub start: DomainAttr,
    pub max_ep_auth_key: usize,
    pub max_group_id: u32,
    pub max_cntr_value: u64,
    pub max_err_cntr_value: u64,
}

/// `fi_cq_err_entry` as callers of API 1.20 and later have it.
#[repr(C)]
pub struct LongCqError {
    pub start: CqError,
    pub src_addr: PeerIndex,
}

impl LongCqError {
    pub const SINCE: Version = Version::new(1, 20);
}

impl CqFormat {
    /// The size of an entry. Each format is the start of the tagged one.
    pub fn entry_size(self) -> Option<usize> {
        match self {
            Self::CQ_FORMAT_CONTEXT => Some(std::mem::offset_of!(CqEntry, flags)),
            Self::CQ_FORMAT_MSG => Some(std::mem::offset_of!(CqEntry, buf)),
            Self::CQ_FORMAT_DATA => Some(std::mem::offset_of!(CqEntry, tag)),
            Self::CQ_FORMAT_TAGGED => Some(size_of::<CqEntry>()),
            _ => None,
        }
    }
}

impl EpAttr {
    /// `FI_SHARED_CONTEXT`, in place of a number of contexts.
    pub const SHARED_CONTEXT: usize = usize::MAX;
}
