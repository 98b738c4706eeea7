//! The room in a Unix socket, which charges each send some hundred bytes however short it is.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use rustix::io::Result;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::sockopt;

/// Enough for a full stream of single bytes. The kernel caps it at `net.core.wmem_max`.
const WANTED: usize = 4 << 20;

pub(super) fn widen(socket: BorrowedFd<'_>) -> Result<()> {
    sockopt::set_socket_send_buffer_size(socket, WANTED)
}

/// Whether a send would be taken. `poll` denies it as soon as a quarter of the room is used.
pub(super) fn has_room(socket: BorrowedFd<'_>) -> Result<bool> {
    // SAFETY: on a socket this request is `SIOCOUTQ`, which writes one `int`.
    let used = unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, c_int>::new()) }?;
    Ok((used as usize) < sockopt::socket_send_buffer_size(socket)?)
}
