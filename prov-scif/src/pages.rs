//! The bytes of windows, this side's or the peer's.

use std::fmt;
use std::ops::Deref;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::param::page_size;
use selvedge_core::Memory;
use selvedge_core::provider::{Mapping, Origin, fence_bus};

use crate::access::Access;
use crate::backend::Hold;
use crate::error::errno_of;
use crate::{Connection, Error, Protection, RemoteOffset, Result, word};

/// Memory that the peer may change at any time, and so is never lent out as a slice.
#[derive(Debug)]
pub struct Pages(pub(crate) Memory);

fn failed(error: selvedge_core::Error) -> Error {
    let reason = match error {
        selvedge_core::Error::Forked => "it belongs to the parent process".into(),
        _ => error.to_string(),
    };
    Error::new(errno_of(&error), "use a window's memory", reason)
}

impl Pages {
    pub(crate) fn over(mapping: Mapping, len: usize) -> Result<Self> {
        Memory::over(mapping, len).map(Self).map_err(failed)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Stores `bytes` at `within`.
    pub fn copy_in(&self, within: usize, bytes: &[u8]) -> Result<()> {
        self.0.copy_in(within, bytes).map_err(failed)
    }

    /// Fills `out` from `within`.
    pub fn copy_out(&self, within: usize, out: &mut [u8]) -> Result<()> {
        self.0.copy_out(within, out).map_err(failed)
    }

    /// Reads the word at `within`, a multiple of 8, in one piece and before later loads.
    pub fn load(&self, within: usize) -> Result<u64> {
        self.0.load(within).inspect(|_| fence_bus()).map_err(failed)
    }

    /// Writes the word at `within`, a multiple of 8, in one piece and after earlier stores.
    pub fn store(&self, within: usize, value: u64) -> Result<()> {
        word::store(&self.0, within, value).map_err(failed)
    }

    /// One `read` from `fd` into up to `len` bytes at `within`. Returns the bytes read.
    pub fn read_fd(&self, fd: impl AsFd, within: usize, len: usize) -> Result<usize> {
        self.0.read_fd(fd, within, len).map_err(failed)
    }

    /// One `write` to `fd` of up to `len` bytes at `within`. Returns the bytes written.
    pub fn write_fd(&self, fd: impl AsFd, within: usize, len: usize) -> Result<usize> {
        self.0.write_fd(fd, within, len).map_err(failed)
    }
}

/// The peer's [`Pages`], mapped here. They keep the connection open, and the peer's window alive.
///
/// If the peer's node is lost, MPSS 4 takes the pages away, and the next access raises `SIGBUS`.
pub struct PeerPages {
    pages: Pages,
    _hold: Hold,
}

impl Deref for PeerPages {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        &self.pages
    }
}

/// Like [`PeerPages`], for a window that may only be read.
pub struct ReadOnlyPages {
    mapping: Mapping,
    len: usize,
    origin: Origin,
    _hold: Hold,
}

impl ReadOnlyPages {
    /// Fills `out` from `within`, before any later load.
    pub fn copy_out(&self, within: usize, out: &mut [u8]) -> Result<()> {
        self.origin.check().map_err(failed)?;
        let (bytes, size) = (self.mapping.span().take(self.len).skip(within), self.len);
        if bytes.len() < out.len() {
            let reason = format!("{} bytes at {within} lie outside its {size} bytes", out.len());
            return Err(Error::new(Errno::INVAL, "read a mapping", reason));
        }
        bytes.copy_to(out);
        fence_bus();
        Ok(())
    }
}

impl Connection {
    /// Maps `len` bytes of the peer's windows, from a page boundary, to read and write.
    pub fn map(&self, at: RemoteOffset, len: usize) -> Result<PeerPages> {
        let (mapping, _hold) = self.map_with(at, len, Protection::all())?;
        Ok(PeerPages { pages: Pages::over(mapping, len)?, _hold })
    }

    /// Like [`map`](Self::map), only to read.
    pub fn map_read_only(&self, at: RemoteOffset, len: usize) -> Result<ReadOnlyPages> {
        let (mapping, _hold) = self.map_with(at, len, Protection::READ)?;
        Ok(ReadOnlyPages { mapping, len, origin: Origin::current(), _hold })
    }

    fn map_with(&self, at: RemoteOffset, len: usize, needs: Protection) -> Result<(Mapping, Hold)> {
        let access = Access { verb: "map", len, local: None, remote: Some((at, needs)) };
        access.check_alignment(page_size())?;
        if len == 0 {
            return Err(Error::new(Errno::INVAL, access, "a mapping can't be empty"));
        }
        access.run(self, |_, offset| {
            let (mapping, window) = self.endpoint.clone().map(offset, len, needs)?;
            let witness = at.own_witness().map(|witness| witness.hold(self.endpoint.clone()));
            // In this order, so that a witness never outlives its window.
            Ok((mapping, Box::new((witness.transpose()?, window)) as Hold))
        })
    }
}

impl fmt::Debug for PeerPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerPages({} bytes)", self.len())
    }
}

impl fmt::Debug for ReadOnlyPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReadOnlyPages({} bytes)", self.len)
    }
}
