//! One side's traffic in a round: it keeps each flow's window full, and judges what completes.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use selvedge::{
    Address, Atomic, AtomicOp, Buffer, Completion, CompletionKind, Error, Message, PeerId, Receive,
    Token,
};
use slab::Slab;

use super::calls::Call;
use super::flows::{Flow, Work, flows};
use super::group::Members;
use super::ledger::{Ending, Purpose, Step};
use super::offering::{Card, Offering};
use super::plan::{Plan, Protocol};
use super::station::{Station, Waiting};
use super::tally::Counts;
use crate::payload::Stamp;
use crate::{dice, spread};

/// A blocked thread sees only one queue, so it looks for connection requests this often.
const EVENT_GLANCE: Duration = Duration::from_micros(300);
const UNWANTED: u64 = 1 << 62;

/// Set just before the signal that the victim does not outlive, to the next post's context.
pub type Doom = Arc<OnceLock<u64>>;

/// The successes that each flow, and then the group, must have had.
pub struct Goal(Vec<u64>, u64);

pub struct Traffic {
    pub doom: Doom,
    pub(super) flows: Vec<Flow>,
    pub(super) calls: Slab<Call>,
    pub(super) own: Offering,
    pub(super) theirs: Card,
    pub(super) peer: PeerId,
    pub(super) tag: u64,
    pub(super) dice: fastrand::Rng,
    /// How many messages calls have sent.
    pub(super) numbered: u32,
    members: Members,
    /// The numbers of the messages, or the values, that have come.
    seen: HashSet<u64>,
    is_given_up: bool,
    is_cancelling: bool,
    counts: Counts,
}

impl Traffic {
    pub fn new(station: &Station, plan: &Plan, own: Offering, theirs: &[String]) -> Self {
        let (theirs, doom) = (Card::read(theirs), Doom::default());
        let members = match plan.protocol {
            Protocol::Group => Members::start(station, plan.round, &theirs.address, &doom),
            _ => Members::default(),
        };
        let peer = station.endpoint.peers().insert(&theirs.address).unwrap();
        // It may be killed before it has been reached.
        station.endpoint.peers().assume_started(peer).unwrap();
        Self {
            flows: flows(plan.protocol, station.limits(), station.site.longest_message()),
            calls: Slab::new(),
            peer,
            tag: plan.round,
            dice: dice(plan.round << 16 | station.site.side as u64),
            numbered: 0,
            seen: HashSet::new(),
            is_given_up: false,
            is_cancelling: false,
            counts: Counts::default(),
            doom,
            own,
            theirs,
            members,
        }
    }

    /// Takes events and posts what there is room for. Returns when it must be called again.
    pub fn tend(&mut self, station: &mut Station) -> Option<Duration> {
        while let Some(event) = station.events.read().unwrap() {
            self.on_event(station, event.kind);
        }
        for index in 0..self.flows.len() {
            while self.flows[index].has_room() {
                match self.flows[index].work {
                    Work::Greet | Work::Close | Work::Connect => self.start_call(station, index),
                    _ => {
                        let posted = self.start(station, index);
                        self.on_post(index, posted);
                    }
                }
                self.flows[index].started += 1;
            }
        }
        (self.own.listener.is_some() && station.waiting == Waiting::Block).then_some(EVENT_GLANCE)
    }

    /// A buffer that any message of the flow fits.
    pub(super) fn room(&mut self, station: &Station, index: usize) -> Buffer {
        let flow = &self.flows[index];
        flow.source.alloc(&*station.domain, flow.longest, &mut self.dice)
    }

    pub(super) fn payload(
        &mut self,
        station: &Station,
        index: usize,
        number: u32,
    ) -> (Stamp, Buffer) {
        let flow = &self.flows[index];
        let len = spread(&mut self.dice, flow.shortest, flow.longest);
        (Stamp { number, len }, flow.source.alloc(&*station.domain, len, &mut self.dice))
    }

