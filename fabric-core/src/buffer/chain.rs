//! Buffers that are not one slice: several posted as one, and memory that peers may change.

use std::sync::OnceLock;
use std::{mem, ptr};

use super::{Buffer, Owner};
use crate::Memory;
use crate::provider::Span;

pub(super) struct Chain {
    parts: Vec<Buffer>,
    /// Where each part ends in the whole.
    ends: Vec<usize>,
    /// Made when the chain is read as one slice.
    flat: OnceLock<Vec<u8>>,
}

pub(super) struct Racing {
    /// Reached only as a span.
    bytes: Buffer,
    flat: OnceLock<Vec<u8>>,
    _memory: Memory,
}

impl Racing {
    pub fn new(bytes: Buffer, memory: Memory) -> Self {
        Self { bytes, flat: OnceLock::new(), _memory: memory }
    }
}

impl Buffer {
    /// Joins the selected ranges of `parts`, without copying. A send gathers them, and a receive
    /// scatters over them. Reading the chain as one slice makes a copy.
    pub fn chain(parts: impl IntoIterator<Item = Buffer>) -> Self {
        let parts: Vec<_> = parts.into_iter().collect();
        let mut total = 0;
        let mut end_of = |part: &Buffer| {
            total += part.len();
            total
        };
        let ends = parts.iter().map(&mut end_of).collect();
        let writable = parts.iter().all(Buffer::is_writable);
        let chain = Chain { parts, ends, flat: OnceLock::new() };
        Self::over(ptr::null_mut(), total, writable, Owner::Chain(Box::new(chain)))
    }

    /// The buffers that a chain was made of. Any other buffer is its own only part.
    pub fn into_parts(mut self) -> Vec<Buffer> {
        match &mut self.0.owner {
            Owner::Chain(chain) => mem::take(&mut chain.parts),
            _ => vec![self],
        }
    }

    /// Whether it is one slice, as everything is but a chain and a view of a [`Memory`].
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        !self.0.start.is_null()
    }

    #[cold]
    pub(super) fn chain_span_at(&self, position: usize) -> Span<'_> {
        let chain = match &self.0.owner {
            Owner::Chain(chain) => chain,
            Owner::Racing(racing) => return racing.bytes.span_at(position),
            _ => return Span::EMPTY,
        };
        let index = chain.ends.partition_point(|end| *end <= position);
        let part = &chain.parts[index];
        part.span_at(part.len() - (chain.ends[index] - position))
    }

    /// The selected range, in one run.
    #[cold]
    pub(super) fn flat_copy(&self) -> &[u8] {
        let whole = match &self.0.owner {
            Owner::Chain(chain) => {
                chain.flat.get_or_init(|| chain.parts.iter().flat_map(Buffer::gather).collect())
            }
            Owner::Racing(racing) => racing.flat.get_or_init(|| racing.bytes.gather()),
            _ => return &[],
        };
        &whole[self.0.offset..][..self.0.len]
    }

    #[cold]
    pub(super) fn forget_flat_copy(&mut self) {
        if let Owner::Racing(racing) = &mut self.0.owner {
            racing.flat.take();
        } else if let Owner::Chain(chain) = &mut self.0.owner {
            chain.flat.take();
            chain
                .parts
                .iter_mut()
                .filter(|part| !part.is_contiguous())
                .for_each(Self::forget_flat_copy);
        }
    }
}
