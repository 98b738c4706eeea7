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
use super::{Progress, ProgressThread, Shared};
use crate::endpoint::{Context, Lane};
use crate::transport::Transport;
use crate::util::Word;
use crate::worker::{Monitor, Router, WaitSet, Worker};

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
    let (wait_set, origin) = (WaitSet::new(&transport)?, Origin::current());
    let progress = Arc::new_cyclic(|progress| {
        let rejecter = Arc::new(RequestRejecter { progress: progress.clone(), serial });
        let router =
            Router::new(Context::new(transport.common_shape(), pool.clone()), serial, rejecter);
        let monitor = Arc::new(Monitor::new(Worker::new(transport, router), wait_set));
        Progress {
            monitor,
            thread: Mutex::new(ProgressThread::Unstarted),
            origin,
            provider: info.provider.clone(),
        }
    });
    let monitor = progress.monitor.clone().into();
    let shared = Shared { progress, monitor, serial, origin, spin: options.spin };
    if options.automatic_progress {
        shared.progress.start()?;
    }
    Ok(Arc::new(DomainHandle { shared, pool, info: info.clone() }))
}

struct DomainHandle<T: Transport> {
    shared: Shared<T>,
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
        let (key, ptr) = self.shared.with(|worker| worker.queues().open_completions(size))?;
        Ok(Arc::new(CompletionsHandle { shared: self.shared.clone(), key, ptr }))
    }

    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        let key = self.shared.with(|worker| worker.queues().open_events())?;
        Ok(Arc::new(EventsHandle { shared: self.shared.clone(), key }))
    }

    fn counter(&self) -> Result<Arc<dyn Counter>> {
        let key = self.shared.with(|worker| worker.queues().open_counter())?;
        Ok(Arc::new(CounterHandle { shared: self.shared.clone(), key }))
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        let key = self.shared.with(|worker| worker.router.cx.vectors.insert(Default::default()))?;
        Ok(Arc::new(VectorHandle { shared: self.shared.clone(), key }))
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
        let key = self.shared.own(events.id(), "event queue")?;
        let wanted = address.map(T::look_up).transpose()?;
        let (address, lane) = self.shared.act(|worker| worker.listen(wanted.as_ref(), key))?;
        let (shared, _events) = (self.shared.clone(), events.clone());
        Ok(Arc::new(ListenerHandle { shared, lane, address, _events }))
    }

    fn alloc(&self, len: usize) -> Result<Buffer> {
        self.pool.alloc(len)
    }

    fn register_with(&self, memory: Memory, options: RegionOptions) -> Result<Region> {
        let token = self.shared.act(|worker| {
            let key = worker.router.cx.regions.choose_key(options.key)?;
            let token = Token::new(key, memory.len() as u64, options.access)
                .with_first_offset(options.first_offset);
            // A device maps whole pages, so an offset must lie where its address does within one.
            let skew = (memory.addr() as u64).wrapping_sub(options.first_offset);
            let is_native = !memory.is_empty()
                && !matches!(options.key, KeyChoice::Given(_))
                && skew.is_multiple_of(page_size() as u64)
                && !worker.counts_remote_accesses();
            let device_key =
                if is_native { worker.transport.expose(&memory, token)? } else { None };
            let token = token.with_device_key(device_key);
            worker.router.cx.regions.insert(token, memory.clone());
            Ok(token)
        })?;
        Ok(Region::new(memory, token, Registration { shared: self.shared.clone(), token }))
    }

    fn count_writes(&self, region: &Region, counter: &Arc<dyn Counter>) -> Result<()> {
        let counter = self.shared.own(counter.id(), "counter")?;
        self.shared.with(|worker| worker.router.cx.regions.count_writes(region.token(), counter))?
    }

    fn start_progress(&self) -> Result<()> {
        self.shared.progress.start()
    }

    fn stop_progress(&self) -> Result<()> {
        self.shared.progress.stop()
    }
}

struct Registration<T: Transport> {
    shared: Shared<T>,
    token: Token,
}

impl<T: Transport> Drop for Registration<T> {
    fn drop(&mut self) {
        let _ = self.shared.with(|worker| {
            worker.transport.conceal(self.token);
            worker.router.cx.regions.remove(self.token)
        });
    }
}

struct ListenerHandle<T: Transport> {
    shared: Shared<T>,
    lane: Lane,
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
        let _ = self.shared.with(|worker| worker.close_lane(self.lane));
    }
}

struct RequestRejecter<T: Transport> {
    /// Weak, because unread requests live in the domain itself.
    progress: Weak<Progress<T>>,
    serial: u64,
}

impl<T: Transport> Rejecter for RequestRejecter<T> {
    fn reject(&self, request: ObjectId, private_data: &[u8]) -> Result<()> {
        let Some(progress) = self.progress.upgrade() else { return Ok(()) };
        progress.origin.check()?;
        let key = Word::from_word(request.index_in(self.serial, "connection request")?);
        progress.monitor.with(|worker| {
            let rejected = worker.router.cx.reject(key, private_data);
            worker.push_out();
            rejected
        })
    }
}
