//! How a wait spins before it sleeps, without taking its core from the very peer that it waits for.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// After this long a spin yields as well.
const SPIN_ALONE: Duration = Duration::from_micros(4);
/// A yield that takes longer has let another thread run.
const LONE_YIELD: Duration = Duration::from_nanos(1500);
const MOST_SKIPS: u32 = 255;

thread_local!(static IS_CORE_SHARED: Cell<bool> = const { Cell::new(false) });

/// Whether this thread's last yield found another that wanted the core.
#[inline]
pub(super) fn is_core_shared() -> bool {
    IS_CORE_SHARED.get()
}

/// Yields if a spin has gone on for long, or at once where the core is shared.
pub(super) fn share_core(now: Instant, spun: Duration) {
    if spun >= SPIN_ALONE || is_core_shared() {
        thread::yield_now();
        IS_CORE_SHARED.set(now.elapsed() > LONE_YIELD);
    }
}

#[derive(Default)]
enum State {
    #[default]
    Busy,
    Spinning(Instant),
    Asleep,
}

/// Each try in a row that was in vain doubles the number of chances that are skipped.
#[derive(Default)]
pub(super) struct Backoff {
    skips: u32,
    skips_left: u32,
}

impl Backoff {
    /// Counts a chance, and returns whether to let it pass.
    pub fn skip(&mut self) -> bool {
        self.skips_left.checked_sub(1).map(|left| self.skips_left = left).is_some()
    }

    pub fn note_try(&mut self, has_paid: bool) {
        self.skips = if has_paid { 0 } else { MOST_SKIPS.min(2 * self.skips + 1) };
        self.skips_left = self.skips;
    }
}

/// Whether a reactor spins. A spin that ends in sleep was in vain.
#[derive(Default)]
pub(super) struct Spin {
    state: State,
    backoff: Backoff,
}

impl Spin {
    pub fn note_news(&mut self) {
        if let State::Spinning(_) = std::mem::take(&mut self.state) {
            self.backoff.note_try(true);
        }
    }

    /// There was no news. Returns how long it has spun, or `None` if it is to sleep.
    pub fn go_on(&mut self, now: Instant, limit: Duration) -> Option<Duration> {
        self.state = match self.state {
            State::Busy if self.backoff.skip() => State::Asleep,
            State::Busy if !limit.is_zero() => State::Spinning(now),
            State::Spinning(start) if now - start < limit => return Some(now - start),
            State::Spinning(_) => {
                self.backoff.note_try(false);
                State::Asleep
            }
            State::Busy | State::Asleep => State::Asleep,
        };
        matches!(self.state, State::Spinning(_)).then_some(Duration::ZERO)
    }
}

#[test]
fn spins_grow_rare_while_they_fail_and_return_with_one_that_pays() {
    let (mut spin, start, limit) = (Spin::default(), Instant::now(), Duration::from_secs(1));
    let mut wait = |news_comes_after: Duration| {
        let spins = spin.go_on(start, limit).is_some();
        spin.go_on(start + news_comes_after, limit);
        spin.note_news();
        u8::from(spins)
    };
    assert_eq!([limit; 7].map(&mut wait), [1, 0, 1, 0, 0, 0, 1]);
    assert_eq!([limit / 2; 9].map(&mut wait), [0, 0, 0, 0, 0, 0, 0, 1, 1]);
}
