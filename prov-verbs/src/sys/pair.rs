//! Queue pairs, and the work that is posted to them.

use std::sync::Arc;
use std::{io, ptr};

use selvedge_core::Result;
use selvedge_core::provider::{OsContext, Span};

use super::AddressHandle;
use super::abi::*;
use super::library::{done, made};
use super::memlock::explain;
use super::{CmId, Completions, Device};

/// Devices give no way to ask for their inline limit, so these are tried in turn.
const INLINE_SIZES: [u32; 3] = [220, 64, 0];
/// 4.096 µs × 2^17 between retries: a silent peer is given up in under 4 s.
const ACK_TIMEOUT: u8 = 17;
/// Soft-RoCE takes 7 to mean for ever.
pub(super) const RETRIES: u8 = 6;

/// Registered bytes.
#[derive(Clone, Copy)]
pub(crate) struct Segment(Sge);

impl Segment {
    pub fn new(bytes: Span<'_>, key: u32) -> Self {
        Self(Sge {
            addr: bytes.as_ptr().expose_provenance() as u64,
            length: bytes.len() as u32,
            lkey: key,
        })
    }

    pub fn part(self, at: usize, len: usize) -> Self {
        Self(Sge { addr: self.0.addr + at as u64, length: len as u32, ..self.0 })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Send,
    Datagram { to: &'a AddressHandle, queue_pair: u32 },
    Read { address: u64, key: u32 },
    Write { address: u64, key: u32 },
}

pub(crate) struct Request<'a> {
    pub action: Action<'a>,
    pub bytes: Option<Segment>,
}

pub(crate) struct QueuePair {
    pub number: u32,
    pub depth: usize,

    max_inline: u32,
    pair: *mut Qp,
    /// Room for a batch, kept from one post to the next.
    batch: Vec<(SendRequest, Sge)>,
    completions: Arc<Completions>,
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
                ..Default::default()
            };
            // SAFETY: the queues are alive, and the new pair keeps them so.
            match made(unsafe { (device.call.ibv_create_qp)(device.domain, &mut attributes) }) {
                Ok(pair) => {
                    // SAFETY: the pair was just made.
                    let (number, completions) = (unsafe { (*pair).qp_num }, completions.clone());
                    return Ok(Self {
                        number,
                        depth,

                        // Some drivers lower it, and succeed.
                        max_inline: max_inline_data.min(attributes.max_inline_data),
                        pair,
                        batch: Vec::new(),
                        completions,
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

    /// A datagram pair, ready to use, with room for `depth` sends and `depth` receives.
    /// It takes its port and partition from `bound`.
    pub fn datagram(completions: &Arc<Completions>, bound: &CmId, depth: usize) -> Result<Self> {
        let pair = Self::new(
            completions,
            IBV_QPT_UD,
            depth,
            depth.min(completions.device.limits.max_qp_wr as usize),
        )?;
        let entering = |qp_state| QpAttr { qp_state, ..Default::default() };
        let (initial, mask) = bound.pair_attributes(IBV_QPS_INIT)?;
        pair.modify(QpAttr { qkey: RDMA_UDP_QKEY, ..initial }, mask | IBV_QP_QKEY)?;
        pair.modify(entering(IBV_QPS_RTR), IBV_QP_STATE)?;
        pair.modify(entering(IBV_QPS_RTS), IBV_QP_STATE | IBV_QP_SQ_PSN)?;
        Ok(pair)
    }

    fn device(&self) -> &Device {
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

    /// Posts a batch in one call. Only its last request is signalled, and it completes with `id`;
    /// any other completes only if it fails, with id 0.
    ///
    /// # Safety
    /// The segments and address handles are left to the device until then, or until this pair is dropped.
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a>>,
        id: u64,
    ) -> Result<()> {
        self.batch.clear();
        self.batch.extend(requests.map(|request| Self::translate(request, self.max_inline)));
        let Some((last, _)) = self.batch.last_mut() else { return Ok(()) };
        (last.wr_id, last.send_flags) = (id, last.send_flags | IBV_SEND_SIGNALED);
        let mut next = ptr::null_mut();
        for (request, segment) in self.batch.iter_mut().rev() {
            (request.next, request.sg_list) = (next, segment);
            next = request;
        }
        let mut bad = ptr::null_mut();
        // SAFETY: the chain lives through the call, and the caller vouches for what it points to.
        done(unsafe {
            (*self.device().context)
                .post_send
                .map_or(libc::ENOSYS, |post| post(self.pair, next, &mut bad))
        })
        .os("post a send")
    }

    #[inline]
    fn translate(Request { action, bytes }: Request<'_>, max_inline: u32) -> (SendRequest, Sge) {
        let (opcode, remote_addr, rkey) = match action {
            Action::Send => (IBV_WR_SEND, 0, 0),
            Action::Datagram { to, queue_pair } => {
                (IBV_WR_SEND, to.handle.expose_provenance() as u64, queue_pair)
            }
            Action::Read { address, key } => (IBV_WR_RDMA_READ, address, key),
            Action::Write { address, key } => (IBV_WR_RDMA_WRITE, address, key),
        };
        let segment = bytes.map(|bytes| bytes.0).unwrap_or_default();
        let is_inline = opcode != IBV_WR_RDMA_READ && (1..=max_inline).contains(&segment.length);
        let (num_sge, send_flags) =
            (bytes.is_some().into(), if is_inline { IBV_SEND_INLINE } else { 0 });
        let remote_qkey = RDMA_UDP_QKEY;
        (
            SendRequest {
                num_sge,
                opcode,
                send_flags,
                remote_addr,
                rkey,
                remote_qkey,
                ..Default::default()
            },
            segment,
        )
    }

    /// # Safety
    /// Each segment is left to the device until its id completes, or this pair is dropped.
    pub unsafe fn post_receives(&self, receives: &mut Receives) -> Result<()> {
        receives.post(|first, bad| {
            // SAFETY: the pair is alive, and the caller vouches for the memory.
            done(unsafe {
                (*self.device().context)
                    .post_recv
                    .map_or(libc::ENOSYS, |post| post(self.pair, first, bad))
            })
        })
    }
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

/// Receives that wait to be posted in one call.
#[derive(Default)]
pub(crate) struct Receives(Vec<(RecvRequest, Sge)>);

// SAFETY: the requests' pointers are set and used only within `post`.
unsafe impl Send for Receives {}

impl Receives {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn push(&mut self, id: u64, bytes: Segment) {
        self.0.push((RecvRequest { wr_id: id, num_sge: 1, ..Default::default() }, bytes.0));
    }

    pub(super) fn post(
        &mut self,
        post: impl FnOnce(*mut RecvRequest, *mut *mut RecvRequest) -> io::Result<()>,
    ) -> Result<()> {
        let mut next = ptr::null_mut();
        for (request, segment) in self.0.iter_mut().rev() {
            (request.next, request.sg_list) = (next, segment);
            next = request;
        }
        let posted = if next.is_null() { Ok(()) } else { post(next, &mut ptr::null_mut()) };
        self.0.clear();
        posted.os("post a receive")
    }
}
