//! The owned handle to bytes that operations take and give back.
#![allow(unsafe_code)]

mod chain;
mod pool;
#[allow(missing_debug_implementations)]
mod registrations;
mod spare;
mod view;

use std::mem::{self, ManuallyDrop};
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::sync::Arc;
use std::{fmt, ptr, slice};

use chain::{Chain, Racing};
pub use pool::{Arena, Chunk, HeapArena, Pool, Site};
use registrations::Registrations;
pub use view::{Carver, SharedBuffer};

use crate::provider::Span;
use crate::{Error, Memory, Result};

/// Bytes that an operation can own: from a [pool](crate::Domain::alloc), a `Vec<u8>`, a
/// [`SharedBuffer`], a [chain](Self::chain) of others, a [view](Memory::view) of a region, or [raw memory](Self::from_raw).
///
/// A buffer has a selected range, at first all of it. That range is what it dereferences to, and
/// what a post sends or fills. Changing a shared view, or a chain as one slice, first turns it
/// into a private copy.
///
/// A forked child lacks the pool's pages, so whoever forks must see that it only drops pool buffers.
pub struct Buffer(ManuallyDrop<Box<Header>>);

// In this order, what a message needs is mostly on one cache line.
#[repr(C)]
struct Header {
    /// Of the selected range. Null if the bytes are not one slice: for a chain, and for memory that peers may change.
    start: *mut u8,
    len: usize,
    fill: Fill,
    offset: usize,
    capacity: usize,
    owner: Owner,
}

impl Header {
    /// The start of all its bytes, which must be one slice.
    #[inline(always)]
    fn base(&self) -> *mut u8 {
        self.start.wrapping_sub(self.offset)
    }

    #[inline]
    fn select(&mut self, (offset, len): (usize, usize)) {
        if !self.start.is_null() {
            self.start = self.base().wrapping_add(offset);
        }
        (self.offset, self.len) = (offset, len);
    }
}

/// How a receive can write to a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fill {
    Never,
    InParts,
    InOneRun,
}

enum Owner {
    // The registrations are first, so that a device forgets the bytes before they are freed.
    Heap(Registrations, Vec<u8>),
    Pool(pool::Lease),
    View(Arc<Buffer>),
    Chain(Box<Chain>),
    Racing(Box<Racing>),
    Foreign(Registrations, #[expect(dead_code)] Arc<dyn Send + Sync>),
    Raw,
}

// SAFETY: `start` points into what `owner` keeps alive, which any thread may use.
unsafe impl Send for Header {}
// SAFETY: a shared header only ever reads its bytes.
unsafe impl Sync for Header {}

impl Buffer {
    #[inline(never)]
    fn over(base: *mut u8, capacity: usize, writable: bool, owner: Owner) -> Self {
        let fill = match (writable, base.is_null()) {
            (false, _) => Fill::Never,
            (true, true) => Fill::InParts,
            (true, false) => Fill::InOneRun,
        };
        Self::of(Box::new(Header { start: base, offset: 0, len: capacity, capacity, fill, owner }))
    }

    #[inline]
    fn of(header: Box<Header>) -> Self {
        Self(ManuallyDrop::new(header))
    }

    /// `len` zeroed bytes on the heap.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// A read-only buffer of the bytes that `owner` holds, such as a `String` or a mapped file.
    /// Nothing is copied, and `owner` is dropped with the buffer.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        let bytes = (*owner).as_ref();
        Self::over(
            bytes.as_ptr().cast_mut(),
            bytes.len(),
            false,
            Owner::Foreign(Registrations::default(), owner),
        )
    }

    /// Memory that the caller owns.
    ///
    /// # Safety
    /// The `len` bytes at `start` are initialised, and stay valid until the buffer is dropped;
    /// they are writable if anything is to be written. While an operation holds the buffer, no
    /// Rust reference to them is in use, except shared ones during a send. Posted raw buffers may
    /// overlap. While the buffer is borrowed as a slice, the rules for that slice hold.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let base = if len == 0 { ptr::dangling_mut() } else { start };
        let Some(mut header) = spare::take() else {
            return Self::over(base, len, true, Owner::Raw);
        };
        (header.start, header.offset, header.len, header.capacity, header.fill) =
            (base, 0, len, len, Fill::InOneRun);
        Self::of(header)
    }

    /// Bytes of `memory`, which are never lent as a slice.
    ///
    /// # Safety
    /// The `len` bytes at `start` are that memory's.
    pub(crate) unsafe fn racing(start: *mut u8, len: usize, memory: Memory) -> Self {
        let bytes =
            Self::over(if len == 0 { ptr::dangling_mut() } else { start }, len, true, Owner::Raw);
        Self::over(ptr::null_mut(), len, true, Owner::Racing(Box::new(Racing::new(bytes, memory))))
    }

    /// The length of the selected range.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the selected range is empty.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The length of the whole buffer.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Whether a receive can fill it. Shared views can only be sent.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.0.fill != Fill::Never
    }

    /// Selects a range of the whole buffer; `..` selects all of it again.
    #[inline]
    pub fn select(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = resolve(range, self.0.capacity)?;
        self.0.select(range);
        Ok(())
    }

    /// Shortens the selected range to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.0.len.min(len);
    }

    /// The selected bytes as a `Vec`. One that was made from a `Vec` keeps its allocation.
    pub fn into_vec(mut self) -> Vec<u8> {
        let (offset, len) = (self.0.offset, self.0.len);
        let Owner::Heap(registrations, bytes) = &mut self.0.owner else { return self.gather() };
        drop(mem::take(registrations));
        let mut bytes = mem::take(bytes);
        bytes.truncate(offset + len);
        bytes.drain(..offset);
        bytes
    }

    /// A copy of the selected bytes, as they are now.
    #[doc(hidden)]
    pub fn gather(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        while bytes.len() < self.len() {
            self.span_at(bytes.len()).append_to(&mut bytes);
        }
        bytes
    }

    #[cold]
    fn make_private(&mut self) {
        let Header { offset, len, capacity, .. } = **self.0;
        self.0.select((0, capacity));
        *self = self.gather().into();
        self.0.select((offset, len));
    }
}

