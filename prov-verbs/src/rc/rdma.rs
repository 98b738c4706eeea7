//! Native reads and writes, on queue pairs of their own.
//!
//! The side that has work opens a pair to its peer. Any error ends that pair and fails its jobs.
//! The engine repeats in frames those that can't land twice: that names the exact fault, and spares
//! the innocent jobs. The next job opens a new pair.

use std::mem;
use std::sync::Arc;

use selvedge_core::{Access, Buffer, Memory, Result, Token};
use selvedge_engine::{Cause, CauseKind, Direction, Far, LinkId, Move, Sink, Ticket};

use super::RcTransport;
use super::jobs::{Job, Jobs};
use super::link::Note;
use super::offers::{Offers, Terms};
use crate::arena::registration;
use crate::sys::{
    Chain, Device, QueuePair, Registration, Rights, Segment, WorkCompletion, copies_on_fork,
};
use crate::work::{Work, WorkId};

pub(super) const DEPTH: usize = 8;
/// Below this, copying a heap buffer into frames costs less than registering it.
const WORTH_REGISTERING: usize = 32 << 10;
const REVOKED: Cause =
    Cause::fixed(CauseKind::Removed, "a removal from an address vector cut the RDMA short");

/// A job's ticket, and the registration of its buffer if that is on the heap.
struct Owner {
    ticket: Ticket,
    _heap: Option<Arc<Registration>>,
}

#[derive(Default)]
pub(super) struct Rdma {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    initiator: Option<QueuePair>,
    target: Option<QueuePair>,
    is_connected: bool,
    jobs: Jobs<Owner>,
    pub offers: Offers,
    /// The epoch of the peer's offers. It has taken back those of any other.
    their_epoch: u32,
}

/// A region starts at an address made from its secret key, so a guessed or reused device key is
/// not enough to reach it.
fn region_start(key: u64) -> u64 {
    key >> 2 & !0xffff
}

pub(super) fn expose(device: &Arc<Device>, memory: &Memory, token: Token) -> Option<Registration> {
    // Otherwise a child would lose whatever else lies in its pages.
    (copies_on_fork() || memory.shared_place().is_some()).then_some(())?;
    let (bytes, access) = (memory.span(0, memory.len()).ok()?, token.access());
    let rights = Rights {
        local_write: false,
        remote_read: access.contains(Access::READ),
        remote_write: access.contains(Access::WRITE),
    };
    let start = region_start(token.key()).wrapping_add(token.first_offset());
    // SAFETY: the caller keeps the memory with the registration, and it is never lent as a slice.
    unsafe { device.register_for_rdma(bytes, start, rights) }
}

/// Registers a heap buffer, if that is worth it: in the cache, or else with `rights` for as long as an operation holds it.
pub(super) fn register_heap(
    device: &Arc<Device>,
    buffer: &Buffer,
    rights: Rights,
) -> Option<Arc<Registration>> {
    let bytes = buffer.span_at(0);
    let is_worth_it =
        buffer.is_contiguous() && bytes.len() >= WORTH_REGISTERING && copies_on_fork();
    is_worth_it.then_some(())?;
    // SAFETY: the engine keeps the buffer until the offer or the job ends, or the link closes.
    unsafe {
        device.register_cached(buffer).or_else(|| {
            device.register_for_rdma(bytes, bytes.as_ptr().addr() as u64, rights).map(Arc::new)
        })
    }
}

fn report_failure(ticket: Ticket, doubt: Option<Cause>, sink: &mut impl Sink) {
    match doubt {
        Some(cause) => sink.moved_in_doubt(ticket, cause),
        None => sink.moved(ticket, false),
    }
}

impl Rdma {
    pub fn take_pairs(&mut self) -> impl Iterator<Item = QueuePair> + use<> {
        self.initiator.take().into_iter().chain(self.target.take())
    }

    pub fn is_with_device(&self) -> bool {
        self.jobs.are_with_device()
    }

    /// Posts what fits with one doorbell, cutting jobs to the port's longest message. The chain must be empty.
    pub fn post(&mut self, chain: &mut Chain, link: usize, max_message: usize) -> Result<()> {
        let Some(pair) = self.initiator.as_ref().filter(|_| self.is_connected) else {
            return Ok(());
        };
        while let Some(request) = self.jobs.next_part(pair.depth, max_message) {
            chain.push(
                WorkId { link, work: Work::Rdma, frames: 0, place: 0 }.word(),
                request,
                pair.max_inline,
            );
            chain.signal_last();
        }
        // SAFETY: the engine keeps a buffer until its job is reported or revoked or the link is
        // closed, and each follows the completion or the pair's end.
        unsafe { pair.post(chain) }
    }
}

