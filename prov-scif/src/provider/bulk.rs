//! Frames that are too large for the ring: large messages, and RMA on a region that is no window.
//!
//! The body goes by one transfer, from where it lies to a slot of a window at the peer. After the
//! fence, a small frame in the ring says where it is, and so keeps its place in the order.

use selvedge_core::provider::Span;
use selvedge_engine::{FrameHeader, Outgoing};

use crate::{Connection, Initiator, Pages, Result, Token, Transfer};

const SLOT: usize = 256 << 10;
const SLOTS: usize = 4;
const LINE: usize = 64;
/// Room before a body, for its prefix and its alignment.
const MARGIN: usize = 4 * LINE;
pub(super) const MAX_PAYLOAD: usize = SLOT - MARGIN;

/// The peer's window.
pub(super) struct BulkSender {
    token: Token,
    sent: usize,
    freed: usize,
}

impl BulkSender {
    pub fn new(token: Token) -> Self {
        Self { token, sent: 0, freed: 0 }
    }

    pub fn has_slot(&self) -> bool {
        self.sent - self.freed < SLOTS
    }

    /// Returns whether any slot was in use.
    pub fn free_slot(&mut self) -> bool {
        let was_used = self.freed < self.sent;
        self.freed += usize::from(was_used);
        was_used
    }

    /// Moves the body, and lends `push` the frame for the ring.
    pub fn send<R>(
        &mut self,
        connection: &Connection,
        frame: Outgoing<'_>,
        push: impl FnOnce(Outgoing<'_>) -> R,
    ) -> Result<R> {
        // DMA is direct only where source and destination lie alike within a cache line.
        let at = self.sent % SLOTS * SLOT + MARGIN - LINE + frame.body.as_ptr().addr() % LINE;
        connection.write_span(frame.body, self.token.at(at), Transfer::USE_CACHE)?;
        connection.fence(Initiator::This)?;
        self.sent += 1;
        let place = FrameHeader::private([at as u64, frame.body.len() as u64]);
        Ok(push(Outgoing::new(place, &frame.header.to_bytes(), frame.prefix.into())))
    }
}

/// This side's window, which is made only once the peer has such a frame.
pub(super) struct BulkReceiver(pub Pages);

impl BulkReceiver {
    pub const SIZE: usize = SLOTS * SLOT;

    /// The frame that one in the ring stands for; `None` if that is malformed.
    pub fn frame(&self, [at, len]: [u64; 2], lead: Span<'_>) -> Option<(FrameHeader, Span<'_>)> {
        let ((header, prefix), Pages(memory)) = (FrameHeader::split_off(lead)?, &self.0);
        let start = (at as usize).checked_sub(prefix.len())?;
        let len = (len as usize).checked_add(prefix.len()).filter(|len| *len <= MAX_PAYLOAD)?;
        memory.copy_span_in(start, prefix).ok()?;
        Some((header, memory.span(start, len).ok()?))
    }
}
