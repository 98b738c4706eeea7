//! An endpoint's operations, from the wait for room until a future takes the result.
//!
//! Posts and reads of the queue both happen here, under one lock, so no entry can come before its
//! operation is on record. While a line holds a post, a room entry is owed or unread for it.

mod strays;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::inbox::Inbox;
use super::request::{Attempt, Line, Request, failure};
use super::terms::relabel;
use crate::{Buffer, Completion, CompletionKind, CompletionQueue, Endpoint, Error, Filter, Result};

/// The most entries taken under one hold of the lock.
const BATCH: usize = 64;

/// Rises with each operation, and is the context that the endpoint sees.
pub(super) type OpId = u64;

enum Stage {
    AwaitingRoom(Request),
    Posted,
    /// A receive that was cancelled in order to take this stray message instead.
    Recalled(Completion),
    Done(Completion),
}

struct Op {
    stage: Stage,
    /// The program's own.
    context: u64,
    /// Only a receive has one.
    filter: Option<Filter>,
    /// The buffer of a receive whose message lies in another.
    own_buffer: Option<Buffer>,
    waker: Option<Waker>,
    abandoned: bool,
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
    pub is_connection: bool,
    ops: BTreeMap<OpId, Op>,
    next_id: OpId,
    lines: BTreeSet<(Line, OpId)>,
    /// Abandoned receives that have matched a message.
    strays: BTreeSet<OpId>,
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
            is_connection: false,
            ops: BTreeMap::new(),
            next_id: 0,
            lines: BTreeSet::new(),
            strays: BTreeSet::new(),
            batch: Vec::new(),
            inbox: Inbox::new(size),
            deferred: Deferred::default(),
            driver: None,
            closed: false,
        }
    }

    /// Posts a request, or puts it behind those that wait for the same room.
    pub fn start(&mut self, mut request: Request) -> OpId {
        let filter =
            if let Request::Recv(receive) = &request { Some(receive.filter) } else { None };
        if let Some(stray) = filter.and_then(|filter| self.stray_for(&filter)) {
            self.adopt(stray, request.into_buffer());
            return stray;
        }
        let (id, line) = (self.next_id, request.line());
        self.next_id += 1;
        let context = request.label(id);
        let stage = match self.first_in(line) {
            Some(_) => Stage::AwaitingRoom(request),
            None => Stage::after(request.attempt(&*self.endpoint)),
        };
        if let Stage::AwaitingRoom(_) = stage {
            self.lines.insert((line, id));
        }
        let op = Op { stage, context, filter, own_buffer: None, waker: None, abandoned: false };
        self.ops.insert(id, op);
        id
    }

    /// Takes an operation's entry, with the buffer that its message belongs in if that is another.
    pub fn poll(&mut self, id: OpId, waker: &Waker) -> Poll<(Completion, Option<Buffer>)> {
        if let Some(op) = self.ops.get_mut(&id).filter(|op| op.entry().is_none()) {
            op.waker = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(match self.ops.remove(&id) {
            Some(Op { stage: Stage::Done(entry), own_buffer, .. }) => (entry, own_buffer),
            _ => (failure(Error::Cancelled, None), None),
        })
    }

    /// Why the operation failed, if it has.
    pub fn error(&self, id: OpId) -> Option<&Error> {
        self.ops.get(&id)?.entry()?.error()
    }

    /// Lets go of operations whose results nobody will take, given oldest first.
    pub fn abandon(&mut self, ids: &[OpId]) {
        // All of them first, so that none is handed the message of another.
        ids.iter().rev().for_each(|id| self.withdraw(*id));
        ids.iter().for_each(|id| self.dispose_if_done(*id));
    }

    fn withdraw(&mut self, id: OpId) {
        let Some(mut op) = self.ops.remove(&id) else { return };
        if let Stage::Recalled(message) = op.stage {
            op.stage = Stage::Done(message);
        }
        match op.stage {
            Stage::AwaitingRoom(request) => {
                self.lines.remove(&(request.line(), id));
                self.deferred.buffers.extend(request.into_buffer());
            }
            Stage::Posted if op.filter.is_some() && self.endpoint.cancel(id) == Ok(true) => {}
            _ => {
                (op.abandoned, op.waker, op.own_buffer) = (true, None, None);
                self.strays.extend(op.filter.map(|_| id));
                self.ops.insert(id, op);
            }
        }
    }

    fn dispose_if_done(&mut self, id: OpId) {
        if self.ops.get(&id).is_none_or(|op| op.entry().is_none()) {
            return;
        }
        if self.strays.contains(&id) {
            return self.rehome(id);
        }
        if let Some(Op { stage: Stage::Done(mut entry), context, .. }) = self.ops.remove(&id) {
            let buffer = entry.take_buffer();
            // A refused post took no effect, which is all that dropping it promises.
            if entry.error().is_some() && entry.kind() != CompletionKind::User {
                self.inbox.push(relabel(&entry, context, 0, buffer), &mut self.deferred);
            } else {
                self.deferred.buffers.extend(buffer);
            }
        }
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
                _ => self.finish(entry.context(), entry),
            }
        }
        self.batch = batch;
        Ok(count == BATCH)
    }

    fn finish(&mut self, id: OpId, mut entry: Completion) {
        // A receive that was cancelled and then dropped is gone, or holds another's message.
        let Some(op) = self.ops.get_mut(&id).filter(|op| op.entry().is_none()) else { return };
        if let Stage::Recalled(message) = std::mem::replace(&mut op.stage, Stage::Posted) {
            op.own_buffer = entry.take_buffer();
            entry = message;
        }
        op.stage = Stage::Done(entry);
        self.deferred.wakers.extend(op.waker.take());
        if op.abandoned {
            self.dispose_if_done(id);
        }
    }

    fn first_in(&self, line: Line) -> Option<OpId> {
        self.lines.range((line, 0)..=(line, OpId::MAX)).next().map(|(_, id)| *id)
    }

    /// Posts from the front of a line until there is no room again.
    fn retry(&mut self, line: Line) {
        while let Some(id) = self.first_in(line) {
            if let Some(op) = self.ops.get_mut(&id)
                && let Stage::AwaitingRoom(request) =
                    std::mem::replace(&mut op.stage, Stage::Posted)
            {
                op.stage = Stage::after(request.attempt(&*self.endpoint));
                match op.stage {
                    Stage::AwaitingRoom(_) => return,
                    Stage::Done(_) => self.deferred.wakers.extend(op.waker.take()),
                    _ => {}
                }
            }
            self.lines.remove(&(line, id));
        }
    }

    /// Whether closing would have to wait for a send, RMA or atomic.
    pub fn has_posts_in_flight(&self) -> bool {
        self.ops.values().any(|op| op.filter.is_none() && matches!(op.stage, Stage::Posted))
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
        let unfinished = self.ops.iter().filter(|(_, op)| op.entry().is_none());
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

impl Stage {
    fn after(attempt: Attempt) -> Self {
        match attempt {
            Attempt::Accepted => Self::Posted,
            Attempt::NoRoom(request) => Self::AwaitingRoom(request),
            Attempt::Failed(entry) => Self::Done(entry),
        }
    }
}

impl Op {
    fn entry(&self) -> Option<&Completion> {
        if let Stage::Done(entry) = &self.stage { Some(entry) } else { None }
    }
}