    fn start(&mut self, station: &mut Station, index: usize) -> Result<(), Error> {
        let Flow { work, started: number, longest, source, .. } = self.flows[index];
        let (endpoint, peer, tag) = (station.endpoint.clone(), self.peer, self.tag);
        let plain = Purpose::Flow(index, Step::Plain);
        match work {
            Work::Send(_) | Work::Datagram | Work::Unwanted => {
                let dress = |message: Message| match work {
                    Work::Send(level) => message.to(peer).tag(tag).level(level),
                    Work::Unwanted => message.to(peer).tag(UNWANTED),
                    _ => message.to(peer).tag(tag),
                };
                let payload = self.payload(station, index, number);
                station.send(&*endpoint, plain, payload, dress)
            }
            Work::Receive => {
                let (purpose, room) =
                    (Purpose::Flow(index, Step::InOrder(number)), self.room(station, index));
                station.recv(&*endpoint, purpose, room, (Some(peer), tag))
            }
            Work::ReceiveFromAny => {
                let room = self.room(station, index);
                station.recv(&*endpoint, plain, room, (None, tag))
            }
            Work::MultiReceive => {
                let room = source.alloc(&*station.domain, 2 * longest, &mut self.dice);
                station.ledger.post(plain, CompletionKind::Recv, room, |room, context| {
                    endpoint
                        .recv(Receive::multi(room, longest).from(peer).tag(tag).context(context))
                })
            }
            Work::Read | Work::Write => self.start_rma(station, index),
            Work::FetchAdd => {
                let (add, room) = (
                    Atomic::new(AtomicOp::Sum, &[1u64], self.token().at(0)),
                    self.room(station, index),
                );
                station.ledger.post(plain, CompletionKind::Atomic, room, |room, context| {
                    endpoint.atomic(add.fetch(room).to(peer).context(context))
                })
            }
            _ => unreachable!("the others are calls"),
        }
    }

    pub(super) fn on_post(&mut self, index: usize, posted: Result<(), Error>) {
        match posted {
            Ok(()) => self.flows[index].open += 1,
            Err(error) => self.on_failure(index, &error),
        }
    }

    pub(super) fn token(&self) -> Token {
        self.theirs.token.expect("both sides have a region in this round")
    }

    pub fn on_entry(
        &mut self,
        station: &mut Station,
        purpose: Purpose,
        entry: &Completion,
        mut buffer: Buffer,
    ) {
        let is_receive = entry.kind() == CompletionKind::Recv;
        let arrived = (is_receive && entry.error().is_none()).then(|| Stamp::of(entry, &buffer));
        if let Some(stamp) = arrived {
            assert!(self.seen.insert(stamp.number.into()), "{stamp:?} came twice");
        }
        match purpose {
            Purpose::Flow(index, step) => {
                self.flows[index].open -= usize::from(entry.is_last());
                match entry.error() {
                    None => self.on_success(station, index, step, arrived, &buffer),
                    Some(error) => self.on_failure(index, error),
                }
                self.count(entry);
            }
            Purpose::Call(key, ending) => self.on_call_entry(key, ending, entry),
            Purpose::Bystander => unreachable!("those are not this traffic's"),
        }
        // The buffer is the program's again. If the peer still reads it, a payload is damaged.
        buffer.iter_mut().step_by(1024).for_each(|byte| *byte = !*byte);
    }

    pub(super) fn count(&mut self, entry: &Completion) {
        let was_in_flight = self.doom.get().is_some_and(|next| entry.context() < *next);
        *match (entry.error(), entry.kind(), entry.data()) {
            (None, ..) => &mut self.counts.succeeded,
            _ if !was_in_flight => return,
            (_, CompletionKind::Recv, Some(_)) => &mut self.counts.cut_matched,
            (_, CompletionKind::Recv, None) => &mut self.counts.cut_waiting,
            _ => &mut self.counts.cut_outbound,
        } += 1;
    }

