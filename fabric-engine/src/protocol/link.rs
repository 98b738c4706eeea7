//! The state of one path to a peer: what waits to go, and the credit in each direction.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, Address, PeerId};

use super::backlog::Backlog;
use super::lobby::Guest;
use super::namesakes::Holder;
use super::outbound::Op;
use super::race::Records;
use super::{Endpoint, Violation};
use crate::table::Id;
use crate::transport::{Caching, Handling};
use crate::wire::{Frame, Grant, Reach};
use crate::{LinkId, Outgoing, Shape, Transport};

/// The credit that an eager message of `len` bytes takes: what it costs to store unmatched.
#[inline]
pub(super) fn cost(len: usize) -> usize {
    len + 192
}

/// A payload that the peer asked for, going out in frames.
pub(super) enum Stream {
    Message { op: Id<Op>, transfer: u64, at: usize, len: usize, caching: Caching },
    Region { op: u64, reach: Reach, at: usize },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// Its greeting awaits an answer.
    Requested,
    Open,
    /// It is about to be torn down, and its frames are ignored.
    Doomed,
}

pub(super) struct Link {
    pub id: LinkId,
    pub endpoint: Id<Endpoint>,
    pub address: Address,
    pub peer: Option<PeerId>,
    pub standing: Standing,
    /// Whether the peer is known to have been there.
    pub reached: bool,
    pub refused: bool,
    /// The name in this side's greeting.
    pub known_as: Option<Address>,
    /// Who is at the other end, if it has said.
    pub holder: Option<Holder>,
    /// Another has claimed its address, and it ends after what has arrived.
    pub is_ousted: bool,
    /// Links from the same peer, which wait until this one is answered or lost.
    pub rivals: Vec<Id<Guest>>,

    /// Frames that need no credit and keep no order with operations.
    pub control: VecDeque<(Frame, Vec<u8>)>,
    pub control_bytes: usize,
    /// Operations that have not fully left, in the order posted.
    pub backlog: Backlog,
    pub streams: VecDeque<Stream>,
    /// Operations that have not completed, the backlog among them.
    pub outstanding: usize,
    pub injected_bytes: usize,
    pub frames_sent: u64,
    pub frames_settled: u64,
    /// Sends that complete once so many frames have settled.
    pub settling: VecDeque<(u64, Id<Op>)>,
    pub credit: usize,
    pub peer_congested: bool,

    /// Credit that the peer has spent and not yet been given back.
    pub lent: usize,
    /// The part of that which can go back.
    pub owed: usize,
    /// The part held by messages stored past the cap.
    pub withheld: usize,
    pub told_congested: bool,
    pub announced: usize,
    pub transfers: usize,
    /// Made for its first race. From then on, frames may come for a transfer that is over.
    pub races: Option<Box<Records>>,
    /// Entries for its writes that wait for room in the queue.
    pub held: usize,
    /// What the peer's current write has broken, if anything.
    pub write_fault: Option<AccessFault>,
    is_ready: bool,
}

impl Link {
    pub fn new(id: LinkId, endpoint: Id<Endpoint>, address: Address, shape: Shape) -> Self {
        Self {
            id,
            endpoint,
            address,
            peer: None,
            standing: Standing::Open,
            reached: false,
            refused: false,
            known_as: None,
            holder: None,
            is_ousted: false,
            rivals: Vec::new(),
            control: VecDeque::new(),
            control_bytes: 0,
            backlog: Backlog::default(),
            streams: VecDeque::new(),
            outstanding: 0,
            injected_bytes: 0,
            frames_sent: 0,
            frames_settled: 0,
            settling: VecDeque::new(),
            credit: shape.first_credit(),
            peer_congested: false,
            lent: 0,
            owed: 0,
            withheld: 0,
            told_congested: false,
            announced: 0,
            transfers: 0,
            races: None,
            held: 0,
            write_fault: None,
            is_ready: false,
        }
    }

    /// Hands a frame to the transport, with whatever credit is owed. False if it has no room.
    pub fn emit(&mut self, transport: &mut impl Transport, frame: Frame, body: Span<'_>) -> bool {
        self.emit_with(transport, frame, body, Caching::Usual)
    }

