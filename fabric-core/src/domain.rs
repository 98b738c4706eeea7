use std::sync::Arc;

use crate::{
    Access, Address, AddressVector, Buffer, CompletionQueue, Counter, Endpoint, EndpointOptions,
    Error, EventQueue, Info, Listener, Memory, Region, RegionOptions, Result,
};

/// An open device, and the maker of every other object.
///
/// Objects keep their domain alive, so they can be dropped in any order. One lock covers all that
/// this handle made; threads that must not contend take a [worker](Self::worker) each.
pub trait Domain: Send + Sync {
    /// The offer that was opened.
    fn info(&self) -> &Info;

    /// Adds a worker: another handle to this domain, with its own lock, progress and pool cap.
    ///
    /// Queues, counters and endpoints belong to the worker that made them, and only calls on them drive it. The rest is
    /// common to all. A region can be reached through any worker's endpoint, a pool buffer is as fast on one as on another,
    /// and an [address vector](EndpointOptions::peers) can serve endpoints of several, with the same ids. But an id from
    /// [`insert_sender`](Endpoint::insert_sender) holds only in its own worker, whose endpoints' [`peers`](Endpoint::peers) know it.
    fn worker(&self) -> Result<Arc<dyn Domain>> {
        Err(Error::unsupported("workers"))
    }

    /// Makes a completion queue. While `size` entries are unread, posts that would complete on it
    /// are refused; it never drops an entry.
    fn completion_queue(&self, size: usize) -> Result<Arc<dyn CompletionQueue>>;

    /// Makes an empty address vector, for endpoints that share their peers' ids.
    fn address_vector(&self) -> Result<Arc<dyn AddressVector>>;

    /// Makes an endpoint.
    ///
    /// # Errors
    /// [`Error::AddressInUse`] or [`Error::BadAddress`] for the address in its options, and
    /// [`Error::Invalid`] if they name another domain's object.
    fn endpoint(&self, options: EndpointOptions) -> Result<Arc<dyn Endpoint>>;

    /// Takes a buffer of `len` bytes from the domain's pool, the fastest kind to send and receive.
    /// It holds zeroes, or whatever its last user left. Dropping it puts it back.
    ///
    /// # Errors
    /// [`Error::PoolExhausted`] at the pool's cap, and [`Error::Os`] at a limit of the system.
    fn alloc(&self, len: usize) -> Result<Buffer>;

    /// Makes a queue for connection and peer events.
    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        Err(Error::unsupported("event queues"))
    }

    /// Makes a counter at zero, with no threshold.
    fn counter(&self) -> Result<Arc<dyn Counter>> {
        Err(Error::unsupported("counters"))
    }

    /// Listens for connected endpoints at `address`, or at a fresh one. Requests go to `events`.
    ///
    /// # Errors
    /// As for [`endpoint`](Self::endpoint).
    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn Listener>> {
        let _ = (address, events);
        Err(Error::unsupported("connected endpoints"))
    }

    /// Opens `memory` to any peer of this domain that holds the region's token.
    ///
    /// Peers are served even while this program makes no call. To that end the progress thread is started, unless it was
    /// [stopped](Self::stop_progress), and stands by for as long as the program keeps reading or waiting.
    fn register(&self, memory: Memory, access: Access) -> Result<Region> {
        self.register_with(memory, RegionOptions::new(access))
    }

    /// Like [`register`](Self::register), for a program with its own way of naming regions.
    ///
    /// # Errors
    /// [`Error::KeyInUse`] for a given key, and [`Error::Os`] if a device can't pin the memory.
    fn register_with(&self, memory: Memory, options: RegionOptions) -> Result<Region> {
        let _ = (memory, options);
        Err(Error::unsupported("memory regions"))
    }

    /// Counts peers' writes and atomic updates to one region through this worker's endpoints, for as long as both
    /// it and `counter` live. A device must not serve the region, which a [given key](crate::KeyChoice::Given) ensures.
    fn count_writes(&self, region: &Region, counter: &Arc<dyn Counter>) -> Result<()> {
        let _ = (region, counter);
        Err(Error::unsupported("counters on regions"))
    }

    /// Starts the progress thread, if it is not running.
    fn start_progress(&self) -> Result<()> {
        Err(Error::unsupported("automatic progress"))
    }

    /// Ends the progress threads of all its workers for good, as a library must before it is unloaded. From then on
    /// only reads and waits drive the domain, and taking a wait fd fails.
    fn stop_progress(&self) -> Result<()> {
        Err(Error::unsupported("stopping progress"))
    }
}

/// How a domain recognises an object of its own behind a trait. A wrapper forwards it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId {
    domain: u64,
    index: u64,
}

#[doc(hidden)]
impl ObjectId {
    /// The id of object `index` in the domain with this serial number.
    pub fn new(domain: u64, index: u64) -> Self {
        Self { domain, index }
    }

    /// The object's index, provided that it belongs to `domain`. `what` names it in the error.
    pub fn index_in(self, domain: u64, what: &str) -> Result<u64> {
        if self.domain != domain {
            return Err(Error::invalid(format!(
                "the {what} belongs to another domain, or to another of its workers"
            )));
        }
        Ok(self.index)
    }
}
