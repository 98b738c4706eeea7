//! The one place where a wait fd changes.
//!
//! These types hold no lock. Their owner keeps them under its own, and calls `settle` before it
//! unlocks, so no other thread can see the fd and the queue disagree. An entry that is pushed and
//! taken under one lock never touches the fd.

use std::collections::VecDeque;
use std::task::Waker;

use crate::sys::{EventFd, Slot, fill, trade};
use crate::{Error, Result, WaitFd};

/// The most entries that a queue makes room for just to equal its reader's.
const TRADED_CAPACITY: usize = 1024;

/// A flag that a sleeper can watch.
pub trait Signal {
    /// Makes it readable, with a new edge even if it already was.
    fn raise(&self);
    /// Makes it unreadable.
    fn lower(&self);
}

/// Keeps a [`Signal`] equal to a condition.
#[derive(Debug)]
pub struct Readiness<S = EventFd> {
    signal: Option<S>,
    /// It is due at each edge.
    subscriber: Option<Waker>,
    raised: bool,
    owes_edge: bool,
}

impl<S> Default for Readiness<S> {
    fn default() -> Self {
        Self { signal: None, subscriber: None, raised: false, owes_edge: false }
    }
}

impl<S: Signal> Readiness<S> {
    /// Starts to keep `signal`, which is lowered.
    pub fn attach(&mut self, signal: S) {
        (self.signal, self.raised) = (Some(signal), false);
    }

    /// Starts to tell `waker` of edges. Settle before unlocking.
    pub fn subscribe(&mut self, waker: Waker) -> Result<()> {
        if self.subscriber.is_some() {
            return Err(Error::invalid("the queue already has a stream; drop that one first"));
        }
        (self.subscriber, self.owes_edge) = (Some(waker), true);
        Ok(())
    }

    /// Undoes that, and returns the waker.
    pub fn unsubscribe(&mut self) -> Option<Waker> {
        self.subscriber.take()
    }

    /// Notes that the user has seen the condition false, and so may now wait for an edge.
    #[inline]
    pub fn seen_idle(&mut self) {
        self.owes_edge = true;
    }

    /// Brings the signal in line with `ready`. Returns the subscriber, if that is to be woken.
    #[inline]
    pub fn settle(&mut self, ready: bool) -> Option<&Waker> {
        let is_edge = ready && (!self.raised || self.owes_edge);
        match &self.signal {
            Some(signal) if is_edge => signal.raise(),
            Some(signal) if !ready && self.raised => signal.lower(),
            _ => {}
        }
        (self.raised, self.owes_edge) = (ready, false);
        self.subscriber.as_ref().filter(|_| is_edge)
    }
}

impl Readiness {
    /// The wait fd, made on first use. Settle before unlocking.
    pub fn wait_fd(&mut self) -> Result<WaitFd> {
        if let Some(signal) = &self.signal {
            return Ok(WaitFd(signal.clone()));
        }
        let signal = EventFd::new()?;
        self.attach(signal.clone());
        Ok(WaitFd(signal))
    }
}

/// A queue whose signal is raised exactly while it holds an entry.
#[derive(Debug)]
pub struct ExactQueue<T, S = EventFd> {
    /// What a read has set aside, which is older than `newer`.
    older: VecDeque<T>,
    newer: Vec<T>,
    readiness: Readiness<S>,
}

impl<T, S> Default for ExactQueue<T, S> {
    fn default() -> Self {
        Self { older: VecDeque::new(), newer: Vec::new(), readiness: Readiness::default() }
    }
}

