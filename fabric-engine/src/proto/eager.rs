//! Messages that travel whole, in one frame, before any receive has asked for them.

use selvedge_core::CompletionLevel;

use super::Stage;
use crate::transport::Shape;

/// A payload of up to so many bytes shares a cache line with its header, and is stored with no allocation.
pub(crate) const SHORT: usize = 32;

/// The credit that a message of `len` bytes takes: what it costs to store unexpected.
#[inline(always)]
pub(crate) const fn cost(len: usize) -> usize {
    len + 192
}

/// Whether a send has to wait until the transport vouches for its frame.
#[inline(always)]
pub(crate) fn awaits_settling(level: CompletionLevel, settles_later: bool) -> bool {
    level == CompletionLevel::Transmit && settles_later
}

/// What a send still waits for once its frame has gone. With `None` it is complete.
#[inline(always)]
pub(crate) fn stage_after(level: CompletionLevel, shape: Shape) -> Option<Stage> {
    if level == CompletionLevel::Delivery {
        Some(Stage::Sent)
    } else {
        awaits_settling(level, shape.settles_later).then_some(Stage::Settling)
    }
}

#[test]
fn a_send_waits_only_for_what_its_level_and_transport_need() {
    use CompletionLevel::{Delivery, Inject, Transmit};
    let stages = |shape| [Inject, Transmit, Delivery].map(|level| stage_after(level, shape));
    let shape = Shape::new(Shape::MIN_PAYLOAD);
    assert_eq!(stages(shape), [None, None, Some(Stage::Sent)]);
    assert_eq!(stages(shape.settles_later()), [None, Some(Stage::Settling), Some(Stage::Sent)]);
}
