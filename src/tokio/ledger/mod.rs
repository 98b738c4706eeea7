//! An endpoint's operations, from the wait for room until a future takes the result.
//!
//! Posts and reads of the queue both happen here, under one lock, so no entry can come before its
//! operation is on record. While a line holds a post, a room entry is owed or unread for it.

mod feeds;
mod outcome;
mod peeks;
mod strays;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};

use feeds::Feed;
use outcome::{Kind, Outcome, Wanted};
use rustc_hash::FxHashMap;

use super::inbox::Inbox;
use super::request::{Attempt, Batches, Line, Request, Turn, failure};
use super::terms::relabel;
use crate::{
    Buffer, Claim, Completion, CompletionKind, CompletionQueue, Endpoint, Error, Message, Result,
};

/// The most entries taken under one hold of the lock.
const BATCH: usize = 64;

/// Rises with each operation, and is the context that the endpoint sees.
pub(super) type OpId = u64;

enum Stage {
    AwaitingRoom(Box<Request>),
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
    /// Its message is to be thrown away.
    Discard,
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

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.buffers.is_empty()
    }
}

pub(super) struct Ledger {
    pub endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    ops: FxHashMap<OpId, Op>,
    next_id: OpId,
    lines: BTreeSet<(Line, OpId)>,
    feeds: BTreeMap<OpId, Feed>,
    /// Dropped receives that could not be cancelled, until their entries are read.
    unsettled: BTreeSet<OpId>,
    /// The messages of dropped receives, in order.
    strays: VecDeque<Outcome>,
    /// Strays that a peek has set aside.
    claimed: Vec<(Claim, Outcome)>,
    peeks: BTreeSet<OpId>,
    /// Receives that wait to throw a message away, and how many may.
    discarding: BTreeSet<OpId>,
    most_discarding: usize,
    outcomes: u64,
    batch: Vec<Completion>,
    batches: Batches,
    pub turn: Turn,
    pub inbox: Inbox,
    pub deferred: Deferred,
    pub driver: Option<Waker>,
    pub closed: bool,
}

