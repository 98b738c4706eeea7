//! The reads and writes of one queue pair, in order, and which of them can have taken place.
//!
//! A peer's device carries requests out in order, and stops at one that it refuses. Only a read can
//! fail after a later request has been carried out, so no write is posted behind one.

use std::collections::VecDeque;

use selvedge_engine::Direction;

use crate::sys::{Action, Request, Segment};

pub(super) struct Job<T> {
    /// What is given back when it ends.
    pub owner: T,
    pub direction: Direction,
    pub near: Segment,
    pub address: u64,
    pub key: u32,
    pub len: usize,
}

struct Entry<T> {
    job: Job<T>,
    /// Bytes that have been posted.
    posted: usize,
    /// Parts that have been posted and have not completed.
    parts: usize,
}

pub(super) struct Jobs<T> {
    queue: VecDeque<Entry<T>>,
    /// Parts that are with the device, and how many of those are reads.
    parts: usize,
    reads: usize,
}

impl<T> Default for Jobs<T> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), parts: 0, reads: 0 }
    }
}

impl<T> Jobs<T> {
    pub fn push(&mut self, job: Job<T>) {
        self.queue.push_back(Entry { job, posted: 0, parts: 0 });
    }

    pub fn are_with_device(&self) -> bool {
        self.parts > 0
    }

    /// The next part to post on a pair of this `depth`, cut to the port's longest message.
    pub fn next_part(&mut self, depth: usize, max_message: usize) -> Option<Request<'static>> {
        let Entry { job, posted, parts } =
            self.queue.iter_mut().find(|entry| entry.posted < entry.job.len)?;
        let is_read = job.direction == Direction::Read;
        if self.parts == depth || !is_read && self.reads > 0 {
            return None;
        }
        let (at, len) = (*posted, (job.len - *posted).min(max_message));
        (*posted, *parts) = (at + len, *parts + 1);
        (self.parts, self.reads) = (self.parts + 1, self.reads + usize::from(is_read));
        let (address, key) = (job.address.wrapping_add(at as u64), job.key);
        let action =
            if is_read { Action::Read { address, key } } else { Action::Write { address, key } };
        Some(Request { action, bytes: Some(job.near.part(at, len)) })
    }

    /// The oldest part has succeeded. Returns its job's owner, if that was the last.
    pub fn complete_part(&mut self) -> Option<T> {
        let oldest = self.queue.front_mut().filter(|entry| entry.parts > 0)?;
        (oldest.parts, self.parts) = (oldest.parts - 1, self.parts - 1);
        self.reads -= usize::from(oldest.job.direction == Direction::Read);
        let done =
            self.queue.pop_front_if(|entry| entry.parts == 0 && entry.posted == entry.job.len);
        done.map(|entry| entry.job.owner)
    }

    /// Each job's owner, and whether any of the job was posted.
    pub fn abandon(self) -> impl Iterator<Item = (T, bool)> {
        self.queue.into_iter().map(|entry| (entry.job.owner, entry.posted > 0))
    }
}

#[test]
fn a_write_waits_for_the_reads_before_it() {
    use Direction::{Read, Write};
    let (mut jobs, near) = (Jobs::default(), Segment::new(b"four".into(), 0));
    for (owner, direction) in [Write, Read, Write, Read, Write].into_iter().enumerate() {
        jobs.push(Job { owner, direction, near, address: 0, key: 0, len: 4 });
    }
    let post = |jobs: &mut Jobs<_>| std::iter::from_fn(|| jobs.next_part(8, 2)).count();
    assert_eq!(post(&mut jobs), 4);
    assert_eq!([0; 3].map(|_| jobs.complete_part()), [None, Some(0), None]);
    assert_eq!(post(&mut jobs), 0);
    assert_eq!(jobs.complete_part(), Some(1));
    assert_eq!(post(&mut jobs), 4);
    assert!(jobs.abandon().eq([(2, true), (3, true), (4, false)]));
}
