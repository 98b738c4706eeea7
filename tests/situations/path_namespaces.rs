//! Paths and rails between two hosts. These need root.

use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use selvedge::*;

use crate::common::{Node, WATCHDOG};
use crate::hosts::{self, CABLES, EAST, SUBNETS, WEST, move_to};
use crate::namespaces::run;
use crate::ordeal::{Side, endure};
use crate::paths::{exchange, node_of};

const HOSTS: [&str; 2] = [EAST, WEST];

fn on_two_hosts(test: &str, body: impl FnOnce()) {
    hosts::on_two_hosts(&format!("path_namespaces::{test}"), body);
}

fn remote() -> Hints {
    Hints::new().capabilities(Capabilities::REMOTE_COMM)
}

/// A node whose sockets are all made on that host, by its progress thread or by a thread that has moved there.
fn node_on(host: &str, auto: Auto, hints: &Hints) -> Node {
    move_to(host);
    node_of(Discovery::among(&[Arc::new(auto)], hints).open().unwrap(), None)
}

fn two_sides(auto: Auto) -> [Side; 2] {
    Side::pair(HOSTS.map(|host| node_on(host, auto.clone(), &remote())))
}

fn on_both_rails(client: &Node, server: &Node) -> PeerId {
    exchange(client, server.endpoint.address(), server);
    let peer = client.know(server);
    while client.endpoint.path(Some(peer)).unwrap().unwrap().active().count() < 2 {
        thread::yield_now();
    }
    peer
}

fn set(host: &str, cable: &str, state: &str) {
    run(&format!("ip -n {host} link set {cable} {state}"));
}

/// Has all that both ends send vanish on the way, as with a failed switch.
fn drop_packets(cable: usize, is_dropping: bool) {
    let (verb, how) =
        if is_dropping { ("replace", " lladdr 02:00:00:00:00:99") } else { ("del", "") };
    for (host, other) in [(EAST, 2), (WEST, 1)] {
        run(&format!(
            "ip -n {host} neighbour {verb} {}.{other} dev {}{how}",
            SUBNETS[cable], CABLES[cable]
        ));
    }
}

#[test]
fn four_ranks_use_shm_within_a_host_and_tcp_between() {
    on_two_hosts("four_ranks_use_shm_within_a_host_and_tcp_between", || {
        let nodes = [0, 1, 2, 3].map(|rank| {
            move_to(HOSTS[rank / 2]);
            node_of(open(&remote()).unwrap(), None)
        });
        let addresses = nodes.each_ref().map(|node| node.endpoint.address().clone());
        let play = |rank: usize| {
            move_to(HOSTS[rank / 2]);
            let Node { domain, endpoint, .. } = &nodes[rank];
            let mut group = Group::join(
                domain,
                endpoint,
                rank,
                4,
                &addresses[0],
                &GroupOptions::new().timeout(WATCHDOG),
            )
            .unwrap();
            assert_eq!(group.addresses(), addresses);
            let others: Vec<_> = (0..4)
                .filter(|other| *other != rank)
                .map(|other| (other, endpoint.peers().insert(&addresses[other]).unwrap()))
                .collect();
            for (_, peer) in &others {
                endpoint.send(Message::new(vec![rank as u8; 100_000]).to(*peer).silent()).unwrap();
                endpoint.recv(Receive::pooled(1 << 20)).unwrap();
            }
            for _ in &others {
                let entry = nodes[rank].next().into_result().unwrap();
                let (other, peer) =
                    others.iter().find(|(_, peer)| entry.peer() == Some(*peer)).unwrap();
                assert!(entry.bytes() == [*other as u8; 100_000]);
                let path = endpoint.path(Some(*peer)).unwrap().unwrap();
                assert_eq!(
                    path.provider(),
                    Some(if other / 2 == rank / 2 { "shm" } else { "tcp" })
                );
                assert_eq!(
                    path.to_string().contains("passed over shm: its name is not found here")
                        || path.to_string().contains("passed over shm: the peer"),
                    other / 2 != rank / 2,
                    "{path}"
                );
            }
            let mut sum = [rank as u64];
            group.allreduce(AtomicOp::Sum, &mut sum).unwrap();
            assert_eq!(sum, [6]);
        };
        thread::scope(|scope| (0..4).for_each(|rank| _ = scope.spawn(move || play(rank))));
    });
}

