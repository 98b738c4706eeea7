//! An endpoint: the API's posts and their checks, the frames that arrive for it, and completions.

mod arrival;
mod batch;
mod closing;
mod connect;
mod context;
mod counters;
mod delivery;
mod direct;
mod disconnect;
mod in_order;
mod landing;
mod moves;
mod path;
mod peek;
mod pooled;
mod pump;
mod read_ahead;
mod receiver;
mod recv;
mod remote;
mod removal;
mod rendezvous;
mod report;
mod resume;
mod room;
mod send;
mod sender;
mod shared;
mod statistics;
mod target;
mod teardown;
mod timers;
mod unexpected;

pub(crate) use context::Context;
use counters::Counters;
use delivery::Delivery;
use receiver::Receiver;
pub(crate) use rendezvous::{Headway, PULL_BURST};
use report::Sample;
use room::Room;
use rustc_hash::FxHashSet;
use selvedge_core::provider::Legend;
use selvedge_core::{
    Address, Counted, EndpointOptions, EndpointType, Error, Event, EventKind, PeerId, Result,
    Statistics,
};
pub(crate) use send::{Emitted, Payload, Refused};
use sender::Sender;
pub(crate) use timers::Timer;
pub(crate) use unexpected::Spot;

use crate::peer::{Directory, MAX_PEER_DEPTH, PeerPtr};
use crate::queue::Queues;
use crate::transport::PortId;
use crate::util::{CounterKey, EndpointKey, EventsKey, PeerKey, QueueKey, SlotPtr, VectorKey};
use crate::wire::Incarnation;

/// The objects that an endpoint's options name.
pub(crate) struct Bindings {
    pub send_queue: QueueKey,
    pub recv_queue: QueueKey,
    pub vector: VectorKey,
    pub events: Option<EventsKey>,
    pub counters: Vec<(Counted, CounterKey)>,
    pub shared_receives: Option<EndpointKey>,
}

/// An endpoint's share of a bound address.
#[derive(Clone, Copy)]
pub(crate) struct Lane {
    pub port: PortId,
    pub number: u16,
    pub incarnation: Incarnation,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Refuses posts while it flushes.
    Closing,
    /// Has waited a while, and so declines the messages that would keep its peers waiting likewise.
    Lingering,
    Closed,
}

/// How far a connected endpoint has got. Others stay `Unused` until they close.
enum Connection {
    Unused,
    Connecting,
    Connected,
    Ended(Box<Error>),
}

pub(crate) type EndpointPtr = SlotPtr<Endpoint>;

pub(crate) struct Endpoint {
    key: EndpointKey,
    ptr: EndpointPtr,
    address: Address,
    kind: EndpointType,
    /// A connected endpoint binds no address, and has none.
    lane: Option<Lane>,
    phase: Phase,
    connection: Connection,
    /// Whether a connected endpoint calls from its address.
    binds_source: bool,
    /// That of its events, and of the entries that belong to no post.
    context: u64,
    vector: VectorKey,
    events: Option<EventsKey>,
    remote_counters: Counters,
    peers: Directory,
    /// The peers to which an RMA or atomic has failed since their last fence.
    broken_fences: FxHashSet<Option<PeerId>>,
    late_loss: Option<Box<Error>>,
    /// Whether dialers have been told that it is past its cap on unmatched messages.
    is_shown_full: bool,
    sender: Sender,
    receiver: Receiver,
    room: Room,
    /// What no present peer accounts for.
    counts: Statistics,
    legend: Option<Box<Legend>>,
    sample: Option<Box<Sample>>,
}

impl Endpoint {
    pub fn check_options(options: &EndpointOptions) -> Result<()> {
        let EndpointOptions { send_depth, peer_depth, peer_bytes, recv_depth, .. } = *options;
        if [send_depth, peer_bytes, recv_depth].contains(&0)
            || !(1..=MAX_PEER_DEPTH).contains(&peer_depth)
        {
            let reason = format!(
                "depths and peer_bytes must be at least 1, and peer_depth at most {MAX_PEER_DEPTH}"
            );
            return Err(Error::invalid(reason));
        }
        Ok(())
    }

    pub fn new(
        (key, ptr): (EndpointKey, EndpointPtr),
        kind: EndpointType,
        (address, lane): (Address, Option<Lane>),
        options: &EndpointOptions,
        bindings: &Bindings,
        queues: &mut Queues,
    ) -> Self {
        let remote = [Counted::RemoteReads, Counted::RemoteWrites];
        Self {
            key,
            ptr,
            address,
            kind,
            lane,
            phase: Phase::Open,
            connection: Connection::Unused,
            binds_source: options.binds_source && kind == EndpointType::Msg,
            context: options.context,
            vector: bindings.vector,
            events: bindings.events,
            remote_counters: Counters::of(&bindings.counters, &remote),
            peers: Directory::default(),
            broken_fences: FxHashSet::default(),
            late_loss: None,
            is_shown_full: false,
            sender: Sender::new(options, bindings, queues),
            receiver: Receiver::new(
                options,
                bindings,
                Delivery::new(kind, options, bindings, queues),
            ),
            room: Room::new(options.room_entries),
            counts: Statistics::default(),
            legend: options.legend.clone().map(Box::new),
            sample: None,
        }
    }

    pub fn count_outgoing(&mut self, counted: Counted, counter: CounterKey) -> Result<()> {
        if !Counters::OUTGOING.contains(&counted) {
            return Err(Error::invalid(
                "only sends, reads and writes can be given a counter later",
            ));
        }
        self.check_open().map(|()| self.sender.counters.add(counted, counter))
    }

    pub fn key(&self) -> EndpointKey {
        self.key
    }

    pub fn peer_key(&self, peer: PeerPtr) -> PeerKey {
        self.peers[peer].key()
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn kind(&self) -> EndpointType {
        self.kind
    }

    pub fn lane(&self) -> Option<Lane> {
        self.lane
    }

    pub fn vector(&self) -> VectorKey {
        self.vector
    }

    /// Whether peers' accesses must all pass through the engine, to be counted.
    pub fn counts_remote_accesses(&self) -> bool {
        !self.remote_counters.is_empty()
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { Err(Error::Closed) }
    }

    fn report(&self, queues: &mut Queues, kind: EventKind) {
        if let Some(events) = self.events {
            queues.report(events, Event::new(self.context, kind));
        }
    }
}
