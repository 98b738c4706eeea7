//! Reads and writes another process's memory.
#![allow(unsafe_code)]

use std::{io, ptr};

use rustix::process::Pid;
use selvedge_core::Buffer;
use selvedge_core::provider::Span;

fn copied(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// Copies up to `len` bytes from `address` in another process to offset `at` of `into`.
pub(crate) fn read_address(
    pid: Pid,
    address: u64,
    len: usize,
    into: &mut Buffer,
    at: usize,
) -> io::Result<usize> {
    read_process(
        pid,
        &libc::iovec { iov_base: ptr::without_provenance_mut(address as usize), iov_len: len },
        len,
        into,
        at,
    )
}

/// The same, from the range that the kernel finds at `remote`.
pub(crate) fn read_process(
    pid: Pid,
    remote: *const libc::iovec,
    len: usize,
    into: &mut Buffer,
    at: usize,
) -> io::Result<usize> {
    let room = into.room_at(at);
    let local = libc::iovec { iov_base: room.cast(), iov_len: len.min(room.len()) };
    // SAFETY: `local` lies in the buffer's writable memory, and the kernel checks `remote` and what it names.
    copied(unsafe { libc::process_vm_readv(pid.as_raw_pid(), &local, 1, remote, 1, 0) })
}

/// Copies `bytes` to the range of another process that the kernel finds at `remote`.
///
/// # Safety
/// That process has opened the range to writes.
pub(crate) unsafe fn write_process(
    pid: Pid,
    remote: *const libc::iovec,
    bytes: Span<'_>,
) -> io::Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: `local` is readable, and the caller vouches for `remote`.
    copied(unsafe { libc::process_vm_writev(pid.as_raw_pid(), &local, 1, remote, 1, 0) })
}
