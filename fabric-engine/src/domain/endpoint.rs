use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{
    Address, AddressVector, Atomic, Claim, Completion, ConnectRequest, Endpoint, EndpointOptions,
    EndpointType, Error, Failure, Message, ObjectId, Peek, Receive, Result, Rma, Statistics,
};

use super::Shared;
use crate::endpoint::{self, Bindings, Context, Payload, Refused};
use crate::transport::{Direction, Transport};
use crate::util::EndpointKey;
use crate::worker::Worker;

/// How long dropping an endpoint waits for its sends.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct EndpointHandle<T: Transport> {
    shared: Shared<T>,
    key: EndpointKey,
    address: Address,
    peers: Arc<dyn AddressVector>,
    /// Keeps the queues and counters alive.
    _options: EndpointOptions,
}

impl<T: Transport> EndpointHandle<T> {
    pub fn open(
        shared: &Shared<T>,
        kind: EndpointType,
        mut options: EndpointOptions,
        peers: Arc<dyn AddressVector>,
    ) -> Result<Self> {
        // Taken out, so that a lane does not keep its neighbour open.
        let neighbour = options.lane.take();
        let counters = options.counters.iter();
        let events = options.events.as_ref();
        let bindings = Bindings {
            send_queue: shared.own(options.send_queue.id(), "completion queue")?,
            recv_queue: shared.own(options.recv_queue.id(), "completion queue")?,
            vector: shared.own(peers.id(), "address vector")?,
            events: events.map(|events| shared.own(events.id(), "event queue")).transpose()?,
            counters: counters
                .map(|(class, counter)| Ok((*class, shared.own(counter.id(), "counter")?)))
                .collect::<Result<_>>()?,
        };
        let beside = match &neighbour {
            Some((host, lane)) => Some((shared.own(host.id(), "endpoint")?, *lane)),
            None => None,
        };
        let (key, address) =
            shared.act(|worker| worker.open_endpoint(kind, &options, &bindings, beside))?;
        Ok(Self { shared: shared.clone(), key, address, peers, _options: options })
    }

    /// Runs a post under the lock. The caller has checked the origin.
    #[inline(always)]
    fn post<R>(
        &self,
        more_follows: bool,
        body: impl FnOnce(&mut endpoint::Endpoint, &mut Context, &mut T) -> R,
    ) -> R {
        let mut locked = self.shared.monitor.lock();
        let (endpoint, cx, transport) = locked.state().endpoint(self.key);
        let result = body(endpoint, cx, transport);
        locked.state().after_post(more_follows);
        locked.release();
        result
    }

    /// Runs any other call under the lock.
    fn act<R>(
        &self,
        body: impl FnOnce(&mut endpoint::Endpoint, &mut Context, &mut T) -> Result<R>,
    ) -> Result<R> {
        self.shared.act(|worker| {
            let (endpoint, cx, transport) = worker.endpoint(self.key);
            body(endpoint, cx, transport)
        })
    }

    /// As [`post`](Self::post) does it, but a closure would copy the message that it captures.
    #[inline(always)]
    fn send_one<P: Payload, E>(
        &self,
        message: Message<P>,
        refuse: impl FnOnce(Refused<P>) -> E,
    ) -> Result<(), E> {
        if self.shared.origin.is_inherited() {
            return Err(refuse(Refused { error: Error::Forked, message }));
        }
        let (mut locked, more_follows) = (self.shared.monitor.lock(), message.post.more);
        let (endpoint, cx, transport) = locked.state().endpoint(self.key);
        let sent = endpoint.send(cx, transport, message, !more_follows).map_err(refuse);
        locked.state().after_post(more_follows);
        locked.release();
        sent
    }

    fn rma(&self, rma: Rma, direction: Direction) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, rma.buffer));
        }
        self.post(rma.post.more, |endpoint, cx, transport| {
            endpoint.rma(cx, transport, rma, direction)
        })
    }

    /// Refuses posts, waits until `is_ready` or the time is up, and then has `finish` close it.
    fn close_with<R>(
        &self,
        timeout: Duration,
        is_ready: fn(&endpoint::Endpoint, &Context) -> bool,
        finish: fn(&mut endpoint::Endpoint, &mut Context, &mut T) -> R,
    ) -> Result<R> {
        self.shared.with(|worker| worker.endpoint(self.key).0.begin_close())?;
        self.shared.wait(Some(timeout), |worker| {
            let (endpoint, cx, _) = worker.endpoint(self.key);
            is_ready(endpoint, cx).then_some(())
        })?;
        self.shared.with(|worker| {
            worker.free_address(self.key);
            let (endpoint, cx, transport) = worker.endpoint(self.key);
            finish(endpoint, cx, transport)
        })
    }
}

