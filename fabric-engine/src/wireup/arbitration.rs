//! Decides between links to one address.
//!
//! **Simultaneous connect.** Where the shape [confirms](crate::transport::Shape::confirms) links, nothing is sent
//! on one before its greeting is answered. If both sides dial at once, the link from the lesser
//! address is kept, and the other side moves its peer there. Elsewhere both links stay. But a side that
//! dialed only to watch its peer sends on the peer's link if it can, since one link used both ways is faster.
//!
//! **Incarnations.** Two endpoints may give the same address: one has restarted there, or both live,
//! behind a tunnel or NAT. As strangers they are two peers. But an id in the address vector stands for the
//! address, and a restarted peer must be reachable at once, so there the later one wins. The earlier one's link
//! ends after what it delivered, and it is told why.

use selvedge_core::Address;

use super::{Handshake, Introduction, LinkState};
use crate::transport::{Cause, CauseKind};

/// What to do with a link whose greeting must be answered. `K` names one of this side's links.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict<K> {
    Admit,
    /// A later incarnation has the address.
    TurnAway,
    /// End the earlier incarnation's link first, so that replies to that one don't reach this one.
    Supersede(K),
    /// This side's link wins, unless it is lost.
    AwaitOwn(K),
    /// This side's link loses.
    ReplaceOwn(K),
}

/// Both ends of a superseded link report this.
pub(crate) fn supersession(address: &Address) -> Cause {
    let text = format_args!(
        "another endpoint claimed {address}, after a restart or from behind a tunnel or NAT"
    );
    Cause::new(CauseKind::Restarted, text)
}

/// Judges a `newcomer` from `address`, given the `known` links to that address.
pub(crate) fn arbitrate<K: Copy>(
    address: &Address,
    newcomer: Introduction,
    known: &[(K, &Handshake)],
) -> Verdict<K> {
    let other = introduced(known).find(|(_, other)| other.incarnation != newcomer.incarnation);
    if let Some((key, other)) = other {
        let is_later = other.arrival > newcomer.arrival;
        return if is_later { Verdict::TurnAway } else { Verdict::Supersede(key) };
    }
    let own = known.iter().find(|(_, own)| own.state() == LinkState::Requested);
    match own.map(|(key, own)| (*key, own.known_as())) {
        Some((key, Some(own))) if own < address => Verdict::AwaitOwn(key),
        Some((key, Some(own))) if own > address => Verdict::ReplaceOwn(key),
        _ => Verdict::Admit,
    }
}

/// The link for this side's first post to `address`, if that is not its `own`. The two sides never both
/// leave their own: one that has sent on it stays, and otherwise the lesser address does.
pub(crate) fn shared_link<K: Copy>(
    address: &Address,
    own: &Handshake,
    known: &[(K, &Handshake)],
) -> Option<K> {
    let yields = own.known_as().is_some_and(|own| own > address);
    let is_better = |theirs: &Handshake| {
        let is_usable = theirs.state() == LinkState::Open && !theirs.is_superseded();
        theirs.known_as().is_none() && is_usable && (theirs.is_heard() || yields)
    };
    known.iter().find(|(_, theirs)| !own.is_heard() && is_better(theirs)).map(|(key, _)| *key)
}

/// The links to supersede where none is confirmed: peers then send at once, and can't be kept waiting.
pub(crate) fn earlier_incarnations<K: Copy>(known: &[(K, &Handshake)]) -> Vec<K> {
    let latest = introduced(known).map(|(_, one)| one).max_by_key(|one| one.arrival);
    let is_earlier =
        |one: &Introduction| latest.is_some_and(|last| last.incarnation != one.incarnation);
    introduced(known).filter(|(_, one)| is_earlier(one)).map(|(key, _)| key).collect()
}

fn introduced<K: Copy>(known: &[(K, &Handshake)]) -> impl Iterator<Item = (K, Introduction)> {
    known.iter().filter_map(|(key, handshake)| Some((*key, handshake.introduction()?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Incarnation;
    use crate::wireup::handshake::Arrival;

    fn address(name: &str) -> Address {
        Address::new("test", name).unwrap()
    }

    fn introduction(incarnation: u64, arrival: u64) -> Introduction {
        Introduction { incarnation: Incarnation(incarnation), arrival: Arrival(arrival) }
    }

    #[test]
    fn both_sides_of_a_simultaneous_connect_keep_the_same_link() {
        let verdict = |own, other| {
            let dialed = Handshake::dialed(address(own), true);
            arbitrate(&address(other), introduction(1, 1), &[(0, &dialed)])
        };
        assert_eq!(verdict("a", "b"), Verdict::AwaitOwn(0));
        assert_eq!(verdict("b", "a"), Verdict::ReplaceOwn(0));
        assert_eq!(verdict("a", "a"), Verdict::Admit);
    }

    #[test]
    fn two_sides_that_only_watch_each_other_choose_one_link_whoever_sends_first() {
        let shares = |own, other, has_heard| {
            let mut theirs = Handshake::greeted(introduction(1, 1));
            if has_heard {
                theirs.handle_frame();
            }
            let own = Handshake::dialed(address(own), false);
            shared_link(&address(other), &own, &[(0, &own), (1, &theirs)])
        };
        assert_eq!([shares("a", "b", false), shares("b", "a", false)], [None, Some(1)]);
        assert_eq!([shares("a", "b", true), shares("b", "a", true)], [Some(1); 2]);
    }

    #[test]
    fn the_incarnation_that_came_last_gets_the_address() {
        let known =
            [(1, 5), (2, 7), (1, 6)].map(|(who, at)| Handshake::greeted(introduction(who, at)));
        let verdict = |newcomer| arbitrate(&address("a"), newcomer, &[(0, &known[0])]);
        assert_eq!(verdict(introduction(2, 6)), Verdict::Supersede(0));
        assert_eq!(verdict(introduction(2, 4)), Verdict::TurnAway);
        assert_eq!(verdict(introduction(1, 4)), Verdict::Admit);
        assert_eq!(earlier_incarnations(&Vec::from_iter(known.iter().enumerate())), [0, 2]);
    }
}
