//! Decides when a caller that polls should also [`tick`](crate::transport::Transport::tick) the transport.

use std::hint::cold_path;
use std::mem;

use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::util::Moment;

/// A tick is due whenever the coarse clock moves, and after this many polls have found nothing.
const IDLE_POLLS_PER_TICK: i32 = 2048;
/// While polls find something, the clock is read at least this often.
const LONGEST_STRIDE: i32 = 64;
const MOST_CALM_LOOKS: u8 = 64;

#[derive(Default)]
pub(super) struct Pacing {
    /// Busy polls left before the clock is read, and how many there were.
    countdown: i32,
    stride: i32,
    idle_polls_left: i32,
    /// When the clock was last read, and what it said.
    read_at: Moment,
    clock: Timespec,
    is_due: bool,
    /// Looks in a row that have found no pause. Each four of them let a call skip the next.
    calm_looks: u8,
    skips_left: u8,
}

impl Pacing {
    /// Counts a poll. A tick that is due stays so until it is [taken](Self::take_tick).
    ///
    /// A poll that finds nothing always notices a pause, so that a read after one learns of a death.
    #[inline(always)]
    pub fn is_tick_due(&mut self, is_busy: bool) -> bool {
        let may_skip_clock = if is_busy {
            self.countdown -= 1;
            self.countdown >= 0
        } else {
            self.idle_polls_left -= 1;
            self.idle_polls_left >= 0 && Moment::now() == self.read_at
        };
        if may_skip_clock {
            return false;
        }
        cold_path();
        self.read_clock()
    }

    /// Whether a while has passed since the last tick.
    #[inline(always)]
    pub fn has_paused(&self) -> bool {
        Moment::now() != self.read_at
    }

    /// The same, for a fraction of the cost. In a burst of calls it mostly says no without looking.
    #[inline(always)]
    pub fn has_paused_lately(&mut self) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        let has_paused = self.has_paused();
        self.calm_looks = if has_paused { 0 } else { MOST_CALM_LOOKS.min(self.calm_looks + 1) };
        self.skips_left = self.calm_looks / 4;
        has_paused
    }

    pub fn end_pause(&mut self) {
        self.read_at = Moment::now();
    }

    pub fn take_tick(&mut self) -> bool {
        mem::take(&mut self.is_due)
    }

    #[cold]
    #[inline(never)]
    fn read_clock(&mut self) -> bool {
        self.read_at = Moment::now();
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let has_moved = mem::replace(&mut self.clock, now) != now;
        let is_busy = self.countdown < 0;
        if is_busy {
            // A program that seldom reads still ticks at each read.
            self.stride = if has_moved { 0 } else { LONGEST_STRIDE.min(2 * self.stride + 1) };
            self.countdown = self.stride;
        }
        self.is_due = has_moved || self.idle_polls_left < 0;
        // Only a lull counts, so a busy poll that reads the clock starts the count again.
        if self.is_due || is_busy {
            self.idle_polls_left = IDLE_POLLS_PER_TICK;
        }
        self.is_due
    }
}

#[test]
fn an_idle_poll_after_a_pause_ticks_however_fast_polls_came_before() {
    let mut pacing = Pacing::default();
    for is_busy in [true, false] {
        (0..1000).for_each(|_| _ = pacing.is_tick_due(is_busy));
        let paused_at = pacing.clock;
        std::thread::sleep(std::time::Duration::from_millis(2));
        while clock_gettime(ClockId::MonotonicCoarse) == paused_at {}
        assert!(pacing.is_tick_due(false));
    }
}
