//! A transport, the endpoints on it, their lock, and the progress loop that drives them.

mod endpoints;
mod heartbeat;
mod monitor;
mod pacing;
mod ports;
mod race;
mod regions;
mod router;
mod sync;
mod tasks;
mod vectors;

use std::hint::cold_path;
use std::mem;

pub(crate) use heartbeat::Heartbeat;
pub(crate) use monitor::{Driven, Locked, Monitor, Pace, ReactorId};
use pacing::Pacing;
pub(crate) use router::Router;
use selvedge_core::provider::Porthole;
pub(crate) use sync::WaitSet;
pub use sync::interruptible;

use crate::endpoint::{Context, Endpoint, EndpointPtr};
use crate::queue::{DeferredDrops, Queues};
use crate::transport::{Rest, Transport};

pub(crate) struct Worker<T> {
    pub transport: T,
    pub router: Router,
    /// Whether "more follows" may delay a frame. Not with a progress thread, whose user may sleep.
    pub honours_more: bool,
    pub owes_flush: bool,
    pub heartbeat: Heartbeat,
    pub porthole: Option<Porthole>,
    pacing: Pacing,
}

impl<T: Transport> Worker<T> {
    pub fn new(transport: T, router: Router, porthole: Option<Porthole>) -> Self {
        Self {
            transport,
            router,
            honours_more: true,
            owes_flush: false,
            heartbeat: Heartbeat::default(),
            porthole,
            pacing: Pacing::default(),
        }
    }

    /// An endpoint, and what its methods take.
    #[inline(always)]
    pub fn endpoint(&mut self, ptr: EndpointPtr) -> (&mut Endpoint, &mut Context, &mut T) {
        (&mut self.router.endpoints[ptr], &mut self.router.cx, &mut self.transport)
    }

    #[inline(always)]
    pub fn queues(&mut self) -> &mut Queues {
        &mut self.router.cx.queues
    }

    /// Tells the progress thread of the program's look at a queue or a counter.
    #[inline]
    pub fn note_look(&self, has_found: bool) {
        self.heartbeat.note_look(has_found, self.router.cx.queues.len());
    }

    /// Sends what a call left to send.
    #[inline(always)]
    pub fn push_out(&mut self) {
        if self.router.cx.agenda.is_due() {
            cold_path();
            self.run_tasks();
        }
        self.flush();
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.owes_flush = false;
        self.transport.flush();
    }

    /// Whether the call that holds the lock has left anything to send, to flush or to settle.
    #[inline(always)]
    pub fn has_loose_ends(&self) -> bool {
        let flags =
            [self.router.cx.agenda.is_due(), self.transport.needs_flush(), self.is_unsettled()];
        // A sum takes one branch, and "or" takes two.
        flags.map(u8::from).iter().sum::<u8>() > 0
    }

    #[inline(always)]
    pub fn after_post(&mut self, more_follows: bool) {
        if self.router.cx.agenda.is_due() {
            self.catch_up();
        }
        if more_follows && self.honours_more { self.owes_flush = true } else { self.flush() }
    }

    /// Whether a post must first [look around](Self::look_around). Where each frame costs a system call, the clock
    /// is cheap beside it.
    #[inline(always)]
    pub fn is_out_of_touch(&self) -> bool {
        self.transport.may_resume() && self.pacing.has_paused()
    }

    /// The same for a remote access, which no frame may have to follow. Else nothing would notice that its owner has died.
    #[inline(always)]
    pub fn is_access_out_of_touch(&mut self) -> bool {
        if self.transport.may_resume() {
            self.pacing.has_paused()
        } else {
            self.pacing.has_paused_lately()
        }
    }

    /// The same for a post that is hurried, and so can go only on a link of the transport's own shape.
    #[inline(always)]
    pub fn is_too_late_to_hurry(&self) -> bool {
        self.transport.shape().resumes && self.pacing.has_paused()
    }

    /// Takes the news that came during a pause, so that a post does not go to a peer that has died meanwhile.
    #[cold]
    pub fn look_around(&mut self) {
        self.pacing.end_pause();
        self.serve(Pace::Quick);
        self.push_out();
    }

    /// If a post was held up, a program that only posts must still get somewhere.
    #[cold]
    fn catch_up(&mut self) {
        self.run_tasks();
        if self.router.cx.agenda.take_stalled() {
            self.transport.hasten();
            self.progress(Pace::Quick);
        }
    }

    /// Takes what is cheap to find. Unless it returns true, the poll has to be [finished](Self::finish_poll).
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let is_busy = self.transport.poll(&mut self.router);
        !self.pacing.is_tick_due(is_busy) && !self.has_loose_ends()
    }

    /// Takes what is not cheap to find if it is time to, and sends what the news called for.
    #[inline(always)]
    pub fn finish_poll(&mut self) {
        if self.pacing.take_tick() {
            self.serve(Pace::Quick);
        }
        self.push_out();
    }

    #[cold]
    fn serve(&mut self, pace: Pace) {
        self.heartbeat.beat();
        match pace {
            Pace::Quick => self.transport.tick(&mut self.router),
            Pace::Thorough => self.transport.service(&mut self.router),
        }
        self.transport.poll(&mut self.router);
        self.run_timers();
        if let Some(porthole) = &mut self.porthole {
            porthole.serve(|| self.router.report(&self.transport));
        }
    }

    /// Gives out the entries that now have room.
    fn relieve(&mut self) {
        let Router { cx, endpoints, .. } = &mut self.router;
        let mut backpressured = mem::take(&mut cx.backpressured);
        backpressured.retain(|key| endpoints[*key].relieve(cx));
        cx.backpressured = backpressured;
    }
}

impl<T: Transport> Driven for Worker<T> {
    type Deferred = DeferredDrops;

    #[inline(never)]
    fn progress(&mut self, pace: Pace) -> bool {
        if pace == Pace::Quick {
            let is_busy = self.transport.poll(&mut self.router);
            self.pacing.is_tick_due(is_busy);
            self.finish_poll();
            return is_busy;
        }
        self.serve(pace);
        self.push_out();
        false
    }

    #[inline(always)]
    fn is_unsettled(&self) -> bool {
        self.router.cx.queues.is_unsettled()
    }

    fn unsettle(&mut self) {
        self.queues().unsettle();
    }

    fn settle(&mut self) -> bool {
        self.transport.report_flushed(&mut self.router);
        if !self.router.cx.backpressured.is_empty() {
            self.relieve();
            self.push_out();
            // What just went out may have made more room.
            self.relieve();
        }
        let has_news = self.queues().settle();
        if !self.router.cx.backpressured.is_empty() {
            self.queues().unsettle();
        }
        has_news
    }

    fn owes_flush(&self) -> bool {
        self.owes_flush
    }

    fn flush(&mut self) {
        Worker::flush(self);
    }

    fn arm(&mut self) -> Rest {
        self.flush();
        self.router.cx.agenda.review();
        match if self.router.cx.agenda.is_due() { Rest::Busy } else { self.transport.arm() } {
            Rest::Until(at) => {
                Rest::Until(at.into_iter().chain(self.router.cx.timers.next()).min())
            }
            busy => busy,
        }
    }

    fn take_deferred(&mut self) -> Option<DeferredDrops> {
        self.queues().take_drops()
    }
}
