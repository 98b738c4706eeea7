//! Atomics, applied one element at a time: by the initiator if it has the region mapped, or else by the target.

use std::ops::Range;

use selvedge_core::provider::{ElementUpdate, Operands, Span};
use selvedge_core::{AccessFault, AtomicOp, Buffer, ElementType, Memory};

use super::Regions;
use crate::transport::direct::{Action, Direct, Reached, Update};
use crate::util::{OpKey, Word};
use crate::wire::{Frame, RemoteRange, Violation};

pub(crate) const MALFORMED: Violation = "a malformed atomic";

/// One atomic, the same on both sides.
pub(crate) struct AtomicRequest {
    range: RemoteRange,
    action: AtomicOp,
    element: ElementType,
    fetches: bool,
    /// The operands, then any values to compare with.
    body: Operands,
}

impl AtomicRequest {
    #[inline]
    pub fn new(
        range: RemoteRange,
        action: AtomicOp,
        element: ElementType,
        fetches: bool,
        body: Operands,
    ) -> Result<Self, Violation> {
        let copies = 1 + usize::from(action.compares());
        let fits = action.applies_to(element)
            && range.len.is_multiple_of(element.size())
            && body.len() == range.len * copies;
        fits.then_some(Self { range, action, element, fetches, body }).ok_or(MALFORMED)
    }

    pub fn fetches(&self) -> bool {
        self.fetches
    }

    /// The range that it changes, unless it only reads.
    pub fn written(&self) -> Option<RemoteRange> {
        (self.action != AtomicOp::Read).then_some(self.range)
    }

    /// The frame and its body.
    pub fn frame(&self, op: OpKey) -> (Frame, Span<'_>) {
        let Self { range, action, element, fetches, .. } = *self;
        (Frame::Atomic { op: op.word(), range, action, element, fetches }, (&self.body).into())
    }

    #[inline(always)]
    pub fn terms(&self) -> AtomicTerms<'_> {
        let Self { range, action, element, fetches, .. } = *self;
        let (operands, compare) = self.body.split_at(range.len);
        AtomicTerms { range, action, element, fetches, operands, compare }
    }

    /// The target's side. Returns the old values if it fetches, and otherwise none.
    pub fn apply(&self, regions: &Regions) -> Result<Vec<u8>, AccessFault> {
        let ((memory, start), mut old) =
            (regions.open(self.range, self.action.access(self.fetches))?, Vec::new());
        self.terms().apply_at(memory, start, |_, bytes| old.extend_from_slice(bytes))?;
        Ok(old)
    }
}

/// An atomic that has been checked, with its values borrowed.
pub(crate) struct AtomicTerms<'a> {
    pub range: RemoteRange,
    pub action: AtomicOp,
    pub element: ElementType,
    pub fetches: bool,
    pub operands: &'a [u8],
    pub compare: &'a [u8],
}

impl AtomicTerms<'_> {
    /// The initiator's side. `reach` makes the access, and the old values go to `result`.
    #[inline(always)]
    pub fn apply_directly(
        &self,
        result: Option<&mut Buffer>,
        reach: impl FnOnce(Direct<'_>) -> Reached,
    ) -> Reached {
        let (RemoteRange { key, offset, len }, access) =
            (self.range, self.action.access(self.fetches));
        reach(Direct { key, offset, len, access, action: Action::Update(&mut (self, result)) })
    }

    #[inline(always)]
    fn apply_at(
        &self,
        memory: &Memory,
        start: usize,
        fetched: impl FnMut(usize, &[u8]),
    ) -> Result<(), AccessFault> {
        // With a constant size, each element's bytes move as one word.
        match self.element.size() {
            1 => self.apply_to_each::<1>(memory, start, fetched),
            2 => self.apply_to_each::<2>(memory, start, fetched),
            4 => self.apply_to_each::<4>(memory, start, fetched),
            _ => self.apply_to_each::<8>(memory, start, fetched),
        }
    }

    /// A caller's memory may start anywhere, so an aligned offset can still be a misaligned address. Then the first element fails.
    #[inline(always)]
    fn apply_to_each<const SIZE: usize>(
        &self,
        memory: &Memory,
        start: usize,
        mut fetched: impl FnMut(usize, &[u8]),
    ) -> Result<(), AccessFault> {
        let compare = self.compare.as_chunks::<SIZE>().0;
        for (index, operand) in self.operands.as_chunks::<SIZE>().0.iter().enumerate() {
            let (at, compare) = (index * SIZE, compare.get(index).map_or(0, to_bits));
            let bits = memory.update(
                start + at,
                ElementUpdate {
                    op: self.action,
                    element: self.element,
                    operand: to_bits(operand),
                    compare,
                },
            );
            let bytes = bits.ok_or(AccessFault::Range)?.to_ne_bytes();
            if self.fetches {
                fetched(at, &bytes[low_bytes(SIZE)]);
            }
        }
        Ok(())
    }
}

impl Update for (&AtomicTerms<'_>, Option<&mut Buffer>) {
    fn apply(&mut self, memory: &Memory, start: usize) -> bool {
        let (terms, result) = self;
        terms
            .apply_at(memory, start, |at, old| {
                result.iter_mut().for_each(|result| result.write_at(at, old.into()))
            })
            .is_ok()
    }
}

/// With the old value.
impl Update for (&ElementUpdate, &mut Option<u64>) {
    fn apply(&mut self, memory: &Memory, start: usize) -> bool {
        *self.1 = memory.update(start, *self.0);
        self.1.is_some()
    }
}

/// An element's bytes, in native order, as the low bits of a word.
#[inline(always)]
fn to_bits<const SIZE: usize>(bytes: &[u8; SIZE]) -> u64 {
    let mut word = [0; 8];
    word[low_bytes(SIZE)].copy_from_slice(bytes);
    u64::from_ne_bytes(word)
}

#[inline(always)]
fn low_bytes(size: usize) -> Range<usize> {
    if cfg!(target_endian = "little") { 0..size } else { 8 - size..8 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(offset: u64, len: usize, body: &[u8]) -> Result<AtomicRequest, Violation> {
        let range = RemoteRange { key: 7, offset, len };
        AtomicRequest::new(range, AtomicOp::Sum, ElementType::U32, true, body.into())
    }

    #[test]
    fn each_element_is_updated_and_its_old_value_fetched() {
        let (regions, _) = Regions::with_one(7, 16);
        let operands = [3u32.to_ne_bytes(), 5u32.to_ne_bytes()].concat();
        let request = sum(4, 8, &operands).unwrap();
        assert_eq!(request.apply(&regions), Ok(vec![0; 8]));
        assert_eq!(request.apply(&regions), Ok(operands));
        assert_eq!(sum(2, 4, &[0; 4]).unwrap().apply(&regions), Err(AccessFault::Range));
    }

    #[test]
    fn a_body_must_be_whole_elements_that_fill_the_range() {
        assert!(sum(0, 6, &[0; 6]).is_err() && sum(0, 8, &[0; 4]).is_err());
        assert!(sum(0, 4, &[0; 8]).is_err());
    }
}
