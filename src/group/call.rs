//! What a group's messages say about themselves, so that members who disagree find out.

use std::fmt;
use std::ops::Range;

use selvedge_core::{AtomicOp, Completion, Element, ElementType};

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
    Reduce,
    ReduceScatter,
    Alltoall,
    Gather,
    Scatter,
    Split,
    /// A long message follows. Its length is this one's CQ data.
    Length,
    /// The sender has failed. The body is the address of the member at fault.
    Abort = Tag::NOTE as u8,
    /// The members disagree. The body says how.
    Dispute,
    /// Rank 0 is kept waiting in a fan-in.
    Reminder,
    /// Time has run out. The body says for whom.
    Timeout,
}

impl Step {
    /// Those that belong to a call, in their order, with that call's name.
    const CALLS: [(Self, &str); 14] = [
        (Self::Hello, "join"),
        (Self::Members, "join"),
        (Self::Barrier, "barrier"),
        (Self::FanIn, "fan_in"),
        (Self::Broadcast, "broadcast"),
        (Self::Allgather, "allgather"),
        (Self::Allreduce, "allreduce"),
        (Self::Reduce, "reduce"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Alltoall, "alltoall"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::Split, "split"),
        (Self::Length, "a collective"),
    ];

    #[inline]
    pub fn of(entry: &Completion) -> Option<Self> {
        let notes = [Self::Abort, Self::Dispute, Self::Reminder, Self::Timeout];
        let step = entry.tag()? as u8;
        Self::CALLS
            .get(usize::from(step))
            .map(|(call, _)| *call)
            .or_else(|| notes.into_iter().find(|note| *note as u8 == step))
    }

    /// The name of the call that a message with this tag belongs to.
    pub fn call_of(tag: u64) -> Option<&'static str> {
        Self::CALLS.get((tag & Tag::STEP) as usize).map(|(_, name)| *name)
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

/// Where an argument lies among the bits of a call's.
struct Field(Range<u32>);

const OP: Field = Field(0..4);
const ELEMENT: Field = Field(4..8);
const ROOT: Field = Field(8..32);
/// Counts that differ only above these bits show in the lengths of the messages.
const COUNT: Field = Field(32..64);

impl Field {
    fn mask(&self) -> u64 {
        (1 << self.0.len()) - 1
    }
}

impl Call {
    pub fn plain(step: Step) -> Self {
        Self { step, arguments: 0 }
    }

    fn with(self, field: Field, value: usize) -> Self {
        Self { arguments: self.arguments | (value as u64 & field.mask()) << field.0.start, ..self }
    }

    fn get(self, field: Field) -> usize {
        (self.arguments >> field.0.start & field.mask()) as usize
    }

    pub fn at(self, root: usize) -> Self {
        self.with(ROOT, root)
    }

    pub fn on<T: Element>(self) -> Self {
        self.with(ELEMENT, T::TYPE as usize)
    }

    pub fn reducing(self, op: AtomicOp, count: usize) -> Self {
        self.with(OP, op as usize).with(COUNT, count)
    }

    /// Whether another member's call is the same. Only rank 0 knows the argument of forming, which is the group's id.
    #[inline]
    pub fn agree(&mut self, theirs: Self) -> bool {
        if self.step == Step::Members {
            self.arguments = theirs.arguments;
        }
        *self == theirs
    }

    /// The call that a message's sender is making.
    #[inline]
    pub fn of(entry: &Completion) -> Option<Self> {
        Some(Self { step: Step::of(entry)?, arguments: entry.data()? })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Step::*;
        let (op, element) = (AtomicOp::ALL[self.get(OP)], ElementType::ALL.get(self.get(ELEMENT)));
        let (Some(name), Some(element)) = (Step::call_of(self.step as u64), element) else {
            return f.write_str("something unknown");
        };
        f.write_str(name)?;
        match self.step {
            Broadcast | Scatter => write!(f, " from rank {}", self.get(ROOT))?,
            Reduce | Gather => write!(f, " to rank {}", self.get(ROOT))?,
            _ => {}
        }
        match self.step {
            Allreduce | Reduce | ReduceScatter => {
                write!(f, " with {op:?} on {} of {element:?}", self.get(COUNT))
            }
            Alltoall | Gather | Scatter => write!(f, " of {element:?}"),
            _ => Ok(()),
        }
    }
}
