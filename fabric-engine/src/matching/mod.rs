//! Tag matching.
//!
//! Both sides keep newcomers in a plain queue, and index them only when its head misses. Traffic
//! that matches in order is never hashed, and any other is hashed once for each [`Mask`] in use.

mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use posted::{Cancellable, PostedQueue};
use selvedge_core::{Filter, Label, PeerId};
pub(crate) use unexpected::{Arrived, UnexpectedQueue};

/// Where a match was found. It holds until the next change.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// At the head of the newcomers.
    Head,
    Indexed(usize),
}

/// A receive's or a message's rank in its queue, at which it can be put back.
#[derive(Clone, Copy)]
pub(crate) struct Age(u64);

/// What a filter looks at. Programs use few.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Mask {
    ignored: u64,
    names_source: bool,
}

/// All that a [`Mask`] shows of a message. A filter takes those whose bucket equals its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bucket {
    tag: u64,
    /// The source, and whether there is a tag, as one word to hash. No id is 1, and none is even.
    rest: u64,
}

impl Mask {
    #[inline(always)]
    fn of(filter: &Filter) -> Self {
        Self { ignored: filter.ignored(), names_source: filter.source.is_some() }
    }

    /// `None` for a stranger's message, if only known senders' can match.
    #[inline(always)]
    fn bucket(self, label: Label, sender: Option<PeerId>) -> Option<Bucket> {
        let source = if self.names_source { Some(sender?) } else { None };
        Some(Bucket::new(label.tag(), self.ignored, source))
    }
}

impl Bucket {
    #[inline(always)]
    fn new(tag: Option<u64>, ignored: u64, source: Option<PeerId>) -> Self {
        let rest = PeerId::word(source) ^ u64::from(tag.is_some());
        Self { tag: tag.unwrap_or_default() & !ignored, rest }
    }

    #[inline(always)]
    fn of(filter: &Filter) -> Self {
        Self::new(filter.tag(), filter.ignored(), filter.source)
    }
}
