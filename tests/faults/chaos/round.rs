//! One round, as the survivor and the victim play it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use selvedge::{Address, Completion, CompletionKind, EndpointType};

use super::TEST;
use super::bystander::Pings;
use super::ledger::{Purpose, ends_a_post};
use super::offering::Offering;
use super::plan::{Fate, Plan, Point, Protocol};
use super::station::{Station, Waiting};
use super::tally::Counts;
use super::traffic::Traffic;
use crate::dice;
use crate::process::{Line, Peer, patience};
use crate::site::Site;

/// How many echoes must come while the victim is stopped, and again once it is dead.
const ECHOES: u64 = 4;
/// How much longer the guest takes over everything.
const EMULATION: u32 = 30;

/// Plays the victim, which checks its own traffic as strictly as the survivor does.
pub fn suffer(site: &Site, round: u64, mut line: Line) -> ! {
    let plan = Plan::new(round, &Protocol::offered(site));
    let is_lossy = plan.protocol == Protocol::Datagrams;
    let kind = if is_lossy { EndpointType::Dgram } else { EndpointType::Rdm };
    let cap = if plan.protocol == Protocol::Congested { 0 } else { 16 << 20 };
    let waiting = Waiting::ALL[dice(round << 32).usize(..Waiting::ALL.len())];
    let mut station = Station::open(site, kind, waiting, cap);
    let offering = Offering::new(&station, &plan);
    line.tell(&offering.card(&station));
    let mut traffic = Traffic::new(&station, &plan, offering, &line.hear());
    loop {
        let limit = traffic.tend(&mut station).unwrap_or(patience());
        for mut entry in station.entries(limit) {
            if ends_a_post(&entry) {
                let (purpose, buffer) = station.ledger.settle(&mut entry);
                traffic.on_entry(&mut station, purpose, &entry, buffer);
            }
        }
    }
}

/// The survivor's station, with its traffic to the bystander.
pub struct Survivor {
    pub station: Station,
    pings: Pings,
}

impl Survivor {
    pub fn new(station: Station, bystander: &Address) -> Self {
        Self { pings: Pings::new(&station, bystander), station }
    }

    pub fn run_round(&mut self, plan: &Plan) -> Counts {
        let Self { station, pings } = self;
        let deadline = Instant::now() + patience();
        let part = format!("victim of round {}", plan.round);
        let mut victim = Peer::start(TEST, &station.site, &part);
        let offering = Offering::new(station, plan);
        let card = victim.line.hear();
        victim.line.tell(&offering.card(station));
        let traffic = Traffic::new(station, plan, offering, &card);
        let stalls = |station: &Station| station.endpoint.statistics().unwrap().stalls;
        let (echoes, stalls_before) = (pings.echoes, stalls(station));
        let pid = victim.pid();
        let mut round = Round { station, pings, traffic, pid, deadline, enough_echoes: u64::MAX };
        round.play(plan);
        let counts = round.traffic.finish(station);
        victim.bury();
        station.sweep();
        Counts { echoes: pings.echoes - echoes, stalls: stalls(station) - stalls_before, ..counts }
    }

    pub fn dismiss_bystander(&mut self) {
        self.station.endpoint.peers().remove(self.pings.peer).unwrap();
    }

    /// Drives the domain, in which nothing is left to complete.
    pub fn idle(&mut self, pause: Duration) {
        while let Some(entry) = self.station.queue.next(Some(pause)).unwrap() {
            assert_eq!(entry.kind(), CompletionKind::User, "a second completion: {entry:?}");
        }
        while self.station.events.read().unwrap().is_some() {}
        self.station.sweep();
    }
}

struct Round<'a> {
    station: &'a mut Station,
    pings: &'a mut Pings,
    traffic: Traffic,
    pid: Pid,
    deadline: Instant,
    enough_echoes: u64,
}

