use std::sync::Arc;
use std::time::Duration;

use crate::{
    Access, Address, AddressVector, CompletionQueue, Counter, Endpoint, EndpointType, EventQueue,
};

/// How to open a [`Domain`](crate::Domain).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct DomainOptions {
    #[doc(hidden)]
    pub automatic_progress: bool,
    #[doc(hidden)]
    pub pool_cap: usize,
    #[doc(hidden)]
    pub spin: Duration,
}

impl Default for DomainOptions {
    fn default() -> Self {
        Self { automatic_progress: false, pool_cap: 1 << 30, spin: Duration::from_micros(50) }
    }
}

impl DomainOptions {
    /// The defaults: no thread until a wait fd is taken, a pool of up to 1 GiB, a spin of 50 µs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts the progress thread at once, so that work goes on while the program makes no call.
    pub fn automatic_progress(self) -> Self {
        Self { automatic_progress: true, ..self }
    }

    /// Sets the most bytes of pool buffers that may be in use at once.
    pub fn pool_cap(self, pool_cap: usize) -> Self {
        Self { pool_cap, ..self }
    }

    /// Sets how long a `wait` spins before it sleeps, counted afresh while it is copying a large
    /// message out. Use zero with more processes than cores.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }
}

/// Where a region's key comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyChoice {
    /// 64 random bits.
    #[default]
    Secret,
    /// 32 random bits, so that the key and the device's key fit in one word.
    Short,
    /// This key, which peers can know without a token. No device serves such a region, so
    /// writes to it land before any later operation from the same peer.
    Given(u64),
}

/// How to [register](crate::Domain::register_with) memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct RegionOptions {
    #[doc(hidden)]
    pub access: Access,
    #[doc(hidden)]
    pub key: KeyChoice,
    #[doc(hidden)]
    pub first_offset: u64,
}

impl RegionOptions {
    /// A secret key, and offsets that count from 0.
    pub fn new(access: Access) -> Self {
        Self { access, key: KeyChoice::Secret, first_offset: 0 }
    }

    /// Sets where the key comes from.
    pub fn key(self, key: KeyChoice) -> Self {
        Self { key, ..self }
    }

    /// Sets the offset of the first byte, such as its address.
    pub fn first_offset(self, first_offset: u64) -> Self {
        Self { first_offset, ..self }
    }
}

/// The operations that a [`Counter`] can count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Counted {
    /// Sends and injects.
    Sends,
    /// Receives; each message of a multi-receive counts.
    Receives,
    /// RMA reads and fetching atomics.
    Reads,
    /// RMA writes and other atomics.
    Writes,
    /// Peers' reads and fetching atomics through this endpoint. Make the endpoint before
    /// registering, or a device may serve the region uncounted; the same goes for writes.
    RemoteReads,
    /// Peers' writes and other atomics through this endpoint.
    RemoteWrites,
}

/// How to make an [`Endpoint`]. Every object named here must come from the same domain.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct EndpointOptions {
    #[doc(hidden)]
    pub send_queue: Arc<dyn CompletionQueue>,
    #[doc(hidden)]
    pub recv_queue: Arc<dyn CompletionQueue>,
    #[doc(hidden)]
    pub endpoint_type: Option<EndpointType>,
    #[doc(hidden)]
    pub address: Option<Address>,
    #[doc(hidden)]
    pub lane: Option<(Arc<dyn Endpoint>, u16)>,
    #[doc(hidden)]
    pub peers: Option<Arc<dyn AddressVector>>,
    #[doc(hidden)]
    pub events: Option<Arc<dyn EventQueue>>,
    #[doc(hidden)]
    pub counters: Vec<(Counted, Arc<dyn Counter>)>,
    #[doc(hidden)]
    pub context: u64,
    #[doc(hidden)]
    pub room_entries: bool,
    #[doc(hidden)]
    pub send_depth: usize,
    #[doc(hidden)]
    pub peer_depth: usize,
    #[doc(hidden)]
    pub peer_bytes: usize,
    #[doc(hidden)]
    pub recv_depth: usize,
    #[doc(hidden)]
    pub unexpected_cap: usize,
    #[doc(hidden)]
    pub legend: Option<Legend>,
    #[doc(hidden)]
    pub binds_source: bool,
    /// Whether an entry that names an unknown sender is a failure, as with libfabric's `FI_SOURCE_ERR`.
    #[doc(hidden)]
    pub fails_strangers: bool,
    /// Whether a silent send that has to wait starts the progress thread, to stand by. libfabric's programs take an inject for gone.
    #[doc(hidden)]
    pub stands_by: bool,
    /// An endpoint that is never connected, whose receives this one takes as from libfabric's shared receive context.
    /// They have buffers of their own, and complete here.
    #[doc(hidden)]
    pub shared_receives: Option<Arc<dyn Endpoint>>,
}

