//! Memory that peers may change at any time, and so is never lent out as a slice.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

use crate::provider::{Mapping, Origin, OsContext, Span};
use crate::sys::racing::{self, Width};
use crate::{AtomicOp, Element, ElementType, Error, Result, Token};

/// Whole pages, zeroed at first, that can be [registered](crate::Domain::register).
///
/// Clones share the pages. Copies and atomics of any sizes may race. A copy then sees each byte as it
/// was before a write or after it; a completion, a counter or an atomic tells when all are whole.
#[derive(Clone)]
pub struct Memory {
    /// Exposed, since a caller's memory may be named by address alone.
    start: usize,
    /// `None` if the caller owns the bytes.
    _pages: Option<Arc<Mapping>>,
    len: usize,
    origin: Origin,
}

impl Memory {
    /// Allocates `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        Self::over(Mapping::anonymous(len)?, len)
    }

    /// The first `len` bytes of pages that a provider mapped.
    #[doc(hidden)]
    pub fn over(pages: Mapping, len: usize) -> Result<Self> {
        if len > pages.size() || !pages.is_writable() {
            return Err(Error::invalid("the pages are too few, or read-only"));
        }
        let start = pages.as_ptr().expose_provenance();
        Ok(Self { start, _pages: Some(Arc::new(pages)), len, origin: Origin::current() })
    }

    /// Memory that the caller owns, with any alignment.
    ///
    /// # Safety
    /// Until the last clone is dropped, each of the `len` bytes at `start` that this process or a
    /// peer reaches is mapped, is writable if it is written, and has no Rust reference to it.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start: start.expose_provenance(), _pages: None, len, origin: Origin::current() }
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
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.origin.check()?;
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let size = self.len;
            let reason =
                format!("{len} bytes at offset {offset} lie outside {size} bytes of memory");
            return Err(Error::invalid(reason));
        }
        Ok(ptr::with_exposed_provenance_mut(self.start.wrapping_add(offset)))
    }

    /// A range, for a provider to copy from.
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
    pub fn copy_span_in(&self, offset: usize, bytes: Span<'_>) -> Result<()> {
        let start = self.locate(offset, bytes.len())?;
        // SAFETY: both ranges are mapped, and no reference to these pages exists.
        unsafe { racing::copy(bytes.as_ptr(), start, bytes.len()) };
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
        self.atomic_bits(offset, op, T::TYPE, operand.bits(), compare.bits()).map(T::with_bits)
    }

    /// [`atomic`](Self::atomic) for a type known only at run time; values are in the low bits.
    #[doc(hidden)]
    pub fn atomic_bits(
        &self,
        offset: usize,
        op: AtomicOp,
        element: ElementType,
        operand: u64,
        compare: u64,
    ) -> Result<u64> {
        let start = self.locate(offset, element.size())?;
        if !start.addr().is_multiple_of(element.size()) || !op.applies_to(element) {
            let reason = format!("atomic {op:?} on {element:?} is not possible at offset {offset}");
            return Err(Error::invalid(reason));
        }
        let width = Width::of(element.size());
        // SAFETY: the element is mapped and aligned, and no reference to it exists.
        let mut old = unsafe { racing::load(start, width) };
        if op == AtomicOp::Read {
            return Ok(old);
        }
        loop {
            // Even an unchanged value is stored, or earlier stores could pass it.
            let new = element.apply(op, [old, operand, compare]);
            // SAFETY: as above, and it is writable.
            match unsafe { racing::compare_exchange(start, width, old, new) } {
                found if found == old => return Ok(old),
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

/// Registered [`Memory`]. Dropping it deregisters: no peer touches the memory afterwards.
pub struct Region {
    _registration: Box<dyn Send + Sync>,
    memory: Memory,
    token: Token,
}

impl Region {
    /// A region that stays registered until `registration` is dropped.
    #[doc(hidden)]
    pub fn new(memory: Memory, token: Token, registration: impl Send + Sync + 'static) -> Self {
        Self { _registration: Box::new(registration), memory, token }
    }

    /// What a peer needs to reach it.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Deregisters, and keeps the memory.
    pub fn deregister(self) -> Memory {
        self.memory
    }
}

impl Deref for Region {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.token).finish()
    }
}
