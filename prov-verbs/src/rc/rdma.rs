//! Native reads and writes, on queue pairs of their own.
//!
//! The side that has work opens a pair to its peer. Any error ends that pair and fails its jobs,
//! which the engine then repeats in frames: that names the exact fault, and spares the innocent
//! jobs. The next job opens a new pair.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use selvedge_core::{Access, Buffer, Memory, Result, Token};
use selvedge_engine::{Direction, Far, Move, Offer, Sink, Ticket};

use super::link::Note;
use super::{Duty, RcTransport};
use crate::memory::registration;
use crate::sys::{
    Action, Device, QueuePair, Registration, Request, Rights, Segment, WorkCompletion,
};

const DEPTH: usize = 8;
/// Below this, copying a heap buffer into frames costs less than registering it.
const WORTH_REGISTERING: usize = 32 << 10;

struct Job {
    ticket: Ticket,
    direction: Direction,
    near: Segment,
    address: u64,
    key: u32,
    len: usize,
    posted: usize,
    /// Parts that have been posted and have not completed.
    parts: usize,
    _heap: Option<Registration>,
}

#[derive(Default)]
pub(super) struct Rdma {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    initiator: Option<QueuePair>,
    target: Option<QueuePair>,
    is_connected: bool,
    jobs: VecDeque<Job>,
    parts: usize,
    /// Heap buffers that the peer may read, by key.
    offered: FxHashMap<u32, Registration>,
}

/// A region starts at an address made from its secret key, so a guessed or reused device key is
/// not enough to reach it.
fn region_start(key: u64) -> u64 {
    key >> 2 & !0xffff
}

pub(super) fn expose(device: &Arc<Device>, memory: &Memory, token: Token) -> Result<Registration> {
    let (bytes, access) = (memory.span(0, memory.len())?, token.access());
    let rights = Rights {
        local_write: false,
        remote_read: access.contains(Access::READ),
        remote_write: access.contains(Access::WRITE),
    };
    let start = region_start(token.key()).wrapping_add(token.first_offset());
    // SAFETY: the caller keeps the memory with the registration, and it is never lent as a slice.
    unsafe { device.register(bytes, start, rights) }
}

/// Registers a heap buffer for as long as an operation holds it, if that is worth it.
fn register_heap(device: &Arc<Device>, buffer: &Buffer, rights: Rights) -> Option<Registration> {
    let bytes = buffer.span_at(0);
    let is_worth_it =
        buffer.is_contiguous() && bytes.len() >= WORTH_REGISTERING && device.can_register_heap();
    is_worth_it.then_some(())?;
    // SAFETY: the engine keeps the buffer until the offer is retracted, the job ends or the link closes.
    unsafe { device.register(bytes, bytes.as_ptr().addr() as u64, rights) }.ok()
}

impl Rdma {
    pub fn pairs(&self) -> impl Iterator<Item = &QueuePair> {
        self.initiator.iter().chain(&self.target)
    }

    /// An offer is the buffer's address and key, then whether that key is the buffer's alone.
    pub fn offer(&mut self, device: &Arc<Device>, buffer: &Buffer) -> Option<Offer> {
        let address = buffer.span_at(0).as_ptr().addr() as u64;
        if let Some(pooled) = registration(buffer, device) {
            return Some(Offer([address, pooled.remote_key.into(), 0]));
        }
        let heap = register_heap(
            device,
            buffer,
            Rights { local_write: false, remote_read: true, remote_write: false },
        )?;
        let key = heap.remote_key;
        self.offered.insert(key, heap);
        Some(Offer([address, key.into(), 1]))
    }

    pub fn retract(&mut self, Offer([_, key, is_own]): Offer) {
        if is_own == 1 {
            self.offered.remove(&(key as u32));
        }
    }

    /// Posts what fits, cutting jobs to the port's longest message.
    pub fn post(&mut self, max_message: usize) -> Result<()> {
        let Some(pair) = self.initiator.as_mut().filter(|_| self.is_connected) else {
            return Ok(());
        };
        for job in &mut self.jobs {
            while job.posted < job.len {
                if self.parts == pair.depth {
                    return Ok(());
                }
                let (len, address, key) = (
                    (job.len - job.posted).min(max_message),
                    job.address.wrapping_add(job.posted as u64),
                    job.key,
                );
                let action = if job.direction == Direction::Read {
                    Action::Read { address, key }
                } else {
                    Action::Write { address, key }
                };
                let request = Request { action, bytes: Some(job.near.part(job.posted, len)) };
                // SAFETY: the engine keeps the buffer until the job is reported or the link is closed,
                // and either follows the completion or the pair's end.
                unsafe { pair.post([request].into_iter(), 1) }?;
                (job.posted, job.parts, self.parts) =
                    (job.posted + len, job.parts + 1, self.parts + 1);
            }
        }
        Ok(())
    }
}

