//! Puts the frames of several rails back in the order sent.

use std::collections::BTreeMap;

use selvedge_core::provider::Span;

use super::meter::WINDOW;
use crate::wire::FrameHeader;

/// An honest peer gets about one window ahead.
const MOST_HELD: usize = 4 * WINDOW;

/// How often the numbering has started again, after a rail was lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::auto) struct Generation(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::auto) struct Position {
    pub generation: Generation,
    pub frame: u64,
}

impl Position {
    /// Moves on by a frame, and returns where it was.
    #[inline]
    pub fn advance(&mut self) -> Self {
        let before = *self;
        self.frame = self.frame.wrapping_add(1);
        before
    }
}

#[derive(Default)]
pub(super) struct Reorder {
    next: Position,
    early: BTreeMap<u64, (FrameHeader, Vec<u8>)>,
    held: usize,
}

/// What it takes to hold a frame.
#[inline]
pub(super) fn cost(payload: usize) -> usize {
    payload + 2 * size_of::<(FrameHeader, Vec<u8>)>()
}

impl Reorder {
    pub fn new(generation: Generation) -> Self {
        Self { next: Position { generation, frame: 0 }, ..Self::default() }
    }

    /// The position of the frame that is due.
    #[inline]
    pub fn next(&self) -> Position {
        self.next
    }

    /// Keeps a frame that is not due, unless its generation is over. False if there is no room.
    pub fn hold(&mut self, at: Position, header: FrameHeader, payload: Span<'_>) -> bool {
        if at.generation != self.next.generation {
            return true;
        }
        self.held = self.held.saturating_add(cost(payload.len()));
        self.held <= MOST_HELD && self.early.insert(at.frame, (header, payload.to_vec())).is_none()
    }

    /// The frame that was due has been delivered. Gives `deliver` those that were waiting for it.
    #[inline]
    pub fn advance(&mut self, mut deliver: impl FnMut(FrameHeader, Span<'_>)) {
        self.next.advance();
        while let Some((header, payload)) = self.early.remove(&self.next.frame) {
            self.held -= cost(payload.len());
            deliver(header, (&payload).into());
            self.next.advance();
        }
    }
}

#[test]
fn early_frames_follow_the_gap_in_order_and_stale_ones_never() {
    let (mut order, mut delivered) = (Reorder::new(Generation(1)), Vec::new());
    let mut hold = |generation, frame, len| {
        let at = Position { generation: Generation(generation), frame };
        order.hold(at, FrameHeader([generation, frame, 0]), (&vec![0; len]).into())
    };
    assert!(hold(1, 2, 0) && hold(0, 3, 0) && hold(1, 1, 0) && hold(1, 4, 0));
    assert!(!hold(1, 5, MOST_HELD));
    order.advance(|header, _| delivered.push(header.0[1]));
    assert_eq!((delivered, order.next().frame), (vec![1, 2], 3));
}
