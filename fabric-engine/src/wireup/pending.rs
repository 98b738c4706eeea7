//! Links that have arrived but belong to no endpoint yet.

use rustc_hash::FxHashMap;
use selvedge_core::Address;
use slotmap::SlotMap;

use super::handshake::{Arrival, Introduction};
use crate::transport::{LinkId, PortId, Shape};
use crate::util::{EndpointKey, PendingKey};
use crate::wire::{Incarnation, SessionId};

/// A pending link whose peer has greeted a connectionless endpoint.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub key: PendingKey,
    pub link: LinkId,
    pub shape: Shape,
    pub address: Address,
    /// What its dialer compares with this side's name, if both dial at once. `address` may be an alias.
    pub introduced_as: Address,
    pub introduction: Introduction,
    pub session: SessionId,
    pub awaits_answer: bool,
}

enum Stage {
    Ungreeted(PortId, Arrival, Shape),
    /// A connection request that the program has yet to answer.
    Asking(SessionId, Shape),
    /// It waits for the fate of another link of this endpoint to the same address.
    Deferred(EndpointKey, Candidate),
    /// It is of no more use, and waits to be closed.
    Dismissed,
}

/// What a link's session must know of breaks that came while it was pending.
#[derive(Clone, Copy, Default)]
pub(crate) struct Breaks {
    /// Whether the dialer has yet to ask to resume.
    pub is_broken: bool,
    /// Answers to that which have not settled.
    pub unnumbered: u64,
}

struct PendingLink {
    link: LinkId,
    stage: Stage,
    /// `None` if a break ends it.
    breaks: Option<Breaks>,
}

#[derive(Default)]
pub(crate) struct PendingLinks {
    links: SlotMap<PendingKey, PendingLink>,
    keys: FxHashMap<LinkId, PendingKey>,
    latest: Arrival,
}

impl PendingLinks {
    fn next_arrival(&mut self) -> Arrival {
        self.latest.0 += 1;
        self.latest
    }

    /// For an incarnation that is heard of now, in the answer to a greeting.
    pub fn introduce(&mut self, incarnation: Incarnation) -> Introduction {
        Introduction { incarnation, arrival: self.next_arrival() }
    }

    pub fn insert(&mut self, link: LinkId, port: PortId, shape: Shape) {
        let stage = Stage::Ungreeted(port, self.next_arrival(), shape);
        self.keys.insert(
            link,
            self.links.insert(PendingLink {
                link,
                stage,
                breaks: shape.resumes_in_place.then(Breaks::default),
            }),
        );
    }

    /// Takes a link that an endpoint has no more use for, until it is closed.
    pub fn insert_dismissed(&mut self, link: LinkId) {
        self.keys.insert(
            link,
            self.links.insert(PendingLink { link, stage: Stage::Dismissed, breaks: None }),
        );
    }

    /// Returns whether it was pending.
    pub fn remove(&mut self, link: LinkId) -> bool {
        self.keys.remove(&link).and_then(|key| self.links.remove(key)).is_some()
    }

    /// The breaks of a pending link that can outlive them.
    pub fn breaks(&mut self, link: LinkId) -> Option<&mut Breaks> {
        self.links[*self.keys.get(&link)?].breaks.as_mut()
    }

    /// Takes the frame that follows a break, which asks to resume. Returns how many frames had come before.
    pub fn resume(&mut self, link: LinkId) -> Option<(PendingKey, u64)> {
        let key = *self.keys.get(&link)?;
        let PendingLink { stage, breaks, .. } = &mut self.links[key];
        *breaks.as_mut().filter(|breaks| breaks.is_broken)? =
            Breaks { is_broken: false, unnumbered: 1 };
        Some((key, u64::from(!matches!(stage, Stage::Ungreeted(..)))))
    }

    pub fn link(&self, key: PendingKey) -> Option<LinkId> {
        Some(self.links.get(key)?.link)
    }

    /// Where and when a link came, if its greeting is still to be read.
    pub fn ungreeted(&self, link: LinkId) -> Option<(PendingKey, PortId, Arrival, Shape)> {
        let key = *self.keys.get(&link)?;
        let Stage::Ungreeted(port, arrival, shape) = self.links[key].stage else { return None };
        Some((key, port, arrival, shape))
    }

    pub fn ungreeted_at(&self, port: PortId) -> Vec<LinkId> {
        let is_there =
            |one: &&PendingLink| matches!(one.stage, Stage::Ungreeted(at, ..) if at == port);
        self.links.values().filter(is_there).map(|one| one.link).collect()
    }

    /// Whether the link's peer has yet to greet, or to hang up after being told no.
    pub fn is_awaited(&self, link: LinkId) -> bool {
        let stage = self.keys.get(&link).map(|key| &self.links[*key].stage);
        matches!(stage, Some(Stage::Ungreeted(..) | Stage::Dismissed))
    }

    pub fn ask(&mut self, key: PendingKey, session: SessionId, shape: Shape) {
        debug_assert!(matches!(self.links[key].stage, Stage::Ungreeted(..)));
        self.links[key].stage = Stage::Asking(session, shape);
    }

    /// The link of a request that has neither been answered nor given up.
    pub fn asking(&self, key: PendingKey) -> Option<(LinkId, SessionId, Shape)> {
        let &PendingLink { link, stage: Stage::Asking(session, shape), .. } =
            self.links.get(key)?
        else {
            return None;
        };
        Some((link, session, shape))
    }

    pub fn defer(&mut self, endpoint: EndpointKey, candidate: Candidate) {
        let key = candidate.key;
        self.links[key].stage = Stage::Deferred(endpoint, candidate);
    }

    pub fn deferred(&self, key: PendingKey) -> Option<(EndpointKey, Candidate)> {
        let Stage::Deferred(endpoint, candidate) = &self.links.get(key)?.stage else { return None };
        Some((*endpoint, candidate.clone()))
    }

    pub fn dismiss(&mut self, key: PendingKey) {
        (self.links[key].stage, self.links[key].breaks) = (Stage::Dismissed, None);
    }
}

#[test]
fn a_request_whose_link_has_gone_is_not_confused_with_the_next_of_that_number() {
    let (mut pending, link) = (PendingLinks::default(), LinkId(0));
    let mut ask = || {
        pending.remove(link);
        pending.insert(link, PortId(1), Shape::new(Shape::MIN_PAYLOAD));
        assert!(pending.is_awaited(link) && pending.ungreeted_at(PortId(1)) == [link]);
        let (key, .., shape) = pending.ungreeted(link).unwrap();
        pending.ask(key, SessionId(1), shape);
        key
    };
    let (first, second) = (ask(), ask());
    let asking =
        [first, second].map(|key| pending.asking(key).map(|(link, session, _)| (link, session)));
    assert_eq!(asking, [None, Some((link, SessionId(1)))]);
    assert!(!pending.is_awaited(link) && pending.ungreeted(link).is_none());
}
