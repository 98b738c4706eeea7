//! Reads another process's memory.
#![allow(unsafe_code)]

use std::{io, ptr};

use rustix::process::Pid;
use selvedge_core::Buffer;

/// Copies up to `len` bytes from `address` in another process to offset `at` of `into`.
pub(crate) fn read_process(
    pid: Pid,
    address: u64,
    len: usize,
    into: &mut Buffer,
    at: usize,
) -> io::Result<usize> {
    let room = into.room_at(at);
    let iov_len = len.min(room.len());
    let local = libc::iovec { iov_base: room.cast(), iov_len };
    let remote = libc::iovec { iov_base: ptr::without_provenance_mut(address as usize), iov_len };
    // SAFETY: `local` lies in the buffer's writable memory, and the kernel checks `remote`.
    let copied = unsafe { libc::process_vm_readv(pid.as_raw_pid(), &local, 1, &remote, 1, 0) };
    usize::try_from(copied).map_err(|_| io::Error::last_os_error())
}
