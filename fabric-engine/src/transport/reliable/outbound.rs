//! Keeps packets until they are acknowledged, and says which to send again.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::time::{Duration, Instant};

use selvedge_core::provider::Span;

use super::{Marks, WINDOW};

const FIRST_TIMEOUT: Duration = Duration::from_millis(100);
const LEAST_TIMEOUT: Duration = Duration::from_millis(2);
/// The round trip is timed for one packet in so many.
const SAMPLING: u64 = 64;
/// With fewer packets in flight, asking afterwards would take more packets than it saves.
const FEWEST_FOLLOWED: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Due,
    /// Since the last timer.
    JustSent,
    Sent(Instant),
    Arrived,
}

struct Packet {
    data: Vec<u8>,
    marks: Marks,
    fate: Fate,
    /// How many packets had been sent before its latest copy was.
    serial: u64,
    repeats: u32,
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

pub(super) struct Outbound {
    /// The bytes that a packet holds.
    pub room: usize,
    packets: VecDeque<Packet>,
    /// The number of the front of `packets`.
    oldest: u64,
    /// No packet before this place is due.
    due_from: usize,
    /// The memory of acknowledged packets, kept while the link is busy.
    spare: Vec<Vec<u8>>,
    serial: u64,
    /// One that was sent before this serial has been overtaken, if it has not arrived.
    overtaken: u64,
    /// The number of the packet whose round trip is being timed, and when it was sent.
    timed: Option<(u64, Instant)>,
    next_timed: u64,
    /// The packets before the first number are covered by a request for an answer, and those before the second need one.
    asked_until: u64,
    awaited_until: u64,
    round_trip: Option<RoundTrip>,
    patience: Duration,
}

impl Outbound {
    pub fn new(patience: Duration, room: usize) -> Self {
        let (packets, oldest, due_from, spare, serial, overtaken, timed, next_timed, round_trip) =
            Default::default();
        Self {
            room,
            packets,
            oldest,
            due_from,
            spare,
            serial,
            overtaken,
            timed,
            next_timed,
            asked_until: 0,
            awaited_until: 0,
            round_trip,
            patience,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn shrink(&mut self) {
        self.spare = Vec::new();
    }

    #[inline(always)]
    pub fn may_have_due(&self) -> bool {
        self.due_from < self.packets.len()
    }

    #[inline(always)]
    pub fn push<const N: usize>(&mut self, parts: [Span<'_>; N], is_awaited: bool) -> bool {
        if !is_awaited {
            return self.push_marked(parts, Marks::UNAWAITED);
        }
        let follows = self.packets.len() >= FEWEST_FOLLOWED && self.asked_until > self.oldest;
        let has_room =
            self.push_marked(parts, if follows { Marks::FOLLOWS } else { Marks::empty() });
        if has_room {
            self.awaited_until = self.oldest + self.packets.len() as u64;
            if !follows {
                self.asked_until = self.awaited_until;
            }
        }
        has_room
    }

    /// Whether the answer has come that some packets followed, and has left those out. The caller then asks about them.
    #[inline(always)]
    pub fn must_ask(&mut self) -> bool {
        let must_ask = self.awaited_until > self.oldest && self.asked_until <= self.oldest;
        if must_ask {
            self.asked_until = self.awaited_until;
        }
        must_ask
    }

    #[inline(always)]
    fn push_marked<const N: usize>(&mut self, parts: [Span<'_>; N], marks: Marks) -> bool {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len > self.room {
            // Built anew, so that only this branch needs them in memory.
            return self.push_in_pieces::<N>(std::array::from_fn(|index| parts[index]), len, marks);
        }
        let has_room = self.packets.len() < WINDOW;
        if has_room {
            self.add(parts, marks);
        }
        has_room
    }

    #[inline(never)]
    fn push_in_pieces<const N: usize>(
        &mut self,
        mut parts: [Span<'_>; N],
        len: usize,
        marks: Marks,
    ) -> bool {
        let pieces = len.div_ceil(self.room);
        if self.packets.len() + pieces > WINDOW {
            return false;
        }
        for left in (0..pieces).rev() {
            let mut room = self.room;
            let piece = parts.each_mut().map(|part| {
                let taken = part.take(room);
                (*part, room) = (part.skip(room), room - taken.len());
                taken
            });
            self.add(piece, if left > 0 { Marks::PARTIAL | Marks::FOLLOWS } else { marks });
        }
        true
    }

    #[inline(always)]
    fn add<const N: usize>(&mut self, parts: [Span<'_>; N], marks: Marks) {
        let mut data = self.spare.pop().unwrap_or_default();
        Span::join(parts, &mut data);
        self.packets.push_back(Packet { data, marks, fate: Fate::Due, serial: 0, repeats: 0 });
    }

    /// `send` takes a header's sequence field, and the data.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        clock: impl Fn() -> Instant,
        mut send: impl FnMut(u64, &[u8]) -> bool,
    ) -> bool {
        while let Some(packet) = self.packets.get_mut(self.due_from) {
            let number = self.oldest + self.due_from as u64;
            if matches!(packet.fate, Fate::Due) {
                if !send(number | packet.marks.bits(), &packet.data) {
                    return false;
                }
                (packet.fate, packet.serial, self.serial) =
                    (Fate::JustSent, self.serial, self.serial + 1);
                if number >= self.next_timed && self.timed.is_none() && packet.repeats == 0 {
                    cold_path();
                    self.timed = Some((number, clock()));
                }
            }
            self.due_from += 1;
        }
        true
    }

    /// Returns how many more frames have arrived, with all before them.
    #[inline(always)]
    pub fn acknowledge(
        &mut self,
        clock: impl Fn() -> Instant,
        expected: u64,
        selective: u64,
    ) -> u64 {
        let (count, mut frames) = (expected.wrapping_sub(self.oldest), 0);
        if count > self.packets.len() as u64 {
            return 0;
        }
        for _ in 0..count {
            let Some(packet) = self.packets.pop_front() else { break };
            if packet.repeats == 0 {
                self.overtaken = self.overtaken.max(packet.serial);
            }
            frames += u64::from(!packet.marks.contains(Marks::PARTIAL));
            self.spare.push(packet.data);
        }
        (self.oldest, self.due_from) = (expected, self.due_from.saturating_sub(count as usize));
        if selective != 0 {
            self.note_early_arrivals(selective);
        }
        if let Some((number, sent)) = self.timed
            && (number < expected || selective >> (number - expected).min(63) & 1 == 1)
        {
            cold_path();
            // Any longer, and one side was stopped, which says nothing of the path.
            let taken = clock().saturating_duration_since(sent).min(self.patience / 4);
            self.round_trip = Some(RoundTrip::after(self.round_trip, taken));
            (self.timed, self.next_timed) = (None, number + SAMPLING.min(number + 1));
        }
        frames
    }

    #[cold]
    fn note_early_arrivals(&mut self, selective: u64) {
        for (_, packet) in
            (0..u64::BITS).zip(&mut self.packets).filter(|(bit, _)| selective >> bit & 1 == 1)
        {
            // After a repeat, there is no telling which copy was answered.
            if packet.repeats == 0 {
                self.overtaken = self.overtaken.max(packet.serial);
            }
            packet.fate = Fate::Arrived;
        }
    }

    /// When a packet that is still unanswered counts as lost.
    fn expiry(&self, index: usize) -> Option<Instant> {
        let Packet { fate: Fate::Sent(sent), serial, repeats, .. } = self.packets[index] else {
            return None;
        };
        let timeout = self.round_trip.map_or(FIRST_TIMEOUT, RoundTrip::timeout);
        let longest = (self.patience / 16).max(timeout);
        // With no news of later packets, the peer may just be slow, so only the first is repeated soon.
        let is_suspect = index == 0 || serial < self.overtaken;
        Some(
            sent + if is_suspect {
                (timeout * (1 << repeats.min(10))).min(longest)
            } else {
                2 * longest
            },
        )
    }

    pub fn deadline(&self) -> Option<Instant> {
        (0..self.packets.len()).filter_map(|index| self.expiry(index)).min()
    }

    /// Returns how many packets are to be repeated.
    pub fn on_timer(&mut self, now: Instant) -> usize {
        let mut repeats = 0;
        for index in 0..self.packets.len() {
            let (is_lost, packet) =
                (self.expiry(index).is_some_and(|at| at <= now), &mut self.packets[index]);
            if is_lost {
                (packet.fate, packet.repeats) = (Fate::Due, packet.repeats + 1);
                (self.due_from, repeats) = (self.due_from.min(index), repeats + 1);
                self.timed.take_if(|(number, _)| *number == self.oldest + index as u64);
            } else if packet.fate == Fate::JustSent {
                packet.fate = Fate::Sent(now);
            }
        }
        repeats
    }
}
