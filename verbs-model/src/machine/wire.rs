//! Carries sends, reads and writes from one pair to another.

use std::mem;
use std::time::{Duration, Instant};

use super::State;
use super::pairs::Send;
use crate::abi::*;
use crate::call::Handle;
use crate::host::{Card, PARTITIONS};
use crate::profile::Network;

const LOCAL_LENGTH_ERROR: u32 = 1;
const LOCAL_PROTECTION_ERROR: u32 = 4;
const REMOTE_INVALID_REQUEST: u32 = 9;
const ROUTING_HEADER: usize = 40;

enum Failure {
    /// Nothing answers, so the card tries again.
    Silence,
    Status(u32),
}

use Failure::{Silence, Status};

impl State {
    /// Carries out all that can be. Returns when a send that is unanswered is to be given up.
    pub(super) fn carry_out_sends(&mut self) -> Option<Instant> {
        // Twice, since on iWARP one side's first send lets the other's go.
        for _ in 0..2 {
            for number in mem::take(&mut self.busy) {
                while self.carry_out_oldest(number) {}
            }
        }
        self.busy.iter().filter_map(|number| self.pairs.objects.get(number)?.deadline).min()
    }

    /// Returns whether a send has ended.
    fn carry_out_oldest(&mut self, number: Handle) -> bool {
        let Ok(pair) = self.pairs.get(number) else { return false };
        if pair.set.qp_state == IBV_QPS_ERR {
            self.fail_pair(number);
            return false;
        }
        let Some(send) = pair.sends.pop_front() else { return false };
        let (is_muted, is_datagram) = (pair.is_muted, pair.is_datagram);
        let outcome = match (is_muted, is_datagram) {
            (true, _) => Err(Silence),
            (_, true) => self.send_datagram(number, &send),
            _ => self.send_reliably(number, &send),
        };
        let Ok(pair) = self.pairs.get(number) else { return false };
        let patience =
            Duration::from_nanos(4096 << pair.set.timeout) * (u32::from(pair.set.retry_cnt) + 1);
        let status = match outcome {
            Ok(()) => 0,
            Err(Status(status)) => status,
            Err(Silence) if pair.deadline.is_some_and(|at| at <= Instant::now()) => {
                IBV_WC_RETRY_EXC_ERR
            }
            Err(Silence) => {
                if self.profile.network != Network::Iwarp {
                    pair.deadline.get_or_insert_with(|| Instant::now() + patience);
                }
                pair.sends.push_front(send);
                self.busy.push(number);
                return false;
            }
        };
        self.finish_send(number, &send.request, status);
        true
    }

    fn gather(&self, number: Handle, send: &Send) -> Result<Vec<u8>, Failure> {
        let pair = &self.pairs.objects[&number];
        let read = || {
            pair.owner
                .read_bytes(self.locate(pair.file, send.segment, 0)?, send.segment.length as usize)
                .ok()
        };
        send.inline.clone().or_else(read).ok_or(Status(LOCAL_PROTECTION_ERROR))
    }

    /// On InfiniBand both must be in one partition, and one of them a full member.
    fn share_a_partition(&self, pairs: [Handle; 2]) -> bool {
        let [ours, theirs] =
            pairs.map(|number| PARTITIONS[usize::from(self.pairs.objects[&number].set.pkey_index)]);
        self.profile.network != Network::InfiniBand || ours == theirs && ours & 0x8000 != 0
    }

    /// Puts bytes in a pair's oldest receive.
    fn land(&mut self, number: Handle, bytes: &[u8], done: WorkCompletion) -> Result<(), Failure> {
        let pair = self.pairs.get(number).map_err(|_| Silence)?;
        let (wr_id, segment) = pair.receives.pop_front().ok_or(Status(IBV_WC_RNR_RETRY_EXC_ERR))?;
        let (file, queue, owner) = (pair.file, pair.queue, pair.owner.clone());
        let status = match self.locate(file, segment, IBV_ACCESS_LOCAL_WRITE) {
            _ if bytes.len() > segment.length as usize => LOCAL_LENGTH_ERROR,
            None => LOCAL_PROTECTION_ERROR,
            // A process that is dying has no memory left.
            Some(at) => owner.write(at, bytes).map(|()| 0).map_err(|_| Silence)?,
        };
        self.complete(
            queue,
            WorkCompletion {
                wr_id,
                status,
                byte_len: bytes.len() as u32,
                qp_num: number as u32,
                ..done
            },
        );
        if status != 0 {
            self.fail_pair(number);
            return Err(Status(REMOTE_INVALID_REQUEST));
        }
        Ok(())
    }

