//! Decides when a caller that polls should also [`tick`](crate::transport::Transport::tick) the transport.

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A tick is due whenever the coarse clock moves, and after this many polls in a row found nothing.
const IDLE_POLLS_PER_TICK: u32 = 2048;
/// While polls find something, the clock is read at least this often.
const LONGEST_STRIDE: i32 = 64;

#[derive(Default)]
pub(super) struct Pacing {
    /// Fruitful polls left before the clock is read, and how many there were.
    countdown: i32,
    stride: i32,
    idle_polls: u32,
    ticked_at: Timespec,
    is_due: bool,
}

impl Pacing {
    /// Counts a poll. A tick that is due stays so until it is [taken](Self::take_tick).
    #[inline(always)]
    pub fn is_tick_due(&mut self, is_fruitful: bool) -> bool {
        if is_fruitful {
            self.countdown -= 1;
            if self.countdown >= 0 {
                return false;
            }
        }
        std::hint::cold_path();
        self.read_clock(is_fruitful)
    }

    pub fn take_tick(&mut self) -> bool {
        std::mem::take(&mut self.is_due)
    }

    #[cold]
    #[inline(never)]
    fn read_clock(&mut self, is_fruitful: bool) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let has_moved = std::mem::replace(&mut self.ticked_at, now) != now;
        if is_fruitful {
            // A program that seldom reads still ticks at each read.
            self.stride = if has_moved { 0 } else { LONGEST_STRIDE.min(2 * self.stride + 1) };
            self.countdown = self.stride;
        }
        self.idle_polls = if is_fruitful { 0 } else { self.idle_polls + 1 };
        let is_due = has_moved || self.idle_polls >= IDLE_POLLS_PER_TICK;
        self.idle_polls *= u32::from(!is_due);
        self.is_due = is_due;
        is_due
    }
}