impl RcTransport {
    fn new_rdma_pair(&self) -> Result<QueuePair> {
        QueuePair::reliable(&self.fabric.completions, &self.receives, DEPTH)
    }

    pub(super) fn start_rdma(
        &mut self,
        index: usize,
        Move { ticket, direction, far, len, buffer, .. }: Move<'_>,
    ) -> bool {
        let device = &self.fabric.active.device;
        let rights = Rights {
            local_write: direction == Direction::Read,
            remote_read: false,
            remote_write: false,
        };
        let pooled = registration(buffer, device).map(|pooled| (pooled.local_key, None));
        let Some((local_key, _heap)) = pooled.or_else(|| {
            register_heap(device, buffer, rights).map(|heap| (heap.local_key, Some(heap)))
        }) else {
            return false;
        };
        if self.links[index].rdma.initiator.is_none() {
            let Ok(pair) = self.new_rdma_pair() else { return false };
            self.duties.insert(pair.number, (index, Duty::Rdma));
            self.links[index].notes.push_back(Note::OpenRdma(pair.number));
            self.links[index].rdma.initiator = Some(pair);
        }
        let (address, key) = match far {
            Far::Offered(Offer([address, key, _])) => (address, key as u32),
            Far::Region { key, device_key, offset, .. } => {
                (region_start(key).wrapping_add(offset), device_key)
            }
            _ => return false,
        };
        let near = Segment::new(buffer.span_at(0), local_key);
        self.links[index].rdma.jobs.push_back(Job {
            ticket,
            direction,
            near,
            address,
            key,
            len,
            posted: 0,
            parts: 0,
            _heap,
        });
        self.touch(index);
        true
    }

    /// Answers the peer's new pair with one that only serves it.
    pub(super) fn open_target(&mut self, index: usize, theirs: u32) {
        self.links[index].rdma.target.take().iter().for_each(|old| self.retire(old));
        let pair = self
            .new_rdma_pair()
            .and_then(|pair| pair.connect(&self.links[index].id, Some(theirs)).map(|()| pair));
        let link = &mut self.links[index];
        link.rdma.target = pair
            .inspect_err(|error| tracing::warn!(%error, "a peer's RDMA will go in frames"))
            .ok();
        link.notes
            .push_back(Note::RdmaOpened(link.rdma.target.as_ref().map_or(0, |pair| pair.number)));
    }

    pub(super) fn on_rdma_opened(&mut self, index: usize, theirs: u32, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        link.rdma.is_connected = theirs != 0
            && link
                .rdma
                .initiator
                .as_ref()
                .is_some_and(|pair| pair.connect(&link.id, Some(theirs)).is_ok());
        if !link.rdma.is_connected {
            self.abandon_rdma(index, sink);
        }
    }

    pub(super) fn on_rdma_done(
        &mut self,
        index: usize,
        done: WorkCompletion,
        sink: &mut impl Sink,
    ) {
        if done.has_failed() {
            tracing::debug!(cause = %done.cause(), "RDMA failed; repeating it in frames");
            sink.retried(selvedge_engine::LinkId(index));
            return self.abandon_rdma(index, sink);
        }
        let rdma = &mut self.links[index].rdma;
        let Some(job) = rdma.jobs.front_mut().filter(|job| job.parts > 0) else { return };
        (job.parts, rdma.parts) = (job.parts - 1, rdma.parts - 1);
        if let Some(Job { ticket, .. }) =
            rdma.jobs.pop_front_if(|job| job.parts == 0 && job.posted == job.len)
        {
            sink.moved(ticket, true);
        }
        self.touch(index);
    }

    fn abandon_rdma(&mut self, index: usize, sink: &mut impl Sink) {
        self.links[index].rdma.initiator.take().iter().for_each(|pair| self.retire(pair));
        let rdma = &mut self.links[index].rdma;
        (rdma.is_connected, rdma.parts) = (false, 0);
        rdma.jobs.drain(..).for_each(|job| sink.moved(job.ticket, false));
    }
}
