//! RMA and atomics: their posts.

use selvedge_core::provider::ElementUpdate;
use selvedge_core::{
    Access, AccessFault, Atomic, Buffer, EndpointType, Error, Failure, PeerId, Post, Remote,
    Result, Rma,
};
use slotmap::Key;

use super::recv::check_writable;
use super::send::check_size;
use super::sender::Summary;
use super::{Context, Endpoint};
use crate::proto::atomic::{AtomicRequest, AtomicTerms};
use crate::proto::rma::{self, PIECE, RmaInitiator};
use crate::proto::{Op, Work};
use crate::transport::direct::{Action, Direct, Reached};
use crate::transport::{Direction, Transport};
use crate::util::PeerKey;
use crate::wire::RemoteRange;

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

#[inline(always)]
fn check_atomic(cx: &Context, atomic: &Atomic) -> Result<()> {
    atomic.check()?;
    check_size("an atomic", atomic.operands.len(), cx.shape.limits(EndpointType::Rdm).max_atomic)?;
    atomic.result.as_ref().map_or(Ok(()), check_writable)
}

impl Endpoint {
    /// Carries out a post of one piece without its joining the peer's queue, if nothing stands in the way.
    #[inline(always)]
    pub fn reach_rma(
        &mut self,
        cx: &Context,
        transport: &mut impl Transport,
        rma: &mut Rma,
        direction: Direction,
    ) -> Reached {
        let (len, Rma { buffer, remote, ranges, data, post, .. }) = (rma.buffer.len(), rma);
        let is_one_piece =
            len <= PIECE && ranges.is_none() && data.is_none() && buffer.is_contiguous();
        if is_one_piece
            && (direction == Direction::Write || buffer.is_writable())
            && permitted(*remote, len, access_for(direction)).is_ok()
            && let Some(link) = self.link_for_direct(cx, *post)
        {
            return transport
                .reach(link, rma::piece(direction, range_at(*remote, len), 0, buffer, 0));
        }
        Reached::Declined
    }

    #[inline(always)]
    pub fn end_rma(&mut self, cx: &mut Context, reached: Reached, rma: Rma, direction: Direction) {
        let summary = Summary::of_rma(rma.post, direction, rma.buffer.len());
        self.end_direct(cx, reached, summary, Some(rma.buffer));
    }

    #[inline(never)]
    pub fn queue_rma(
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

    /// The same as [`reach_rma`](Self::reach_rma).
    #[inline(always)]
    pub fn reach_atomic(
        &mut self,
        cx: &Context,
        transport: &mut impl Transport,
        atomic: &mut Atomic,
    ) -> Reached {
        if check_atomic(cx, atomic).is_err() {
            return Reached::Declined;
        }
        let Atomic { op, element, operands, compare, result, remote, post, .. } = atomic;
        let (len, fetches) = (operands.len(), result.is_some());
        let Some(link) = permitted(*remote, len, op.access(fetches))
            .ok()
            .and_then(|()| self.link_for_direct(cx, *post))
        else {
            return Reached::Declined;
        };
        let (range, compare) =
            (range_at(*remote, len), compare.as_ref().map_or(&[][..], |(_, values)| values));
        let terms =
            AtomicTerms { range, action: *op, element: *element, fetches, operands, compare };
        terms.apply_directly(result.as_mut(), |direct| transport.reach(link, direct))
    }

    #[inline(always)]
    pub fn end_atomic(&mut self, cx: &mut Context, reached: Reached, atomic: Atomic) {
        let summary =
            Summary::of_atomic(atomic.post, atomic.result.is_some(), atomic.operands.len());
        self.end_direct(cx, reached, summary, atomic.result);
    }

    /// Returns the element's old value. If its region closed meanwhile, a post will say so.
    #[inline(always)]
    pub fn try_update(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        peer: Option<PeerId>,
        remote: &Remote,
        update: &ElementUpdate,
    ) -> Option<u64> {
        let (len, access, mut post, mut old) =
            (update.element.size(), update.op.access(true), Post::default(), None);
        (post.peer, post.silent) = (peer, true);
        permitted(*remote, len, access).ok()?;
        let link = self.link_for_direct(cx, post)?;
        let action = Action::Update(&mut (update, &mut old));
        let direct = Direct { key: remote.token.key(), offset: remote.offset, len, access, action };
        let Reached::Moved(_) = transport.reach(link, direct) else { return None };
        self.end_direct(cx, Reached::Moved(len), Summary::of_atomic(post, true, len), None);
        old
    }

    #[inline(never)]
    pub fn queue_atomic(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        atomic: Atomic,
    ) -> Result<(), Failure> {
        let (len, checked) = (atomic.operands.len(), check_atomic(cx, &atomic));
        let Atomic { op, element, operands: mut body, compare, result, remote, post, .. } = atomic;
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
        let counts = self
            .peers
            .route(summary.peer())
            .map_or(&mut self.counts, |peer| &mut self.peers[peer].counts);
        if reached == Reached::Revoked {
            std::hint::cold_path();
            self.broken_fences.insert(summary.peer());
            self.sender.fail(
                &mut cx.queues,
                counts,
                summary,
                buffer,
                Error::Access(AccessFault::Key),
            );
        } else {
            self.sender.succeed(&mut cx.queues, counts, summary, buffer);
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
}
