//! Takes every reply, and gives each to the call that still waits for it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::{fmt, mem};

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::{Refusal, WINDOW};
use crate::tokio::ledger::Ledger;
use crate::tokio::request::Request;
use crate::tokio::{Endpoint, Receiver};
use crate::{
    Address, Buffer, Completion, Domain, Error, Failure, Message, PeerId, Receive, Result,
};

/// A tag is a serial number above the index of a slot.
const SLOT_BITS: u32 = WINDOW.ilog2();

/// Calls one server. Clones share it, and any number of tasks may call at once.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    server: PeerId,
    max_len: usize,
    calls: Arc<Calls>,
}

struct Calls {
    window: Semaphore,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    slots: Slab<Slot>,
    serial: u64,
    /// That of new calls.
    epoch: Option<Epoch>,
    /// The tasks that take the replies, one for each epoch.
    listeners: Vec<AbortHandle>,
}

/// The time from a call until the server's end. It is named by that call's serial number.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Epoch(u64);

struct Slot {
    tag: u64,
    epoch: Epoch,
    state: State,
}

enum State {
    Waiting(Option<Waker>),
    /// It keeps its place in the window until its reply has come, so a slow server gets no more than that.
    GivenUp,
    Ended(Result<Completion>),
}

impl Calls {
    fn free(&self, table: &mut Table, index: usize) -> State {
        self.window.add_permits(1);
        table.slots.remove(index).state
    }

    /// Returns whom to wake.
    fn end(&self, table: &mut Table, index: usize, outcome: Result<Completion>) -> Option<Waker> {
        match &mut table.slots[index].state {
            State::Waiting(waker) => {
                let waker = waker.take();
                table.slots[index].state = State::Ended(outcome);
                return waker;
            }
            State::GivenUp => drop(self.free(table, index)),
            State::Ended(_) => {}
        }
        None
    }
}

/// When it is dropped, even by its runtime's end, the calls of its epoch fail with `error`.
struct Listener {
    calls: Arc<Calls>,
    epoch: Epoch,
    error: Error,
}

impl Listener {
    async fn run(mut self, mut replies: Receiver) {
        self.error = loop {
            let Some(reply) = poll_fn(|cx| replies.poll_entry(cx)).await else {
                break Error::Closed;
            };
            if let Some(error) =
                reply.error().filter(|error| !matches!(error, Error::Truncated { .. }))
            {
                break error.clone().in_flight();
            }
            let (mut table, tag) = (self.calls.table.lock(), reply.tag().unwrap_or_default());
            let index = tag as usize % WINDOW;
            if table.slots.get(index).is_some_and(|slot| slot.tag == tag) {
                let waker = self.calls.end(&mut table, index, Ok(reply));
                drop(table);
                waker.into_iter().for_each(Waker::wake);
            }
        };
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let (Self { calls, error, .. }, epoch) = (&*self, self.epoch);
        let mut table = calls.table.lock();
        table.epoch.take_if(|current| *current == epoch);
        let wakers = Vec::from_iter((0..WINDOW).filter_map(|index| {
            table
                .slots
                .get(index)
                .is_some_and(|slot| slot.epoch == epoch)
                .then(|| calls.end(&mut table, index, Err(error.clone())))?
        }));
        drop(table);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A call's slot. Dropping it gives the call up.
struct Place<'a> {
    calls: &'a Calls,
    tag: u64,
    /// Whether the server will answer.
    is_sent: bool,
}

impl Place<'_> {
    fn index(&self) -> usize {
        self.tag as usize % WINDOW
    }

    /// Its listener may hear of the server's end only later, and must not fail the next call for that.
    fn end_epoch(&self) {
        let Table { slots, epoch, .. } = &mut *self.calls.table.lock();
        epoch.take_if(|current| *current == slots[self.index()].epoch);
    }

    async fn reply(&mut self) -> Result<Completion> {
        poll_fn(|cx| match &mut self.calls.table.lock().slots[self.index()].state {
            State::Ended(outcome) => Poll::Ready(mem::replace(outcome, Err(Error::Cancelled))),
            waiting => {
                *waiting = State::Waiting(Some(cx.waker().clone()));
                Poll::Pending
            }
        })
        .await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (mut table, index) = (self.calls.table.lock(), self.index());
        match &mut table.slots[index].state {
            waiting @ State::Waiting(_) if self.is_sent => *waiting = State::GivenUp,
            _ => drop(self.calls.free(&mut table, index)),
        }
    }
}

