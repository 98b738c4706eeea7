//! A wait fd in tokio's reactor.

use std::io::ErrorKind;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use crate::provider::OsContext;
use crate::{Error, Result, WaitFd, WaitObject};

pub(super) fn current_runtime() -> Result<Handle> {
    Handle::try_current()
        .map_err(|_| Error::invalid("selvedge::tokio objects must be made inside a tokio runtime"))
}

fn runtime_gone(_: std::io::Error) -> Error {
    Error::invalid("the tokio runtime that this object was made in has shut down")
}

/// The reactor is edge-triggered, so readiness is cleared only after a read that came back short.
pub(super) struct Watched(AsyncFd<WaitFd>);

impl Watched {
    pub fn new(queue: &dyn WaitObject) -> Result<Self> {
        current_runtime()?;
        // Its successor is `unsafe` only because the fd must stay open, as a `WaitFd`'s does.
        #[allow(deprecated)]
        match AsyncFd::with_interest(queue.wait_fd()?, Interest::READABLE) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::invalid("the queue already has a stream; drop that one first"))
            }
            registered => registered.map(Self).os("register a wait fd with tokio"),
        }
    }

    /// Calls `read` whenever the fd is readable, until it finds something. For one task at a time.
    pub fn poll_read<T>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut() -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(cx)).map_err(runtime_gone)?;
            match read()? {
                Some(found) => return Poll::Ready(Ok(found)),
                None => readiness.clear_ready(),
            }
        }
    }

    /// Like [`poll_read`](Self::poll_read), for any number of tasks.
    pub async fn read<T>(&self, mut read: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        loop {
            let mut readiness = self.0.readable().await.map_err(runtime_gone)?;
            match read()? {
                Some(found) => return Ok(found),
                None => readiness.clear_ready(),
            }
        }
    }
}
