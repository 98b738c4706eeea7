//! What an endpoint keeps for each peer: its credits, what waits to go to it, and its link.

mod agenda;
mod credits;
mod directory;
mod link;
mod ops;
mod outlet;
mod resume;
mod session;
mod vector;

use std::collections::VecDeque;
use std::mem;

pub(crate) use agenda::{Agenda, Errand};
use credits::Credits;
pub(crate) use directory::Directory;
use link::Link;
use ops::SendQueue;
pub(crate) use ops::{Inject, Ops};
pub(crate) use outlet::Outlet;
use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, Address, Identity, Label, PeerId, Statistics};
pub(crate) use session::{Keep, Session};
pub(crate) use vector::{Replica, Vector};

use crate::proto::race;
use crate::proto::rma::RmaTarget;
use crate::transport::{Cause, LinkId, Shape, Transport, cause};
use crate::util::{IndexList, OpKey, PeerKey, RndvKey, SlotPtr};
use crate::wire::{Caching, Frame, Grant, Handling, RemoteRange, Violation};
use crate::wireup::{Disconnect, Handshake, LinkState};

/// The most operations that any setting lets wait on one peer. A peer past it is faulty.
pub(crate) const MAX_PEER_DEPTH: usize = 1 << 22;
/// The most bytes of injects and atomics that may wait, copied, for one peer.
pub(crate) const MAX_COPIED_BYTES: usize = 16 << 20;

/// A payload that the peer asked for, going out in frames.
pub(crate) struct Stream {
    pub source: Source,
    pub at: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Message { op: OpKey, recv: u64, caching: Caching },
    Region { op: u64, range: RemoteRange },
}

/// What the peer has started here.
#[derive(Default)]
pub(crate) struct Inbound {
    /// Its RTSs that no receive has matched.
    pub unmatched: usize,
    pub receives: IndexList<RndvKey>,
    /// Whether a pooled receive may be waiting for one of its messages, which later ones must not overtake.
    pub has_bound: bool,
    /// Made for its first race.
    pub races: Option<Box<race::Records>>,
    pub rma: RmaTarget,
    /// Entries for its writes that wait for room in the queue.
    pub held: usize,
    pub streams: VecDeque<Stream>,
}

/// What was under way with a peer when it was removed from the address vector.
pub(crate) struct Removal {
    pub ops: Vec<OpKey>,
    pub receives: Vec<RndvKey>,
}

impl Removal {
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty() && self.receives.is_empty()
    }
}

pub(crate) type PeerPtr = SlotPtr<Peer>;

/// One incarnation of the endpoint at an address.
pub(crate) struct Peer {
    key: PeerKey,
    /// Its incarnation is the default until the peer has told it.
    pub identity: Identity,
    /// Its place in the address vector, if it has one.
    pub id: Option<PeerId>,
    pub inbound: Inbound,
    /// Its counters. Gauges are taken when they are asked for.
    pub counts: Statistics,
    link: Link,
    /// That of its link.
    pub shape: Shape,
    handshake: Handshake,
    credits: Credits,
    /// Frames that need no credit and keep no order with operations.
    control: VecDeque<(Frame, Vec<u8>)>,
    control_bytes: usize,
    queue: SendQueue,
    /// Only if the shape resumes.
    session: Option<Box<Session>>,
    /// Whether posts to its address went to it last, which they must do again to keep their order.
    pub is_chosen: bool,
    /// Whether this side has dropped operations or receives, whose answers or chunks may yet come.
    pub has_strays: bool,
    /// Whether a payload or an answer has moved since this was cleared.
    pub has_headway: bool,
    /// Set from its removal until its link has been asked to close, or is wanted again.
    pub removal: Option<Box<Removal>>,
    /// The messages that it never read, once it has ended.
    pub unread: Vec<(Label, Vec<u8>)>,
    /// Whether it was sent such messages.
    pub is_successor: bool,
}

impl Peer {
    #[inline(always)]
    pub fn count_arrivals(&mut self, messages: usize, bytes: usize) {
        self.counts.messages_received += messages as u64;
        self.counts.bytes_received = self.counts.bytes_received.wrapping_add(bytes as u64);
    }

    pub fn new(
        key: PeerKey,
        identity: Identity,
        link: LinkId,
        handshake: Handshake,
        session: Option<Session>,
        shape: Shape,
    ) -> Self {
        let mut peer = Self {
            key,
            identity,
            id: None,
            inbound: Inbound::default(),
            counts: Statistics::default(),
            link: Link::new(link),
            shape,
            handshake,
            credits: Credits::new(shape),
            control: VecDeque::new(),
            control_bytes: 0,
            queue: SendQueue::default(),
            session: session.map(Box::new),
            is_chosen: false,
            has_strays: false,
            has_headway: false,
            removal: None,
            unread: Vec::new(),
            is_successor: false,
        };
        peer.wire_up(|_| ());
        peer
    }

