//! Accepts or refuses a receive, and pairs receives with messages.

use std::hint::cold_path;
use std::mem;

use selvedge_core::provider::Report;
use selvedge_core::{Buffer, Destination, EndpointType, Error, Filter, PeerId, Receive, Result};

use super::connect::names_a_peer;
use super::delivery::Delivery;
use super::landing::{Landing, PostedRecv};
use super::pooled::BoundRecvs;
use super::receiver::Receiver;
use super::room::Want;
use super::unexpected::{Spot, Unexpected};
use super::{Connection, Context, Endpoint};
use crate::peer::Errand;
use crate::transport::Transport;
use crate::util::FifoSlot;

/// Room for a receive to wait in.
pub(crate) struct Vacancy<'a> {
    slot: FifoSlot<'a, (Filter, PostedRecv)>,
    delivery: &'a mut Delivery,
}

impl Vacancy<'_> {
    #[inline(always)]
    pub fn post(self, receive: Receive) {
        let Receive { destination, filter, context, report, .. } = receive;
        self.slot.fill((filter, PostedRecv::new(destination, context, report)));
        self.delivery.outstanding += 1;
    }
}

/// Why a receive makes no sense.
#[derive(Clone, Copy)]
enum Fault {
    ReadOnly,
    OddMulti,
    SilentPooled,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::invalid(match fault {
            Fault::ReadOnly => "a shared view can be sent, but not filled",
            Fault::OddMulti => "a multi-receive takes no chain, view of a Memory or claim",
            Fault::SilentPooled => "a silent receive into the pool would lose its message",
        })
    }
}

#[inline(always)]
pub(super) fn check_writable(buffer: &Buffer) -> Result<()> {
    if buffer.is_writable() { Ok(()) } else { Err(Fault::ReadOnly.into()) }
}

#[inline(always)]
fn check(receive: &Receive) -> Result<(), Fault> {
    let fault = match &receive.destination {
        Destination::Multi(buffer, _) if !buffer.is_contiguous() || receive.claim.is_some() => {
            Fault::OddMulti
        }
        Destination::Single(buffer) | Destination::Multi(buffer, _) if !buffer.is_writable() => {
            Fault::ReadOnly
        }
        Destination::Pooled(_) if receive.report == Report::Failure => Fault::SilentPooled,
        _ => return Ok(()),
    };
    cold_path();
    Err(fault)
}

/// Whether a receive makes sense, and takes one message that is not claimed.
#[inline(always)]
fn is_plain(receive: &Receive) -> bool {
    !matches!(receive.destination, Destination::Multi(..))
        && check(receive).is_ok()
        && receive.claim.is_none()
}

/// Makes room for the message at `spot`, unless the receive is pooled and must wait.
pub(super) fn land_unexpected(
    cx: &Context,
    (unexpected, bound): (&mut Unexpected, &mut BoundRecvs),
    filter: &Filter,
    receive: &mut PostedRecv,
    spot: Spot,
) -> Option<Landing> {
    let message = unexpected.get(spot)?;
    let must_wait = bound.must_wait(&message.origin, filter, receive)
        || receive.pooled_cap().is_some() && !message.is_eager();
    if must_wait { None } else { receive.land(message.envelope.len, &cx.pool).ok() }
}

