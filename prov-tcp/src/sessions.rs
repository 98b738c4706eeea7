//! The encryption of datagrams. It does no I/O, and has no clock.
//!
//! Each direction has a session of its own, which its sender starts with an offer and its receiver answers. The answer is
//! fresh, so a datagram that was recorded fits no later session. Within a session, each datagram has a number that is
//! taken once. A receiver that can't read a datagram says so, and its sender starts again.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use selvedge_core::Result;
use selvedge_engine::PortId;

use crate::handshake::VERSION;
use crate::key::{Key, Offer, Proof, Session};

const OFFER: [u8; 2] = [b'O', VERSION];
const ANSWER: [u8; 2] = [b'A', VERSION];
const DATA: [u8; 2] = [b'S', VERSION];
const UNREADABLE: [u8; 2] = [b'U', VERSION];
pub(crate) const OFFER_PERIOD: Duration = Duration::from_millis(50);
/// Datagrams wait so long for an answer. After that they are dropped until one comes.
const PATIENCE: Duration = Duration::from_secs(2);

/// A socket of this side, and a peer's.
pub(crate) type Route = (PortId, SocketAddr);

enum Outbound {
    Offered { offer: Offer, proof: Proof, since: Instant, again: Instant },
    Up { session: Session, sent: u64 },
}

#[derive(Default)]
struct Inbound {
    current: Option<(Session, Window)>,
    /// An offer and its answer. Since an offer can be replayed, its session takes over only with its first datagram.
    next: Option<(Session, Proof, Proof)>,
}

/// Which numbers have come: the highest, and a bit for each of those below it.
#[derive(Default)]
struct Window {
    highest: u64,
    seen: u128,
}

impl Window {
    /// Notes `number`, unless it has come before or is too old to tell.
    fn admit(&mut self, number: u64) -> bool {
        if number > self.highest {
            self.seen =
                self.seen.unbounded_shl((number - self.highest).min(u128::BITS.into()) as u32);
            self.highest = number;
        }
        let bit = 1u128.unbounded_shl((self.highest - number).min(u128::BITS.into()) as u32);
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

/// What becomes of a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Encrypted,
    Waits,
    Dropped,
}

pub(crate) struct Sessions {
    key: Key,
    outbound: FxHashMap<Route, Outbound>,
    inbound: FxHashMap<Route, Inbound>,
    /// The keys of `inbound`, oldest first.
    senders: VecDeque<Route>,
    most_senders: usize,
}

impl Sessions {
    pub fn new(key: Key, most_senders: usize) -> Self {
        let (outbound, inbound, senders) = Default::default();
        Self { key, outbound, inbound, senders, most_senders }
    }

    pub fn end_outbound(&mut self, route: Route) {
        self.outbound.remove(&route);
    }

    pub fn end_inbound(&mut self, port: PortId) {
        self.inbound.retain(|route, _| route.0 != port);
        self.senders.retain(|route| route.0 != port);
    }

    /// Appends to `out` the datagram that is to be sent now, if any.
    pub fn send(
        &mut self,
        route: Route,
        frame: &[u8],
        now: impl FnOnce() -> Instant,
        out: &mut Vec<u8>,
    ) -> Result<Fate> {
        match self.outbound.get_mut(&route) {
            Some(Outbound::Up { session, sent }) => {
                out.extend(DATA.iter().chain(&sent.to_le_bytes()));
                session.encrypt(*sent, frame, out);
                *sent += 1;
                Ok(Fate::Encrypted)
            }
            Some(Outbound::Offered { proof, since, again, .. }) => {
                let now = now();
                // After a pause, the peer may be there.
                if now >= *again + PATIENCE {
                    *since = now;
                }
                if now >= *again {
                    *again = now + OFFER_PERIOD;
                    out.extend(OFFER.iter().chain(&*proof));
                }
                Ok(if now < *since + PATIENCE { Fate::Waits } else { Fate::Dropped })
            }
            None => {
                let ((offer, proof), since) = (self.key.offer(&OFFER)?, now());
                out.extend(OFFER.iter().chain(&proof));
                self.outbound.insert(
                    route,
                    Outbound::Offered { offer, proof, since, again: since + OFFER_PERIOD },
                );
                Ok(Fate::Waits)
            }
        }
    }

    /// The socket that made this offer, if the datagram is one of this side's own.
    pub fn offerer(&self, datagram: &[u8]) -> Option<PortId> {
        let heard = datagram.strip_prefix(&OFFER)?;
        let is_it =
            |state: &Outbound| matches!(state, Outbound::Offered { proof, .. } if proof == heard);
        self.outbound.iter().find(|(_, state)| is_it(state)).map(|(route, _)| route.0)
    }

