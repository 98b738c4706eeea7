//! Copies to and from the peer's windows.

use selvedge_core::provider::Span;

use crate::access::Access;
use crate::backend::Near;
use crate::room::Room;
use crate::{Connection, LocalOffset, Protection, RemoteOffset, Result};

bitflags::bitflags! {
    /// How a transfer is made.
    ///
    /// With none of these it is queued for DMA and lands later, in any order. Until a
    /// [fence](Connection::fence) or [signal](Connection::signal) has covered it, don't read its
    /// destination or change its source.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Transfer: u8 {
        /// The CPU copies, which suits a few bytes.
        const USE_CPU = 1;
        /// The driver keeps ordinary memory pinned, for the next transfer from it.
        const USE_CACHE = 1 << 1;
        /// It has landed when the call returns.
        const SYNC = 1 << 2;
        /// Its last cache line lands last.
        const ORDERED = 1 << 3;
    }
}

/// A range can run on into a window that was [put](Self::register_at) next to its first, if that is
/// of whole pages. A transfer of no bytes succeeds. A driver can fail one after it has copied a part.
impl Connection {
    /// Copies `len` bytes from the peer's window to a local one.
    pub fn read_from(
        &self,
        local: LocalOffset<'_>,
        remote: RemoteOffset,
        len: usize,
        how: Transfer,
    ) -> Result<()> {
        let (local, remote) = (Some((local, Protection::WRITE)), Some((remote, Protection::READ)));
        let near = |offset| Near::ReadToWindow { offset, len };
        self.transfer(Access { verb: "read", len, local, remote }, near, how)
    }

    /// Copies `len` bytes from a local window to the peer's.
    pub fn write_to(
        &self,
        local: LocalOffset<'_>,
        remote: RemoteOffset,
        len: usize,
        how: Transfer,
    ) -> Result<()> {
        let (local, remote) = (Some((local, Protection::READ)), Some((remote, Protection::WRITE)));
        let near = |offset| Near::WriteFromWindow { offset, len };
        self.transfer(Access { verb: "write", len, local, remote }, near, how)
    }

    /// Fills ordinary memory from the peer's window. It is always [`SYNC`](Transfer::SYNC), since
    /// nothing may write to `room` once its borrow has ended.
    pub fn vread_from(&self, room: &mut [u8], remote: RemoteOffset, how: Transfer) -> Result<()> {
        self.read_room(room.into(), remote, how)
    }

    pub(crate) fn read_room(
        &self,
        room: Room<'_>,
        remote: RemoteOffset,
        how: Transfer,
    ) -> Result<()> {
        let (len, remote) = (room.len(), Some((remote, Protection::READ)));
        let access = Access { verb: "read", len, local: None, remote };
        self.transfer(access, |_| Near::ReadToMemory(room), how)
    }

    /// Copies ordinary memory to the peer's window.
    pub fn vwrite_to(&self, bytes: &[u8], remote: RemoteOffset, how: Transfer) -> Result<()> {
        self.write_span(bytes.into(), remote, how)
    }

    pub(crate) fn write_span(
        &self,
        bytes: Span<'_>,
        remote: RemoteOffset,
        how: Transfer,
    ) -> Result<()> {
        let remote = Some((remote, Protection::WRITE));
        let access = Access { verb: "write", len: bytes.len(), local: None, remote };
        self.transfer(access, |_| Near::WriteFromMemory(bytes), how)
    }

    fn transfer<'a>(
        &self,
        access: Access<'_>,
        near: impl FnOnce(u64) -> Near<'a>,
        how: Transfer,
    ) -> Result<()> {
        access.run(self, |local, remote| match access.len {
            0 => Ok(()),
            _ => self.endpoint.transfer(near(local), remote, how & Transfer::all()),
        })
    }
}
