//! An endpoint's operations, from the wait for room until a future takes the result.
//!
//! Posts and reads of the queue both happen here, under one lock, so no entry can come before its
//! operation is on record. While a line holds a post, a room entry is owed or unread for it.

mod feeds;
mod outcome;
mod strays;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};

use feeds::Feed;
use outcome::{Outcome, Wanted};

use super::inbox::Inbox;
use super::request::{Attempt, Line, Request, failure};
use super::terms::relabel;
use crate::{Buffer, Completion, CompletionKind, CompletionQueue, Endpoint, Error, Result};

/// The most entries taken under one hold of the lock.
const BATCH: usize = 64;

/// Rises with each operation, and is the context that the endpoint sees.
pub(super) type OpId = u64;

enum Stage {
    AwaitingRoom(Request),
    Posted,
    /// A receive that takes this stray message, and not what its own entry will bring.
    Recalled {
        message: Outcome,
        is_cancelled: bool,
    },
    Done(Outcome),
}

/// Who takes an operation's result.
enum Owner {
    Future(Option<Waker>),
    Feed(OpId),
    Nobody,
}

struct Op {
    stage: Stage,
    owner: Owner,
    /// The program's own.
    context: u64,
    /// Only a receive has this.
    wanted: Option<Wanted>,
    /// Whether the buffer that the receive was posted with must go back to its owner.
    has_lent_buffer: bool,
    /// The buffer of a receive whose message lies in another.
    own_buffer: Option<Buffer>,
}

/// What runs the program's code, and so must wait until the lock is free.
#[derive(Default)]
pub(super) struct Deferred {
    pub wakers: Vec<Waker>,
    pub buffers: Vec<Buffer>,
}

pub(super) struct Ledger {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    ops: BTreeMap<OpId, Op>,
    next_id: OpId,
    lines: BTreeSet<(Line, OpId)>,
    feeds: BTreeMap<OpId, Feed>,
    /// Dropped receives that could not be cancelled, until their entries are read.
    unsettled: BTreeSet<OpId>,
    /// The messages of dropped receives, in order.
    strays: VecDeque<Outcome>,
    outcomes: u64,
    batch: Vec<Completion>,
    pub inbox: Inbox,
    pub deferred: Deferred,
    pub driver: Option<Waker>,
    pub closed: bool,
}

impl Ledger {
    pub fn new(endpoint: Arc<dyn Endpoint>, queue: Arc<dyn CompletionQueue>, size: usize) -> Self {
        Self {
            endpoint,
            queue,
            ops: BTreeMap::new(),
            next_id: 0,
            lines: BTreeSet::new(),
            feeds: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            strays: VecDeque::new(),
            outcomes: 0,
            batch: Vec::new(),
            inbox: Inbox::new(size),
            deferred: Deferred::default(),
            driver: None,
            closed: false,
        }
    }

    fn draw_id(&mut self) -> OpId {
        self.next_id += 1;
        self.next_id - 1
    }

    /// Starts a future's operation. A receive first looks at what dropped ones have left.
    pub fn start(&mut self, request: Request) -> OpId {
        let (id, owner) = (self.draw_id(), Owner::Future(None));
        if let Request::Recv(receive) = &request {
            let wanted = Wanted::by(receive);
            if let Some(dropped) = self.resumable(&wanted.filter) {
                self.settle(dropped);
                let op = self.ops.get_mut(&dropped).expect("it was just found");
                (op.owner, op.own_buffer) = (owner, request.into_buffer());
                // Any that waited for its message are now free.
                std::mem::take(&mut self.strays).into_iter().for_each(|stray| self.rehome(stray));
                return dropped;
            }
            if let Some(stray) = self.take_stray(&wanted.filter) {
                let op = Op::new(Stage::Done(stray), owner, 0, Some(wanted));
                let own_buffer = request.into_buffer();
                self.ops.insert(id, Op { own_buffer, has_lent_buffer: false, ..op });
                return id;
            }
        }
        self.post(id, request, owner);
        id
    }

