//! Pooled receives whose messages are not whole yet, or find no room in the pool.
//!
//! Such a receive has no buffer of the program's, so its match need not be final. It is only *bound* to its message,
//! and completes in its sender's order. If the message is slow in coming while others wait, both go back to their
//! queues: the message *lags* there until it is whole, and the receive takes another sender's.

use std::mem;
use std::time::Duration;

use rustc_hash::FxHashMap;
use selvedge_core::provider::{Report, Span};
use selvedge_core::{Buffer, Destination, EndpointType, Error, Filter, Label, PeerId};
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::delivery::Envelope;
use super::landing::{self, Landing, PostedRecv};
use super::receiver::Receiver;
use super::recv::land_unexpected;
use super::rendezvous::Sequel;
use super::unexpected::{Body, Origin, Spot, UnexpectedMsg};
use super::{Context, Endpoint, Timer};
use crate::matching::{Age, Cancellable, Place};
use crate::util::{BoundKey, IndexList, Neighbours, PeerKey, RndvKey};

/// How often held-up receives are seen to. A message is slow once two looks have found it unfinished.
const REVIEW_PERIOD: Duration = Duration::from_millis(5);
/// So many of one sender's messages are fetched at once. That also bounds each look at its list.
const WINDOW: usize = 64;

struct Bound {
    filter: Filter,
    context: u64,
    cap: usize,
    /// Those of the receive and of the message. A claimed message has no place to go back to.
    ages: Option<(Age, Age)>,
    origin: Origin,
    envelope: Envelope,
    /// An RTS with a buffer has been fetched, and is answered once it is delivered.
    body: Body,
    buffer: Option<Buffer>,
    was_reviewed: bool,
}

impl Bound {
    fn receive(&self) -> PostedRecv {
        PostedRecv::new(Destination::Pooled(self.cap), self.context, Report::All)
    }
}

/// One sender's, in the order sent.
#[derive(Default)]
struct List {
    members: IndexList<BoundKey>,
    /// Whether a later message has gone to a receive that would take one of these, were it put back.
    is_final: bool,
}

#[derive(Default)]
pub(super) struct BoundRecvs {
    table: SlotMap<BoundKey, Bound>,
    order: Neighbours<BoundKey>,
    lists: FxHashMap<Origin, List>,
    /// Lagging messages that wait for so much room in the pool. Each has a fetch of no bytes.
    starved: Vec<(RndvKey, usize)>,
    is_review_due: bool,
    is_rematching: bool,
}

impl BoundRecvs {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn has_any_from(&self, origin: &Origin) -> bool {
        self.lists.contains_key(origin)
    }

    fn members(&self, origin: &Origin) -> impl Iterator<Item = BoundKey> {
        self.lists.get(origin).into_iter().flat_map(|list| list.members.iter(&self.order))
    }

    /// A receive has matched a message. Returns whether it must be bound, to complete behind its sender's earlier
    /// ones. A receive with its own buffer can't wait, so it makes their matches final instead.
    pub fn must_wait(&mut self, origin: &Origin, filter: &Filter, receive: &PostedRecv) -> bool {
        let takes = |(rank, key): (usize, BoundKey)| {
            let Envelope { label, sender, .. } = self.table[key].envelope;
            rank == WINDOW || filter.admits(label, filter.source.or(sender))
        };
        if self.is_empty() || !self.members(origin).enumerate().any(takes) {
            return false;
        }
        let is_pooled = receive.pooled_cap().is_some();
        self.lists.entry(origin.clone()).and_modify(|list| list.is_final |= !is_pooled);
        is_pooled
    }

    fn remove(&mut self, key: BoundKey) -> Option<Bound> {
        let bound = self.table.remove(key)?;
        let list = self.lists.get_mut(&bound.origin)?;
        list.members.remove(&mut self.order, key);
        if list.members.is_empty() {
            self.lists.remove(&bound.origin);
        }
        Some(bound)
    }

    fn move_list(&mut self, from: &Origin, to: Origin) {
        let Some(mut old) = self.lists.remove(from) else { return };
        let list = self.lists.entry(to.clone()).or_default();
        list.is_final |= old.is_final;
        while let Some(key) = old.members.front() {
            old.members.remove(&mut self.order, key);
            list.members.push_back(&mut self.order, key);
            self.table[key].origin = to.clone();
        }
    }

