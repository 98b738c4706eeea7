//! Decides when a caller that polls should also [`tick`](crate::Transport::tick) the transport.

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A tick is due whenever the coarse clock moves, and after this many polls in a row found nothing.
const IDLE_POLLS_PER_TICK: u32 = 2048;
/// While polls find something, the clock is read at least this often.
const LONGEST_STRIDE: u32 = 64;

#[derive(Default)]
pub(super) struct Pacing {
    /// Fruitful polls left before the clock is read, and how many there were.
    countdown: u32,
    stride: u32,
    idle_polls: u32,
    ticked_at: Timespec,
}

impl Pacing {
    #[inline(always)]
    pub fn is_tick_due(&mut self, is_fruitful: bool) -> bool {
        if is_fruitful && self.countdown > 0 {
            self.countdown -= 1;
            return false;
        }
        self.read_clock(is_fruitful)
    }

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
        is_due
    }
}
