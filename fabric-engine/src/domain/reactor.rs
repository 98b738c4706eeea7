//! How an event loop hears of entries: by a wait fd and the progress thread, or by driving the worker itself.

use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use selvedge_core::provider::{Drive, OsContext, Porthole, Subscription, time_left};
use selvedge_core::{Error, Result, WaitFd};
use smallvec::SmallVec;

use super::Shared;
use super::progress::Duty;
use super::spin::{self, Spin};
use crate::queue::Subscribed;
use crate::transport::{Rest, Transport};
use crate::worker::{Pace, ReactorId};

impl<T: Transport> Shared<T> {
    pub(super) fn wait_fd(&self, object: Subscribed) -> Result<WaitFd> {
        self.progress.start(Duty::Drive)?;
        self.with(|worker| worker.queues().readiness(object).ok_or(Error::Closed)?.wait_fd())?
    }

    pub(super) fn subscribe(
        &self,
        object: Subscribed,
        waker: Waker,
    ) -> Result<Box<dyn Subscription>> {
        self.with(|worker| {
            worker.queues().readiness(object).ok_or(Error::Closed)?.subscribe(waker)
        })??;
        Ok(Box::new(Subscriber { shared: self.clone(), object }))
    }
}

struct Subscriber<T: Transport> {
    shared: Shared<T>,
    object: Subscribed,
}

impl<T: Transport> Subscription for Subscriber<T> {
    fn worker(&self) -> u64 {
        self.shared.serial
    }

    fn drive(&self) -> Result<Box<dyn Drive>> {
        // A task may block the event loop's thread, even to wait for a peer that waits for this worker.
        self.shared.progress.start(Duty::StandBy)?;
        let (served, bells) = self.shared.with(|worker| {
            let transport = &worker.transport;
            let served = transport.other_fds().into_iter().chain([transport.fd()]);
            let bells =
                transport.bell().into_iter().chain(worker.porthole.as_ref().map(Porthole::bell));
            (served.map(copy).collect::<Result<_>>(), bells.map(copy).collect::<Result<_>>())
        })?;
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).os("make a timer")?;
        let (shared, id) = (self.shared.clone(), ReactorId::new());
        Ok(Box::new(Reactor {
            shared,
            id,
            served: served?,
            bells: bells?,
            timer,
            alarm: None,
            pace: Pace::Quick,
            spin: Spin::default(),
        }))
    }
}

impl<T: Transport> Drop for Subscriber<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| worker.queues().readiness(self.object)?.unsubscribe());
    }
}

fn copy(fd: impl AsFd) -> Result<OwnedFd> {
    fd.as_fd().try_clone_to_owned().os("copy an fd")
}

struct Reactor<T: Transport> {
    shared: Shared<T>,
    id: ReactorId,
    /// The fds that stay readable until the transport is served.
    served: Vec<OwnedFd>,
    bells: Vec<OwnedFd>,
    timer: OwnedFd,
    /// What the timer is set to.
    alarm: Option<Instant>,
    /// That of the next step.
    pace: Pace,
    spin: Spin,
}

impl<T: Transport> Reactor<T> {
    /// An fd that is readable already would make no edge.
    fn needs_serving(&self) -> bool {
        let mut fds: SmallVec<[_; 8]> =
            self.served.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    /// Returns whether that time has yet to come.
    fn set_alarm(&mut self, alarm: Option<Instant>) -> Result<bool> {
        let left = time_left(alarm);
        if left == Some(Duration::ZERO) {
            return Ok(false);
        }
        if mem::replace(&mut self.alarm, alarm) != alarm {
            let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting).os("set a timer")?;
        }
        Ok(true)
    }
}

impl<T: Transport> Drive for Reactor<T> {
    fn fds(&self) -> Result<Vec<OwnedFd>> {
        self.served.iter().chain(&self.bells).chain([&self.timer]).map(copy).collect()
    }

    fn step(&mut self) -> Result<bool> {
        self.shared.origin.check()?;
        if self.shared.monitor.step(self.id, mem::replace(&mut self.pace, Pace::Quick)) {
            self.spin.note_news();
            return Ok(true);
        }
        let now = Instant::now();
        Ok(self.spin.go_on(now, self.shared.spin).map(|spun| spin::share_core(now, spun)).is_some())
    }

    fn park(&mut self, waker: &Waker) -> Result<bool> {
        self.shared.origin.check()?;
        let Rest::Until(alarm) = self.shared.monitor.park(self.id, waker) else { return Ok(false) };
        if !self.set_alarm(alarm)? || self.needs_serving() {
            self.pace = Pace::Thorough;
            return Ok(false);
        }
        Ok(true)
    }
}

impl<T: Transport> Drop for Reactor<T> {
    fn drop(&mut self) {
        if !self.shared.origin.is_inherited() {
            self.shared.monitor.dismiss(self.id);
        }
    }
}
