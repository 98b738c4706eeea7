//! Takes each of the engine's calls to the transport that has the link.

use std::hint::cold_path;
use std::mem;
use std::os::fd::BorrowedFd;

use selvedge_core::{Address, Buffer, Memory, Path, Result, Token};

use super::Auto;
use super::address::{LOCAL, Parts, TCP, is_auto};
use super::links::{Way, way};
use super::local::LocalNews;
use super::member::{Look, Member};
use crate::transport::direct::{Direct, Reached};
use crate::transport::{LinkId, Move, PortId, Rest, Shape, Sink, Transit, Transport};
use crate::wire::{Offer, Outgoing};

impl<L: Transport, N: Transport> Auto<L, N> {
    fn resolve_single(&self, address: &Address) -> Result<Address> {
        match address.scheme() {
            LOCAL => self.local.resolve(address),
            _ => self.network.connections.members[self.network.member_for(address)?]
                .transport
                .resolve(address),
        }
    }

    #[inline(never)]
    fn send_on_route(&mut self, route: usize, frame: Outgoing<'_>) -> bool {
        self.network_for_sending().with(
            route,
            |member, link| member.transport.send(link, frame),
            |bond, all| bond.send(&mut all.members, frame),
        )
    }
}

impl<L: Transport, N: Transport> Transport for Auto<L, N> {
    #[inline(always)]
    fn shape(&self) -> Shape {
        self.local.shape()
    }

    fn sibling(&self) -> Result<Self> {
        let members =
            self.network.connections.members.iter().map(Member::sibling).collect::<Result<_>>()?;
        Ok(Self::new(self.local.sibling()?, self.names, members, self.network.options.clone()))
    }

    fn common_shape(&self) -> Shape {
        let mut shape = self.local.shape();
        (shape.max_inject, shape.is_composite) = (shape.max_eager, true);
        for member in &self.network.connections.members {
            shape.max_eager = shape.max_eager.min(member.shape.max_eager);
            shape.max_body = shape.max_body.min(member.shape.max_body);
        }
        shape
    }

    #[inline(always)]
    fn shape_of(&self, link: LinkId) -> Shape {
        let Way::Route(route) = way(link) else { return self.local.shape() };
        cold_path();
        self.network.shape_of(route)
    }

    #[inline(always)]
    fn may_probe(&self) -> bool {
        self.network.probes
    }

    #[inline(always)]
    fn may_resume(&self) -> bool {
        !self.network.is_empty()
    }

    fn path(&self, link: LinkId, address: &Address) -> Path {
        self.describe(link, address)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.local.fd()
    }