    fn is_final(&self, origin: &Origin) -> bool {
        self.lists.get(origin).is_none_or(|list| list.is_final)
    }
}

impl Endpoint {
    /// Whether a pooled receive with this filter has other senders to turn to.
    fn passes_lagging(&self, filter: &Filter) -> bool {
        filter.source.is_none() && self.kind == EndpointType::Rdm
    }

    /// The oldest unexpected message that a receive takes.
    #[inline(always)]
    pub(super) fn find_unexpected(&mut self, filter: &Filter, is_pooled: bool) -> Option<Spot> {
        if is_pooled && self.passes_lagging(filter) {
            self.receiver.unexpected.find_whole(filter)
        } else {
            self.receiver.unexpected.find(filter)
        }
    }

    /// The receive for an arriving message, given the `first` that takes it. One that has passed a lagging message
    /// of the same sender must not have it.
    #[cold]
    pub(super) fn find_without_overtaking(
        &mut self,
        key: PeerKey,
        envelope: Envelope,
        first: Place,
    ) -> Option<Place> {
        let lagging: SmallVec<[Label; 4]> = self.receiver.rndv.lagging(&self.peers[key]).collect();
        if lagging.is_empty() {
            self.peers[key].inbound.has_bound =
                self.receiver.bound.has_any_from(&Origin::Peer(key));
            return Some(first);
        }
        let has_passed =
            |filter: &Filter| lagging.iter().any(|label| filter.admits(*label, envelope.sender));
        let is_free = |filter: &Filter, _: &PostedRecv| {
            filter.admits(envelope.label, envelope.sender) && !has_passed(filter)
        };
        self.receiver.posted.select(is_free).first().map(|(place, _)| *place)
    }

    /// Binds the pooled receive at `place` to a message that has just arrived.
    pub(super) fn bind_arrival(
        &mut self,
        cx: &mut Context,
        place: Place,
        origin: Origin,
        envelope: Envelope,
        body: Body,
    ) {
        let posted_at = self.receiver.posted.age(Some(place));
        let Some((filter, receive)) = self.receiver.posted.remove(place) else { return };
        let ages = self.receiver.unexpected.age(None).map(|stored_at| (posted_at, stored_at));
        self.bind(cx, (filter, receive), ages, (origin, envelope, body));
    }

    /// Binds a pooled receive to the message at `spot`. One that has no age is being posted now.
    pub(super) fn bind_unexpected(
        &mut self,
        cx: &mut Context,
        (age, filter, receive): (Option<Age>, Filter, PostedRecv),
        spot: Spot,
    ) {
        let posted_at = age.unwrap_or_else(|| self.receiver.posted.age(None));
        let ages = self.receiver.unexpected.age(Some(spot)).map(|stored_at| (posted_at, stored_at));
        if let Some(UnexpectedMsg { origin, envelope, body, .. }) = self.unstore(cx, spot) {
            self.bind(cx, (filter, receive), ages, (origin, envelope, body));
        }
    }

    fn bind(
        &mut self,
        cx: &mut Context,
        (filter, receive): (Filter, PostedRecv),
        ages: Option<(Age, Age)>,
        (origin, envelope, body): (Origin, Envelope, Body),
    ) {
        if let Origin::Peer(key) = origin {
            self.peers[key].inbound.has_bound = true;
            self.peers[key].wire_up(|_| ());
        }
        let fetch = if let Body::Fetching(fetch) = body { Some(fetch) } else { None };
        let (context, cap) = (receive.context(), receive.pooled_cap().unwrap_or_default());
        let BoundRecvs { table, order, lists, .. } = &mut self.receiver.bound;
        let key = table.insert(Bound {
            filter,
            context,
            cap,
            ages,
            origin: origin.clone(),
            envelope,
            body,
            buffer: None,
            was_reviewed: false,
        });
        let list = lists.entry(origin.clone()).or_default();
        list.members.push_back(order, key);
        list.is_final |= ages.is_none();
        fetch.into_iter().for_each(|fetch| self.receiver.rndv.redirect(fetch, Sequel::Bound(key)));
        self.advance_bound(cx, &origin);
        self.watch_bound(cx);
    }

