//! One connection's frames, and the credits that keep a receive posted for each.
//!
//! Each send starts with a word that holds its kind and the credits that it returns, since iWARP has no immediate data.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use selvedge_core::Result;
use selvedge_core::provider::Span;
use selvedge_engine::{FrameHeader, Outgoing};

use super::beacon::Ping;
use super::rdma::Rdma;
use super::vigil::Vigil;
use crate::inbox::Inbox;
use crate::outbox::{Outbox, Staging};
use crate::sys::{Action, Chain, CmId, Completions, Network, QueuePair, Request};
use crate::work::{Work, WorkId};

/// A send that only returns credit spends none. It returns half a window, so at most two are unread.
const CREDIT_RECEIVES: usize = 2;
/// The longest frame, with its header.
pub(super) const PACKET: usize = 8 << 10;
const LEAD: usize = size_of::<u32>();
const MALFORMED: &str = "a malformed packet";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Credit,
    Frame,
    OpenRdma,
    RdmaOpened,
    Revoked,
    Farewell,
}

/// What the transports tell each other.
#[derive(Clone, Copy)]
pub(super) enum Note {
    /// The number of its new queue pair.
    OpenRdma(u32),
    /// The number of the pair that serves that one, or 0 if there is none.
    RdmaOpened(u32),
    /// The new epoch of its offers.
    Revoked(u32),
}

pub(super) enum Message<'a> {
    Frame(FrameHeader, Span<'a>),
    Short(Short),
}

#[derive(Clone, Copy)]
pub(super) enum Short {
    Credit,
    Note(Note),
    /// The peer is closing, and has had so many frames in all.
    Farewell(u16),
}

/// A link's queue pair, with the sends and the receives for it.
pub(super) struct Provisions {
    // Declared, and so dropped, before the memory that its pair uses.
    pub outbox: Outbox,
    pub inbox: Inbox,
    /// The frames that the peer may have unread here.
    pub window: usize,
    /// The sends that may be under way, which leaves room for what must follow them.
    slots: usize,
}

impl Provisions {
    /// With room for a last probe, or on iWARP for a [`Ping`] after each send, and for a farewell.
    fn depth(network: Network, window: usize) -> usize {
        if network == Network::Iwarp { 2 * (window + 1) } else { window + 1 }
    }

    /// The most completions that its sends and receives can leave.
    pub fn completions(network: Network, window: usize) -> usize {
        Self::depth(network, window) + Self::receives(network, window)
    }

    /// On iWARP, one is for a [farewell](Link::bid_farewell).
    fn receives(network: Network, window: usize) -> usize {
        window + CREDIT_RECEIVES + usize::from(network == Network::Iwarp)
    }

    pub fn new(
        completions: &Arc<Completions>,
        network: Network,
        link: usize,
        window: usize,
    ) -> Result<Self> {
        let (depth, receives) = (Self::depth(network, window), Self::receives(network, window));
        let inbox = Inbox::new(&completions.device, link, receives, LEAD + PACKET)?;
        let pair = QueuePair::reliable(completions, depth, receives)?;
        // An inject that was not signalled would otherwise fail, though it had arrived, when its peer then ended.
        let may_skip_signals = completions.device.flushes_exactly();
        let slots = pair.depth - if network == Network::Iwarp { 3 } else { 1 };
        Ok(Self { outbox: Outbox::new(pair, link, may_skip_signals), inbox, window, slots })
    }
}

pub(super) struct Link {
    // Queue pairs are declared, and so dropped, before the packets that they use.
    pub own: Provisions,
    pub rdma: Rdma,
    pub id: CmId,
    /// The frames that the peer has receives for, less those under way.
    pub credit: usize,
    pub notes: VecDeque<Note>,
    pub blocked: bool,
    pub unflushed: bool,
    /// Whether the transport lists it among those that may have unsignalled sends.
    pub is_lagging: bool,
    pub wants_probe: bool,
    pub is_down: bool,
    /// Whether the two sides have greeted each other.
    pub is_open: bool,
    /// Whether this side has called, and awaits the answer.
    pub is_calling: bool,
    /// Whether a receive has failed, after which none succeeds.
    pub is_drained: bool,
    pub vigil: Vigil,
    /// If it has one, each batch ends with it.
    pub ping: Option<Ping>,
    /// Credit for frames whose buffers are spent, and for those that have been posted again.
    spent: usize,
    owed: usize,
    /// Frames so far, which wrap: those received, and those sent that have settled.
    received: u16,
    settled: u16,
    /// Whether no more will settle: a send has failed, or the peer has said what it took.
    is_settled_for_good: bool,
}

