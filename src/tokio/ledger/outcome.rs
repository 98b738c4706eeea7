//! An operation's entry, with what it takes to keep messages in order.

use std::collections::VecDeque;

use super::OpId;
use crate::{Completion, Destination, Error, Filter, Receive};

/// What a receive asked the endpoint for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub filter: Filter,
    pub kind: Kind,
    pub has_own_buffer: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Single,
    Pooled,
    Multi,
    /// It takes its claim's message, whatever its filter.
    Claimed,
}

impl Wanted {
    pub fn by(receive: &Receive) -> Self {
        let kind = match receive.destination {
            _ if receive.claim.is_some() => Kind::Claimed,
            Destination::Single(_) => Kind::Single,
            Destination::Pooled(_) => Kind::Pooled,
            Destination::Multi(..) => Kind::Multi,
        };
        Self {
            filter: receive.filter,
            kind,
            has_own_buffer: matches!(receive.destination, Destination::Single(_)),
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.kind == Kind::Pooled
    }
}

pub(super) struct Outcome {
    pub entry: Completion,
    /// The operation that the endpoint gave it to.
    pub op: OpId,
    /// Only a receive's has this.
    pub wanted: Option<Wanted>,
    /// Rises with each outcome.
    pub turn: u64,
}

impl Outcome {
    /// Whether it tells of a message, even a lost one, and not only of its receive's end.
    pub fn is_message(&self) -> bool {
        let Self { entry, wanted: Some(wanted), .. } = self else { return false };
        match entry.error() {
            None | Some(Error::Truncated { .. }) => true,
            // A receive that names the dead peer will learn of it anyway.
            Some(Error::PeerGone { .. }) => {
                let names_sender = entry.peer().is_some() || entry.unknown_sender().is_some();
                names_sender && wanted.filter.source.is_none()
            }
            Some(_) => false,
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.wanted.is_some_and(|wanted| wanted.is_pooled())
    }

    /// Whether this message goes first. Pooled receives complete in the order sent, and others only
    /// match in it.
    pub fn precedes(&self, other: &Self) -> bool {
        match other.is_message() {
            false => true,
            true if self.is_pooled() && other.is_pooled() => self.turn < other.turn,
            true => self.op < other.op,
        }
    }

    pub fn insert_in(self, line: &mut VecDeque<Self>) {
        let later = line.iter().rev().take_while(|other| self.precedes(other)).count();
        line.insert(line.len() - later, self);
    }
}