#[test]
fn nothing_listens_beyond_loopback_unasked_but_calls_are_answered() {
    on_two_hosts("nothing_listens_beyond_loopback_unasked_but_calls_are_answered", || {
        let server = node_on(EAST, Auto::new(), &remote()).driven();
        let client = node_on(WEST, Auto::new(), &Hints::new()).driven();
        let listeners = std::process::Command::new("ss").arg("-Hltn").output().unwrap().stdout;
        assert!(
            String::from_utf8(listeners)
                .unwrap()
                .lines()
                .map(|line| assert!(line.contains(" 127.0.0.1:"), "{line}"))
                .count()
                == 1
        );
        assert_eq!(exchange(&client, server.endpoint.address(), &server).provider(), Some("tcp"));

        let stranger = node_on(EAST, Auto::new(), &remote());
        let peer = stranger.endpoint.peers().insert(client.endpoint.address()).unwrap();
        stranger.endpoint.send(Message::new(vec![0]).to(peer)).unwrap();
        assert!(stranger.next().error().unwrap().to_string().contains("must ask for REMOTE_COMM"));

        let first = server.endpoint.address();
        let join = |node: &Node, rank| {
            move_to(HOSTS[rank]);
            Group::join(&node.domain, &node.endpoint, rank, 2, first, &GroupOptions::new())
                .unwrap_err()
                .to_string()
        };
        let errors = thread::scope(|scope| {
            [scope.spawn(|| join(&server, 0)), scope.spawn(|| join(&client, 1))]
                .map(|one| one.join().unwrap())
        });
        assert!(
            errors.iter().all(|error| error.contains("rank 1 listens on auto://127.0.0.1:")),
            "{errors:?}"
        );
    });
}

#[test]
fn the_same_ip_address_and_port_on_the_callers_host_is_not_the_peer() {
    on_two_hosts("the_same_ip_address_and_port_on_the_callers_host_is_not_the_peer", || {
        // Like the bridge that Docker makes on every host.
        HOSTS
            .into_iter()
            .for_each(|host| run(&format!("ip -n {host} address add 198.51.100.1/32 dev lo")));
        let bind = |host, address: String| {
            move_to(host);
            node_of(open(&Hints::new()).unwrap(), Some(&address)).driven()
        };
        let server = bind(EAST, format!("auto://198.51.100.1:7000,{EAST}:7000/server"));
        let (double, client) = (
            bind(WEST, "auto://198.51.100.1:7000/double".into()),
            node_on(WEST, Auto::new(), &remote()).driven(),
        );
        let path = exchange(&client, server.endpoint.address(), &server);
        assert_eq!(
            Vec::from_iter(path.active().map(|rail| rail.address.location())),
            [format!("{EAST}:7000")]
        );
        assert!(double.endpoint.peek(Peek::new()).unwrap().is_none());
    });
}

#[test]
fn a_well_known_address_is_reached_by_shm_only_on_its_own_host() {
    on_two_hosts("a_well_known_address_is_reached_by_shm_only_on_its_own_host", || {
        move_to(EAST);
        let server = node_of(open(&Hints::new()).unwrap(), Some("auto://0.0.0.0:7000")).driven();
        // With a name, since callers' hosts may have some of the same IP addresses.
        assert!(
            server
                .endpoint
                .address()
                .as_str()
                .starts_with("auto://192.0.2.1:7000,203.0.113.1:7000/")
        );
        for (host, called, provider) in
            [(EAST, EAST, "shm"), (EAST, "localhost", "shm"), (WEST, "203.0.113.1", "tcp")]
        {
            let client = node_on(host, Auto::new(), &Hints::new()).driven();
            assert_eq!(
                exchange(&client, &format!("auto://{called}:7000").parse().unwrap(), &server)
                    .provider(),
                Some(provider)
            );
        }
    });
}

