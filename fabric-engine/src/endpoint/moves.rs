//! What follows when a device has moved the bytes of a read or a write.

use selvedge_core::Error;

use super::{Context, Endpoint};
use crate::proto::{Op, Stage, Work};
use crate::transport::{Cause, Direction};
use crate::util::OpKey;

impl Endpoint {
    /// The device has done a read or a write, or has failed to.
    pub fn handle_moved(&mut self, cx: &mut Context, key: OpKey, succeeded: bool) {
        let Some(peer) = self.sender.ops.get(key).map(|op| op.peer) else { return };
        let moving = self.sender.ops.at_stage(key, peer, Stage::Moving);
        let Some(Op { work: Work::Rma(rma), .. }) = moving else { return };
        if succeeded && rma.handle_moved() {
            return self.finish(cx, key, None);
        }
        self.peers[peer].requeue_op(&mut self.sender.ops, key);
        self.wake(cx, peer);
    }

    /// The device has failed a read or a write that may have taken place. Only a read can be repeated.
    pub fn handle_doubt(&mut self, cx: &mut Context, key: OpKey, cause: Cause) {
        let Some(peer) = self.sender.ops.get(key).map(|op| op.peer) else { return };
        match self.sender.ops.at_stage(key, peer, Stage::Moving) {
            Some(Op { work: Work::Rma(rma), .. }) if rma.direction() == Direction::Write => {
                let error = Error::peer_gone(self.peers[peer].address().clone(), cause);
                self.finish(cx, key, Some(error.in_flight()));
            }
            _ => self.handle_moved(cx, key, false),
        }
    }
}
