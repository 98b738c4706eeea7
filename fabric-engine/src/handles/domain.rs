use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::param::page_size;
use selvedge_core::provider::{Arena, Origin, Pool, Rejecter};
use selvedge_core::{
    Address, AddressVector, Buffer, CompletionQueue, Counter, Domain, DomainOptions, Endpoint,
    EndpointOptions, Error, EventQueue, Info, KeyChoice, Listener, Memory, ObjectId, Region,
    RegionOptions, Result, Token,
};

use super::endpoint::EndpointHandle;
use super::peers::VectorHandle;
use super::queues::{CompletionsHandle, CounterHandle, EventsHandle};
use super::{ProgressThread, Shared};
use crate::engine::Engine;
use crate::monitor::Monitor;
use crate::protocol::Protocol;
use crate::sync::Bed;
use crate::{PortId, Transport};

/// Opens a whole domain on `transport`, with a buffer pool that grows from `arena`.
pub fn open_domain<T: Transport>(
    transport: T,
    arena: impl Arena + 'static,
    info: &Info,
    options: &DomainOptions,
) -> Result<Arc<dyn Domain>> {
    static DOMAINS: AtomicU64 = AtomicU64::new(0);
    let serial = DOMAINS.fetch_add(1, Ordering::Relaxed);
    let pool = Arc::new(Pool::new(Box::new(arena), options.pool_cap));
    let (bed, origin) = (Bed::new(&transport)?, Origin::current());
    let shared = Arc::new_cyclic(|shared| {
        let rejecter = Arc::new(Doorman(shared.clone()));
        let protocol = Protocol::new(transport.shape(), serial, pool.clone(), rejecter);
        let monitor = Arc::new(Monitor::new(Engine::new(transport, protocol), bed));
        Shared {
            monitor,
            thread: Mutex::new(ProgressThread::Unstarted),
            serial,
            origin,
            spin: options.spin,
        }
    });
    if options.automatic_progress {
        shared.start_thread()?;
    }
    Ok(Arc::new(DomainHandle { shared, pool, info: info.clone() }))
}

struct DomainHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    pool: Arc<Pool>,
    info: Info,
}

impl<T: Transport> Domain for DomainHandle<T> {
    fn info(&self) -> &Info {
        &self.info
    }

    fn completion_queue(&self, size: usize) -> Result<Arc<dyn CompletionQueue>> {
        if size == 0 {
            return Err(Error::invalid("a completion queue's size must be at least 1"));
        }
        let id = self.shared.with(|engine| engine.protocol.queues.open_completions(size))?;
        Ok(Arc::new(CompletionsHandle { shared: self.shared.clone(), id }))
    }

    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        let id = self.shared.with(|engine| engine.protocol.queues.open_events())?;
        Ok(Arc::new(EventsHandle { shared: self.shared.clone(), id }))
    }

    fn counter(&self) -> Result<Arc<dyn Counter>> {
        let id = self.shared.with(|engine| engine.protocol.queues.open_tally())?;
        Ok(Arc::new(CounterHandle { shared: self.shared.clone(), id }))
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        let id = self.shared.with(|engine| engine.protocol.vectors.insert(Default::default()))?;
        Ok(Arc::new(VectorHandle { shared: self.shared.clone(), id }))
    }

    fn endpoint(&self, options: EndpointOptions) -> Result<Arc<dyn Endpoint>> {
        let peers = options.peers.clone().map_or_else(|| self.address_vector(), Ok)?;
        let kind = options.endpoint_type.unwrap_or(self.info.endpoint_type);
        Ok(Arc::new(EndpointHandle::open(&self.shared, kind, options, peers)?))
    }

    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn Listener>> {
        let id = self.shared.own(events.id(), "event queue")?;
        let (port, address) =
            self.shared.act(|engine| engine.protocol.listen(&mut engine.transport, address, id))?;
        Ok(Arc::new(ListenerHandle {
            shared: self.shared.clone(),
            port,
            address,
            _events: events.clone(),
        }))
    }

    fn alloc(&self, len: usize) -> Result<Buffer> {
        self.pool.alloc(len)
    }

    fn register_with(&self, memory: Memory, options: RegionOptions) -> Result<Region> {
        let token = self.shared.act(|Engine { protocol, transport, .. }| {
            let key = protocol.regions.choose_key(options.key)?;
            let token = Token::new(key, memory.len() as u64, options.access)
                .with_first_offset(options.first_offset);
            // A device maps whole pages, so an offset must lie where its address does within one.
            let skew = (memory.addr() as u64).wrapping_sub(options.first_offset);
            let is_native = !memory.is_empty()
                && !matches!(options.key, KeyChoice::Given(_))
                && skew.is_multiple_of(page_size() as u64)
                && !protocol.counts_remote_accesses();
            let device_key = if is_native { transport.expose(&memory, token)? } else { None };
            let token = token.with_device_key(device_key);
            protocol.regions.insert(token, memory.clone());
            Ok(token)
        })?;
        Ok(Region::new(memory, token, Registration { shared: self.shared.clone(), token }))
    }

    fn count_writes(&self, region: &Region, counter: &Arc<dyn Counter>) -> Result<()> {
        let tally = self.shared.own(counter.id(), "counter")?;
        self.shared.with(|engine| engine.protocol.regions.count_writes(region.token(), tally))?
    }

    fn start_progress(&self) -> Result<()> {
        self.shared.start_thread()
    }

    fn stop_progress(&self) -> Result<()> {
        self.shared.stop_thread()
    }
}

struct Registration<T: Transport> {
    shared: Arc<Shared<T>>,
    token: Token,
}

impl<T: Transport> Drop for Registration<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|engine| {
            engine.transport.conceal(self.token);
            engine.protocol.regions.remove(self.token)
        });
    }
}

struct ListenerHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    port: PortId,
    address: Address,
    _events: Arc<dyn EventQueue>,
}

impl<T: Transport> Listener for ListenerHandle<T> {
    fn address(&self) -> &Address {
        &self.address
    }
}

impl<T: Transport> Drop for ListenerHandle<T> {
    fn drop(&mut self) {
        let _ = self
            .shared
            .with(|engine| engine.protocol.close_lane(&mut engine.transport, self.port, 0));
    }
}

/// Rejects requests. The link is weak, because unread requests live in the domain itself.
struct Doorman<T: Transport>(Weak<Shared<T>>);

impl<T: Transport> Rejecter for Doorman<T> {
    fn reject(&self, request: ObjectId, private_data: &[u8]) -> Result<()> {
        let Some(shared) = self.0.upgrade() else { return Ok(()) };
        shared.act(|engine| engine.protocol.reject(request, private_data))
    }
}
