//! Queue pairs: what may be made and posted, their states, and how their work completes.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::time::Instant;

use super::State;
use super::memory::{Locked, Process};
use crate::abi::*;
use crate::call::{AddressHandle, Answer, Errno, Handle, Pointer};
use crate::host::Card;
use crate::profile::{Network, PairSize};

/// The bits of `ibv_qp_attr_mask` that only the connection manager sets.
pub(super) const PATH_MASK: i32 = 1 << 7 | 1 << 8 | 1 << 12 | 1 << 15 | 1 << 17 | 1 << 20;
pub(super) const RETRY_MASK: i32 = 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13 | IBV_QP_SQ_PSN;

pub(super) struct Send {
    pub request: SendRequest,
    pub segment: Sge,
    /// Its bytes, if they were copied as it was posted.
    pub inline: Option<Vec<u8>>,
    /// For a datagram.
    pub to: Option<Card>,
}

pub(super) struct Pair {
    pub file: Handle,
    pub queue: Handle,
    pub owner: Rc<Process>,
    pub card: Card,
    pub is_datagram: bool,
    /// What the calls so far have set, with the state.
    pub set: QpAttr,
    pub sends: VecDeque<Send>,
    pub receives: VecDeque<(u64, Sge)>,
    /// When the oldest send, which nothing has answered, is given up.
    pub deadline: Option<Instant>,
    /// On iWARP: its connection's id, and whether it must wait for the other side to send.
    pub connection: Option<Handle>,
    pub is_muted: bool,
    size: PairSize,
    signals_all: bool,
    /// Unsignalled sends that have succeeded. They hold their places until a later one completes.
    finished: Vec<u64>,
    _locked: Locked,
}

impl State {
    pub(super) fn create_pair(
        &mut self,
        wanted: QpInitAttr,
        owner: Rc<Process>,
        file: Handle,
        card: Card,
        queue: Handle,
    ) -> Answer {
        let (profile, is_datagram) = (self.profile, wanted.qp_type == IBV_QPT_UD);
        if profile.network == if is_datagram { Network::Iwarp } else { Network::Efa } {
            return Err(libc::EOPNOTSUPP);
        }
        let [sends, receives, inline] =
            [wanted.max_send_wr, wanted.max_recv_wr, wanted.max_inline_data]
                .map(|count| count as usize);
        if sends.max(receives) > profile.max_requests
            || inline > profile.max_inline
            || wanted.max_send_sge.max(wanted.max_recv_sge) > 1
        {
            return Err(libc::EINVAL);
        }
        let size = PairSize { sends, receives, inline };
        let _locked = owner.lock(0, (profile.pair_bytes)(size))?;
        let (set, sends, receives, deadline, connection, is_muted, finished) = Default::default();
        let signals_all = wanted.sq_sig_all != 0;
        Ok(self.pairs.add(Pair {
            file,
            queue,
            owner,
            card,
            is_datagram,
            set,
            sends,
            receives,
            deadline,
            connection,
            is_muted,
            size,
            signals_all,
            finished,
            _locked,
        }))
    }

