//! Memory that peers may change at any time, and so is never lent out as a slice.
#![allow(unsafe_code)]

mod pages;
mod region;

use std::ops::{Range, RangeBounds};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

pub use pages::Hold;
use pages::Pages;
pub use region::Region;

use crate::buffer::resolve;
use crate::provider::{ElementUpdate, Mapping, Origin, OsContext, Span};
use crate::sys::HeapPages;
use crate::sys::racing::{self, Width};
use crate::{AtomicOp, Buffer, Element, Error, Result};

/// Bytes that can be [registered](crate::Domain::register).
///
/// Clones share the pages. Copies and atomics of any sizes may race. A copy then sees each byte as it
/// was before a write or after it; a completion, a counter or an atomic tells when all are whole.
#[derive(Clone)]
pub struct Memory {
    /// Exposed, since a caller's memory may be named by address alone.
    start: usize,
    /// `None` if the caller owns the bytes.
    pages: Option<Arc<Pages>>,
    len: usize,
    origin: Origin,
}

impl Memory {
    /// Allocates `len` zeroed bytes, in whole pages. Once they are registered, peers on shm map them.
    pub fn new(len: usize) -> Result<Self> {
        // The kernel would promise a memfd any length, but refuses this for one that it could never provide.
        let private = Mapping::anonymous(len)?;
        match HeapPages::new(len) {
            Some(shared) => Ok(Self::of(
                shared.mapping.as_ptr(),
                len,
                Pages::Shared(shared, Default::default()),
            )),
            None => Self::over(private, len),
        }
    }

    /// Takes over the selected range of a pool buffer or a `Vec`, with no copy. A chain or a read-only buffer is copied.
    pub fn from_buffer(buffer: impl Into<Buffer>) -> Self {
        let mut buffer = buffer.into();
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        Self::of(start, len, Pages::Buffer(buffer))
    }

