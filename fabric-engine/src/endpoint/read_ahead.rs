//! Fetches short messages in batches, once a congested receiver works through them.
//!
//! Past the cap on unmatched messages even short ones are only announced. Asking for each as it matches would cost a
//! round trip apiece, so a receive that finds one also asks for those that the same filter takes next.

use rustc_hash::FxHashMap;
use selvedge_core::{Buffer, Filter};

use super::landing::Landing;
use super::rendezvous::Sequel;
use super::unexpected::{Body, Origin, Spot, UnexpectedMsg};
use super::{Context, Endpoint};
use crate::proto::eager;
use crate::util::{PeerKey, RndvKey};

const BATCH: usize = 256;
/// The most that payloads which no receive has matched may cost.
const BUDGET: usize = 512 << 10;

/// The fetch and the cost of each message that is read ahead, by its sender and operation.
#[derive(Default)]
pub(super) struct ReadAhead {
    fetches: FxHashMap<(PeerKey, u64), (RndvKey, usize)>,
    cost: usize,
}

impl ReadAhead {
    pub fn take(&mut self, peer: PeerKey, op: u64) -> Option<RndvKey> {
        let (fetch, cost) = self.fetches.remove(&(peer, op))?;
        self.cost -= cost;
        Some(fetch)
    }
}

impl Endpoint {
    /// A receive is about to take the message at `spot`.
    pub(super) fn read_ahead(&mut self, cx: &mut Context, filter: &Filter, spot: Spot) {
        let (store, ahead) = (&mut self.receiver.unexpected, &self.receiver.read_ahead);
        let wanted = |message: &UnexpectedMsg| match (&message.origin, &message.body) {
            (Origin::Peer(peer), Body::Rts(rts))
                if (1..=cx.shape.max_eager).contains(&message.envelope.len)
                    && rts.offer.is_none()
                    && !ahead.fetches.contains_key(&(*peer, rts.op)) =>
            {
                Some((*peer, *rts, message.envelope))
            }
            _ => None,
        };
        if store.get(spot).and_then(wanted).is_none() {
            return;
        }
        for (peer, rts, envelope) in
            store.upcoming(filter, BATCH).filter_map(wanted).collect::<Vec<_>>()
        {
            let cost = eager::cost(envelope.len);
            if self.receiver.read_ahead.cost + cost > BUDGET {
                return;
            }
            let landing = Landing::pooled(Buffer::zeroed(envelope.len), 0);
            let fetch = self.start_fetch(cx, (peer, rts, envelope), landing, Some(Sequel::Ahead));
            self.receiver.read_ahead.fetches.insert((peer, rts.op), (fetch, cost));
            self.receiver.read_ahead.cost += cost;
        }
    }
}