    /// Each step takes exactly the attributes that `qp_state_table` in the kernel's core/verbs.c demands.
    pub(super) fn modify_pair(
        &mut self,
        number: Handle,
        new: &QpAttr,
        mask: i32,
    ) -> Result<(), Errno> {
        let (pair, profile) = (self.pairs.get(number)?, self.profile);
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let needed = match (pair.set.qp_state, new.qp_state, pair.is_datagram) {
            (_, IBV_QPS_ERR, _) => {
                self.fail_pair(number);
                return Ok(());
            }
            (..=IBV_QPS_INIT, IBV_QPS_INIT, false) if profile.network == Network::Iwarp => {
                IBV_QP_ACCESS_FLAGS
            }
            (..=IBV_QPS_INIT, IBV_QPS_INIT, false) => place | IBV_QP_ACCESS_FLAGS,
            (..=IBV_QPS_INIT, IBV_QPS_INIT, true) => place | IBV_QP_QKEY,
            (IBV_QPS_INIT, IBV_QPS_RTR, false) => PATH_MASK,
            (IBV_QPS_INIT, IBV_QPS_RTR, true) => 0,
            (IBV_QPS_RTR, IBV_QPS_RTS, false) => RETRY_MASK,
            (IBV_QPS_RTR, IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
            _ => return Err(libc::EINVAL),
        };
        let is_elsewhere = mask & IBV_QP_PORT != 0 && new.port_num != 1;
        if mask != IBV_QP_STATE | needed
            || is_elsewhere
            || new.max_rd_atomic.max(new.max_dest_rd_atomic) > profile.max_reads
        {
            return Err(libc::EINVAL);
        }
        let set = &mut pair.set;
        match new.qp_state {
            IBV_QPS_INIT => {
                (set.qkey, set.pkey_index, set.qp_access_flags) =
                    (new.qkey, new.pkey_index, new.qp_access_flags)
            }
            IBV_QPS_RTR => {
                (set.ah_attr, set.dest_qp_num, set.rq_psn, set.max_dest_rd_atomic) =
                    (new.ah_attr, new.dest_qp_num, new.rq_psn, new.max_dest_rd_atomic)
            }
            _ => {
                (set.sq_psn, set.timeout, set.retry_cnt, set.max_rd_atomic) =
                    (new.sq_psn, new.timeout, new.retry_cnt, new.max_rd_atomic)
            }
        }
        set.qp_state = new.qp_state;
        Ok(())
    }

    /// The pair, if it takes posts in its state.
    fn open_pair(&mut self, number: Handle, least_state: u32) -> Result<&mut Pair, Errno> {
        let most = if self.profile.refuses_posts_after_failure { IBV_QPS_RTS } else { IBV_QPS_ERR };
        let pair = self.pairs.get(number)?;
        if (least_state..=most).contains(&pair.set.qp_state) { Ok(pair) } else { Err(libc::EINVAL) }
    }

    pub(super) fn post_sends(&mut self, number: Handle, mut next: Pointer) -> Result<(), Errno> {
        let profile = self.profile;
        self.busy.retain(|other| *other != number);
        self.busy.push(number);
        let pair = self.open_pair(number, IBV_QPS_RTS)?;
        while next != 0 {
            let mut request: SendRequest = pair.owner.read(next)?;
            let segment: Sge = if request.num_sge == 0 {
                Sge::default()
            } else {
                pair.owner.read(request.sg_list.addr())?
            };
            request.send_flags |= if pair.signals_all { IBV_SEND_SIGNALED } else { 0 };
            let (len, has) = (segment.length as usize, |flag| request.send_flags & flag != 0);
            if pair.sends.len() + pair.finished.len() == pair.size.sends {
                return Err(libc::ENOMEM);
            }
            let is_known = request.opcode == IBV_WR_SEND
                || !pair.is_datagram
                    && matches!(request.opcode, IBV_WR_RDMA_READ | IBV_WR_RDMA_WRITE);
            if !is_known
                || request.num_sge > 1
                || has(IBV_SEND_INLINE)
                    && (len > pair.size.inline || request.opcode == IBV_WR_RDMA_READ)
                || profile.needs_every_send_signalled && !has(IBV_SEND_SIGNALED)
            {
                return Err(libc::EINVAL);
            }
            let inline = has(IBV_SEND_INLINE)
                .then(|| pair.owner.read_bytes(segment.addr as Pointer, len))
                .transpose()?;
            let path = pair
                .is_datagram
                .then(|| pair.owner.read::<AddressHandle>(request.remote_addr as Pointer))
                .transpose()?;
            pair.sends.push_back(Send {
                request,
                segment,
                inline,
                to: path.and_then(|path| Card::at(&path, profile)),
            });
            next = request.next.addr();
        }
        Ok(())
    }

    pub(super) fn post_receives(&mut self, number: Handle, mut next: Pointer) -> Result<(), Errno> {
        let pair = self.open_pair(number, IBV_QPS_INIT)?;
        while next != 0 {
            let request: RecvRequest = pair.owner.read(next)?;
            if pair.receives.len() == pair.size.receives {
                return Err(libc::ENOMEM);
            }
            pair.receives.push_back((request.wr_id, pair.owner.read(request.sg_list.addr())?));
            next = request.next.addr();
        }
        if pair.set.qp_state == IBV_QPS_ERR {
            self.fail_pair(number);
        }
        Ok(())
    }

    /// Ends a send that has been taken from the front of its pair.
    pub(super) fn finish_send(&mut self, number: Handle, request: &SendRequest, status: u32) {
        let Ok(pair) = self.pairs.get(number) else { return };
        pair.deadline = None;
        if status == 0 && request.send_flags & IBV_SEND_SIGNALED == 0 {
            return pair.finished.push(request.wr_id);
        }
        pair.finished.clear();
        let queue = pair.queue;
        self.complete(
            queue,
            WorkCompletion {
                wr_id: request.wr_id,
                status,
                qp_num: number as u32,
                ..Default::default()
            },
        );
        if status != 0 {
            self.fail_pair(number);
        }
    }

    /// Moves a pair to the error state, and flushes its work.
    pub(super) fn fail_pair(&mut self, number: Handle) {
        let Ok(pair) = self.pairs.get(number) else { return };
        pair.set.qp_state = IBV_QPS_ERR;
        let finished = mem::take(&mut pair.finished)
            .into_iter()
            .filter(|_| self.profile.flushes_finished_sends);
        let sends = pair.sends.drain(..).map(|send| send.request.wr_id);
        let flushed =
            Vec::from_iter(finished.chain(sends).chain(pair.receives.drain(..).map(|(id, _)| id)));
        let (queue, connection) = (pair.queue, pair.connection.take());
        for wr_id in flushed {
            self.complete(
                queue,
                WorkCompletion {
                    wr_id,
                    status: IBV_WC_WR_FLUSH_ERR,
                    qp_num: number as u32,
                    ..Default::default()
                },
            );
        }
        connection.into_iter().for_each(|id| self.close_stream(id));
    }

    pub(super) fn destroy_pair(&mut self, number: Handle) -> Result<(), Errno> {
        self.pairs.remove(number)?.connection.into_iter().for_each(|id| self.close_stream(id));
        Ok(())
    }
}