#[test]
fn a_slower_rail_gets_fewer_stripes() {
    on_two_hosts("a_slower_rail_gets_fewer_stripes", || {
        for (cable, rate) in CABLES.into_iter().zip(["25mbit", "200mbit"]) {
            HOSTS.into_iter().for_each(|host| {
                run(&format!(
                    "tc -n {host} qdisc add dev {cable} root tbf rate {rate} burst 32k limit 1m"
                ))
            });
        }
        let sides = two_sides(Auto::new());
        let is_shared = |path: &Path| matches!(&path.rails[..], [slow, fast] if slow.bytes_striped > 1 << 20 && fast.bytes_striped > 3 * slow.bytes_striped);
        endure(
            &sides,
            1,
            true,
            |side| move_to(HOSTS[side]),
            || sides.iter().for_each(|side| side.await_path(is_shared)),
        );
    });
}

/// `RAILS_SEED` and `RAILS_ROUNDS` choose another run.
#[test]
fn rails_that_are_cut_and_restored_at_random_lose_nothing() {
    on_two_hosts("rails_that_are_cut_and_restored_at_random_lose_nothing", || {
        let setting = |name, usual| env::var(name).map_or(usual, |text| text.parse().unwrap());
        let (seed, sides) = (setting("RAILS_SEED", 1), two_sides(Auto::new()));
        let mut dice = fastrand::Rng::with_seed(seed);
        let await_rails = |count| {
            sides.iter().for_each(|side| side.await_path(|path| path.active().count() == count))
        };
        let meddle = || {
            for round in 0..setting("RAILS_ROUNDS", 12) {
                let (first, host, way, is_total) =
                    (dice.usize(..2), HOSTS[dice.usize(..2)], dice.usize(..3), dice.u8(..4) == 0);
                println!(
                    "round {round}: cable {first} at {host}, in way {way}, and the other too: {is_total}"
                );
                let switch = |cable: usize, is_cut: bool| match way {
                    0 => set(host, CABLES[cable], if is_cut { "down" } else { "up" }),
                    1 => drop_packets(cable, is_cut),
                    _ if is_cut => {
                        run(&format!("ip netns exec {host} ss -HKt dst {}.0/24", SUBNETS[cable]))
                    }
                    _ => {}
                };
                switch(first, true);
                thread::sleep(Duration::from_millis(dice.u64(..600)));
                if is_total {
                    switch(1 - first, true);
                    thread::sleep(Duration::from_millis(dice.u64(..900)));
                    switch(first, false);
                }
                // One rail is up now, and it is enough.
                sides.iter().for_each(|side| side.await_messages(100));
                switch(if is_total { 1 - first } else { first }, false);
                if dice.bool() {
                    await_rails(2);
                }
            }
            await_rails(2);
        };
        endure(&sides, seed, true, |side| move_to(HOSTS[side]), meddle);
        assert!(sides.iter().any(|side| side.node.endpoint.statistics().unwrap().retries > 0));
    });
}

#[test]
fn a_last_message_on_a_rail_that_has_just_died_outlives_its_sender() {
    on_two_hosts("a_last_message_on_a_rail_that_has_just_died_outlives_its_sender", || {
        let [server, client] = HOSTS.map(|host| node_on(host, Auto::new(), &remote()).driven());
        let peer = on_both_rails(&client, &server);
        // Beyond the sender's host, so that the send completes.
        set(EAST, CABLES[0], "down");
        client.endpoint.inject(Message::borrowed(b"last").to(peer)).unwrap();
        drop(client);
        server.endpoint.recv(Receive::pooled(8)).unwrap();
        assert_eq!(server.next().bytes(), b"last");
    });
}

