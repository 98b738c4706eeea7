//! Places in windows, and the tokens that describe windows.

use rustix::io::Errno;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::identity::Identity;
use crate::window::whole_pages;
use crate::witness::Witness;
use crate::{Error, Protection, Result, Window};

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
    pub(crate) token: Option<Token>,
    pub(crate) offset: u64,
}

impl RemoteOffset {
    /// An offset that a peer written in C got from `scif_register`. It is never a pointer.
    /// Unlike a token, it reaches whatever window is there at the time.
    pub fn from_raw(offset: u64) -> Self {
        Self { token: None, offset }
    }

    /// The witness of the window that this place lies in, if that has one.
    pub(crate) fn own_witness(self) -> Option<Witness> {
        self.token.filter(|token| self.offset - token.offset < token.len)?.witness
    }

    /// Whether `len` bytes from here touch the unused rest of the window's last page, which the
    /// drivers take for a part of the window.
    pub(crate) fn touches_padding(self, len: usize) -> bool {
        self.token.is_some_and(|token| {
            let within = self.offset - token.offset;
            let padded = whole_pages(token.len as usize).map_or(u64::MAX, |len| len as u64);
            within.max(token.len) < within.saturating_add(len as u64).min(padded)
        })
    }
}

/// Describes a window to the peer. It is refused on any connection but the window's own, and once
/// the window is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token {
    pub(crate) owner: Identity,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) protection: Protection,
    /// Only a window at an offset of the program's choosing needs one.
    pub(crate) witness: Option<Witness>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TokenBytes {
    version: u8,
    protection: u8,
    owner: U64,
    offset: U64,
    len: U64,
    witness: [u8; Witness::LEN],
}

const TOKEN_VERSION: u8 = 1;

impl Token {
    /// The length of [`to_bytes`](Self::to_bytes), in every release.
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
            witness: Witness::to_bytes(self.witness),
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
            witness: Witness::from_bytes(read.witness),
        })
    }
}
