use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::provider::ElementUpdate;
use selvedge_core::{
    Address, AddressVector, Atomic, Claim, Completion, ConnectRequest, Counted, Counter, Endpoint,
    EndpointOptions, EndpointType, Failure, Message, ObjectId, Path, Peek, PeerId, Receive, Remote,
    Result, Rma, Statistics,
};

use super::Shared;
use super::posts::end_post;
use crate::endpoint::{self, Bindings, Context, EndpointPtr};
use crate::transport::{Direction, Transport};
use crate::util::{EndpointKey, reload};
use crate::worker::Worker;

pub(super) struct EndpointHandle<T: Transport> {
    pub(super) shared: Shared<T>,
    pub(super) key: EndpointKey,
    pub(super) ptr: EndpointPtr,
    address: Address,
    peers: Arc<dyn AddressVector>,
    /// They also keep the queues and counters alive.
    pub(super) options: EndpointOptions,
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
        options.address = options.address.as_ref().map(T::look_up).transpose()?;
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
            shared_receives: options
                .shared_receives
                .as_ref()
                .map(|holder| shared.own(holder.id(), "endpoint"))
                .transpose()?,
        };
        let beside = match &neighbour {
            Some((host, lane)) => Some((shared.own(host.id(), "endpoint")?, *lane)),
            None => None,
        };
        let (key, ptr, address) = shared.act(|worker| {
            let (key, ptr) = worker.open_endpoint(kind, &options, &bindings, beside)?;
            Ok((key, ptr, worker.endpoint(ptr).0.address().clone()))
        })?;
        Ok(Self { shared: shared.clone(), key, ptr, address, peers, options })
    }

    /// Runs any other call under the lock.
    pub(super) fn act<R>(
        &self,
        body: impl FnOnce(&mut endpoint::Endpoint, &mut Context, &mut T) -> Result<R>,
    ) -> Result<R> {
        self.shared.act(|worker| {
            let (endpoint, cx, transport) = worker.endpoint(self.ptr);
            body(endpoint, cx, transport)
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

    fn count_outgoing(&self, counted: Counted, counter: &dyn Counter) -> Result<()> {
        let counter = self.shared.own(counter.id(), "counter")?;
        self.act(|endpoint, _, _| endpoint.count_outgoing(counted, counter))
    }

    fn send(&self, mut message: Message) -> Result<(), Failure> {
        match self.emit(&message) {
            Some(emitted) => {
                reload(&mut message);
                self.end_send(emitted, message)
            }
            None => self.lock_and_send(message),
        }
    }

    fn inject(&self, mut message: Message<&[u8]>) -> Result<()> {
        message.post.silent = true;
        match self.emit(&message) {
            Some(emitted) => self.end_send(emitted, message.silent()),
            None => self.lock_and_send(message),
        }
    }

    fn send_copy(&self, message: Message<&[u8]>) -> Result<()> {
        match self.emit(&message) {
            Some(emitted) => self.end_send(emitted, message),
            None => self.lock_and_send(message),
        }
    }

    fn send_batch(&self, messages: &mut VecDeque<Message>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(messages.back().is_some_and(|last| last.post.more), |endpoint, cx, transport| {
            endpoint.send_batch(cx, transport, messages)
        })
    }

    fn recv(&self, receive: Receive) -> Result<(), Failure> {
        if let Some(mut locked) = self.lock_at_once() {
            let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
            if let Some(vacancy) = endpoint.vacancy(cx, transport, &receive) {
                vacancy.post(receive);
                end_post(locked, false);
                return Ok(());
            }
        }
        self.recv_late(receive)
    }

    fn recv_batch(&self, receives: &mut VecDeque<Receive>) -> Result<()> {
        self.shared.origin.check()?;
        self.post(false, |endpoint, cx, transport| endpoint.recv_batch(cx, transport, receives))
    }

    fn recv_batch_between(&self, receives: &mut VecDeque<Receive>) -> Result<()> {
        self.shared.with(|worker| {
            let (endpoint, cx, transport) = worker.endpoint(self.ptr);
            let posted = endpoint.recv_batch(cx, transport, receives);
            worker.after_post(worker.owes_flush);
            posted
        })?
    }

    fn peek(&self, peek: Peek) -> Result<Option<Completion>> {
        let look = |worker: &mut Worker<T>| {
            let (endpoint, cx, _) = worker.endpoint(self.ptr);
            endpoint.peek(cx, peek)
        };
        if peek.passive { self.shared.with(look)? } else { self.shared.drive(look)? }
    }

    fn arriving(&self, context: u64) -> Result<Option<Completion>> {
        self.shared.with(|worker| worker.endpoint(self.ptr).0.arriving(context))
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
        self.post_atomic(atomic)
    }

    fn try_update(
        &self,
        peer: Option<PeerId>,
        remote: &Remote,
        update: &ElementUpdate,
    ) -> Option<u64> {
        self.update(peer, remote, update)
    }

    fn cancel(&self, context: u64) -> Result<bool> {
        self.act(|endpoint, cx, _| Ok(endpoint.cancel(cx, context)))
    }

    fn connect(&self, address: &Address, private_data: &[u8]) -> Result<()> {
        let address = self.shared.look_up_peer(address)?;
        self.act(|endpoint, cx, transport| endpoint.connect(cx, transport, &address, private_data))
    }

    fn accept(&self, request: ConnectRequest, private_data: &[u8]) -> Result<()> {
        let key = self.shared.own(request.id(), "connection request")?;
        self.act(|endpoint, cx, _| endpoint.accept(cx, key, request.peer().clone(), private_data))
    }

    fn shutdown(&self) -> Result<()> {
        self.act(endpoint::Endpoint::shutdown)
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        self.close_within(timeout)
    }

    fn abandon(&self, timeout: Duration) -> Result<()> {
        self.abandon_within(timeout)
    }

    fn path(&self, peer: Option<PeerId>) -> Result<Option<Path>> {
        self.act(|endpoint, cx, transport| endpoint.path(cx, transport, peer))
    }

    fn statistics(&self) -> Result<Statistics> {
        self.shared.with(|worker| worker.endpoint(self.ptr).0.statistics())
    }

    fn peer_statistics(&self) -> Result<Vec<(Address, Statistics)>> {
        self.shared.with(|worker| worker.endpoint(self.ptr).0.peer_statistics())
    }
}