    /// The buffer that it was [made from](Self::from_buffer), once no clone, region or [view](Self::view) is left.
    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        match self.pages.take().map(Arc::try_unwrap) {
            Some(Ok(Pages::Buffer(buffer))) => Ok(buffer),
            other => Err(Self {
                pages: other.map(|pages| pages.map_or_else(|shared| shared, Arc::new)),
                ..self
            }),
        }
    }

    fn of(start: *mut u8, len: usize, pages: Pages) -> Self {
        Self {
            start: start.expose_provenance(),
            pages: Some(Arc::new(pages)),
            len,
            origin: Origin::current(),
        }
    }

    /// A range as a buffer, so that a post sends from this memory or fills it, with no copy by hand.
    ///
    /// Read the bytes through this memory. The buffer's own slice is a copy, made at its first use since the
    /// buffer was last filled, and changing that slice parts the buffer from this memory.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Buffer> {
        let (offset, len) = resolve(range, self.len)?;
        let start = self.locate(offset, len)?;
        // SAFETY: the range stays mapped for as long as the clone lives, and no reference to it exists.
        Ok(unsafe { Buffer::racing(start, len, self.clone()) })
    }

    /// The file that local peers may map it from, and its offset there.
    #[doc(hidden)]
    pub fn shared_place(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.pages.as_ref().filter(|_| !self.origin.is_inherited())?.shared_place()
    }

    /// Counts a registration, until the result is dropped.
    #[doc(hidden)]
    pub fn hold(&self) -> Hold {
        Hold::new(self.pages.clone(), self.origin)
    }

    /// Says that a peer which maps it may yet touch these bytes, though its region is closing.
    #[doc(hidden)]
    pub fn note_stalled_access(&self, bytes: Range<usize>) {
        self.pages.iter().for_each(|pages| pages.note_stalled_access(bytes.clone()));
    }

    /// The first `len` bytes of pages that a provider mapped.
    #[doc(hidden)]
    pub fn over(pages: Mapping, len: usize) -> Result<Self> {
        if len > pages.size() || !pages.is_writable() {
            return Err(Error::invalid("the pages are too few, or read-only"));
        }
        Ok(Self::of(pages.as_ptr(), len, Pages::Mapped { _mapping: pages }))
    }

    /// Memory that the caller owns, with any alignment.
    ///
    /// # Safety
    /// Until the last clone is dropped, each of the `len` bytes at `start` that this process or a
    /// peer reaches is mapped, is writable if it is written, and has no Rust reference to it.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), pages: None, len, origin: Origin::current() }
    }

    /// The address of its first byte.
    pub fn addr(&self) -> usize {
        self.start
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The start of a range, if all of it is inside.
    #[inline(always)]
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.origin.check()?;
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(self.outside(offset, len));
        }
        Ok(ptr::with_exposed_provenance_mut(self.start.wrapping_add(offset)))
    }

    #[cold]
    fn outside(&self, offset: usize, len: usize) -> Error {
        Error::invalid(format!(
            "{len} bytes at offset {offset} lie outside {} bytes of memory",
            self.len
        ))
    }

    /// A range, for a provider to copy from.
    #[inline(always)]
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        let start = self.locate(offset, len)?;
        // SAFETY: the range stays mapped for as long as `self` lives.
        Ok(unsafe { Span::from_raw(start, len) })
    }

    /// Fills `out` from `offset`.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let start = self.locate(offset, out.len())?;
        // SAFETY: the range is mapped, and `out` is exclusive.
        unsafe { racing::copy(start, out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    /// Stores `bytes` at `offset`.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy_span_in(offset, bytes.into())
    }

    /// [`copy_in`](Self::copy_in), for a provider.
    #[inline(always)]
    pub fn copy_span_in(&self, offset: usize, bytes: Span<'_>) -> Result<()> {
        let start = self.locate(offset, bytes.len())?;
        // SAFETY: both ranges are mapped, and no reference to these pages exists.
        unsafe { bytes.store_at(start) };
        Ok(())
    }

    /// Reads the element at `offset` atomically.
    pub fn load<T: Element>(&self, offset: usize) -> Result<T> {
        self.atomic(offset, AtomicOp::Read, T::truth(false))
    }

    /// Applies `op` to the element at `offset`, atomically with peers' atomics. Returns the old value.
    pub fn atomic<T: Element>(&self, offset: usize, op: AtomicOp, operand: T) -> Result<T> {
        if op.compares() {
            return Err(Error::invalid(format!(
                "{op:?} needs a value to compare with; use compare_atomic"
            )));
        }
        self.compare_atomic(offset, op, operand, operand)
    }

    /// Like [`atomic`](Self::atomic), for an operation that [compares](AtomicOp::compares).
    pub fn compare_atomic<T: Element>(
        &self,
        offset: usize,
        op: AtomicOp,
        operand: T,
        compare: T,
    ) -> Result<T> {
        self.locate(offset, T::TYPE.size())?;
        let old = self.update(offset, ElementUpdate::new(op, operand, compare));
        old.map(T::with_bits).ok_or_else(|| {
            Error::invalid(format!(
                "atomic {op:?} on {:?} is not possible at offset {offset}",
                T::TYPE
            ))
        })
    }

    /// [`atomic`](Self::atomic) for a type known only at run time. `None` if it is not possible.
    #[doc(hidden)]
    #[inline(always)]
    pub fn update(
        &self,
        offset: usize,
        ElementUpdate { op, element, operand, compare }: ElementUpdate,
    ) -> Option<u64> {
        let start = self.locate(offset, element.size()).ok()?;
        if start.addr() & (element.size() - 1) != 0 || !op.applies_to(element) {
            return None;
        }
        let width = Width::of(element.size());
        // SAFETY: the element is mapped and aligned, and no reference to it exists.
        let mut old = unsafe { racing::load(start, width) };
        if op == AtomicOp::Read {
            return Some(old);
        }
        loop {
            // Even an unchanged value is stored, or earlier stores could pass it.
            let new = element.apply(op, [old, operand, compare]);
            // SAFETY: as above, and it is writable.
            match unsafe { racing::compare_exchange(start, width, old, new) } {
                found if found == old => return Some(old),
                found => old = found,
            }
        }
    }

    /// Stores the word at `offset` in one piece, with no fence and no read-modify-write.
    #[doc(hidden)]
    pub fn store_word(&self, offset: usize, value: u64) -> Result<()> {
        let start = self.locate(offset, size_of::<u64>())?;
        if !start.addr().is_multiple_of(size_of::<u64>()) {
            return Err(Error::invalid(format!("offset {offset} is not a multiple of 8")));
        }
        // SAFETY: the word is mapped, writable and aligned, and no reference to it exists.
        unsafe { racing::store_word(start, value) };
        Ok(())
    }

    /// One `read` from `fd` into up to `len` bytes at `offset`. Returns the bytes read.
    pub fn read_fd(&self, fd: impl AsFd, offset: usize, len: usize) -> Result<usize> {
        let start = self.locate(offset, len)?;
        // SAFETY: the range is mapped and writable, and no reference to it exists.
        moved(unsafe { libc::read(fd.as_fd().as_raw_fd(), start.cast(), len) }).os("read the fd")
    }

    /// One `write` to `fd` of up to `len` bytes at `offset`. Returns the bytes written.
    pub fn write_fd(&self, fd: impl AsFd, offset: usize, len: usize) -> Result<usize> {
        let start = self.locate(offset, len)?;
        // SAFETY: the range is mapped.
        moved(unsafe { libc::write(fd.as_fd().as_raw_fd(), start.cast(), len) }).os("write the fd")
    }
}

fn moved(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len).finish_non_exhaustive()
    }
}