    pub fn emit_with(
        &mut self,
        transport: &mut impl Transport,
        frame: Frame,
        body: Span<'_>,
        caching: Caching,
    ) -> bool {
        let grant = Grant { credit: self.owed as u32, congested: self.withheld > 0 };
        // A fetch may be queued ahead of the answer that makes it needless.
        let is_answer = matches!(frame, Frame::Done { .. } | Frame::Fetch { .. });
        let handling = Handling { caching, is_answer };
        if !frame
            .encode(grant, body, |frame| transport.send(self.id, Outgoing { handling, ..frame }))
        {
            return false;
        }
        self.frames_sent += 1;
        self.lent -= self.owed;
        (self.owed, self.told_congested) = (0, grant.congested);
        true
    }

    /// Whether its only frame, sent or not, is this side's greeting, which promises nothing.
    pub fn has_only_greeted(&self) -> bool {
        self.known_as.is_some() && self.frames_sent + self.control.len() as u64 == 1
    }

    #[inline(always)]
    pub fn take_grant(&mut self, grant: Grant, share: usize) -> Result<(), Violation> {
        (self.credit, self.peer_congested) = (self.credit + grant.credit as usize, grant.congested);
        if self.credit > share { Err("more credit than it was given") } else { Ok(()) }
    }

    /// Counts the cost of eager messages that have come as owed.
    #[inline(always)]
    pub fn charge(&mut self, cost: usize, share: usize) -> Result<(), Violation> {
        (self.lent, self.owed) = (self.lent + cost, self.owed + cost);
        if self.lent > share { Err("more than its credit") } else { Ok(()) }
    }

    /// Whether flow control has news that can't wait for another frame to ride on.
    #[inline]
    pub fn owes_grant(&self, share: usize) -> bool {
        self.owed >= share / 4 || self.told_congested != (self.withheld > 0)
    }
}

/// The links that belong to endpoints, by their transport's numbers.
#[derive(Default)]
pub(super) struct Links {
    slots: Vec<Option<Box<Link>>>,
    /// Those that may have something to send.
    ready: VecDeque<LinkId>,
    pub released_rivals: Vec<Id<Guest>>,
}

impl Links {
    pub fn insert(&mut self, link: Link) {
        let index = link.id.0;
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(Box::new(link));
    }

    pub fn remove(&mut self, id: LinkId) -> Option<Box<Link>> {
        self.release_rivals(id);
        self.slots.get_mut(id.0)?.take()
    }

    pub fn release_rivals(&mut self, id: LinkId) {
        let rivals = self.get_mut(id).map(|link| std::mem::take(&mut link.rivals));
        self.released_rivals.extend(rivals.into_iter().flatten());
    }

    #[inline]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(id.0)?.as_deref_mut()
    }

    pub fn wake(&mut self, id: LinkId) {
        if self.get_mut(id).is_some_and(|link| !std::mem::replace(&mut link.is_ready, true)) {
            self.ready.push_back(id);
        }
    }

    /// Takes the credit that a frame brought, which the backlog may be waiting for.
    pub fn take_grant(&mut self, id: LinkId, grant: Grant, share: usize) -> Result<(), Violation> {
        self[id].take_grant(grant, share)?;
        if !self[id].backlog.is_empty() {
            self.wake(id);
        }
        Ok(())
    }

    /// Queues a control frame.
    pub fn tell(&mut self, id: LinkId, frame: Frame, body: Vec<u8>) {
        self[id].control_bytes += body.len();
        self[id].control.push_back((frame, body));
        self.wake(id);
    }

    /// Tells the peer that its operation is over.
    pub fn answer(&mut self, id: LinkId, op: u64, fault: Option<AccessFault>) {
        self.tell(id, Frame::Done { op, fault }, Vec::new());
    }

    #[inline]
    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    /// Takes the next ready link; `None` also for one that has since been removed.
    pub fn next_ready(&mut self) -> Option<LinkId> {
        let id = self.ready.pop_front()?;
        self.get_mut(id)?.is_ready = false;
        Some(id)
    }
}

const LIVE: &str = "teardown removes every mention of a link";

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, id: LinkId) -> &Link {
        self.slots[id.0].as_deref().expect(LIVE)
    }
}

impl IndexMut<LinkId> for Links {
    #[inline]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        self.get_mut(id).expect(LIVE)
    }
}