impl Link {
    pub fn new(id: CmId, own: Provisions) -> Self {
        Self {
            own,
            rdma: Rdma::default(),
            id,
            credit: 0,
            notes: VecDeque::new(),
            blocked: false,
            unflushed: false,
            is_lagging: false,
            wants_probe: false,
            is_down: false,
            is_open: false,
            is_calling: false,
            is_drained: false,
            vigil: Vigil::Connecting,
            ping: None,
            spent: 0,
            owed: 0,
            received: 0,
            settled: 0,
            is_settled_for_good: false,
        }
    }

    #[inline(always)]
    pub fn pair(&self) -> &QueuePair {
        &self.own.outbox.pair
    }

    /// Posts the first receives, once the id knows its port.
    pub fn prepare(&mut self, network: Network) -> Result<()> {
        self.pair().prepare(&self.id, network == Network::Iwarp)?;
        self.refill()
    }

    pub fn refill(&mut self) -> Result<()> {
        self.owed += mem::take(&mut self.spent);
        // SAFETY: the pair is declared, and so dropped, first.
        unsafe { self.own.inbox.refill(&self.own.outbox.pair) }
    }

    #[inline(always)]
    fn has_slot(&self) -> bool {
        self.own.outbox.len() < self.own.slots
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.credit > 0 && self.has_slot() && !self.is_down
    }

    /// Adds a send that takes along the credit that is owed.
    #[inline(always)]
    fn stage(
        &mut self,
        staging: &mut Staging,
        kind: Kind,
        [first, second, third]: [Span<'_>; 3],
    ) -> Result<()> {
        let lead = ((self.owed as u32) << 8 | kind as u32).to_le_bytes();
        let work = if kind == Kind::Frame { Work::Frame } else { Work::Control };
        self.own.outbox.stage(
            staging,
            work,
            Action::Send,
            [Span::from(&lead), first, second, third],
        )?;
        (self.owed, self.credit) =
            (0, self.credit - usize::from(!matches!(kind, Kind::Credit | Kind::Farewell)));
        Ok(())
    }

    #[inline(always)]
    pub fn stage_frame(&mut self, staging: &mut Staging, frame: Outgoing<'_>) -> Result<()> {
        self.stage(
            staging,
            Kind::Frame,
            [Span::from(&frame.header.to_bytes()), frame.prefix.into(), frame.body],
        )?;
        if frame.is_awaited() {
            self.own.outbox.ask_for_signal();
        }
        Ok(())
    }

    fn stage_short(&mut self, staging: &mut Staging, kind: Kind, number: u32) -> Result<()> {
        self.stage(staging, kind, [Span::from(&number.to_le_bytes()), Span::EMPTY, Span::EMPTY])
    }

    /// An empty write or a [`Ping`], which the peer's device answers by itself.
    pub fn stage_probe(&mut self, staging: &mut Staging) {
        let empty = Request { action: Action::Write { address: 0, key: 0 }, bytes: None };
        self.own.outbox.stage_request(
            staging,
            Work::Control,
            self.ping.map_or(empty, Ping::request),
        );
        self.wants_probe = false;
    }

    /// Makes sure that the device awaits some answer from the peer's.
    pub fn probe(&mut self) {
        // Linux 6.1's `siw` overlooks what comes while it accepts a call, until more comes.
        let may_be_overlooked = self.ping.is_some() && self.received == 0;
        self.wants_probe |=
            may_be_overlooked || self.own.outbox.len() == 0 && !self.rdma.is_with_device();
    }

    #[inline(always)]
    fn owes_credit(&self) -> bool {
        2 * self.owed >= self.own.window
    }

    /// Whether it has anything of its own to send.
    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.owes_credit() || self.wants_probe || !self.notes.is_empty()
    }

    /// Whether anything waits for credit.
    #[inline(always)]
    pub fn is_stuck(&self) -> bool {
        self.blocked || !self.notes.is_empty()
    }

    /// Adds its chores to the chain, as far as there is room.
    pub fn stage_chores(&mut self, staging: &mut Staging) -> Result<()> {
        while self.has_room()
            && let Some(note) = self.notes.pop_front()
        {
            self.make_room(staging)?;
            match note {
                Note::OpenRdma(number) => self.stage_short(staging, Kind::OpenRdma, number),
                Note::RdmaOpened(number) => self.stage_short(staging, Kind::RdmaOpened, number),
                Note::Revoked(epoch) => self.stage_short(staging, Kind::Revoked, epoch),
            }?;
        }
        if self.owes_credit() && self.has_slot() {
            self.make_room(staging)?;
            self.stage_short(staging, Kind::Credit, 0)?;
        }
        if self.wants_probe && self.has_slot() {
            // Any send that is signalled does as well.
            if staging.chain.len() == 0 {
                self.stage_probe(staging)
            } else {
                self.own.outbox.ask_for_signal()
            }
            self.wants_probe = false;
        }
        Ok(())
    }

    /// Whether the chain has room only for a [`Ping`].
    #[inline(always)]
    pub fn fills(chain: &Chain) -> bool {
        chain.len() + 1 >= Chain::CAPACITY
    }

