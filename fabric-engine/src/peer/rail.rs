//! The link that carries a peer's frames.

use std::collections::VecDeque;

use crate::transport::LinkId;
use crate::util::OpKey;

pub(super) struct Rail {
    pub link: LinkId,
    pub frames_sent: u64,
    frames_settled: u64,
    /// Sends that complete once so many frames have settled.
    settling: VecDeque<(u64, OpKey)>,
    /// Whether the agenda lists it.
    pub is_ready: bool,
}

impl Rail {
    pub fn new(link: LinkId) -> Self {
        Self { link, frames_sent: 0, frames_settled: 0, settling: VecDeque::new(), is_ready: false }
    }

    /// Has `op` wait for the frame that went last.
    #[inline]
    pub fn await_settling(&mut self, op: OpKey) {
        self.settling.push_back((self.frames_sent, op));
    }

    pub fn handle_settled(&mut self, frames: u64) {
        self.frames_settled += frames;
    }

    pub fn poll_settled(&mut self) -> Option<OpKey> {
        self.settling.pop_front_if(|(frame, _)| *frame <= self.frames_settled).map(|(_, op)| op)
    }

    pub fn has_settled(&self) -> bool {
        self.frames_settled == self.frames_sent
    }
}