#[test]
fn a_flood_of_short_writes_behind_a_stripe_on_a_dead_rail_arrives() {
    on_two_hosts("a_flood_of_short_writes_behind_a_stripe_on_a_dead_rail_arrives", || {
        let [server, client] = HOSTS.map(|host| node_on(host, Auto::new(), &remote()).driven());
        let peer = on_both_rails(&client, &server);
        let region = server.domain.register(Memory::new(1 << 20).unwrap(), Access::WRITE).unwrap();
        drop_packets(1, true);
        let (long, short) =
            (SharedBuffer::new(vec![1; 1 << 20]), SharedBuffer::new(vec![2; 32 << 10]));
        let write = |bytes: &SharedBuffer| Rma::new(bytes.view(), region.token().at(0)).to(peer);
        [&long]
            .into_iter()
            .chain([&short; 2000])
            .for_each(|bytes| client.endpoint.write(write(bytes).silent()).unwrap());
        client.endpoint.write(write(&short)).unwrap();
        client.next().into_result().unwrap();
        assert_eq!([region.load(0), region.load((1 << 20) - 1)], [Ok(2u8), Ok(1)]);
    });
}

#[test]
fn a_request_that_waits_to_be_accepted_outlives_a_rail() {
    on_two_hosts("a_request_that_waits_to_be_accepted_outlives_a_rail", || {
        let [(server, requests), (client, answers)] = HOSTS.map(|host| {
            move_to(host);
            let domain = open(&remote().endpoint_type(EndpointType::Msg)).unwrap();
            let (queue, events) =
                (domain.completion_queue(8).unwrap(), domain.event_queue().unwrap());
            let endpoint = domain.endpoint(EndpointOptions::new(&queue).events(&events)).unwrap();
            (Node { domain, queue, endpoint }.driven(), events)
        });
        move_to(EAST);
        let listener = server.domain.listen(None, &requests).unwrap();
        move_to(WEST);
        client.endpoint.connect(listener.address(), &[]).unwrap();
        let EventKind::ConnectRequest(request) =
            requests.wait(Some(WATCHDOG)).unwrap().unwrap().kind
        else {
            panic!()
        };
        let retries = || client.endpoint.statistics().unwrap().retries;
        run(&format!("ip netns exec {WEST} ss -HKt dst {EAST}"));
        // One for the call, and one for the session.
        while retries() < 2 {
            thread::yield_now();
        }
        server.endpoint.accept(request, &[]).unwrap();
        assert!(matches!(
            answers.wait(Some(WATCHDOG)).unwrap().unwrap().kind,
            EventKind::Connected { .. }
        ));
        server.endpoint.send(Message::new(vec![7])).unwrap();
        client.endpoint.recv(Receive::pooled(8)).unwrap();
        assert!(server.next().error().is_none() && client.next().bytes() == [7]);
        assert_eq!(server.endpoint.close(WATCHDOG), Ok(()));
    });
}

#[test]
fn the_peer_is_gone_only_when_every_rail_is() {
    on_two_hosts("the_peer_is_gone_only_when_every_rail_is", || {
        let auto = Auto::new().tcp(Tcp::new().timeout(Duration::from_secs(2)));
        let [server, client] = HOSTS.map(|host| node_on(host, auto.clone(), &remote()).driven());
        let peer = on_both_rails(&client, &server);
        client.endpoint.recv(Receive::new(vec![0]).from(peer).tag(9)).unwrap();
        drop_packets(0, true);
        while !matches!(
            client.endpoint.path(Some(peer)).unwrap().unwrap().rails[0].state,
            RailState::Down(_)
        ) {
            assert!(client.queue.next(Some(Duration::from_millis(10))).unwrap().is_none());
        }
        exchange(&client, server.endpoint.address(), &server);
        drop_packets(1, true);
        let mut errors = std::iter::repeat_with(|| client.next())
            .filter(|entry| entry.kind() == CompletionKind::Recv);
        let entry = errors.next().unwrap();
        assert!(
            matches!(entry.error(), Some(Error::PeerGone { cause, .. }) if cause.kind() == CauseKind::Unreachable),
            "{entry:?}"
        );
    });
}