    /// Returns the length of the frame that it put in `plain`, if any, and appends any reply to `out`.
    pub fn receive(
        &mut self,
        route: Route,
        datagram: &[u8],
        plain: &mut [u8],
        out: &mut Vec<u8>,
    ) -> Option<usize> {
        match datagram.split_first_chunk()? {
            (&DATA, rest) => {
                let (number, sealed) = rest.split_first_chunk()?;
                let number = u64::from_le_bytes(*number);
                match self
                    .inbound
                    .get_mut(&route)
                    .and_then(|inbound| inbound.decrypt(number, sealed, plain))
                {
                    Some((len, window)) => return window.admit(number).then_some(len),
                    None => out.extend(UNREADABLE),
                }
            }
            (&OFFER, offer) => {
                out.extend(ANSWER.iter().chain(&self.answer(route, offer.try_into().ok()?)?))
            }
            (&ANSWER, answer) => {
                let Outbound::Offered { offer, .. } = self.outbound.get_mut(&route)? else {
                    return None;
                };
                if offer.hear(answer)
                    && let Some(Outbound::Offered { offer, .. }) = self.outbound.remove(&route)
                {
                    self.outbound
                        .insert(route, Outbound::Up { session: offer.into_session()?, sent: 0 });
                }
            }
            (&UNREADABLE, []) if matches!(self.outbound.get(&route), Some(Outbound::Up { .. })) => {
                self.end_outbound(route)
            }
            _ => {}
        }
        None
    }

    fn answer(&mut self, route: Route, offer: Proof) -> Option<Proof> {
        match self.inbound.get(&route).and_then(|inbound| inbound.next.as_ref()) {
            Some((_, earlier, answer)) if *earlier == offer => return Some(*answer),
            _ => {}
        }
        let (session, answer) = self.key.answer(&OFFER, &offer)?;
        if !self.inbound.contains_key(&route) {
            if self.senders.len() == self.most_senders {
                // Anyone can replay an offer from many ports, so those make way first.
                let unproven =
                    self.senders.iter().position(|other| self.inbound[other].current.is_none());
                self.inbound.remove(&self.senders.remove(unproven.unwrap_or(0))?);
            }
            self.senders.push_back(route);
        }
        self.inbound.entry(route).or_default().next = Some((session, offer, answer));
        Some(answer)
    }
}

impl Inbound {
    fn decrypt(
        &mut self,
        number: u64,
        sealed: &[u8],
        plain: &mut [u8],
    ) -> Option<(usize, &mut Window)> {
        let len = match self
            .current
            .as_ref()
            .and_then(|(session, _)| session.decrypt(number, sealed, plain))
        {
            Some(len) => len,
            None => {
                let len = self.next.as_ref()?.0.decrypt(number, sealed, plain)?;
                self.current = self.next.take().map(|(session, ..)| (session, Window::default()));
                len
            }
        };
        Some((len, &mut self.current.as_mut()?.1))
    }
}

#[test]
fn a_window_takes_each_number_once_in_any_order_but_none_that_is_too_old() {
    let mut window = Window::default();
    let numbers = [0, 0, 5, 3, 3, 5, 132, 4, 5, 6, u64::MAX, 132, u64::MAX - 1];
    let taken = numbers.into_iter().filter(|number| window.admit(*number));
    assert!(taken.eq([0, 5, 3, 132, 6, u64::MAX, u64::MAX - 1]));
}

#[test]
fn replayed_offers_evict_no_session_that_is_in_use() {
    let [mut sender, mut receiver] = [(); 2].map(|()| Sessions::new(Key::new(b"key"), 4));
    let route = |port| (PortId(0), SocketAddr::from(([127, 0, 0, 1], port)));
    let send = |sender: &mut Sessions| {
        let mut datagram = Vec::new();
        sender.send(route(1), b"frame", Instant::now, &mut datagram).unwrap();
        datagram
    };
    let (offer, mut answer, plain) = (send(&mut sender), Vec::new(), &mut [0; 64]);
    receiver.receive(route(1), &offer, plain, &mut answer);
    sender.receive(route(1), &answer, plain, &mut Vec::new());
    for port in 2..20 {
        assert_eq!(receiver.receive(route(1), &send(&mut sender), plain, &mut Vec::new()), Some(5));
        receiver.receive(route(port), &offer, plain, &mut Vec::new());
    }
}
