//! Reads and writes of a peer's region.
//!
//! A device may move the bytes by itself. Whatever it declines or fails to move goes in frames. The
//! target then checks it, and so can name the fault, which a device's error does not. But a write that
//! may have landed is never repeated.

use selvedge_core::provider::Span;
use selvedge_core::{Access, AccessFault, Memory};

use super::Regions;
use crate::transport::{Direction, Far};
use crate::util::{OpKey, Word};
use crate::wire::{Frame, RemoteRange, Violation};

/// The initiator's side.
pub(crate) struct RmaInitiator {
    direction: Direction,
    range: RemoteRange,
    data: Option<u64>,
    /// Until the device has been asked, the key by which it could do the work.
    device_key: Option<u32>,
    /// Bytes of a write that have left.
    written: usize,
}

impl RmaInitiator {
    pub fn new(
        direction: Direction,
        range: RemoteRange,
        data: Option<u64>,
        device_key: Option<u32>,
    ) -> Self {
        debug_assert!(direction == Direction::Write || data.is_none());
        Self { direction, range, data, device_key, written: 0 }
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn written(&self) -> usize {
        self.written
    }

    /// The place for a device to reach, the first time that it is asked for.
    pub fn poll_move(&mut self) -> Option<Far> {
        let RemoteRange { key, offset, len } = self.range;
        let device_key = self.device_key.take().filter(|_| len > 0)?;
        Some(Far::Region { key, device_key, offset })
    }

    /// The device has moved the bytes. Returns whether that is all: a write with data still needs an
    /// empty last frame, which makes the target's entry.
    pub fn handle_moved(&mut self) -> bool {
        self.written = self.range.len;
        self.data.is_none()
    }

    /// The next frame. That of a write carries bytes from [`written`](Self::written) on.
    pub fn frame(&self, op: OpKey) -> Frame {
        let (op, &Self { range, data, written: at, .. }) = (op.word(), self);
        match self.direction {
            Direction::Read => Frame::Read { op, range },
            Direction::Write => Frame::Write { op, range, at, data },
        }
    }

    /// That frame has gone, with `len` bytes. Returns whether it was the last.
    pub fn sent(&mut self, len: usize) -> bool {
        self.written += len;
        debug_assert!(self.written <= self.range.len);
        self.direction == Direction::Read || self.written == self.range.len
    }
}

/// The target's side, for one peer. Every frame's key, range and rights are checked anew.
#[derive(Default)]
pub(crate) struct RmaTarget {
    /// What the peer's current write has broken, if anything.
    fault: Option<AccessFault>,
}

impl RmaTarget {
    /// Stores part of a write. Returns its outcome, once that was the last.
    pub fn handle_write(
        &mut self,
        regions: &Regions,
        range: RemoteRange,
        at: usize,
        body: Span<'_>,
    ) -> Result<Option<Result<(), AccessFault>>, Violation> {
        let left =
            range.len.checked_sub(at + body.len()).ok_or("more bytes than its write holds")?;
        if self.fault.is_none() {
            let store = |(memory, start): (&Memory, usize)| {
                memory.copy_span_in(start + at, body).map_err(|_| AccessFault::Range)
            };
            self.fault = regions.open(range, Access::WRITE).and_then(store).err();
        }
        Ok((left == 0).then(|| self.fault.take().map_or(Ok(()), Err)))
    }

    /// Where the bytes of a write go from `at` on, if they go anywhere.
    pub fn room_for_write<'a>(
        &self,
        regions: &'a Regions,
        range: RemoteRange,
        at: usize,
    ) -> Option<Span<'a>> {
        Some(regions.span(range, Access::WRITE).ok().filter(|_| self.fault.is_none())?.skip(at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANGE: RemoteRange = RemoteRange { key: 7, offset: 0, len: 8 };

    #[test]
    fn a_device_is_asked_once_and_data_still_takes_a_frame() {
        let mut write = RmaInitiator::new(Direction::Write, RANGE, Some(1), Some(2));
        assert!(write.poll_move().is_some() && write.poll_move().is_none());
        assert!(!write.handle_moved());
        assert!(matches!(write.frame(OpKey::default()), Frame::Write { at: 8, .. }));
        assert!(write.sent(0));
    }

    #[test]
    fn a_fault_spoils_the_rest_of_its_write_and_not_the_next() {
        let (mut target, (regions, memory)) = (RmaTarget::default(), Regions::with_one(7, 8));
        let mut write = |regions, at| target.handle_write(regions, RANGE, at, b"abcd".into());
        let none = Regions::default();
        assert_eq!(write(&none, 0), Ok(None));
        assert_eq!(write(&regions, 4), Ok(Some(Err(AccessFault::Key))));
        assert_eq!(memory.span(0, 8).unwrap().to_vec(), [0; 8]);
        assert_eq!([write(&regions, 0), write(&regions, 4)], [Ok(None), Ok(Some(Ok(())))]);
        assert_eq!(memory.span(0, 8).unwrap().to_vec(), b"abcdabcd");
        assert!(write(&regions, 5).is_err());
    }
}
