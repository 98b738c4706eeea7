//! Reads and writes of a peer's region.
//!
//! This process may copy the bytes itself, or a device may move them. Whatever they decline or fail to move goes
//! in frames. The target then checks it, and so can name the fault, which a device's error does not. But a write
//! that may have landed is never repeated.
//!
//! The ranges of a list go one after another, without waiting. The target answers each, in order.

use selvedge_core::provider::Span;
use selvedge_core::{Access, AccessFault, Buffer, Memory};

use super::Regions;
use crate::transport::direct::{Action, Direct};
use crate::transport::{Direction, Far};
use crate::util::{OpKey, Word};
use crate::wire::{Frame, RemoteRange, Violation};

/// The most that is copied at a time. Other threads get the lock in between, and a region that closes waits no longer.
pub(crate) const PIECE: usize = 256 << 10;

/// The next piece of `range`, of which `done` bytes have been moved. It starts at `at` in `buffer`.
#[inline(always)]
pub(crate) fn piece(
    direction: Direction,
    range: RemoteRange,
    done: usize,
    buffer: &mut Buffer,
    at: usize,
) -> Direct<'_> {
    let most = PIECE.min(range.len - done);
    let (len, access, action) = match direction {
        Direction::Read => (most, Access::READ, Action::Read(buffer, at)),
        Direction::Write => {
            let bytes = buffer.span_at(at).take(most);
            (bytes.len(), Access::WRITE, Action::Write(bytes))
        }
    };
    Direct { key: range.key, offset: range.offset.wrapping_add(done as u64), len, access, action }
}

/// A range of a list, and where its bytes start in the buffer.
#[derive(Clone, Copy, Default)]
struct Cursor {
    index: usize,
    start: usize,
}

struct List {
    ranges: Vec<RemoteRange>,
    leaving: Cursor,
    /// The oldest that has been neither copied nor answered.
    oldest: Cursor,
    fault: Option<AccessFault>,
}

impl List {
    fn after(&self, Cursor { index, start }: Cursor) -> Cursor {
        Cursor { index: index + 1, start: start + self.ranges[index].len }
    }
}

/// The initiator's side.
pub(crate) struct RmaInitiator {
    direction: Direction,
    /// The one that is leaving.
    range: RemoteRange,
    data: Option<u64>,
    /// Until the device has been asked, the key by which it could do the work.
    device_key: Option<u32>,
    /// Bytes of that range which have been copied, or have left in frames.
    done: usize,
    /// Whether the rest is left to a device or to the target.
    is_handed_over: bool,
    list: Option<Box<List>>,
}

impl RmaInitiator {
    pub fn new(
        direction: Direction,
        range: RemoteRange,
        data: Option<u64>,
        device_key: Option<u32>,
    ) -> Self {
        debug_assert!(direction == Direction::Write || data.is_none());
        Self { direction, range, data, device_key, done: 0, is_handed_over: false, list: None }
    }

