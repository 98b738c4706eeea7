use zerocopy::IntoBytes;

use crate::message::post_builders;
use crate::{Access, Buffer, Error, Post, Remote, Result};

/// What an atomic does to each element. The meanings are libfabric's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Keeps the smaller.
    Min,
    /// Keeps the larger.
    Max,
    /// Adds the operand; integers wrap.
    Sum,
    /// Subtracts the operand; integers wrap.
    Diff,
    /// Multiplies; integers wrap.
    Prod,
    /// 1 if either is not zero, else 0.
    LogicalOr,
    /// 1 if neither is zero, else 0.
    LogicalAnd,
    /// 1 if exactly one is zero, else 0.
    LogicalXor,
    /// Bitwise or. Integers only.
    BitOr,
    /// Bitwise and. Integers only.
    BitAnd,
    /// Bitwise exclusive or. Integers only.
    BitXor,
    /// Changes nothing; only the number of operands matters.
    Read,
    /// Stores the operand.
    Write,
    /// Stores the operand if `compare == element`.
    SwapIfEq,
    /// Stores the operand if `compare != element`.
    SwapIfNe,
    /// Stores the operand if `compare <= element`.
    SwapIfLe,
    /// Stores the operand if `compare < element`.
    SwapIfLt,
    /// Stores the operand if `compare >= element`.
    SwapIfGe,
    /// Stores the operand if `compare > element`.
    SwapIfGt,
    /// Stores the operand's bits where `compare` has ones. Integers only.
    MaskedSwap,
}

impl AtomicOp {
    /// Every operation. A later release may add to the end.
    pub const ALL: &[Self] = {
        use AtomicOp::*;
        &[
            Min, Max, Sum, Diff, Prod, LogicalOr, LogicalAnd, LogicalXor, BitOr, BitAnd, BitXor,
            Read, Write, SwapIfEq, SwapIfNe, SwapIfLe, SwapIfLt, SwapIfGe, SwapIfGt, MaskedSwap,
        ]
    };

    /// Whether it needs values to compare with.
    #[inline]
    pub fn compares(self) -> bool {
        (Self::SwapIfEq as u8..=Self::MaskedSwap as u8).contains(&(self as u8))
    }

    /// Whether it is defined for this type.
    #[inline]
    pub fn applies_to(self, element: ElementType) -> bool {
        let bitwise = matches!(self, Self::BitOr | Self::BitAnd | Self::BitXor | Self::MaskedSwap);
        !(bitwise && matches!(element, ElementType::F32 | ElementType::F64))
    }

    /// The rights that it needs, given whether it returns the old values.
    #[doc(hidden)]
    #[inline]
    pub fn access(self, fetches: bool) -> Access {
        match (self, fetches) {
            (Self::Read, _) => Access::READ,
            (_, true) => Access::READ | Access::WRITE,
            (_, false) => Access::WRITE,
        }
    }

    /// The value that an element holds afterwards.
    #[inline]
    pub fn apply<T: Element>(self, element: T, operand: T, compare: T) -> T {
        let swap_if = |condition| if condition { operand } else { element };
        let (is_set, operand_set) = (element != T::truth(false), operand != T::truth(false));
        let (bits, operand_bits, mask) = (element.bits(), operand.bits(), compare.bits());
        match self {
            Self::Min => swap_if(operand < element),
            Self::Max => swap_if(operand > element),
            Self::Sum => element.sum(operand),
            Self::Diff => element.diff(operand),
            Self::Prod => element.prod(operand),
            Self::LogicalOr => T::truth(is_set || operand_set),
            Self::LogicalAnd => T::truth(is_set && operand_set),
            Self::LogicalXor => T::truth(is_set != operand_set),
            Self::BitOr => T::with_bits(bits | operand_bits),
            Self::BitAnd => T::with_bits(bits & operand_bits),
            Self::BitXor => T::with_bits(bits ^ operand_bits),
            Self::Read => element,
            Self::Write => operand,
            Self::SwapIfEq => swap_if(compare == element),
            Self::SwapIfNe => swap_if(compare != element),
            Self::SwapIfLe => swap_if(compare <= element),
            Self::SwapIfLt => swap_if(compare < element),
            Self::SwapIfGe => swap_if(compare >= element),
            Self::SwapIfGt => swap_if(compare > element),
            Self::MaskedSwap => T::with_bits(operand_bits & mask | bits & !mask),
        }
    }
}

pub(crate) mod sealed {
    #[doc(hidden)]
    pub trait Arithmetic: Copy + PartialOrd + Send + Sync + 'static {
        fn bytes_of(values: &[Self]) -> &[u8];
        fn bytes_of_mut(values: &mut [Self]) -> &mut [u8];
        fn sum(self, other: Self) -> Self;
        fn diff(self, other: Self) -> Self;
        fn prod(self, other: Self) -> Self;
        fn truth(value: bool) -> Self;
        fn bits(self) -> u64;
        fn with_bits(bits: u64) -> Self;
    }
}

