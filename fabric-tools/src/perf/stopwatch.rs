//! Times a sample of a lap's iterations. Reading the clock for each would slow the quickest by a third.

use std::time::Instant;

const SAMPLES: u64 = 2000;

#[derive(Default)]
pub struct Stopwatch {
    /// The iterations from one sample's start to the next's.
    stride: u64,
    /// When so many are done, the clock is read again.
    due: u64,
    /// When the sample in progress began, and how many were done by then.
    started: Option<(Instant, u64)>,
    /// Each sample's seconds for one iteration.
    samples: Vec<f64>,
}

impl Stopwatch {
    pub fn for_lap(iterations: u64) -> Self {
        Self {
            stride: iterations.div_ceil(SAMPLES),
            samples: Vec::with_capacity(SAMPLES as usize + 1),
            ..Self::default()
        }
    }

    /// Notes that so many iterations are done.
    #[inline(always)]
    pub fn tick(&mut self, done: u64) {
        if done >= self.due {
            self.read(done, Instant::now());
        }
    }

    #[cold]
    fn read(&mut self, done: u64, now: Instant) {
        if let Some((start, before)) = self.started.take() {
            self.samples.push((now - start).as_secs_f64() / (done - before) as f64);
            self.due = before + self.stride;
        }
        if done >= self.due {
            (self.started, self.due) = (Some((now, done)), done + 1);
        }
    }

    /// The seconds within which each share of the samples lies, by nearest rank.
    pub fn percentiles<const N: usize>(&mut self, percents: [usize; N]) -> [f64; N] {
        self.samples.sort_by(f64::total_cmp);
        let rank = |percent: usize| (self.samples.len() * percent).div_ceil(100).saturating_sub(1);
        percents.map(|percent| self.samples.get(rank(percent)).copied().unwrap_or_default())
    }
}

#[test]
fn slow_iterations_show_in_the_tail_and_not_in_the_median() {
    for iterations in [100, 1_000_000] {
        let (mut watch, mut now) = (Stopwatch::for_lap(iterations), Instant::now());
        for done in 0..=iterations {
            if done >= watch.due {
                watch.read(done, now);
            }
            now += std::time::Duration::from_secs(if done < iterations / 50 { 9 } else { 1 });
        }
        assert_eq!(
            (watch.samples.len() as u64, watch.percentiles([50, 99])),
            (iterations.min(SAMPLES), [1.0, 9.0])
        );
    }
}
