//! The primitives of the sleep code. The loom model compiles that code against its own.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_core::Result;
pub(crate) use selvedge_core::provider::{BiasedGuard as MutexGuard, BiasedLock as Mutex};
use selvedge_core::provider::{EventFd, OsContext, Porthole};

use super::monitor::Pace;
use crate::transport::Transport;

const EPOLL_GRAIN: Duration = Duration::from_millis(1);
/// epoll takes no more than 24 days.
const LONGEST_SLEEP: Duration = Duration::from_secs(20 * 24 * 3600);

/// Its own mutex is taken before the worker's lock is released, so that no notice is missed.
#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar, parking_lot::Mutex<()>);

impl Condvar {
    pub fn wait<T>(&self, guard: MutexGuard<'_, T>, deadline: Option<Instant>) {
        let mut own = self.1.lock();
        drop(guard);
        match deadline {
            Some(deadline) => drop(self.0.wait_until(&mut own, deadline)),
            None => self.0.wait(&mut own),
        }
    }

    pub fn notify_all(&self) {
        drop(self.1.lock());
        self.0.notify_all();
    }
}

/// What can end a sleep.
#[derive(Clone, Copy)]
enum Source {
    Transport,
    BellOrKick,
}

/// Where one thread sleeps until the transport has news, or another thread kicks it.
pub(crate) struct WaitSet {
    epoll: OwnedFd,
    pub kick: EventFd,
}

impl WaitSet {
    pub fn new(transport: &impl Transport, porthole: Option<&Porthole>) -> Result<Self> {
        let (epoll, kick) =
            (epoll::create(CreateFlags::CLOEXEC).os("make an epoll fd")?, EventFd::new()?);
        let watch = |fd, source: Source, mode| {
            epoll::add(&epoll, fd, EventData::new_u64(source as u64), EventFlags::IN | mode)
                .os("watch the transport")
        };
        for fd in transport.other_fds().into_iter().chain([transport.fd()]) {
            watch(fd, Source::Transport, EventFlags::empty())?;
        }
        watch(kick.as_fd(), Source::BellOrKick, EventFlags::empty())?;
        transport.bell().map_or(Ok(()), |bell| watch(bell, Source::BellOrKick, EventFlags::ET))?;
        porthole
            .map_or(Ok(()), |porthole| watch(porthole.bell(), Source::Transport, EventFlags::ET))?;
        Ok(Self { epoll, kick })
    }

    /// Returns how to look for the news. It may return early, as for a signal.
    pub fn sleep(&self, deadline: Option<Instant>) -> Pace {
        let timespec = |left: Duration| Timespec::try_from(left).unwrap_or_default();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // epoll rounds up to its grain, so the last stretch is slept in ppoll.
        let coarse = left.map(|left| left.saturating_sub(EPOLL_GRAIN).min(LONGEST_SLEEP));
        if coarse == Some(Duration::ZERO) {
            let _ =
                poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], left.map(timespec).as_ref());
        }
        let mut space = [MaybeUninit::uninit(); 3];
        match epoll::wait(&self.epoll, &mut space, coarse.map(timespec).as_ref()) {
            Ok((events @ [_, ..], _))
                if events.iter().all(|event| { event.data }.u64() == Source::BellOrKick as u64) =>
            {
                Pace::Quick
            }
            _ => Pace::Thorough,
        }
    }
}