impl Ledger {
    pub fn new(
        endpoint: Arc<dyn Endpoint>,
        queue: Arc<dyn CompletionQueue>,
        size: usize,
        recv_depth: usize,
    ) -> Self {
        Self {
            endpoint,
            queue,
            ops: FxHashMap::default(),
            next_id: 0,
            lines: BTreeSet::new(),
            feeds: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            strays: VecDeque::new(),
            claimed: Vec::new(),
            peeks: BTreeSet::new(),
            discarding: BTreeSet::new(),
            most_discarding: recv_depth / 2,
            outcomes: 0,
            batch: Vec::new(),
            batches: Batches::default(),
            turn: Turn::default(),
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

    /// The operations that pass a test, oldest first.
    fn ops_where(&self, is_wanted: impl Fn(OpId, &Op) -> bool) -> Vec<OpId> {
        let mut ids = Vec::from_iter(
            self.ops.iter().filter(|(id, op)| is_wanted(**id, op)).map(|(id, _)| *id),
        );
        ids.sort_unstable();
        ids
    }

    /// Starts a future's send of borrowed bytes. They are copied here only if it has to wait.
    pub fn start_copy(&mut self, message: Message<&[u8]>) -> OpId {
        let (mut copy, id) = (Message::borrowed(message.payload), self.next_id);
        (copy.label, copy.level, copy.post) = (message.label, message.level, message.post);
        let context = Request::label_post(&mut copy.post, id, &mut self.turn);
        let posted = self
            .first_in(Line::To(message.post.peer))
            .is_none()
            .then(|| self.endpoint.send_copy(copy));
        let Some(posted) =
            posted.filter(|posted| !posted.as_ref().is_err_and(Error::is_would_block))
        else {
            return self.start(Request::Send(message.map(|bytes| bytes.to_vec().into())));
        };
        self.next_id += 1;
        self.ops.insert(id, Op::new(Stage::Posted, Owner::Future(None), context, None));
        posted.unwrap_or_else(|error| self.finish(id, failure(error, None)));
        id
    }

    /// Starts a future's operation. A receive first looks at what dropped ones have left.
    pub fn start(&mut self, request: Request) -> OpId {
        let (id, owner) = (self.draw_id(), Owner::Future(None));
        if let Request::Recv(receive) = &request {
            let wanted = Wanted::by(receive);
            if wanted.kind != Kind::Claimed
                && let Some(dropped) = self.resumable(&wanted.filter)
            {
                self.settle(dropped);
                let op = self.ops.get_mut(&dropped).expect("it was just found");
                (op.owner, op.own_buffer) = (owner, request.into_buffer());
                // Any that waited for its message are now free.
                std::mem::take(&mut self.strays).into_iter().for_each(|stray| self.rehome(stray));
                return dropped;
            }
            let stray = match receive.claim {
                Some(claim) => self.take_claimed(claim),
                None => self.take_stray(&wanted.filter),
            };
            if let Some(stray) = stray {
                let op = Op::new(Stage::Done(stray), owner, 0, Some(wanted));
                let own_buffer = request.into_buffer();
                self.ops.insert(id, Op { own_buffer, has_lent_buffer: false, ..op });
                return id;
            }
        }
        if let Request::Peek(_) = request {
            self.peeks.insert(id);
        }
        self.post(id, request, owner);
        id
    }

    /// Posts a request, or puts it behind those that wait for the same room.
    fn post(&mut self, id: OpId, mut request: Request, owner: Owner) {
        let wanted =
            if let Request::Recv(receive) = &request { Some(Wanted::by(receive)) } else { None };
        let (line, context) = (request.line(), request.label(id, &mut self.turn));
        self.ops.insert(id, Op::new(Stage::Posted, owner, context, wanted));
        let attempt = match self.first_in(line) {
            Some(_) => Attempt::NoRoom(request),
            None => request.attempt(&*self.endpoint, &mut self.batches),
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
                self.ops.entry(id).and_modify(|op| op.stage = Stage::AwaitingRoom(request.into()));
                return true;
            }
        }
        false
    }

    /// Takes an operation's entry, with the buffer that its message belongs in if that is another.
    pub fn poll(&mut self, id: OpId, waker: &Waker) -> Poll<(Completion, Option<Buffer>)> {
        let Some(op) = self.ops.get_mut(&id) else {
            return Poll::Ready((failure(Error::Cancelled, None), None));
        };
        if !matches!(op.stage, Stage::Done(_)) {
            op.owner = Owner::Future(Some(waker.clone()));
            return Poll::Pending;
        }
        if !self.unsettled.is_empty()
            && matches!(&self.ops[&id].stage, Stage::Done(done) if self.must_wait(done))
        {
            self.ops.entry(id).and_modify(|op| op.owner = Owner::Future(Some(waker.clone())));
            return Poll::Pending;
        }
        self.peeks.remove(&id);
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

    /// Whether an operation has been posted, and has not failed so far.
    pub fn will_happen(&self, id: OpId) -> bool {
        self.ops.get(&id).is_some_and(|op| match &op.stage {
            Stage::AwaitingRoom(_) => false,
            Stage::Done(done) => done.entry.error().is_none(),
            Stage::Posted | Stage::Recalled { .. } => true,
        })
    }

    /// Lets go of a receive, which is to throw its message away whenever that comes.
    pub fn discard(&mut self, id: OpId) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        match &mut op.stage {
            Stage::Done(message) | Stage::Recalled { message, .. } => {
                let mut entry =
                    std::mem::replace(&mut message.entry, failure(Error::Cancelled, None));
                self.deferred.buffers.extend(entry.take_buffer());
                self.abandon(id);
            }
            Stage::AwaitingRoom(_) | Stage::Posted => {
                op.owner = Owner::Discard;
                self.discarding.insert(id);
                // Messages that never come must not fill the endpoint's depth.
                if self.discarding.len() > self.most_discarding
                    && let Some(oldest) = self.discarding.pop_first()
                {
                    self.abandon(oldest);
                }
            }
        }
    }

    fn withdraw(&mut self, id: OpId) {
        let Some(mut op) = self.ops.remove(&id) else { return };
        self.deferred.buffers.extend(op.own_buffer.take());
        if self.peeks.remove(&id) && !matches!(op.stage, Stage::AwaitingRoom(_)) {
            return drop(self.endpoint.cancel(id));
        }
        // Even once it is cancelled, a multi-receive may have messages in the queue.
        let is_multi = op.wanted.is_some_and(|wanted| wanted.kind == Kind::Multi);
        let (context, is_receive) = (op.context, op.wanted.is_some());
        match std::mem::replace(&mut op.stage, Stage::Posted) {
            Stage::AwaitingRoom(request) => {
                self.lines.remove(&(request.line(), id));
                self.deferred.buffers.extend(request.into_buffer());
            }
            Stage::Done(outcome) => self.dispose(outcome, context),
            Stage::Recalled { message, is_cancelled: true } => self.rehome(message),
            Stage::Posted if is_receive && self.endpoint.cancel(id) == Ok(true) && !is_multi => {}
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
        let count = self.queue.take(&mut batch, BATCH)?;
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
        let (is_last, outcome) =
            (entry.is_last(), Outcome { entry, op: id, wanted: op.wanted, turn: self.outcomes });
        self.deferred.wakers.extend(op.take_waker());
        match (&op.owner, std::mem::replace(&mut op.stage, Stage::Posted)) {
            (Owner::Future(_), Stage::Recalled { message, .. }) => {
                op.stage = Stage::Done(message);
                let displaced = op.reclaim_buffer(outcome);
                self.rehome(displaced);
            }
            (Owner::Future(_), _) => op.stage = Stage::Done(outcome),
            (&Owner::Feed(feed), _) => {
                if is_last {
                    self.ops.remove(&id);
                }
                let feed = self.feed(feed);
                feed.unfinished -= usize::from(is_last);
                feed.ready.push_back(outcome);
                let waker = feed.waker.take();
                self.deferred.wakers.extend(waker);
            }
            (Owner::Discard, _) => {
                let Outcome { mut entry, .. } = outcome;
                self.discarding.remove(&id);
                self.deferred.buffers.extend(
                    entry
                        .take_buffer()
                        .into_iter()
                        .chain(self.ops.remove(&id).and_then(|op| op.own_buffer)),
                );
            }
            (Owner::Nobody, _) if !is_last => self.rehome(outcome),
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
                && let attempt = request.attempt(&*self.endpoint, &mut self.batches)
                && self.record(id, attempt)
            {
                return;
            }
        }
    }

    /// Whether closing would have to wait for a send, RMA or atomic.
    pub fn has_posts_in_flight(&self) -> bool {
        self.ops.iter().any(|(id, op)| {
            op.wanted.is_none() && matches!(op.stage, Stage::Posted) && !self.peeks.contains(id)
        })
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
        let has_lent_buffer = wanted.is_some_and(|wanted| wanted.has_own_buffer);
        Self { stage, owner, context, wanted, has_lent_buffer, own_buffer: None }
    }

    fn take_waker(&mut self) -> Option<Waker> {
        if let Owner::Future(waker) = &mut self.owner { waker.take() } else { None }
    }
}