impl Endpoint {
    /// Where a receive can wait, if all that it takes is to put it there.
    #[inline(always)]
    pub fn vacancy(
        &mut self,
        cx: &Context,
        transport: &impl Transport,
        receive: &Receive,
    ) -> Option<Vacancy<'_>> {
        self.lets_wait(cx, transport, receive.filter.source).then(|| self.vacancy_for(receive))?
    }

    /// The part of that which holds for any number of receives from one source.
    #[inline(always)]
    pub(super) fn lets_wait(
        &self,
        cx: &Context,
        transport: &impl Transport,
        source: Option<PeerId>,
    ) -> bool {
        cx.queues.completions(self.receiver.delivery.queue).backpressure().is_none()
            && (source.is_none() && !transport.may_probe() || self.attends(transport, source))
    }

    /// The rest.
    #[inline(always)]
    pub(super) fn vacancy_for(&mut self, receive: &Receive) -> Option<Vacancy<'_>> {
        let Receiver { posted, delivery, ceiling, .. } = &mut self.receiver;
        let may_wait = delivery.outstanding < *ceiling && is_plain(receive);
        may_wait.then(|| Some(Vacancy { slot: posted.spare_slot()?, delivery }))?
    }

    #[inline(always)]
    fn raise_ceiling(&mut self) {
        if self.receiver.unexpected.is_empty()
            && !self.receiver.sharing.is_awaited()
            && self.is_open()
            && !matches!(self.connection, Connection::Ended(_))
        {
            self.receiver.ceiling = self.receiver.depth;
        }
    }

    /// Whether [`admit_recv`](Self::admit_recv) would find a plain receive's message at [`Spot::HEAD`].
    #[inline(always)]
    pub fn admits_to_head(&mut self, cx: &Context, receive: &Receive) -> bool {
        is_plain(receive)
            && self.is_open()
            && self.receiver.backpressure(&cx.queues).is_none()
            && self.receiver.unexpected.lagging() == 0
            && self.receiver.unexpected.has_head_for(&receive.filter)
    }

    /// Whether a receive that waits for `source` would see its death.
    #[inline(always)]
    fn attends(&self, transport: &impl Transport, source: Option<PeerId>) -> bool {
        match source {
            None => match self.connection {
                Connection::Ended(_) => false,
                Connection::Unused => true,
                _ => !transport.may_probe(),
            },
            named => self
                .peers
                .route(named)
                .is_some_and(|peer| !(transport.may_probe() && self.peers[peer].shape.probes)),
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
        check(receive)?;
        self.check_recv_room(cx)?;
        match receive.claim {
            None => {
                let is_pooled = matches!(receive.destination, Destination::Pooled(_));
                self.find_or_attend(cx, transport, &receive.filter, is_pooled)
            }
            Some(claim) => self.receiver.unexpected.claimed(claim).map(Some),
        }
    }

    #[inline(always)]
    pub(super) fn check_recv_room(&mut self, cx: &mut Context) -> Result<()> {
        self.check_open()?;
        match self.receiver.backpressure(&cx.queues) {
            None => Ok(()),
            Some(_) if self.receiver.sharing.is_member() => {
                Err(Error::invalid("post the receive where this endpoint's receives are shared"))
            }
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
        is_pooled: bool,
    ) -> Result<Option<Spot>> {
        let found = self.find_unexpected(filter, is_pooled);
        if found.is_none() && !self.attends(transport, filter.source) {
            self.attend(cx, transport, filter.source)?;
        }
        Ok(found)
    }

    #[cold]
    pub(super) fn attend(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        source: Option<PeerId>,
    ) -> Result<()> {
        self.check_source(cx, source)?;
        if let Some(id) = source
            && cx.vectors[self.vector].get(id).is_err()
        {
            cx.agenda.tasks().errands.push(Errand::Departure(self.vector, id));
        } else if self.kind != EndpointType::Dgram {
            let key = self.route(cx, transport, source)?;
            if self.peers[key].shape.probes {
                transport.watch(self.peers[key].link());
            }
        }
        Ok(())
    }

    pub(super) fn check_source(&self, cx: &Context, source: Option<PeerId>) -> Result<()> {
        match source {
            None => Ok(()),
            Some(_) if self.kind == EndpointType::Msg => Err(names_a_peer()),
            Some(peer) if cx.vectors[self.vector].departure(peer).is_some() => Ok(()),
            Some(peer) => cx.vectors[self.vector].get(peer).map(drop),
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
            self.raise_ceiling();
            self.note_shared_receive(cx, receive.filter);
            let Receiver { posted, delivery, .. } = &mut self.receiver;
            return Vacancy { slot: posted.slot(), delivery }.post(receive);
        };
        self.receiver.delivery.outstanding += 1;
        let Receive { destination, filter, context, report, .. } = receive;
        let mut receive = PostedRecv::new(destination, context, report);
        if self.try_deliver_stored(cx, spot, &mut receive) {
            // It owns nothing now, and saying so spares a check.
            mem::forget(receive);
        } else {
            self.recv_with_care(cx, transport, filter, receive, spot);
        }
    }

    #[cold]
    #[inline(never)]
    fn recv_with_care(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        filter: Filter,
        receive: PostedRecv,
        spot: Spot,
    ) {
        let lagging = self.receiver.unexpected.lagging();
        self.go_on_receiving(cx, transport, filter, receive, spot);
        if self.receiver.unexpected.lagging() != lagging {
            // What was behind the message that it took is now free for the receives that had passed it.
            self.rematch(cx);
        }
    }

    /// Gives a receive the message at `spot`. A multi-receive goes on to the others that are here, and
    /// what is left of it is posted.
    fn go_on_receiving(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        filter: Filter,
        mut receive: PostedRecv,
        mut spot: Spot,
    ) {
        let error = loop {
            self.read_ahead(cx, &filter, spot);
            let Receiver { unexpected, bound, .. } = &mut self.receiver;
            match land_unexpected(cx, (unexpected, bound), &filter, &mut receive, spot) {
                Some(landing) => {
                    self.deliver_unexpected(cx, spot, landing, filter.source.is_some())
                }
                None => return self.bind_unexpected(cx, (None, filter, receive), spot),
            }
            if receive.is_spent() {
                return;
            }
            match self.find_or_attend(cx, transport, &filter, false) {
                Ok(Some(next)) => spot = next,
                Ok(None) => {
                    self.receiver.posted.slot().fill((filter, receive));
                    return;
                }
                Err(error) => break error,
            }
        };
        self.receiver.delivery.fail(&mut cx.queues, filter, receive, error);
    }

    pub fn cancel(&mut self, cx: &mut Context, context: u64) -> bool {
        if self.cancel_bound(cx, context) || self.receiver.cancel(&mut cx.queues, context) {
            return true;
        }
        let queued = self.sender.ops.cancellable(context);
        queued.inspect(|op| self.finish(cx, *op, Some(Error::Cancelled))).is_some()
    }
}
