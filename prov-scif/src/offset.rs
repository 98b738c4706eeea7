//! Places in windows, and the connection that each belongs to.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::param::page_size;
use selvedge_core::Memory;
use selvedge_core::provider::random_u64;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::backend::{Connected, Near};
use crate::error::errno_of;
use crate::window::{register_error, whole_pages};
use crate::{Connection, Error, Protection, Result, Transfer, Window};

/// A place in a window of this side, made by [`Window::at`].
///
/// ```
/// # use selvedge_scif::*;
/// # fn f(connection: Connection, window: Window, token: Token) -> Result<()> {
/// connection.write_to(window.at(0), token.at(0), 64, Transfer::SYNC)
/// # }
/// ```
///
/// It can't be swapped with a remote one:
///
/// ```compile_fail,E0308
/// # use selvedge_scif::*;
/// # fn f(connection: Connection, window: Window, token: Token) -> Result<()> {
/// connection.write_to(token.at(0), window.at(0), 64, Transfer::SYNC)
/// # }
/// ```
///
/// And an address is neither:
///
/// ```compile_fail,E0308
/// # use selvedge_scif::*;
/// # fn f(connection: Connection, bytes: &[u8], token: Token) -> Result<()> {
/// connection.write_to(bytes.as_ptr() as u64, token.at(0), 64, Transfer::SYNC)
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct LocalOffset<'w> {
    pub(crate) window: &'w Window,
    pub(crate) within: usize,
}

/// A place in a window of the peer, made by [`Token::at`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteOffset {
    token: Option<Token>,
    offset: u64,
}

impl RemoteOffset {
    /// An offset that a peer written in C got from `scif_register`. It is never a pointer.
    pub fn from_raw(offset: u64) -> Self {
        Self { token: None, offset }
    }

    /// Whether `len` bytes from here touch the unused rest of the window's last page, which the
    /// drivers take for a part of the window.
    fn touches_padding(self, len: usize) -> bool {
        self.token.is_some_and(|token| {
            let within = self.offset - token.offset;
            let padded = whole_pages(token.len as usize).map_or(u64::MAX, |len| len as u64);
            within.max(token.len) < within.saturating_add(len as u64).min(padded)
        })
    }
}

/// Describes a window to the peer. It is refused on any connection but the window's own.
///
/// Offsets are used again, so a token that outlives its window reaches the next one at its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub(crate) owner: Identity,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) protection: Protection,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TokenBytes {
    version: u8,
    protection: u8,
    owner: U64,
    offset: U64,
    len: U64,
}

const TOKEN_VERSION: u8 = 1;

impl Token {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = size_of::<TokenBytes>();

    /// The place `within` bytes from the window's start.
    pub fn at(self, within: usize) -> RemoteOffset {
        RemoteOffset { token: Some(self), offset: self.offset.saturating_add(within as u64) }
    }

    /// The window's length in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// What transfers may do to the window.
    pub fn protection(&self) -> Protection {
        self.protection
    }

    /// The window's start in its owner's offset space.
    pub fn raw_offset(&self) -> u64 {
        self.offset
    }

    /// The form to send to the peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        transmute!(TokenBytes {
            version: TOKEN_VERSION,
            protection: self.protection.bits(),
            owner: self.owner.0.into(),
            offset: self.offset.into(),
            len: self.len.into(),
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bad = |reason| Error::new(Errno::INVAL, "read a token", reason);
        if let Some(version) = bytes.first().filter(|version| **version != TOKEN_VERSION) {
            return Err(bad(format!("it has format {version}; this build reads {TOKEN_VERSION}")));
        }
        let read = TokenBytes::read_from_bytes(bytes)
            .map_err(|_| bad(format!("a token is {} bytes, not {}", Self::LEN, bytes.len())))?;
        Ok(Self {
            owner: Identity(read.owner.get()),
            offset: read.offset.get(),
            len: read.len.get(),
            protection: Protection::from_bits_truncate(read.protection),
        })
    }
}

/// A random name for one end of a connection. Ports and offsets won't do: both are used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity(u64);

/// Each end shows its identity in a window here, which leaves the stream to the program.
const IDENTITY_OFFSET: u64 = 0x3fff_ffff_0000_0000;

pub(crate) struct Identities {
    pub own: Identity,
    /// The peer's, or 0 until it has been read.
    peer: AtomicU64,
}

impl Identities {
    pub fn publish(endpoint: &dyn Connected) -> Result<Self> {
        let publish = || {
            let own = random_u64().map_err(|error| errno_of(&error))? | 1;
            match endpoint.register(page_size(), Some(IDENTITY_OFFSET), Protection::READ) {
                // What the peer sent before it went can still be received.
                Err(Errno::CONNRESET) => {}
                // The window keeps its page once that is unmapped, and ends with the connection.
                registered => Memory::over(registered?.0, size_of::<u64>())
                    .and_then(|page| page.copy_in(0, &own.to_le_bytes()))
                    .map_err(|error| errno_of(&error))?,
            }
            Ok(Self { own: Identity(own), peer: AtomicU64::new(0) })
        };
        publish().map_err(|errno| {
            register_error(errno, page_size(), Some(IDENTITY_OFFSET), Protection::READ)
        })
    }

