//! Kills and stops peers at random points of every protocol.
//!
//! In each round the lead, which survives, starts a victim. The two run the same endless traffic
//! towards each other until a signal lands. Meanwhile the lead's endpoint also talks to a bystander.

mod bystander;
mod calls;
mod flows;
mod group;
mod ledger;
mod offering;
mod plan;
mod rma;
mod round;
mod station;
mod tally;
mod traffic;

use std::thread;

use plan::{Plan, Protocol};
use round::Survivor;
use selvedge::{Access, Address, EndpointType, Memory, Message};
use station::{Station, Waiting};
use tally::Tally;

use crate::census::{Census, Scope};
use crate::process::{self, Line, Peer};
use crate::setting;
use crate::site::Site;

const TEST: &str = "chaos::survivors_outlive_killed_and_stopped_peers";

#[test]
fn survivors_outlive_killed_and_stopped_peers() {
    process::run(TEST, survive, play);
}

fn play(site: &Site, part: &str, line: Line) {
    match part.strip_prefix("victim of round ") {
        Some(round) => round::suffer(site, round.parse().unwrap(), line),
        None => bystander::serve(site, line),
    }
}

fn survive(site: &Site) {
    process::begin("starting".into());
    let (protocols, first) = (Protocol::offered(site), setting("FAULTS_FIRST_ROUND", 0));
    let plans: Vec<_> = (first..first + setting("FAULTS_ROUNDS", 60))
        .map(|round| Plan::new(round, &protocols))
        .collect();
    let mut bystander = Peer::start(TEST, site, "bystander");
    let echoes: Vec<Address> =
        bystander.line.hear().iter().map(|address| address.parse().unwrap()).collect();
    // librdmacm keeps a device open from its first use, and SCIF a page from its first connection.
    let first_use = Station::open(site, EndpointType::Rdm, Waiting::Poll, 0);
    let itself = first_use.endpoint.peers().insert(first_use.endpoint.address()).unwrap();
    first_use.endpoint.inject(Message::borrowed(&[]).to(itself)).unwrap();
    drop(first_use);
    let (at_start, mut tally) = (Census::take(Scope::Everything), Tally::default());
    for stint in plans.chunk_by(|one, next| one.stint == next.stint) {
        run_stint(site, stint, &echoes, &mut tally);
        at_start.await_return(thread::sleep);
    }
    bystander.bury();
    tally.report(site);
}

/// Rounds that share their domains. A wait fd starts a thread for good, so they wait alike too.
fn run_stint(site: &Site, plans: &[Plan], echoes: &[Address], tally: &mut Tally) {
    let waiting = Waiting::ALL[(plans[0].stint + crate::seed() % 3) as usize % Waiting::ALL.len()];
    let open = |(endpoint_type, echo): (EndpointType, &Address)| {
        // A small cap, so that congestion is soon reached.
        Survivor::new(Station::open(site, endpoint_type, waiting, 256 << 10), echo)
    };
    let mut survivors: Vec<_> = bystander::TYPES.into_iter().zip(echoes).map(open).collect();
    // What a domain's first region starts lasts as long as the domain: its thread, and shm's table.
    for Survivor { station, .. } in &survivors {
        drop(station.domain.register(Memory::new(1).unwrap(), Access::READ).unwrap());
    }
    let with_no_peer = Census::take(Scope::BesidePools);
    for plan in plans {
        process::begin(format!("{plan:?}, {waiting:?}"));
        let survivor = &mut survivors[usize::from(plan.protocol == Protocol::Datagrams)];
        tally.add(plan, survivor.run_round(plan));
    }
    // Dropping a domain would free what it had forgotten, so it must hold nothing of them before.
    process::begin(format!("the census after round {}", plans[plans.len() - 1].round));
    survivors.iter_mut().for_each(Survivor::dismiss_bystander);
    with_no_peer
        .await_return(|pause| survivors.iter_mut().for_each(|survivor| survivor.idle(pause)));
}
