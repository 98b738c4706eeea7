//! Atomics: which there are, and posting them.

use selvedge::{Atomic, AtomicOp, Buffer, ElementType, Limits};

use super::{Call, Endpoint, Target};
use crate::abi::{AtomicAttr, Datatype, Flags, Operation};
use crate::code::{Code, Result, require};

/// libfabric's three families of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtomicKind {
    Plain,
    Fetch,
    Compare,
}

/// An operation on a type, known to be supported.
#[derive(Clone, Copy)]
pub struct Update {
    op: AtomicOp,
    element: ElementType,
}

fn element_of(datatype: Datatype) -> Option<ElementType> {
    Some(match datatype {
        Datatype::INT8 => ElementType::I8,
        Datatype::UINT8 => ElementType::U8,
        Datatype::INT16 => ElementType::I16,
        Datatype::UINT16 => ElementType::U16,
        Datatype::INT32 => ElementType::I32,
        Datatype::UINT32 => ElementType::U32,
        Datatype::INT64 => ElementType::I64,
        Datatype::UINT64 => ElementType::U64,
        Datatype::FLOAT => ElementType::F32,
        Datatype::DOUBLE => ElementType::F64,
        _ => return None,
    })
}

fn op_of(operation: Operation) -> Option<AtomicOp> {
    Some(match operation {
        Operation::MIN => AtomicOp::Min,
        Operation::MAX => AtomicOp::Max,
        Operation::SUM => AtomicOp::Sum,
        Operation::DIFF => AtomicOp::Diff,
        Operation::PROD => AtomicOp::Prod,
        Operation::LOR => AtomicOp::LogicalOr,
        Operation::LAND => AtomicOp::LogicalAnd,
        Operation::LXOR => AtomicOp::LogicalXor,
        Operation::BOR => AtomicOp::BitOr,
        Operation::BAND => AtomicOp::BitAnd,
        Operation::BXOR => AtomicOp::BitXor,
        Operation::ATOMIC_READ => AtomicOp::Read,
        Operation::ATOMIC_WRITE => AtomicOp::Write,
        Operation::CSWAP => AtomicOp::SwapIfEq,
        Operation::CSWAP_NE => AtomicOp::SwapIfNe,
        Operation::CSWAP_LE => AtomicOp::SwapIfLe,
        Operation::CSWAP_LT => AtomicOp::SwapIfLt,
        Operation::CSWAP_GE => AtomicOp::SwapIfGe,
        Operation::CSWAP_GT => AtomicOp::SwapIfGt,
        Operation::MSWAP => AtomicOp::MaskedSwap,
        _ => return None,
    })
}

impl AtomicKind {
    /// The family that the flags of `fi_query_atomic` name.
    pub fn of(flags: Flags) -> Result<Self> {
        match flags {
            Flags::FETCH_ATOMIC => Ok(Self::Fetch),
            Flags::COMPARE_ATOMIC => Ok(Self::Compare),
            Flags::TAGGED => Err(Code::EOPNOTSUPP),
            _ if flags.is_empty() => Ok(Self::Plain),
            _ => Err(Code::EBADFLAGS),
        }
    }
}

impl Update {
    pub fn new(kind: AtomicKind, datatype: Datatype, operation: Operation) -> Result<Self> {
        let (op, element) = op_of(operation).zip(element_of(datatype)).ok_or(Code::EOPNOTSUPP)?;
        let is_valid = op.applies_to(element)
            && op.compares() == (kind == AtomicKind::Compare)
            && (op != AtomicOp::Read || kind == AtomicKind::Fetch);
        if is_valid { Ok(Self { op, element }) } else { Err(Code::EOPNOTSUPP) }
    }

    pub fn element_size(self) -> usize {
        self.element.size()
    }

    /// Whether the caller's operands mean anything. If not, they may be null.
    pub fn has_operands(self) -> bool {
        self.op != AtomicOp::Read
    }

    pub fn limits(self, limits: &Limits) -> Result<AtomicAttr> {
        let (size, count) = (self.element_size(), limits.max_atomic / self.element_size());
        if count == 0 { Err(Code::EOPNOTSUPP) } else { Ok(AtomicAttr { count, size }) }
    }
}

impl Endpoint {
    /// The most elements in one such atomic.
    pub fn atomic_count(&self, update: Update) -> Result<usize> {
        Ok(update.limits(&self.limits)?.count)
    }

    /// `operands` is `None` only for a read, and then `result` is not.
    pub fn atomic(
        &self,
        update: Update,
        [operands, compare, result]: [Option<Buffer>; 3],
        to: Target,
        call: Call,
    ) -> Result<()> {
        let (inner, post, flags) = self.outgoing(to.peer, call)?;
        require(
            !flags.contains(Flags::REMOTE_CQ_DATA),
            Code::EBADFLAGS,
            "atomics carry no CQ data",
        )?;
        let len = operands.as_ref().or(result.as_ref()).map_or(0, Buffer::len);
        let fits = len <= self.limits.max_atomic
            && compare.as_ref().is_none_or(|values| values.len() <= self.limits.max_atomic);
        require(fits, Code::EMSGSIZE, "the atomic has more elements than fi_query_atomic allows")?;
        let mut atomic = Atomic::new::<u8>(update.op, &[], self.remote(to));
        atomic.operands = operands.map_or_else(|| vec![0; len], Buffer::into_vec).into();
        atomic.compare = compare.map(|values| (update.element, values.into_vec().into()));
        (atomic.element, atomic.result, atomic.post) = (update.element, result, post);
        self.posted(inner.atomic(atomic))
    }
}
