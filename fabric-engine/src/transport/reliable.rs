//! Makes frames exact and ordered over datagrams that are lost, doubled and reordered.
//!
//! A [`Session`] is one end of a link. It does no I/O and reads no clock: the transport gives it
//! packets and the time, and sends what it asks for.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use selvedge_core::provider::Span;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Each peer's window: the frames that may be unacknowledged.
const WINDOW: usize = 64;
const FIRST_TIMEOUT: Duration = Duration::from_millis(100);
const LEAST_TIMEOUT: Duration = Duration::from_millis(2);
/// In a packet that has no frame, a sequence number that asks for an answer.
const PROBE: u64 = u64::MAX;
/// A quarter of the patience passes before the first probe, and a sixteenth after each of these.
/// They are counted rather than timed, so that a pause on this side is not blamed on the peer.
const PROBES: u32 = 12;

/// Leads every packet, so acknowledgements ride on data.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    sequence: U64,
    /// Every frame before this one has arrived.
    expected: U64,
    /// Bit `n` says that frame `expected + n` has too.
    selective: U64,
}

/// The peer said nothing for too long while it was needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Silent;

struct Unacknowledged {
    frame: Vec<u8>,
    /// `None` while it is due to be sent.
    sent: Option<Instant>,
    repeats: u32,
    has_arrived: bool,
}

/// The smoothed round trip and its mean deviation, in nanoseconds: dividing a `Duration` is slow.
#[derive(Clone, Copy)]
struct RoundTrip {
    mean: u64,
    deviation: u64,
}

impl RoundTrip {
    fn after(before: Option<Self>, taken: Duration) -> Self {
        let taken = taken.as_nanos() as u64;
        before.map_or(Self { mean: taken, deviation: taken / 2 }, |Self { mean, deviation }| Self {
            mean: (mean * 7 + taken) / 8,
            deviation: (deviation * 3 + mean.abs_diff(taken)) / 4,
        })
    }

    fn timeout(self) -> Duration {
        Duration::from_nanos(self.mean + 4 * self.deviation).max(LEAST_TIMEOUT)
    }
}

/// A silence of the peer's.
#[derive(Clone, Copy)]
struct Vigil {
    since: Instant,
    next_look: Instant,
    probes: u32,
}

/// One end of a reliable link.
pub struct Session {
    outgoing: VecDeque<Unacknowledged>,
    /// The sequence number of the front of `outgoing`.
    oldest: u64,
    /// No frame before this place in `outgoing` is due to be sent.
    due_from: usize,
    /// The memory of settled frames, kept while the link is busy.
    spare: Vec<Vec<u8>>,
    /// Frames that came early, from `expected` on.
    early: VecDeque<Option<Vec<u8>>>,
    expected: u64,
    owes_answer: bool,
    round_trip: Option<RoundTrip>,
    /// How long a frame's first copy may go unanswered.
    timeout: Duration,
    /// When the latest frame that is known to have arrived was sent.
    overtaken: Option<Instant>,
    patience: Duration,
    /// How long a silence lasts before it is first looked at.
    grace: Duration,
    /// Whether anything may be waiting on the peer.
    is_watched: bool,
    vigil: Option<Vigil>,
    owes_probe: bool,
}

impl Session {
    /// A peer that is needed may be silent for `patience`.
    pub fn new(patience: Duration) -> Self {
        Self {
            outgoing: VecDeque::new(),
            oldest: 0,
            due_from: 0,
            spare: Vec::new(),
            early: VecDeque::new(),
            expected: 0,
            owes_answer: false,
            round_trip: None,
            timeout: FIRST_TIMEOUT,
            overtaken: None,
            patience,
            grace: patience / 4,
            is_watched: false,
            vigil: None,
            owes_probe: false,
        }
    }

