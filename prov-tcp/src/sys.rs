//! The socket calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, mem};

use selvedge_core::provider::Span;
use socket2::{Domain, Socket, Type};

/// Linux 6.15 has it, and `libc` does not yet.
const TCP_RTO_MAX_MS: i32 = 44;

/// Whether an interface is known to be switched off. It keeps its IPv4 addresses then.
pub(crate) fn is_down(interface: &str) -> bool {
    let Ok(socket) = Socket::new(Domain::UNIX, Type::DGRAM, None) else { return false };
    // SAFETY: zeroes are a valid request, and the call fills its flags.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        name.zip(interface.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
        libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFFLAGS as _, &raw mut request) == 0
            && i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_UP == 0
    }
}

/// One write of both parts. It raises no `SIGPIPE`.
pub(crate) fn send(socket: &Socket, parts: [Span<'_>; 2]) -> io::Result<usize> {
    let mut parts = parts
        .map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    // SAFETY: zeroes are a valid header, and its parts are readable and are only read.
    let sent = unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
        libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
    };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// The bytes that were written, but have yet to leave this host. A sandbox such as gVisor can't tell, and sends them
/// by itself, so there it is 0.
pub(crate) fn unsent_bytes(socket: &Socket) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: the request fills one `int`, or fails and leaves it alone.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) };
    count as u64
}

/// How long the peer's host has been silent, if three tries in a row have gone unanswered.
/// One or two prove nothing: they may be lost, and hosts limit their answers to probes.
pub(crate) fn unanswered_for(socket: &Socket) -> Option<Duration> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: zeroes are a valid `tcp_info`, and the call fills at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let place = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len);
        info
    };
    let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
    (info.tcpi_retransmits.max(info.tcpi_probes) >= 3).then_some(silence)
}

/// Asks for a full window to be probed this often. Older kernels back off to two minutes.
pub(crate) fn probe_every(socket: &Socket, period: Duration) {
    let millis = period.as_millis().clamp(1000, 120_000) as libc::c_int;
    let (fd, place, len) = (socket.as_raw_fd(), (&raw const millis).cast(), size_of_val(&millis));
    // SAFETY: the option reads one `int`.
    unsafe {
        libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, place, len as libc::socklen_t)
    };
}
