//! Asks the kernel who is at the other end of a connection on loopback, as `ss` does.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// A netlink header and an `inet_diag_req_v2`.
const REQUEST_LEN: u32 = 16 + 56;
/// In the answer, which is such a header and an `inet_diag_msg`.
const KIND_AT: usize = 4;
const FAR_PORT_AT: usize = 22;
const USER_AT: usize = 80;
const INODE_AT: usize = 84;

fn padded(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The user whose open socket is at `caller` and is connected to `listener`.
pub(crate) fn user_at(caller: SocketAddr, listener: SocketAddr) -> Option<u32> {
    let family = if caller.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (any_state, any_interface, no_cookie) = ([0xff; 4], [0; 4], [0xff; 8]);
    let request = [
        &REQUEST_LEN.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &any_state,
        &caller.port().to_be_bytes(),
        &listener.port().to_be_bytes(),
        &padded(caller.ip()),
        &padded(listener.ip()),
        &any_interface,
        &no_cookie,
    ];
    let kernel = Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM.nonblocking(),
        Some(libc::NETLINK_SOCK_DIAG.into()),
    )
    .ok()?;
    let mut answer = [0; 512];
    kernel.send(&request.concat()).and_then(|_| (&kernel).read(&mut answer)).ok()?;
    // The kernel falls back on a listener at that place, and calls a closed socket root's.
    let is_it = answer[KIND_AT..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
        && answer[FAR_PORT_AT..].starts_with(&listener.port().to_be_bytes())
        && !answer[INODE_AT..].starts_with(&[0; 4]);
    answer[USER_AT..].first_chunk().filter(|_| is_it).copied().map(u32::from_ne_bytes)
}

#[test]
fn a_caller_has_a_user_until_it_closes() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (from, to) = (caller.local_addr().unwrap(), caller.peer_addr().unwrap());
    assert_eq!(user_at(from, to), Some(rustix::process::geteuid().as_raw()));
    assert_eq!(user_at(to, "127.0.0.1:1".parse().unwrap()), None);
    drop(caller);
    assert_eq!(user_at(from, to), None);
}