impl Round<'_> {
    fn play(&mut self, plan: &Plan) {
        match plan.fate {
            Fate::Killed => self.strike(plan.first, Signal::KILL, Effect::Fatal),
            Fate::Resumed => {
                self.strike(plan.first, Signal::STOP, Effect::Passing);
                self.await_echoes();
                kill_process(self.pid, Signal::CONT).unwrap();
                self.strike(plan.second, Signal::KILL, Effect::Fatal);
            }
            Fate::Removed => {
                self.strike(plan.first, Signal::STOP, Effect::Fatal);
                self.await_echoes();
                self.traffic.give_up(self.station);
                let mut ended = Vec::new();
                self.station.queue.read(&mut ended, usize::MAX).unwrap();
                self.take(ended);
                self.traffic.check_given_up(self.station);
                self.run_until("short sends to be given up", |round| {
                    round.traffic.lingering(round.station).is_empty()
                });
                self.await_echoes();
                kill_process(self.pid, Signal::KILL).unwrap();
            }
        }
        // The pings end soon, so that they can't hide a death that fails to wake the survivor.
        self.traffic.wind_down(self.station);
        self.enough_echoes = self.pings.echoes + ECHOES;
        self.run_until("every post to end", |round| {
            round.pings.echoes >= round.enough_echoes
                && round.traffic.is_over()
                && round.station.ledger.open().next().is_none()
        });
    }

    /// Signals from another thread, so that the survivor too is at any point of its work.
    fn strike(&mut self, point: Point, signal: Signal, effect: Effect) {
        let goal = self.traffic.goal(point.windows);
        self.run_until("the traffic to get going", |round| round.traffic.has_reached(&goal));
        let delay = point.delay * if self.station.site.is_emulated() { EMULATION } else { 1 };
        let (pid, queue, next) =
            (self.pid, self.station.queue.clone(), self.station.ledger.next.clone());
        let (doom, (landing, landed)) = (self.traffic.doom.clone(), mpsc::channel());
        let striker = thread::spawn(move || {
            thread::sleep(delay);
            if effect == Effect::Fatal {
                doom.set(next.load(SeqCst)).unwrap();
            }
            kill_process(pid, signal).unwrap();
            let mut changes = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            changes.set(WaitIdOptions::STOPPED, signal == Signal::STOP);
            waitid(WaitId::Pid(pid), changes).unwrap();
            landing.send(()).unwrap();
            queue.push(0).unwrap();
        });
        self.run_until("the signal to land", |_| landed.try_recv().is_ok());
        striker.join().unwrap();
    }

    fn await_echoes(&mut self) {
        let goal = self.pings.echoes + ECHOES;
        self.run_until("echoes beside a stopped peer", |round| round.pings.echoes >= goal);
    }

    fn run_until(&mut self, awaited: &str, mut holds: impl FnMut(&Self) -> bool) {
        loop {
            let enough = self.pings.echoes >= self.enough_echoes;
            let limits = [self.traffic.tend(self.station), self.pings.tend(self.station, enough)];
            if holds(self) {
                return;
            }
            let left = self.deadline.saturating_duration_since(Instant::now());
            let entries = self.station.entries(limits.into_iter().flatten().fold(left, Ord::min));
            // Even with entries: a wait that times out looks again, which would hide a lost wake-up.
            if Instant::now() >= self.deadline {
                let open: Vec<_> = self.station.ledger.open().take(40).collect();
                panic!("it hung, waiting for {awaited}, with {open:?} open");
            }
            self.take(entries);
        }
    }

    fn take(&mut self, entries: Vec<Completion>) {
        for mut entry in entries.into_iter().filter(ends_a_post) {
            match self.station.ledger.settle(&mut entry) {
                (Purpose::Bystander, buffer) => self.pings.on_entry(&entry, &buffer),
                (purpose, buffer) => self.traffic.on_entry(self.station, purpose, &entry, buffer),
            }
        }
    }
}

/// Whether the victim ever runs again, and so whether operations may fail from then on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Passing,
    Fatal,
}
