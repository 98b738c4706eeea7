//! A wait fd in an epoll set, as a user's event loop would hold it.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;
use selvedge::{Completion, CompletionQueue, WaitFd, WaitObject};

/// How long something that must not happen is given to happen.
pub(crate) const QUIET: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    Level,
    Edge,
}

pub(crate) struct Watcher {
    epoll: OwnedFd,
    trigger: Trigger,
    _fd: WaitFd,
}

impl Watcher {
    pub fn new(object: &dyn WaitObject, trigger: Trigger) -> Self {
        let (epoll, fd) = (epoll::create(CreateFlags::CLOEXEC).unwrap(), object.wait_fd().unwrap());
        let flags =
            if trigger == Trigger::Edge { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
        epoll::add(&epoll, &fd, EventData::new_u64(0), flags).unwrap();
        Self { epoll, trigger, _fd: fd }
    }

    fn fires(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap());
        let wait = || {
            epoll::wait(&self.epoll, &mut [MaybeUninit::uninit()], timeout.as_ref())
                .map(|(ready, _)| ready.len())
        };
        retry_on_intr(wait).unwrap() > 0
    }

    /// Sleeps until the fd fires. A lost wake-up is left to the watchdog.
    pub fn sleep(&self) {
        self.fires(None);
    }

    pub fn fires_now(&self) -> bool {
        self.fires(Some(Duration::ZERO))
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        assert!(!self.fires(Some(QUIET)), "the fd is readable with nothing pending");
    }

    /// Sleeps, then reads as little as the trigger allows: one entry, or until a short read.
    #[track_caller]
    pub fn wake_and_read(&self, queue: &dyn CompletionQueue) -> Vec<Completion> {
        self.sleep();
        let mut entries = Vec::new();
        match self.trigger {
            Trigger::Level => drop(queue.read(&mut entries, 1).unwrap()),
            Trigger::Edge => while queue.read(&mut entries, 4).unwrap() == 4 {},
        }
        assert!(!entries.is_empty(), "an empty wake-up");
        entries
    }

    /// Sleeps and reads until there are `count` entries.
    #[track_caller]
    pub fn collect(&self, queue: &dyn CompletionQueue, count: usize) -> Vec<Completion> {
        let mut entries = Vec::new();
        while entries.len() < count {
            entries.extend(self.wake_and_read(queue));
        }
        assert_eq!(entries.len(), count, "more entries than operations");
        entries
    }
}