    #[inline(always)]
    pub fn key(&self) -> PeerKey {
        self.key
    }

    pub fn address(&self) -> &Address {
        self.identity.address()
    }

    /// Follows every change to the link's state, the control frames and the operations.
    #[inline]
    fn reset_budget(&mut self) {
        self.credits.set_hindered(!self.is_clear() || self.outstanding() > 0);
    }

    /// Whether nothing has to go ahead of a new message.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.takes_operations()
            && !self.handshake.is_tentative()
            && self.control.is_empty()
            && !self.has_backlog()
    }

    /// Whether an eager message of this cost may leave at once, with nothing else outstanding.
    #[inline(always)]
    pub fn has_budget(&self, cost: usize) -> bool {
        self.credits.covers(cost)
    }

    /// Whether it may leave at once if the depths allow.
    #[inline(always)]
    pub fn has_room(&self, cost: usize) -> bool {
        self.is_clear() && cost <= self.credits.available()
    }

    #[inline(always)]
    pub fn link(&self) -> LinkId {
        self.link.id
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.handshake.state() == LinkState::Open
    }

    #[inline(always)]
    fn takes_operations(&self) -> bool {
        self.is_open() && self.handshake.disconnect == Disconnect::No
    }

    /// Whether nothing is under way with it, in either direction.
    pub fn is_idle(&self) -> bool {
        let Inbound { unmatched, receives, held, streams, .. } = &self.inbound;
        self.is_open()
            && self.outstanding() + unmatched + receives.len() + held + streams.len() == 0
    }

    pub fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    #[inline]
    pub fn wire_up<R>(&mut self, change: impl FnOnce(&mut Handshake) -> R) -> R {
        let result = change(&mut self.handshake);
        let needs_care = self.session.is_some() || self.inbound.has_bound;
        self.credits.suspend(needs_care || !self.is_open() || !self.handshake.is_heard());
        self.reset_budget();
        result
    }

    /// Moves to another link, from one that has carried nothing but a greeting. Returns that one.
    pub fn replace_link(
        &mut self,
        (link, shape): (LinkId, Shape),
        handshake: Handshake,
        session: Option<Session>,
    ) -> LinkId {
        debug_assert!(self.has_only_greeted());
        (self.control, self.control_bytes) = Default::default();
        (self.shape, self.credits) = (shape, Credits::new(shape));
        self.session = session.map(Box::new);
        self.wire_up(|old| *old = handshake);
        mem::replace(&mut self.link, Link::new(link)).id
    }

    /// Marks its link for teardown, which needs the transport. The first cause stands.
    pub fn fail(&mut self, agenda: &mut Agenda, cause: Cause) {
        if self.wire_up(Handshake::fail) {
            agenda.tasks().failed.push((self.link(), cause));
        }
    }

    #[cold]
    pub fn cut_off(&mut self, agenda: &mut Agenda, violation: Violation) {
        tracing::warn!(address = %self.address(), violation, "cutting off a faulty peer");
        self.fail(agenda, cause::cut_off(violation));
    }

    /// Checks that it has not asked for more than an honest peer can.
    pub fn check_demands(&self) -> Result<(), Violation> {
        let Inbound { unmatched, held, streams, .. } = &self.inbound;
        let unanswered = unmatched + held + streams.len() + self.control.len() / 2;
        if unanswered > 2 * MAX_PEER_DEPTH || self.control_bytes > 2 * MAX_COPIED_BYTES {
            return Err("more operations than any peer may have outstanding");
        }
        Ok(())
    }

    /// Has the worker look for something to send.
    #[inline(never)]
    pub fn wake(&mut self, agenda: &mut Agenda) {
        if !mem::replace(&mut self.link.is_ready, true) {
            agenda.tasks().ready.push_back(self.link());
        }
    }

    /// Notes that the worker has taken it off the agenda.
    pub fn woken(&mut self) {
        self.link.is_ready = false;
    }

    /// Queues a control frame.
    pub fn tell(&mut self, agenda: &mut Agenda, frame: Frame, body: Vec<u8>) {
        self.control_bytes += body.len();
        self.control.push_back((frame, body));
        self.reset_budget();
        self.wake(agenda);
    }

    /// Tells it that its operation is over.
    pub fn ack(&mut self, agenda: &mut Agenda, op: u64, fault: Option<AccessFault>) {
        self.tell(agenda, Frame::Ack { op, fault }, Vec::new());
    }

    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// Sends the oldest control frame. Returns whether one went.
    pub fn send_control(&mut self, transport: &mut impl Transport) -> bool {
        let Some((frame, body)) = self.control.pop_front() else { return false };
        // A CTS may be queued ahead of the ACK that makes it needless.
        let is_answer = matches!(frame, Frame::Ack { .. } | Frame::Cts { .. });
        let handling = Handling { is_answer, ..Handling::default() };
        if !self.emit(transport, frame, (&body).into(), handling) {
            self.control.push_front((frame, body));
            return false;
        }
        self.control_bytes -= body.len();
        if !self.shape.settles_later && !self.shape.confirms {
            self.handshake.reach();
        }
        self.reset_budget();
        true
    }

    pub fn send_grant_if_due(&mut self, transport: &mut impl Transport) {
        let is_due = self.credits.is_grant_due() || self.session().is_some_and(Session::is_ack_due);
        if self.control.is_empty() && is_due {
            self.emit(transport, Frame::Credit, Span::EMPTY, Handling::default());
        }
    }

    /// Notes that the send whose frame went last has completed, whether or not that has settled.
    #[inline(always)]
    pub fn promise(&mut self, settles_later: bool) {
        if settles_later {
            self.link.promise();
        }
    }

    /// Gives a new peer no credit, or takes the `Accept` that gave this side none.
    pub fn start_without_credit(&mut self) {
        if self.handshake.known_as().is_some() {
            self.credits.start_with_none()
        } else {
            self.credits.withhold_share()
        }
    }

    /// Gives it the credit that it did not get when it came.
    pub fn release_share(&mut self, agenda: &mut Agenda) {
        if let Some(share) = self.credits.take_withheld_share() {
            self.release(agenda, share);
        }
    }

    pub fn credits(&self) -> &Credits {
        &self.credits
    }

    /// Takes the credit that a frame brought, which the backlog may be waiting for.
    #[inline]
    pub fn handle_grant(&mut self, agenda: &mut Agenda, grant: Grant) -> Result<(), Violation> {
        self.credits.handle_grant(grant)?;
        if self.has_backlog() {
            self.wake(agenda);
        }
        Ok(())
    }

    /// Charges it for an eager message that has come, unless its link is new or not open, or more
    /// would then have to be done.
    #[inline(always)]
    pub fn try_charge(&mut self, cost: usize) -> bool {
        self.credits.try_charge(cost)
    }

    pub fn charge(&mut self, agenda: &mut Agenda, cost: usize) -> Result<(), Violation> {
        if self.credits.charge(cost)? {
            self.wake(agenda);
        }
        Ok(())
    }

    pub fn withhold(&mut self, agenda: &mut Agenda, cost: usize) {
        self.credits.withhold(cost);
        self.wake(agenda);
    }

    pub fn release(&mut self, agenda: &mut Agenda, cost: usize) {
        self.credits.release(cost);
        self.wake(agenda);
    }

    pub fn handle_settled(&mut self, frames: u64) {
        self.link.handle_settled(frames);
        if !self.shape.confirms {
            self.handshake.reach();
        }
    }

    /// A send whose frame has settled.
    pub fn poll_settled(&mut self) -> Option<OpKey> {
        self.link.poll_settled()
    }

    /// Whether its only frame, sent or not, is this side's greeting, which promises nothing.
    fn has_only_greeted(&self) -> bool {
        self.handshake.known_as().is_some()
            && self.link.frames_sent + self.control.len() as u64 == 1
    }

    /// Whether every frame that it was promised would survive this process.
    pub fn is_flushed(&self) -> bool {
        let has_settled = !self.shape.settles_later || self.link.has_settled();
        self.has_only_greeted()
            || self.control.is_empty() && has_settled && !self.is_owed_messages()
    }

    /// Whether closing now would lose sends to it that have completed.
    pub fn is_owed_messages(&self) -> bool {
        let must_repeat =
            |session: &Session| !session.is_caught_up() && session.has_unacked_messages();
        !self.link.has_kept_promises() || self.session().is_some_and(must_repeat)
    }

    /// Whether it was sent messages that its predecessor never read, and has not answered either. They go no further.
    pub fn is_silent_successor(&self) -> bool {
        self.is_successor && self.handshake.is_unanswered()
    }

    /// How many sends have completed that it is not known to have, as far as its link can tell.
    pub fn unconfirmed(&self) -> usize {
        let (messages, confirmed) = match self.session() {
            Some(session) => (session.unacked_messages(), session.acked()),
            None if self.handshake.is_unanswered() => {
                ((self.link.frames_sent - self.link.other_frames) as usize, 0)
            }
            None => return 0,
        };
        messages.saturating_sub(self.link.settling_after(confirmed) + self.injects_after(confirmed))
    }
}
