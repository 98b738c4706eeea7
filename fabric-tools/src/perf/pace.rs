//! Chooses how many iterations to run when `-I` does not say.

use std::num::NonZeroU32;

/// The timed laps of all sizes take about this many seconds together.
const WHOLE_RUN: f64 = 2.4;
const SHORTEST_LAP: f64 = 0.05;
const LONGEST_LAP: f64 = 1.0;
/// A short lap says little about the speed, so the next is at most this many times as long.
const GROWTH: f64 = 10.0;

/// Lengthens the laps of one size until it is warm and a lap is long enough to report.
pub struct Pace {
    /// How many seconds the reported lap should take.
    goal: f64,
    spent: f64,
}

impl Pace {
    /// For one of a run's `sizes`.
    pub fn new(sizes: usize) -> Self {
        Self { goal: (WHOLE_RUN / sizes as f64).clamp(SHORTEST_LAP, LONGEST_LAP), spent: 0.0 }
    }

    /// The next lap's count, or `None` if the lap that took `seconds` is the one to report.
    pub fn after(&mut self, count: NonZeroU32, seconds: f64) -> Option<NonZeroU32> {
        if count == NonZeroU32::MAX || self.is_warm() && seconds >= self.goal / 2.0 {
            return None;
        }
        self.spent += seconds;
        let aim = if self.is_warm() { self.goal } else { self.goal / 4.0 };
        let next = f64::from(count.get()) * (aim / seconds).min(GROWTH);
        Some(NonZeroU32::new(to_one_digit(next) as u32).unwrap_or(NonZeroU32::MIN))
    }

    fn is_warm(&self) -> bool {
        self.spent >= self.goal / 8.0
    }
}

/// Rounds to a count that the table shows exactly.
fn to_one_digit(count: f64) -> f64 {
    let unit = 10f64.powi(count.max(1.0).log10() as i32);
    (count / unit).round() * unit
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    /// Each lap's count and time, where `time` is given the lap's number and count.
    fn laps(sizes: usize, time: impl Fn(usize, f64) -> f64) -> Vec<(u32, f64)> {
        let (mut pace, mut next, mut number) = (Pace::new(sizes), Some(NonZeroU32::MIN), 0);
        let lap = || {
            let count = next?;
            let seconds = time(number, count.get().into());
            (next, number) = (pace.after(count, seconds), number + 1);
            Some((count.get(), seconds))
        };
        iter::from_fn(lap).take(100).collect()
    }

    #[test]
    fn at_any_speed_a_warm_lap_is_reported_and_the_run_takes_a_few_seconds() {
        for sizes in [1, 6, 46] {
            for each in (0..33).map(|step| 1e-8 * 1.5f64.powi(step)) {
                let (laps, goal) = (laps(sizes, |_, count| count * each), Pace::new(sizes).goal);
                let ((_, last), earlier) = laps.split_last().unwrap();
                let warm_up: f64 = earlier.iter().map(|(_, seconds)| seconds).sum();
                assert!(*last >= goal / 2.0 && warm_up >= goal / 8.0, "{laps:?}");
                assert!((warm_up + last) * (sizes as f64) < 5.0, "{laps:?}");
            }
        }
    }

    #[test]
    fn a_slow_start_does_not_shorten_the_reported_lap() {
        let laps = laps(6, |number, count| if number == 0 { 3.0 } else { count * 1e-6 });
        assert_eq!(laps.last().unwrap().0, 400_000);
    }

    #[test]
    fn an_iteration_longer_than_the_goal_runs_once_to_warm_up_and_once_more() {
        assert_eq!(laps(1, |_, count| count * 5.0), [(1, 5.0); 2]);
    }

    #[test]
    fn laps_that_take_no_time_come_to_an_end() {
        assert_eq!(laps(1, |_, _| 0.0).last().unwrap().0, u32::MAX);
        assert!(laps(1, |_, _| 0.0).len() < 100);
    }
}
