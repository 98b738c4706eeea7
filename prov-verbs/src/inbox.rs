//! A queue pair's receive buffers. Each is with the device, or spent and about to go back.
#![allow(unsafe_code)]

use std::sync::Arc;

use selvedge_core::Result;
use selvedge_core::provider::{Mapping, Span};

use crate::sys::{Device, QueuePair, Receives, Registration, Segment};
use crate::work::{Work, WorkId};

const LINE: usize = 64;
/// So many spent buffers may wait, to go back with one doorbell.
const SLACK: usize = 15;

/// It must outlive the pair that it is posted to.
pub(crate) struct Inbox {
    // Declared first, so that the device forgets the pages before they are unmapped.
    _registration: Registration,
    pages: Mapping,
    stride: usize,
    slack: usize,
    receives: Receives,
}

impl Inbox {
    /// `count` buffers of `len` bytes for a link, all spent.
    pub fn new(device: &Arc<Device>, link: usize, count: usize, len: usize) -> Result<Self> {
        let stride = len.next_multiple_of(LINE);
        // SAFETY: the registration is dropped before the pages, which are never lent as a slice.
        let (pages, registration) = unsafe { device.map_local(count * stride) }?;
        let all = Segment::new(pages.span(), registration.local_key);
        let buffer = |place: usize| {
            let id = WorkId { link, work: Work::Receive, frames: 0, place: place as u16 };
            (id.word(), all.part(place * stride, stride))
        };
        // A shallow queue can spare only a few.
        let (receives, slack) = (Receives::new((0..count).map(buffer)), SLACK.min(count / 8));
        Ok(Self { _registration: registration, pages, stride, slack, receives })
    }

    /// Counts a receive's buffer as spent.
    #[inline(always)]
    pub fn spend(&mut self, id: WorkId) {
        self.receives.spend(id.place.into());
    }

    /// What a receive brought. It is there until the spent buffers are posted again.
    #[inline(always)]
    pub fn bytes(&self, id: WorkId, len: u32) -> Span<'_> {
        self.pages.span().skip(usize::from(id.place) * self.stride).take(len as usize)
    }

    /// Whether the spent buffers should go back now.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.receives.spent() > self.slack
    }

    /// # Safety
    /// The pair is dropped before this is.
    pub unsafe fn refill(&mut self, pair: &QueuePair) -> Result<()> {
        // SAFETY: the caller's promise. A buffer is read only once it has completed.
        unsafe { pair.post_receives(&mut self.receives) }
    }
}
