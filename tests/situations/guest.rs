//! What needs the guest's devices, or its kernel's netem. `tests/system/verbs` runs these.

use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Resource, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use selvedge::*;

use crate::idle::assert_a_close_is_silent;
use crate::namespaces::{a_full_dev_shm_is_harmless, run};
use crate::process::{
    Node, Trial, await_ready, await_success, on_each_provider, part, say_ready, start, status,
};
use crate::restrictions::{a_low_memlock_is_harmless_or_named, become_ordinary, limit};
use crate::why_not::{assert_reasons, impossible};

const VERBS: &[&str] = &["verbs", "verbs-ud"];

on_each_provider!(a_low_memlock_is_harmless_or_named: verbs "verbs", verbs_ud "verbs-ud");
on_each_provider!(an_ordinary_user_has_64_peers_within_the_usual_memlock: verbs "verbs", verbs_ud "verbs-ud");
on_each_provider!(a_full_dev_shm_is_harmless: verbs "verbs", verbs_ud "verbs-ud");

/// Each side dials the other, and all send at once.
fn an_ordinary_user_has_64_peers_within_the_usual_memlock(trial: Trial) {
    const PEERS: u16 = 64;
    let first_port = if trial.provider == "verbs" { 7200 } else { 7300 };
    let address = |rank: u16| {
        format!("{}://192.0.2.1:{}", trial.provider, first_port + rank).parse::<Address>().unwrap()
    };
    let lens = |rank: u16| [8, 3000, if rank == 1 { 3 << 20 } else { 40_000 }];
    let trade = |endpoint: &dyn Endpoint, other: u16, rank: u16| {
        let peer = endpoint.peers().insert(&address(other)).unwrap();
        for len in lens(rank) {
            endpoint
                .send(Message::new(vec![rank as u8; len]).to(peer).context(rank.into()))
                .unwrap();
            endpoint.recv(Receive::pooled(len).from(peer).context(rank.into())).unwrap();
        }
    };
    let finish = |node: &Node| {
        for entry in (0..6 * PEERS).map(|_| node.next().into_result().unwrap()) {
            let rank = entry.context() as u16;
            assert!(
                lens(rank).contains(&entry.bytes().len())
                    && entry.bytes().iter().all(|byte| *byte == rank as u8)
            );
        }
    };
    let open = |rank| {
        let domain = selvedge::open(&Hints::new().provider(trial.provider).domain("rxe0")).unwrap();
        let queue = domain.completion_queue(1024).unwrap();
        Node {
            endpoint: domain.endpoint(EndpointOptions::new(&queue).address(address(rank))).unwrap(),
            domain,
            queue,
        }
    };
    if part().is_some() {
        become_ordinary();
        limit(Resource::Memlock, 8 << 20);
        let node = open(0);
        say_ready();
        (1..=PEERS).for_each(|rank| trade(&*node.endpoint, rank, rank));
        finish(&node);
        return assert!((1 << 10..=8 << 10).contains(&status("VmPin:")));
    }
    let crowd = open(1).driven();
    let others = (2..=PEERS).map(|rank| {
        crowd.domain.endpoint(EndpointOptions::new(&crowd.queue).address(address(rank))).unwrap()
    });
    let endpoints = Vec::from_iter([crowd.endpoint.clone()].into_iter().chain(others));
    let mut user = start(&[], trial.name(), "user");
    await_ready(&mut user);
    (1..).zip(&endpoints).for_each(|(rank, endpoint)| trade(&**endpoint, 0, rank));
    finish(&crowd);
    await_success(user);
}

#[test]
fn a_close_is_silent_past_every_time_out() {
    assert_a_close_is_silent("guest::a_close_is_silent_past_every_time_out", VERBS);
}

#[test]
fn what_is_lacking_is_named() {
    assert_reasons(&impossible(), &["verbs"], &format!("it lacks {}", Capabilities::RMA));
    assert_reasons(&impossible(), &["verbs-ud"], "it has no dgram endpoints");
}

/// Entry 0 of each table is link-local, and entry 1 holds the IPv4 address.
#[test]
fn the_routable_gid_is_chosen_unless_overridden() {
    if part().is_some() {
        return assert_reasons(&impossible(), VERBS, "GID 0 of rxe0 holds no routable IP address");
    }
    for provider in VERBS {
        let found = discover(&Hints::new().provider(*provider).domain("rxe0")).best().unwrap();
        assert_eq!(found.info.ip, "192.0.2.1".parse().ok());
    }
    let test = "guest::the_routable_gid_is_chosen_unless_overridden";
    await_success(start(&["env", "SELVEDGE_VERBS_GID_INDEX=0"], test, "overrider"));
}

