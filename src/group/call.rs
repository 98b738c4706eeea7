//! What a group's messages say about themselves, so that members who disagree find out.

use std::fmt;

use selvedge_core::{AtomicOp, Completion, ElementType};

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Step {
    Hello,
    Members,
    Barrier,
    FanIn,
    Broadcast,
    Allgather,
    Allreduce,
    /// The sender has failed. The body is the address of the member at fault.
    Abort = Tag::NOTE as u8,
    /// The members disagree. The body says how.
    Dispute,
    /// Rank 0 is kept waiting in a fan-in.
    Reminder,
}

impl Step {
    pub fn of(entry: &Completion) -> Option<Self> {
        use Step::*;
        let all = [Hello, Members, Barrier, FanIn, Broadcast, Allgather, Allreduce];
        let step = entry.tag()? as u8;
        all.into_iter().chain([Abort, Dispute, Reminder]).find(|known| *known as u8 == step)
    }
}

/// The layout of a message's tag: a call's serial number, the sender's rank, and the step.
pub(super) struct Tag;

impl Tag {
    pub const STEP: u64 = 0xff;
    pub const RANK: u64 = 0xff_ffff << 8;
    /// The bit of those steps that any member may send at any time.
    pub const NOTE: u64 = 0x80;

    pub fn join(serial: u32, rank: usize, step: Step) -> u64 {
        u64::from(serial) << 32 | (rank as u64) << 8 & Self::RANK | step as u64
    }

    pub fn rank_of(entry: &Completion) -> usize {
        ((entry.tag().unwrap_or_default() & Self::RANK) >> 8) as usize
    }
}

/// All that the members must agree on in one call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    pub step: Step,
    /// These travel as each message's CQ data.
    pub arguments: u64,
}

impl Call {
    pub fn plain(step: Step) -> Self {
        Self { step, arguments: 0 }
    }

    pub fn broadcast(root: usize) -> Self {
        Self { step: Step::Broadcast, arguments: root as u64 }
    }

    pub fn allreduce(op: AtomicOp, element: ElementType, count: usize) -> Self {
        let arguments = (count as u64) << 16 | (element as u64) << 8 | op as u64;
        Self { step: Step::Allreduce, arguments }
    }

    /// The call that a message's sender is making.
    pub fn of(entry: &Completion) -> Option<Self> {
        Some(Self { step: Step::of(entry)?, arguments: entry.data()? })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, arguments } = *self;
        let [op, element, ..] = arguments.to_le_bytes().map(usize::from);
        match (step, AtomicOp::ALL.get(op), ElementType::ALL.get(element)) {
            (Step::Barrier, ..) => f.write_str("barrier"),
            (Step::FanIn, ..) => f.write_str("fan_in"),
            (Step::Broadcast, ..) => write!(f, "broadcast from rank {arguments}"),
            (Step::Allgather, ..) => f.write_str("allgather"),
            (Step::Allreduce, Some(op), Some(element)) => {
                write!(f, "allreduce with {op:?} on {} of {element:?}", arguments >> 16)
            }
            _ => f.write_str("something unknown"),
        }
    }
}
