//! Registered memory.

use std::ops::Range;
use std::rc::Rc;

use super::State;
use super::memory::{Locked, Process};
use crate::abi::*;
use crate::call::{Answer, Handle, Pointer};
use crate::profile::Network;

pub(super) struct Region {
    pub file: Handle,
    bytes: Range<Pointer>,
    /// The address by which requests name its first byte.
    known_as: u64,
    access: u32,
    _locked: Locked,
}

impl State {
    pub(super) fn register(
        &mut self,
        owner: Rc<Process>,
        file: Handle,
        bytes: Range<Pointer>,
        known_as: u64,
        access: u32,
    ) -> Answer {
        // `efa_alloc_mr` in hw/efa/efa_verbs.c.
        if self.profile.network == Network::Efa && access & !IBV_ACCESS_LOCAL_WRITE != 0 {
            return Err(libc::EOPNOTSUPP);
        }
        let lacks_local_write =
            access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) == IBV_ACCESS_REMOTE_WRITE;
        if bytes.is_empty()
            || lacks_local_write
            || !(bytes.start ^ known_as as usize).is_multiple_of(4096)
        {
            return Err(libc::EINVAL);
        }
        let _locked = owner.lock(bytes.start, bytes.len())?;
        Ok(self.regions.add(Region { file, bytes, known_as, access, _locked }))
    }

    /// Where a segment lies, if a region of this file's holds it and allows the access. An empty one needs none.
    pub(super) fn locate(
        &self,
        file: Handle,
        Sge { addr, length, lkey }: Sge,
        access: u32,
    ) -> Option<Pointer> {
        if length == 0 {
            return Some(0);
        }
        let region =
            self.regions.objects.get(&(lkey as Handle)).filter(|region| region.file == file)?;
        let offset = addr.checked_sub(region.known_as)? as usize;
        let is_allowed = region.access & access == access
            && offset.checked_add(length as usize)? <= region.bytes.len();
        is_allowed.then(|| region.bytes.start + offset)
    }
}
