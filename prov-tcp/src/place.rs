//! Addresses, and the sockets that are bound to them.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};

use rustix::io::Errno;

use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_core::{Address, Error, Result};
use socket2::{Domain, Socket, Type};

use crate::{NAME, Settings};

const FRESH_PORT_TRIES: usize = 8;
const FORMS: &str = "write it as tcp://127.0.0.1:7000, tcp://[::1]:7000 or tcp://host:7000";

fn bad(address: &Address, reason: impl Display) -> Error {
    Error::bad_address(address.as_str(), format!("{reason}; {FORMS}"))
}

fn location(address: &Address) -> Result<&str> {
    if address.scheme() != NAME {
        return Err(Error::bad_address(
            address.as_str(),
            "this domain takes only tcp:// addresses",
        ));
    }
    Ok(address.location())
}

/// Looks a host name up, and prefers its IPv4 address, so that both sides choose alike.
pub(crate) fn look_up(address: &Address) -> Result<Address> {
    let location = location(address)?;
    if location.rsplit_once(':').is_some_and(|(host, _)| host.is_empty()) {
        return Err(bad(address, "the host is missing (0.0.0.0 listens everywhere)"));
    }
    let found = location.to_socket_addrs().map_err(|error| bad(address, error))?;
    print(
        found
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or_else(|| bad(address, "the host has no address"))?,
    )
}

/// Takes no host name, so it never blocks.
pub(crate) fn parse(address: &Address) -> Result<SocketAddr> {
    location(address)?.parse().map_err(|error| bad(address, error))
}

pub(crate) fn print(mut place: SocketAddr) -> Result<Address> {
    place.set_ip(place.ip().to_canonical());
    Address::new(NAME, place)
}

pub(crate) fn new_socket(place: SocketAddr, kind: Type) -> Result<Uninherited<Socket>> {
    let socket = Socket::new(Domain::for_address(place), kind.nonblocking(), None);
    socket.map(Uninherited::new).os("make a socket")
}

pub(crate) fn local_place(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

/// Whether the sockets are the two ends of one connection.
pub(crate) fn are_joined(one: &Socket, other: &Socket) -> bool {
    let plain = |place: SocketAddr| (place.ip().to_canonical(), place.port());
    let ends = |socket: &Socket| {
        Some([local_place(socket)?, socket.peer_addr().ok()?.as_socket()?].map(plain))
    };
    ends(one).is_some_and(|[near, far]| ends(other) == Some([far, near]))
}

/// Whether what the socket sends can come from `source`.
pub(crate) fn is_bound_to(socket: &Socket, source: SocketAddr) -> bool {
    local_place(socket).is_some_and(|own| own.port() == source.port())
        && UdpSocket::bind((source.ip(), 0)).is_ok()
}

/// Binds `address`, or a fresh port of the domain's IP address. Port 0 is a fresh one too.
pub(crate) fn bind(
    address: Option<&Address>,
    kind: Type,
    settings: &Settings,
) -> Result<(Uninherited<Socket>, Address)> {
    let place = address.map_or(Ok((settings.ip, 0).into()), parse)?;
    settings.check_listener(place.ip())?;
    if let Some(ports) = settings.ports.as_ref().filter(|_| place.port() == 0) {
        return bind_among(place, ports, kind);
    }
    let mut bound = bind_at(place, kind)?;
    for _ in 0..FRESH_PORT_TRIES {
        if place.port() != 0 || local_place(&bound.0).is_none_or(|place| take_turn(place.port())) {
            break;
        }
        let Ok(other) = bind_at(place, kind) else { break };
        bound = other;
    }
    Ok(bound)
}

/// Takes the ports in turn, so that the one which this process had last is the last to be used again.
fn bind_among(
    mut place: SocketAddr,
    ports: &RangeInclusive<u16>,
    kind: Type,
) -> Result<(Uninherited<Socket>, Address)> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let turn = TURN.fetch_add(1, Ordering::Relaxed).wrapping_add(std::process::id() as usize);
    for port in ports.clone().cycle().skip(turn % ports.len()).take(ports.len()) {
        place.set_port(port);
        match bind_at(place, kind) {
            Err(Error::AddressInUse(_)) => {}
            bound => return bound,
        }
    }
    Err(Errno::ADDRINUSE).os(format_args!(
        "find a free port from {} to {} (SELVEDGE_TCP_PORTS)",
        ports.start(),
        ports.end()
    ))
}

/// Notes that this process has been given a port. False if it had that one lately: the kernel picks at random, and
/// whoever knows the earlier endpoint by its address would send its mail to this one.
fn take_turn(port: u16) -> bool {
    static HAD: [AtomicU16; 1 << 12] = [const { AtomicU16::new(0) }; _];
    // Ports are all odd or all even, as long as such are free.
    HAD[usize::from(port / 2) % HAD.len()].swap(port, Ordering::Relaxed) != port
}

fn bind_at(place: SocketAddr, kind: Type) -> Result<(Uninherited<Socket>, Address)> {
    let (socket, is_stream) = (new_socket(place, kind)?, kind == Type::STREAM);
    // A restarted process must get its port back while old connections linger.
    (socket.set_reuse_address(is_stream))
        .and_then(|()| socket.bind(&place.into()))
        .and_then(|()| if is_stream { socket.listen(i32::MAX) } else { Ok(()) })
        .map_err(|error| refusal(error, place))?;
    let address = print(local_place(&socket).unwrap_or(place))?;
    Ok((socket, address))
}

/// Why `place` could not be bound.
pub(crate) fn refusal(error: io::Error, place: SocketAddr) -> Error {
    match (print(place), error.kind()) {
        (Err(error), _) => error,
        (Ok(address), ErrorKind::AddrInUse) => Error::AddressInUse(address),
        (Ok(address), ErrorKind::AddrNotAvailable) => {
            Error::bad_address(address.as_str(), "no interface here has that IP address")
        }
        (Ok(address), _) => {
            Error::os(format!("bind {address}"), error.raw_os_error().unwrap_or(libc::EIO))
        }
    }
}
