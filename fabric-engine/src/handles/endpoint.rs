use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{
    Access, Address, AddressVector, Atomic, Claim, Completion, ConnectRequest, Endpoint,
    EndpointOptions, EndpointType, Error, Failure, Message, ObjectId, Peek, Receive, Result, Rma,
    Statistics,
};

use super::Shared;
use crate::Transport;
use crate::engine::Engine;
use crate::monitor::Locked;
use crate::protocol::{self, Bindings, Protocol};
use crate::table::Id;

/// How long dropping an endpoint waits for its sends.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct EndpointHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<protocol::Endpoint>,
    address: Address,
    peers: Arc<dyn AddressVector>,
    /// Keeps the queues and counters alive.
    _options: EndpointOptions,
}

impl<T: Transport> EndpointHandle<T> {
    pub fn open(
        shared: &Arc<Shared<T>>,
        kind: EndpointType,
        mut options: EndpointOptions,
        peers: Arc<dyn AddressVector>,
    ) -> Result<Self> {
        let counters = options
            .counters
            .iter()
            .map(|(class, counter)| Ok((*class, shared.own(counter.id(), "counter")?)));
        // Taken out, so that a lane does not keep its neighbour open.
        let beside = options.lane.take();
        let bindings = Bindings {
            send_queue: shared.own(options.send_queue.id(), "completion queue")?,
            recv_queue: shared.own(options.recv_queue.id(), "completion queue")?,
            vector: shared.own(peers.id(), "address vector")?,
            events: options
                .events
                .as_ref()
                .map(|events| shared.own(events.id(), "event queue"))
                .transpose()?,
            counters: counters.collect::<Result<_>>()?,
            beside: match &beside {
                Some((host, lane)) => Some((shared.own(host.id(), "endpoint")?, *lane)),
                None => None,
            },
        };
        let (id, address) = shared.act(|Engine { protocol, transport, .. }| {
            let id = protocol.open_endpoint(transport, kind, &options, bindings)?;
            Ok((id, protocol.endpoints[id].address.clone()))
        })?;
        Ok(Self { shared: shared.clone(), id, address, peers, _options: options })
    }

    /// Runs a post under the lock. The caller has checked the origin.
    fn post<R>(&self, more_follows: bool, body: impl FnOnce(&mut Protocol, &mut T) -> R) -> R {
        Self::finish_post(self.shared.monitor.lock(), more_follows, body)
    }

    #[inline(never)]
    fn finish_post<R>(
        mut locked: Locked<'_, Engine<T>>,
        more_follows: bool,
        body: impl FnOnce(&mut Protocol, &mut T) -> R,
    ) -> R {
        let engine = locked.state();
        let result = body(&mut engine.protocol, &mut engine.transport);
        engine.after_post(more_follows);
        locked.release();
        result
    }

    #[inline(never)]
    fn send_in_general(
        &self,
        locked: Locked<'_, Engine<T>>,
        message: Message,
    ) -> Result<(), Failure> {
        Self::finish_post(locked, message.post.more, |protocol, transport| {
            match protocol.admit_message(transport, self.id, &message, message.payload.len()) {
                Ok(link) => protocol.send(transport, link, message),
                Err(error) => return Err(Failure::new(error, message.payload)),
            }
            Ok(())
        })
    }

    #[inline(never)]
    fn recv_in_general(
        &self,
        locked: Locked<'_, Engine<T>>,
        receive: Receive,
    ) -> Result<(), Failure> {
        Self::finish_post(locked, false, |protocol, transport| {
            match protocol.admit_receive(transport, self.id, &receive) {
                Ok(()) => protocol.recv(transport, self.id, receive),
                Err(error) => return Err(Failure::new(error, receive.into_buffer())),
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn send_borrowed(&self, message: Message<&[u8]>) -> Result<()> {
        self.shared.origin.check()?;
        let (mut locked, more_follows) = (self.shared.monitor.lock(), message.post.more);
        let engine = locked.state();
        if let Some(mut way) = engine.protocol.clearway(self.id, message.post.peer)
            && let Some(len) = way.emit(&mut engine.transport, &message)
        {
            way.end(&engine.transport, message, len);
            let uncounted = way.uncounted();
            self.finish_direct_send(locked, uncounted, more_follows);
            return Ok(());
        }
        Self::finish_post(locked, more_follows, |protocol, transport| {
            protocol.send_copy(transport, self.id, message)
        })
    }

    #[inline(always)]
    fn finish_direct_send(
        &self,
        mut locked: Locked<'_, Engine<T>>,
        uncounted: Option<u64>,
        more_follows: bool,
    ) {
        locked.state().protocol.count_sends(self.id, uncounted);
        locked.state().flush_unless(more_follows);
        locked.release();
    }

    fn rma(&self, rma: Rma, access: Access) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, rma.buffer));
        }
        self.post(rma.post.more, |protocol, transport| {
            protocol.rma(transport, self.id, rma, access)
        })
    }
}

