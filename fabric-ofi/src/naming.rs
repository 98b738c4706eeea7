//! libfabric's addresses, and the selvedge address that each stands for.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use selvedge::{Address, Error, Info};
use selvedge_core::provider::random_u64;
use selvedge_engine::auto::{AUTO, Parts};

use crate::abi::AddressFormat;
use crate::code::{Code, Result};
use crate::settings;

const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();
/// Text is padded to a multiple of this, since MPI libraries want all ranks' names equally long.
const TEXT_UNIT: usize = 64;
pub const PACKED_LEN: usize = Parts::PACKED_LEN;
const FIRST_EPHEMERAL_PORT: u16 = 1 << 15;
const BIND_ATTEMPTS: usize = 256;

/// An address as a C program holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    Socket(SocketAddr),
    Text(String),
    /// An `auto` address, whose text is too long for many programs.
    Packed([u8; PACKED_LEN]),
}

impl Name {
    /// Reads a socket address, a packed one or, failing those, a C string.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let family = i32::from(u16::from_ne_bytes(*bytes.first_chunk()?));
        let port = || Some(u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?));
        Some(match family {
            libc::AF_INET => Self::Socket((*bytes.get(4..)?.first_chunk::<4>()?, port()?).into()),
            libc::AF_INET6 => {
                let ip = Ipv6Addr::from(*bytes.get(8..)?.first_chunk::<16>()?);
                let scope = u32::from_ne_bytes(*bytes.get(24..)?.first_chunk()?);
                Self::Socket(SocketAddrV6::new(ip, port()?, 0, scope).into())
            }
            _ if let Some(packed) =
                bytes.first_chunk().filter(|packed| unpack(packed).is_some()) =>
            {
                Self::Packed(*packed)
            }
            _ => Self::from_text(str::from_utf8(bytes.split(|byte| *byte == 0).next()?).ok()?)?,
        })
    }

    /// Reads `scheme://location`, in selvedge's spelling or libfabric's.
    pub fn from_text(text: &str) -> Option<Self> {
        let (scheme, location) = text.split_once("://")?;
        if scheme.starts_with("fi_sockaddr") {
            return location.parse().ok().map(Self::Socket);
        }
        Some(Self::Text(text.strip_prefix("fi_").unwrap_or(text).to_owned()))
    }

    /// Whether it is a scheme and no more.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Text(text) if text.ends_with("://"))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let start =
            |family: i32, port: u16| [(family as u16).to_ne_bytes(), port.to_be_bytes()].concat();
        match self {
            Self::Socket(SocketAddr::V4(socket)) => {
                [&start(libc::AF_INET, socket.port())[..], &socket.ip().octets(), &[0; 8]].concat()
            }
            Self::Socket(SocketAddr::V6(socket)) => {
                let (ip, scope) = (socket.ip().octets(), socket.scope_id().to_ne_bytes());
                [&start(libc::AF_INET6, socket.port())[..], &[0; 4], &ip, &scope].concat()
            }
            Self::Packed(bytes) => bytes.into(),
            Self::Text(text) => {
                let mut bytes = text.clone().into_bytes();
                bytes.resize(Self::padded_len(text.len()), 0);
                bytes
            }
        }
    }

    /// The room that a text of `len` bytes takes.
    pub fn padded_len(len: usize) -> usize {
        (len + 1).next_multiple_of(TEXT_UNIT)
    }

    /// The length of a socket address of this family.
    pub fn socket_len(family: u16) -> Option<usize> {
        match family.into() {
            libc::AF_INET => Some(IPV4_LEN),
            libc::AF_INET6 => Some(IPV6_LEN),
            _ => None,
        }
    }
}

/// The form that [`Name::from_text`] reads, and that `fi_getinfo` takes as a node.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(SocketAddr::V4(socket)) => write!(f, "fi_sockaddr_in://{socket}"),
            Self::Socket(SocketAddr::V6(socket)) => write!(f, "fi_sockaddr_in6://{socket}"),
            Self::Text(text) => f.write_str(text),
            Self::Packed(bytes) => unpack(bytes).iter().try_for_each(|address| address.fmt(f)),
        }
    }
}

/// What socket addresses mean to a domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sockets {
    /// Its endpoints are at this IP address.
    Real(IpAddr),
    /// Any text names an endpoint, so a loopback address can. Most programs know no other kind.
    Pretended,
    Meaningless,
}

