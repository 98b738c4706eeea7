//! Receives: posting them, matching them and completing them.

use std::sync::Arc;

use selvedge_core::provider::{Carver, Pool};
use selvedge_core::{
    Address, Backpressure, Buffer, Completion, CompletionKind, Counted, Destination, EndpointType,
    Error, Filter, Peek, PeerId, Receive, Result,
};

use super::posting::check_writable;
use super::room::Want;
use super::routes::names_a_peer;
use super::{Endpoint, Protocol};
use crate::Transport;
use crate::matching::Cancellable;
use crate::table::Id;
use crate::wire::Label;

/// What a receiver learns of a message.
#[derive(Clone)]
pub(super) struct Envelope {
    pub label: Label,
    pub len: usize,
    pub sender: Option<PeerId>,
    pub stranger: Option<Address>,
}

impl Envelope {
    pub fn entry(
        self,
        kind: CompletionKind,
        context: u64,
        len: usize,
        buffer: Option<Buffer>,
    ) -> Completion {
        let entry = Completion::new(kind, context, len, buffer).with_peer(self.sender);
        entry.with_tag(self.label.tag).with_data(self.label.data).with_unknown_sender(self.stranger)
    }
}

/// Held by a multi-receive and by each of its unfinished messages. The last holder's entry is last.
type Turn = Arc<()>;

pub(super) struct Multi {
    carver: Carver,
    min_free: usize,
    turn: Turn,
}

pub(super) enum Target {
    Single(Buffer),
    Multi(Box<Multi>),
    Pooled(usize),
}

/// A receive that has no message yet.
pub(super) struct Waiting {
    pub context: u64,
    pub silent: bool,
    pub target: Target,
}

impl Cancellable for Waiting {
    fn context(&self) -> u64 {
        self.context
    }
}

/// Where one matched message goes.
pub(super) struct Landing {
    pub buffer: Buffer,
    pub context: u64,
    silent: bool,
    turn: Option<Turn>,
}

impl Waiting {
    /// For a multi-receive that will have room left, a piece for a message of `len` bytes.
    fn piece(&mut self, len: usize) -> Option<Landing> {
        let Target::Multi(multi) = &mut self.target else { return None };
        if multi.carver.remaining().saturating_sub(len.max(1)) < multi.min_free.max(1) {
            return None;
        }
        let (buffer, turn) = (multi.carver.cut(len), Some(multi.turn.clone()));
        Some(Landing { buffer, context: self.context, silent: self.silent, turn })
    }

    /// Uses the receive up on a message of `len` bytes.
    fn land(self, len: usize, pool: &Pool) -> Result<Landing, Box<(Self, Error)>> {
        let (buffer, turn) = match self.target {
            Target::Single(buffer) => (buffer, None),
            Target::Multi(mut multi) => (multi.carver.cut(len), Some(multi.turn)),
            Target::Pooled(cap) => match pool.alloc(len.min(cap)) {
                Ok(buffer) => (buffer, None),
                // Keeping a message that no pool buffer could ever hold would fail every later receive.
                Err(Error::PoolExhausted { len, cap, .. })
                    if len.checked_next_power_of_two().is_none_or(|size| size > cap) =>
                {
                    (Buffer::zeroed(0), None)
                }
                Err(error) => return Err(Box::new((self, error))),
            },
        };
        Ok(Landing { buffer, context: self.context, silent: self.silent, turn })
    }
}

impl Protocol {
    /// The limit that stops a receive now, if any.
    #[inline]
    pub(super) fn recv_limit(&self, id: Id<Endpoint>) -> Option<Backpressure> {
        let endpoint = &self.endpoints[id];
        let too_many = endpoint.receives >= endpoint.settings.recv_depth;
        let full = self.queues.full(endpoint.bindings.recv_queue).map(Backpressure::QueueSize);
        full.or(too_many.then_some(Backpressure::RecvDepth(endpoint.settings.recv_depth)))
    }