    /// Queues the frame made of `parts`, or returns false if no token is free.
    #[inline]
    pub fn push(&mut self, parts: &[Span<'_>]) -> bool {
        if self.outgoing.len() == WINDOW {
            return false;
        }
        let mut frame = self.spare.pop().unwrap_or_default();
        frame.clear();
        frame.reserve_exact(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| part.append_to(&mut frame));
        self.outgoing.push_back(Unacknowledged {
            frame,
            sent: None,
            repeats: 0,
            has_arrived: false,
        });
        self.is_watched = true;
        true
    }

    /// Starts to check that the peer lives. Returns whether that is new.
    pub fn watch(&mut self) -> bool {
        !std::mem::replace(&mut self.is_watched, true)
    }

    /// The probes that the peer has been sent since it was last known to live.
    pub fn unanswered_probes(&self) -> u32 {
        self.vigil.map_or(0, |vigil| vigil.probes)
    }

    /// The peer is known to live, so its silence starts again.
    #[inline]
    pub fn vouch(&mut self, now: Instant) {
        if self.vigil.is_some_and(|vigil| vigil.since != now) {
            self.start_vigil(now);
        }
    }

    fn start_vigil(&mut self, now: Instant) {
        self.vigil = Some(Vigil { since: now, next_look: now + self.grace, probes: 0 });
    }

    /// The header of a packet that only acknowledges.
    #[inline]
    pub fn acknowledgement(&self) -> Header {
        let selective =
            self.early.iter().rev().fold(0, |bits, frame| bits << 1 | u64::from(frame.is_some()));
        Header { sequence: U64::ZERO, expected: self.expected.into(), selective: selective.into() }
    }

    /// Offers `send` each packet that is due, until it returns false. Returns whether all went.
    pub fn transmit(&mut self, now: Instant, mut send: impl FnMut(Header, &[u8]) -> bool) -> bool {
        if self.is_watched && self.vigil.is_none() {
            self.start_vigil(now);
        }
        let header = self.acknowledgement();
        while let Some(packet) = self.outgoing.get_mut(self.due_from) {
            if packet.sent.is_none() && !packet.has_arrived {
                let sequence = (self.oldest + self.due_from as u64).into();
                if !send(Header { sequence, ..header }, &packet.frame) {
                    return false;
                }
                (packet.sent, self.owes_answer) = (Some(now), false);
            }
            self.due_from += 1;
        }
        if self.owes_answer || self.owes_probe {
            if !send(
                Header { sequence: if self.owes_probe { PROBE } else { 0 }.into(), ..header },
                &[],
            ) {
                return false;
            }
            (self.owes_answer, self.owes_probe) = (false, false);
        }
        true
    }

    /// Takes a packet, and gives `deliver` the frames that are now in order. Returns how many more
    /// of this side's frames have arrived for good.
    pub fn receive(
        &mut self,
        now: Instant,
        header: Header,
        frame: Span<'_>,
        mut deliver: impl FnMut(Span<'_>),
    ) -> u64 {
        self.vouch(now);
        self.owes_answer |= !frame.is_empty() || header.sequence == PROBE;
        let place = header.sequence.get().wrapping_sub(self.expected);
        if !frame.is_empty() && place < WINDOW as u64 {
            self.is_watched = true;
            if place == 0 {
                self.early.pop_front();
                self.expected += 1;
                deliver(frame);
            } else {
                self.early.resize(self.early.len().max(place as usize + 1), None);
                self.early[place as usize].get_or_insert_with(|| frame.to_vec());
            }
            while let Some(Some(frame)) = self.early.pop_front_if(|frame| frame.is_some()) {
                self.expected += 1;
                deliver((&frame).into());
            }
        }
        let has_news = header.expected != self.oldest || header.selective != 0;
        if has_news { self.acknowledge(now, header) } else { 0 }
    }

    fn acknowledge(&mut self, now: Instant, header: Header) -> u64 {
        let settled = header.expected.get().wrapping_sub(self.oldest);
        if settled > self.outgoing.len() as u64 {
            return 0;
        }
        let mut sample = None;
        let covered = settled + u64::from(u64::BITS - header.selective.get().leading_zeros());
        for (index, packet) in
            (0..covered).zip(&mut self.outgoing).filter(|(_, packet)| !packet.has_arrived)
        {
            packet.has_arrived =
                index.checked_sub(settled).is_none_or(|bit| header.selective.get() >> bit & 1 == 1);
            // After a repeat, there is no telling which copy was answered.
            if packet.has_arrived && packet.repeats == 0 {
                sample = sample.max(packet.sent);
            }
        }
        if let Some(sent) = sample {
            self.overtaken = self.overtaken.max(sample);
            // Any longer, and one side was stopped, which says nothing of the path.
            let taken = now.saturating_duration_since(sent).min(self.grace);
            let round_trip = RoundTrip::after(self.round_trip, taken);
            (self.round_trip, self.timeout) = (Some(round_trip), round_trip.timeout());
        }
        for packet in (0..settled).map_while(|_| self.outgoing.pop_front()) {
            self.spare.push(packet.frame);
        }
        self.due_from = self.due_from.saturating_sub(settled as usize);
        self.oldest += settled;
        settled
    }

    /// When a packet that is still unanswered counts as lost.
    fn expiry(&self, index: usize, packet: &Unacknowledged) -> Option<Instant> {
        let sent = packet.sent.filter(|_| !packet.has_arrived)?;
        let timeout = self.timeout;
        let longest = (self.patience / 16).max(timeout);
        // With no news of later packets, the peer may just be slow, so only the first is repeated soon.
        let is_suspect = index == 0 || self.overtaken.is_some_and(|overtaken| overtaken >= sent);
        Some(
            sent + if is_suspect {
                (timeout * (1 << packet.repeats.min(10))).min(longest)
            } else {
                2 * longest
            },
        )
    }

    /// When [`on_timer`](Self::on_timer) is next needed, as of the last [`transmit`](Self::transmit).
    pub fn deadline(&self) -> Option<Instant> {
        let expiry = match self.outgoing.front() {
            None => None,
            // It was sent before the others, and no time-out is shorter than its own.
            Some(&Unacknowledged { sent: Some(sent), repeats: 0, has_arrived: false, .. }) => {
                Some(sent + self.timeout)
            }
            Some(_) => (0..)
                .zip(&self.outgoing)
                .filter_map(|(index, packet)| self.expiry(index, packet))
                .min(),
        };
        match (expiry, self.vigil.map(|vigil| vigil.next_look)) {
            (Some(expiry), Some(look)) => Some(expiry.min(look)),
            (expiry, look) => expiry.or(look),
        }
    }

    /// Marks lost frames to be repeated, and returns how many. While `is_awaited`, it probes a
    /// quiet peer; otherwise its timers stop once everything has been acknowledged.
    pub fn on_timer(
        &mut self,
        now: Instant,
        is_awaited: impl FnOnce() -> bool,
    ) -> Result<usize, Silent> {
        if let Some(Vigil { since, probes, .. }) =
            self.vigil.take_if(|vigil| vigil.next_look <= now)
        {
            // A quiet peer should cost little memory.
            self.spare = Vec::new();
            self.is_watched = !self.outgoing.is_empty() || is_awaited();
            if self.is_watched && probes == PROBES {
                return Err(Silent);
            }
            self.owes_probe = self.is_watched;
            let next_look = now + self.patience / 16;
            self.vigil = self.is_watched.then_some(Vigil { since, next_look, probes: probes + 1 });
        }
        let mut repeats = 0;
        for index in 0..self.outgoing.len() {
            if self.expiry(index, &self.outgoing[index]).is_some_and(|expiry| expiry <= now) {
                let packet = &mut self.outgoing[index];
                (packet.sent, packet.repeats) = (None, packet.repeats + 1);
                self.due_from = self.due_from.min(index);
                repeats += 1;
            }
        }
        Ok(repeats)
    }
}
