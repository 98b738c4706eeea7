//! A link between two `auto` endpoints that is made of rails: a connection for each of their ways to each other.
//!
//! Frames are numbered, go on any rail of the best provider that is connected, and are put back in order. A bond repeats
//! nothing. When a rail is lost, both ends stop sending and say so on the others. The dialer then starts a new
//! generation of the numbering, and to the engine that is a broken connection, from which its session goes on.

mod inbound;
mod loss;
mod meter;
mod moves;
mod note;
mod order;
mod outbound;
mod place;
mod rail;
mod upkeep;

use std::time::Instant;

pub(super) use inbound::NO_LINK;
use loss::Outage;
pub(super) use moves::RAIL_LOST;
use note::RailId;
pub(super) use note::{Join, Nonce, Note};
use order::{Position, Reorder};
pub(super) use place::Place;
use rail::{Rail, Stage};
use selvedge_core::{Address, RailState};

use super::member::{Member, MemberLink};
use crate::transport::{Cause, LinkId, Shape, Transit};
use crate::wire::{MAX_EXTRA, Role};

/// A frame longer than any message is a stripe.
const MAX_EAGER: usize = 32 << 10;
const STRIPE: usize = 64 << 10;
/// The longest frame of a bond that has one rail.
const WIDEST: usize = 1 << 20;
const SHAPE: Shape = Shape::new(STRIPE + MAX_EXTRA)
    .max_eager(MAX_EAGER)
    .share(512 << 10)
    .settles_later()
    .confirms()
    .resumes_in_place();
/// The most connections that a peer may join to one bond, counting those that it has given up.
const MOST_RAILS: usize = 32;

pub(super) struct Bond {
    /// The engine's number for it.
    link: LinkId,
    pub shape: Shape,
    role: Role,
    pub dialer: Nonce,
    acceptor: Option<Nonce>,
    /// The acceptor's, as it was called.
    address: Address,
    places: Vec<Place>,
    rails: Vec<Rail>,
    latest_rail: RailId,
    /// Why the dialer could not use shm.
    pub local_failure: Option<Cause>,
    /// The rail of all but stripes, by its index.
    primary: Option<usize>,
    next_out: Position,
    /// What all the frames so far would cost the peer to hold.
    offset: u64,
    /// How many frames of this generation the engine knows to have settled.
    settled: u64,
    is_blocked: bool,
    order: Reorder,
    outage: Option<Outage>,
    is_hung_up: bool,
    is_down: bool,
    /// Whether it is listed to be [tended](Self::tend), and to be [checked](Self::check).
    pub is_dirty: bool,
    pub is_watched: bool,
    has_sent: bool,
    last_traffic: Option<Instant>,
}

impl Bond {
    /// `acceptor` is given on the accepting side. The dialer calls when it is first [checked](Self::check).
    pub fn new(
        link: LinkId,
        (dialer, acceptor): (Nonce, Option<Nonce>),
        address: Address,
        places: Vec<Place>,
        probes: bool,
    ) -> Self {
        Self {
            link,
            shape: if probes { SHAPE.probes_hosts() } else { SHAPE },
            role: if acceptor.is_some() { Role::Acceptor } else { Role::Dialer },
            dialer,
            acceptor,
            address,
            places,
            rails: Vec::new(),
            latest_rail: RailId::default(),
            local_failure: None,
            primary: None,
            next_out: Position::default(),
            offset: 0,
            settled: 0,
            is_blocked: false,
            order: Reorder::default(),
            outage: None,
            is_hung_up: false,
            is_down: false,
            is_dirty: false,
            is_watched: false,
            has_sent: false,
            last_traffic: None,
        }
    }

    /// Whether it could have more than one rail. Both ends agree on that.
    #[inline]
    pub fn has_choice(&self) -> bool {
        self.places.len() > 1
    }

    #[inline]
    fn index_of(&self, link: MemberLink) -> Option<usize> {
        self.rails.iter().position(|rail| rail.link == link)
    }

    fn joined(&self) -> impl Iterator<Item = &Rail> {
        self.rails.iter().filter(|rail| rail.is_joined())
    }

    fn is_active(&self, rail: &Rail) -> bool {
        let provider = |rail: &Rail| self.places[rail.place].address.scheme();
        rail.is_joined()
            && self.primary.is_some_and(|primary| provider(&self.rails[primary]) == provider(rail))
    }

    /// Every connection, and whether it has joined.
    pub fn links(&self) -> impl Iterator<Item = (MemberLink, bool)> {
        self.rails.iter().map(|rail| (rail.link, rail.is_joined()))
    }

    /// Takes a connection that asks to join, or returns false.
    pub fn admit(&mut self, link: MemberLink, join: &Join) -> bool {
        let is_ours = join.address == self.address
            && join.acceptor.is_none_or(|nonce| Some(nonce) == self.acceptor);
        let is_open = !self.is_down && !self.is_hung_up && self.rails.len() < MOST_RAILS;
        let Some(own) =
            self.acceptor.filter(|_| is_ours && is_open && join.place < self.places.len())
        else {
            return false;
        };
        let mut rail = Rail::new(link, join.rail, join.place, Stage::Joining);
        rail.tell(Note::Joined(own));
        self.rails.push(rail);
        self.is_dirty = true;
        self.handle_joined(self.rails.len() - 1);
        true
    }

    fn handle_joined(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        (rail.stage, rail.is_recalling, rail.was_stalled) = (Stage::Joined, false, false);
        self.places[rail.place].handle_joined();
        self.repeat_losses(index);
        self.choose_primary();
    }

    pub fn may_break(&self, members: &[Member]) -> bool {
        self.outage.is_some()
            || self
                .joined()
                .any(|rail| members[rail.link.member].transport.may_break(rail.link.link))
    }

    pub fn transit(&self, members: &[Member]) -> Transit {
        let each =
            self.joined().map(|rail| members[rail.link.member].transport.transit(rail.link.link));
        if self.outage.is_some() { Transit::Stalled } else { each.max().unwrap_or(Transit::Clear) }
    }

    pub fn describe(&self) -> Vec<selvedge_core::Rail> {
        let describe = |(index, place): (usize, &Place)| {
            let here = || self.rails.iter().filter(|rail| rail.place == index);
            let joined = here().rfind(|rail| rail.is_joined());
            let state = match (joined, &place.failure) {
                (Some(rail), _) if self.is_active(rail) => RailState::Active,
                (Some(_), _) => RailState::Standby,
                (None, Some(cause)) => RailState::Down(cause.clone()),
                (None, None) => RailState::Connecting,
            };
            let mut described = selvedge_core::Rail::new(place.address.clone(), state);
            (described.bytes_striped, described.speed) =
                (place.bytes_striped, joined.and_then(|rail| rail.meter.speed()));
            described
        };
        self.places.iter().enumerate().map(describe).collect()
    }
}
