//! The primitives of the sleep code. The loom model compiles that code against its own.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::thread::futex;
use selvedge_core::Result;
pub(crate) use selvedge_core::provider::{BiasedGuard as MutexGuard, BiasedLock as Mutex};
use selvedge_core::provider::{EventFd, OsContext, Porthole, time_left};

use super::monitor::Pace;
use crate::transport::Transport;

const EPOLL_GRAIN: Duration = Duration::from_millis(1);
/// epoll takes no more than 24 days.
const LONGEST_SLEEP: Duration = Duration::from_secs(20 * 24 * 3600);

/// What a handled signal does to this thread's waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Signals {
    Ignored,
    Awaited,
    Seen,
}

thread_local!(static SIGNALS: Cell<Signals> = const { Cell::new(Signals::Ignored) });

/// Runs `body`, whose waits end as if their time were up once a signal handler has interrupted a sleep.
#[doc(hidden)]
pub fn interruptible<R>(body: impl FnOnce() -> R) -> R {
    let before = SIGNALS.replace(Signals::Awaited);
    let result = body();
    SIGNALS.set(before);
    result
}

pub(crate) fn is_interrupted() -> bool {
    SIGNALS.get() == Signals::Seen
}

fn noting_signals<T>(slept: rustix::io::Result<T>) -> Option<T> {
    if matches!(slept, Err(Errno::INTR)) && SIGNALS.get() == Signals::Awaited {
        SIGNALS.set(Signals::Seen);
    }
    slept.ok()
}

fn timespec(left: Duration) -> Timespec {
    Timespec::try_from(left.min(LONGEST_SLEEP)).unwrap_or_default()
}

/// A bare futex, since a library's condition variable sleeps through signals.
#[derive(Default)]
pub(crate) struct Condvar {
    notices: AtomicU32,
    has_sleepers: AtomicBool,
}

impl Condvar {
    /// It may return early.
    pub fn wait<T>(&self, guard: MutexGuard<'_, T>, deadline: Option<Instant>) {
        self.has_sleepers.store(true, Relaxed);
        let notices = self.notices.load(Relaxed);
        drop(guard);
        // With no time limit, the kernel would resume the sleep after most handlers.
        let left = timespec(time_left(deadline).unwrap_or(LONGEST_SLEEP));
        noting_signals(futex::wait(&self.notices, futex::Flags::PRIVATE, notices, Some(&left)));
    }

    /// The caller holds the lock, which orders it with those who wait.
    pub fn notify_all(&self) {
        if self.has_sleepers.load(Relaxed) {
            self.has_sleepers.store(false, Relaxed);
            self.notices.fetch_add(1, Relaxed);
            let _ = futex::wake(&self.notices, futex::Flags::PRIVATE, i32::MAX as u32);
        }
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
        let left = time_left(deadline);
        // epoll rounds up to its grain, so the last stretch is slept in ppoll.
        let coarse = left.map(|left| left.saturating_sub(EPOLL_GRAIN));
        if coarse == Some(Duration::ZERO) {
            noting_signals(poll(
                &mut [PollFd::new(&self.epoll, PollFlags::IN)],
                left.map(timespec).as_ref(),
            ));
        }
        let mut space = [MaybeUninit::uninit(); 3];
        match noting_signals(epoll::wait(&self.epoll, &mut space, coarse.map(timespec).as_ref())) {
            Some((events @ [_, ..], _))
                if events.iter().all(|event| { event.data }.u64() == Source::BellOrKick as u64) =>
            {
                Pace::Quick
            }
            _ => Pace::Thorough,
        }
    }
}
