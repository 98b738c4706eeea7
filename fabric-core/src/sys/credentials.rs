#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Who is at the other end of a Unix socket.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Credentials {
    /// Its user id.
    pub user: u32,
    /// Its process id, or 0 if that is in a PID namespace which this one can't see.
    pub pid: i32,
}

impl Credentials {
    /// Asks the kernel. rustix's call can't return the pid 0.
    pub fn of_peer(socket: impl AsFd) -> io::Result<Self> {
        let (fd, mut peer) = (socket.as_fd().as_raw_fd(), libc::ucred { pid: 0, uid: 0, gid: 0 });
        let (place, mut len) =
            ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: `place` has the `len` bytes that this option fills.
        if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { user: peer.uid, pid: peer.pid })
    }
}