impl Client {
    /// A client of the server at `address`, with an endpoint of its own, that takes replies of up to `max_len` bytes.
    /// It connects at its first call.
    pub fn new(domain: &Arc<dyn Domain>, address: &Address, max_len: usize) -> Result<Self> {
        let endpoint = Endpoint::open(domain)?;
        let server = endpoint.peers().insert(address)?;
        endpoint.peers().assume_started(server)?;
        let calls = Arc::new(Calls { window: Semaphore::new(WINDOW), table: Mutex::default() });
        Ok(Self(Arc::new(Shared { endpoint, server, max_len, calls })))
    }

    /// Its endpoint, for statistics and the like. All tagged messages from the server are the client's.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// Sends `request`, and returns the reply, which lies in the domain's pool.
    ///
    /// To give it a time limit, wrap it in `tokio::time::timeout`. If the future is dropped, the reply is thrown away when it comes.
    ///
    /// # Errors
    /// [`Error::PeerGone`] if the server is absent or ends; it says whether the request may have arrived. The call is not repeated,
    /// but the next one reaches whoever has the address then. [`Error::TooLarge`] for a request past the server's limit,
    /// [`Error::Truncated`] for a reply past this client's, and [`Error::Invalid`] if the handler panicked.
    pub async fn call(&self, request: impl Into<Buffer>) -> Result<Buffer, Failure> {
        let mut request = request.into();
        loop {
            let (sent, outcome) = self.attempt(request).await?;
            request = sent;
            let mut reply = match outcome {
                Ok(reply) => reply,
                Err(error) => return Err(Failure::new(error, request)),
            };
            let error = match (reply.data().map(Refusal::from_word), reply.error()) {
                (None, None) => {
                    return Ok(reply.take_buffer().unwrap_or_else(|| Buffer::zeroed(0)));
                }
                (None, Some(error)) => error.clone(),
                (Some(Refusal::Busy), _) => continue,
                (Some(Refusal::Panicked), _) => Error::invalid("the server's handler panicked"),
                (Some(Refusal::TooLong(limit)), _) => {
                    Error::too_large("a request", request.len(), limit)
                }
            };
            return Err(Failure::new(error, request));
        }
    }

    /// Returns the request's buffer, with what came of it once it had been sent.
    async fn attempt(&self, request: Buffer) -> Result<(Buffer, Result<Completion>), Failure> {
        let mut place = match self.take_place().await {
            Ok(place) => place,
            Err(error) => return Err(Failure::new(error, request)),
        };
        let (shared, message) =
            (self.0.endpoint.shared(), Message::new(request).to(self.0.server).tag(place.tag));
        let id = shared.start(|ledger| ledger.start(Request::Send(message)));
        let abandon = |ledger: &mut _, id| {
            place.is_sent = Ledger::will_happen(ledger, id);
            Ledger::abandon(ledger, id);
        };
        let sent = shared.finish(id, abandon).await.0;
        if matches!(sent.error(), Some(Error::PeerGone { .. })) {
            place.end_epoch();
        }
        let request = sent.into_result()?.take_buffer();
        place.is_sent = true;
        Ok((request.unwrap_or_else(|| Buffer::zeroed(0)), place.reply().await))
    }

    /// Its receives are posted before the request is, so that they fail if the server which gets that ends.
    async fn take_place(&self) -> Result<Place<'_>> {
        let Shared { endpoint, server, max_len, calls } = &*self.0;
        let permit = calls.window.acquire().await.map_err(|_| Error::Closed)?;
        let mut table = calls.table.lock();
        table.serial += 1;
        let epoch = table.epoch.unwrap_or(Epoch(table.serial));
        let like = Receive::pooled(*max_len).from(*server).ignore(!0);
        let replies = table.epoch.is_none().then(|| endpoint.receiver(like, WINDOW)).transpose()?;
        permit.forget();
        let tag = table.serial << SLOT_BITS | table.slots.vacant_key() as u64;
        table.slots.insert(Slot { tag, epoch, state: State::Waiting(None) });
        table.epoch = Some(epoch);
        // A runtime that has shut down drops the listener at once.
        drop(table);
        if let Some(replies) = replies {
            let listener = Listener { calls: calls.clone(), epoch, error: Error::Closed };
            let task = endpoint.runtime().spawn(listener.run(replies)).abort_handle();
            let listeners = &mut calls.table.lock().listeners;
            listeners.retain(|listener| !listener.is_finished());
            listeners.push(task);
        }
        Ok(Place { calls, tag, is_sent: false })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let listeners = mem::take(&mut self.calls.table.lock().listeners);
        listeners.iter().for_each(AbortHandle::abort);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.endpoint).finish()
    }
}