    /// Posts a request, or puts it behind those that wait for the same room.
    fn post(&mut self, id: OpId, mut request: Request, owner: Owner) {
        let wanted =
            if let Request::Recv(receive) = &request { Some(Wanted::by(receive)) } else { None };
        let (line, context) = (request.line(), request.label(id));
        self.ops.insert(id, Op::new(Stage::Posted, owner, context, wanted));
        let attempt = match self.first_in(line) {
            Some(_) => Attempt::NoRoom(request),
            None => request.attempt(&*self.endpoint),
        };
        self.record(id, attempt);
    }

    /// Returns whether the operation has to wait for room.
    fn record(&mut self, id: OpId, attempt: Attempt) -> bool {
        match attempt {
            Attempt::Accepted => {}
            Attempt::Failed(entry) => self.finish(id, entry),
            Attempt::NoRoom(request) => {
                self.lines.insert((request.line(), id));
                self.ops.entry(id).and_modify(|op| op.stage = Stage::AwaitingRoom(request));
                return true;
            }
        }
        false
    }

    /// Takes an operation's entry, with the buffer that its message belongs in if that is another.
    pub fn poll(&mut self, id: OpId, waker: &Waker) -> Poll<(Completion, Option<Buffer>)> {
        let is_ready = |op: &Op| matches!(&op.stage, Stage::Done(done) if !self.must_wait(done));
        if !self.ops.get(&id).is_none_or(is_ready) {
            self.ops.entry(id).and_modify(|op| op.owner = Owner::Future(Some(waker.clone())));
            return Poll::Pending;
        }
        Poll::Ready(match self.ops.remove(&id) {
            Some(Op { stage: Stage::Done(done), own_buffer, .. }) => (done.entry, own_buffer),
            _ => (failure(Error::Cancelled, None), None),
        })
    }

    /// Lets go of an operation whose result nobody will take.
    pub fn abandon(&mut self, id: OpId) {
        self.withdraw(id);
        self.catch_up();
    }

    fn withdraw(&mut self, id: OpId) {
        let Some(mut op) = self.ops.remove(&id) else { return };
        self.deferred.buffers.extend(op.own_buffer.take());
        let (context, is_receive) = (op.context, op.wanted.is_some());
        match std::mem::replace(&mut op.stage, Stage::Posted) {
            Stage::AwaitingRoom(request) => {
                self.lines.remove(&(request.line(), id));
                self.deferred.buffers.extend(request.into_buffer());
            }
            Stage::Done(outcome) => self.dispose(outcome, context),
            Stage::Recalled { message, is_cancelled: true } => self.rehome(message),
            Stage::Posted if is_receive && self.endpoint.cancel(id) == Ok(true) => {}
            unfinished => {
                (op.owner, op.has_lent_buffer) = (Owner::Nobody, false);
                self.unsettled.extend(is_receive.then_some(id));
                self.ops.insert(id, op);
                if let Stage::Recalled { message, .. } = unfinished {
                    self.rehome(message);
                }
            }
        }
    }

    /// Finds a place for an outcome that nobody waits for.
    fn dispose(&mut self, outcome: Outcome, context: u64) {
        if outcome.wanted.is_some() {
            return self.rehome(outcome);
        }
        let Outcome { mut entry, .. } = outcome;
        let buffer = entry.take_buffer();
        // A refused post took no effect, which is all that dropping it promises.
        if entry.error().is_some() && entry.kind() != CompletionKind::User {
            self.inbox.push(relabel(&entry, context, 0, buffer), &mut self.deferred);
        } else {
            self.deferred.buffers.extend(buffer);
        }
    }

    /// Reads after a post, since many end at once and need not wait for the driver.
    pub fn read_early(&mut self) {
        // The driver meets the same error, and closes the endpoint.
        let _ = self.read_queue();
    }

    /// Reads one batch, unless the inbox is full. Returns whether the queue may hold more.
    pub fn read_queue(&mut self) -> Result<bool> {
        if self.inbox.holds_back() && !self.closed {
            return Ok(true);
        }
        let mut batch = std::mem::take(&mut self.batch);
        let count = self.queue.read(&mut batch, BATCH)?;
        for entry in batch.drain(..) {
            match entry.kind() {
                CompletionKind::Room => {
                    self.retry(Line::To(entry.peer()));
                    if entry.peer().is_none() {
                        self.retry(Line::Receives);
                    }
                }
                CompletionKind::RemoteWrite | CompletionKind::User => {
                    self.inbox.push(entry, &mut self.deferred);
                }
                // Its context is the endpoint's, whichever operation has the same.
                _ if matches!(entry.error(), Some(Error::Undelivered { .. })) => {
                    self.inbox.push(entry, &mut self.deferred);
                }
                _ => self.finish(entry.context(), entry),
            }
        }
        self.batch = batch;
        Ok(count == BATCH)
    }