    fn make_room(&mut self, staging: &mut Staging) -> Result<()> {
        if Self::fills(&staging.chain) { self.post(staging) } else { Ok(()) }
    }

    /// Posts the chain, which holds only this link's sends.
    #[inline(always)]
    pub fn post(&mut self, staging: &mut Staging) -> Result<()> {
        if self.ping.is_some() && staging.chain.ends_with_send() {
            std::hint::cold_path();
            self.stage_probe(staging);
        }
        // SAFETY: they have no address handles.
        unsafe { self.own.outbox.post(&mut staging.chain) }
    }

    #[inline(always)]
    pub fn starts_to_lag(&self) -> bool {
        !self.is_lagging && self.own.outbox.has_unsignalled()
    }

    /// Takes the count of frames that have arrived, and returns how many of them are news.
    #[inline(always)]
    fn settle(&mut self, frames: u16) -> u64 {
        let more = frames.wrapping_sub(self.settled);
        // A peer's farewell may count fewer than its device has answered for.
        if self.is_settled_for_good || usize::from(more) > self.own.outbox.len() {
            return 0;
        }
        self.settled = frames;
        more.into()
    }

    /// Ends a send and those before it, and returns how many more frames have settled.
    #[inline(always)]
    pub fn on_sent(&mut self, id: WorkId, staging: &mut Staging) -> u64 {
        let more = self.settle(id.frames);
        self.own.outbox.complete(id, &mut staging.packets);
        more
    }

    /// The same for a send that has failed. Those before the first to fail had succeeded, except on iWARP.
    pub fn on_send_failed(&mut self, id: WorkId) -> u64 {
        if self.ping.is_some() {
            return 0;
        }
        self.settle_for_good(id.frames.wrapping_sub((id.work == Work::Frame).into()))
    }

    /// Takes the last word on how many frames have arrived.
    pub fn settle_for_good(&mut self, frames: u16) -> u64 {
        let more = self.settle(frames);
        self.is_settled_for_good = true;
        more
    }

    /// Stops its pair. A last probe fails with the rest, and so shows how far unsignalled sends had got.
    pub fn halt(&mut self, staging: &mut Staging) {
        if self.own.outbox.has_unsignalled() && !self.is_settled_for_good {
            self.stage_probe(staging);
            self.is_settled_for_good = self.post(staging).is_err();
        }
        self.pair().halt();
    }

    /// Whether a halted pair has no more to tell. Its receives complete in order, so the first that fails follows its last message.
    pub fn is_still(&self) -> bool {
        let has_sends =
            self.ping.is_none() && self.own.outbox.len() > 0 && !self.is_settled_for_good;
        !self.is_open || self.is_drained && !has_sends
    }

    /// Closing could cut off the answer to the peer's last [`Ping`], and so fail sends that have arrived. This tells it of them.
    /// Returns whether one is under way.
    pub fn bid_farewell(&mut self, staging: &mut Staging) -> bool {
        self.ping.is_some()
            && !self.is_down
            && self
                .stage_short(staging, Kind::Farewell, self.received.into())
                .and_then(|()| self.post(staging))
                .is_ok()
    }

    /// What a receive brought, which is there until the next [`refill`](Self::refill).
    #[inline(always)]
    pub fn on_received(&mut self, id: WorkId, len: u32) -> Result<Message<'_>, &'static str> {
        self.own.inbox.spend(id);
        let (lead, bytes) = self.own.inbox.bytes(id, len).split_off().ok_or(MALFORMED)?;
        let (kind, credit) =
            (u32::from_le_bytes(lead) as u8, u32::from_le_bytes(lead) as usize >> 8);
        (self.credit, self.spent) =
            (self.credit + credit, self.spent + usize::from(kind != Kind::Credit as u8));
        if kind != Kind::Frame as u8 {
            return Self::read_short(kind, bytes).map(Message::Short);
        }
        self.received = self.received.wrapping_add(1);
        FrameHeader::split_off(bytes)
            .map(|(header, payload)| Message::Frame(header, payload))
            .ok_or(MALFORMED)
    }

    #[cold]
    fn read_short(kind: u8, bytes: Span<'_>) -> Result<Short, &'static str> {
        let number =
            || bytes.split_off().map(|(number, _)| u32::from_le_bytes(number)).ok_or(MALFORMED);
        Ok(match kind {
            _ if kind == Kind::Credit as u8 => Short::Credit,
            _ if kind == Kind::Farewell as u8 => Short::Farewell(number()? as u16),
            _ if kind == Kind::OpenRdma as u8 => Short::Note(Note::OpenRdma(number()?)),
            _ if kind == Kind::RdmaOpened as u8 => Short::Note(Note::RdmaOpened(number()?)),
            _ if kind == Kind::Revoked as u8 => Short::Note(Note::Revoked(number()?)),
            _ => return Err(MALFORMED),
        })
    }
}
