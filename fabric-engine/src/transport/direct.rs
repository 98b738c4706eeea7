//! Accesses that this process makes to a local peer's region by itself, while it waits.

use selvedge_core::provider::Span;
use selvedge_core::{Access, Buffer, Memory};

/// One such access.
pub struct Direct<'a> {
    /// The region's key.
    pub key: u64,
    /// The region's first byte is at its token's `first_offset`.
    pub offset: u64,
    pub len: usize,
    pub access: Access,
    pub action: Action<'a>,
}

pub enum Action<'a> {
    /// Fills a buffer from an offset on.
    Read(&'a mut Buffer, usize),
    Write(Span<'a>),
    Update(&'a mut dyn Update),
}

/// An atomic, which needs the memory mapped.
pub trait Update {
    /// Returns false, having changed nothing, if it is not possible there.
    fn apply(&mut self, memory: &Memory, start: usize) -> bool;
}

/// What came of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reached {
    /// So many bytes were moved: all of them, or those of the next part of a buffer that is not one slice.
    Moved(usize),
    /// Nothing happened. The peer's engine has to serve it, or to name its fault.
    Declined,
    /// The region closed meanwhile. It may have been carried out.
    Revoked,
}

impl Direct<'_> {
    /// Carries it out at `start` of the region's mapped memory.
    #[inline(always)]
    pub fn apply(self, memory: &Memory, start: usize) -> Reached {
        let is_done = match self.action {
            Action::Read(buffer, at) => {
                memory.span(start, self.len).map(|bytes| buffer.write_at(at, bytes)).is_ok()
            }
            Action::Write(bytes) => memory.copy_span_in(start, bytes).is_ok(),
            Action::Update(update) => update.apply(memory, start),
        };
        if is_done { Reached::Moved(self.len) } else { Reached::Declined }
    }
}
