//! The link that carries a peer's frames.

use std::collections::VecDeque;

use crate::transport::LinkId;
use crate::util::OpKey;

pub(super) struct Link {
    pub id: LinkId,
    pub frames_sent: u64,
    /// How many of those were not messages that can complete unanswered.
    pub other_frames: u64,
    frames_settled: u64,
    /// Frames that resumed the link, which the transport counts and the session does not.
    pub unnumbered: u64,
    /// Sends that complete once so many frames have settled.
    settling: VecDeque<(u64, OpKey)>,
    /// So many frames cover the last send that completed before it had settled.
    promised: u64,
    /// Whether the agenda lists it.
    pub is_ready: bool,
}

impl Link {
    pub fn new(id: LinkId) -> Self {
        let (frames_sent, other_frames, frames_settled, unnumbered, settling, promised, is_ready) =
            Default::default();
        Self {
            id,
            frames_sent,
            other_frames,
            frames_settled,
            unnumbered,
            settling,
            promised,
            is_ready,
        }
    }

    /// Has `op` wait for the frame that went last.
    #[inline]
    pub fn await_settling(&mut self, op: OpKey) {
        self.settling.push_back((self.frames_sent, op));
    }

    /// Notes that the send whose frame went last has completed already.
    #[inline]
    pub fn promise(&mut self) {
        self.promised = self.frames_sent;
    }

    #[inline(always)]
    pub fn frames_settled(&self) -> u64 {
        self.frames_settled
    }

    pub fn has_kept_promises(&self) -> bool {
        self.promised <= self.frames_settled
    }

    pub fn handle_settled(&mut self, frames: u64) {
        let unnumbered = frames.min(self.unnumbered);
        self.unnumbered -= unnumbered;
        self.frames_settled += frames - unnumbered;
    }

    /// Goes on from what the peer has, on a new connection.
    pub fn rewind(&mut self, frames_received: u64) {
        self.frames_settled = frames_received;
    }

    pub fn poll_settled(&mut self) -> Option<OpKey> {
        self.settling.pop_front_if(|(frame, _)| *frame <= self.frames_settled).map(|(_, op)| op)
    }

    /// The sends that wait for a frame after the first so many.
    pub fn settling_after(&self, frames: u64) -> usize {
        self.settling.len() - self.settling.partition_point(|(frame, _)| *frame <= frames)
    }

    pub fn has_settled(&self) -> bool {
        self.frames_settled == self.frames_sent
    }
}
