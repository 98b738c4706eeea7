//! A queue or counter whose readiness tokio can await.

use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::coop;

use super::reactor::Reactor;
use crate::provider::{OsContext, Subscription};
use crate::{Error, Result, WaitFd, WaitObject};

pub(super) fn current_runtime() -> Result<Handle> {
    Handle::try_current()
        .map_err(|_| Error::invalid("selvedge::tokio objects must be made inside a tokio runtime"))
}

pub(super) fn runtime_gone() -> Error {
    Error::invalid("the tokio runtime that this object was made in has shut down")
}

/// Adds an fd that stays open to the current runtime.
pub(super) fn register<F: AsRawFd>(fd: F) -> Result<AsyncFd<F>> {
    // Its successor is `unsafe` only because the fd must stay open.
    #[allow(deprecated)]
    match AsyncFd::with_interest(fd, Interest::READABLE) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(Error::invalid("the queue already has a stream; drop that one first"))
        }
        registered => registered.os("register an fd with tokio"),
    }
}

/// Remembers an edge until a read comes back short, as the reactor does for an fd.
#[derive(Default)]
pub(super) struct Bell(Mutex<Edges>);

#[derive(Default)]
struct Edges {
    rung: u64,
    cleared: u64,
    is_orphan: bool,
    reader: Option<Waker>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring(|edges| edges.rung += 1);
    }
}

impl Bell {
    fn ring(&self, change: impl FnOnce(&mut Edges)) {
        let mut edges = self.0.lock();
        change(&mut edges);
        let reader = edges.reader.take();
        drop(edges);
        reader.into_iter().for_each(Waker::wake);
    }

    /// Nothing drives its worker any more.
    pub fn orphan(&self) {
        self.ring(|edges| edges.is_orphan = true);
    }

    /// Counts the edges up to `seen` as dealt with, and waits for a later one.
    fn poll(&self, seen: u64, cx: &Context<'_>) -> Poll<Result<u64>> {
        let mut edges = self.0.lock();
        edges.cleared = edges.cleared.max(seen);
        if edges.is_orphan {
            return Poll::Ready(Err(runtime_gone()));
        }
        if edges.rung > edges.cleared {
            return Poll::Ready(Ok(edges.rung));
        }
        edges.reader = Some(cx.waker().clone());
        Poll::Pending
    }
}

pub(super) enum Watched {
    Subscribed {
        bell: Arc<Bell>,
        _subscription: Box<dyn Subscription>,
        _reactor: Arc<Reactor>,
    },
    /// For a provider that is not built on the engine.
    Fd(AsyncFd<WaitFd>),
}

impl Watched {
    pub fn new(object: &dyn WaitObject) -> Result<Self> {
        let (runtime, bell) = (current_runtime()?, Arc::<Bell>::default());
        let Some(subscription) = object.subscribe(bell.clone().into())? else {
            return register(object.wait_fd()?).map(Self::Fd);
        };
        let _reactor = Reactor::serving(&runtime, &*subscription, &bell)?;
        Ok(Self::Subscribed { bell, _subscription: subscription, _reactor })
    }

    /// Calls `read` whenever the object is ready, until it finds something. For one task at a time.
    pub fn poll_read<T>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut() -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        let (budget, mut seen) = (ready!(coop::poll_proceed(cx)), 0);
        loop {
            let found = match self {
                Self::Subscribed { bell, .. } => {
                    seen = ready!(bell.poll(seen, cx))?;
                    read()?
                }
                Self::Fd(fd) => {
                    let mut readiness =
                        ready!(fd.poll_read_ready(cx)).map_err(|_| runtime_gone())?;
                    read()?.or_else(|| {
                        readiness.clear_ready();
                        None
                    })
                }
            };
            if let Some(found) = found {
                budget.made_progress();
                return Poll::Ready(Ok(found));
            }
        }
    }
}
