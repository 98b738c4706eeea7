//! Takes a member's news to the route that it concerns.

use selvedge_core::Address;
use selvedge_core::provider::Span;

use super::address::Parts;
use super::bond::{Bond, Join, NO_LINK, Nonce, Note, Place, RAIL_LOST};
use super::links::{Owner, Owners, Route, Routes, Stray, route_link};
use super::member::MemberLink;
use super::ports::Ports;
use crate::transport::{Blank, Cause, LinkId, PortId, Remainder, Shape, Sink, Ticket, sealed};
use crate::wire::FrameHeader;

const NOT_CALLED: &str = "the peer has not called by it";

pub(super) struct News<'a> {
    pub member: usize,
    pub shape: Shape,
    /// Whether any member probes.
    pub probes: bool,
    pub owners: &'a mut Owners,
    pub routes: &'a mut Routes,
    pub ports: &'a Ports,
    pub sink: &'a mut dyn Sink,
    pub has_any: bool,
}

impl News<'_> {
    fn own(&self, link: LinkId) -> MemberLink {
        MemberLink { member: self.member, link }
    }

    /// Calls one of the two for a connection that is part of a route.
    #[inline]
    fn dispatch<R>(
        &mut self,
        link: LinkId,
        direct: impl FnOnce(&mut dyn Sink, LinkId) -> R,
        bonded: impl FnOnce(&mut Bond, MemberLink, &mut dyn Sink) -> R,
    ) -> Option<R> {
        let link = self.own(link);
        self.has_any = true;
        let Some(Owner::Route(route)) = self.owners.get(link) else { return None };
        let result = match &mut self.routes.all[route] {
            Route::Direct(_) => direct(self.sink, route_link(route)),
            Route::Bond(bond) => bonded(bond, link, self.sink),
        };
        self.routes.touch(route);
        Some(result)
    }

    #[cold]
    fn handle_first_frame(&mut self, link: MemberLink, header: FrameHeader, payload: Span<'_>) {
        let Some(Owner::Arriving(port)) = self.owners.get(link) else { return };
        if !Note::is_one(header) {
            let route = self.routes.all.insert(Route::Direct(link));
            self.owners.set(link, Some(Owner::Route(route)));
            self.sink.accepted_as(route_link(route), port, self.shape);
            return self.sink.frame(route_link(route), header, payload);
        }
        let route = match Note::decode(header, payload) {
            Some(Note::Join(join)) => self.join(link, port, &join),
            _ => None,
        };
        self.owners.set(link, Some(route.map_or(Owner::Nobody, Owner::Route)));
        match route {
            Some(route) => self.routes.touch(route),
            None => self.routes.strays.push((link, Stray::Refuse)),
        }
    }

    /// Returns the bond that takes the connection, if any does.
    fn join(&mut self, link: MemberLink, port: PortId, join: &Join) -> Option<usize> {
        if let Some(&(called, route)) = self.routes.accepted.get(&join.dialer) {
            return (called == port && self.routes.bond(route)?.admit(link, join)).then_some(route);
        }
        let Parts { rails, name } = Parts::of(&join.address).ok()?;
        if join.acceptor.is_some() || name.is_some() && name != self.ports[port].name {
            return None;
        }
        let places =
            rails.into_iter().map(|rail| Place::new(rail, Err(NOT_CALLED.into()))).collect();
        let (route, nonces) =
            (self.routes.all.vacant_key(), (join.dialer, Some(Nonce::draw().ok()?)));
        let mut bond =
            Bond::new(route_link(route), nonces, join.address.clone(), places, self.probes);
        bond.admit(link, join).then(|| {
            self.sink.accepted_as(route_link(route), port, bond.shape);
            self.routes.accepted.insert(join.dialer, (port, route));
            self.routes.all.insert(Route::Bond(Box::new(bond)))
        })
    }

    fn close_stray(&mut self, link: LinkId) {
        self.owners.set(self.own(link), Some(Owner::Nobody));
        self.routes.strays.push((self.own(link), Stray::Close));
    }

    /// Returns whether the move was on a rail that has been closed.
    fn forget_move(&mut self, ticket: Ticket) -> bool {
        self.has_any = true;
        let route = self.routes.moves.remove(&ticket);
        route
            .and_then(|route| self.routes.bond(route))
            .is_some_and(|bond| !bond.forget_move(ticket))
    }
}

