//! An endpoint's state, and how it is opened.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use selvedge_core::{
    Address, Claim, Counted, EndpointOptions, EndpointType, Error, Event, EventKind, Limits, Peek,
    PeerId, Result, Statistics,
};
use smallvec::SmallVec;

use super::ports::Tenant;
use super::queues::Queues;
use super::receive::Waiting;
use super::room::{HeldEntry, Want};
use super::stored::Stored;
use super::{Completions, Events, Protocol, Tally, Vector};
use crate::matching::{Posted, Unexpected};
use crate::table::Id;
use crate::{LinkId, PortId, Transport};

/// The most operations that any setting lets wait on one peer. A peer past it is faulty.
pub(super) const MAX_PEER_DEPTH: usize = 1 << 22;

/// The objects that an endpoint's options name.
pub(crate) struct Bindings {
    pub send_queue: Id<Completions>,
    pub recv_queue: Id<Completions>,
    pub vector: Id<Vector>,
    pub events: Option<Id<Events>>,
    pub counters: Vec<(Counted, Id<Tally>)>,
    pub beside: Option<(Id<Endpoint>, u16)>,
}

/// The numbers in an endpoint's options.
pub(super) struct Settings {
    pub context: u64,
    pub room_entries: bool,
    pub send_depth: usize,
    pub peer_depth: usize,
    pub recv_depth: usize,
    pub unexpected_cap: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Refuses posts while it flushes.
    Closing,
    Closed,
}

/// How far a connected endpoint has got. Others stay `Unused`.
pub(super) enum Connection {
    Unused,
    Linked(LinkId),
    Ended(Error),
}

pub(crate) struct Endpoint {
    pub address: Address,
    pub statistics: Statistics,
    pub(super) kind: EndpointType,
    pub(super) phase: Phase,
    pub(super) limits: Limits,
    pub(super) settings: Settings,
    pub(super) bindings: Bindings,
    pub(super) port: Option<PortId>,
    pub(super) connection: Connection,
    pub(super) was_connected: bool,
    /// The link that carries what is sent to each peer, by its index.
    pub(super) routes: Vec<Option<(PeerId, LinkId)>>,
    /// Every link. A peer has two if both sides connected at once.
    pub(super) links: FxHashMap<Address, SmallVec<[LinkId; 2]>>,
    /// Peers that turned a link away after sends on it had completed. The next post is told.
    pub(super) refusals: FxHashMap<Address, Error>,
    pub(super) sends: usize,
    pub(super) receives: usize,
    pub(super) posted: Posted<Waiting>,
    pub(super) watches: Vec<Peek>,
    pub(super) unexpected: Unexpected<Stored>,
    pub(super) claimed: FxHashMap<Claim, Stored>,
    /// How many stored messages came from each address.
    pub(super) stored_from: FxHashMap<Address, usize>,
    /// The part of `unexpected_cap` in use.
    pub(super) common_bytes: usize,
    pub(super) wants: Vec<Want>,
    pub(super) held: VecDeque<HeldEntry>,
}

impl Endpoint {
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        if self.phase == Phase::Open { Ok(()) } else { Err(Error::Closed) }
    }

    pub(super) fn lane(&self) -> u16 {
        self.bindings.beside.map_or(0, |(_, lane)| lane)
    }

    pub(super) fn all_links(&self) -> Vec<LinkId> {
        self.links.values().flatten().copied().collect()
    }

    #[inline]
    pub(super) fn count(&self, queues: &mut Queues, class: Counted, succeeded: bool) {
        self.count_many(queues, class, succeeded, 1);
    }

    pub(super) fn count_many(
        &self,
        queues: &mut Queues,
        class: Counted,
        succeeded: bool,
        amount: u64,
    ) {
        for (counted, tally) in &self.bindings.counters {
            if *counted == class && amount > 0 {
                queues.count(*tally, succeeded, amount);
            }
        }
    }

    /// The link that carries posts to `peer`, if there is one yet.
    #[inline(always)]
    pub(super) fn route(&self, peer: Option<PeerId>) -> Option<LinkId> {
        match (peer, &self.connection) {
            (Some(peer), _) => {
                let (known, link) = (*self.routes.get(peer.index())?)?;
                (known == peer).then_some(link)
            }
            (None, Connection::Linked(link)) => Some(*link),
            (None, _) => None,
        }
    }

    /// Whether a receive from `source` can wait with nothing done to notice that peer's death.
    #[inline(always)]
    pub(super) fn attends(&self, source: Option<PeerId>, needs_probes: bool) -> bool {
        match source {
            None => !matches!(self.connection, Connection::Ended(_)),
            named => self.route(named).is_some() && !needs_probes,
        }
    }

    pub(super) fn report(&self, queues: &mut Queues, kind: EventKind) {
        if let Some(events) = self.bindings.events {
            queues.report(events, Event::new(self.settings.context, kind));
        }
    }
}

