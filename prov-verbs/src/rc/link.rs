//! One connection's frames, and the credits that keep a receive posted for each.
//!
//! Each send's immediate word holds its kind and the credits that it returns.

use std::collections::VecDeque;

use selvedge_core::Result;
use selvedge_core::provider::Span;
use selvedge_engine::FrameHeader;

use super::rdma::Rdma;
use super::vigil::Vigil;
use crate::memory::{Packet, Packets};
use crate::sys::{Action, CmId, QueuePair, Request};

/// A send that only returns credit spends none. It returns half a window, so at most two are unread.
const CREDIT_RECEIVES: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Credit,
    Frame,
    OpenRdma,
    RdmaOpened,
    Revoked,
    /// No send, and so never received.
    Probe,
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
}

struct Send {
    kind: Kind,
    packet: Option<Packet>,
}

pub(super) struct Link {
    // Queue pairs are declared, and so dropped, before the memory that they use.
    pub pair: QueuePair,
    pub rdma: Rdma,
    pub id: CmId,
    /// The frames that the peer may have unread here.
    pub window: usize,
    /// The same at the peer, less those under way.
    pub credit: usize,
    pub notes: VecDeque<Note>,
    pub blocked: bool,
    pub unflushed: bool,
    pub is_down: bool,
    pub vigil: Vigil,
    owed: usize,
    /// Sends that have not completed; those from `posted` on wait for the next flush.
    sends: VecDeque<Send>,
    posted: usize,
}

impl Link {
    pub fn new(id: CmId, pair: QueuePair, window: usize) -> Self {
        let (rdma, notes, sends) = Default::default();
        Self {
            pair,
            rdma,
            id,
            window,
            credit: 0,
            notes,
            blocked: false,
            unflushed: false,
            is_down: false,
            vigil: Vigil::Connecting,
            owed: 0,
            sends,
            posted: 0,
        }
    }

    pub fn receives_for(window: usize) -> usize {
        window + CREDIT_RECEIVES
    }

    pub fn promised(&self) -> usize {
        Self::receives_for(self.window)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.credit > 0 && self.sends.len() < self.pair.depth && !self.is_down
    }

    #[inline]
    fn stage(&mut self, kind: Kind, packet: Option<Packet>) {
        self.credit -= usize::from(packet.is_some());
        self.sends.push_back(Send { kind, packet });
    }

    #[inline]
    pub fn stage_frame(&mut self, packet: Packet) {
        self.stage(Kind::Frame, Some(packet));
    }

    /// Makes sure that the device awaits some answer from the peer's.
    pub fn probe(&mut self) {
        if self.sends.is_empty() && !self.rdma.is_with_device() {
            self.stage(Kind::Probe, None);
        }
    }

    /// Posts what is staged as one batch.
    pub fn post(&mut self, packets: &mut Packets) -> Result<()> {
        while self.has_room()
            && let Some(note) = self.notes.pop_front()
        {
            let (kind, number) = match note {
                Note::OpenRdma(number) => (Kind::OpenRdma, number),
                Note::RdmaOpened(number) => (Kind::RdmaOpened, number),
                Note::Revoked(epoch) => (Kind::Revoked, epoch),
            };
            self.stage(kind, Some(packets.of([Span::from(&number.to_le_bytes())])?));
        }
        if self.posted == self.sends.len() {
            if self.owed < self.window.div_ceil(2) || self.sends.len() == self.pair.depth {
                return Ok(());
            }
            self.stage(Kind::Credit, None);
        }
        let batch = self.sends.range(self.posted..);
        let count = batch.len() as u64;
        self.posted = self.sends.len();
        let request = |send: &Send| Request {
            action: match send.kind {
                Kind::Probe => Action::Write { address: 0, key: 0 },
                kind => Action::Send {
                    immediate: (std::mem::take(&mut self.owed) as u32) << 8 | kind as u32,
                },
            },
            bytes: send.packet.as_ref().map(|packet| packet.segment),
        };
        // SAFETY: the packets stay in `sends` until their batch completes, and outlive the pair.
        unsafe { self.pair.post(batch.map(request), count) }
    }

    /// Ends a batch of `count` sends, and returns how many were frames.
    pub fn on_sent(&mut self, count: u64, packets: &mut Packets) -> u64 {
        let count = (count as usize).min(self.posted);
        self.posted -= count;
        let mut frames = 0;
        for _ in 0..count {
            let Some(Send { kind, packet: Some(packet) }) = self.sends.pop_front() else {
                continue;
            };
            frames += u64::from(kind == Kind::Frame);
            packets.recycle(packet);
        }
        frames
    }

    #[inline]
    pub fn on_received<'a>(
        &mut self,
        immediate: u32,
        bytes: Span<'a>,
    ) -> Result<Message<'a>, &'static str> {
        const MALFORMED: &str = "a malformed packet";
        let kind = [Kind::Credit, Kind::Frame, Kind::OpenRdma, Kind::RdmaOpened, Kind::Revoked]
            .get(immediate as u8 as usize)
            .ok_or(MALFORMED)?;
        self.credit += immediate as usize >> 8;
        self.owed += usize::from(*kind != Kind::Credit);
        let number =
            || bytes.split_off().map(|(number, _)| u32::from_le_bytes(number)).ok_or(MALFORMED);
        Ok(match kind {
            Kind::Credit | Kind::Probe => Message::Credit,
            Kind::Frame => FrameHeader::split_off(bytes)
                .map(|(header, payload)| Message::Frame(header, payload))
                .ok_or(MALFORMED)?,
            Kind::OpenRdma => Message::Note(Note::OpenRdma(number()?)),
            Kind::RdmaOpened => Message::Note(Note::RdmaOpened(number()?)),
            Kind::Revoked => Message::Note(Note::Revoked(number()?)),
        })
    }
}
