//! The state that an endpoint's handles share, and the task that feeds it from its queue.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::coop;

use super::Events;
use super::closers::Closers;
use super::ledger::{Deferred, Ledger, OpId};
use super::request::{Request, Turn};
use super::watched::Watched;
use crate::{Buffer, Completion, Endpoint, Error, EventKind, Result};

/// How long a close that the program did not ask for waits for posts, while their peers live.
const PATIENCE: Duration = Duration::from_secs(60);
/// With no post in flight such a close is nearly always instant. It is awaited for so long, so that the
/// address can be bound again at once.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub endpoint: Arc<dyn Endpoint>,
    ledger: Mutex<Ledger>,
    /// Why the endpoint or its connection ended.
    pub ending: watch::Sender<Option<Error>>,
}

impl Shared {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            endpoint: ledger.endpoint.clone(),
            ledger: Mutex::new(ledger),
            ending: watch::Sender::new(None),
        }
    }

    pub fn with<R>(&self, body: impl FnOnce(&mut Ledger) -> R) -> R {
        thread_local!(static SPARE: Cell<Deferred> = Cell::default());
        let mut ledger = self.ledger.lock();
        let result = body(&mut ledger);
        if !ledger.deferred.is_empty() {
            // Traded for empty lists that have room, so that nothing is allocated.
            let mut deferred = std::mem::replace(
                &mut ledger.deferred,
                SPARE.try_with(Cell::take).unwrap_or_default(),
            );
            drop(ledger);
            deferred.wakers.drain(..).for_each(Waker::wake);
            deferred.buffers.clear();
            let _ = SPARE.try_with(|spare| spare.set(deferred));
        }
        result
    }

    /// Starts operations with `body`.
    pub fn start<R>(&self, body: impl FnOnce(&mut Ledger) -> R) -> R {
        self.with(|ledger| {
            let started = body(ledger);
            ledger.read_early();
            started
        })
    }

    /// Yields now and then even if results are ready, so that a busy loop starves no other task.
    pub fn poll(&self, id: OpId, cx: &mut Context<'_>) -> Poll<(Completion, Option<Buffer>)> {
        let budget = ready!(coop::poll_proceed(cx));
        let result = ready!(self.with(|ledger| ledger.poll(id, cx.waker())));
        budget.made_progress();
        Poll::Ready(result)
    }

    /// Waits for an operation. If the future is dropped, `abandon` lets go of it.
    pub async fn finish(
        &self,
        id: OpId,
        abandon: impl FnOnce(&mut Ledger, OpId),
    ) -> (Completion, Option<Buffer>) {
        let mut guard = Abandon(self, id, Some(abandon));
        let result = poll_fn(|cx| self.poll(id, cx)).await;
        guard.2 = None;
        result
    }

    /// Carries out one operation.
    pub async fn perform(&self, request: Request) -> (Completion, Option<Buffer>) {
        self.finish(self.start(|ledger| ledger.start(request)), Ledger::abandon).await
    }

    /// Blocks for up to `timeout`.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        if self.with(|ledger| ledger.closed) {
            return Ok(());
        }
        let flushed = self.endpoint.close(timeout);
        self.with(Ledger::wind_up);
        self.end(Error::Closed);
        flushed
    }

    /// Closes for a program that did not ask, and so can't be told how it went. The work is done
    /// `elsewhere`, since a peer that it waits for may be a task on this very thread.
    pub fn close_unasked(self: &Arc<Self>, elsewhere: impl FnOnce(Box<dyn FnOnce() + Send>)) {
        let is_busy = |ledger: &mut Ledger| (!ledger.closed).then(|| ledger.has_posts_in_flight());
        let Some(is_busy) = self.with(is_busy) else { return };
        let (shared, (done, end)) = (self.clone(), mpsc::channel::<()>());
        elsewhere(Box::new(move || {
            if let Err(error) = shared.close(PATIENCE) {
                tracing::warn!(%error, "a dropped endpoint's posts did not all finish");
            }
            drop((shared, done));
        }));
        if !is_busy {
            let _ = end.recv_timeout(LINGER);
        }
    }

    fn end(&self, cause: Error) {
        self.ending.send_modify(|ending| {
            ending.get_or_insert(cause);
        });
    }
}

struct Abandon<'a, F: FnOnce(&mut Ledger, OpId)>(&'a Shared, OpId, Option<F>);

impl<F: FnOnce(&mut Ledger, OpId)> Drop for Abandon<'_, F> {
    fn drop(&mut self) {
        if let Some(abandon) = self.2.take() {
            self.0.with(|ledger| abandon(ledger, self.1));
        }
    }
}

/// Runs until the endpoint closes.
pub(super) struct Driver {
    pub shared: Arc<Shared>,
    pub completions: Watched,
    /// Those of a connection.
    pub events: Option<Events>,
    pub closers: Arc<Closers>,
}

impl Driver {
    pub async fn run(mut self) {
        if let Err(error) = poll_fn(|cx| self.poll(cx)).await {
            self.shared.end(error);
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while let Some(Poll::Ready(Some(event))) = self.events.as_mut().map(|all| all.poll(cx)) {
            if let EventKind::Shutdown(cause) = event?.kind {
                self.shared.end(cause);
            }
        }
        loop {
            let (closed, held_back) = self.shared.with(|ledger| {
                ledger.turn = Turn::default();
                ledger.driver = (!ledger.closed).then(|| cx.waker().clone());
                (ledger.closed, ledger.inbox.holds_back())
            });
            if closed {
                return Poll::Ready(Ok(()));
            }
            if held_back {
                return Poll::Pending;
            }
            let read = || Ok(self.shared.with(Ledger::read_queue)?.then_some(()));
            ready!(self.completions.poll_read(cx, read))?;
        }
    }
}

/// If the runtime shuts down first, futures that other runtimes poll must not wait for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.close_unasked(|close| self.closers.spawn(close));
    }
}