/// How one domain's addresses are written in C.
#[derive(Clone, Debug)]
pub struct Naming {
    scheme: String,
    sockets: Sockets,
    format: AddressFormat,
}

fn unpack(bytes: &[u8; PACKED_LEN]) -> Option<Address> {
    Parts::unpack(bytes)?.to_address().ok()
}

fn socket_of(address: &Address) -> Option<SocketAddr> {
    address.location().parse().ok()
}

fn has_port(address: &Address) -> bool {
    socket_of(address).is_none_or(|socket| socket.port() != 0)
}

fn is_on_this_host(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// The local IP address that the kernel would use to reach `peer`. Nothing is sent.
fn route_to(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

impl Naming {
    /// The naming of an offer in the format that is wanted, if it has one.
    pub fn new(offer: &Info, wanted: AddressFormat) -> Option<Self> {
        use AddressFormat as F;
        let (sockets, natural) = match offer.ip {
            Some(ip) => {
                (Sockets::Real(ip), if ip.is_ipv4() { F::SOCKADDR_IN } else { F::SOCKADDR_IN6 })
            }
            None if offer.provider == "shm" && !settings::shm_uses_paths() => {
                (Sockets::Pretended, F::SOCKADDR_IN)
            }
            None if offer.provider == AUTO && !settings::shm_uses_paths() => {
                (Sockets::Meaningless, F::FORMAT_UNSPEC)
            }
            None => (Sockets::Meaningless, F::ADDR_STR),
        };
        let format = match wanted {
            F::FORMAT_UNSPEC => natural,
            F::SOCKADDR | F::SOCKADDR_IP if sockets != Sockets::Meaningless => natural,
            _ if wanted == natural || wanted == F::ADDR_STR => wanted,
            _ => return None,
        };
        Some(Self { scheme: offer.provider.clone(), sockets, format })
    }

    pub fn format(&self) -> AddressFormat {
        self.format
    }

    /// The length of each name, unless they are text.
    pub fn fixed_len(&self) -> Option<usize> {
        match self.format {
            AddressFormat::SOCKADDR_IN => Some(IPV4_LEN),
            AddressFormat::SOCKADDR_IN6 => Some(IPV6_LEN),
            AddressFormat::FORMAT_UNSPEC => Some(PACKED_LEN),
            _ => None,
        }
    }

    /// What every name starts with, if they are text.
    pub fn prefix(&self) -> String {
        format!("{}://", self.scheme)
    }

    pub fn name(&self, address: &Address) -> Name {
        if self.format == AddressFormat::ADDR_STR {
            return Name::Text(address.to_string());
        }
        if self.format == AddressFormat::FORMAT_UNSPEC {
            // Only a caller with a single provider, or a name of its own choosing, has one that can't be packed.
            let packed = Parts::of(address).ok().and_then(|parts| parts.pack());
            return Name::Packed(packed.unwrap_or([0; PACKED_LEN]));
        }
        // A connected endpoint is bound to no port, and its name starts with its IP address, if any.
        let unbound = || {
            let ip = address.location().split('/').next().and_then(|ip| ip.parse().ok());
            SocketAddr::new(ip.or(self.home()).unwrap_or(Ipv4Addr::LOCALHOST.into()), 0)
        };
        Name::Socket(socket_of(address).unwrap_or_else(unbound))
    }

    fn home(&self) -> Option<IpAddr> {
        match self.sockets {
            Sockets::Real(ip) => Some(ip),
            Sockets::Pretended => Some(Ipv4Addr::LOCALHOST.into()),
            Sockets::Meaningless => None,
        }
    }

    /// The address of an endpoint here that has yet to be given a port.
    pub fn unbound(&self) -> Option<Address> {
        Address::new(&self.scheme, SocketAddr::new(self.home()?, 0)).ok()
    }

    /// The source of an offer that names none. MPICH reads every offer's, if it is text.
    pub fn any_source(&self) -> Option<Name> {
        let blank = || (self.format == AddressFormat::ADDR_STR).then(|| Name::Text(self.prefix()));
        self.unbound().map(|address| self.name(&address)).or_else(blank)
    }

    fn translate(&self, name: &Name) -> Option<Address> {
        let mut socket = match name {
            Name::Socket(socket) => *socket,
            Name::Packed(bytes) => return unpack(bytes).filter(|_| self.scheme == AUTO),
            Name::Text(text) if self.scheme == AUTO => {
                let fits = |address: &Address| {
                    self.format == AddressFormat::ADDR_STR
                        || Parts::of(address).is_ok_and(|parts| parts.pack().is_some())
                };
                return text
                    .parse()
                    .ok()
                    .filter(|address: &Address| address.scheme() == AUTO && fits(address));
            }
            Name::Text(text) => {
                let address = text
                    .parse::<Address>()
                    .ok()
                    .filter(|address| address.scheme() == self.scheme)?;
                match socket_of(&address).filter(|_| self.home().is_some()) {
                    Some(socket) => socket,
                    None => return (self.format == AddressFormat::ADDR_STR).then_some(address),
                }
            }
        };
        let (home, ip) =
            (self.home().filter(|home| home.is_ipv4() == socket.is_ipv4())?, socket.ip());
        if ip.is_unspecified() {
            socket.set_ip(home);
        } else if self.sockets == Sockets::Pretended && !ip.is_loopback() {
            // Unless shm was asked for, whoever names a network address expects to be on the network.
            (settings::is_chosen() && is_on_this_host(ip)).then(|| socket.set_ip(home))?;
        }
        Address::new(&self.scheme, socket).ok()
    }

    /// The address of the peer that `name` stands for.
    pub fn address(&self, name: &Name) -> Result<Address> {
        self.translate(name).filter(has_port).ok_or_else(|| {
            Code::EINVAL.because(format_args!("{name} is no {} peer's address", self.scheme))
        })
    }

    /// The address, provided that an endpoint of this domain could have it. On tcp, a known port
    /// with no IP address is that port on every interface.
    pub fn source(&self, name: &Name) -> Option<Address> {
        let address = self.translate(name)?;
        match (self.sockets, socket_of(&address), name) {
            (_, _, Name::Socket(any))
                if self.scheme == "tcp" && any.ip().is_unspecified() && any.port() != 0 =>
            {
                Address::new(&self.scheme, any).ok()
            }
            (Sockets::Real(ip), Some(socket), _) if socket.ip() != ip => None,
            _ => Some(address),
        }
    }

    /// The address, provided that this domain might reach it.
    pub fn destination(&self, name: &Name) -> Option<Address> {
        self.translate(name).filter(|address| match (self.sockets, socket_of(address)) {
            (Sockets::Real(ip), Some(socket)) => socket.ip().is_loopback() == ip.is_loopback(),
            _ => true,
        })
    }

    /// Whether the kernel would reach `destination` from this domain's IP address.
    pub fn is_on_route(&self, destination: &Address) -> bool {
        socket_of(destination)
            .and_then(route_to)
            .is_some_and(|ip| self.sockets == Sockets::Real(ip))
    }

    /// The address that `name` asks this domain to bind; `None` if it leaves the port open.
    pub fn wanted(&self, name: Option<&Name>) -> Result<Option<Address>> {
        let Some(name) = name.filter(|name| !name.is_blank()) else { return Ok(None) };
        let foreign = || Code::EINVAL.because(format_args!("this domain can't be at {name}"));
        Ok(Some(self.source(name).ok_or_else(foreign)?).filter(has_port))
    }

    /// Makes an object at the `wanted` address, or at a fresh one that this format can hold.
    pub fn bind<T>(
        &self,
        wanted: Option<Address>,
        open: impl Fn(Option<Address>) -> selvedge::Result<T>,
    ) -> Result<T> {
        if wanted.is_some() || self.sockets != Sockets::Pretended {
            return Ok(open(wanted)?);
        }
        for _ in 0..BIND_ATTEMPTS {
            let socket = SocketAddr::from((
                Ipv4Addr::LOCALHOST,
                random_u64()? as u16 | FIRST_EPHEMERAL_PORT,
            ));
            match open(Some(Address::new(&self.scheme, socket)?)) {
                Err(Error::AddressInUse(_)) => {}
                opened => return Ok(opened?),
            }
        }
        Err(Code::EADDRINUSE.because("no ephemeral port is free"))
    }
}

#[cfg(test)]
mod tests;
