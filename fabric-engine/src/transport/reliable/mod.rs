//! Makes frames exact and ordered over datagrams that are lost, doubled and reordered.
//!
//! A [`Session`] is one end of a link. It does no I/O: the transport gives it packets, and sends what it asks for.
//! A packet costs no look at the clock, either. The transport calls [`Session::on_timer`] within [`STAMP_DELAY`] of any
//! traffic, and what has happened since the last call counts as having happened then.

mod inbound;
mod outbound;

use std::mem;
use std::time::{Duration, Instant};

use inbound::Inbound;
use outbound::Outbound;
use selvedge_core::provider::Span;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// It is also how long an acknowledgement that nobody awaits may wait for data to ride on.
pub const STAMP_DELAY: Duration = Duration::from_millis(1);
/// Each peer's window: the packets that may be unacknowledged.
const WINDOW: usize = 64;
/// Packets that follow others are answered in runs of so many.
const LONGEST_RUN: usize = WINDOW / 4;
/// A quarter of the patience passes before the first probe, and a sixteenth after each of these.
/// They are counted rather than timed, so that a pause on this side is not blamed on the peer.
const PROBES: u32 = 12;

/// Leads every packet, so acknowledgements ride on data.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The packet's number, below its marks.
    sequence: U64,
    /// Every packet before this one has arrived.
    expected: U64,
    /// Bit `n` says that packet `expected + n` has too.
    selective: U64,
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Marks: u64 {
        /// It has no data, and asks for an answer.
        const PROBE = 1 << 63;
        /// Its frame goes on in the next packet.
        const PARTIAL = 1 << 62;
        /// Its sender is in no hurry for the answer.
        const UNAWAITED = 1 << 61;
        /// Its sender awaits the answer to an earlier one, and will then ask about this one if it has to.
        const FOLLOWS = 1 << 60;
    }
}

impl Header {
    fn number(self) -> u64 {
        self.sequence.get() & !Marks::all().bits()
    }

    fn marks(self) -> Marks {
        Marks::from_bits_truncate(self.sequence.get())
    }

    /// Whether its packet is the first that its sender pushed.
    pub fn is_first(self) -> bool {
        self.number() == 0
    }
}

/// The peer said nothing for too long while it was needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silent;

/// A silence of the peer's.
#[derive(Clone, Copy)]
struct Vigil {
    next_look: Instant,
    probes: u32,
}

/// What the peer is to be told, though no data may go that way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Debt {
    None,
    /// An answer that can wait for the timer.
    Deferred,
    Answer,
    Probe,
}

/// One end of a reliable link.
pub struct Session {
    outbound: Outbound,
    inbound: Inbound,
    debt: Debt,
    /// Whether this side has sent data since the peer last did, and so is likely to reply again.
    is_replying: bool,
    /// The packets that have come since this side last sent any.
    unanswered: usize,
    patience: Duration,
    /// Whether anything may be waiting on the peer.
    is_watched: bool,
    /// Whether the peer has shown since the last timer that it lives.
    is_vouched_for: bool,
    vigil: Option<Vigil>,
}

impl Session {
    /// A peer that is needed may be silent for `patience`. A packet holds `room` bytes after its header.
    pub fn new(patience: Duration, room: usize) -> Self {
        Self {
            outbound: Outbound::new(patience, room),
            inbound: Inbound::default(),
            debt: Debt::None,
            is_replying: false,
            unanswered: 0,
            patience,
            is_watched: false,
            is_vouched_for: false,
            vigil: None,
        }
    }

    /// Sets that room for later frames. A longer one is cut into several packets.
    pub fn set_room(&mut self, room: usize) {
        self.outbound.room = room;
    }

