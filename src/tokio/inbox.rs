//! An endpoint's entries that no future waits for.

use std::collections::VecDeque;
use std::task::Waker;

use slab::Slab;

use super::ledger::Deferred;
use crate::Completion;

pub(super) struct Inbox {
    entries: VecDeque<Completion>,
    pub size: usize,
    readers: Slab<Option<Waker>>,
}

fn warn_if_failure(entry: &Completion) {
    if let Some(error) = entry.error() {
        tracing::warn!(%error, "a post failed, and nothing reads Endpoint::completions");
    }
}

impl Inbox {
    pub fn new(size: usize) -> Self {
        Self { entries: VecDeque::new(), size, readers: Slab::new() }
    }

    /// Whether the endpoint must wait for a reader. With none, that wait would never end.
    pub fn holds_back(&self) -> bool {
        self.entries.len() >= self.size && !self.readers.is_empty()
    }

    pub fn push(&mut self, entry: Completion, deferred: &mut Deferred) {
        if self.readers.is_empty() && self.entries.len() >= self.size {
            deferred.buffers.extend(self.entries.pop_front().and_then(|mut old| old.take_buffer()));
        }
        if self.readers.is_empty() {
            warn_if_failure(&entry);
        }
        self.entries.push_back(entry);
        self.wake_readers(deferred);
    }

    pub fn wake_readers(&mut self, deferred: &mut Deferred) {
        deferred.wakers.extend(self.readers.iter_mut().filter_map(|(_, waker)| waker.take()));
    }

    pub fn add_reader(&mut self) -> usize {
        self.readers.insert(None)
    }

    pub fn remove_reader(&mut self, reader: usize) {
        self.readers.remove(reader);
        if self.readers.is_empty() {
            self.entries.iter().for_each(warn_if_failure);
        }
    }

    /// Takes the oldest entry, or arranges to wake the reader at the next.
    pub fn pop(&mut self, reader: usize, waker: &Waker) -> Option<Completion> {
        if self.entries.is_empty() {
            self.readers[reader] = Some(waker.clone());
        }
        self.entries.pop_front()
    }
}