impl<T, S: Signal> ExactQueue<T, S> {
    /// The number of unread entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.older.len() + self.newer.len()
    }

    /// Whether no entry is unread.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds an entry.
    #[inline]
    pub fn push(&mut self, entry: T) {
        self.newer.push(entry);
    }

    /// Room for an entry, which is then built in its place, unless the queue would have to grow.
    #[inline(always)]
    pub fn spare_slot(&mut self) -> Option<Slot<'_, T>> {
        Slot::after(&mut self.newer)
    }

    /// Adds up to `most` entries, for as long as `make` gives one for each index and the queue need not grow. Returns how many.
    #[inline(always)]
    pub fn fill(&mut self, most: usize, make: impl FnMut(usize) -> Option<T>) -> usize {
        fill(&mut self.newer, most, make)
    }

    /// Adds an entry ahead of all others.
    pub fn push_front(&mut self, entry: T) {
        self.older.push_front(entry);
    }

    /// The unread entries, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.older.iter().chain(&self.newer)
    }

    /// Takes the oldest entry.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.older.extend(self.newer.drain(..));
        if self.older.len() <= 1 {
            self.readiness.seen_idle();
        }
        self.older.pop_front()
    }

    /// Appends up to `max` entries to `out`, and returns how many.
    #[inline(always)]
    pub fn take(&mut self, out: &mut Vec<T>, max: usize) -> usize {
        if self.older.is_empty()
            && let Some(count) = self.trade(out, max)
        {
            self.readiness.seen_idle();
            return count;
        }
        self.copy_out(out, max)
    }

    /// The entries but for those that a read has set aside.
    #[inline(always)]
    pub fn newer_len(&self) -> usize {
        self.newer.len()
    }

    /// Takes those entries by trading allocations, which spares a copy, provided that the caller
    /// loses no capacity. Only for a queue that has no others, and whose signal is then looked after.
    #[inline(always)]
    pub fn trade(&mut self, out: &mut Vec<T>, max: usize) -> Option<usize> {
        let count = self.newer.len();
        if count > max || !out.is_empty() || out.capacity() > self.newer.capacity() {
            std::hint::cold_path();
            return None;
        }
        trade(&mut self.newer, out);
        Some(count)
    }

    #[inline(never)]
    fn copy_out(&mut self, out: &mut Vec<T>, max: usize) -> usize {
        let count = max.min(self.len());
        if self.older.is_empty() && count == self.newer.len() {
            out.append(&mut self.newer);
            // So that the next read can trade.
            self.newer.reserve(out.capacity().min(TRADED_CAPACITY));
        } else {
            let old = count.min(self.older.len());
            out.extend(self.older.drain(..old));
            // Taking from the front moves the rest, so a long rest is set aside once.
            if self.newer.len() > 2 * count {
                self.older.extend(self.newer.drain(count - old..));
            }
            out.extend(self.newer.drain(..count - old));
        }
        if self.is_empty() {
            self.readiness.seen_idle();
        }
        count
    }

    /// Brings the signal in line with the entries. Returns the subscriber, if that is to be woken.
    #[inline]
    pub fn settle(&mut self) -> Option<&Waker> {
        self.readiness.settle(!self.is_empty())
    }

    /// Its signal's keeper, from which the wait fd is taken.
    pub fn readiness(&mut self) -> &mut Readiness<S> {
        &mut self.readiness
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    impl Signal for &RefCell<String> {
        fn raise(&self) {
            self.borrow_mut().push('+');
        }
        fn lower(&self) {
            self.borrow_mut().push('-');
        }
    }

    /// Runs steps (push, take, settle) and returns what the signal saw.
    fn signals(steps: &str) -> String {
        let seen = RefCell::default();
        let mut queue = ExactQueue::default();
        queue.readiness().attach(&seen);
        for step in steps.chars() {
            match step {
                'p' => queue.push(()),
                't' => drop(queue.take(&mut Vec::new(), 1)),
                _ => _ = queue.settle(),
            }
        }
        seen.take()
    }

    #[test]
    fn an_entry_made_and_taken_under_one_lock_is_silent() {
        assert_eq!(signals("pts"), "");
    }

    #[test]
    fn the_signal_changes_only_when_emptiness_does() {
        assert_eq!(signals("pspststs"), "+-");
    }

    #[test]
    fn an_entry_right_after_a_short_read_makes_a_new_edge() {
        assert_eq!(signals("pstps"), "++");
    }
}