    /// Checks that a receive or standing peek with this filter may be posted. If it will wait on
    /// a named peer, this connects, so that the peer's death is seen.
    pub(super) fn admit_filter(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        filter: &Filter,
    ) -> Result<()> {
        self.endpoints[id].check_open()?;
        if let Some(limit) = self.recv_limit(id) {
            return Err(self.would_block(id, Want::Recv, limit));
        }
        self.attend_source(transport, id, filter)
    }

    /// Makes sure that a receive which has to wait will see its source's death.
    fn attend_source(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        filter: &Filter,
    ) -> Result<()> {
        if self.endpoints[id].attends(filter.source, self.shape.probes) {
            return Ok(());
        }
        self.check_source(id, filter)?;
        let endpoint = &mut self.endpoints[id];
        if endpoint.kind == EndpointType::Dgram || endpoint.unexpected.find(filter).is_some() {
            return Ok(());
        }
        let link = self.route(transport, id, filter.source)?;
        if self.shape.probes {
            transport.watch(link);
        }
        Ok(())
    }

    pub(super) fn check_source(&self, id: Id<Endpoint>, filter: &Filter) -> Result<()> {
        let endpoint = &self.endpoints[id];
        match filter.source {
            None => Ok(()),
            Some(_) if endpoint.kind == EndpointType::Msg => Err(names_a_peer()),
            Some(peer) => self.vectors[endpoint.bindings.vector].lookup(peer).map(drop),
        }
    }

    pub fn admit_receive(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        receive: &Receive,
    ) -> Result<()> {
        match &receive.destination {
            Destination::Multi(buffer, _) if !buffer.is_contiguous() || receive.claim.is_some() => {
                return Err(Error::invalid("a multi-receive takes neither a chain nor a claim"));
            }
            Destination::Single(buffer) | Destination::Multi(buffer, _) => check_writable(buffer)?,
            Destination::Pooled(_) if receive.silent => {
                return Err(Error::invalid(
                    "a silent receive into the pool would lose its message",
                ));
            }
            Destination::Pooled(_) => {}
        }
        let Some(claim) = receive.claim else {
            return self.admit_filter(transport, id, &receive.filter);
        };
        self.endpoints[id].check_claim(claim)?;
        self.recv_limit(id).map_or(Ok(()), |limit| Err(self.would_block(id, Want::Recv, limit)))
    }

    /// Posts a receive that was admitted.
    pub fn recv(&mut self, transport: &mut impl Transport, id: Id<Endpoint>, receive: Receive) {
        self.endpoints[id].receives += 1;
        let Receive { destination, filter, claim, context, silent, .. } = receive;
        let target = match destination {
            Destination::Single(buffer) => Target::Single(buffer),
            Destination::Pooled(cap) => Target::Pooled(cap),
            Destination::Multi(buffer, min_free) => Target::Multi(Box::new(Multi {
                carver: Carver::new(buffer),
                min_free,
                turn: Turn::default(),
            })),
        };
        let mut waiting = Waiting { context, silent, target };
        while let Some((spot, len)) = self.endpoints[id].find_stored(&filter, claim) {
            if let Some(piece) = waiting.piece(len) {
                self.deliver_stored(id, spot, piece);
                continue;
            }
            return match waiting.land(len, &self.pool) {
                Ok(landing) => self.deliver_stored(id, spot, landing),
                Err(failed) => self.fail_waiting(id, filter, failed.0, failed.1),
            };
        }
        // A multi-receive may have been admitted for stored messages that it has now used up.
        if let Err(error) = self.attend_source(transport, id, &filter) {
            return self.fail_waiting(id, filter, waiting, error);
        }
        self.endpoints[id].posted.slot().fill(filter, waiting);
    }

    /// Where an arriving message goes, if a receive wants it.
    pub(super) fn match_posted(
        &mut self,
        id: Id<Endpoint>,
        envelope: &Envelope,
    ) -> Option<Landing> {
        loop {
            let posted = &mut self.endpoints[id].posted;
            let place = posted.find(envelope.label.tag, envelope.sender)?;
            if let Some(piece) = posted.get_mut(place)?.piece(envelope.len) {
                return Some(piece);
            }
            match posted.remove(place)?.land(envelope.len, &self.pool) {
                Ok(landing) => return Some(landing),
                // The message is kept for the next receive.
                Err(failed) => self.fail_waiting(id, Filter::default(), failed.0, failed.1),
            }
        }
    }

