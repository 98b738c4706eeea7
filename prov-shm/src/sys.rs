//! The two system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use rustix::process::{Pid, Uid};
use selvedge_core::Buffer;

pub(crate) struct Credentials {
    pub user: Uid,
    /// `None` if the process is in a PID namespace that this one can't see.
    pub pid: Option<Pid>,
}

/// Who is at the other end. rustix's call can't return the pid 0 of a foreign namespace.
pub(crate) fn peer_credentials(socket: &OwnedFd) -> io::Result<Credentials> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (place, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `place` has the `len` bytes that this option fills.
    if unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    } < 0
    {
        return Err(io::Error::last_os_error());
    }
    Ok(Credentials { user: Uid::from_raw(peer.uid), pid: Pid::from_raw(peer.pid) })
}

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
