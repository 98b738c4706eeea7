//! A domain's protocol state. It does no I/O of its own, and only [`race`] reads a clock.
//!
//! Frames arrive through [`Sink`](crate::Sink), whose handlers only change state and note what is
//! to be sent. [`Protocol::work`] then hands that to the transport.

mod arrival;
mod backlog;
mod census;
mod connection;
mod crossing;
mod direct;
mod endpoint;
mod link;
mod lobby;
mod namesakes;
mod native;
mod outbound;
mod parts;
mod peeks;
mod ports;
mod posting;
mod pump;
mod queues;
mod race;
mod receive;
mod room;
mod routes;
mod stored;
mod target;
mod teardown;
mod transfer;
mod underway;
mod vector;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use selvedge_core::Buffer;
use selvedge_core::provider::{Pool, Rejecter};
use smallvec::SmallVec;

pub(crate) use endpoint::{Bindings, Endpoint};
pub(crate) use queues::{Completions, Events, Tally};
pub(crate) use vector::Vector;

use transfer::Transfer;
use underway::Underway;

use crate::table::{Id, Table};
use crate::{Cause, LinkId, Offer, PortId, Shape, Transport};

/// Buffers to drop once the lock is free, since their owners may take locks of their own.
pub(crate) type Litter = SmallVec<[Buffer; 2]>;

/// How a peer broke the protocol, worded to follow "it sent".
type Violation = &'static str;

pub(crate) struct Protocol {
    shape: Shape,
    /// The domain's serial number, for object ids.
    domain: u64,
    pool: Arc<Pool>,
    rejecter: Arc<dyn Rejecter>,
    pub queues: queues::Queues,
    pub endpoints: Table<Endpoint>,
    census: census::Census,
    pub vectors: Table<Vector>,
    pub regions: target::Regions,
    ports: FxHashMap<PortId, ports::Port>,
    lobby: lobby::Lobby,
    links: link::Links,
    ops: Underway<outbound::Op>,
    order: backlog::Order,
    transfers: Underway<Transfer>,
    /// Matched messages that are being copied straight from their senders.
    pulls: VecDeque<Id<Transfer>>,
    /// Those that frames may bring sooner.
    races: VecDeque<Id<Transfer>>,
    spent_offers: Vec<(LinkId, Offer)>,
    /// Links to tear down.
    doomed: Vec<(LinkId, Cause)>,
    /// Endpoints that wait for room, or hold entries back for lack of it.
    cramped: Vec<Id<Endpoint>>,
    /// Numbers operations and claims.
    serial: u64,
    stalled: bool,
    /// Set when part of a message that a peer asked for goes out.
    pub streamed: bool,
    pub litter: Litter,
}

impl Protocol {
    pub fn new(shape: Shape, domain: u64, pool: Arc<Pool>, rejecter: Arc<dyn Rejecter>) -> Self {
        Self {
            shape,
            domain,
            pool,
            rejecter,
            queues: Default::default(),
            endpoints: Table::default(),
            census: Default::default(),
            vectors: Table::default(),
            regions: Default::default(),
            ports: FxHashMap::default(),
            lobby: Default::default(),
            links: Default::default(),
            ops: Underway::default(),
            order: Default::default(),
            transfers: Underway::default(),
            pulls: VecDeque::new(),
            races: VecDeque::new(),
            spent_offers: Vec::new(),
            doomed: Vec::new(),
            cramped: Vec::new(),
            serial: 0,
            stalled: false,
            streamed: false,
            litter: Litter::new(),
        }
    }

    /// Whether [`work`](Self::work) has anything to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.links.any_ready()
            | !self.pulls.is_empty()
            | !self.races.is_empty()
            | !self.doomed.is_empty()
            | !self.spent_offers.is_empty()
            | self.lobby.has_answers()
            | !self.links.released_rivals.is_empty()
    }

    /// Does a bounded share of what is waiting.
    #[inline(always)]
    pub fn work(&mut self, transport: &mut impl Transport) {
        if self.has_work() {
            std::hint::cold_path();
            self.work_now(transport);
        }
    }

    #[inline(never)]
    fn work_now(&mut self, transport: &mut impl Transport) {
        self.retract_offers(transport);
        self.bury_doomed(transport);
        self.review_rivals();
        self.lobby.send_answers(transport);
        self.run_pulls(transport);
        self.run_races(transport);
        self.pump_ready(transport);
    }

    /// Whether a post was held up since the last call.
    #[inline]
    pub fn take_stalled(&mut self) -> bool {
        std::mem::take(&mut self.stalled)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
