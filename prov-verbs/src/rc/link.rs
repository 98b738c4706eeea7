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
use crate::packets::{Packet, Packets};
use crate::sys::{Action, CmId, Completions, Network, QueuePair, Request, Segment, WorkCompletion};

/// A send that only returns credit spends none. It returns half a window, so at most two are unread.
const CREDIT_RECEIVES: usize = 2;
/// The longest frame, with its header.
pub(super) const PACKET: usize = 8 << 10;
const LEAD: usize = size_of::<u32>();
/// A lead and a note's number.
const SHORT_SEND: usize = 2 * LEAD;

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
    Credit,
    Frame(FrameHeader, Span<'a>),
    Note(Note),
    /// The peer is closing, and has had so many frames in all.
    Farewell(u32),
}

enum Send {
    Frame(Packet),
    /// A credit or a note, in the inbox's scratch bytes.
    Short(Segment),
    /// An empty write or a [`Ping`], which the peer's device answers by itself.
    Probe,
}

/// A link's queue pair, and the receives for it.
pub(super) struct Provisions {
    // Declared, and so dropped, before the memory that it uses.
    pub pair: QueuePair,
    pub inbox: Inbox,
    /// The frames that the peer may have unread here.
    pub window: usize,
}

impl Provisions {
    /// With room for a [`Ping`] after each send, and for a farewell.
    fn depth(network: Network, window: usize) -> usize {
        if network == Network::Iwarp { 2 * (window + 1) } else { window }
    }

    /// The most completions that its sends and receives can leave.
    pub fn completions(network: Network, window: usize) -> usize {
        Self::depth(network, window) + Self::receives(network, window)
    }

    /// On iWARP, one is for a [farewell](Link::bid_farewell).
    fn receives(network: Network, window: usize) -> usize {
        window + CREDIT_RECEIVES + usize::from(network == Network::Iwarp)
    }

    pub fn new(completions: &Arc<Completions>, network: Network, window: usize) -> Result<Self> {
        let (depth, receives) = (Self::depth(network, window), Self::receives(network, window));
        let inbox = Inbox::new(&completions.device, receives, LEAD + PACKET, depth * SHORT_SEND)?;
        let pair = QueuePair::reliable(completions, depth, receives)?;
        Ok(Self { pair, inbox, window })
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
    pub is_down: bool,
    /// Whether the two sides have greeted each other.
    pub is_open: bool,
    /// Whether this side has called, and awaits the answer.
    pub is_calling: bool,
    /// Frames whose sends have not completed.
    pub frames: usize,
    /// Whether a receive has failed, after which none succeeds.
    pub is_drained: bool,
    pub vigil: Vigil,
    /// If it has one, each batch ends with it.
    pub ping: Option<Ping>,
    /// Credit for frames whose buffers are spent, and for those that have been posted again.
    spent: usize,
    owed: usize,
    /// Sends that have not completed; those from `posted` on wait for the next flush.
    sends: VecDeque<Send>,
    posted: usize,
    short_sends: usize,
    /// Frames so far, which wrap: those received, and those sent that have completed.
    received: u32,
    completed: u32,
    /// After that, the peer takes no frame that its device answers for.
    has_heard_farewell: bool,
}

impl Link {
    pub fn new(id: CmId, own: Provisions) -> Self {
        let (rdma, notes, sends) = Default::default();
        Self {
            own,
            rdma,
            id,
            credit: 0,
            notes,
            blocked: false,
            unflushed: false,
            is_down: false,
            is_open: false,
            is_calling: false,
            frames: 0,
            is_drained: false,
            vigil: Vigil::Connecting,
            ping: None,
            spent: 0,
            owed: 0,
            sends,
            posted: 0,
            short_sends: 0,
            received: 0,
            completed: 0,
            has_heard_farewell: false,
        }
    }

    /// Posts the first receives, once the id knows its port.
    pub fn prepare(&mut self, network: Network) -> Result<()> {
        self.own.pair.prepare(&self.id, network == Network::Iwarp)?;
        self.refill()
    }

    fn refill(&mut self) -> Result<()> {
        self.owed += mem::take(&mut self.spent);
        // SAFETY: the pair is declared, and so dropped, first.
        unsafe { self.own.inbox.refill(&self.own.pair) }
    }

    #[inline]
    fn has_slot(&self) -> bool {
        // For its ping, and for a farewell and that one's.
        self.sends.len() + if self.ping.is_some() { 3 } else { 0 } < self.own.pair.depth
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.credit > 0 && self.has_slot() && !self.is_down
    }

    #[inline]
    fn lead(&mut self, kind: Kind) -> [u8; LEAD] {
        self.credit -= usize::from(!matches!(kind, Kind::Credit | Kind::Farewell));
        ((mem::take(&mut self.owed) as u32) << 8 | kind as u32).to_le_bytes()
    }

    #[inline]
    pub fn stage_frame(&mut self, frame: Outgoing<'_>, packets: &mut Packets) -> Result<()> {
        let header = frame.header.to_bytes();
        let mut packet = packets.of([
            Span::from(&[0; LEAD]),
            Span::from(&header),
            frame.prefix.into(),
            frame.body,
        ])?;
        packet.overwrite_start(&self.lead(Kind::Frame));
        self.sends.push_back(Send::Frame(packet));
        self.frames += 1;
        Ok(())
    }

    fn stage_short(&mut self, kind: Kind, number: u32) -> Result<()> {
        self.short_sends = (self.short_sends + 1) % self.own.pair.depth;
        let bytes = [self.lead(kind), number.to_le_bytes()];
        let segment = self.own.inbox.stash(self.short_sends * SHORT_SEND, bytes.as_flattened())?;
        self.sends.push_back(Send::Short(segment));
        Ok(())
    }