impl sealed::Engine for News<'_> {}

impl Sink for News<'_> {
    fn accepted(&mut self, link: LinkId, port: PortId) {
        self.has_any = true;
        match self.ports.owner(Some(self.member), port) {
            Some(port) => self.owners.set(self.own(link), Some(Owner::Arriving(port))),
            None => self.close_stray(link),
        }
    }

    fn met(&mut self, _: LinkId, _: PortId, _: Address) {}

    #[inline]
    fn frame(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        let taken = self.dispatch(
            link,
            |sink, link| sink.frame(link, header, payload),
            |bond, link, sink| bond.handle_frame(link, header, payload, sink),
        );
        if taken.is_none() {
            self.handle_first_frame(self.own(link), header, payload);
        }
    }

    fn begin_frame(
        &mut self,
        link: LinkId,
        header: FrameHeader,
        start: Span<'_>,
        len: usize,
    ) -> Option<Remainder> {
        self.dispatch(
            link,
            |sink, link| sink.begin_frame(link, header, start, len),
            |bond, link, sink| bond.begin_frame(link, (header, start, len), sink),
        )?
    }

    fn fill_frame(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: &mut dyn FnMut(&mut Blank<'_>),
    ) {
        let link = self.own(link);
        self.has_any = true;
        let Some(Owner::Route(route)) = self.owners.get(link) else {
            return self.sink.fill_frame(NO_LINK, rest, fill);
        };
        match &mut self.routes.all[route] {
            Route::Direct(_) => self.sink.fill_frame(route_link(route), rest, fill),
            Route::Bond(bond) => bond.fill_frame(link, rest, fill, self.sink),
        }
        self.routes.touch(route);
    }

    fn writable(&mut self, link: LinkId) {
        self.dispatch(
            link,
            |sink, link| sink.writable(link),
            |bond, link, _| bond.handle_writable(link),
        );
    }

    fn settled(&mut self, link: LinkId, frames: u64) {
        self.dispatch(
            link,
            |sink, link| sink.settled(link, frames),
            |bond, link, sink| bond.handle_settled(link, frames, sink),
        );
    }

    fn retried(&mut self, link: LinkId) {
        if let Some(Owner::Route(route)) = self.owners.get(self.own(link)) {
            self.sink.retried(route_link(route));
        }
    }

    fn moved(&mut self, ticket: Ticket, succeeded: bool) {
        self.forget_move(ticket);
        self.sink.moved(ticket, succeeded);
    }

    fn moved_in_doubt(&mut self, ticket: Ticket, cause: Cause) {
        let cause = if self.forget_move(ticket) { RAIL_LOST } else { cause };
        self.sink.moved_in_doubt(ticket, cause);
    }

    fn is_awaited(&mut self, link: LinkId) -> bool {
        self.dispatch(
            link,
            |sink, link| sink.is_awaited(link),
            |bond, link, sink| bond.is_awaited(link, sink),
        )
        .unwrap_or(true)
    }

    fn interrupted(&mut self, link: LinkId) {
        if self
            .dispatch(
                link,
                |sink, link| sink.interrupted(link),
                |bond, link, _| bond.handle_interrupted(link),
            )
            .is_none()
        {
            self.close_stray(link);
        }
    }

    fn unread(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        self.dispatch(link, |sink, link| sink.unread(link, header, payload), |_, _, _| ());
    }

    fn down(&mut self, link: LinkId, cause: Cause) {
        let shape = self.shape;
        self.routes.has_death = true;
        if self
            .dispatch(
                link,
                |sink, link| sink.down(link, cause.clone()),
                |bond, link, _| bond.handle_down(link, shape, cause.clone()),
            )
            .is_none()
        {
            self.close_stray(link);
        }
    }
}
