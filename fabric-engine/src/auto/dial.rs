//! Chooses the path to a peer, and explains the choice.

use selvedge_core::{Address, Mismatch, Path, Rail, RailState, Result};

use super::Auto;
use super::address::{LOCAL, PREFERENCE, Parts, is_auto, is_loopback, part};
use super::bond::Place;
use super::links::{Way, local_link, way};
use crate::transport::{Cause, CauseKind, LinkId, PortId, Transport};

const NOT_HERE: Cause = Cause::fixed(
    CauseKind::Absent,
    "its name is not found here, as on another host or in another container",
);
const ONLY_LOCAL: Cause = Cause::fixed(
    CauseKind::Absent,
    "nothing listens there; if it is on another host, it must ask for REMOTE_COMM",
);

impl<L: Transport, N: Transport> Auto<L, N> {
    pub(super) fn dial(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId> {
        // An endpoint that is bound to one provider's address is known by it only on that provider.
        let own_provider = from.and_then(|port| self.shared.ports[port].provider.as_deref());
        let single = own_provider
            .filter(|provider| *provider != LOCAL)
            .and_then(|provider| part(address, provider));
        let address = single.as_ref().unwrap_or(address);
        if address.scheme() == LOCAL {
            return self.local.connect(None, address).map(local_link);
        }
        if !is_auto(address) {
            let (member, from) = self.caller(from, address)?;
            return self.network_for_sending().connect_directly(member, from, address);
        }
        let parts = Parts::of(address)?;
        let local_failure = match self.dial_locally(&parts)? {
            Ok(link) => return Ok(link),
            Err(cause) => cause,
        };
        // Where shm has not found the name, whoever has that port on loopback is somebody else.
        let is_elsewhere = parts.name.is_some()
            && local_failure.kind() != CauseKind::Other
            && !self.network.options.has_key;
        let place = |rail: Address| {
            let caller = self.caller(from, &rail).map_err(|_| {
                Cause::new(
                    CauseKind::Other,
                    self.network
                        .lack_of(rail.scheme())
                        .unwrap_or("this build does not know its provider"),
                )
            });
            let caller = if is_elsewhere && is_loopback(&rail) { Err(ONLY_LOCAL) } else { caller };
            Place::new(rail, caller)
        };
        let places = parts.rails.into_iter().map(place).collect();
        self.network_for_sending().connect_bond(address, places, local_failure)
    }

    /// The inner error says why shm does not reach it. The outer is for faults here.
    fn dial_locally(&mut self, parts: &Parts) -> Result<Result<LinkId, Cause>> {
        if let Some(reason) = self.network.lack_of(LOCAL) {
            return Ok(Err(Cause::new(CauseKind::Other, reason)));
        }
        let Some(address) = parts.local().next() else {
            return Ok(Err("its address has no name".into()));
        };
        let link = self.local.connect(None, &address)?;
        let Some(cause) = self.local.refusal(link) else { return Ok(Ok(local_link(link))) };
        self.local.close(link);
        Ok(Err(if cause.kind() == CauseKind::Absent { NOT_HERE } else { cause }))
    }

    fn caller(&self, from: Option<PortId>, address: &Address) -> Result<(usize, Option<PortId>)> {
        let member = self.network.member_for(address)?;
        Ok((member, from.and_then(|port| self.shared.ports[port].facing(member, address))))
    }

    /// A name that the link's other end understands, even if it has that one provider alone.
    pub(super) fn name_on(&self, link: LinkId, own: &Address) -> Address {
        let own_on = |provider: &str| {
            Some(own.clone()).filter(|own| own.scheme() == provider).or_else(|| part(own, provider))
        };
        match way(link) {
            Way::Local(_) => own_on(LOCAL)
                .or_else(|| Address::new(LOCAL, own).ok())
                .unwrap_or_else(|| own.clone()),
            Way::Route(route) => self.network.ask(
                route,
                |member, link| {
                    member.transport.introduce(
                        link,
                        &own_on(member.provider()).unwrap_or_else(|| member.anonymous.clone()),
                    )
                },
                |_, _| own.clone(),
            ),
        }
    }

    pub(super) fn describe(&self, link: LinkId, address: &Address) -> Path {
        let sole = |provider: &str| {
            vec![Rail::new(
                part(address, provider).unwrap_or_else(|| address.clone()),
                RailState::Active,
            )]
        };
        let Way::Route(route) = way(link) else { return Path::new(sole(LOCAL), Vec::new()) };
        let (rails, local_failure, otherwise) = self.network.ask(
            route,
            |member, _| {
                (sole(member.provider()), None, "the address that was called is another provider's")
            },
            |bond, _| {
                (
                    bond.describe(),
                    Some(
                        bond.local_failure.clone().unwrap_or("the peer did not call by it".into()),
                    ),
                    "the address that was called has none",
                )
            },
        );
        let mut path = Path::new(rails, Vec::new());
        let reason = |provider: &str| {
            let failure = match path
                .rails
                .iter()
                .find(|rail| rail.address.scheme() == provider)
                .map(|rail| &rail.state)
            {
                _ if provider == LOCAL => local_failure.as_deref(),
                Some(RailState::Down(cause)) => Some(&**cause),
                Some(_) => Some("it is still connecting"),
                None => None,
            };
            Mismatch::new(provider, self.network.lack_of(provider).or(failure).unwrap_or(otherwise))
        };
        path.passed_over = PREFERENCE
            .into_iter()
            .take_while(|provider| Some(*provider) != path.provider())
            .map(reason)
            .collect();
        path
    }
}
