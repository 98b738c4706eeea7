//! Batches: the same posts, under one lock and with one flush. A refused post stays in its batch.

use std::collections::VecDeque;

use selvedge_core::{Message, Receive, Result};

use super::{Context, Endpoint, Refused};
use crate::transport::Transport;
use crate::util::take_run;
use crate::wire::Handling;

impl Endpoint {
    pub fn send_batch(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        batch: &mut VecDeque<Message>,
    ) -> Result<()> {
        loop {
            self.send_run(cx, transport, batch);
            let Some(message) = batch.pop_front() else { return Ok(()) };
            if let Some(emitted) = self.emit(cx, transport, &message, Handling::default()) {
                self.end_send(cx, emitted, message);
            } else if let Err(Refused { error, message }) =
                self.queue_message(cx, transport, message)
            {
                batch.push_front(message);
                return Err(error);
            }
        }
    }

    #[inline(never)]
    fn send_run(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        batch: &mut VecDeque<Message>,
    ) {
        let handling = Handling { is_hurried: true, ..Handling::default() };
        take_run(
            batch,
            #[inline(always)]
            |next| {
                if let Some(emitted) = self.emit(cx, transport, next.get(), handling) {
                    self.end_send(cx, emitted, next.take());
                }
            },
        );
    }

    pub fn recv_batch(
        &mut self,
        cx: &mut Context,
        transport: &mut impl Transport,
        batch: &mut VecDeque<Receive>,
    ) -> Result<()> {
        loop {
            self.recv_run(cx, transport, batch);
            let found =
                batch.front().map_or(Ok(None), |next| self.admit_recv(cx, transport, next))?;
            let Some(receive) = batch.pop_front() else { return Ok(()) };
            self.recv(cx, transport, receive, found);
        }
    }

    #[inline(never)]
    fn recv_run(
        &mut self,
        cx: &Context,
        transport: &impl Transport,
        batch: &mut VecDeque<Receive>,
    ) {
        take_run(
            batch,
            #[inline(always)]
            |next| {
                if let Some(vacancy) = self.vacancy(cx, transport, next.get()) {
                    vacancy.post(next.take());
                }
            },
        );
    }
}