impl<T: Transport> Endpoint for EndpointHandle<T> {
    fn id(&self) -> ObjectId {
        self.shared.object_id(self.key)
    }

    fn address(&self) -> &Address {
        &self.address
    }

    fn peers(&self) -> &Arc<dyn AddressVector> {
        &self.peers
    }

    fn send(&self, message: Message) -> Result<(), Failure> {
        self.send_one(message, |refused| Failure::new(refused.error, refused.message.payload))
    }

    fn inject(&self, message: Message<&[u8]>) -> Result<()> {
        self.send_one(message.silent(), |refused| refused.error)
    }

    fn send_copy(&self, message: Message<&[u8]>) -> Result<()> {
        self.send_one(message, |refused| refused.error)
    }

    fn send_batch(&self, messages: &mut VecDeque<Message>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(messages.back().is_some_and(|last| last.post.more), |endpoint, cx, transport| {
            while let Some(message) = messages.pop_front() {
                if let Err(Refused { error, message }) =
                    endpoint.send(cx, transport, message, false)
                {
                    messages.push_front(message);
                    return Err(error);
                }
            }
            Ok(())
        })
    }

    fn recv(&self, receive: Receive) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, receive.into_buffer()));
        }
        let mut locked = self.shared.monitor.lock();
        let (endpoint, cx, transport) = locked.state().endpoint(self.key);
        let posted = match endpoint.admit_recv(cx, transport, &receive) {
            Ok(found) => {
                endpoint.recv(cx, transport, receive, found);
                Ok(())
            }
            Err(error) => Err(Failure::new(error, receive.into_buffer())),
        };
        locked.state().after_post(false);
        locked.release();
        posted
    }

    fn recv_batch(&self, receives: &mut VecDeque<Receive>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(false, |endpoint, cx, transport| {
            while let Some(next) = receives.front() {
                let found = endpoint.admit_recv(cx, transport, next)?;
                if let Some(receive) = receives.pop_front() {
                    endpoint.recv(cx, transport, receive, found);
                }
            }
            Ok(())
        })
    }

    fn peek(&self, peek: Peek) -> Result<Option<Completion>> {
        let look = |worker: &mut Worker<T>| {
            let (endpoint, cx, _) = worker.endpoint(self.key);
            endpoint.peek(cx, peek)
        };
        if peek.passive { self.shared.with(look)? } else { self.shared.drive(look)? }
    }

    fn watch(&self, peek: Peek) -> Result<()> {
        self.shared.origin.check()?;
        self.post(false, |endpoint, cx, transport| endpoint.watch(cx, transport, peek))
    }

    fn discard(&self, claim: Claim) -> Result<()> {
        self.act(|endpoint, cx, _| endpoint.discard(cx, claim))
    }

    fn read(&self, rma: Rma) -> Result<(), Failure> {
        self.rma(rma, Direction::Read)
    }

    fn write(&self, rma: Rma) -> Result<(), Failure> {
        self.rma(rma, Direction::Write)
    }

    fn atomic(&self, atomic: Atomic) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, atomic.result));
        }
        self.post(atomic.post.more, |endpoint, cx, transport| {
            endpoint.atomic(cx, transport, atomic)
        })
    }

    fn cancel(&self, context: u64) -> Result<bool> {
        self.act(|endpoint, cx, _| Ok(endpoint.cancel(cx, context)))
    }

    fn connect(&self, address: &Address, private_data: &[u8]) -> Result<()> {
        self.act(|endpoint, cx, transport| endpoint.connect(cx, transport, address, private_data))
    }

    fn accept(&self, request: ConnectRequest, private_data: &[u8]) -> Result<()> {
        let key = self.shared.own(request.id(), "connection request")?;
        self.act(|endpoint, cx, _| endpoint.accept(cx, key, request.peer().clone(), private_data))
    }

    fn shutdown(&self) -> Result<()> {
        self.act(endpoint::Endpoint::shutdown)
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        use endpoint::Endpoint as State;
        match self.close_with(timeout, State::is_flushed, State::finish_close)? {
            0 => Ok(()),
            unsent => Err(Error::TimedOut(
                format!("closing {}; {unsent} sends were cancelled", self.address).into(),
            )),
        }
    }

    fn abandon(&self, timeout: Duration) -> Result<()> {
        use endpoint::Endpoint as State;
        self.close_with(timeout, State::has_sent_silent_posts, State::abandon).map(drop)
    }

    fn statistics(&self) -> Result<Statistics> {
        self.shared.with(|worker| worker.endpoint(self.key).0.statistics())
    }
}

impl<T: Transport> Drop for EndpointHandle<T> {
    fn drop(&mut self) {
        // Sends that did not make it are reported by their completions.
        let _ = self.close(DROP_TIMEOUT);
        let _ = self.shared.with(|worker| worker.remove_endpoint(self.key));
    }
}