    /// There is at least one range.
    pub fn of_list(direction: Direction, ranges: Vec<RemoteRange>) -> Self {
        let (first, (leaving, oldest, fault)) = (ranges[0], Default::default());
        Self {
            list: Some(Box::new(List { ranges, leaving, oldest, fault })),
            ..Self::new(direction, first, None, None)
        }
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// Bytes that its list takes.
    pub fn footprint(&self) -> usize {
        self.list.as_ref().map_or(0, |list| size_of_val(&*list.ranges))
    }

    pub fn has_begun(&self) -> bool {
        self.done > 0 || self.list.as_ref().is_some_and(|list| list.leaving.index > 0)
    }

    /// Where in the buffer the next bytes are.
    pub fn position(&self) -> usize {
        self.list.as_ref().map_or(0, |list| list.leaving.start) + self.done
    }

    /// The bytes of the range that is leaving which have yet to.
    pub fn left(&self) -> usize {
        self.range.len - self.done
    }

    /// What this process may copy next.
    pub fn next_piece<'a>(&self, buffer: &'a mut Buffer) -> Option<Direct<'a>> {
        let has_only_data_left = self.data.is_some() && self.left() == 0;
        (!self.is_handed_over && !has_only_data_left)
            .then(|| piece(self.direction, self.range, self.done, buffer, self.position()))
    }

    /// So many bytes of that piece were copied. Returns whether that is all: a write with data still needs an
    /// empty last frame, which makes the target's entry.
    pub fn handle_copied(&mut self, len: usize) -> bool {
        self.done += len;
        if self.left() > 0 || self.data.is_some() {
            return false;
        }
        self.list.iter_mut().for_each(|list| list.oldest = list.after(list.oldest));
        !self.take_next_range()
    }

    /// Leaves the rest to a device or to the target. A read starts its range again.
    pub fn hand_over(&mut self) {
        self.is_handed_over = true;
        if self.direction == Direction::Read {
            self.done = 0;
        }
    }

    pub fn is_handed_over(&self) -> bool {
        self.is_handed_over
    }

    fn take_next_range(&mut self) -> bool {
        let Some(list) = &mut self.list else { return false };
        list.leaving = list.after(list.leaving);
        list.ranges
            .get(list.leaving.index)
            .map(|next| (self.range, self.done) = (*next, 0))
            .is_some()
    }

    /// The place for a device to reach, the first time that it is asked for.
    pub fn poll_move(&mut self) -> Option<Far> {
        let RemoteRange { key, offset, len } = self.range;
        let device_key = self.device_key.take().filter(|_| len > 0 && self.done == 0)?;
        Some(Far::Region { key, device_key, offset })
    }

    /// The device has moved the bytes. Returns whether that is all, as [`handle_copied`](Self::handle_copied) does.
    pub fn handle_moved(&mut self) -> bool {
        self.done = self.range.len;
        self.data.is_none()
    }

    /// The next frame. That of a write carries bytes from [`position`](Self::position) on.
    pub fn frame(&self, op: OpKey) -> Frame {
        let (op, &Self { range, data, done: at, .. }) = (op.word(), self);
        match self.direction {
            Direction::Read => Frame::Read { op, range },
            Direction::Write => Frame::Write { op, range, at, data },
        }
    }

    /// That frame has gone, with `len` bytes. Returns whether it was the last.
    pub fn sent(&mut self, len: usize) -> bool {
        self.done += len;
        (self.direction == Direction::Read || self.left() == 0) && !self.take_next_range()
    }

    /// Whether a range of its list has left and has no answer yet.
    pub fn awaits_answer(&self) -> bool {
        self.list.as_ref().is_some_and(|list| list.oldest.index < list.leaving.index)
    }

    /// Where in the buffer the range starts that is answered next, and its length.
    pub fn answered_next(&self) -> (usize, usize) {
        self.list.as_ref().map_or((0, self.range.len), |list| {
            (list.oldest.start, list.ranges[list.oldest.index].len)
        })
    }

    /// Takes that range's answer. Returns the outcome of them all, once it was the last.
    pub fn handle_ack(&mut self, fault: Option<AccessFault>) -> Option<Option<AccessFault>> {
        let Some(list) = &mut self.list else { return Some(fault) };
        (list.oldest, list.fault) = (list.after(list.oldest), list.fault.or(fault));
        (list.oldest.index == list.ranges.len()).then_some(list.fault)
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
    fn a_list_that_goes_over_to_frames_midway_ends_once_with_its_first_fault() {
        let (mut read, mut buffer) =
            (RmaInitiator::of_list(Direction::Read, vec![RANGE; 4]), Buffer::zeroed(32));
        assert!(!read.handle_copied(8) && !read.handle_copied(3) && !read.awaits_answer());
        assert_eq!(
            read.next_piece(&mut buffer).map(|piece| (piece.offset, piece.len)),
            Some((3, 5))
        );
        read.hand_over();
        assert!(read.next_piece(&mut buffer).is_none() && !read.sent(0));
        assert_eq!((read.answered_next(), read.handle_ack(Some(AccessFault::Key))), ((8, 8), None));
        assert!(!read.awaits_answer() && !read.sent(0) && read.sent(0));
        assert_eq!(
            [None, Some(AccessFault::Range)].map(|fault| read.handle_ack(fault)),
            [None, Some(Some(AccessFault::Key))]
        );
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