    /// Makes sure that the device awaits some answer from the peer's.
    pub fn probe(&mut self) {
        // Linux 6.1's `siw` overlooks what comes while it accepts a call, until more comes.
        let may_be_overlooked = self.ping.is_some() && self.received == 0 && self.has_slot();
        if may_be_overlooked || self.sends.is_empty() && !self.rdma.is_with_device() {
            self.sends.push_back(Send::Probe);
        }
    }

    /// Posts what is staged as one batch.
    pub fn post(&mut self) -> Result<()> {
        while self.has_room()
            && let Some(note) = self.notes.pop_front()
        {
            match note {
                Note::OpenRdma(number) => self.stage_short(Kind::OpenRdma, number),
                Note::RdmaOpened(number) => self.stage_short(Kind::RdmaOpened, number),
                Note::Revoked(epoch) => self.stage_short(Kind::Revoked, epoch),
            }?;
        }
        if self.owed >= self.own.window.div_ceil(2) && self.has_slot() {
            self.stage_short(Kind::Credit, 0)?;
        }
        if self.posted == self.sends.len() {
            return Ok(());
        }
        if self.ping.is_some() && !matches!(self.sends.back(), Some(Send::Probe)) {
            self.sends.push_back(Send::Probe);
        }
        let batch = self.sends.range(self.posted..);
        let count = batch.len() as u64;
        self.posted = self.sends.len();
        let request = |send: &Send| match (send, self.ping) {
            (Send::Frame(Packet { segment, .. }) | Send::Short(segment), _) => {
                Request { action: Action::Send, bytes: Some(*segment) }
            }
            (Send::Probe, Some(ping)) => ping.request(),
            (Send::Probe, None) => {
                Request { action: Action::Write { address: 0, key: 0 }, bytes: None }
            }
        };
        // SAFETY: the packets stay in `sends` until their batch completes, a scratch slot is used again only after as many sends
        // as the pair holds, and both outlive the pair.
        unsafe { self.own.pair.post(batch.map(request), count) }
    }

    /// Ends a batch of `count` sends, and returns how many more frames have settled.
    pub fn on_sent(&mut self, count: u64, packets: &mut Packets) -> u64 {
        let count = (count as usize).min(self.posted);
        self.posted -= count;
        let mut frames = 0;
        for _ in 0..count {
            if let Some(Send::Frame(packet)) = self.sends.pop_front() {
                frames += 1;
                packets.recycle(packet);
            }
        }
        self.frames -= frames as usize;
        if self.has_heard_farewell {
            return 0;
        }
        self.completed = self.completed.wrapping_add(frames as u32);
        frames
    }

    /// Closing could cut off the answer to the peer's last [`Ping`], and so fail sends that have arrived. This tells it of them.
    /// Returns whether one is under way.
    pub fn bid_farewell(&mut self) -> bool {
        self.ping.is_some()
            && !self.is_down
            && self.stage_short(Kind::Farewell, self.received).and_then(|()| self.post()).is_ok()
    }

    pub fn is_sending(&self) -> bool {
        !self.sends.is_empty()
    }

    /// Returns how many more frames have settled.
    pub fn on_farewell(&mut self, received: u32) -> u64 {
        let more = received.wrapping_sub(self.completed) as usize;
        // Its device may have answered for more than its engine has seen.
        let is_news = !mem::replace(&mut self.has_heard_farewell, true) && more <= self.frames;
        if is_news { more as u64 } else { 0 }
    }

    /// What a receive brought, which is there until [`after_receive`](Self::after_receive).
    #[inline]
    pub fn on_received(&mut self, done: &WorkCompletion) -> Result<Message<'_>, &'static str> {
        const MALFORMED: &str = "a malformed packet";
        self.own.inbox.spend(done);
        let (lead, bytes) = self.own.inbox.bytes(done).split_off().ok_or(MALFORMED)?;
        let lead = u32::from_le_bytes(lead);
        let kind = [
            Kind::Credit,
            Kind::Frame,
            Kind::OpenRdma,
            Kind::RdmaOpened,
            Kind::Revoked,
            Kind::Farewell,
        ]
        .get(lead as u8 as usize)
        .ok_or(MALFORMED)?;
        self.credit += lead as usize >> 8;
        self.spent += usize::from(*kind != Kind::Credit);
        self.received = self.received.wrapping_add((*kind == Kind::Frame).into());
        let number =
            || bytes.split_off().map(|(number, _)| u32::from_le_bytes(number)).ok_or(MALFORMED);
        Ok(match kind {
            Kind::Credit => Message::Credit,
            Kind::Farewell => Message::Farewell(number()?),
            Kind::Frame => FrameHeader::split_off(bytes)
                .map(|(header, payload)| Message::Frame(header, payload))
                .ok_or(MALFORMED)?,
            Kind::OpenRdma => Message::Note(Note::OpenRdma(number()?)),
            Kind::RdmaOpened => Message::Note(Note::RdmaOpened(number()?)),
            Kind::Revoked => Message::Note(Note::Revoked(number()?)),
        })
    }

    /// No credit guards the buffer of a send that only returned credit, so that one goes back at once.
    #[inline]
    pub fn after_receive(&mut self, was_credit: bool) -> Result<()> {
        if (was_credit || self.own.inbox.is_due()) && !self.is_down {
            self.refill()
        } else {
            Ok(())
        }
    }
}
