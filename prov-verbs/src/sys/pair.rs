//! Queue pairs.

use std::sync::Arc;
use std::{io, ptr};

use selvedge_core::Result;
use selvedge_core::provider::OsContext;

use super::abi::*;
use super::library::{done, made};
use super::memlock::{Charge, explain};
use super::{Chain, CmId, Completions, Device, Receives};

/// Devices give no way to ask for their inline limit, so these are tried in turn.
const INLINE_SIZES: [u32; 4] = [220, 96, 64, 0];
/// 4.096 µs × 2^17 between retries: a silent peer is given up in under 4 s.
const ACK_TIMEOUT: u8 = 17;
/// Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRIES: u8 = 6;

pub(crate) struct QueuePair {
    pub number: u32,
    pub depth: usize,
    pub max_inline: u8,
    pair: *mut Qp,
    /// The driver's own functions.
    post_send: Post<Qp, SendRequest>,
    post_recv: Post<Qp, RecvRequest>,
    completions: Arc<Completions>,
    _charge: Option<Charge>,
}

// SAFETY: as for `Device`.
unsafe impl Send for QueuePair {}

impl QueuePair {
    fn new(
        completions: &Arc<Completions>,
        qp_type: u32,
        depth: usize,
        receives: usize,
    ) -> Result<Self> {
        let device = &completions.device;
        let depth = depth.min(device.limits.max_qp_wr as usize);
        let mut failure = io::Error::from_raw_os_error(libc::EINVAL);
        for max_inline_data in INLINE_SIZES {
            let mut attributes = QpInitAttr {
                send_cq: completions.queue,
                recv_cq: completions.queue,
                max_send_wr: depth as u32,
                max_recv_wr: receives as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
                qp_type,
                sq_sig_all: device.is_efa().into(),
                ..Default::default()
            };
            // SAFETY: the queues are alive, and the new pair keeps them so.
            match made(unsafe { (device.call.ibv_create_qp)(device.domain, &mut attributes) }) {
                Ok(pair) => {
                    // SAFETY: the pair was just made, and the context is open.
                    let (number, Context { post_send, post_recv, .. }) =
                        unsafe { ((*pair).qp_num, *device.context) };
                    // Some drivers lower it, and succeed.
                    let max_inline = max_inline_data.min(attributes.max_inline_data) as u8;
                    let completions = completions.clone();
                    return Ok(Self {
                        number,
                        depth,
                        max_inline,
                        pair,
                        post_send,
                        post_recv,
                        completions,
                        _charge: None,
                    });
                }
                Err(error) => failure = error,
            }
        }
        Err(explain(
            format_args!(
                "make a queue pair on {}, which allows {}",
                device.name, device.limits.max_qp
            ),
            &failure,
        ))
    }

    /// A reliable connected pair with room for so many sends and receives, not yet connected.
    pub fn reliable(completions: &Arc<Completions>, depth: usize, receives: usize) -> Result<Self> {
        Self::new(completions, IBV_QPT_RC, depth, receives)
    }

    /// The same for RDMA, out of that share of the locked memory.
    pub fn for_rdma(completions: &Arc<Completions>, depth: usize) -> Result<Self> {
        let charge = completions.device.charge_for_rdma(completions.device.ring_bytes());
        let charge = charge.ok_or_else(|| {
            explain("make a queue pair for RDMA", &io::Error::from_raw_os_error(libc::ENOMEM))
        })?;
        // It is never given a receive, but not every driver takes 0.
        let mut pair = Self::reliable(completions, depth, 1)?;
        pair._charge = Some(charge);
        Ok(pair)
    }