impl<T: Transport> Endpoint for EndpointHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.id)
    }

    fn address(&self) -> &Address {
        &self.address
    }

    fn peers(&self) -> &Arc<dyn AddressVector> {
        &self.peers
    }

    fn send(&self, message: Message) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, message.payload));
        }
        // As `send_borrowed`. Handing the message to a function that both share would copy it.
        let (mut locked, more_follows) = (self.shared.monitor.lock(), message.post.more);
        let engine = locked.state();
        if let Some(mut way) = engine.protocol.clearway(self.id, message.post.peer)
            && let Some(len) = way.emit(&mut engine.transport, &message)
        {
            way.end(&engine.transport, message, len);
            let uncounted = way.uncounted();
            self.finish_direct_send(locked, uncounted, more_follows);
            return Ok(());
        }
        self.send_in_general(locked, message)
    }

    fn send_batch(&self, messages: &mut VecDeque<Message>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(messages.back().is_some_and(|last| last.post.more), |protocol, transport| {
            while !messages.is_empty() {
                if !protocol.send_run(transport, self.id, messages) {
                    let link = protocol.admit_message(
                        transport,
                        self.id,
                        &messages[0],
                        messages[0].payload.len(),
                    )?;
                    messages
                        .pop_front()
                        .into_iter()
                        .for_each(|next| protocol.send(transport, link, next));
                }
            }
            Ok(())
        })
    }

    fn inject(&self, message: Message<&[u8]>) -> Result<()> {
        self.send_borrowed(message.silent())
    }

    fn send_copy(&self, message: Message<&[u8]>) -> Result<()> {
        self.send_borrowed(message)
    }

    fn recv(&self, receive: Receive) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, receive.into_buffer()));
        }
        let mut locked = self.shared.monitor.lock();
        let engine = locked.state();
        let Some(mut vacancy) =
            engine.protocol.vacancy(self.id).filter(|vacancy| vacancy.takes(&receive))
        else {
            return self.recv_in_general(locked, receive);
        };
        vacancy.post(receive);
        engine.flush_unless(false);
        locked.release();
        Ok(())
    }

    fn recv_batch(&self, receives: &mut VecDeque<Receive>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(false, |protocol, transport| {
            while !receives.is_empty() {
                if !protocol.post_run(self.id, receives) {
                    protocol.admit_receive(transport, self.id, &receives[0])?;
                    receives
                        .pop_front()
                        .into_iter()
                        .for_each(|next| protocol.recv(transport, self.id, next));
                }
            }
            Ok(())
        })
    }

    fn peek(&self, peek: Peek) -> Result<Option<Completion>> {
        let look = |engine: &mut Engine<T>| engine.protocol.peek(self.id, peek);
        if peek.passive { self.shared.with(look)? } else { self.shared.drive(look)? }
    }

    fn watch(&self, peek: Peek) -> Result<()> {
        self.shared.origin.check()?;
        self.post(false, |protocol, transport| protocol.watch(transport, self.id, peek))
    }

    fn discard(&self, claim: Claim) -> Result<()> {
        self.shared.act(|engine| engine.protocol.discard(self.id, claim))
    }

    fn read(&self, rma: Rma) -> Result<(), Failure> {
        self.rma(rma, Access::READ)
    }

    fn write(&self, rma: Rma) -> Result<(), Failure> {
        self.rma(rma, Access::WRITE)
    }

    fn atomic(&self, atomic: Atomic) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, atomic.result));
        }
        self.post(atomic.post.more, |protocol, transport| {
            protocol.atomic(transport, self.id, atomic)
        })
    }

    fn cancel(&self, context: u64) -> Result<bool> {
        self.shared.act(|engine| Ok(engine.protocol.cancel(self.id, context)))
    }

    fn connect(&self, address: &Address, private_data: &[u8]) -> Result<()> {
        self.shared.act(|engine| {
            engine.protocol.connect(&mut engine.transport, self.id, address, private_data)
        })
    }

    fn accept(&self, request: ConnectRequest, private_data: &[u8]) -> Result<()> {
        self.shared.act(|engine| engine.protocol.accept(self.id, &request, private_data))
    }

    fn shutdown(&self) -> Result<()> {
        self.shared.act(|engine| engine.protocol.shutdown(&mut engine.transport, self.id))
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        self.shared.with(|engine| engine.protocol.begin_close(self.id))?;
        self.shared
            .wait(Some(timeout), |engine| engine.protocol.is_flushed(self.id).then_some(()))?;
        match self
            .shared
            .with(|engine| engine.protocol.finish_close(&mut engine.transport, self.id))?
        {
            0 => Ok(()),
            unsent => Err(Error::TimedOut(
                format!("closing {}; {unsent} sends were cancelled", self.address).into(),
            )),
        }
    }

    fn abandon(&self, timeout: Duration) -> Result<()> {
        self.shared.with(|engine| engine.protocol.begin_close(self.id))?;
        self.shared.wait(Some(timeout), |engine| {
            engine.protocol.has_sent_silent_posts(self.id).then_some(())
        })?;
        self.shared.with(|engine| engine.protocol.abandon(&mut engine.transport, self.id)).map(drop)
    }

    fn statistics(&self) -> Result<Statistics> {
        self.shared.with(|engine| engine.protocol.endpoints[self.id].statistics)
    }
}

impl<T: Transport> Drop for EndpointHandle<T> {
    fn drop(&mut self) {
        // Sends that did not make it are reported by their completions.
        let _ = self.close(DROP_TIMEOUT);
        let _ = self.shared.with(|engine| engine.protocol.remove_endpoint(self.id));
    }
}
