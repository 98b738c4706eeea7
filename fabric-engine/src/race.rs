//! Large messages that the receiver could pull, but only through the kernel.
//!
//! Frames put both cores to work, and are up to twice as fast. But that depends on which caches the
//! cores share, and they stop while the sender makes no call. So each way is timed, and when frames
//! stop coming the receiver pulls from the message's back until the two meet.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::protocol::{Headway, PULL_BURST, Protocol, Transfer};
use crate::table::Id;
use crate::transport::Caching;
use crate::{LinkId, Transport};

/// How long frames may pause.
const PATIENCE: Duration = Duration::from_micros(8);
/// Each further pull during one pause is twice as long.
const FIRST_PULL: usize = 32 << 10;
/// Another way than the best is tried once in so many messages.
const RETRIAL: usize = 32;

/// A pull alone, or frames too.
type Way = Option<Caching>;
/// Each with a weight on its time: frames also take the sender's, and uncached ones the memory's.
const WAYS: [(Way, f32); 3] =
    [(None, 1.0), (Some(Caching::Usual), 1.1), (Some(Caching::Bypass), 1.2)];

/// What one link's messages of about one size have cost.
#[derive(Default)]
struct Record {
    /// Seconds per byte of each way, weighted; 0 before its first sample.
    costs: [f32; WAYS.len()],
    messages: usize,
}

impl Record {
    fn choose(&mut self) -> Way {
        self.messages = self.messages.wrapping_add(1);
        let best =
            (0..WAYS.len()).min_by(|a, b| self.costs[*a].total_cmp(&self.costs[*b])).unwrap_or(0);
        let detour =
            if self.messages.is_multiple_of(RETRIAL) { 1 + self.messages / RETRIAL % 2 } else { 0 };
        WAYS[(best + detour) % WAYS.len()].0
    }

    /// A cost falls at once and rises slowly, since a sample can only be disturbed upwards.
    fn learn(&mut self, way: Way, seconds_per_byte: f32) {
        for ((_, weight), cost) in
            WAYS.iter().zip(&mut self.costs).filter(|((known, _), _)| *known == way)
        {
            let most = if *cost > 0.0 { *cost * 1.25 } else { f32::MAX };
            *cost = most.min(seconds_per_byte * weight);
        }
    }
}

#[derive(Default)]
pub(crate) struct Racer {
    records: FxHashMap<(LinkId, u32), Record>,
}

impl Racer {
    /// Moves a bounded share of what waits.
    pub fn run(&mut self, protocol: &mut Protocol, transport: &mut impl Transport) {
        let mut budget = PULL_BURST;
        while budget > 0
            && let Some(id) = protocol.races.pop_front()
        {
            let Some(Headway { link, len, left, fetched }) = protocol.headway(id) else {
                continue;
            };
            let record = self.records.entry((link, len.ilog2().min(20) / 2)).or_default();
            let (start, way) =
                (Instant::now(), if left == len { record.choose() } else { fetched });
            if let Some(caching) = way {
                protocol.fetch_too(id, caching);
                race(protocol, transport, id, left.saturating_sub(PULL_BURST));
            } else {
                protocol.pull_tail(transport, id, PULL_BURST);
            }
            let rest = protocol.headway(id).inspect(|_| protocol.races.push_back(id));
            let moved = (left - rest.map_or(0, |rest| rest.left)).max(1);
            record.learn(way, start.elapsed().as_secs_f32() / moved as f32);
            budget = budget.saturating_sub(moved);
            protocol.work(transport);
        }
    }
}

/// Goes on until no more than `goal` bytes are left.
fn race(protocol: &mut Protocol, transport: &mut impl Transport, id: Id<Transfer>, goal: usize) {
    let (mut left, mut pause, mut pull) = (usize::MAX, None, FIRST_PULL);
    loop {
        protocol.work(transport);
        transport.flush();
        transport.poll(protocol);
        let Some(headway) = protocol.headway(id).filter(|headway| headway.left > goal) else {
            return;
        };
        if std::mem::replace(&mut left, headway.left) != headway.left {
            (pause, pull) = (None, FIRST_PULL);
        } else if pause.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
            protocol.pull_tail(transport, id, pull);
            (left, pull) = (left.saturating_sub(pull), pull * 2);
        }
    }
}

#[test]
fn every_way_is_tried_and_the_fastest_is_kept_through_a_disturbance() {
    let mut record = Record::default();
    let mut uses = |count, costs: [f32; 3]| {
        let mut uses = [0; 3];
        for _ in 0..count {
            let way = record.choose();
            let index = WAYS.iter().position(|(known, _)| *known == way).unwrap();
            record.learn(way, costs[index]);
            uses[index] += 1;
        }
        uses
    };
    assert_eq!(uses(3, [3.0, 1.0, 2.0]), [1, 1, 1]);
    assert_eq!(uses(61, [3.0, 1.0, 2.0]), [1, 59, 1]);
    assert_eq!(uses(1, [1000.0; 3]), [0, 1, 0]);
    assert_eq!(uses(63, [3.0, 1.0, 2.0]), [1, 61, 1]);
    uses(64, [3.0, 4.0, 2.0]);
    assert_eq!(uses(64, [3.0, 4.0, 2.0]), [1, 1, 62]);
}
