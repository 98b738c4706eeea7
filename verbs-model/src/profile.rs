//! What each vendor's driver allows.
//!
//! Paths that start with `hw/` are in `drivers/infiniband` of Linux 6.1, and those with `providers/` in rdma-core 65.
//! A value marked "firmware" is one that the driver asks the card for, so the profile has to assume it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    /// With no IPoIB, unless the profile gives its ports IP addresses.
    InfiniBand,
    Roce,
    Iwarp,
    /// Datagram pairs alone, with no connection manager and no routing header.
    Efa,
}

/// What a queue pair was asked to hold.
#[derive(Clone, Copy)]
pub(crate) struct PairSize {
    pub sends: usize,
    pub receives: usize,
    pub inline: usize,
}

/// One make of card, on one kind of network.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Such as `mlx5-ib`.
    pub name: &'static str,
    /// Its two devices' names.
    pub devices: [&'static str; 2],
    pub(crate) network: Network,
    pub(crate) has_ip: bool,
    pub(crate) vendor: u32,
    pub(crate) mtus: [usize; 2],
    pub(crate) max_message: u32,
    pub(crate) max_inline: usize,
    pub(crate) max_requests: usize,
    pub(crate) max_completions: usize,
    pub(crate) max_reads: u8,
    pub(crate) first_pair_number: u32,
    /// The bits of a datagram's source pair that reach the program.
    pub(crate) source_pair_mask: u32,
    pub(crate) needs_every_send_signalled: bool,
    /// Whether a pair's failure flushes the unsignalled sends that had succeeded, too.
    pub(crate) flushes_finished_sends: bool,
    /// Whether a pair that has failed refuses posts, and does not flush them.
    pub(crate) refuses_posts_after_failure: bool,
    /// The bytes that a completion queue of so many entries locks, and those that a pair does.
    pub(crate) queue_bytes: fn(usize) -> usize,
    pub(crate) pair_bytes: fn(PairSize) -> usize,
}

/// ConnectX.
const MLX5_IB: Profile = Profile {
    name: "mlx5-ib",
    devices: ["mlx5_0", "mlx5_1"],
    network: Network::InfiniBand,
    has_ip: false,
    // Firmware, as are the sizes: `mlx5_ib_query_device` in hw/mlx5/main.c.
    vendor: 0x02c9,
    mtus: [4096, 2048],
    max_message: 1 << 30,
    // A request of 512 bytes (firmware), less `_sq_overhead` in providers/mlx5/verbs.c and a length.
    max_inline: 512 - 192 - 4,
    max_requests: 32768,
    max_completions: (1 << 22) - 1,
    max_reads: 16,
    first_pair_number: 0x100,
    source_pair_mask: 0xff_ffff,
    needs_every_send_signalled: false,
    // The card makes the flush's completions itself: `mlx5_parse_cqe` in providers/mlx5/cq.c only reads them.
    flushes_finished_sends: false,
    refuses_posts_after_failure: false,
    // `create_cq`, `mlx5_calc_sq_size` and `mlx5_calc_rq_size` in providers/mlx5/verbs.c.
    queue_bytes: |entries| (entries + 1).next_power_of_two() * 64,
    pair_bytes: |PairSize { sends, receives, inline }| {
        let request = (192 + (4 + inline).next_multiple_of(16)).next_multiple_of(64);
        (sends * request).next_power_of_two() + receives.next_power_of_two() * 16
    },
};

const MLX5_IPOIB: Profile = Profile { name: "mlx5-ipoib", has_ip: true, ..MLX5_IB };

const MLX5_ROCE: Profile =
    Profile { name: "mlx5-roce", network: Network::Roce, mtus: [4096, 1024], ..MLX5_IPOIB };

/// Intel's E810.
const IRDMA_ROCE: Profile = Profile {
    name: "irdma-roce",
    devices: ["irdma0", "irdma1"],
    vendor: 0x8086,
    // hw/irdma/user.h, defs.h and icrdma_hw.h.
    max_message: i32::MAX as u32,
    max_inline: 101,
    max_requests: (32768 - 258) / 8,
    max_completions: (1 << 20) - 2,
    max_reads: 127,
    // `irdma_uk_cq_poll_cmpl` in providers/irdma/uk.c flushes from the ring's tail, which only completions move.
    flushes_finished_sends: true,
    // `get_cq_size` in providers/irdma/uverbs.c, and `irdma_get_wqe_shift` and `irdma_get_sqdepth` in uk.c.
    queue_bytes: |entries| (entries + 1) * 2 * 32,
    pair_bytes: |PairSize { sends, receives, inline }| {
        let quanta = [8, 39].into_iter().filter(|most| inline > *most).count();
        ((sends << quanta) + 258).next_power_of_two() * 32 + (receives + 1).next_power_of_two() * 32
    },
    ..MLX5_ROCE
};

