//! RMA and atomics: their posts here, and what peers' ones do here.

use selvedge_core::provider::Span;
use selvedge_core::{
    Access, AccessFault, Atomic, Buffer, CompletionKind, Counted, EndpointType, Error, Failure,
    Label, Post, Remote, Result, Rma,
};
use slotmap::Key;

use super::delivery::Envelope;
use super::recv::check_writable;
use super::send::check_size;
use super::sender::Summary;
use super::{Context, Endpoint};
use crate::proto::atomic::AtomicRequest;
use crate::proto::rma::{self, PIECE, RmaInitiator};
use crate::proto::{Op, Work};
use crate::transport::direct::Reached;
use crate::transport::{Direction, Transport};
use crate::util::PeerKey;
use crate::wire::{Frame, RemoteRange, Violation};

#[inline(always)]
fn range_at(remote: Remote, len: usize) -> RemoteRange {
    RemoteRange { key: remote.token.key(), offset: remote.offset, len }
}

#[inline(always)]
fn permitted(remote: Remote, len: usize, access: Access) -> Result<(), AccessFault> {
    remote.token.permits(access, remote.offset, len as u64)
}

#[inline(always)]
fn access_for(direction: Direction) -> Access {
    if direction == Direction::Read { Access::READ } else { Access::WRITE }
}

fn check_rma(Rma { buffer, ranges, data, .. }: &Rma, direction: Direction) -> Result<()> {
    if data.is_some() && (direction == Direction::Read || ranges.is_some()) {
        return Err(Error::invalid("only a write of one range carries remote CQ data"));
    }
    if let Some(ranges) = ranges {
        if !(1..=Rma::MAX_RANGES).contains(&ranges.len()) {
            return Err(Error::invalid(format!("a list has from 1 to {} ranges", Rma::MAX_RANGES)));
        }
        let (total, len) = (ranges.iter().map(|(_, len)| *len as u128).sum::<u128>(), buffer.len());
        if total != len as u128 {
            return Err(Error::invalid(format!(
                "the ranges have {total} bytes, but their buffer has {len}"
            )));
        }
    }
    if direction == Direction::Read { check_writable(buffer) } else { Ok(()) }
}

impl Endpoint {
    #[inline(always)]
    pub fn rma(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        mut rma: Rma,
        direction: Direction,
    ) -> Result<(), Failure> {
        let (len, Rma { buffer, remote, ranges, data, post, .. }) = (rma.buffer.len(), &mut rma);
        let is_one_piece =
            len <= PIECE && ranges.is_none() && data.is_none() && buffer.is_contiguous();
        if is_one_piece
            && (direction == Direction::Write || buffer.is_writable())
            && permitted(*remote, len, access_for(direction)).is_ok()
            && let Some(link) = self.link_for_direct(cx, *post)
            && let reached =
                transport.reach(link, rma::piece(direction, range_at(*remote, len), 0, buffer, 0))
            && reached != Reached::Declined
        {
            self.end_direct(
                cx,
                reached,
                Summary::of_rma(rma.post, direction, len),
                Some(rma.buffer),
            );
            return Ok(());
        }
        self.queue_rma(cx, transport, rma, direction)
    }

    #[inline(never)]
    fn queue_rma(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        rma: Rma,
        direction: Direction,
    ) -> Result<(), Failure> {
        let key = match check_rma(&rma, direction)
            .and_then(|()| self.admit_remote(cx, transport, rma.post))
        {
            Ok(key) => key,
            Err(error) => return Err(Failure::new(error, rma.buffer)),
        };
        let (len, access, Rma { buffer, remote, ranges, data, post, .. }) =
            (rma.buffer.len(), access_for(direction), rma);
        let (initiator, permission) = match ranges {
            None => (
                RmaInitiator::new(
                    direction,
                    range_at(remote, len),
                    data,
                    remote.token.device_key(),
                ),
                permitted(remote, len, access),
            ),
            Some(list) => (
                RmaInitiator::of_list(
                    direction,
                    list.iter().map(|(remote, len)| range_at(*remote, *len)).collect(),
                ),
                list.iter().try_for_each(|(remote, len)| permitted(*remote, *len, access)),
            ),
        };
        self.queue_remote(
            cx,
            transport,
            Op::new(key, post, Work::Rma(initiator), len, Some(buffer)),
            permission,
        );
        Ok(())
    }

