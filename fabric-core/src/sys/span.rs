#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use zerocopy::{FromBytes, IntoBytes};

use super::racing;
use crate::provider::OsContext;

/// Past this glibc turns to `rep movsb`. On AMD's cores that is slow to start on another core's lines,
/// and several times slower unless both sides are aligned alike.
const LONGEST_MEMMOVE: usize = 2048;

/// Borrowed bytes that someone else may be changing, so they can only be copied.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: ptr::dangling(), len: 0, borrow: PhantomData };

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// They stay mapped and readable for `'a`.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// At most the first `len` bytes.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// Whatever follows the first `len` bytes.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { start: self.start.wrapping_add(len), len: self.len - len, ..self }
    }

    /// Copies as much as fits to the start of `out`.
    #[inline(always)]
    pub fn copy_to(self, out: &mut [u8]) {
        // SAFETY: `out` is exclusive, and long enough.
        unsafe { self.take(out.len()).copy_to_raw(out.as_mut_ptr()) }
    }

    /// Copies the bytes to `to`, which they may overlap.
    ///
    /// # Safety
    /// That many bytes at `to` are writable, and nobody else is using them.
    #[inline(always)]
    pub unsafe fn copy_to_raw(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.len > racing::SHORT {
                std::hint::cold_path();
                if self.len <= LONGEST_MEMMOVE && self.start != to {
                    racing::copy(self.start, to, self.len)
                } else {
                    self.copy_long(to)
                }
            } else {
                racing::copy_short(self.start, to, self.len);
            }
        }
    }

    /// The same, for bytes at `to` that others may be using too.
    ///
    /// # Safety
    /// That many bytes at `to` are writable, and no reference to them exists.
    #[inline(always)]
    pub(crate) unsafe fn store_at(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.len == size_of::<u64>() && to.cast::<u64>().is_aligned() {
                let mut word = [0; size_of::<u64>()];
                self.copy_to(&mut word);
                racing::store_word(to, u64::from_ne_bytes(word));
            } else {
                self.copy_long(to);
            }
        }
    }

    /// # Safety
    /// As for [`store_at`](Self::store_at).
    #[inline(never)]
    unsafe fn copy_long(self, to: *mut u8) {
        const WORTH_STARTING: usize = 6 << 10;
        let Self { start, len, .. } = self;
        let distance = start.addr().abs_diff(to.addr());
        let is_awkward = len < WORTH_STARTING || !distance.is_multiple_of(32);
        // SAFETY: the caller's promise.
        unsafe {
            if is_awkward && len > LONGEST_MEMMOVE && distance >= len {
                racing::copy_forward(start, to, len);
            } else if distance > 0 {
                racing::copy(start, to, len);
            }
        }
    }

    /// Copies the bytes to the end of `out`.
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the room was just reserved, and the copy initialises it.
        unsafe {
            self.copy_to_raw(out.as_mut_ptr().add(out.len()));
            out.set_len(out.len() + self.len);
        }
    }

    /// Copies `parts` to `to`, one after another.
    ///
    /// # Safety
    /// As for [`copy_to_raw`](Self::copy_to_raw), with room for them all.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn gather<const N: usize>(parts: [Self; N], mut to: *mut u8) {
        const { assert!(N <= 4) };
        // The compiler does not unroll a loop here, and then forgets the lengths that it knew.
        macro_rules! copy {
            ($($index:literal)*) => {$(if let Some(part) = parts.get($index) {
                // SAFETY: the caller's promise.
                unsafe { part.copy_to_raw(to) };
                to = to.wrapping_add(part.len);
            })*};
        }
        copy!(0 1 2 3);
        let _ = to;
    }

    /// Makes `out` hold `parts`, one after another.
    #[doc(hidden)]
    #[inline(always)]
    pub fn join<const N: usize>(parts: [Self; N], out: &mut Vec<u8>) {
        let len = parts.iter().map(|part| part.len).sum();
        out.clear();
        out.reserve_exact(len);
        // SAFETY: the room was just reserved, and the copy initialises it.
        unsafe {
            Self::gather(parts, out.as_mut_ptr());
            out.set_len(len);
        }
    }

    /// One `pwrite` of the bytes to `offset` of `file`. Returns the bytes written.
    #[doc(hidden)]
    pub fn write_at(self, file: impl AsFd, offset: u64) -> crate::Result<usize> {
        let fd = file.as_fd().as_raw_fd();
        // SAFETY: the span is readable.
        let count = unsafe { libc::pwrite(fd, self.start.cast(), self.len, offset as libc::off_t) };
        usize::try_from(count).map_err(|_| io::Error::last_os_error()).os("write a file")
    }

    /// A private copy.
    pub fn to_vec(self) -> Vec<u8> {
        let mut copy = Vec::new();
        self.append_to(&mut copy);
        copy
    }

    /// Copies a `T` from the front, and returns it with the rest.
    #[inline(always)]
    #[doc(hidden)]
    pub fn split_off<T: FromBytes + IntoBytes>(self) -> Option<(T, Self)> {
        let (len, mut front) = (self.len.checked_sub(size_of::<T>())?, T::new_zeroed());
        Self { len: size_of::<T>(), ..self }.copy_to(front.as_mut_bytes());
        Some((front, Self { start: self.start.wrapping_add(size_of::<T>()), len, ..self }))
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Span<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}
