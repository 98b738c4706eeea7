#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::racing::{self, Width};
use crate::provider::{Origin, OsContext, Span};
use crate::{Error, Result};

/// Mapped pages that a forked child does not inherit.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
    writable: bool,
    /// Whether nothing but this mapping can change the pages, so that they can be lent as slices.
    pub(crate) is_sole_writer: bool,
    origin: Origin,
}

// SAFETY: a mapping belongs to the process, and this type hands out only raw access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Private zeroed pages.
    pub fn anonymous(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses an unused range.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len.max(1), READ_WRITE, MapFlags::PRIVATE)
        };
        let mut mapping = Self::adopt(start, len, true)?;
        mapping.is_sole_writer = true;
        Ok(mapping)
    }

    /// Zeroed pages in a new memfd, which can't be resized. Unless `peers_write`, only this
    /// mapping can ever change them.
    pub fn share(name: &str, len: usize, peers_write: bool) -> Result<(Self, OwnedFd)> {
        let action = format_args!("make {len} bytes of shared memory");
        // Growing past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
            return Err(Errno::FBIG).os(format_args!("{action} under `ulimit -f`"));
        }
        let fd =
            fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).os(action)?;
        fs::ftruncate(&fd, len as u64).os(action)?;
        let mut mapping = Self::of_range(&fd, 0, len, true)?;
        let mut seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, !peers_write);
        fs::fcntl_add_seals(&fd, seals).os(action)?;
        mapping.is_sole_writer = !peers_write;
        Ok((mapping, fd))
    }

    /// All of a memfd that a peer shared. One that could shrink, and so fault, is refused.
    pub fn attach(fd: impl AsFd, writable: bool) -> Result<Self> {
        let action = "inspect a peer's shared memory";
        if !fs::fcntl_get_seals(&fd).os(action)?.contains(SealFlags::SHRINK) {
            return Err(Error::invalid("a peer's shared memory is not sealed against shrinking"));
        }
        Self::of_range(&fd, 0, fs::fstat(&fd).os(action)?.st_size as usize, writable)
    }

    /// `len` bytes of a device, or of a file that can't shrink, from a page-aligned `offset`.
    /// Touching bytes past a file's end raises `SIGBUS`.
    #[doc(hidden)]
    pub fn of_range(fd: impl AsFd, offset: u64, len: usize, writable: bool) -> Result<Self> {
        let rights = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses an unused range.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, fd, offset) };
        Self::adopt(start, len, writable)
    }

    fn adopt(
        start: rustix::io::Result<*mut libc::c_void>,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let start = start.os(format_args!("map {len} bytes"))?;
        let mapping = Self {
            start: start.cast(),
            len,
            writable,
            is_sole_writer: false,
            origin: Origin::current(),
        };
        // SAFETY: the range was just mapped, and this advice changes nothing in this process.
        unsafe { mm::madvise(start, len.max(1), Advice::LinuxDontFork) }
            .os("keep memory from forked children")?;
        Ok(mapping)
    }

    /// Replaces shared pages by private copies, in a way that no thread of this process can notice.
    ///
    /// # Safety
    /// `pages` are whole pages of this mapping, which is writable, and they are those of `file` from `offset`.
    pub(super) unsafe fn copy_on_write(
        &self,
        pages: Range<usize>,
        file: impl AsFd,
        offset: u64,
    ) -> Result<()> {
        let (start, len, action) =
            (self.start.wrapping_add(pages.start).cast(), pages.len(), "unshare memory");
        if len > 0 {
            // SAFETY: the new pages hold what the old did.
            unsafe {
                mm::mmap(start, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED, file, offset)
                    .os(action)?;
                mm::madvise(start, len, Advice::LinuxDontFork).os(action)?;
            }
        }
        for at in pages.step_by(rustix::param::page_size()).map(|at| self.start.wrapping_add(at)) {
            let mut byte = 0;
            // SAFETY: the byte is mapped and writable. Storing what it holds makes the kernel copy its page.
            while let found = unsafe { racing::compare_exchange(at, Width::One, byte, byte) }
                && found != byte
            {
                byte = found;
            }
        }
        Ok(())
    }

    /// The first byte's address, which is page-aligned.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether this process may write the pages.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// All the bytes. Whoever forks must see that the child does not use them.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the pages stay mapped while `self` is borrowed.
        unsafe { Span::from_raw(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a child the pages are absent, and the range may hold something else by now.
        if !self.origin.is_inherited() {
            // SAFETY: this is the range that was mapped, and nothing borrows it any more.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len.max(1)) };
        }
    }
}