/// A number that atomics work on.
pub trait Element: sealed::Arithmetic {
    /// Its name at run time.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($name:ident: $number:ident as $bits:ident, $sum:expr, $diff:expr, $prod:expr;)*) => {
        /// The type of an atomic's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($number), "`.")] $name,)*
        }

        impl ElementType {
            /// Every type. A later release may add to the end.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The bytes in one element, which is also its alignment.
            #[inline]
            pub fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$number>(),)* }
            }

            /// [`AtomicOp::apply`] on the bits of elements of this type.
            #[inline]
            pub(crate) fn apply(self, op: AtomicOp, bits: [u64; 3]) -> u64 {
                use sealed::Arithmetic;
                match self {
                    $(Self::$name => {
                        let [element, operand, compare] = bits.map($number::with_bits);
                        op.apply(element, operand, compare).bits()
                    })*
                }
            }
        }

        $(impl Element for $number {
            const TYPE: ElementType = ElementType::$name;
        }

        impl sealed::Arithmetic for $number {
            fn bytes_of(values: &[Self]) -> &[u8] { values.as_bytes() }
            fn bytes_of_mut(values: &mut [Self]) -> &mut [u8] { values.as_mut_bytes() }
            fn sum(self, other: Self) -> Self { $sum(self, other) }
            fn diff(self, other: Self) -> Self { $diff(self, other) }
            fn prod(self, other: Self) -> Self { $prod(self, other) }
            fn truth(value: bool) -> Self { u8::from(value) as Self }
            fn bits(self) -> u64 { $bits::from_ne_bytes(self.to_ne_bytes()).into() }
            fn with_bits(bits: u64) -> Self { Self::from_ne_bytes((bits as $bits).to_ne_bytes()) }
        })*
    };
}

elements! {
    I8: i8 as u8, i8::wrapping_add, i8::wrapping_sub, i8::wrapping_mul;
    U8: u8 as u8, u8::wrapping_add, u8::wrapping_sub, u8::wrapping_mul;
    I16: i16 as u16, i16::wrapping_add, i16::wrapping_sub, i16::wrapping_mul;
    U16: u16 as u16, u16::wrapping_add, u16::wrapping_sub, u16::wrapping_mul;
    I32: i32 as u32, i32::wrapping_add, i32::wrapping_sub, i32::wrapping_mul;
    U32: u32 as u32, u32::wrapping_add, u32::wrapping_sub, u32::wrapping_mul;
    I64: i64 as u64, i64::wrapping_add, i64::wrapping_sub, i64::wrapping_mul;
    U64: u64 as u64, u64::wrapping_add, u64::wrapping_sub, u64::wrapping_mul;
    F32: f32 as u32, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul;
    F64: f64 as u64, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul;
}

/// An atomic on one element. Its values are in the low bits.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ElementUpdate {
    pub op: AtomicOp,
    pub element: ElementType,
    pub operand: u64,
    pub compare: u64,
}

impl ElementUpdate {
    #[inline]
    pub(crate) fn new<T: Element>(op: AtomicOp, operand: T, compare: T) -> Self {
        Self { op, element: T::TYPE, operand: operand.bits(), compare: compare.bits() }
    }
}

/// An atomic's values. One word and another to compare with need no allocation.
pub type Operands = smallvec::SmallVec<[u8; 16]>;

/// An atomic update of an array in a peer's region. Each element is atomic; the array is not.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Atomic {
    #[doc(hidden)]
    pub op: AtomicOp,
    #[doc(hidden)]
    pub element: ElementType,
    #[doc(hidden)]
    pub operands: Operands,
    #[doc(hidden)]
    pub compare: Option<(ElementType, Operands)>,
    #[doc(hidden)]
    pub result: Option<Buffer>,
    #[doc(hidden)]
    pub remote: Remote,
    #[doc(hidden)]
    pub post: Post,
}

impl Atomic {
    /// Applies `op` to one element for each operand, starting at `remote`.
    pub fn new<T: Element>(op: AtomicOp, operands: &[T], remote: Remote) -> Self {
        let (operands, post) = (Operands::from_slice(T::bytes_of(operands)), Post::default());
        Self { op, element: T::TYPE, operands, compare: None, result: None, remote, post }
    }

    /// Gives a swap its values to compare with, one for each operand.
    pub fn compare<T: Element>(self, values: &[T]) -> Self {
        Self { compare: Some((T::TYPE, Operands::from_slice(T::bytes_of(values)))), ..self }
    }

    /// Returns the old values in `result`, in native byte order.
    pub fn fetch(self, result: impl Into<Buffer>) -> Self {
        Self { result: Some(result.into()), ..self }
    }

    post_builders!();

    /// Checks that its parts agree with each other.
    #[doc(hidden)]
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        let (op, element, len) = (self.op, self.element, self.operands.len());
        let compared = self.compare.as_ref().map(|(element, values)| (*element, values.len()));
        let below_size = element.size() - 1;
        let fault = if !op.applies_to(element) {
            "is defined for integers only"
        } else if len & below_size != 0 {
            "needs whole operands"
        } else if self.remote.offset as usize & below_size != 0 {
            "needs an offset that is a multiple of the element's size"
        } else if op.compares() && compared != Some((element, len)) {
            "needs a value of the same type to compare with for each operand"
        } else if !op.compares() && compared.is_some() {
            "takes no values to compare with"
        } else if op == AtomicOp::Read && self.result.is_none() {
            "needs a buffer to fetch into"
        } else if self.result.as_ref().is_some_and(|result| result.len() < len) {
            "needs a result buffer as long as its operands"
        } else {
            return Ok(());
        };
        Err(self.refuse(fault))
    }

    #[cold]
    fn refuse(&self, fault: &str) -> Error {
        Error::invalid(format!("atomic {:?} on {:?} {fault}", self.op, self.element))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wire names each by its place.
    #[test]
    fn the_lists_are_in_order() {
        assert!(AtomicOp::ALL.iter().map(|op| *op as u8).eq(0..=AtomicOp::MaskedSwap as u8));
        assert!(
            ElementType::ALL.iter().map(|element| *element as u8).eq(0..=ElementType::F64 as u8)
        );
    }
}
