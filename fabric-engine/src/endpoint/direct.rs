//! RMA and atomics that this process carries out by itself, on a region of a peer on this host.
//!
//! None overtakes an access that the target has yet to carry out. Behind one of those, it goes in frames too.

use selvedge_core::{AccessFault, EndpointType, Error, Post};

use super::{Context, Endpoint};
use crate::proto::{Op, Work};
use crate::transport::direct::{Direct, Reached};
use crate::transport::{LinkId, Transport};
use crate::util::OpKey;

impl Endpoint {
    /// The link on which a post may be carried out at once, without joining its peer's queue.
    #[inline(always)]
    pub(super) fn link_for_direct(&self, cx: &Context, post: Post) -> Option<LinkId> {
        let peer = &self.peers[self.peers.route(post.peer)?];
        let is_free = self.kind != EndpointType::Dgram
            && peer.is_clear()
            && !(post.fence | peer.has_accesses_with_target())
            && self.sender.backpressure(&cx.queues, Some(peer), None).is_none();
        is_free.then(|| peer.link())
    }

    /// Carries out the next piece of the oldest queued operation, and adds it to `copied`. Returns whether it did.
    pub(super) fn reach_queued(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        key: OpKey,
        copied: &mut usize,
    ) -> bool {
        let Op { peer, work, buffer, .. } = &mut self.sender.ops[key];
        let peer = &mut self.peers[*peer];
        let (link, may_reach) = (peer.link(), !peer.has_accesses_with_target());
        let mut reach = |direct: Direct<'_>| {
            if may_reach { transport.reach(link, direct) } else { Reached::Declined }
        };
        let (reached, is_over) = match (work, buffer) {
            (Work::Atomic(request), result) => {
                (request.terms().apply_directly(result.as_mut(), reach), true)
            }
            (Work::Rma(rma), Some(buffer)) => match rma.next_piece(buffer).map(&mut reach) {
                None => return false,
                Some(Reached::Moved(len)) => (Reached::Moved(len), rma.handle_copied(len)),
                Some(other) => {
                    rma.hand_over();
                    (other, true)
                }
            },
            _ => return false,
        };
        match reached {
            Reached::Declined => return false,
            Reached::Revoked => self.finish(cx, key, Some(Error::Access(AccessFault::Key))),
            Reached::Moved(len) => {
                (*copied, peer.has_headway) = (*copied + len, true);
                if is_over {
                    self.finish(cx, key, None);
                }
            }
        }
        true
    }
}
