use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::message::post_builders;
use crate::{AccessFault, Buffer, Error, Post, Result};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Read it, and fetch from it with atomics.
        const READ = 1;
        /// Write it, and change it with atomics.
        const WRITE = 1 << 1;
    }
}

/// Names a region to a peer: its key, length and rights. Whoever holds it can reach the region.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token {
    key: u64,
    len: u64,
    first_offset: u64,
    access: Access,
    device_key: Option<u32>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TokenBytes {
    version: u8,
    access: u8,
    key: U64,
    len: U64,
    first_offset: U64,
    has_device_key: u8,
    device_key: U32,
}

const TOKEN_VERSION: u8 = 1;

impl Token {
    /// The token of a region, as its provider makes it.
    #[doc(hidden)]
    pub fn new(key: u64, len: u64, access: Access) -> Self {
        Self { key, len, first_offset: 0, access, device_key: None }
    }

    /// A token made from a key alone. Only the target checks range and rights.
    pub fn from_key(key: u64) -> Self {
        Self::new(key, u64::MAX, Access::all())
    }

    /// Sets [`first_offset`](Self::first_offset).
    #[doc(hidden)]
    pub fn with_first_offset(self, first_offset: u64) -> Self {
        Self { first_offset, ..self }
    }

    /// The offset of the region's first byte: 0 unless its options said otherwise.
    pub fn first_offset(&self) -> u64 {
        self.first_offset
    }

    /// Adds the key by which a device serves the region without its program.
    #[doc(hidden)]
    pub fn with_device_key(self, device_key: Option<u32>) -> Self {
        Self { device_key, ..self }
    }

    /// That key, if there is one.
    #[doc(hidden)]
    pub fn device_key(&self) -> Option<u32> {
        self.device_key
    }

    /// The key that the target checks.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The region's length in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// The rights that it was registered with.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The place at `offset`. The region's first byte is at [`first_offset`](Self::first_offset).
    pub fn at(self, offset: u64) -> Remote {
        Remote { token: self, offset }
    }

    /// Checks an access of `len` bytes at `offset`.
    #[doc(hidden)]
    #[inline]
    pub fn permits(&self, access: Access, offset: u64, len: u64) -> Result<(), AccessFault> {
        if !self.access.contains(access) {
            return Err(AccessFault::Rights);
        }
        let end = offset.checked_sub(self.first_offset).and_then(|start| start.checked_add(len));
        end.filter(|end| *end <= self.len).map(drop).ok_or(AccessFault::Range)
    }

    /// The form to send to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (key, len) = (self.key.into(), self.len.into());
        let (has_device_key, device_key) =
            (self.device_key.is_some().into(), self.device_key.unwrap_or(0).into());
        TokenBytes {
            version: TOKEN_VERSION,
            access: self.access.bits(),
            key,
            len,
            first_offset: self.first_offset.into(),
            has_device_key,
            device_key,
        }
        .as_bytes()
        .into()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some(version) = bytes.first().filter(|version| **version != TOKEN_VERSION) {
            let reason =
                format!("the token has format {version}; this build reads {TOKEN_VERSION}");
            return Err(Error::invalid(reason));
        }
        let read = TokenBytes::read_from_bytes(bytes).map_err(|_| {
            let (expected, given) = (size_of::<TokenBytes>(), bytes.len());
            Error::invalid(format!("a token is {expected} bytes, not {given}"))
        })?;
        let token =
            Self::new(read.key.get(), read.len.get(), Access::from_bits_truncate(read.access))
                .with_first_offset(read.first_offset.get());
        Ok(token.with_device_key((read.has_device_key != 0).then_some(read.device_key.get())))
    }
}

/// Leaves the key out, since logs travel further than tokens should.
impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Token");
        fields.field("size", &self.len).field("access", &self.access).finish_non_exhaustive()
    }
}

/// A place in a peer's region, made by [`Token::at`]. It is never a pointer.
///
/// ```
/// # use selvedge_core::*;
/// # fn f(token: Token, bytes: Vec<u8>) -> Rma {
/// Rma::new(bytes, token.at(64))
/// # }
/// ```
///
/// A pointer is no offset:
///
/// ```compile_fail,E0308
/// # use selvedge_core::*;
/// # fn f(token: Token, bytes: Vec<u8>, pointer: *const u8) -> Rma {
/// Rma::new(bytes, token.at(pointer))
/// # }
/// ```
///
/// And a number is no place:
///
/// ```compile_fail,E0308
/// # use selvedge_core::*;
/// # fn f(bytes: Vec<u8>, pointer: *const u8) -> Rma {
/// Rma::new(bytes, pointer as u64)
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Remote {
    /// The region.
    pub token: Token,
    /// The offset. The region's first byte is at [`Token::first_offset`].
    pub offset: u64,
}

/// A read or write of a peer's region.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Rma {
    #[doc(hidden)]
    pub buffer: Buffer,
    #[doc(hidden)]
    pub remote: Remote,
    /// If it has a list, which takes the place of `remote`.
    #[doc(hidden)]
    pub ranges: Option<Box<[(Remote, usize)]>>,
    #[doc(hidden)]
    pub data: Option<u64>,
    #[doc(hidden)]
    pub post: Post,
}

impl Rma {
    /// Moves all of `buffer` to or from `remote`.
    #[inline]
    pub fn new(buffer: impl Into<Buffer>, remote: Remote) -> Self {
        Self { buffer: buffer.into(), remote, ranges: None, data: None, post: Post::default() }
    }

    /// The most ranges in one post.
    pub const MAX_RANGES: usize = 1 << 16;

    /// Moves `buffer` to or from a list of places and lengths, which may be in several regions of one peer. The
    /// ranges take its bytes in order, and their lengths must add up to its own. A [chain](Buffer::chain) scatters
    /// this side too.
    ///
    /// The post completes once. If a range is refused, it fails with that fault, and others may have been moved.
    pub fn ranges(
        buffer: impl Into<Buffer>,
        ranges: impl IntoIterator<Item = (Remote, usize)>,
    ) -> Self {
        let ranges = ranges.into_iter().take(Self::MAX_RANGES + 1).collect();
        Self { ranges: Some(ranges), ..Self::new(buffer, Token::from_key(0).at(0)) }
    }

    /// Makes a write give the target an entry with this word, once the bytes have landed. A list of
    /// [ranges](Self::ranges) takes none.
    pub fn data(self, data: impl Into<Option<u64>>) -> Self {
        Self { data: data.into(), ..self }
    }

    post_builders!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_serialising_and_damage_is_named() {
        let token = Token::new(0x1122_3344_5566_7788, 4096, Access::WRITE)
            .with_device_key(Some(0))
            .with_first_offset(7);
        let mut bytes = token.to_bytes();
        assert_eq!(Token::from_bytes(&bytes), Ok(token));
        assert!(Token::from_bytes(&bytes[..5]).unwrap_err().to_string().contains("not 5"));
        bytes[0] = 9;
        assert!(Token::from_bytes(&bytes).unwrap_err().to_string().contains("format 9"));
    }

    #[test]
    fn ranges_are_checked_without_overflow() {
        let token = Token::new(1, 16, Access::READ);
        assert_eq!(token.permits(Access::READ, 16, 0), Ok(()));
        assert_eq!(token.permits(Access::READ, 9, 8), Err(AccessFault::Range));
        assert_eq!(token.permits(Access::READ, u64::MAX, 2), Err(AccessFault::Range));
        assert_eq!(token.permits(Access::WRITE, 0, 1), Err(AccessFault::Rights));
    }
}