/// How providers reach the bytes. Offsets count from the start of the selected range.
impl Buffer {
    /// The contiguous bytes from `offset` on: all that are left, unless it is a chain.
    #[inline]
    pub fn span_at(&self, offset: usize) -> Span<'_> {
        let header = &**self.0;
        let left = header.len.saturating_sub(offset);
        if left == 0 {
            return Span::EMPTY;
        }
        if header.start.is_null() {
            return self.chain_span_at(header.offset + offset).take(left);
        }
        // SAFETY: the selected range lies in memory that the owner keeps alive.
        unsafe { Span::from_raw(header.start.add(offset), left) }
    }

    /// Like [`span_at`](Self::span_at), for writing. It is empty if the buffer is not writable.
    #[inline]
    pub fn room_at(&mut self, offset: usize) -> *mut [u8] {
        if self.0.start.is_null() {
            self.forget_flat_copy();
        }
        let span = if self.is_writable() { self.span_at(offset) } else { Span::EMPTY };
        ptr::slice_from_raw_parts_mut(span.as_ptr().cast_mut(), span.len())
    }

    /// All the bytes, unless it is a chain.
    #[inline(always)]
    #[doc(hidden)]
    pub fn span(&self) -> Option<Span<'_>> {
        let Header { start, len, .. } = **self.0;
        // SAFETY: the selected range lies in memory that the owner keeps alive.
        (!start.is_null()).then(|| unsafe { Span::from_raw(start, len) })
    }

    /// Copies `bytes` to the start if they fit, and it is writable and no chain. Returns whether it did.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_write(&mut self, bytes: Span<'_>) -> bool {
        let Header { start, len, fill, .. } = **self.0;
        let fits = fill == Fill::InOneRun && bytes.len() <= len;
        if fits {
            // SAFETY: that many bytes are this buffer's writable memory.
            unsafe { bytes.copy_to_raw(start) };
        }
        fits
    }

    /// Copies as much of `bytes` as fits to `offset`.
    #[inline]
    pub fn write_at(&mut self, mut offset: usize, mut bytes: Span<'_>) {
        while !bytes.is_empty() {
            let room = self.room_at(offset);
            let len = room.len().min(bytes.len());
            if len == 0 {
                return;
            }
            // SAFETY: `room` is this buffer's writable memory, which is its alone if it is one slice.
            unsafe {
                if self.is_contiguous() {
                    bytes.take(len).copy_to_raw(room.cast())
                } else {
                    bytes.take(len).store_at(room.cast())
                }
            };
            (offset, bytes) = (offset + len, bytes.skip(len));
        }
    }
}

/// The start and length of `range` within `len` bytes.
#[inline]
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<(usize, usize)> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::invalid(format!("{start}..{end} is no range of a {len}-byte buffer")));
    }
    Ok((start, end - start))
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        let Header { start, len, .. } = **self.0;
        if start.is_null() {
            return self.flat_copy();
        }
        // SAFETY: the range is initialised and alive, and writing it needs `&mut self`.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.0.fill != Fill::InOneRun {
            self.make_private();
        }
        // SAFETY: a writable buffer is the only handle to its range.
        unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::over(
            bytes.as_mut_ptr(),
            bytes.len(),
            true,
            Owner::Heap(Registrations::default(), bytes),
        )
    }
}

/// Copies the bytes to the heap.
impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

/// Copies the bytes to the heap.
impl<const N: usize> From<&[u8; N]> for Buffer {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.to_vec().into()
    }
}

/// Read-only, with no copy.
#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::from_owner(bytes)
    }
}

/// The selected range, with no copy. A pool buffer goes back when the last clone is dropped.
#[cfg(feature = "bytes")]
impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Drop for Buffer {
    // Short, so that whatever holds a buffer can stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the header is not used again.
        pool::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Header { offset, len, capacity, .. } = **self.0;
        write!(f, "Buffer({offset}..{} of {capacity})", offset + len)
    }
}
