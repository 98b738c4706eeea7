//! Accepts or refuses a receive, and pairs receives with messages.

use selvedge_core::{
    Backpressure, Buffer, Destination, EndpointOptions, EndpointType, Error, Filter, Peek, PeerId,
    Receive, Result,
};

use super::connect::names_a_peer;
use super::delivery::{Delivery, Envelope, Landing, PostedRecv};
use super::rendezvous::RndvRecvs;
use super::room::Want;
use super::unexpected::{Spot, Unexpected};
use super::{Connection, Context, Endpoint};
use crate::matching::{Place, PostedQueue};
use crate::queue::Queues;
use crate::transport::{Shape, Transport};
use crate::util::FifoSlot;

pub(super) struct Receiver {
    pub posted: PostedQueue<PostedRecv>,
    pub unexpected: Unexpected,
    /// Standing peeks.
    pub watches: Vec<Peek>,
    pub rndv: RndvRecvs,
    pub delivery: Delivery,
    depth: usize,
}

impl Receiver {
    pub fn new(options: &EndpointOptions, delivery: Delivery) -> Self {
        Self {
            posted: PostedQueue::default(),
            unexpected: Unexpected::new(options.unexpected_cap),
            watches: Vec::new(),
            rndv: RndvRecvs::default(),
            delivery,
            depth: options.recv_depth,
        }
    }

    /// The limit that stops a receive now, if any.
    #[inline(always)]
    pub fn backpressure(&self, queues: &Queues) -> Option<Backpressure> {
        let is_deep = self.delivery.outstanding >= self.depth;
        let full = queues.completions(self.delivery.queue).backpressure();
        full.or(is_deep.then_some(Backpressure::RecvDepth(self.depth)))
    }

    /// Where an arriving message goes, if any receive wants it.
    #[inline(always)]
    pub fn match_posted(&mut self, cx: &mut Context, envelope: Envelope) -> Option<Landing> {
        loop {
            let place = self.posted.find(envelope.label, envelope.sender)?;
            let receive = self.posted.get_mut(place)?;
            match receive.land(envelope.len, &cx.pool) {
                Ok(landing) => {
                    if receive.is_spent() {
                        self.posted.remove(place);
                    }
                    return Some(landing);
                }
                // The message is kept for the next receive.
                Err(error) => self.fail_posted(&mut cx.queues, place, error),
            }
        }
    }

    #[cold]
    #[expect(clippy::boxed_local, reason = "it is boxed to keep its caller's frame small")]
    fn fail_posted(&mut self, queues: &mut Queues, place: Place, error: Box<Error>) {
        if let Some((filter, receive)) = self.posted.remove(place) {
            self.delivery.fail(queues, filter, receive, *error);
        }
    }

    /// Fails the receives and standing peeks that name `source`, or with `None` every one.
    pub fn fail_all(&mut self, queues: &mut Queues, source: Option<PeerId>, error: &Error) {
        for (filter, receive) in self.posted.remove_all(source) {
            self.delivery.fail(queues, filter, receive, error.clone());
        }
        let fails = |peek: &mut Peek| source.is_none() || peek.filter.source == source;
        for peek in self.watches.extract_if(.., fails) {
            self.delivery.fail_watch(queues, peek, error.clone());
        }
    }

    /// Whether a receive or a standing peek waits for this peer alone.
    pub fn names(&mut self, peer: PeerId) -> bool {
        self.posted.names(peer) || self.watches.iter().any(|peek| peek.filter.source == Some(peer))
    }

    /// Cancels the oldest receive with this context, or else a standing peek.
    pub fn cancel(&mut self, queues: &mut Queues, context: u64) -> bool {
        if let Some((filter, receive)) = self.posted.cancel(context) {
            self.delivery.fail(queues, filter, receive, Error::Cancelled);
        } else if let Some(index) = self.watches.iter().position(|peek| peek.context == context) {
            self.delivery.fail_watch(queues, self.watches.remove(index), Error::Cancelled);
        } else {
            return false;
        }
        true
    }
}

/// Room for a receive to wait in.
pub(crate) struct Vacancy<'a> {
    slot: FifoSlot<'a, (Filter, PostedRecv)>,
    delivery: &'a mut Delivery,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub fn post(self, receive: Receive) {
        let Receive { destination, filter, context, silent, .. } = receive;
        self.slot.fill((filter, PostedRecv::new(destination, context, silent)));
        self.delivery.outstanding += 1;
    }
}

const READ_ONLY: &str = "a shared view can be sent, but not filled";

pub(super) fn check_writable(buffer: &Buffer) -> Result<()> {
    if buffer.is_writable() { Ok(()) } else { Err(Error::invalid(READ_ONLY)) }
}

/// Why a receive makes no sense, if it does not.
#[inline(always)]
fn fault(receive: &Receive) -> Option<&'static str> {
    match &receive.destination {
        Destination::Multi(buffer, _) if !buffer.is_contiguous() || receive.claim.is_some() => {
            Some("a multi-receive takes neither a chain nor a claim")
        }
        Destination::Single(buffer) | Destination::Multi(buffer, _) => {
            (!buffer.is_writable()).then_some(READ_ONLY)
        }
        Destination::Pooled(_) => {
            receive.silent.then_some("a silent receive into the pool would lose its message")
        }
    }
}

