//! Large messages in one copy, made by the receiver.

use std::io;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_core::Buffer;
use selvedge_engine::Offer;

use crate::chunks::{NO_CHUNK, SharedChunk};
use crate::link::Link;
use crate::sys::read_address;

impl Link {
    /// An offer is the buffer's address, then its pool chunk and its offset there.
    pub fn offer(&self, buffer: &Buffer) -> Option<Offer> {
        if self.is_foreign || !buffer.is_contiguous() {
            return None;
        }
        let site =
            buffer.site::<SharedChunk>().filter(|site| site.registration.share(&self.socket));
        let (chunk, offset) =
            site.map_or((NO_CHUNK, 0), |site| (site.registration.id, site.offset));
        Some(Offer([buffer.span_at(0).as_ptr().expose_provenance() as u64, chunk, offset as u64]))
    }

    /// Whether the offer names a chunk whose note has yet to be read.
    pub fn lacks_chunk(&self, Offer([_, chunk, _]): Offer) -> bool {
        chunk != NO_CHUNK && self.peer_chunks.get(chunk).is_none()
    }

    /// Whether only the kernel can copy what is offered, which costs more than a copy here.
    pub fn needs_kernel(&self, Offer([_, chunk, _]): Offer) -> bool {
        chunk == NO_CHUNK && self.readable_pid.get().is_some()
    }

    pub fn pull(
        &mut self,
        offer: Offer,
        at: usize,
        len: usize,
        into: &mut Buffer,
    ) -> Option<usize> {
        let Offer([address, chunk, offset]) = offer;
        let Some(pages) = self.peer_chunks.get(chunk) else {
            return self.read_heap(address.wrapping_add(at as u64), len, into, at);
        };
        let bytes = pages.span().skip(offset as usize).skip(at).take(len);
        into.write_at(at, bytes);
        Some(bytes.len())
    }

    fn read_heap(
        &mut self,
        address: u64,
        len: usize,
        into: &mut Buffer,
        at: usize,
    ) -> Option<usize> {
        self.note_refusal(read_address(self.readable_pid.get()?, address, len, into, at))
            .filter(|_| self.is_peer_unchanged())
    }

    /// Stops asking the kernel once it has forbidden a copy.
    pub fn note_refusal(&self, copied: io::Result<usize>) -> Option<usize> {
        if let Err(error) = &copied
            && matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS))
        {
            tracing::debug!(%error, "copies between processes are forbidden; using the ring");
            self.readable_pid.set(None);
        }
        copied.ok()
    }

    /// After a death or an exec, the pid names other memory.
    pub fn is_peer_unchanged(&self) -> bool {
        let process = self.pidfd.as_ref().unwrap_or(&self.socket);
        let exit = if self.pidfd.is_some() { PollFlags::IN } else { PollFlags::RDHUP };
        let mut signs = [PollFd::new(&self.socket, PollFlags::RDHUP), PollFd::new(process, exit)];
        poll(&mut signs, Some(&Timespec::default())) == Ok(0)
    }
}
