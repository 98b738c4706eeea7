//! RMA and large messages that a device moves by itself.
//!
//! Whatever the device declines or fails to move goes in frames instead. The target then checks
//! it, and so can name the fault, which a device's error does not.

use super::Protocol;
use super::outbound::{Op, Stage, Work};
use crate::table::Id;
use crate::transport::Subject;
use crate::{Direction, Far, Move, Ticket, Transport};

impl Protocol {
    /// Hands the operation at the front of its backlog to the device, if that takes it.
    pub(super) fn start_natively(&mut self, transport: &mut impl Transport, id: Id<Op>) -> bool {
        let op = &mut self.ops[id];
        let (direction, reach) = match op.work {
            Work::Read { reach } => (Direction::Read, reach),
            Work::Write { reach, .. } => (Direction::Write, reach),
            _ => return false,
        };
        let (Some(device_key), Some(buffer), 1..) = (op.device_key.take(), &mut op.buffer, op.len)
        else {
            return false;
        };
        let far = Far::Region { key: reach.key, device_key, offset: reach.offset };
        let started = transport.start(
            op.link,
            Move { ticket: Ticket(Subject::Op(id.word())), direction, far, len: op.len, buffer },
        );
        if started {
            op.stage = Stage::Moving;
            self.links[op.link].backlog.remove(&mut self.order, id);
        }
        started
    }

    pub(super) fn on_moved(&mut self, Ticket(subject): Ticket, succeeded: bool) {
        let id = match subject {
            Subject::Op(word) => Id::from_word(word),
            Subject::Transfer(word) => return self.on_pulled(Id::from_word(word), succeeded),
        };
        let Some(op) = self.ops.get_mut(id).filter(|op| op.stage == Stage::Moving) else { return };
        match op.work {
            // An empty last frame makes the target's entry.
            Work::Write { data: Some(_), .. } if succeeded => op.moved = op.len,
            _ if succeeded => return self.finish(id, None),
            _ => {}
        }
        (op.stage, op.post.fence) = (Stage::Queued, false);
        let (link, serial) = (op.link, op.serial);
        let goes_first = |other| self.ops[other].serial < serial || self.ops[other].moved > 0;
        self.links[link].backlog.put_back(&mut self.order, id, goes_first);
        self.links.wake(link);
    }

    pub(super) fn retract_offers(&mut self, transport: &mut impl Transport) {
        for (link, offer) in self.spent_offers.drain(..) {
            transport.retract(link, offer);
        }
    }
}