    fn is_peer(&self, endpoint: &dyn Connected, claimed: Identity) -> Result<bool, Errno> {
        if self.peer.load(Relaxed) == 0 {
            let mut word = [0; 8];
            let near = Near::ReadToMemory(&mut word);
            match endpoint.transfer(near, IDENTITY_OFFSET, Transfer::USE_CPU) {
                Err(Errno::NXIO) => return Ok(false),
                read => read?,
            }
            self.peer.store(u64::from_le_bytes(word), Relaxed);
        }
        Ok(self.peer.load(Relaxed) == claimed.0)
    }
}

/// An access through windows, with what it takes to check it and to explain its failure.
pub(crate) struct Access<'a> {
    pub verb: &'static str,
    pub len: usize,
    /// Each side that it touches, with the protection that it needs there.
    pub local: Option<(LocalOffset<'a>, Protection)>,
    pub remote: Option<(RemoteOffset, Protection)>,
}

impl fmt::Display for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} bytes", self.verb, self.len)
    }
}

impl Access<'_> {
    /// Calls `body` with the raw local and remote offsets, if they belong to `connection`.
    pub fn run<T>(
        &self,
        connection: &Connection,
        body: impl FnOnce(u64, u64) -> Result<T, Errno>,
    ) -> Result<T> {
        let Connection { endpoint, identities, .. } = connection;
        let foreign = |reason| Err(Error::new(Errno::XDEV, self, reason));
        let local = self.local.map(|(at, _)| at.window.token().at(at.within));
        if self.local.is_some_and(|(at, _)| at.window.token().owner != identities.own) {
            return foreign("the local window belongs to another connection");
        }
        match self.remote.and_then(|(at, _)| at.token).map(|token| token.owner) {
            Some(owner) if owner == identities.own => {
                return foreign("the token is of this side's own window, not the peer's");
            }
            Some(owner)
                if !identities.is_peer(&**endpoint, owner).map_err(|e| self.explain(e))? =>
            {
                return foreign("the token belongs to another connection");
            }
            _ => {}
        }
        let places = [local, self.remote.map(|(at, _)| at)];
        if places.iter().flatten().any(|at| at.touches_padding(self.len)) {
            return Err(self.explain(Errno::NXIO));
        }
        let [local, remote] = places.map(|at| at.map_or(0, |at| at.offset));
        // The drivers add these up as signed numbers.
        if local.max(remote).saturating_add(self.len as u64) > i64::MAX as u64 {
            return Err(self.explain(Errno::NXIO));
        }
        body(local, remote).map_err(|errno| self.explain(errno))
    }

    fn explain(&self, errno: Errno) -> Error {
        let local = self.local.map(|(at, needs)| ("local", at.window.token().at(at.within), needs));
        let remote = self.remote.map(|(at, needs)| ("peer's", at, needs));
        let by_token = local.into_iter().chain(remote).find_map(|(side, at, needs)| {
            let (token, len) = (at.token?, self.len);
            let (within, size) = (at.offset - token.offset, token.len);
            match errno {
                Errno::NXIO if within.saturating_add(len as u64) > size => Some(format!(
                    "{len} bytes at {within} run past the end of the {side} window of {size} bytes"
                )),
                Errno::PERM if !token.protection.contains(needs) => {
                    Some(format!("the {side} window was registered without {needs}"))
                }
                _ => None,
            }
        });
        let reason = match (by_token, errno, self.remote) {
            (Some(reason), ..) => reason,
            (_, Errno::NXIO, Some((RemoteOffset { token: Some(_), offset }, _))) => {
                format!("offset {offset:#x} lies in no window of the peer; it has unregistered it")
            }
            (_, Errno::NXIO, Some((RemoteOffset { offset, .. }, _))) => format!(
                "offset {offset:#x} lies in no window of the peer; offsets come from its register call"
            ),
            (_, Errno::PERM, Some((_, needs))) => {
                format!("a window in the range was registered without {needs}")
            }
            _ => return Error::plain(errno, self),
        };
        Error::new(errno, self, reason)
    }

    /// Refuses offsets that are not multiples of `unit`.
    pub fn check_alignment(&self, unit: usize) -> Result<()> {
        let (local, remote) = (self.local.map(|(at, _)| at.within as u64), self.remote);
        let mut offsets = local.into_iter().chain(remote.map(|(at, _)| at.offset));
        offsets.find(|offset| !offset.is_multiple_of(unit as u64)).map_or(Ok(()), |offset| {
            let reason = format!("offset {offset:#x} is not a multiple of {unit}");
            Err(Error::new(Errno::INVAL, self, reason))
        })
    }
}