impl Settings {
    fn of(options: &EndpointOptions) -> Result<Self> {
        let EndpointOptions {
            context,
            room_entries,
            send_depth,
            peer_depth,
            recv_depth,
            unexpected_cap,
            ..
        } = *options;
        if send_depth == 0 || recv_depth == 0 || !(1..=MAX_PEER_DEPTH).contains(&peer_depth) {
            let reason =
                format!("depths must be at least 1, and peer_depth at most {MAX_PEER_DEPTH}");
            return Err(Error::invalid(reason));
        }
        Ok(Self { context, room_entries, send_depth, peer_depth, recv_depth, unexpected_cap })
    }
}

impl Protocol {
    pub fn open_endpoint(
        &mut self,
        transport: &mut impl Transport,
        kind: EndpointType,
        options: &EndpointOptions,
        bindings: Bindings,
    ) -> Result<Id<Endpoint>> {
        self.check_type(kind)?;
        let settings = Settings::of(options)?;
        let (port, address) = match (bindings.beside, kind, &options.address) {
            (Some((host, lane)), EndpointType::Rdm, None) => self.share_port(host, lane)?,
            (Some(_), ..) => {
                return Err(Error::invalid(
                    "a lane is reliable, connectionless and binds no address",
                ));
            }
            (None, EndpointType::Msg, None) => (None, transport.anonymous()?),
            (None, EndpointType::Msg, Some(name)) => (None, transport.resolve(name)?),
            (None, _, wanted) => {
                let (port, address) = self.bind(transport, wanted.as_ref())?;
                (Some(port), address)
            }
        };
        tracing::debug!(%address, %kind, "endpoint opened");
        let id = self.insert_endpoint(Endpoint {
            address,
            statistics: Statistics::default(),
            kind,
            phase: Phase::Open,
            limits: self.shape.limits(kind),
            settings,
            bindings,
            port,
            connection: Connection::Unused,
            was_connected: false,
            routes: Vec::new(),
            links: FxHashMap::default(),
            refusals: FxHashMap::default(),
            sends: 0,
            receives: 0,
            posted: Posted::default(),
            watches: Vec::new(),
            unexpected: Unexpected::default(),
            claimed: FxHashMap::default(),
            stored_from: FxHashMap::default(),
            common_bytes: 0,
            wants: Vec::new(),
            held: VecDeque::new(),
        });
        if let Some(port) = port {
            self.open_lane(port, self.endpoints[id].lane(), Tenant::Endpoint(id));
        }
        Ok(id)
    }

    pub(super) fn check_type(&self, kind: EndpointType) -> Result<()> {
        if self.shape.types.contains(&kind) {
            Ok(())
        } else {
            Err(Error::unsupported(format!(
                "{kind} endpoints on this domain; open one for that type"
            )))
        }
    }

    fn share_port(&self, host: Id<Endpoint>, lane: u16) -> Result<(Option<PortId>, Address)> {
        let host = self.endpoints.get(host).ok_or(Error::Closed)?;
        host.check_open()?;
        let port = host.port.filter(|_| host.kind == EndpointType::Rdm);
        let port =
            port.ok_or(Error::invalid("only a reliable connectionless endpoint has lanes"))?;
        if self.tenant(port, lane).is_some() {
            return Err(Error::invalid(format!("lane {lane} of {} is in use", host.address)));
        }
        Ok((Some(port), host.address.clone()))
    }
}
