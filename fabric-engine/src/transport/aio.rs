//! A poll that the kernel completes into this process's memory.
//!
//! This is Linux AIO rather than io_uring, which containers refuse and which interrupts the thread
//! that asked.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use libc::{c_long, syscall};

const IOCB_CMD_POLL: u16 = 5;
const RING_MAGIC: u32 = 0xa10a_10a1;

/// `struct iocb`.
#[repr(C)]
#[derive(Default)]
struct Request {
    data: u64,
    key_and_flags: [u32; 2],
    opcode: u16,
    priority: i16,
    fd: i32,
    events: u64,
    unused: [u64; 4],
}

/// `struct aio_ring`, to which a context's id points.
#[repr(C)]
struct Ring {
    id_and_len: [AtomicU32; 2],
    head: AtomicU32,
    tail: AtomicU32,
    magic: AtomicU32,
    compatible_features: AtomicU32,
    incompatible_features: AtomicU32,
}

/// A context with room for one poll. Dropping it waits for the kernel, for about 30 ms.
pub(crate) struct Context {
    id: usize,
}

fn check(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl Context {
    pub fn new() -> io::Result<Self> {
        let mut id = 0usize;
        // SAFETY: the kernel writes one word, to `id`.
        check(unsafe { syscall(libc::SYS_io_setup, 1usize, &raw mut id) })?;
        let context = Self { id };
        let ring = context.ring();
        let is_known =
            ring.magic.load(Relaxed) == RING_MAGIC && ring.incompatible_features.load(Relaxed) == 0;
        is_known.then_some(context).ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    fn ring(&self) -> &Ring {
        // SAFETY: the id is the address of pages that stay mapped until the context is destroyed.
        unsafe { &*ptr::with_exposed_provenance(self.id) }
    }

    /// Starts a poll that completes once `fd` is readable. The last one must have completed.
    pub fn watch(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        if self.has_completed() {
            let mut event = [0u64; 4];
            let no_time_out = ptr::null::<libc::timespec>();
            // SAFETY: `event` is the size of one `io_event`. With a minimum of none, this never waits.
            check(unsafe {
                syscall(
                    libc::SYS_io_getevents,
                    self.id,
                    0usize,
                    1usize,
                    &raw mut event,
                    no_time_out,
                )
            })?;
        }
        let (opcode, events) = (IOCB_CMD_POLL, libc::POLLIN as u64);
        let mut request = Request { opcode, fd: fd.as_raw_fd(), events, ..Request::default() };
        let requests = [&raw mut request];
        // SAFETY: the kernel uses the request only during the call, and a poll has no buffer.
        check(unsafe { syscall(libc::SYS_io_submit, self.id, 1usize, requests.as_ptr()) })
    }

    /// Whether the last poll has completed. This makes no system call.
    pub fn has_completed(&self) -> bool {
        // Nothing else is read from the ring, so no order is needed.
        self.ring().head.load(Relaxed) != self.ring().tail.load(Relaxed)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the ring. In a forked child the id is unknown, and this fails.
        unsafe { syscall(libc::SYS_io_destroy, self.id) };
    }
}
