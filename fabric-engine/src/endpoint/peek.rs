//! Looks at unexpected messages, and claims them.

use selvedge_core::{Claim, Completion, CompletionKind, Error, Peek, Result};

use super::delivery::Delivery;
use super::rendezvous::Sequel;
use super::unexpected::{Body, Origin, Spot, UnexpectedMsg};
use super::{Context, Endpoint};
use crate::queue::Queues;
use crate::transport::Transport;

impl Delivery {
    fn end_watch(&mut self, queues: &mut Queues, entry: Completion) {
        self.outstanding -= 1;
        queues.complete(self.queue, entry);
    }

    pub(super) fn fail_watch(&mut self, queues: &mut Queues, peek: Peek, error: Error) {
        let entry = Completion::new(CompletionKind::Peek, peek.context, 0, None);
        self.end_watch(queues, entry.with_peer(peek.filter.source).with_error(error));
    }
}

impl Endpoint {
    pub fn peek(&mut self, cx: &mut Context, peek: Peek) -> Result<Option<Completion>> {
        self.check_open()?;
        self.check_source(cx, peek.filter.source)?;
        Ok(self.look(cx, peek))
    }

    fn look(&mut self, cx: &mut Context, peek: Peek) -> Option<Completion> {
        let spot: Spot = self.receiver.unexpected.find(&peek.filter)?;
        let UnexpectedMsg { envelope, origin, .. } = self.receiver.unexpected.get(spot)?;
        let (kind, sender) = (CompletionKind::Peek, origin.identity(&self.peers));
        let entry = self.receiver.delivery.describe(kind, peek.context, *envelope, sender);
        if !peek.claim {
            return Some(entry);
        }
        cx.claims_made += 1;
        self.receiver.unexpected.claim(spot, Claim::new(cx.claims_made));
        Some(entry.with_claim(Claim::new(cx.claims_made)))
    }

    /// Posts a standing peek.
    pub fn watch(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        peek: Peek,
    ) -> Result<()> {
        self.check_recv_room(cx)?;
        self.find_or_attend(cx, transport, &peek.filter, false)?;
        self.receiver.delivery.outstanding += 1;
        self.keep_watch(cx, peek);
        Ok(())
    }

    fn keep_watch(&mut self, cx: &mut Context, peek: Peek) {
        match self.look(cx, peek) {
            Some(entry) => self.receiver.delivery.end_watch(&mut cx.queues, entry),
            None => self.receiver.watches.push(peek),
        }
    }

    /// Completes the standing peeks that see a message which has just been stored.
    pub(super) fn review_watches(&mut self, cx: &mut Context) {
        for peek in std::mem::take(&mut self.receiver.watches) {
            self.keep_watch(cx, peek);
        }
    }

    pub fn discard(&mut self, cx: &mut Context, claim: Claim) -> Result<()> {
        self.check_open()?;
        let spot = self.receiver.unexpected.claimed(claim)?;
        match self.unstore(cx, spot) {
            Some(UnexpectedMsg { body: Body::Rts(rts), origin: Origin::Peer(key), .. }) => {
                self.forget_read_ahead(key, rts.op);
                self.peers[key].ack(&mut cx.agenda, rts.op, None);
            }
            Some(UnexpectedMsg { body: Body::Fetching(fetch), .. }) => {
                self.receiver.rndv.redirect(fetch, Sequel::Discard);
                self.rematch(cx);
            }
            _ => {}
        }
        Ok(())
    }
}
