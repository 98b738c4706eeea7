//! The socket calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, mem};

use selvedge_core::provider::Span;
use selvedge_engine::Transit;
use socket2::{Domain, Socket, Type};

/// Linux 6.15 has it, and `libc` does not yet.
const TCP_RTO_MAX_MS: i32 = 44;
const STALL: Duration = Duration::from_millis(250);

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

/// The start of `struct tcp_info`, as far as Linux 5.4 fills it. What an older kernel lacks stays 0.
#[repr(C)]
#[derive(Default)]
struct TcpInfo {
    _state: [u8; 2],
    retransmits: u8,
    probes: u8,
    _options: [u32; 5],
    unacked: u32,
    _losses: [u32; 7],
    last_ack_recv: u32,
    _rates: [u32; 21],
    notsent_bytes: u32,
    _counts: [u32; 20],
    snd_wnd: u32,
}

impl TcpInfo {
    fn of(socket: &Socket) -> Self {
        let (mut info, mut len) = (Self::default(), size_of::<Self>() as libc::socklen_t);
        let place = (&raw mut info).cast();
        // SAFETY: any bytes are valid there, and the call fills at most `len` of them.
        unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len)
        };
        info
    }

    fn silence(&self) -> Duration {
        Duration::from_millis(self.last_ack_recv.into())
    }
}

/// How long the peer's host has been silent, if three tries in a row have gone unanswered.
/// One or two prove nothing: they may be lost, and hosts limit their answers to probes.
pub(crate) fn unanswered_for(socket: &Socket) -> Option<Duration> {
    let info = TcpInfo::of(socket);
    (info.retransmits.max(info.probes) >= 3).then(|| info.silence())
}

/// The kernel tries again only after more than a round trip. It probes instead if the route has gone, or if the peer's
/// window is full, and a host that lives may ignore those.
pub(crate) fn transit(socket: &Socket) -> Transit {
    let info = TcpInfo::of(socket);
    let is_unanswered = info.retransmits > 0 || info.probes >= if info.snd_wnd > 0 { 1 } else { 3 };
    match (info.unacked, info.notsent_bytes) {
        (0, 0) => Transit::Clear,
        _ if is_unanswered && info.silence() >= STALL => Transit::Stalled,
        _ => Transit::Busy,
    }
}

#[test]
fn the_fields_are_where_the_kernel_puts_them() {
    assert_eq!(mem::offset_of!(TcpInfo, unacked), mem::offset_of!(libc::tcp_info, tcpi_unacked));
    assert_eq!(
        mem::offset_of!(TcpInfo, last_ack_recv),
        mem::offset_of!(libc::tcp_info, tcpi_last_ack_recv)
    );
    assert_eq!(
        [mem::offset_of!(TcpInfo, notsent_bytes), mem::offset_of!(TcpInfo, snd_wnd)],
        [144, 228]
    );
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
