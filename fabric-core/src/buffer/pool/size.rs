//! How lengths are rounded.

pub(super) const LINE: usize = 64;
pub(super) const PAGE: usize = 4096;
/// Up to this size, the pool's own work would show beside the copy of a message.
const LARGEST_CLASS: usize = 256 << 10;
pub(super) const CLASSES: usize = LARGEST_CLASS.ilog2() as usize + 1;

/// The logarithm of the size that a shelf would give. There is no shelf from [`CLASSES`] on.
#[inline(always)]
pub(super) fn class_of(len: usize) -> usize {
    (len.saturating_sub(1) | (LINE - 1)).ilog2() as usize + 1
}

pub(super) fn class_size(len: usize) -> Option<usize> {
    (len <= LARGEST_CLASS).then(|| 1 << class_of(len))
}

pub(super) fn alignment(size: usize) -> usize {
    if size < PAGE { LINE } else { PAGE }
}

/// The least that holds `len` bytes, which are at most `isize::MAX`.
pub(super) fn tight_size(len: usize) -> usize {
    len.max(1).next_multiple_of(alignment(len))
}