    #[inline(always)]
    pub fn atomic(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        atomic: Atomic,
    ) -> Result<(), Failure> {
        let (len, limit) = (atomic.operands.len(), cx.shape.limits(EndpointType::Rdm).max_atomic);
        let checked = atomic
            .check()
            .and_then(|()| check_size("an atomic", len, limit))
            .and_then(|()| atomic.result.as_ref().map_or(Ok(()), check_writable));
        let Atomic { op, element, operands: mut body, compare, mut result, remote, post, .. } =
            atomic;
        if let Some((_, values)) = compare {
            body.extend_from_slice(&values);
        }
        let fetches = result.is_some();
        let request = match checked.and_then(|()| {
            AtomicRequest::new(range_at(remote, len), op, element, fetches, body)
                .map_err(Error::invalid)
        }) {
            Ok(request) => request,
            Err(error) => return Err(Failure::new(error, result)),
        };
        let permission = permitted(remote, len, op.access(fetches));
        if permission.is_ok()
            && let Some(link) = self.link_for_direct(cx, post)
            && let reached =
                request.apply_directly(result.as_mut(), |direct| transport.reach(link, direct))
            && reached != Reached::Declined
        {
            self.end_direct(cx, reached, Summary::of_atomic(post, fetches, len), result);
            return Ok(());
        }
        match self.admit_remote(cx, transport, post) {
            Ok(key) => self.queue_remote(
                cx,
                transport,
                Op::new(key, post, Work::Atomic(request), len, result),
                permission,
            ),
            Err(error) => return Err(Failure::new(error, result)),
        }
        Ok(())
    }

    /// Completes a post that never joined its peer's queue.
    #[inline(always)]
    fn end_direct(
        &mut self,
        cx: &mut Context,
        reached: Reached,
        summary: Summary,
        buffer: Option<Buffer>,
    ) {
        if let Reached::Failed(fault) = reached {
            std::hint::cold_path();
            self.broken_fences.insert(summary.peer());
            self.sender.fail(&mut cx.queues, summary, buffer, Error::Access(fault));
        } else {
            self.sender.succeed(&mut cx.queues, summary, buffer);
        }
    }

    fn admit_remote(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        post: Post,
    ) -> Result<PeerKey> {
        if self.kind == EndpointType::Dgram {
            return Err(Error::unsupported("RMA and atomics on datagram endpoints"));
        }
        self.admit(cx, transport, post, None)
    }

    /// Queues a remote access, or completes it with an error if its own token forbids it.
    #[inline(never)]
    fn queue_remote(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        mut op: Op,
        permission: Result<(), AccessFault>,
    ) {
        match permission {
            Ok(()) => {}
            // Later operations were promised that they would wait behind its fence.
            Err(fault) if op.is_fence => op.doom = Some(Error::Access(fault).into()),
            Err(fault) => {
                if !op.peer.is_null() {
                    self.broken_fences.insert(op.post.peer);
                }
                return self.fail(cx, op, Error::Access(fault));
            }
        }
        self.queue(cx, transport, op);
    }

    pub(super) fn handle_write(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        (op, range, at, data): (u64, RemoteRange, usize, Option<u64>),
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[key];
        let Some(outcome) = peer.inbound.rma.handle_write(&cx.regions, range, at, body)? else {
            return Ok(());
        };
        if outcome.is_ok() {
            self.remote_counters.count(&mut cx.queues, Counted::RemoteWrites, true);
            cx.count_write(range);
        }
        if outcome.is_ok() && data.is_some() {
            let envelope =
                Envelope { label: Label::new(None, data), len: range.len, sender: peer.id };
            let entry = self.receiver.delivery.describe(
                CompletionKind::RemoteWrite,
                self.context,
                envelope,
                &peer.identity,
            );
            self.hold_entry(cx, key, op, entry);
        } else {
            peer.ack(&mut cx.agenda, op, outcome.err());
        }
        Ok(())
    }

    pub(super) fn handle_atomic(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        op: u64,
        request: &AtomicRequest,
    ) {
        let (peer, outcome): (_, Result<_, AccessFault>) =
            (&mut self.peers[key], request.apply(&cx.regions));
        let fault = outcome.as_ref().err().copied();
        if let Ok(old) = outcome {
            let class =
                if request.fetches() { Counted::RemoteReads } else { Counted::RemoteWrites };
            self.remote_counters.count(&mut cx.queues, class, true);
            request.written().into_iter().for_each(|range| cx.count_write(range));
            if request.fetches() {
                peer.tell(&mut cx.agenda, Frame::Reply { op, at: 0 }, old);
            }
        }
        peer.ack(&mut cx.agenda, op, fault);
    }
}

impl Context {
    fn count_write(&mut self, range: RemoteRange) {
        for counter in self.regions.write_counters(range) {
            self.queues.count(*counter, true);
        }
    }
}