    fn on_success(
        &mut self,
        station: &mut Station,
        index: usize,
        step: Step,
        arrived: Option<Stamp>,
        buffer: &Buffer,
    ) {
        self.flows[index].succeeded += 1;
        match step {
            // After a death, receives that failed leave a gap.
            Step::InOrder(number) if self.doom.get().is_none() => {
                assert_eq!(arrived.map(|stamp| stamp.number), Some(number), "out of order");
            }
            Step::Write(..) | Step::ReadBack(..) | Step::Read(_) => {
                self.on_rma_success(station, index, step, buffer);
            }
            Step::Plain if self.flows[index].work == Work::FetchAdd => {
                let old = u64::from_ne_bytes(buffer[..].try_into().unwrap());
                let is_possible = old < self.flows[index].started.into() && self.seen.insert(old);
                assert!(is_possible, "an atomic fetched {old}, so one was lost or doubled");
            }
            _ => {}
        }
    }

    /// Ends a flow. Only the victim's end may make an operation fail, and the error must say so.
    pub(super) fn on_failure(&mut self, index: usize, error: &Error) {
        let flow = &mut self.flows[index];
        let is_the_victims =
            |address: &Address| !flow.names_peer() || *address == self.theirs.address;
        let is_due = match error {
            Error::PeerGone { address, .. } => self.doom.get().is_some() && is_the_victims(address),
            Error::Cancelled => self.is_cancelling && !flow.names_peer(),
            _ => false,
        };
        assert!(is_due, "{flow:?} failed for no good reason: {error}");
        flow.is_halted = true;
    }

    pub fn goal(&self, windows: f64) -> Goal {
        let more = |window: usize| (windows * window as f64).ceil() as u64;
        let each = |flow: &Flow| match flow.work {
            Work::Unwanted => 0,
            _ => flow.succeeded + more(flow.window),
        };
        let calls = self.members.calls_made().map_or(0, |made| made + more(Members::WINDOW));
        Goal(self.flows.iter().map(each).collect(), calls)
    }

    pub fn has_reached(&self, Goal(successes, calls): &Goal) -> bool {
        self.flows.iter().zip(successes).all(|(flow, goal)| flow.succeeded >= *goal)
            && self.members.calls_made().is_none_or(|made| made >= *calls)
    }

    /// Ends all that names the victim, which is stopped.
    pub fn give_up(&mut self, station: &Station) {
        (self.is_given_up, self.is_cancelling) = (true, true);
        self.flows.iter_mut().for_each(|flow| flow.is_halted = true);
        station.endpoint.peers().remove(self.peer).unwrap();
        self.shut_connections();
    }

    /// The posts that giving up has yet to end.
    pub fn lingering(&self, station: &Station) -> Vec<(u64, Purpose)> {
        let lingers = |(_, purpose): &(u64, Purpose)| match *purpose {
            Purpose::Flow(index, _) => self.flows[index].names_peer(),
            Purpose::Call(_, ending) => ending != Ending::Cancelled,
            Purpose::Bystander => false,
        };
        station.ledger.open().filter(lingers).collect()
    }

    /// Checks that giving up ended all of those but short sends before it returned.
    pub fn check_given_up(&self, station: &Station) {
        let max_eager = station.domain.info().limits.max_eager;
        let mut lingering = self.lingering(station).into_iter();
        assert_eq!(
            lingering.find(|(context, _)| !station.ledger.is_short_send(*context, max_eager)),
            None,
            "this outlived the removal"
        );
    }

    /// Ends what the victim's death does not. The other flows go on until each has seen it.
    pub fn wind_down(&mut self, station: &Station) {
        (self.is_cancelling, self.own.listener) = (true, None);
        self.flows.iter_mut().for_each(|flow| flow.is_halted |= !flow.names_peer());
        for (context, purpose) in station.ledger.open() {
            if matches!(purpose, Purpose::Flow(index, _) if self.flows[index].work == Work::ReceiveFromAny)
            {
                station.endpoint.cancel(context).unwrap();
            }
        }
    }

    pub fn is_over(&self) -> bool {
        self.flows.iter().all(|flow| flow.open == 0) && self.members.have_ended()
    }

    pub fn finish(mut self, station: &Station) -> Counts {
        if !self.is_given_up {
            station.endpoint.peers().remove(self.peer).unwrap();
        }
        self.members.finish(&mut self.counts);
        self.counts
    }
}
