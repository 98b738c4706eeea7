//! Joins the protocol to a transport, and decides when each is run.

use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::monitor::{Driven, Pace};
use crate::protocol::{Litter, Protocol};
use crate::{Rest, Transport};

/// A spinning caller calls [`Transport::tick`] whenever the coarse clock moves, and after this many
/// polls in a row have found nothing.
const IDLE_POLLS_PER_SERVICE: u32 = 2048;
/// While frames flow, the clock is read this often.
const POLLS_PER_CLOCK: u32 = 16;

pub(crate) struct Engine<T> {
    pub transport: T,
    pub protocol: Protocol,
    /// Whether "more follows" may delay a frame. Not with a progress thread, whose user may sleep.
    pub honours_more: bool,

    busy_polls: u32,
    idle_polls: u32,
    served: Timespec,
}

impl<T: Transport> Engine<T> {
    pub fn new(transport: T, protocol: Protocol) -> Self {
        Self {
            transport,
            protocol,
            honours_more: true,
            busy_polls: 0,
            idle_polls: 0,
            served: Timespec::default(),
        }
    }

    /// Sends what a call left to send.
    #[inline(always)]
    pub fn push_out(&mut self) {
        self.protocol.work(&mut self.transport);
        self.transport.flush();
    }

    /// Follows a post. If it was held up, a program that only posts must still get somewhere.
    pub fn after_post(&mut self, more_follows: bool) {
        self.protocol.work(&mut self.transport);
        if self.protocol.take_stalled() {
            self.progress(Pace::Quick);
        } else {
            self.flush_unless(more_follows);
        }
    }

    #[inline(always)]
    pub fn flush_unless(&mut self, more_follows: bool) {
        if !(more_follows && self.honours_more) {
            self.transport.flush();
        }
    }

    #[inline(always)]
    fn service_is_due(&mut self, busy: bool) -> bool {
        if busy {
            (self.busy_polls, self.idle_polls) = (self.busy_polls.wrapping_add(1), 0);
            return self.busy_polls.is_multiple_of(POLLS_PER_CLOCK) && self.has_clock_ticked();
        }
        self.idle_polls += 1;
        self.has_clock_ticked() || self.idle_polls >= IDLE_POLLS_PER_SERVICE
    }

    #[inline(never)]
    fn has_clock_ticked(&mut self) -> bool {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.served, now) != now
    }

    #[cold]
    fn give_room(&mut self) {
        self.protocol.review_room();
        self.push_out();
        // What just went out may have made more room.
        self.protocol.review_room();
    }

    #[inline(never)]
    fn serve(&mut self, pace: Pace) {
        self.idle_polls = 0;
        match pace {
            Pace::Quick => self.transport.tick(&mut self.protocol),
            Pace::Thorough => self.transport.service(&mut self.protocol),
        }
        self.transport.poll(&mut self.protocol);
    }
}

impl<T: Transport> Driven for Engine<T> {
    type Litter = Litter;

    #[inline(always)]
    fn progress(&mut self, pace: Pace) -> bool {
        self.protocol.streamed = false;
        let busy = pace == Pace::Quick && self.transport.poll(&mut self.protocol);
        if pace == Pace::Thorough || self.service_is_due(busy) {
            self.serve(pace);
        }
        self.push_out();
        busy
    }

    #[inline(always)]
    fn is_untidy(&self) -> bool {
        self.protocol.is_cramped() | self.protocol.queues.is_unsettled() | self.has_litter()
    }

    fn settle(&mut self) -> bool {
        self.transport.report_flushed(&mut self.protocol);
        if self.protocol.is_cramped() {
            self.give_room();
        }
        self.protocol.queues.settle()
    }

    fn arm(&mut self) -> Rest {
        self.transport.flush();
        if self.protocol.has_work() { Rest::Busy } else { self.transport.arm() }
    }

    #[inline]
    fn has_litter(&self) -> bool {
        !self.protocol.litter.is_empty()
    }

    fn take_litter(&mut self) -> Litter {
        std::mem::take(&mut self.protocol.litter)
    }
}
