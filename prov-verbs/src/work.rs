//! What a work request's id says, so that its completion needs no look-up.

use crate::sys::WorkCompletion;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Receive,
    Frame,
    /// Any other send on a link's own pair.
    Control,
    Rdma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkId {
    pub link: usize,
    pub work: Work,
    /// For a send, the pair's frames up to and with this one. It wraps.
    pub frames: u16,
    /// A receive's buffer. For a send, the pair's sends up to and with this one, which wraps too.
    pub place: u16,
}

impl WorkId {
    #[inline(always)]
    pub fn word(self) -> u64 {
        (self.link as u64) << 34
            | (self.work as u64) << 32
            | u64::from(self.frames) << 16
            | u64::from(self.place)
    }

    #[inline(always)]
    pub fn of(done: &WorkCompletion) -> Self {
        let work = match done.wr_id >> 32 & 3 {
            0 => Work::Receive,
            1 => Work::Frame,
            2 => Work::Control,
            _ => Work::Rdma,
        };
        Self {
            link: (done.wr_id >> 34) as usize,
            work,
            frames: (done.wr_id >> 16) as u16,
            place: done.wr_id as u16,
        }
    }
}