const IRDMA_IWARP: Profile = Profile { name: "irdma-iwarp", network: Network::Iwarp, ..IRDMA_ROCE };

/// Broadcom's NetXtreme-E.
const BNXT_RE: Profile = Profile {
    name: "bnxt_re",
    devices: ["bnxt_re0", "bnxt_re1"],
    vendor: 0x14e4,
    // `bnxt_re_query_port` in hw/bnxt_re/ib_verbs.c.
    max_message: 1 << 30,
    // Six segments of 16 bytes: `bnxt_re_get_sq_slots` in providers/bnxt_re/verbs.c.
    max_inline: 96,
    // A 16-bit number (firmware) less the reserve, and a cap: `bnxt_qplib_get_dev_attr` in hw/bnxt_re/qplib_sp.c.
    max_requests: 65535 - 130,
    max_reads: 126,
    // Firmware.
    max_completions: 1 << 20,
    // `bnxt_re_fill_ud_cqe` in providers/bnxt_re/verbs.c masks the top byte with its shift. These numbers show that.
    first_pair_number: 0x1_0000,
    source_pair_mask: 0x18_ffff,
    // `bnxt_re_poll_flush_wcs`, `bnxt_re_create_cq`, `bnxt_re_get_sqmem_size` and its kin, in the same file.
    flushes_finished_sends: true,
    queue_bytes: |entries| (2 * entries + 1).next_power_of_two() * 32,
    pair_bytes: |PairSize { sends, receives, .. }| {
        ((sends + 129).next_power_of_two() * (128 + 16)).next_multiple_of(4096)
            + ((receives + 1).next_power_of_two() * 128).next_multiple_of(4096)
    },
    ..MLX5_ROCE
};

/// Chelsio's T5 and T6.
const CXGB4: Profile = Profile {
    name: "cxgb4",
    devices: ["cxgb4_0", "cxgb4_1"],
    network: Network::Iwarp,
    vendor: 0x1425,
    // `c4iw_query_port` in hw/cxgb4/provider.c, `T4_MAX_SEND_INLINE` in t4.h, `c4iw_alloc` in device.c, and cm.c.
    max_message: u32::MAX,
    max_inline: 280,
    max_requests: 8189,
    max_completions: 65518,
    max_reads: 32,
    // `c4iw_flush_sq` in providers/cxgb4/cq.c, and `c4iw_post_send` in qp.c.
    flushes_finished_sends: true,
    refuses_posts_after_failure: true,
    // The kernel makes the rings: `create_cq` in hw/cxgb4/cq.c, and `create_qp` in qp.c.
    queue_bytes: |_| 0,
    pair_bytes: |_| 0,
    ..MLX5_ROCE
};

/// Amazon's Elastic Fabric Adapter.
const EFA: Profile = Profile {
    name: "efa",
    devices: ["efa_0", "efa_1"],
    network: Network::Efa,
    has_ip: false,
    vendor: 0x1d0f,
    // Firmware: `efa_query_port` and `efa_query_device` in hw/efa/efa_verbs.c.
    mtus: [4096, 4096],
    max_message: 8928,
    max_requests: 512,
    max_completions: 32768,
    max_reads: 0,
    // `EFA_IO_TX_DESC_INLINE_MAX_SIZE` in providers/efa/efa_io_defs.h.
    max_inline: 32,
    first_pair_number: 1,
    source_pair_mask: 0xffff,
    // `efa_post_send_validate` in providers/efa/verbs.c.
    needs_every_send_signalled: true,
    flushes_finished_sends: false,
    refuses_posts_after_failure: true,
    // The kernel makes the rings: `efa_create_cq` and `efa_create_qp` in hw/efa/efa_verbs.c.
    queue_bytes: |_| 0,
    pair_bytes: |_| 0,
};

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] =
        &[MLX5_IB, MLX5_IPOIB, MLX5_ROCE, IRDMA_ROCE, IRDMA_IWARP, BNXT_RE, CXGB4, EFA];

    /// The one of this name, in any letter case.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|profile| profile.name.eq_ignore_ascii_case(name))
    }
}