    /// Queues the frame made of `parts`, or returns false if the window is full.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, parts: [Span<'_>; N], is_awaited: bool) -> bool {
        (self.is_watched, self.is_replying) = (true, true);
        self.outbound.push(parts, is_awaited)
    }

    /// Starts to check that the peer lives. Returns whether that is new, and so counts as traffic.
    pub fn watch(&mut self) -> bool {
        !mem::replace(&mut self.is_watched, true)
    }

    /// The probes that the peer has been sent since it was last known to live.
    pub fn unanswered_probes(&self) -> u32 {
        self.vigil.filter(|_| !self.is_vouched_for).map_or(0, |vigil| vigil.probes)
    }

    /// The peer is known to live, so its silence starts again. That counts as traffic.
    #[inline]
    pub fn vouch(&mut self) {
        self.is_vouched_for = true;
    }

    /// The header of a packet that only acknowledges.
    #[inline(always)]
    pub fn acknowledgement(&self) -> Header {
        let (expected, selective) = self.inbound.arrived();
        Header { sequence: U64::ZERO, expected: expected.into(), selective: selective.into() }
    }

    /// Whether [`transmit`](Self::transmit) would send anything.
    #[inline(always)]
    pub fn has_packets_due(&self) -> bool {
        self.debt > Debt::Deferred || self.outbound.may_have_due()
    }

    /// Offers `send` each packet that is due, until it returns false. Returns whether all went.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        clock: impl Fn() -> Instant,
        mut send: impl FnMut(Header, &[u8]) -> bool,
    ) -> bool {
        let (header, debt) = (self.acknowledgement(), &mut self.debt);
        let all_went = self.outbound.transmit(
            clock,
            #[inline(always)]
            |sequence, data| {
                let has_gone = send(Header { sequence: sequence.into(), ..header }, data);
                if has_gone && *debt != Debt::Probe {
                    *debt = Debt::None;
                }
                has_gone
            },
        );
        if all_went && self.debt > Debt::Deferred {
            let marks = if self.debt == Debt::Probe { Marks::PROBE } else { Marks::empty() };
            if !send(Header { sequence: marks.bits().into(), ..header }, &[]) {
                return false;
            }
            self.debt = Debt::None;
        }
        all_went
    }

    /// Takes a packet, and gives `deliver` the frames that are now in order. Returns how many more
    /// of this side's frames have arrived for good.
    #[inline(always)]
    pub fn receive(
        &mut self,
        clock: impl Fn() -> Instant,
        header: Header,
        data: Span<'_>,
        deliver: impl FnMut(Span<'_>),
    ) -> u64 {
        self.vouch();
        if !data.is_empty() {
            let is_next = self.inbound.receive(header, data, deliver);
            self.unanswered = if self.debt == Debt::None { 1 } else { self.unanswered + 1 };
            let is_in_run =
                header.marks().contains(Marks::FOLLOWS) && self.unanswered < LONGEST_RUN;
            let may_wait = (mem::take(&mut self.is_replying)
                && header.marks().contains(Marks::UNAWAITED)
                || is_in_run)
                && is_next;
            (self.debt, self.is_watched) =
                (self.debt.max(if may_wait { Debt::Deferred } else { Debt::Answer }), true);
        } else if header.marks().contains(Marks::PROBE) {
            self.debt = self.debt.max(Debt::Answer);
        }
        let settled =
            self.outbound.acknowledge(clock, header.expected.get(), header.selective.get());
        if self.outbound.must_ask() {
            self.debt = Debt::Probe;
        }
        settled
    }

    /// When [`on_timer`](Self::on_timer) is next needed, if no traffic comes first.
    pub fn deadline(&self) -> Option<Instant> {
        self.outbound.deadline().into_iter().chain(self.vigil.map(|vigil| vigil.next_look)).min()
    }

    /// Marks lost packets to be repeated, and returns how many. While `is_awaited`, it probes a
    /// quiet peer; otherwise its timers stop once everything has been acknowledged.
    pub fn on_timer(
        &mut self,
        now: Instant,
        is_awaited: impl FnOnce() -> bool,
    ) -> Result<usize, Silent> {
        if self.debt == Debt::Deferred {
            self.debt = Debt::Answer;
        }
        if (mem::take(&mut self.is_vouched_for) || self.vigil.is_none()) && self.is_watched {
            self.vigil = Some(Vigil { next_look: now + self.patience / 4, probes: 0 });
        }
        if let Some(Vigil { probes, .. }) = self.vigil.take_if(|vigil| vigil.next_look <= now) {
            // A quiet peer should cost little memory.
            self.outbound.shrink();
            self.is_watched = !self.outbound.is_empty() || is_awaited();
            if self.is_watched {
                if probes == PROBES {
                    return Err(Silent);
                }
                (self.debt, self.vigil) = (
                    Debt::Probe,
                    Some(Vigil { next_look: now + self.patience / 16, probes: probes + 1 }),
                );
            }
        }
        Ok(self.outbound.on_timer(now))
    }
}
