//! A post of any kind, in a form that can be tried again.

use std::collections::VecDeque;

use selvedge_core::Post;
use selvedge_core::provider::Report;

use crate::{
    Atomic, Buffer, Completion, CompletionKind, Endpoint, Error, Failure, Message, Peek, PeerId,
    Receive, Result, Rma,
};

pub(super) enum Request {
    Send(Message),
    Recv(Receive),
    Peek(Peek),
    Read(Rma),
    Write(Rma),
    Atomic(Atomic),
}

/// Posts that wait for the same room entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Line {
    Receives,
    To(Option<PeerId>),
}

pub(super) enum Attempt {
    Accepted,
    NoRoom(Request),
    Failed(Completion),
}

impl Request {
    pub fn line(&self) -> Line {
        match self {
            Self::Recv(_) | Self::Peek(_) => Line::Receives,
            Self::Send(Message { post, .. })
            | Self::Read(Rma { post, .. })
            | Self::Write(Rma { post, .. })
            | Self::Atomic(Atomic { post, .. }) => Line::To(post.peer),
        }
    }

    /// Makes it complete, whatever its flags, with `id` as its context. Returns the one that it had.
    pub fn label(&mut self, id: u64, turn: &mut Turn) -> u64 {
        match self {
            Self::Recv(Receive { context, report, .. }) => {
                *report = Report::All;
                std::mem::replace(context, id)
            }
            Self::Peek(Peek { context, .. }) => std::mem::replace(context, id),
            Self::Send(Message { post, .. })
            | Self::Read(Rma { post, .. })
            | Self::Write(Rma { post, .. })
            | Self::Atomic(Atomic { post, .. }) => Self::label_post(post, id, turn),
        }
    }

    /// The same for a post that leaves. Unless it completes at once, it is flushed with the others of this turn.
    pub fn label_post(post: &mut Post, id: u64, turn: &mut Turn) -> u64 {
        (post.silent, post.unreported, post.more) = (false, false, turn.holds_next());
        std::mem::replace(&mut post.context, id)
    }

    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Send(message) => Some(message.payload),
            Self::Recv(receive) => receive.into_buffer(),
            Self::Peek(_) => None,
            Self::Read(rma) | Self::Write(rma) => Some(rma.buffer),
            Self::Atomic(atomic) => atomic.result,
        }
    }

    pub fn attempt(self, endpoint: &dyn Endpoint, batches: &mut Batches) -> Attempt {
        let (error, returned) = match self.post(endpoint, batches) {
            Ok(()) => return Attempt::Accepted,
            Err(refusal) => *refusal,
        };
        match returned {
            Some(request) if error.is_would_block() => Attempt::NoRoom(request),
            _ => Attempt::Failed(failure(error, returned.and_then(Self::into_buffer))),
        }
    }

    fn post(
        self,
        endpoint: &dyn Endpoint,
        Batches { sends, receives }: &mut Batches,
    ) -> Result<(), Refusal> {
        match self {
            Self::Send(message) => {
                post_alone(message, sends, |one| endpoint.send_batch(one), Self::Send)
            }
            Self::Recv(receive) => {
                post_alone(receive, receives, |one| endpoint.recv_batch_between(one), Self::Recv)
            }
            Self::Peek(peek) => {
                endpoint.watch(peek).map_err(|error| Box::new((error, Some(Self::Peek(peek)))))
            }
            Self::Read(rma) => post_rma(rma, |rma| endpoint.read(rma), Self::Read),
            Self::Write(rma) => post_rma(rma, |rma| endpoint.write(rma), Self::Write),
            Self::Atomic(atomic) => post_atomic(atomic, endpoint),
        }
    }
}

/// Counts the posts of one turn of the runtime.
#[derive(Default)]
pub(super) struct Turn(u32);

impl Turn {
    /// The peer gets so many to work on while the turn goes on, or each side would sit idle half of the time. Later
    /// flushes come at twice the count before, so a long turn has few.
    const FIRST_FLUSH: u32 = 32;

    fn holds_next(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0 < Self::FIRST_FLUSH || !self.0.is_power_of_two()
    }
}

/// Room for batches of one post.
#[derive(Default)]
pub(super) struct Batches {
    sends: VecDeque<Message>,
    receives: VecDeque<Receive>,
}

type Refusal = Box<(Error, Option<Request>)>;

/// The result of a post that the endpoint never took. Only its error and buffer are ever shown.
pub(super) fn failure(error: Error, buffer: Option<Buffer>) -> Completion {
    Completion::new(CompletionKind::User, 0, 0, buffer).with_error(error)
}

/// A batch gives back the whole of a refused post, where a single post gives only its buffer.
fn post_alone<P>(
    post: P,
    one: &mut VecDeque<P>,
    batch: impl FnOnce(&mut VecDeque<P>) -> Result<()>,
    wrap: fn(P) -> Request,
) -> Result<(), Refusal> {
    one.push_back(post);
    batch(one).map_err(|error| Box::new((error, one.pop_front().map(wrap))))
}

fn post_rma(
    rma: Rma,
    start: impl FnOnce(Rma) -> Result<(), Failure>,
    wrap: fn(Rma) -> Request,
) -> Result<(), Refusal> {
    let (Rma { remote, data, post, .. }, ranges) = (&rma, rma.ranges.clone());
    let (remote, data, post) = (*remote, *data, *post);
    start(rma).map_err(|Failure { error, buffer, .. }| {
        let again = buffer.map(|buffer| {
            let mut again = Rma::new(buffer, remote);
            (again.ranges, again.data, again.post) = (ranges, data, post);
            wrap(again)
        });
        Box::new((error, again))
    })
}

fn post_atomic(mut atomic: Atomic, endpoint: &dyn Endpoint) -> Result<(), Refusal> {
    let mut copy = Atomic::new(atomic.op, &atomic.operands, atomic.remote);
    (copy.element, copy.post) = (atomic.element, atomic.post);
    (copy.compare, copy.result) = (atomic.compare.clone(), atomic.result.take());
    endpoint.atomic(copy).map_err(|refused| {
        atomic.result = refused.buffer;
        Box::new((refused.error, Some(Request::Atomic(atomic))))
    })
}
