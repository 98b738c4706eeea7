//! Every accepted post, until its one completion gives its buffer back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use selvedge::{Buffer, CauseKind, Completion, CompletionKind, Error, Failure};

use crate::payload::Stamp;

/// A peer that is killed before it has taken a link leaves an `Undelivered` entry, which ends no post.
pub fn ends_a_post(entry: &Completion) -> bool {
    let is_report = matches!(entry.error(), Some(Error::Undelivered { cause, .. }) if cause.kind() == CauseKind::Ended);
    entry.kind() != CompletionKind::User && !is_report
}

/// What a post is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Bystander,
    /// An operation of the flow with this index.
    Flow(usize, Step),
    /// An operation on the endpoint of the call with this key.
    Call(usize, Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Plain,
    /// A receive that the message with this number must match.
    InOrder(u32),
    /// A write to a slot of the region, which is then read back.
    Write(usize, Stamp),
    ReadBack(usize, Stamp),
    Read(Stamp),
}

/// How an operation of a call ends while both sides live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Success,
    /// This side's close cancels it.
    Cancelled,
    /// The other side's close may overtake it.
    Any,
}

#[derive(Debug)]
struct Record {
    purpose: Purpose,
    kind: CompletionKind,
    buffer: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Ledger {
    open: BTreeMap<u64, Record>,
    /// The next post's context. Whoever sends a signal reads it.
    pub next: Arc<AtomicU64>,
}

fn place(buffer: &Buffer) -> Range<usize> {
    buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len()
}

impl Ledger {
    /// Calls `post` with the buffer and a new context.
    pub fn post(
        &mut self,
        purpose: Purpose,
        kind: CompletionKind,
        buffer: Buffer,
        post: impl FnOnce(Buffer, u64) -> Result<(), Failure>,
    ) -> Result<(), Error> {
        let (context, given) = (self.next.load(SeqCst), place(&buffer));
        let outcome = post(buffer, context);
        self.next.store(context + 1, SeqCst);
        if let Err(refused) = outcome {
            assert_eq!(refused.buffer.as_ref().map(place), Some(given), "after {refused}");
            return Err(refused.error);
        }
        self.open.insert(context, Record { purpose, kind, buffer: given });
        Ok(())
    }

    /// Checks an entry against its post, and returns its purpose and buffer.
    pub fn settle(&mut self, entry: &mut Completion) -> (Purpose, Buffer) {
        let Some(record) = self.open.get(&entry.context()) else {
            panic!("a second completion, or one of a refused post: {entry:?}")
        };
        let (purpose, given) = (record.purpose, &record.buffer);
        assert_eq!(entry.kind(), record.kind);
        let buffer = entry.take_buffer().unwrap_or_else(|| panic!("no buffer in {entry:?}"));
        let back = place(&buffer);
        let is_piece = entry.is_multi() && given.start <= back.start && back.end <= given.end;
        assert!(back == *given || is_piece, "{entry:?} gave {back:?} back for {given:?}");
        if entry.is_last() {
            self.open.remove(&entry.context());
        }
        (purpose, buffer)
    }

    /// Whether the post is a send of up to so many bytes.
    pub fn is_short_send(&self, context: u64, max_eager: usize) -> bool {
        let Record { kind, buffer, .. } = &self.open[&context];
        *kind == CompletionKind::Send && buffer.len() <= max_eager
    }

    /// The context and purpose of each post that has not completed.
    pub fn open(&self) -> impl Iterator<Item = (u64, Purpose)> {
        self.open.iter().map(|(context, record)| (*context, record.purpose))
    }
}
