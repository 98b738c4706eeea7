//! Messages that match in the order of the receives, singly or in a run. These need no search.

use selvedge_core::provider::{Pool, Span};
use selvedge_core::{Completion, Filter, PeerId};

use super::delivery::{Envelope, deliver_plain};
use super::landing::PostedRecv;
use super::receiver::Receiver;
use super::{Context, Endpoint};
use crate::peer::PeerPtr;
use crate::proto::eager;
use crate::queue::{QueuePtr, Queues};
use crate::transport::Arrivals;

type Posted = (Filter, PostedRecv);

/// Delivers a message to this receive, if it matches and takes it as it is.
#[inline(always)]
fn offer(
    (filter, receive): &mut Posted,
    envelope: Envelope,
    bytes: Span<'_>,
    pool: Option<&Pool>,
) -> Option<Completion> {
    if filter.admits(envelope.label, envelope.sender) {
        deliver_plain(receive, envelope, bytes, pool)
    } else {
        None
    }
}

/// Offers each short message to the receive of its rank, until one is left. Returns how many were taken, and their bytes.
///
/// A call of its own that leaves the pool out has registers enough for its loop.
#[inline(never)]
fn offer_each<const USES_POOL: bool>(
    (frames, sender): (&impl Arrivals, Option<PeerId>),
    receives: &mut [Posted],
    (queues, queue): (&mut Queues, QueuePtr),
    pool: &Pool,
) -> (usize, usize) {
    let (pool, mut total) = (USES_POOL.then_some(pool), 0);
    let count = queues.fill(
        queue,
        frames.most().min(receives.len()),
        #[inline(always)]
        |index| {
            let (header, bytes) =
                frames.get(index).filter(|(_, bytes)| bytes.len() <= eager::SHORT)?;
            let envelope = Envelope { label: header.bare_label()?, len: bytes.len(), sender };
            offer(&mut receives[index], envelope, bytes, pool).inspect(|_| total += envelope.len)
        },
    );
    (count, total)
}

impl Receiver {
    /// Returns whether the oldest receive took the message.
    #[inline(always)]
    pub(super) fn deliver_in_order(
        &mut self,
        cx: &mut Context,
        envelope: Envelope,
        bytes: Span<'_>,
    ) -> bool {
        let Self { posted, delivery, .. } = self;
        delivery.try_deliver(
            cx,
            envelope,
            #[inline(always)]
            |pool| {
                posted.spend_head(
                    #[inline(always)]
                    |oldest| offer(oldest, envelope, bytes, pool),
                )
            },
        )
    }
}

impl Endpoint {
    /// Takes frames for as long as each is a short message for the oldest receive. Returns how many.
    #[inline(always)]
    pub fn handle_frames(
        &mut self,
        cx: &mut Context,
        ptr: PeerPtr,
        frames: impl Arrivals,
    ) -> usize {
        let (peer, Receiver { posted, delivery, .. }) = (&mut self.peers[ptr], &mut self.receiver);
        if delivery.is_stranger(peer.id) {
            return 0;
        }
        // The peer is charged afterwards, so the run ends before its credit could call for anything.
        let most = peer.credits().allowance() / eager::cost(eager::SHORT);
        let (from, to, mut bytes) = ((&frames, peer.id), (&mut cx.queues, delivery.queue), 0);
        let count = posted.spend_run(
            most,
            #[inline(always)]
            |receives| {
                let count;
                (count, bytes) = match receives.first().and_then(|(_, oldest)| oldest.pooled_cap())
                {
                    Some(_) => offer_each::<true>(from, receives, to, &cx.pool),
                    None => offer_each::<false>(from, receives, to, &cx.pool),
                };
                count
            },
        );
        let is_charged = peer.try_charge(count * eager::cost(0) + bytes);
        debug_assert!(is_charged || count == 0);
        peer.count_arrivals(count, bytes);
        delivery.count_plain(&mut cx.queues, count, bytes);
        count
    }
}