    fn other_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.network.connections.members.iter().map(|member| member.transport.fd()).collect()
    }

    fn bell(&self) -> Option<BorrowedFd<'_>> {
        self.local.bell()
    }

    fn look_up(address: &Address) -> Result<Address> {
        let single = |address: &Address| {
            if address.scheme() == TCP { N::look_up(address) } else { Ok(address.clone()) }
        };
        if is_auto(address) { Parts::of(address)?.map_rails(single) } else { single(address) }
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        if !is_auto(address) {
            return self.resolve_single(address);
        }
        let parts = Parts::of(address)?;
        parts.local().try_for_each(|local| self.local.resolve(&local).map(drop))?;
        // A peer may well have a provider that this host lacks.
        parts.map_rails(|rail| {
            if self.network.member_for(rail).is_ok() {
                self.resolve_single(rail)
            } else {
                Ok(rail.clone())
            }
        })
    }

    fn anonymous(&mut self) -> Result<Address> {
        Parts { rails: Vec::new(), name: Some(self.local.anonymous()?.location().into()) }
            .to_address()
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        self.bind_port(address)
    }

    fn unbind(&mut self, port: PortId) {
        self.unbind_port(port);
    }

    fn connect(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId> {
        self.dial(from, address)
    }

    fn may_send_unanswered(&self, link: LinkId) -> bool {
        match way(link) {
            Way::Local(link) => self.local.may_send_unanswered(link),
            Way::Route(route) => self.network.ask(
                route,
                |member, link| member.transport.may_send_unanswered(link),
                |_, _| false,
            ),
        }
    }

    /// The members' dialers wait for an answer anyway.
    fn show_full(&mut self, port: PortId, is_full: bool) {
        let local = self.shared.ports[port].doors.iter().filter(|door| door.member.is_none());
        local.for_each(|door| self.local.show_full(door.port, is_full));
    }

    fn may_break(&self, link: LinkId) -> bool {
        match way(link) {
            Way::Local(link) => self.local.may_break(link),
            Way::Route(route) => self.network.ask(
                route,
                |member, link| member.transport.may_break(link),
                |bond, members| bond.may_break(members),
            ),
        }
    }

    fn transit(&self, link: LinkId) -> Transit {
        match way(link) {
            Way::Local(link) => self.local.transit(link),
            Way::Route(route) => self.network.ask(
                route,
                |member, link| member.transport.transit(link),
                |bond, members| bond.transit(members),
            ),
        }
    }

    fn introduce(&self, link: LinkId, own: &Address) -> Address {
        self.name_on(link, own)
    }

    fn close(&mut self, link: LinkId) {
        match way(link) {
            Way::Local(link) => self.local.close(link),
            Way::Route(route) => self.network.close(route),
        }
    }

    fn hang_up(&mut self, link: LinkId) {
        match way(link) {
            Way::Local(link) => self.local.hang_up(link),
            Way::Route(route) => self.network_for_sending().with(
                route,
                |member, link| member.transport.hang_up(link),
                |bond, all| bond.hang_up(all),
            ),
        }
    }

    #[inline(always)]
    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        match way(link) {
            Way::Local(link) => self.local.send(link, frame),
            Way::Route(route) => !frame.handling.is_hurried && self.send_on_route(route, frame),
        }
    }

    #[inline(always)]
    fn lend(&mut self, link: LinkId) -> Option<impl FnMut(Outgoing<'_>) -> bool> {
        let Way::Local(link) = way(link) else { return None };
        self.local.lend(link)
    }

    fn pair(&mut self, links: [LinkId; 2]) {
        if let [Way::Local(one), Way::Local(other)] = links.map(way) {
            self.local.pair([one, other]);
        }
    }

    fn widen(&mut self, link: LinkId) -> Option<usize> {
        match way(link) {
            Way::Local(link) => self.local.widen(link),
            Way::Route(route) => self.network.with(
                route,
                |member, link| member.transport.widen(link),
                |bond, all| bond.widen(&all.members),
            ),
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.local.flush();
        if self.is_unflushed {
            self.flush_network();
        }
    }

    #[inline(always)]
    fn needs_flush(&self) -> bool {
        self.local.needs_flush() | self.is_unflushed
    }

    #[inline]
    fn report_flushed(&mut self, sink: &mut impl Sink) {
        if mem::take(&mut self.is_unreported) {
            self.network.look(Look::Flushed, &self.shared.ports, sink);
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let is_busy = self.local.poll(&mut LocalNews { sink, shared: &mut self.shared });

        if !self.shared.pacing.is_look_due() {
            return is_busy;
        }
        cold_path();
        self.look(Look::Poll, sink) | is_busy
    }

    fn service(&mut self, sink: &mut impl Sink) {
        self.local.service(&mut LocalNews { sink, shared: &mut self.shared });
        self.look(Look::Service, sink);
    }

    fn tick(&mut self, sink: &mut impl Sink) {
        self.local.tick(&mut LocalNews { sink, shared: &mut self.shared });
        self.look(Look::Tick, sink);
    }

    fn arm(&mut self) -> Rest {
        match (self.local.arm(), self.network.arm()) {
            (Rest::Until(local), Rest::Until(network)) => {
                Rest::Until(local.into_iter().chain(network).min())
            }
            (_, Rest::Until(_)) => Rest::Busy,
            _ => {
                self.shared.pacing.handle_network_traffic();
                Rest::Busy
            }
        }
    }

    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        match way(link) {
            Way::Local(link) => self.local.offer(link, buffer),
            Way::Route(route) => self.network.with(
                route,
                |member, link| member.transport.offer(link, buffer),
                |bond, all| bond.offer(&mut all.members, buffer),
            ),
        }
    }

    fn retract(&mut self, link: LinkId, offer: Offer) {
        match way(link) {
            Way::Local(link) => self.local.retract(link, offer),
            Way::Route(route) => self.network.with(
                route,
                |member, link| member.transport.retract(link, offer),
                |bond, all| bond.retract(&mut all.members, offer),
            ),
        }
    }

    fn revoke(&mut self, link: LinkId) -> bool {
        match way(link) {
            Way::Local(link) => self.local.revoke(link),
            Way::Route(route) => self.network_for_sending().with(
                route,
                |member, link| member.transport.revoke(link),
                |bond, all| bond.revoke(&mut all.members),
            ),
        }
    }

    fn start(&mut self, link: LinkId, job: Move<'_>) -> bool {
        match way(link) {
            Way::Local(link) => self.local.start(link, job),
            Way::Route(route) => self.network_for_sending().start(route, job),
        }
    }

    /// A token has room for one device's key.
    fn expose(&mut self, memory: &Memory, token: Token) -> Result<Option<u32>> {
        let first =
            self.network.connections.members.first_mut().filter(|member| !member.homes.is_empty());
        let exposed = first.map_or(Ok(None), |member| member.transport.expose(memory, token));
        Ok(exposed
            .inspect_err(|error| tracing::warn!(%error, "a region will be served in frames"))
            .unwrap_or(None))
    }

    fn publish(&mut self, memory: &Memory, token: Token) {
        self.local.publish(memory, token);
    }

    fn withdraw(&mut self, token: Token) {
        self.local.withdraw(token);
    }

    #[inline(always)]
    fn reach(&mut self, link: LinkId, direct: Direct<'_>) -> Reached {
        let Way::Local(link) = way(link) else { return Reached::Declined };
        self.local.reach(link, direct)
    }

    fn conceal(&mut self, token: Token) {
        self.local.conceal(token);
        self.network
            .connections
            .members
            .first_mut()
            .into_iter()
            .for_each(|member| member.transport.conceal(token));
    }

    fn watch(&mut self, link: LinkId) {
        let Way::Route(route) = way(link) else { return };
        self.network.with(
            route,
            |member, link| member.transport.watch(link),
            |bond, all| {
                let joined = bond.links().filter(|(_, is_joined)| *is_joined);
                joined.for_each(|(rail, _)| all.members[rail.member].transport.watch(rail.link));
            },
        );
    }

    fn pulls_slowly(&self, link: LinkId, offer: Offer) -> bool {
        matches!(way(link), Way::Local(link) if self.local.pulls_slowly(link, offer))
    }

    fn pull(
        &mut self,
        link: LinkId,
        offer: Offer,
        at: usize,
        len: usize,
        into: &mut Buffer,
    ) -> Option<usize> {
        let Way::Local(link) = way(link) else { return None };
        self.local.pull(link, offer, at, len, into)
    }
}
