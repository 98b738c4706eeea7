//! Fits an offer's attributes to a caller's hints.

use std::sync::LazyLock;

use selvedge::{Capabilities, EndpointType, Hints, Info};
use selvedge_engine::auto::AUTO;

use super::capabilities::{self, ORDER_IN_FRAMES};
use super::{Description, Lack};
use crate::abi::{
    DomainAttr, EpAttr, EpType, FabricAttr, Flags, MrMode, Progress, ResourceManagement, RxAttr,
    Threading, TxAttr, Version,
};
use crate::settings;

pub const IOV_LIMIT: usize = 16;
/// Programs size their own tables by the depth, so it is this unless they ask for more.
const USUAL_DEPTH: usize = 1024;
const MAX_DEPTH: usize = selvedge::EndpointOptions::DEFAULT_PEER_DEPTH;
/// For objects that only memory and file descriptors limit.
const MANY: usize = 1 << 20;
/// One field of 64 bits, as libfabric writes it.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
const PROVIDER_SPECIFIC: u32 = 1 << 31;

const TYPES: [(EpType, EndpointType); 3] = [
    (EpType::EP_RDM, EndpointType::Rdm),
    (EpType::EP_MSG, EndpointType::Msg),
    (EpType::EP_DGRAM, EndpointType::Dgram),
];

pub fn endpoint_type(wanted: EpType) -> Option<EndpointType> {
    TYPES.into_iter().find(|(known, _)| *known == wanted).map(|(_, kind)| kind)
}

/// Whether a device here can serve regions.
pub fn is_served_by_device(offer: &Info) -> bool {
    static HAS_VERBS: LazyLock<bool> =
        LazyLock::new(|| selvedge::discover(&Hints::new().provider("verbs")).best().is_ok());
    offer.provider == "verbs"
        || offer.provider == AUTO
            && offer.capabilities.contains(Capabilities::REMOTE_COMM)
            && *HAS_VERBS
}

/// Whether a device's key rides in the upper half of libfabric's. All hosts must agree, whatever devices they have.
pub fn has_device_keys(offer: &Info, mr_mode: MrMode) -> bool {
    offer.provider == "verbs"
        || offer.provider == AUTO && mr_mode.intersects(MrMode::PROV_KEY | MrMode::BASIC)
}