    fn send_datagram(&mut self, number: Handle, send: &Send) -> Result<(), Failure> {
        let (profile, from, bytes) =
            (self.profile, self.pairs.objects[&number].card, self.gather(number, send)?);
        if bytes.len() > profile.mtus[from.0] {
            return Err(Status(LOCAL_LENGTH_ERROR));
        }
        let target = send.request.rkey as Handle;
        let takes_it = self.pairs.objects.get(&target).is_some_and(|pair| {
            pair.is_datagram
                && Some(pair.card) == send.to
                && matches!(pair.set.qp_state, IBV_QPS_RTR | IBV_QPS_RTS)
                && pair.set.qkey == send.request.remote_qkey
                && bytes.len() <= profile.mtus[pair.card.0]
        });
        if takes_it && self.share_a_partition([number, target]) {
            let mut header = [0; ROUTING_HEADER];
            let mut done = WorkCompletion {
                src_qp: number as u32 & profile.source_pair_mask,
                ..Default::default()
            };
            match profile.network {
                Network::InfiniBand => done.slid = from.lid(),
                Network::Roce => {
                    header[8..24].copy_from_slice(&from.gid(profile));
                    done.wc_flags = IBV_WC_GRH;
                }
                Network::Efa | Network::Iwarp => {}
            }
            // Its sender never learns what became of it.
            let _ = self.land(target, &[&header[..], &bytes].concat(), done);
        }
        Ok(())
    }

    fn send_reliably(&mut self, number: Handle, send: &Send) -> Result<(), Failure> {
        let (profile, own) = (self.profile, &self.pairs.objects[&number]);
        if send.segment.length > profile.max_message {
            return Err(Status(LOCAL_LENGTH_ERROR));
        }
        let target = own.set.dest_qp_num as Handle;
        let far = self.pairs.objects.get(&target).filter(|far| {
            Card::at(&own.set.ah_attr, profile) == Some(far.card)
                && matches!(far.set.qp_state, IBV_QPS_RTR | IBV_QPS_RTS)
                && (far.set.dest_qp_num as Handle, far.set.rq_psn) == (number, own.set.sq_psn)
        });
        far.filter(|_| self.share_a_partition([number, target])).ok_or(Silence)?;
        self.pairs.get(target).map_err(|_| Silence)?.is_muted = false;
        match send.request.opcode {
            IBV_WR_SEND => self
                .gather(number, send)
                .and_then(|bytes| self.land(target, &bytes, WorkCompletion::default())),
            _ => self.access(number, target, send),
        }
    }

    fn access(&mut self, number: Handle, target: Handle, send: &Send) -> Result<(), Failure> {
        let (own, far, is_read) = (
            &self.pairs.objects[&number],
            &self.pairs.objects[&target],
            send.request.opcode == IBV_WR_RDMA_READ,
        );
        let (right, length) = (
            if is_read { IBV_ACCESS_REMOTE_READ } else { IBV_ACCESS_REMOTE_WRITE },
            send.segment.length,
        );
        let there = self.locate(
            far.file,
            Sge { addr: send.request.remote_addr, length, lkey: send.request.rkey },
            right,
        );
        let has_resources =
            !is_read || (1..=far.set.max_dest_rd_atomic).contains(&own.set.max_rd_atomic);
        let Some(there) = there.filter(|_| far.set.qp_access_flags & right != 0 && has_resources)
        else {
            // On iWARP that ends the connection, and so this pair too.
            self.fail_pair(target);
            return Err(Status(IBV_WC_REM_ACCESS_ERR));
        };
        if !is_read {
            return far.owner.write(there, &self.gather(number, send)?[..]).map_err(|_| Silence);
        }
        // On iWARP a read's answer comes as a write.
        let sink = if self.profile.network == Network::Iwarp {
            IBV_ACCESS_REMOTE_WRITE
        } else {
            IBV_ACCESS_LOCAL_WRITE
        };
        let bytes = far.owner.read_bytes(there, length as usize).map_err(|_| Silence)?;
        let here = self.locate(own.file, send.segment, sink);
        here.and_then(|here| own.owner.write(here, &bytes[..]).ok())
            .ok_or(Status(LOCAL_PROTECTION_ERROR))
    }
}