    /// The fetch for a bound receive is over.
    pub(super) fn handle_fetched(
        &mut self,
        cx: &mut Context,
        key: BoundKey,
        body: Body,
        mut buffer: Option<Buffer>,
    ) {
        let bound = &mut self.receiver.bound.table[key];
        // It may have been fetched for a receive that took less.
        cx.queues
            .drop_later(buffer.take_if(|buffer| buffer.len() < bound.envelope.len.min(bound.cap)));
        buffer.iter_mut().for_each(|buffer| buffer.truncate(bound.cap.min(buffer.len())));
        (bound.body, bound.buffer) = (body, buffer);
        let origin = bound.origin.clone();
        self.advance_bound(cx, &origin);
    }

    /// Finds buffers for a sender's bound receives, and completes those that are whole and overtake none.
    pub(super) fn advance_bound(&mut self, cx: &mut Context, origin: &Origin) {
        let (mut next, mut unfinished) =
            (self.receiver.bound.members(origin).next(), SmallVec::<[Envelope; 8]>::new());
        while let Some(key) = next.filter(|_| unfinished.len() < WINDOW) {
            let BoundRecvs { lists, order, .. } = &self.receiver.bound;
            next = lists[origin].members.behind(order, key);
            match self.supply(cx, key) {
                Ok(()) => {}
                Err(error)
                    if matches!(error, Error::PoolExhausted { .. })
                        || self.receiver.bound.is_final(origin) =>
                {
                    return self.review_later(cx);
                }
                // The system has refused memory. The message is kept for the next receive.
                Err(error) => return self.unbind(cx, origin, Some((key, error))),
            }
            let Bound { filter, envelope, body, .. } = &self.receiver.bound.table[key];
            let takes =
                |earlier: &Envelope| filter.admits(earlier.label, filter.source.or(earlier.sender));
            if matches!(body, Body::Fetching(_)) || unfinished.iter().any(takes) {
                unfinished.push(*envelope);
            } else {
                self.complete_bound(cx, key);
            }
        }
    }

    /// Gives a bound receive its buffer, and starts to fetch its payload.
    fn supply(&mut self, cx: &mut Context, key: BoundKey) -> Result<(), Error> {
        let bound = &mut self.receiver.bound.table[key];
        if bound.buffer.is_some() || matches!(bound.body, Body::Fetching(_) | Body::Lost(_)) {
            return Ok(());
        }
        let len = bound.envelope.len.min(bound.cap);
        // Slow senders' payloads may be what fills the pool, and they must hold up no message that is whole.
        let may_use_heap =
            !matches!(bound.body, Body::Rts(_)) && self.receiver.rndv.fills_pool_buffers();
        let buffer = landing::alloc(&cx.pool, len)
            .or_else(|error| may_use_heap.then(|| Buffer::zeroed(len)).ok_or(error))?;
        match (&bound.body, &bound.origin) {
            (Body::Rts(rts), Origin::Peer(peer)) if !buffer.is_empty() => {
                let (message, landing) =
                    ((*peer, *rts, bound.envelope), Landing::pooled(buffer, bound.context));
                let fetch = self.fetch(cx, message, landing, Some(Sequel::Bound(key)));
                self.receiver.bound.table[key].body = Body::Fetching(fetch);
            }
            _ => bound.buffer = Some(buffer),
        }
        Ok(())
    }

    fn complete_bound(&mut self, cx: &mut Context, key: BoundKey) {
        let Some(Bound { context, origin, envelope, body, buffer, .. }) =
            self.receiver.bound.remove(key)
        else {
            return;
        };
        if let (Body::Rts(rts), Origin::Peer(peer)) = (&body, &origin) {
            self.forget_read_ahead(*peer, rts.op);
            self.peers[*peer].ack(&mut cx.agenda, rts.op, None);
        }
        let landing = Landing::pooled(buffer.unwrap_or_else(|| Buffer::zeroed(0)), context);
        let (delivery, queues, sender) =
            (&mut self.receiver.delivery, &mut cx.queues, origin.identity(&self.peers));
        match body {
            Body::Short(bytes) => delivery.deliver(
                queues,
                landing,
                envelope,
                Span::from(&bytes).take(envelope.len),
                sender,
            ),
            Body::Long(bytes) => {
                delivery.deliver(queues, landing, envelope, (&bytes).into(), sender)
            }
            Body::Lost(error) => delivery.complete(queues, landing, envelope, Some(*error), sender),
            Body::Rts(_) | Body::Fetching(_) => {
                delivery.complete(queues, landing, envelope, None, sender)
            }
        }
    }

    /// Has the bound receives seen to if other messages wait.
    pub(super) fn watch_bound(&mut self, cx: &mut Context) {
        if !self.receiver.bound.is_empty() && !self.receiver.unexpected.is_empty() {
            self.review_later(cx);
        }
    }