/// Each transport has its own, so that Open MPI does not spread its ranks over several.
fn protocol(offer: &Info) -> u32 {
    PROVIDER_SPECIFIC
        | offer
            .provider
            .bytes()
            .fold(0, |sum: u32, byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
}

fn or<T: Default + PartialEq>(hint: T, usual: T) -> T {
    if hint == T::default() { usual } else { hint }
}

/// No mode is needed, but some are kept where the caller allows them. A device serves only whole
/// mappings, by address and under its own keys. Elsewhere our keys spare connected endpoints'
/// domains, which share one set, from clashing.
fn region_mode(offer: &Info, allowed: MrMode, version: Version) -> MrMode {
    match allowed {
        MrMode::BASIC => MrMode::BASIC,
        _ if allowed == MrMode::SCALABLE || version < Version::new(1, 5) => MrMode::SCALABLE,
        // Open MPI opens a domain under one mode and uses it under another, so offsets must mean the same in both.
        _ if offer.provider == AUTO => allowed & (MrMode::ALLOCATED | MrMode::PROV_KEY),
        _ if is_served_by_device(offer) => {
            allowed & (MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY)
        }
        _ => allowed & MrMode::PROV_KEY,
    }
}

fn transmit(offer: &Info, hint: &TxAttr, caps: Flags) -> TxAttr {
    let mut msg_order = capabilities::order(offer);
    // Promising these would keep the device from serving regions.
    if is_served_by_device(offer) && !hint.msg_order.intersects(ORDER_IN_FRAMES) {
        msg_order -= ORDER_IN_FRAMES;
    }
    TxAttr {
        caps: caps & capabilities::TRANSMIT,
        op_flags: hint.op_flags,
        msg_order,
        inject_size: offer.limits.max_inject,
        size: hint.size.clamp(USUAL_DEPTH, MAX_DEPTH),
        iov_limit: IOV_LIMIT,
        // The one limit covers atomics too, which take a single range.
        rma_iov_limit: match caps & (Flags::RMA | Flags::ATOMIC) {
            Flags::RMA => IOV_LIMIT,
            both => (!both.is_empty()).into(),
        },
        ..Default::default()
    }
}

fn endpoint(offer: &Info, hint: &EpAttr, tx: &TxAttr) -> EpAttr {
    let limits = offer.limits;
    let ordered =
        if tx.msg_order.contains(ORDER_IN_FRAMES) { limits.max_message } else { limits.max_atomic };
    EpAttr {
        r#type: TYPES
            .into_iter()
            .find(|(_, kind)| *kind == offer.endpoint_type)
            .unzip()
            .0
            .unwrap_or_default(),
        protocol: or(settings::alias().map_or(0, |_| hint.protocol), protocol(offer)),
        protocol_version: 1,
        max_msg_size: limits.max_message,
        max_order_raw_size: ordered,
        max_order_war_size: limits.max_atomic,
        max_order_waw_size: ordered,
        mem_tag_format: or(hint.mem_tag_format, ANY_TAG_FORMAT),
        tx_ctx_cnt: if hint.tx_ctx_cnt == EpAttr::SHARED_CONTEXT { hint.tx_ctx_cnt } else { 1 },
        rx_ctx_cnt: if hint.rx_ctx_cnt == EpAttr::SHARED_CONTEXT
            && offer.endpoint_type == EndpointType::Msg
        {
            hint.rx_ctx_cnt
        } else {
            1
        },
        ..Default::default()
    }
}

fn domain(offer: &Info, hint: &DomainAttr, caps: Flags, version: Version) -> DomainAttr {
    let mr_mode = region_mode(offer, hint.mr_mode, version);
    let has_half_keys =
        has_device_keys(offer, mr_mode) && !mr_mode.intersects(MrMode::PROV_KEY | MrMode::BASIC);
    DomainAttr {
        domain: hint.domain,
        threading: or(hint.threading, Threading::THREAD_SAFE),
        control_progress: or(hint.control_progress, Progress::PROGRESS_MANUAL),
        data_progress: or(hint.data_progress, Progress::PROGRESS_MANUAL),
        resource_mgmt: or(hint.resource_mgmt, ResourceManagement::RM_ENABLED),
        av_type: hint.av_type,
        mr_mode,
        mr_key_size: if has_half_keys { size_of::<u32>() } else { size_of::<u64>() },
        cq_data_size: size_of::<u64>(),
        cq_cnt: MANY,
        ep_cnt: MANY,
        tx_ctx_cnt: MANY,
        rx_ctx_cnt: MANY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        max_ep_stx_ctx: MANY,
        max_ep_srx_ctx: if offer.endpoint_type == EndpointType::Msg { MANY } else { 0 },
        cntr_cnt: MANY,
        mr_iov_limit: 1,
        caps: caps & (capabilities::DOMAIN | Flags::AV_USER_ID),
        max_err_data: offer.limits.max_private_data,
        mr_cnt: MANY,
        ..Default::default()
    }
}

/// The first thing that `hints` ask for and `found` lacks.
fn check(found: &Description, hints: &Description) -> Result<(), Lack> {
    macro_rules! at_least {
        ($($part:ident: $($size:ident)*;)*) => {$($(
            if hints.$part.$size > found.$part.$size {
                return Err(concat!("has too small a ", stringify!($size)));
            }
        )*)*};
    }
    at_least! {
        tx: inject_size size iov_limit rma_iov_limit;
        rx: size iov_limit;
        ep: protocol_version max_msg_size max_order_raw_size max_order_war_size max_order_waw_size
            tx_ctx_cnt rx_ctx_cnt auth_key_size;
        domain: mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx
            max_ep_stx_ctx max_ep_srx_ctx cntr_cnt mr_iov_limit auth_key_size mr_cnt;
    }
    let mut unsupported = Flags::COMMIT_COMPLETE | Flags::MULTICAST;
    unsupported
        .set(Flags::DELIVERY_COMPLETE | Flags::MATCH_COMPLETE, found.ep.r#type == EpType::EP_DGRAM);
    if hints.tx.op_flags.intersects(unsupported) {
        Err("lacks one of the op_flags")
    } else if !found.tx.msg_order.contains(hints.tx.msg_order | hints.rx.msg_order) {
        Err("lacks one of the orderings")
    } else if hints.tx.comp_order | hints.rx.comp_order != 0 {
        Err("promises no order of completions")
    } else if ![0, found.ep.protocol].contains(&hints.ep.protocol) {
        Err("speaks another protocol")
    } else {
        Ok(())
    }
}

/// Everything but names and addresses. The offer is taken to have the `granted` capabilities too.
pub fn negotiate(
    offer: &Info,
    hints: &Description,
    version: Version,
    granted: Flags,
) -> Result<Description, Lack> {
    if hints.ep.r#type != EpType::EP_UNSPEC
        && endpoint_type(hints.ep.r#type) != Some(offer.endpoint_type)
    {
        return Err("is of another endpoint type");
    }
    let (supported, asked) =
        (capabilities::supported(offer) | granted, hints.caps | hints.tx.caps | hints.rx.caps);
    if !supported.contains(asked | hints.domain.caps) {
        return Err("lacks one of the capabilities");
    }
    if asked.contains(Flags::SOURCE_ERR) && !asked.contains(Flags::SOURCE) {
        return Err("has FI_SOURCE_ERR only with FI_SOURCE");
    }
    let caps = capabilities::given(supported, asked) | hints.domain.caps & Flags::AV_USER_ID;
    let tx = transmit(
        offer,
        &TxAttr { msg_order: hints.tx.msg_order | hints.rx.msg_order, ..hints.tx },
        caps,
    );
    let rx = RxAttr {
        caps: caps & capabilities::RECEIVE,
        op_flags: hints.rx.op_flags,
        msg_order: tx.msg_order,
        size: hints.rx.size.clamp(USUAL_DEPTH, MAX_DEPTH),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    };
    let found = Description {
        caps,
        handle: hints.handle,
        tx,
        rx,
        ep: endpoint(offer, &hints.ep, &tx),
        domain: domain(offer, &hints.domain, caps, version),
        fabric: FabricAttr { fabric: hints.fabric.fabric, ..Default::default() },
        ..Default::default()
    };
    check(&found, hints).map(|()| found)
}
