//! Large messages in one copy, made by the receiver.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_core::Buffer;
use selvedge_engine::Offer;

use crate::chunks::{NO_CHUNK, SharedChunk};
use crate::link::Link;
use crate::sys::read_process;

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
        chunk == NO_CHUNK && self.readable_pid.is_some()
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
        let copied =
            read_process(self.readable_pid?, address, len, into, at).inspect_err(|error| {
                if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) {
                    tracing::debug!(%error, "process_vm_readv is forbidden; using the ring");
                    self.readable_pid = None;
                }
            });
        // After a death or an exec, the pid names other memory.
        let process = self.pidfd.as_ref().unwrap_or(&self.socket);
        let exit = if self.pidfd.is_some() { PollFlags::IN } else { PollFlags::RDHUP };
        let mut signs = [PollFd::new(&self.socket, PollFlags::RDHUP), PollFd::new(process, exit)];
        copied.ok().filter(|_| poll(&mut signs, Some(&Timespec::default())) == Ok(0))
    }
}
