//! What happens in a round, which follows from the seed and the round's number.

use std::time::Duration;

use selvedge::EndpointType;

use crate::site::Site;
use crate::{dice, spread};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    /// One new endpoint after another sets up a link.
    Greeting,
    Connections,
    Eager,
    /// Far more is posted than credit and the path allow.
    Starved,
    /// Unwanted messages fill the receiver's cap, so that small ones are announced.
    Congested,
    PoolRendezvous,
    HeapRendezvous,
    MultiReceive,
    Delivery,
    Read,
    Write,
    Atomics,
    Datagrams,
    Group,
    /// One new endpoint after another posts sends and closes at once.
    Close,
}

impl Protocol {
    pub fn offered(site: &Site) -> Vec<Self> {
        use Protocol::*;
        let mut all = vec![Greeting, Eager, Starved, Congested, PoolRendezvous, HeapRendezvous];
        all.extend([MultiReceive, Delivery, Read, Write, Atomics, Group, Close]);
        all.extend(site.offer(EndpointType::Msg).map(|_| Connections));
        all.extend(site.offer(EndpointType::Dgram).map(|_| Datagrams));
        all
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Killed,
    /// Stopped and continued, which must cost nothing. It is killed at a later point.
    Resumed,
    /// Stopped, given up by the survivor, and only then killed.
    Removed,
}

/// When a signal is sent: `delay` after each flow has finished `windows` of its operations.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub windows: f64,
    pub delay: Duration,
}

impl Point {
    fn new(dice: &mut fastrand::Rng, windows: f64) -> Self {
        Self { windows, delay: Duration::from_micros(spread(dice, 0, 2000) as u64) }
    }
}

#[derive(Debug)]
pub struct Plan {
    pub round: u64,
    /// Each protocol has one round in each stint.
    pub stint: u64,
    pub protocol: Protocol,
    pub fate: Fate,
    pub first: Point,
    /// For the kill that follows a resumption.
    pub second: Point,
}

impl Plan {
    pub fn new(round: u64, protocols: &[Protocol]) -> Self {
        let (stint, place) = (round / protocols.len() as u64, round as usize % protocols.len());
        let mut order = protocols.to_vec();
        dice(!stint).shuffle(&mut order);
        let (protocol, mut dice) = (order[place], dice(round));
        let fate = [Fate::Killed, Fate::Killed, Fate::Resumed, Fate::Removed][dice.usize(..4)];
        // A group that loses a member as it forms waits out its deadline, by design.
        let in_set_up = dice.u8(..5) == 0 && protocol != Protocol::Group;
        let [early, late] = [0; 2].map(|_| 0.01 + 3.0 * dice.f64());
        let first = Point::new(&mut dice, if in_set_up { 0.0 } else { early });
        Self { round, stint, protocol, fate, first, second: Point::new(&mut dice, late) }
    }
}
