//! How much idle memory a pool keeps.
//!
//! The end of a burst looks like the end of one lap of many. So memory goes back at once, but each
//! time that it is soon wanted again, the allowance doubles. It shrinks as memory stays unused.

use std::time::{Duration, Instant};

/// What may stay idle for ever.
pub(super) const ALWAYS_KEPT: usize = 8 << 20;
/// Memory that is wanted less often than this is cheap enough to map each time.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Allowance {
    bytes: usize,
    /// When memory last went back for lack of it, unless the pool has grown since.
    exceeded_at: Option<Instant>,
}

impl Allowance {
    pub fn new() -> Self {
        Self { bytes: ALWAYS_KEPT, exceeded_at: None }
    }

    pub fn handle_growth(&mut self, now: Instant) {
        if self.exceeded_at.take().is_some_and(|then| now - then < LINGER) {
            self.bytes = self.bytes.saturating_mul(2);
        }
    }

    /// Why the oldest idle chunk must go back, if it must.
    pub fn judge(&self, idle_bytes: usize, idle_since: Instant, now: Instant) -> Option<Excess> {
        match idle_bytes {
            ..=ALWAYS_KEPT => None,
            _ if now - idle_since >= LINGER => Some(Excess::Unused),
            _ => (idle_bytes > self.bytes).then_some(Excess::TooMuch),
        }
    }

    /// Notes that it has gone back, and what is still mapped.
    pub fn handle_return(&mut self, excess: Excess, mapped_bytes: usize, now: Instant) {
        match excess {
            Excess::Unused => self.bytes = mapped_bytes.clamp(ALWAYS_KEPT, self.bytes),
            Excess::TooMuch => self.exceeded_at = Some(now),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Excess {
    Unused,
    TooMuch,
}

#[test]
fn only_memory_that_is_soon_wanted_again_raises_it() {
    let (mut allowance, start, twice) = (Allowance::new(), Instant::now(), 2 * ALWAYS_KEPT);
    for (pause, verdict) in [(LINGER, Some(Excess::TooMuch)), (LINGER / 2, None)] {
        allowance.handle_return(Excess::TooMuch, 0, start);
        (0..3).for_each(|_| allowance.handle_growth(start + pause));
        assert_eq!(allowance.judge(twice, start, start), verdict);
    }
    assert_eq!(allowance.judge(twice + 1, start, start), Some(Excess::TooMuch));
    assert_eq!(allowance.judge(twice, start, start + LINGER), Some(Excess::Unused));
    assert_eq!(allowance.judge(ALWAYS_KEPT, start, start + LINGER), None);
}
