//! A queue pair's receive buffers. Each is with the device, or spent and about to go back.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::provider::{Mapping, Span};
use selvedge_core::{Memory, Result};

use crate::sys::{Device, QueuePair, Receives, Registration, Rights, Segment, WorkCompletion};

const LINE: usize = 64;
/// So many spent buffers may wait, to go back with one doorbell.
const SLACK: usize = 15;
/// Sets the work ids of receives apart from those of sends. The rest is the buffer's offset.
const MARK: u64 = 1 << 63;

/// It must outlive the pair that it is posted to.
pub(crate) struct Inbox {
    // Declared first, so that the device forgets the pages before they are unmapped.
    registration: Registration,
    memory: Memory,
    count: usize,
    stride: usize,
    spent: Receives,
}

pub(crate) fn is_receive(done: &WorkCompletion) -> bool {
    done.wr_id & MARK != 0
}

impl Inbox {
    /// `count` buffers of `len` bytes, all spent, and `scratch` bytes for [short sends](Self::stash).
    pub fn new(device: &Arc<Device>, count: usize, len: usize, scratch: usize) -> Result<Self> {
        let stride = len.next_multiple_of(LINE);
        let memory =
            Memory::over(Mapping::anonymous(count * stride + scratch)?, count * stride + scratch)?;
        let rights = Rights { local_write: true, remote_read: false, remote_write: false };
        // SAFETY: the registration is dropped before the memory, which is never lent as a slice.
        let registration = unsafe {
            device.register(memory.span(0, memory.len())?, memory.addr() as u64, rights)
        }?;
        let mut this = Self { registration, memory, count, stride, spent: Receives::default() };
        (0..count).for_each(|index| this.spend_at(index * stride));
        Ok(this)
    }

    #[inline]
    fn span(&self, at: usize, len: usize) -> Span<'_> {
        self.memory.span(at, len).unwrap_or(Span::EMPTY)
    }

    #[inline]
    fn spend_at(&mut self, at: usize) {
        self.spent.push(
            MARK | at as u64,
            Segment::new(self.span(at, self.stride), self.registration.local_key),
        );
    }

    /// Counts a receive's buffer as spent.
    #[inline]
    pub fn spend(&mut self, done: &WorkCompletion) {
        self.spend_at((done.wr_id & !MARK) as usize);
    }

    /// What a receive brought. It is there until the spent buffers are posted again.
    #[inline]
    pub fn bytes(&self, done: &WorkCompletion) -> Span<'_> {
        self.span((done.wr_id & !MARK) as usize, self.stride.min(done.byte_len as usize))
    }

    /// Whether the spent buffers should go back now. A shallow queue can spare only a few.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.spent.len() > SLACK.min(self.count / 8)
    }

    /// # Safety
    /// The pair is dropped before this is.
    pub unsafe fn refill(&mut self, pair: &QueuePair) -> Result<()> {
        // SAFETY: the caller's promise. A buffer is read only once it has completed.
        unsafe { pair.post_receives(&mut self.spent) }
    }

    /// Puts a short send at `at` of the scratch bytes.
    pub fn stash(&self, at: usize, bytes: &[u8]) -> Result<Segment> {
        let at = self.count * self.stride + at;
        self.memory.copy_in(at, bytes)?;
        Ok(Segment::new(self.span(at, bytes.len()), self.registration.local_key))
    }
}