/// The peer dialed one node, was dialed by another, and is first called by a third while it is stopped.
#[test]
fn a_stopped_ud_peer_is_waited_for_and_a_killed_one_is_not() {
    const TEST: &str = "guest::a_stopped_ud_peer_is_waited_for_and_a_killed_one_is_not";
    /// More than an address gets if its host is silent. They take over 15 time-outs.
    const LOOKUPS: u64 = 19;
    let address = |port: u16| format!("verbs-ud://192.0.2.1:{port}").parse::<Address>().unwrap();
    let open = |port| Node::open("verbs-ud", Some(&address(port))).unwrap();
    match part().as_deref() {
        None => {
            let shortened = ["env", "SELVEDGE_VERBS_UD_TIMEOUT_MS=800"];
            return await_success(start(&shortened, TEST, "caller"));
        }
        Some("echoer") => {
            let node = open(7100);
            let [dialed, ..] = [7101, 7102, 7103].map(|port| node.insert(&address(port)));
            node.endpoint.send(Message::new(vec![0]).to(dialed)).unwrap();
            node.next().into_result().unwrap();
            say_ready();
            loop {
                node.endpoint.recv(Receive::pooled(1)).unwrap();
                let call = node.next().into_result().unwrap();
                let echo = Message::new(call.bytes().to_vec()).to(call.peer().unwrap());
                node.endpoint.send(echo.silent()).unwrap();
            }
        }
        Some(_) => {}
    }
    let nodes = [7101, 7102, 7103].map(open);
    let [dialed, dialer, newcomer] = &nodes;
    let mut echoer = start(&[], TEST, "echoer");
    await_ready(&mut echoer);
    let signal = |signal| kill_process(Pid::from_child(&echoer), signal).unwrap();
    let listen = |node: &Node| {
        node.endpoint.recv(Receive::pooled(1).from(node.insert(&address(7100)))).unwrap();
    };
    let call = |node: &Node, byte| {
        let message = Message::new(vec![byte]).to(node.insert(&address(7100)));
        node.endpoint.send(message.silent()).unwrap();
        listen(node);
    };
    let hear = |node: &Node, byte| assert_eq!(node.next().into_result().unwrap().bytes(), [byte]);
    listen(dialed);
    hear(dialed, 0);
    call(dialer, 1);
    hear(dialer, 1);

    signal(Signal::STOP);
    waitid(WaitId::Pid(Pid::from_child(&echoer)), WaitIdOptions::STOPPED).unwrap();
    nodes.iter().for_each(|node| call(node, 2));
    while newcomer.endpoint.statistics().unwrap().retries < LOOKUPS {
        for node in &nodes {
            let entry = node.queue.next(Some(Duration::from_millis(50))).unwrap();
            assert!(entry.is_none(), "{entry:?}");
        }
    }
    signal(Signal::CONT);
    nodes.iter().for_each(|node| hear(node, 2));

    nodes.iter().for_each(listen);
    signal(Signal::KILL);
    for entry in nodes.iter().map(Node::next) {
        let Some(Error::PeerGone { cause, .. }) = entry.error() else { panic!("{entry:?}") };
        assert_eq!(cause.kind(), CauseKind::Ended, "{cause}");
    }
    echoer.wait().unwrap();
}

fn node_on(provider: &str, domain: &str, kind: EndpointType) -> Node {
    Node::hinted(Hints::new().provider(provider).domain(domain).endpoint_type(kind)).driven()
}

fn drops_on(link: &str) -> u64 {
    let output = Command::new("tc").args(["-s", "-j", "qdisc", "show", "dev", link]).output();
    let queues: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    queues[0]["drops"].as_u64().unwrap()
}

/// Sends numbered messages over `link` while it drops, doubles and reorders packets.
fn cross_a_bad_link(provider: &str, domains: [&str; 2], link: &str, kind: EndpointType) {
    const BATCH: u64 = 21;
    let [sender, receiver] = domains.map(|domain| node_on(provider, domain, kind));
    let (peer, longest) = (sender.know(&receiver), sender.domain.info().limits.max_message);
    let bytes =
        |number: u64| vec![number as u8; [8, 1000, 10_000][number as usize % 3].min(longest)];
    let send = |number| {
        sender.endpoint.send(Message::new(bytes(number)).to(peer).data(number)).unwrap();
    };
    let receive =
        |context| receiver.endpoint.recv(Receive::pooled(10_000).context(context)).unwrap();
    // The kernel's connection manager takes seconds to repeat a lost request.
    receive(0);
    send(0);
    [&sender, &receiver].into_iter().for_each(|node| drop(node.next().into_result().unwrap()));

    run(&format!("tc qdisc add dev {link} root netem loss 5% delay 2ms reorder 25% duplicate 5%"));
    let mut count = 0;
    while drops_on(link) < 3 {
        (2 * count..2 * (count + BATCH)).for_each(receive);
        (count..count + BATCH).for_each(send);
        (0..BATCH).for_each(|_| drop(sender.next().into_result().unwrap()));
        count += BATCH;
    }
    let mut entries = vec![receiver.next()];
    while kind == EndpointType::Rdm && entries.len() < count as usize {
        entries.push(receiver.next());
    }
    while receiver.queue.wait(&mut entries, 64, Some(Duration::from_millis(50))).unwrap() > 0 {}
    run(&format!("tc qdisc del dev {link} root"));

    assert!(
        entries.iter().all(|entry| entry.bytes() == bytes(entry.data().unwrap())),
        "{provider}"
    );
    if kind == EndpointType::Rdm {
        entries.sort_by_key(Completion::context);
        assert!(entries.iter().map(|entry| entry.data().unwrap()).eq(0..count), "{provider}");
    }
}

#[test]
fn a_bad_link_keeps_messages_whole_and_reliable_ones_in_order() {
    for kind in [EndpointType::Rdm, EndpointType::Dgram] {
        cross_a_bad_link("verbs", ["rxe0", "rxe1"], "roce0", kind);
        cross_a_bad_link("tcp", ["lo", "lo"], "lo", kind);
    }
    cross_a_bad_link("verbs-ud", ["rxe0", "rxe1"], "roce0", EndpointType::Rdm);
}