    /// Completes a receive whose message is in its buffer.
    pub(super) fn received(&mut self, id: Id<Endpoint>, landing: Landing, envelope: Envelope) {
        let (len, room) = (envelope.len, landing.buffer.len());
        let endpoint = &mut self.endpoints[id];
        endpoint.statistics.messages_received += 1;
        endpoint.statistics.bytes_received += len.min(room) as u64;
        let error = (len > room).then_some(Error::truncated(len, room));
        self.end_landing(id, landing, envelope, len.min(room), error);
    }

    pub(super) fn end_landing(
        &mut self,
        id: Id<Endpoint>,
        landing: Landing,
        envelope: Envelope,
        len: usize,
        error: Option<Error>,
    ) {
        let Landing { buffer, context, silent, turn } = landing;
        let entry = envelope.entry(CompletionKind::Recv, context, len, Some(buffer));
        self.end_receive(id, entry, silent, turn, error);
    }

    fn end_receive(
        &mut self,
        id: Id<Endpoint>,
        entry: Completion,
        silent: bool,
        turn: Option<Turn>,
        error: Option<Error>,
    ) {
        let (endpoint, is_multi) = (&mut self.endpoints[id], turn.is_some());
        let is_last = turn.is_none_or(|turn| Arc::into_inner(turn).is_some());
        endpoint.receives -= usize::from(is_last);
        endpoint.count(&mut self.queues, Counted::Receives, error.is_none());
        let mut entry = entry.with_last(is_last).with_multi(is_multi);
        match error {
            Some(error) => entry = entry.with_error(error),
            // Even a silent multi-receive says when its buffer is free.
            None if silent && !is_last => return,
            None if silent && !is_multi => return self.litter.extend(entry.take_buffer()),
            None => {}
        }
        self.queues.complete(endpoint.bindings.recv_queue, entry);
    }

    fn fail_waiting(&mut self, id: Id<Endpoint>, filter: Filter, waiting: Waiting, error: Error) {
        let (buffer, turn) = match waiting.target {
            Target::Single(buffer) => (Some(buffer), None),
            Target::Multi(multi) => (Some(multi.carver.finish()), Some(multi.turn)),
            Target::Pooled(_) => (None, None),
        };
        let entry = Completion::new(CompletionKind::Recv, waiting.context, 0, buffer);
        self.end_receive(
            id,
            entry.with_tag(filter.tag).with_peer(filter.source),
            false,
            turn,
            Some(error),
        );
    }

    /// Fails the receives and standing peeks that name `source`, or with `None` every one.
    pub(super) fn fail_receives(
        &mut self,
        id: Id<Endpoint>,
        source: Option<PeerId>,
        error: &Error,
    ) {
        for (filter, waiting) in self.endpoints[id].posted.remove_all(source) {
            self.fail_waiting(id, filter, waiting, error.clone());
        }
        let endpoint = &mut self.endpoints[id];
        let fails = |peek: &mut Peek| source.is_none() || peek.filter.source == source;
        for peek in endpoint.watches.extract_if(.., fails).collect::<Vec<_>>() {
            endpoint.fail_watch(&mut self.queues, peek, error.clone());
        }
    }

    pub fn cancel(&mut self, id: Id<Endpoint>, context: u64) -> bool {
        let endpoint = &mut self.endpoints[id];
        if let Some((filter, waiting)) = endpoint.posted.cancel(context) {
            self.fail_waiting(id, filter, waiting, Error::Cancelled);
        } else if let Some(index) = endpoint.watches.iter().position(|peek| peek.context == context)
        {
            let peek = endpoint.watches.remove(index);
            endpoint.fail_watch(&mut self.queues, peek, Error::Cancelled);
        } else {
            return self.cancel_queued(id, context);
        }
        true
    }
}
