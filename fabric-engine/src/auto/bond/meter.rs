//! Measures a rail's speed by the stripes that the peer says it got.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The most bytes that may follow a stripe which has not arrived. The peer may have to hold them all.
pub(super) const WINDOW: usize = 8 << 20;
/// A speed is the mean over about so many bytes.
const MEMORY: f64 = (2 << 20) as f64;
/// So many stripes may be on their way on a rail whose speed is not known.
const TRIAL: usize = 4;
/// A rail that has been left out for so long is measured anew.
const STALE: Duration = Duration::from_secs(1);
/// One wait counts for no more than this many times what was expected, since the peer may only have paused.
const OUTLIER: f64 = 16.0;

struct Stripe {
    len: usize,
    /// The bytes that all the rails had taken before it.
    offset: u64,
    sent_at: Instant,
}

#[derive(Default)]
pub(super) struct Meter {
    on_the_way: VecDeque<Stripe>,
    backlog: usize,
    last_arrival: Option<Instant>,
    /// Sums in which the past fades, so that answers which are read together do no harm.
    seconds: f64,
    bytes: f64,
}

impl Meter {
    /// In bytes per second.
    pub fn speed(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// In how many seconds a further stripe would arrive. It is infinite while a trial is under way.
    pub fn delay(&self, len: usize, now: Instant) -> f64 {
        match self.speed() {
            _ if self.is_stale(now) => 0.0,
            Some(speed) => (self.backlog + len) as f64 / speed,
            None if self.on_the_way.len() < TRIAL => self.on_the_way.len() as f64 * f64::EPSILON,
            None => f64::INFINITY,
        }
    }

    fn is_stale(&self, now: Instant) -> bool {
        self.on_the_way.is_empty() && self.last_arrival.is_some_and(|last| now - last > STALE)
    }

    /// The offset of the oldest stripe that has not arrived.
    pub fn oldest(&self) -> Option<u64> {
        self.on_the_way.front().map(|stripe| stripe.offset)
    }

    pub fn handle_sent(&mut self, len: usize, offset: u64, now: Instant) {
        if self.is_stale(now) {
            *self = Self::default();
        }
        self.on_the_way.push_back(Stripe { len, offset, sent_at: now });
        self.backlog += len;
    }

    /// False if so many were never sent.
    pub fn handle_arrived(&mut self, stripes: usize, now: Instant) -> bool {
        let Some(first) =
            self.on_the_way.front().filter(|_| (1..=self.on_the_way.len()).contains(&stripes))
        else {
            return false;
        };
        let since =
            self.last_arrival.replace(now).map_or(first.sent_at, |last| last.max(first.sent_at));
        let len: usize = self.on_the_way.drain(..stripes).map(|stripe| stripe.len).sum();
        self.backlog -= len;
        let longest = self.speed().map_or(f64::INFINITY, |speed| OUTLIER * len as f64 / speed);
        let kept = (-(len as f64) / MEMORY).exp();
        self.seconds = self.seconds * kept + (now - since).as_secs_f64().min(longest);
        self.bytes = self.bytes * kept + len as f64;
        true
    }
}

#[test]
fn stripes_are_shared_by_speed_and_follow_a_change() {
    const LEN: usize = 64 << 10;
    let (mut meters, start) = ([Meter::default(), Meter::default()], Instant::now());
    let mut clock = 0..;
    // Each rail delivers a stripe in so many ticks. Returns the first one's share of them.
    let mut run = |periods: [u64; 2]| {
        let mut shares = [0.0; 2];
        for tick in clock.by_ref().take(4000) {
            let now = start + Duration::from_micros(100 * tick);
            for (meter, _) in
                meters.iter_mut().zip(periods).filter(|(_, period)| tick % period == 0)
            {
                meter.handle_arrived(1, now);
            }
            while meters.iter().map(|meter| meter.on_the_way.len()).sum::<usize>() < 32 {
                let [first, second] = [0, 1].map(|index| meters[index].delay(LEN, now));
                if first.min(second).is_infinite() {
                    break;
                }
                meters[usize::from(second < first)].handle_sent(LEN, 0, now);
                shares[usize::from(second < first)] += 1.0;
            }
        }
        (100.0 * shares[0] / (shares[0] + shares[1])) as i32
    };
    for (periods, share) in [([1, 4], 80), ([2, 2], 50), ([4, 1], 20)] {
        assert!((run(periods) - share).abs() <= 2, "{periods:?}");
    }
}
