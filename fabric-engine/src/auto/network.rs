//! The links that leave shared memory, and the members that carry them.

use std::mem;
use std::time::{Duration, Instant};

use selvedge_core::{Address, Error, Result};

use super::Options;
use super::bond::{Bond, Nonce, Note, Place, RAIL_LOST};
use super::links::{Connections, Owner, Owners, Route, Routes, Stray, route_link};
use super::member::{Look, Member, MemberLink, member_for};
use super::news::News;
use super::ports::Ports;
use crate::transport::{Cause, LinkId, Move, PortId, Rest, Shape, Sink};
use crate::wire::Outgoing;

/// How often the bonds that have traffic are checked.
const CHECK_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Network {
    pub connections: Connections,
    pub routes: Routes,
    pub options: Options,
    /// Whether any member probes.
    pub probes: bool,
    watched: Vec<usize>,
    next_check: Option<Instant>,
}

impl Network {
    pub fn new(members: Vec<Member>, options: Options) -> Self {
        let probes = members.iter().any(|member| member.shape.probes);
        let connections = Connections { members, owners: Owners::default() };
        Self {
            connections,
            routes: Routes::default(),
            options,
            probes,
            watched: Vec::new(),
            next_check: None,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.routes.all.is_empty()
    }

    /// Why this domain has no member of that provider.
    pub fn lack_of(&self, provider: &str) -> Option<&str> {
        let is_member = self.connections.members.iter().any(|member| member.provider() == provider);
        self.options
            .passed_over
            .iter()
            .find(|why| why.provider == provider && !is_member)
            .map(|why| &*why.reason)
    }

    pub fn member_for(&self, address: &Address) -> Result<usize> {
        member_for(&self.connections.members, address).ok_or_else(|| {
            let provider = address.scheme();
            let reason = self.lack_of(provider).unwrap_or("an auto domain never has it");
            Error::bad_address(address.as_str(), format!("this domain has no {provider}: {reason}"))
        })
    }

    pub fn shape_of(&self, route: usize) -> Shape {
        match &self.routes.all[route] {
            Route::Direct(link) => self.connections.members[link.member].shape,
            Route::Bond(bond) => bond.shape,
        }
    }

    pub fn connect_directly(
        &mut self,
        member: usize,
        from: Option<PortId>,
        address: &Address,
    ) -> Result<LinkId> {
        let link = self.connections.connect(member, from, address, self.routes.all.vacant_key())?;
        Ok(route_link(self.routes.all.insert(Route::Direct(link))))
    }

    pub fn connect_bond(
        &mut self,
        address: &Address,
        places: Vec<Place>,
        local_failure: Cause,
    ) -> Result<LinkId> {
        let route = self.routes.all.vacant_key();
        let mut bond = Bond::new(
            route_link(route),
            (Nonce::draw()?, None),
            address.clone(),
            places,
            self.probes,
        );
        bond.local_failure = Some(local_failure);
        bond.check(&mut self.connections, route, self.options.patience, Instant::now());
        self.routes.all.insert(Route::Bond(Box::new(bond)));
        self.routes.touch(route);
        Ok(route_link(route))
    }

    pub fn close(&mut self, route: usize) {
        match self.routes.all.remove(route) {
            Route::Direct(link) => self.connections.close(link),
            Route::Bond(bond) => {
                bond.links().for_each(|(link, _)| self.connections.close(link));
                bond.moves().for_each(|ticket| _ = self.routes.moves.remove(&ticket));
                if self.routes.accepted.get(&bond.dialer).is_some_and(|(_, own)| *own == route) {
                    self.routes.accepted.remove(&bond.dialer);
                }
                if bond.is_watched {
                    self.watched.retain(|other| *other != route);
                }
            }
        }
    }

    /// Calls one of the two.
    #[inline]
    pub fn with<R>(
        &mut self,
        route: usize,
        direct: impl FnOnce(&mut Member, LinkId) -> R,
        bonded: impl FnOnce(&mut Bond, &mut Connections) -> R,
    ) -> R {
        let result = match &mut self.routes.all[route] {
            Route::Direct(MemberLink { member, link }) => {
                return direct(&mut self.connections.members[*member], *link);
            }
            Route::Bond(bond) => bonded(bond, &mut self.connections),
        };
        self.routes.touch(route);
        self.watch(route);
        result
    }

    /// The same, for a question.
    pub fn ask<R>(
        &self,
        route: usize,
        direct: impl FnOnce(&Member, LinkId) -> R,
        bonded: impl FnOnce(&Bond, &[Member]) -> R,
    ) -> R {
        match &self.routes.all[route] {
            Route::Direct(MemberLink { member, link }) => {
                direct(&self.connections.members[*member], *link)
            }
            Route::Bond(bond) => bonded(bond, &self.connections.members),
        }
    }

    #[inline]
    fn watch(&mut self, route: usize) {
        if let Some(bond) = self.routes.bond(route).filter(|bond| bond.needs_watching()) {
            bond.is_watched = true;
            self.watched.push(route);
            self.next_check.get_or_insert_with(|| Instant::now() + CHECK_PERIOD);
        }
    }

    pub fn start(&mut self, route: usize, job: Move<'_>) -> bool {
        let (members, ticket) = (&mut self.connections.members, job.ticket);
        match &mut self.routes.all[route] {
            Route::Direct(MemberLink { member, link }) => {
                members[*member].transport.start(*link, job)
            }
            Route::Bond(bond) => {
                bond.start(members, job).then(|| self.routes.moves.insert(ticket, route)).is_some()
            }
        }
    }

    pub fn flush(&mut self) {
        self.connections.members.iter_mut().for_each(|member| member.transport.flush());
    }

    /// Returns whether there was any news.
    #[inline(always)]
    pub fn look(&mut self, look: Look, ports: &Ports, sink: &mut dyn Sink) -> bool {
        let mut has_any = false;
        let Connections { members, owners } = &mut self.connections;
        for (index, member) in members.iter_mut().enumerate() {
            let (shape, probes, routes) = (member.shape, self.probes, &mut self.routes);
            has_any |= member.look(
                look,
                &mut News {
                    member: index,
                    shape,
                    probes,
                    owners,
                    routes,
                    ports,
                    sink,
                    has_any: false,
                },
            );
        }
        if matches!(look, Look::Tick | Look::Service) {
            self.check_bonds();
        }
        if self.has_chores() {
            self.do_chores(sink);
            return true;
        }
        has_any
    }

    fn check_bonds(&mut self) {
        let Some(now) =
            self.next_check.and_then(|at| Some(Instant::now()).filter(|now| at <= *now))
        else {
            return;
        };
        self.watched.retain(|route| {
            let Some(bond) = self.routes.bond(*route) else { return false };
            bond.is_watched = bond.check(&mut self.connections, *route, self.options.patience, now);
            let is_watched = bond.is_watched;
            self.routes.touch(*route);
            is_watched
        });
        self.next_check = (!self.watched.is_empty()).then_some(now + CHECK_PERIOD);
    }

    fn has_chores(&self) -> bool {
        self.routes.dirty.len() + self.routes.strays.len() > 0
    }

    fn do_chores(&mut self, sink: &mut dyn Sink) {
        for (link, stray) in mem::take(&mut self.routes.strays) {
            let (header, payload) = Note::REFUSAL.encode();
            match stray {
                _ if self.connections.owners.get(link) != Some(Owner::Nobody) => {}
                // Its dialer closes it once it has heard.
                Stray::Refuse => {
                    _ = self.connections.members[link.member]
                        .transport
                        .send(link.link, Outgoing::new(header, &[], payload.into()))
                }
                Stray::Close => self.connections.close(link),
            }
        }
        while let Some(route) = self.routes.dirty.pop() {
            let Routes { all, moves, .. } = &mut self.routes;
            if let Some(Route::Bond(bond)) = all.get_mut(route)
                && mem::take(&mut bond.is_dirty)
            {
                bond.close_lost(&mut self.connections, |ticket| {
                    moves.remove(&ticket);
                    sink.moved_in_doubt(ticket, RAIL_LOST);
                });
                bond.tend(&mut self.connections, self.options.patience, sink);
                self.watch(route);
            }
        }
        self.flush();
    }

    pub fn arm(&mut self) -> Rest {
        let mut until = self.next_check;
        for member in &mut self.connections.members {
            let Rest::Until(at) = member.arm() else { return Rest::Busy };
            until = until.into_iter().chain(at).min();
        }
        if self.has_chores() { Rest::Busy } else { Rest::Until(until) }
    }
}