    fn review_later(&mut self, cx: &mut Context) {
        if !mem::replace(&mut self.receiver.bound.is_review_due, true) {
            cx.timers.set(REVIEW_PERIOD, self.key, Timer::Pooled);
        }
    }

    /// Tries the pool again, and frees the receives that a slow message keeps from others.
    pub(super) fn review_bound(&mut self, cx: &mut Context) {
        self.receiver.bound.is_review_due = false;
        for (fetch, len) in mem::take(&mut self.receiver.bound.starved) {
            if !self.receiver.rndv.is_stored(fetch)
                || cx.pool.alloc(len).map(|room| cx.queues.drop_later(Some(room))).is_ok()
            {
                self.end_rndv(cx, fetch, None);
            } else {
                self.receiver.bound.starved.push((fetch, len));
                self.review_later(cx);
            }
        }
        for origin in self.receiver.bound.lists.keys().cloned().collect::<Vec<_>>() {
            self.advance_bound(cx, &origin);
            let keys: Vec<_> = self.receiver.bound.members(&origin).take(WINDOW).collect();
            let Some(first) = keys.first().filter(|_| !self.receiver.bound.is_final(&origin))
            else {
                continue;
            };
            let is_wanted = keys.iter().any(|key| {
                let filter = self.receiver.bound.table[*key].filter;
                self.passes_lagging(&filter)
                    && self.receiver.unexpected.find_whole(&filter).is_some()
            });
            let first = &mut self.receiver.bound.table[*first];
            if !is_wanted || !matches!(first.body, Body::Fetching(_) | Body::Rts(_)) {
                continue;
            }
            if !mem::replace(&mut first.was_reviewed, true) {
                self.review_later(cx);
                continue;
            }
            if let (Body::Rts(rts), Origin::Peer(peer)) = (&first.body, &origin) {
                let (message, len) =
                    ((*peer, *rts, first.envelope), first.envelope.len.min(first.cap));
                let fetch = self.start_fetch(
                    cx,
                    message,
                    Landing::pooled(Buffer::zeroed(0), 0),
                    Some(Sequel::Store),
                );
                self.receiver.bound.table[keys[0]].body = Body::Fetching(fetch);
                self.receiver.bound.starved.push((fetch, len));
                self.review_later(cx);
            }
            self.unbind(cx, &origin, None);
        }
    }

    /// Puts a sender's bound receives and their messages back in their queues, but for one receive that `fails`.
    fn unbind(&mut self, cx: &mut Context, origin: &Origin, mut fails: Option<(BoundKey, Error)>) {
        let mut receives = Vec::new();
        for key in self.receiver.bound.members(origin).collect::<Vec<_>>() {
            let Some(bound) = self.receiver.bound.remove(key) else { continue };
            let (receive, Bound { filter, ages, origin, envelope, mut body, buffer, .. }) =
                (bound.receive(), bound);
            let (posted_at, stored_at) = ages.expect("a list with a claimed message is final");
            match (&body, &origin, &buffer) {
                (Body::Fetching(fetch), ..) => self.receiver.rndv.redirect(*fetch, Sequel::Store),
                (Body::Rts(rts), Origin::Peer(peer), Some(fetched)) => {
                    body = self.keep_fetched(cx, (*peer, *rts, envelope), fetched)
                }
                _ => {}
            }
            cx.queues.drop_later(buffer);
            self.restore(stored_at, origin, envelope, body);
            match fails.take_if(|(failing, _)| *failing == key) {
                Some((_, error)) => {
                    self.receiver.delivery.fail(&mut cx.queues, filter, receive, error)
                }
                None => receives.push((posted_at, filter, receive)),
            }
        }
        self.receiver.posted.restore(receives);
        self.rematch(cx);
    }

    /// Offers the unexpected messages to every posted receive, after some were put back or have become whole.
    pub(super) fn rematch(&mut self, cx: &mut Context) {
        // A call from within starts the outer one again.
        if mem::replace(&mut self.receiver.bound.is_rematching, true) {
            return;
        }
        while !self.receiver.unexpected.is_empty() && self.rematch_once(cx) {}
        self.receiver.bound.is_rematching = false;
        self.review_watches(cx);
        self.watch_bound(cx);
    }