    /// A datagram pair, ready to use, with room for `depth` sends and `depth` receives.
    /// It takes its port and partition from `bound`. With none, they are the device's first.
    pub fn datagram(
        completions: &Arc<Completions>,
        bound: Option<&CmId>,
        depth: usize,
    ) -> Result<Self> {
        let pair = Self::new(
            completions,
            IBV_QPT_UD,
            depth,
            depth.min(completions.device.limits.max_qp_wr as usize),
        )?;
        let entering = |qp_state| QpAttr { qp_state, ..Default::default() };
        let first = (
            QpAttr { port_num: 1, ..entering(IBV_QPS_INIT) },
            IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
        );
        let (initial, mask) = bound.map_or(Ok(first), |id| id.pair_attributes(IBV_QPS_INIT))?;
        pair.modify(QpAttr { qkey: RDMA_UDP_QKEY, ..initial }, mask | IBV_QP_QKEY)?;
        pair.modify(entering(IBV_QPS_RTR), IBV_QP_STATE)?;
        pair.modify(entering(IBV_QPS_RTS), IBV_QP_STATE | IBV_QP_SQ_PSN)?;
        Ok(pair)
    }

    pub fn device(&self) -> &Device {
        &self.completions.device
    }

    fn modify(&self, mut attributes: QpAttr, mask: i32) -> Result<()> {
        // SAFETY: the pair is alive.
        done(unsafe { (self.device().call.ibv_modify_qp)(self.pair, &mut attributes, mask) })
            .os("change a queue pair's state")
    }

    /// Lets it take receives. `id` must know its port. On iWARP the connection manager does the rest.
    pub fn prepare(&self, id: &CmId, serves_reads: bool) -> Result<()> {
        let (attributes, mask) = id.pair_attributes(IBV_QPS_INIT)?;
        let qp_access_flags =
            IBV_ACCESS_REMOTE_WRITE | if serves_reads { IBV_ACCESS_REMOTE_READ } else { 0 };
        self.modify(QpAttr { qp_access_flags, ..attributes }, mask | IBV_QP_ACCESS_FLAGS)
    }

    /// Connects along the path that `id` negotiated. `other` names a further pair at that peer.
    pub fn connect(&self, id: &CmId, other: Option<u32>) -> Result<()> {
        // The first pair is never read through, and its only writes are empty probes.
        self.prepare(id, other.is_some())?;
        for state in [IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mask) = id.pair_attributes(state)?;
            (attributes.timeout, attributes.retry_cnt) = (ACK_TIMEOUT, RETRIES);
            // Before an accept these are still what the peer asked for.
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(self.device().read_depth());
            attributes.max_dest_rd_atomic =
                attributes.max_dest_rd_atomic.min(self.device().read_depth());
            if let Some(number) = other {
                (attributes.dest_qp_num, attributes.rq_psn, attributes.sq_psn) = (number, 0, 0);
            }
            self.modify(attributes, mask)?;
        }
        Ok(())
    }

    /// Stops all work. What was posted completes as failed.
    pub fn halt(&self) {
        let _ = self.modify(QpAttr { qp_state: IBV_QPS_ERR, ..Default::default() }, IBV_QP_STATE);
    }

    /// Posts a chain's requests in one call, and empties it.
    ///
    /// # Safety
    /// Its registered segments and its address handles are left to the device until they complete, or this pair is dropped.
    #[inline(always)]
    pub unsafe fn post(&self, chain: &mut Chain) -> Result<()> {
        // SAFETY: the pair is alive, and the caller vouches for what the requests point to.
        let code = chain.drain(|first| unsafe {
            self.post_send.map_or(libc::ENOSYS, |post| post(self.pair, first, &mut ptr::null_mut()))
        });
        if code == 0 { Ok(()) } else { refusal(code, "post a send") }
    }

    /// # Safety
    /// Each segment is left to the device until it completes, or this pair is dropped.
    pub unsafe fn post_receives(&self, receives: &mut Receives) -> Result<()> {
        // SAFETY: the pair is alive, and the caller vouches for the memory.
        let code = receives.drain(|first| unsafe {
            self.post_recv.map_or(libc::ENOSYS, |post| post(self.pair, first, &mut ptr::null_mut()))
        });
        if code == 0 { Ok(()) } else { refusal(code, "post a receive") }
    }
}

#[cold]
fn refusal(code: i32, action: &str) -> Result<()> {
    done(code).os(action)
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair is not used again.
        let errno = unsafe { (self.device().call.ibv_destroy_qp)(self.pair) };
        if errno != 0 {
            tracing::error!(errno, "could not destroy a queue pair");
        }
    }
}