    fn finish(&mut self, id: OpId, entry: Completion) {
        // A receive that was cancelled is gone.
        let unfinished = |op: &&mut Op| !matches!(op.stage, Stage::Done(_));
        let Some(op) = self.ops.get_mut(&id).filter(unfinished) else { return };
        self.outcomes += 1;
        let outcome = Outcome { entry, op: id, wanted: op.wanted, turn: self.outcomes };
        self.deferred.wakers.extend(op.take_waker());
        match (&op.owner, std::mem::replace(&mut op.stage, Stage::Posted)) {
            (Owner::Future(_), Stage::Recalled { message, .. }) => {
                op.stage = Stage::Done(message);
                let displaced = op.reclaim_buffer(outcome);
                self.rehome(displaced);
            }
            (Owner::Future(_), _) => op.stage = Stage::Done(outcome),
            (&Owner::Feed(feed), _) => {
                self.ops.remove(&id);
                let feed = self.feed(feed);
                feed.unfinished.remove(&id);
                feed.ready.push_back(outcome);
                let waker = feed.waker.take();
                self.deferred.wakers.extend(waker);
            }
            (Owner::Nobody, _) => {
                let context = op.context;
                self.settle(id);
                self.ops.remove(&id);
                // Any that waited for this message are now free, and follow it.
                let behind = if outcome.wanted.is_some() {
                    std::mem::take(&mut self.strays)
                } else {
                    VecDeque::new()
                };
                self.dispose(outcome, context);
                behind.into_iter().for_each(|stray| self.rehome(stray));
            }
        }
    }

    fn first_in(&self, line: Line) -> Option<OpId> {
        self.lines.range((line, 0)..=(line, OpId::MAX)).next().map(|(_, id)| *id)
    }

    /// Posts from the front of a line until there is no room again.
    fn retry(&mut self, line: Line) {
        while let Some(id) = self.first_in(line) {
            self.lines.remove(&(line, id));
            if let Some(op) = self.ops.get_mut(&id)
                && let Stage::AwaitingRoom(request) =
                    std::mem::replace(&mut op.stage, Stage::Posted)
                && self.record(id, request.attempt(&*self.endpoint))
            {
                return;
            }
        }
    }

    /// Whether closing would have to wait for a send, RMA or atomic.
    pub fn has_posts_in_flight(&self) -> bool {
        self.ops.values().any(|op| op.wanted.is_none() && matches!(op.stage, Stage::Posted))
    }

    /// Ends every operation, once the endpoint has closed.
    pub fn wind_up(&mut self) {
        self.closed = true;
        // A closed endpoint gives no room entries, but refuses each post with its buffer.
        for (line, _) in self.lines.clone() {
            self.retry(line);
        }
        while self.read_queue() == Ok(true) {}
        // Any that are left belong to a queue that can't be read.
        let unfinished = self.ops.iter().filter(|(_, op)| !matches!(op.stage, Stage::Done(_)));
        for id in unfinished.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.finish(id, failure(Error::Closed, None));
        }
        self.inbox.wake_readers(&mut self.deferred);
        self.wake_driver();
    }

    pub fn wake_driver(&mut self) {
        self.deferred.wakers.extend(self.driver.take());
    }
}

impl Op {
    fn new(stage: Stage, owner: Owner, context: u64, wanted: Option<Wanted>) -> Self {
        let has_lent_buffer = wanted.is_some_and(|wanted| !wanted.is_pooled);
        Self { stage, owner, context, wanted, has_lent_buffer, own_buffer: None }
    }

    fn take_waker(&mut self) -> Option<Waker> {
        if let Owner::Future(waker) = &mut self.owner { waker.take() } else { None }
    }
}
