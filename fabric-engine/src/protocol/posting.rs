//! Accepts or refuses sends, RMA and atomics.

use selvedge_core::{
    Access, Atomic, Backpressure, Buffer, CompletionLevel, EndpointType, Error, Failure, Message,
    Post, Remote, Result, Rma,
};

use super::outbound::{Op, Work};
use super::room::Want;
use super::{Endpoint, Protocol};
use crate::table::Id;
use crate::wire::{Label, Reach};
use crate::{LinkId, Transport};

/// The most bytes of injects and atomics that may wait, copied, for one peer.
pub(super) const MAX_INJECTED_BYTES: usize = 16 << 20;

#[inline]
fn check_size(what: &'static str, len: usize, limit: usize) -> Result<()> {
    if len > limit { Err(Error::too_large(what, len, limit)) } else { Ok(()) }
}

pub(super) fn check_writable(buffer: &Buffer) -> Result<()> {
    if buffer.is_writable() {
        Ok(())
    } else {
        Err(Error::invalid("a shared view can be sent, but not filled"))
    }
}

impl Protocol {
    /// The limit that stops a post to this link now, if any.
    pub(super) fn send_limit(
        &self,
        id: Id<Endpoint>,
        link: Option<LinkId>,
    ) -> Option<Backpressure> {
        let endpoint = &self.endpoints[id];
        if let Some(size) = self.queues.full(endpoint.bindings.send_queue) {
            return Some(Backpressure::QueueSize(size));
        }
        let link = &self.links[link?];
        // Every peer may have one, so that stalled peers can't stop traffic with the others.
        if endpoint.sends >= endpoint.settings.send_depth && link.outstanding > 0 {
            return Some(Backpressure::SendDepth(endpoint.settings.send_depth));
        }
        if link.outstanding >= endpoint.settings.peer_depth {
            return Some(Backpressure::PeerDepth(endpoint.settings.peer_depth));
        }
        (link.injected_bytes >= MAX_INJECTED_BYTES)
            .then_some(Backpressure::InjectedBytes(MAX_INJECTED_BYTES))
    }

    fn admit(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        post: Post,
    ) -> Result<LinkId> {
        self.endpoints[id].check_open()?;
        let link = self.route(transport, id, post.peer)?;
        match self.send_limit(id, Some(link)) {
            None => Ok(link),
            Some(limit) => Err(self.would_block(id, Want::Send(post.peer), limit)),
        }
    }

    /// Checks a message, and finds its link.
    pub fn admit_message<P>(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        message: &Message<P>,
        len: usize,
    ) -> Result<LinkId> {
        let endpoint = &self.endpoints[id];
        if endpoint.kind == EndpointType::Dgram {
            check_size("a datagram", len, endpoint.limits.max_message)?;
            if message.level == CompletionLevel::Delivery || message.post.fence {
                return Err(Error::unsupported(
                    "delivery completion and fences on datagram endpoints",
                ));
            }
        }
        self.admit(transport, id, message.post)
    }

    pub fn send_copy(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        message: Message<&[u8]>,
    ) -> Result<()> {
        let len = message.payload.len();
        check_size("an inject", len, self.endpoints[id].limits.max_inject)?;
        let link = self.admit_message(transport, id, &message, len)?;
        self.queue_message(transport, link, message.map(Buffer::from), true);
        Ok(())
    }

    /// Sends a message that was admitted to `link`.
    pub fn send(&mut self, transport: &mut impl Transport, link: LinkId, message: Message) {
        self.queue_message(transport, link, message, false);
    }

    fn queue_message(
        &mut self,
        transport: &mut impl Transport,
        link: LinkId,
        message: Message,
        injected: bool,
    ) {
        let work = Work::Send {
            label: Label { tag: message.tag, data: message.data },
            level: message.level,
        };
        let op =
            self.new_op(link, message.post, work, message.payload.len(), Some(message.payload));
        self.queue(transport, Op { injected, ..op });
    }

    fn new_op(
        &mut self,
        link: LinkId,
        post: Post,
        work: Work,
        len: usize,
        buffer: Option<Buffer>,
    ) -> Op {
        Op::new(link, self.next_serial(), post, work, len, buffer)
    }

    fn enrol(&mut self, op: Op) -> Id<Op> {
        let link = &mut self.links[op.link];
        link.outstanding += 1;
        link.injected_bytes += op.copied_bytes();
        self.endpoints[link.endpoint].sends += 1;
        self.ops.insert(op)
    }

    fn queue(&mut self, transport: &mut impl Transport, op: Op) {
        let link = op.link;
        let op = self.enrol(op);
        self.links[link].backlog.push_back(&mut self.order, op);
        self.pump(transport, link);
        if !self.links[link].backlog.is_empty() {
            self.stalled = true;
            self.endpoints[self.links[link].endpoint].statistics.stalls += 1;
        }
    }

    fn admit_remote(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        post: Post,
    ) -> Result<LinkId> {
        if self.endpoints[id].kind == EndpointType::Dgram {
            return Err(Error::unsupported("RMA and atomics on datagram endpoints"));
        }
        self.admit(transport, id, post)
    }

    /// Queues a remote access, or completes it with an error if its own token forbids it.
    fn queue_remote(
        &mut self,
        transport: &mut impl Transport,
        op: Op,
        remote: Remote,
        access: Access,
    ) {
        match remote.token.permits(access, remote.offset, op.len as u64) {
            Ok(()) => self.queue(transport, Op { device_key: remote.token.device_key(), ..op }),
            Err(fault) => {
                let op = self.enrol(op);
                self.finish(op, Some(Error::Access(fault)));
            }
        }
    }

    /// Posts a read or a write, as `access` says.
    pub fn rma(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        rma: Rma,
        access: Access,
    ) -> Result<(), Failure> {
        let Rma { buffer, remote, data, post, .. } = rma;
        let reach = Reach { key: remote.token.key(), offset: remote.offset, len: buffer.len() };
        let (work, checked) = match (access, data) {
            (Access::READ, None) => (Work::Read { reach }, check_writable(&buffer)),
            (Access::READ, Some(_)) => {
                (Work::Read { reach }, Err(Error::invalid("only a write carries remote CQ data")))
            }
            _ => (Work::Write { reach, data }, Ok(())),
        };
        let link = match checked.and_then(|()| self.admit_remote(transport, id, post)) {
            Ok(link) => link,
            Err(error) => return Err(Failure::new(error, buffer)),
        };
        let op = self.new_op(link, post, work, reach.len, Some(buffer));
        self.queue_remote(transport, op, remote, access);
        Ok(())
    }

    pub fn atomic(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        atomic: Atomic,
    ) -> Result<(), Failure> {
        let (len, limit) = (atomic.operands.len(), self.shape.limits(EndpointType::Rdm).max_atomic);
        let admitted = atomic
            .check()
            .and_then(|()| check_size("an atomic", len, limit))
            .and_then(|()| atomic.result.as_ref().map_or(Ok(()), check_writable))
            .and_then(|()| self.admit_remote(transport, id, atomic.post));
        let Atomic {
            op: action, element, operands: mut body, compare, result, remote, post, ..
        } = atomic;
        let link = match admitted {
            Ok(link) => link,
            Err(error) => return Err(Failure::new(error, result)),
        };
        body.extend(compare.into_iter().flat_map(|(_, values)| values));
        let (reach, access) = (
            Reach { key: remote.token.key(), offset: remote.offset, len },
            action.access(result.is_some()),
        );
        let op =
            self.new_op(link, post, Work::Atomic { reach, action, element, body }, len, result);
        self.queue_remote(transport, op, remote, access);
        Ok(())
    }
}