impl RcTransport {
    pub(super) fn start_rdma(
        &mut self,
        index: usize,
        Move { ticket, direction, far, len, buffer, .. }: Move<'_>,
    ) -> bool {
        let (address, key) = match far {
            Far::Offered(offer) => match offer.into() {
                Terms { address, key, epoch, .. }
                    if epoch == self.links[index].rdma.their_epoch =>
                {
                    (address, key)
                }
                _ => return false,
            },
            Far::Region { key, device_key, offset, .. } => {
                (region_start(key).wrapping_add(offset), device_key)
            }
            _ => return false,
        };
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
            let Ok(pair) = QueuePair::for_rdma(&self.fabric.completions, DEPTH) else {
                return false;
            };

            self.links[index].notes.push_back(Note::OpenRdma(pair.number));
            self.links[index].rdma.initiator = Some(pair);
        }
        let near = Segment::new(buffer.span_at(0), local_key);
        let owner = Owner { ticket, _heap };
        self.links[index].rdma.jobs.push(Job { owner, direction, near, address, key, len });
        self.attend(index);
        self.touch(index);
        true
    }

    /// Answers the peer's new pair with one that only serves it.
    pub(super) fn open_target(&mut self, index: usize, theirs: u32) {
        self.links[index].rdma.target.take().into_iter().for_each(|old| self.fabric.retire(old));
        let pair = QueuePair::for_rdma(&self.fabric.completions, DEPTH)
            .and_then(|pair| pair.connect(&self.links[index].id, Some(theirs)).map(|()| pair));
        let link = &mut self.links[index];
        link.rdma.target = pair
            .inspect_err(|error| tracing::info!(%error, "a peer's RDMA will go in frames"))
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
            self.close_initiator(index);
            self.fail_jobs(index, Some("its queue pair for RDMA could not be opened".into()), sink);
        }
    }

    pub(super) fn on_rdma_done(&mut self, done: WorkCompletion, sink: &mut impl Sink) {
        let index = WorkId::of(&done).link;
        if self
            .links
            .get(index)
            .and_then(|link| link.rdma.initiator.as_ref())
            .is_none_or(|pair| pair.number != done.qp_num)
        {
            return;
        }
        if done.has_failed() {
            let cause = self.fabric.blame(&done);
            tracing::debug!(%cause, "RDMA failed");
            sink.retried(LinkId(index));
            self.close_initiator(index);
            // Nothing after a refused job took place. And if part of that job did, its region has
            // gone since, so its frames will be refused too.
            return self.fail_jobs(index, (!done.was_refused()).then_some(cause), sink);
        }
        self.hear(index);
        if let Some(Owner { ticket, .. }) = self.links[index].rdma.jobs.complete_part() {
            sink.moved(ticket, true);
        }
        self.touch(index);
    }

    /// Ends every offer, and every job here. The next poll reports those as failed.
    pub(super) fn revoke_rdma(&mut self, index: usize) {
        if self.links[index].rdma.is_with_device() {
            self.close_initiator(index);
        }
        let jobs = mem::take(&mut self.links[index].rdma.jobs).abandon();
        self.revoked.extend(jobs.map(|(owner, was_posted)| (owner.ticket, was_posted)));
        if let Some(epoch) = self.links[index].rdma.offers.revoke() {
            self.links[index]
                .rdma
                .target
                .take()
                .into_iter()
                .for_each(|pair| self.fabric.retire(pair));
            self.links[index].notes.push_back(Note::Revoked(epoch));
            self.touch(index);
        }
    }

    #[cold]
    pub(super) fn report_revoked(&mut self, sink: &mut impl Sink) {
        for (ticket, was_posted) in self.revoked.drain(..) {
            report_failure(ticket, was_posted.then_some(REVOKED), sink);
        }
    }

    /// The peer has taken back its offers, and closed the pair that served this side.
    pub(super) fn on_revoked(&mut self, index: usize, epoch: u32, sink: &mut impl Sink) {
        self.links[index].rdma.their_epoch = epoch;
        // A pair that is still being opened will be answered by a new one.
        if self.links[index].rdma.is_connected {
            self.close_initiator(index);
        }
        self.fail_jobs(index, Some(REVOKED), sink);
    }

    fn close_initiator(&mut self, index: usize) {
        self.links[index]
            .rdma
            .initiator
            .take()
            .into_iter()
            .for_each(|pair| self.fabric.retire(pair));
        self.links[index].rdma.is_connected = false;
    }

    /// No device may have the jobs any more. `doubt` is why those that one had may have taken place.
    fn fail_jobs(&mut self, index: usize, doubt: Option<Cause>, sink: &mut impl Sink) {
        let rdma = &mut self.links[index].rdma;
        for (Owner { ticket, .. }, was_posted) in mem::take(&mut rdma.jobs).abandon() {
            report_failure(ticket, doubt.clone().filter(|_| was_posted), sink);
        }
    }
}
