//! What peers' writes and atomics do here, when they come in frames.

use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, CompletionKind, Counted, Label, Result};

use super::delivery::Envelope;
use super::{Context, Endpoint};
use crate::proto::atomic::AtomicRequest;
use crate::util::PeerKey;
use crate::wire::{Frame, RemoteRange, Violation};

impl Endpoint {
    pub(super) fn handle_write(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        (op, range, at, data): (u64, RemoteRange, usize, Option<u64>),
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let peer = &mut self.peers[key];
        let Some(outcome) = peer.inbound.rma.handle_write(&cx.regions, range, at, body)? else {
            return Ok(());
        };
        if outcome.is_ok() {
            self.remote_counters.count(&mut cx.queues, Counted::RemoteWrites, 1, true);
            cx.count_write(range);
        }
        if outcome.is_ok() && data.is_some() {
            let envelope =
                Envelope { label: Label::new(None, data), len: range.len, sender: peer.id };
            let entry = self.receiver.delivery.describe(
                CompletionKind::RemoteWrite,
                self.context,
                envelope,
                &peer.identity,
            );
            self.hold_entry(cx, key, op, entry);
        } else {
            peer.ack(&mut cx.agenda, op, outcome.err());
        }
        Ok(())
    }

    pub(super) fn handle_atomic(
        &mut self,
        cx: &mut Context,
        key: PeerKey,
        op: u64,
        request: &AtomicRequest,
    ) {
        let (peer, outcome): (_, Result<_, AccessFault>) =
            (&mut self.peers[key], request.apply(&cx.regions));
        let fault = outcome.as_ref().err().copied();
        if let Ok(old) = outcome {
            let class =
                if request.fetches() { Counted::RemoteReads } else { Counted::RemoteWrites };
            self.remote_counters.count(&mut cx.queues, class, 1, true);
            request.written().into_iter().for_each(|range| cx.count_write(range));
            if request.fetches() {
                peer.tell(&mut cx.agenda, Frame::Reply { op, at: 0 }, old);
            }
        }
        peer.ack(&mut cx.agenda, op, fault);
    }
}

impl Context {
    fn count_write(&mut self, range: RemoteRange) {
        for counter in self.regions.write_counters(range) {
            self.queues.count(*counter, 1, true);
        }
    }
}
