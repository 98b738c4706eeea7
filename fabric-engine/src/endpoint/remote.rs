//! RMA and atomics: their posts here, and what peers' ones do here.

use selvedge_core::provider::Span;
use selvedge_core::{
    Access, AccessFault, Atomic, CompletionKind, Counted, EndpointType, Error, Failure, Label,
    Post, Remote, Result, Rma,
};

use slotmap::Key;

use super::delivery::Envelope;
use super::recv::check_writable;
use super::send::check_size;

use super::{Context, Endpoint};
use crate::proto::atomic::AtomicRequest;
use crate::proto::rma::RmaInitiator;
use crate::proto::{Op, Work};
use crate::transport::{Direction, Transport};
use crate::util::PeerKey;
use crate::wire::{Frame, RemoteRange, Violation};

fn range_at(remote: Remote, len: usize) -> RemoteRange {
    RemoteRange { key: remote.token.key(), offset: remote.offset, len }
}

impl Endpoint {
    pub fn rma(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        rma: Rma,
        direction: Direction,
    ) -> Result<(), Failure> {
        let Rma { buffer, remote, data, post, .. } = rma;
        let (access, checked) = match (direction, data) {
            (Direction::Write, _) => (Access::WRITE, Ok(())),
            (Direction::Read, None) => (Access::READ, check_writable(&buffer)),
            (Direction::Read, Some(_)) => {
                (Access::READ, Err(Error::invalid("only a write carries remote CQ data")))
            }
        };
        let key = match checked.and_then(|()| self.admit_remote(cx, transport, post)) {
            Ok(key) => key,
            Err(error) => return Err(Failure::new(error, buffer)),
        };
        let (len, device_key) = (buffer.len(), remote.token.device_key());
        let work = Work::Rma(RmaInitiator::new(direction, range_at(remote, len), data, device_key));
        self.queue_remote(
            cx,
            transport,
            Op::new(key, post, work, len, Some(buffer)),
            remote,
            access,
        );
        Ok(())
    }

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
        let Atomic { op, element, operands: mut body, compare, result, remote, post, .. } = atomic;
        body.extend(compare.into_iter().flat_map(|(_, values)| values));
        let admitted = checked.and_then(|()| {
            let request =
                AtomicRequest::new(range_at(remote, len), op, element, result.is_some(), body);
            Ok((request.map_err(Error::invalid)?, self.admit_remote(cx, transport, post)?))
        });
        let (request, key) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(Failure::new(error, result)),
        };
        let access = op.access(result.is_some());
        let op = Op::new(key, post, Work::Atomic(request), len, result);
        self.queue_remote(cx, transport, op, remote, access);
        Ok(())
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
    fn queue_remote(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        mut op: Op,
        remote: Remote,
        access: Access,
    ) {
        match remote.token.permits(access, remote.offset, op.len as u64) {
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
