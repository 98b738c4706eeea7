//! The epoll set of a transport that has many fds.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use selvedge_core::Result;
use selvedge_core::provider::OsContext;

/// Room for the events of one look.
pub const SPACE: [MaybeUninit<Event>; 256] = [MaybeUninit::uninit(); 256];

/// Names an fd by its kind, in the transport's own numbering, and its index among those.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub u8, pub usize);

impl Key {
    fn data(self) -> EventData {
        EventData::new_u64((self.1 as u64) << u8::BITS | u64::from(self.0))
    }

    fn of(data: EventData) -> Self {
        Self(data.u64() as u8, (data.u64() >> u8::BITS) as usize)
    }
}

#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        epoll::create(CreateFlags::CLOEXEC).map(Self).os("make an epoll fd")
    }

    pub fn watch(&self, key: impl Into<Key>, fd: impl AsFd, events: EventFlags) -> Result<()> {
        epoll::add(&self.0, fd, key.into().data(), events).os("watch an fd")
    }

    /// Watches for edges, so that an fd which can't be served now does not keep a sleeper awake.
    pub fn watch_edges(&self, key: impl Into<Key>, fd: impl AsFd) -> Result<()> {
        self.watch(key, fd, EventFlags::IN | EventFlags::ET)
    }

    pub fn rewatch(
        &self,
        key: impl Into<Key>,
        fd: impl AsFd,
        events: EventFlags,
    ) -> rustix::io::Result<()> {
        epoll::modify(&self.0, fd, key.into().data(), events)
    }

    /// Closing an fd is not enough, since a forked child may hold a copy.
    pub fn forget(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// The fds that are ready now.
    #[inline]
    pub fn ready<'a>(
        &self,
        space: &'a mut [MaybeUninit<Event>],
    ) -> impl ExactSizeIterator<Item = (Key, EventFlags)> + use<'a> {
        let found = epoll::wait(&self.0, space, Some(&Timespec::default()));
        found
            .map(|(events, _)| events)
            .unwrap_or_default()
            .iter()
            .map(|event| (Key::of(event.data), event.flags))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