/// How `selvedge top` and the log speak of an endpoint whose peers' indices are their ranks.
#[derive(Clone, Debug)]
pub struct Legend {
    /// Such as "rank 0 of 4".
    pub name: String,
    /// Names the call that a tag belongs to, if the tags are not the program's own. One with no name is not shown.
    pub tag: Option<fn(u64) -> Option<&'static str>>,
}

impl EndpointOptions {
    #[doc(hidden)]
    pub const DEFAULT_PEER_DEPTH: usize = 1 << 17;

    /// An endpoint of the domain's type, at a fresh address, that completes on `queue`.
    pub fn new(queue: &Arc<dyn CompletionQueue>) -> Self {
        Self {
            send_queue: queue.clone(),
            recv_queue: queue.clone(),
            endpoint_type: None,
            address: None,
            lane: None,
            peers: None,
            events: None,
            counters: Vec::new(),
            context: 0,
            room_entries: false,
            send_depth: 1 << 20,
            peer_depth: Self::DEFAULT_PEER_DEPTH,
            peer_bytes: 64 << 20,
            recv_depth: 1 << 20,
            unexpected_cap: 16 << 20,
            legend: None,
            binds_source: false,
            fails_strangers: false,
            stands_by: false,
            shared_receives: None,
        }
    }

    /// Completes receives on a queue of their own.
    pub fn recv_queue(self, queue: &Arc<dyn CompletionQueue>) -> Self {
        Self { recv_queue: queue.clone(), ..self }
    }

    /// Chooses a type other than the domain's.
    pub fn endpoint_type(self, endpoint_type: EndpointType) -> Self {
        Self { endpoint_type: Some(endpoint_type), ..self }
    }

    /// Binds a known address. A connected endpoint binds nothing, and only goes by this name.
    pub fn address(self, address: Address) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Makes a connected endpoint call from this IP address and port, as a firewall may demand. That holds on tcp and
    /// verbs. Elsewhere it is the same as [`address`](Self::address).
    pub fn connect_from(self, source: Address) -> Self {
        Self { binds_source: true, ..self.address(source) }
    }

    /// Shares the address of a reliable connectionless endpoint, and nothing else.
    ///
    /// The new endpoint talks only to peers on the same lane, so a library can keep its traffic
    /// apart from the program's. Plain endpoints are on lane 0. A send to a lane that is not
    /// open yet fails, or is reported as [`Undelivered`](crate::Error::Undelivered).
    pub fn lane(self, beside: &Arc<dyn Endpoint>, lane: u16) -> Self {
        Self { lane: Some((beside.clone(), lane)), ..self }
    }

    /// Shares an address vector.
    pub fn peers(self, peers: &Arc<dyn AddressVector>) -> Self {
        Self { peers: Some(peers.clone()), ..self }
    }

    /// Reports its connection, or peers that leave, on `events`.
    pub fn events(self, events: &Arc<dyn EventQueue>) -> Self {
        Self { events: Some(events.clone()), ..self }
    }

    /// Counts one class of operations on `counter`.
    pub fn counter(mut self, counted: Counted, counter: &Arc<dyn Counter>) -> Self {
        self.counters.push((counted, counter.clone()));
        self
    }

    /// Sets the context of its events, and of the entries that belong to no post.
    pub fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// After a *would block*, gives one [`Room`](crate::CompletionKind::Room) entry when that
    /// destination is worth retrying.
    pub fn room_entries(self) -> Self {
        Self { room_entries: true, ..self }
    }

    /// Sets the most outstanding sends, RMA and atomics; 1 Mi by default. A peer with none
    /// outstanding may always have one.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// Sets the most of those to one peer; 128 Ki by default.
    pub fn peer_depth(self, peer_depth: usize) -> Self {
        Self { peer_depth, ..self }
    }

    /// Refuses further sends to a peer while so many bytes of sends to it are outstanding; 64 MiB by default.
    /// That bounds what a peer which never receives can pin here. One message may be longer. Messages over
    /// [`max_eager`](crate::Limits::max_eager) are counted apart from the others, and so never keep those out.
    pub fn peer_bytes(self, peer_bytes: usize) -> Self {
        Self { peer_bytes, ..self }
    }

    /// Sets the most outstanding receives; 1 Mi by default.
    pub fn recv_depth(self, recv_depth: usize) -> Self {
        Self { recv_depth, ..self }
    }

    /// Sets the bytes of unmatched messages to hold; 16 MiB by default. Past it, senders keep
    /// their payloads until a receive matches, and datagrams are dropped.
    pub fn unexpected_cap(self, unexpected_cap: usize) -> Self {
        Self { unexpected_cap, ..self }
    }
}
