//! Batches: the same posts, under one lock and with one flush. A refused post stays in its batch.

use std::collections::VecDeque;

use selvedge_core::{Counted, Message, PeerId, Post, Receive, Result};

use super::send::sum_up;
use super::{Context, Endpoint, Refused};
use crate::proto::eager;
use crate::transport::Transport;
use crate::util::Run;
use crate::wire::Handling;

impl Endpoint {
    #[inline(never)]
    pub fn send_batch(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        batch: &mut VecDeque<Message>,
    ) -> Result<()> {
        loop {
            Run::with(batch, |run| {
                loop {
                    self.send_run(cx, transport, run);
                    let Some(next) = run.first() else { return };
                    let Some(emitted) = self.emit(cx, transport, next.get(), Handling::default())
                    else {
                        return;
                    };
                    self.end_send(cx, emitted, next.take());
                }
            });
            let Some(message) = batch.pop_front() else { return Ok(()) };
            if let Err(Refused { error, message }) = self.queue_message(cx, transport, message) {
                batch.push_front(message);
                return Err(error);
            }
        }
    }

    /// Sends short messages to the first one's peer, which it looks up only once. It leaves the others as they are.
    #[inline(always)]
    fn send_run(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        run: &mut Run<'_, Message>,
    ) -> Option<()> {
        let id = run.first().map(|first| first.get().post).filter(|post| !post.silent)?.peer;
        let (ptr, sender) = (self.peers.route(id)?, &mut self.sender);
        let peer = &mut self.peers[ptr];
        let mut outlet = peer.outlet_for_run(transport)?;
        let (room, settles_later) =
            (cx.queues.completions(sender.queue).room(), outlet.shape.settles_later);
        let count = cx.queues.fill(
            sender.queue,
            room,
            #[inline(always)]
            |_| loop {
                let next = run.first()?;
                let Post { peer: to, silent, .. } = next.get().post;
                if PeerId::word(to) != PeerId::word(id)
                    || silent
                    || !sender.emit(peer, &mut outlet, next.get())
                {
                    return None;
                }
                if eager::awaits_settling(next.get().level, settles_later) {
                    sender.await_settling(peer, next.take());
                } else {
                    let (summary, buffer) = sum_up(peer, settles_later, next.take());
                    summary.count(&mut peer.counts);
                    return Some(summary.entry(buffer));
                }
            },
        );
        drop(outlet);
        sender.counters.count(&mut cx.queues, Counted::Sends, count, true);
        Some(())
    }

    pub fn recv_batch(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        batch: &mut VecDeque<Receive>,
    ) -> Result<()> {
        loop {
            self.recv_runs(cx, transport, batch);
            let found =
                batch.front().map_or(Ok(None), |next| self.admit_recv(cx, transport, next))?;
            let Some(receive) = batch.pop_front() else { return Ok(()) };
            self.recv(cx, transport, receive, found);
        }
    }

    #[inline(never)]
    fn recv_runs(
        &mut self,
        cx: &Context,
        transport: &impl Transport,
        batch: &mut VecDeque<Receive>,
    ) {
        Run::with(
            batch,
            #[inline(always)]
            |run| while self.recv_run(cx, transport, run).is_some() {},
        );
    }

    /// Posts receives that have only to wait for the first one's source. `None` unless it stopped at another source.
    #[inline(always)]
    fn recv_run(
        &mut self,
        cx: &Context,
        transport: &impl Transport,
        run: &mut Run<'_, Receive>,
    ) -> Option<()> {
        let source = run.first()?.get().filter.source;
        self.lets_wait(cx, transport, source).then_some(())?;
        loop {
            let next = run.first()?;
            if PeerId::word(next.get().filter.source) != PeerId::word(source) {
                return Some(());
            }
            self.vacancy_for(next.get())?.post(next.take());
        }
    }
}