    /// Returns whether it has to start again, since a receive was put back or a lagging message taken.
    fn rematch_once(&mut self, cx: &mut Context) -> bool {
        let state =
            |receiver: &Receiver| (receiver.posted.restorations(), receiver.unexpected.lagging());
        let before = state(&self.receiver);
        for (place, filter) in self.receiver.posted.select(|_, _| true) {
            while let Some((_, receive)) = self.receiver.posted.get_mut(place) {
                let is_pooled = receive.pooled_cap().is_some();
                let Some(spot) = self.find_unexpected(&filter, is_pooled) else { break };
                let Receiver { posted, unexpected, bound, .. } = &mut self.receiver;
                let Some((_, receive)) = posted.get_mut(place) else { break };
                let landing = land_unexpected(cx, (unexpected, bound), &filter, receive, spot);
                let (age, is_over) = (
                    posted.age(Some(place)),
                    landing.is_none()
                        || posted.get_mut(place).is_some_and(|(_, receive)| receive.is_spent()),
                );
                match (landing, if is_over { posted.remove(place) } else { None }) {
                    (Some(landing), _) => {
                        self.deliver_unexpected(cx, spot, landing, filter.source.is_some())
                    }
                    (None, Some((_, receive))) => {
                        self.bind_unexpected(cx, (Some(age), filter, receive), spot)
                    }
                    (None, None) => {}
                }
                if state(&self.receiver) != before {
                    return true;
                }
            }
        }
        false
    }

    /// Fails one of the chosen bound receives, whose message goes back among the unexpected. Returns whether there was one.
    fn fail_bound(
        &mut self,
        cx: &mut Context,
        is_chosen: impl Fn(&Bound) -> bool,
        error: &Error,
    ) -> bool {
        let all = &self.receiver.bound;
        let found =
            all.table.iter().find(|(_, bound)| is_chosen(bound) && !all.is_final(&bound.origin));
        let Some((key, origin)) = found.map(|(key, bound)| (key, bound.origin.clone())) else {
            return false;
        };
        self.unbind(cx, &origin, Some((key, error.clone())));
        true
    }

    pub(super) fn cancel_bound(&mut self, cx: &mut Context, context: u64) -> bool {
        self.fail_bound(cx, |bound| bound.context == context, &Error::Cancelled)
    }

    pub(super) fn fail_bound_from(&mut self, cx: &mut Context, source: PeerId, error: &Error) {
        while self.fail_bound(cx, |bound| bound.filter.source == Some(source), error) {}
    }

    /// Cancels those that still wait for the pool, once there are no peers.
    pub(super) fn cancel_all_bound(&mut self, cx: &mut Context) {
        for (_, mut bound) in mem::take(&mut self.receiver.bound).table {
            cx.queues.drop_later(bound.buffer.take());
            self.receiver.delivery.fail(
                &mut cx.queues,
                bound.filter,
                bound.receive(),
                Error::Cancelled,
            );
        }
    }

    /// Marks as lost the bound messages whose payloads a peer has yet to be asked for.
    pub(super) fn lose_bound(&mut self, peer: PeerKey, error: &Error) {
        for key in self.receiver.bound.members(&Origin::Peer(peer)).collect::<Vec<_>>() {
            let bound = &mut self.receiver.bound.table[key];
            match (&bound.body, &bound.buffer) {
                (Body::Rts(_), Some(fetched)) if fetched.len() == bound.envelope.len => {
                    bound.body = Body::Long(fetched.to_vec())
                }
                (Body::Rts(_), _) => bound.body = Body::Lost(error.clone().into()),
                _ => {}
            }
        }
    }

    /// Cuts those that wait for the pool loose from a peer that has gone.
    pub(super) fn orphan_bound(&mut self, peer: PeerKey) {
        self.receiver
            .bound
            .move_list(&Origin::Peer(peer), Origin::Departed(self.peers[peer].identity.clone()));
    }

    /// Gives them to their sender's new link, so that its later messages wait behind them.
    pub(super) fn adopt_bound(&mut self, peer: PeerKey) {
        let (bound, identity) = (&mut self.receiver.bound, &self.peers[peer].identity);
        let left = Origin::Departed(identity.clone());
        if bound.has_any_from(&left)
            && bound
                .members(&left)
                .all(|key| bound.table[key].origin.identity(&self.peers) == identity)
        {
            bound.move_list(&left, Origin::Peer(peer));
            self.peers[peer].inbound.has_bound = true;
        }
    }
}
