//! Buffers that are ranges of another.

use std::mem;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use super::{Buffer, Owner, resolve};
use crate::Result;

/// `whole` is contiguous and holds the range. A writable view must be the only one of its range.
fn view(whole: &Arc<Buffer>, start: usize, len: usize, writable: bool) -> Buffer {
    let base = whole.0.start.wrapping_add(start);
    Buffer::over(base, len, writable, Owner::View(whole.clone()))
}

/// One buffer that many sends can use at once. Clones share it.
#[derive(Clone, Debug)]
pub struct SharedBuffer(Arc<Buffer>);

impl SharedBuffer {
    /// Shares the selected range of `buffer`. A chain is copied into one run first.
    pub fn new(buffer: impl Into<Buffer>) -> Self {
        let mut buffer = buffer.into();
        if !buffer.is_contiguous() {
            buffer.make_private();
        }
        Self(Arc::new(buffer))
    }

    /// A read-only buffer of all the bytes. One that a completion gave back can be sent again.
    pub fn view(&self) -> Buffer {
        view(&self.0, 0, self.0.len(), false)
    }

    /// A read-only buffer of a range of the bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Buffer> {
        let (start, len) = resolve(range, self.0.len())?;
        Ok(view(&self.0, start, len, false))
    }

    /// The buffer itself, once no view or clone is left.
    pub fn into_inner(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Buffer {
    /// The buffer that this piece of a multi-receive, or this view, was cut from, provided that
    /// no other is left. Any other buffer is already whole.
    pub fn into_whole(mut self) -> Result<Buffer, Buffer> {
        match mem::replace(&mut self.0.owner, Owner::Raw) {
            Owner::View(whole) => Arc::try_unwrap(whole).map_err(|whole| {
                self.0.owner = Owner::View(whole);
                self
            }),
            owner => {
                self.0.owner = owner;
                Ok(self)
            }
        }
    }
}

/// Cuts a buffer into separate writable pieces, front to back, for a multi-receive.
#[derive(Debug)]
pub struct Carver {
    whole: Arc<Buffer>,
    used: usize,
}

impl Carver {
    /// Starts on `buffer`. A chain or a read-only buffer is first replaced by a private copy.
    pub fn new(mut buffer: Buffer) -> Self {
        if !buffer.is_contiguous() || !buffer.is_writable() {
            buffer.make_private();
        }
        Self { whole: Arc::new(buffer), used: 0 }
    }

    /// The bytes not yet cut.
    pub fn remaining(&self) -> usize {
        self.whole.len() - self.used
    }

    /// Cuts up to `len` bytes. An empty piece uses one byte, so that the pieces are bounded.
    pub fn cut(&mut self, len: usize) -> Buffer {
        let piece = view(&self.whole, self.used, len.min(self.remaining()), true);
        self.used += len.max(1).min(self.remaining());
        piece
    }

    /// The whole buffer if no piece is left, or else the part not yet cut.
    pub fn finish(mut self) -> Buffer {
        let rest = self.cut(usize::MAX);
        drop(self);
        rest.into_whole().unwrap_or_else(|rest| rest)
    }
}
