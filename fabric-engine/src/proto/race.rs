//! Large messages that the receiver could pull, but only through the kernel.
//!
//! Frames put both cores to work, and are up to twice as fast. But that depends on which caches the
//! cores share, and they stop while the sender makes no call. So each way is timed, and when frames
//! stop coming the receiver pulls from the message's back until the two meet.

use crate::wire::Caching;

/// Another way than the best is tried once in so many messages.
const RETRIAL: usize = 32;

/// A pull alone, or frames too.
pub(crate) type Way = Option<Caching>;
/// Each with a weight on its time: frames also take the sender's, and uncached ones the memory's.
const WAYS: [(Way, f32); 3] =
    [(None, 1.0), (Some(Caching::Usual), 1.1), (Some(Caching::Bypass), 1.2)];

/// What one peer's messages of about one size have cost.
#[derive(Default)]
pub(crate) struct Record {
    /// Seconds per byte of each way, weighted; 0 before its first sample.
    costs: [f32; WAYS.len()],
    messages: usize,
}

impl Record {
    pub fn choose(&mut self) -> Way {
        self.messages = self.messages.wrapping_add(1);
        let best =
            (0..WAYS.len()).min_by(|a, b| self.costs[*a].total_cmp(&self.costs[*b])).unwrap_or(0);
        let detour =
            if self.messages.is_multiple_of(RETRIAL) { 1 + self.messages / RETRIAL % 2 } else { 0 };
        WAYS[(best + detour) % WAYS.len()].0
    }

    /// A cost falls at once and rises slowly, since a sample can only be disturbed upwards.
    pub fn learn(&mut self, way: Way, seconds_per_byte: f32) {
        for ((_, weight), cost) in
            WAYS.iter().zip(&mut self.costs).filter(|((known, _), _)| *known == way)
        {
            let most = if *cost > 0.0 { *cost * 1.25 } else { f32::MAX };
            *cost = most.min(seconds_per_byte * weight);
        }
    }
}

/// A peer's records: for under 16 KiB, and each for four times as much as the one before.
#[derive(Default)]
pub(crate) struct Records([Record; 5]);

impl Records {
    pub fn of(&mut self, len: usize) -> &mut Record {
        &mut self.0[(len.ilog2().clamp(12, 20) as usize - 12) / 2]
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
