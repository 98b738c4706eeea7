//! Long frames taken in parts, so that a stream can be read straight into a user's buffer.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use selvedge_core::provider::Span;

use crate::wire::Frame;

/// What is still to come of a frame that was [begun](super::Sink::begin_frame).
#[derive(Debug)]
pub struct Remainder {
    /// The frame that the next part would be, had it been sent alone.
    pub(crate) frame: Frame,
    pub(crate) len: usize,
}

impl Remainder {
    /// Whether all of the frame has come.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Counts a part. `None` if the frame is of a kind that can't be split.
    pub(crate) fn advance(&mut self, len: usize) -> Option<()> {
        (self.frame, self.len) = (self.frame.skip(len)?, self.len.checked_sub(len)?);
        Some(())
    }
}

/// The memory where the next bytes of a frame belong.
#[derive(Debug)]
pub struct Blank<'a> {
    room: *mut [u8],
    /// Keeps it from being swapped with a blank that is lent for longer.
    lent: PhantomData<&'a mut [u8]>,
    ends_frame: bool,
    filled: usize,
}

impl Blank<'_> {
    /// Lends `room` to `fill`, and then gives `take` the part that was filled.
    ///
    /// # Safety
    /// `room` stays writable, with no reference to it in use, until this returns.
    pub(crate) unsafe fn lend<R>(
        room: *mut [u8],
        left: usize,
        fill: impl FnOnce(&mut Blank<'_>),
        take: impl FnOnce(Span<'_>) -> R,
    ) -> R {
        let room = std::ptr::slice_from_raw_parts_mut(room.cast(), room.len().min(left));
        let mut blank =
            Blank { room, lent: PhantomData, ends_frame: room.len() == left, filled: 0 };
        fill(&mut blank);
        // SAFETY: the caller's promise, and `filled` is within the room.
        take(unsafe { Span::from_raw(room.cast(), blank.filled) })
    }

    /// Fills it from `bytes`, and returns those that did not fit.
    pub fn copy<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (fitting, rest) = bytes.split_at(bytes.len().min(self.room.len() - self.filled));
        // SAFETY: they fit in the room, which is writable for as long as this blank is lent, and has no reference to it.
        unsafe {
            self.room
                .cast::<u8>()
                .add(self.filled)
                .copy_from_nonoverlapping(fitting.as_ptr(), fitting.len())
        };
        self.filled += fitting.len();
        rest
    }

    /// One read of `stream`. What follows the frame goes to `beyond`.
    /// Returns the bytes read in all, and how many of them are in `beyond`.
    pub fn read(&mut self, stream: impl AsFd, beyond: &mut [u8]) -> io::Result<(usize, usize)> {
        let free = self.room.len() - self.filled;
        let parts = [
            libc::iovec {
                iov_base: self.room.cast::<u8>().wrapping_add(self.filled).cast(),
                iov_len: free,
            },
            libc::iovec { iov_base: beyond.as_mut_ptr().cast(), iov_len: beyond.len() },
        ];
        let (fd, count) = (stream.as_fd().as_raw_fd(), 1 + i32::from(self.ends_frame));
        // SAFETY: both parts are writable for as long as this blank is lent.
        let read = unsafe { libc::readv(fd, parts.as_ptr(), count) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        self.filled += read.min(free);
        Ok((read, read.saturating_sub(free)))
    }
}
