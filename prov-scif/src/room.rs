//! Ordinary memory that a transfer fills.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use rustix::io::{Errno, Result};
use selvedge_core::Buffer;

/// Not a slice, since a buffer's bytes may overlap another's, or be a region's.
pub(crate) struct Room<'a>(*mut [u8], PhantomData<&'a mut [u8]>);

impl<'a> From<&'a mut [u8]> for Room<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(bytes, PhantomData)
    }
}

impl<'a> Room<'a> {
    /// Up to `len` bytes from `at` on: as many as lie in one piece.
    pub fn within(buffer: &'a mut Buffer, at: usize, len: usize) -> Self {
        let room = buffer.room_at(at);
        Self(ptr::slice_from_raw_parts_mut(room.cast(), room.len().min(len)), PhantomData)
    }

    pub fn start(&self) -> *mut u8 {
        self.0.cast()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn fill_from(self, file: impl AsFd, offset: u64) -> Result<()> {
        let mut done = 0;
        while done < self.len() {
            let (rest, at) = (self.start().wrapping_add(done), offset.wrapping_add(done as u64));
            // SAFETY: the rest of the room is borrowed, and writable.
            match unsafe {
                libc::pread64(file.as_fd().as_raw_fd(), rest.cast(), self.len() - done, at as i64)
            } {
                0 => return Err(Errno::NXIO),
                count @ 1.. => done += count as usize,
                _ => match Errno::from_io_error(&io::Error::last_os_error()) {
                    Some(Errno::INTR) => {}
                    errno => return Err(errno.unwrap_or(Errno::IO)),
                },
            }
        }
        Ok(())
    }
}
