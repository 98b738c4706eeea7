use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use selvedge_core::provider::{Arena, Pool, Porthole, Rejecter};
use selvedge_core::{
    Address, AddressVector, Buffer, CompletionQueue, Counter, Domain, DomainOptions, Endpoint,
    EndpointOptions, Error, EventQueue, Info, Listener, Memory, ObjectId, Region, RegionOptions,
    Result,
};

use super::endpoint::EndpointHandle;
use super::peers::VectorHandle;
use super::progress::Duty;
use super::queues::{CompletionsHandle, CounterHandle, EventsHandle};
use super::workers::{CommonArena, Workers};
use super::{Progress, Shared};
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
    let workers = Workers::new(info.clone(), options.clone(), CommonArena(Arc::new(arena)));
    Ok(Arc::new(DomainHandle::open(transport, Arc::new(workers))?))
}

/// A domain, as seen from one of its workers.
struct DomainHandle<T: Transport> {
    shared: Shared<T>,
    pool: Arc<Pool>,
}

impl<T: Transport> DomainHandle<T> {
    fn open(transport: T, workers: Arc<Workers<T>>) -> Result<Self> {
        static WORKERS: AtomicU64 = AtomicU64::new(0);
        let (serial, options) = (WORKERS.fetch_add(1, Ordering::Relaxed), &workers.options);
        let pool = Arc::new(Pool::new(Box::new(workers.arena.clone()), options.pool_cap));
        let porthole = Porthole::open()
            .inspect_err(|error| tracing::debug!(%error, "selvedge top will not see this worker"))
            .ok();
        let (wait_set, stands_by) =
            (WaitSet::new(&transport, porthole.as_ref())?, transport.shape().stands_by);
        let progress = Arc::new_cyclic(|progress| {
            let rejecter = Arc::new(RequestRejecter { progress: progress.clone(), serial });
            let router =
                Router::new(Context::new(transport.common_shape(), pool.clone()), serial, rejecter);
            Progress::new(Monitor::new(Worker::new(transport, router, porthole), wait_set), serial)
        });
        if workers.is_stopped.load(Ordering::Relaxed) {
            progress.stop()?;
        } else if options.automatic_progress {
            progress.start(Duty::Drive)?;
        } else if stands_by {
            progress.start(Duty::StandBy)?;
        }
        workers.enrol(&progress);
        let (monitor, origin, spin) =
            (progress.monitor.clone().into(), progress.origin, options.spin);
        Ok(Self { shared: Shared { progress, monitor, workers, serial, origin, spin }, pool })
    }
}

impl<T: Transport> Domain for DomainHandle<T> {
    fn info(&self) -> &Info {
        &self.shared.workers.info
    }

    fn worker(&self) -> Result<Arc<dyn Domain>> {
        self.shared.among_workers(|_| {
            let (transport, regions) = self.shared.with(|worker| {
                let regions =
                    worker.router.cx.regions.all().map(|(token, memory)| (token, memory.clone()));
                (worker.transport.sibling(), regions.collect::<Vec<_>>())
            })?;
            let new = Self::open(transport?, self.shared.workers.clone())?;
            regions
                .iter()
                .try_for_each(|(token, memory)| new.shared.progress.open_region(*token, memory))?;
            Ok(Arc::new(new) as _)
        })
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
        Ok(Arc::new(VectorHandle::new(&self.shared, Default::default())?))
    }

    fn endpoint(&self, options: EndpointOptions) -> Result<Arc<dyn Endpoint>> {
        let given =
            options.peers.clone().map(|peers| VectorHandle::on_this_worker(&self.shared, peers));
        let peers = given.unwrap_or_else(|| self.address_vector())?;
        let kind = options.endpoint_type.unwrap_or(self.info().endpoint_type);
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
        self.shared.register(memory, &options)
    }

    fn count_writes(&self, region: &Region, counter: &Arc<dyn Counter>) -> Result<()> {
        let counter = self.shared.own(counter.id(), "counter")?;
        self.shared.with(|worker| worker.count_writes(region.token(), counter))?
    }

    fn start_progress(&self) -> Result<()> {
        self.shared.progress.start(Duty::Drive)
    }

    fn stop_progress(&self) -> Result<()> {
        // Outside the workers' lock, which a thread may need in order to end.
        let all = self.shared.among_workers(|all| {
            self.shared.workers.is_stopped.store(true, Ordering::Relaxed);
            Ok(all.to_vec())
        })?;
        all.iter().try_for_each(|worker| worker.stop())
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