impl Endpoint {
    /// Whether a receive for one unclaimed message passes the checks of [`admit_recv`](Self::admit_recv).
    #[inline(always)]
    pub fn admits_at_once(&self, cx: &Context, receive: &Receive) -> bool {
        !matches!(receive.destination, Destination::Multi(..))
            && fault(receive).is_none()
            && receive.claim.is_none()
            && self.is_open()
            && self.receiver.backpressure(&cx.queues).is_none()
    }

    /// Where an admitted receive that has no message can wait, if that takes no more than putting it there.
    #[inline(always)]
    pub fn vacancy(&mut self, shape: Shape, receive: &Receive) -> Option<Vacancy<'_>> {
        if !self.attends(shape, receive.filter.source) {
            return None;
        }
        let Receiver { posted, delivery, .. } = &mut self.receiver;
        Some(Vacancy { slot: posted.spare_slot()?, delivery })
    }

    /// Whether a receive that waits for `source` would see its death.
    #[inline(always)]
    fn attends(&self, shape: Shape, source: Option<PeerId>) -> bool {
        match source {
            None => !matches!(self.connection, Connection::Ended(_)),
            named => self.peers.route(named).is_some() && !shape.probes,
        }
    }

    /// Checks a receive, and finds the message that it takes if that is here already.
    /// [`recv`](Self::recv) must follow.
    #[inline(always)]
    pub fn admit_recv(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        receive: &Receive,
    ) -> Result<Option<Spot>> {
        fault(receive).map_or(Ok(()), |reason| Err(Error::invalid(reason)))?;
        self.check_recv_room(cx)?;
        match receive.claim {
            None => self.find_or_attend(cx, transport, &receive.filter),
            Some(claim) => self.receiver.unexpected.claimed(claim).map(Some),
        }
    }

    #[inline(always)]
    pub(super) fn check_recv_room(&mut self, cx: &mut Context) -> Result<()> {
        self.check_open()?;
        match self.receiver.backpressure(&cx.queues) {
            None => Ok(()),
            Some(limit) => Err(self.would_block(cx, Want::Recv, limit)),
        }
    }

    /// Finds the oldest message that the filter takes. With none, it makes sure that a receive
    /// which waits will see its source's death.
    #[inline(always)]
    pub(super) fn find_or_attend(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        filter: &Filter,
    ) -> Result<Option<Spot>> {
        let found = self.receiver.unexpected.find(filter);
        if found.is_none() && !self.attends(transport.shape(), filter.source) {
            self.attend(cx, transport, filter.source)?;
        }
        Ok(found)
    }

    #[cold]
    fn attend(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        source: Option<PeerId>,
    ) -> Result<()> {
        self.check_source(cx, source)?;
        if self.kind != EndpointType::Dgram {
            let key = self.route(cx, transport, source)?;
            if cx.shape.probes {
                transport.watch(self.peers[key].link());
            }
        }
        Ok(())
    }

    pub(super) fn check_source(&self, cx: &Context, source: Option<PeerId>) -> Result<()> {
        match source {
            None => Ok(()),
            Some(_) if self.kind == EndpointType::Msg => Err(names_a_peer()),
            Some(peer) => cx.vectors[self.vector].lookup(peer).map(drop),
        }
    }

    /// Posts a receive, given what [`admit_recv`](Self::admit_recv) found for it.
    #[inline(always)]
    pub fn recv(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        receive: Receive,
        found: Option<Spot>,
    ) {
        let Some(spot) = found else {
            let Receiver { posted, delivery, .. } = &mut self.receiver;
            return Vacancy { slot: posted.slot(), delivery }.post(receive);
        };
        self.receiver.delivery.outstanding += 1;
        let Receive { destination, filter, context, silent, .. } = receive;
        let receive = PostedRecv::new(destination, context, silent);
        if let Some(multi) = self.take_unexpected(cx, filter, receive, spot) {
            self.go_on_receiving(cx, transport, filter, multi);
        }
    }

    /// Gives a receive a message that is here. Returns the receive if it has room for more.
    #[inline(always)]
    fn take_unexpected(
        &mut self,
        cx: &mut Context,
        filter: Filter,
        mut receive: PostedRecv,
        spot: Spot,
    ) -> Option<PostedRecv> {
        let len = self.receiver.unexpected.get(spot)?.envelope.len;
        match receive.land(len, &cx.pool) {
            Ok(landing) => self.deliver_unexpected(cx, spot, landing),
            Err(error) => {
                self.receiver.delivery.fail(&mut cx.queues, filter, receive, *error);
                return None;
            }
        }
        Some(receive).filter(|receive| !receive.is_spent())
    }

    /// Gives a multi-receive the other messages that are here, and posts what is left of it.
    #[cold]
    fn go_on_receiving(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        filter: Filter,
        multi: PostedRecv,
    ) {
        let mut left = Some(multi);
        while let Some(multi) = left.take() {
            match self.find_or_attend(cx, transport, &filter) {
                Ok(Some(spot)) => left = self.take_unexpected(cx, filter, multi, spot),
                Ok(None) => _ = self.receiver.posted.slot().fill((filter, multi)),
                Err(error) => self.receiver.delivery.fail(&mut cx.queues, filter, multi, error),
            }
        }
    }

    pub fn cancel(&mut self, cx: &mut Context, context: u64) -> bool {
        if self.receiver.cancel(&mut cx.queues, context) {
            return true;
        }
        let queued = self.sender.ops.cancellable(context);
        queued.inspect(|op| self.finish(cx, *op, Some(Error::Cancelled))).is_some()
    }
}
