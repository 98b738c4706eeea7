use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

/// The established connections that these nodes have accepted.
fn connections_to(nodes: &[Node]) -> usize {
    let ports: Vec<_> =
        nodes.iter().map(|node| format!("0100007F:{:04X}", node.place().port())).collect();
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| ports.iter().any(|port| port == row[1]) && row[3] == "01").count()
}

#[test]
fn two_sides_that_start_at_once_end_with_one_connection() {
    const COUNT: u64 = 5;
    for seed in 0..200 {
        let (mut roll, nodes) = (dice(seed), [0; 2].map(|_| Node::manual(Tcp::new())));
        let peers = [1, 0].map(|other| nodes[1 - other].know(nodes[other].endpoint.address()));
        let (mut sent, mut entries) = ([0; 2], [Vec::new(), Vec::new()]);
        eventually(|| {
            let side = roll() as usize % 2;
            let (node, peer, number) = (&nodes[side], peers[side], sent[side]);
            if number < COUNT && roll().is_multiple_of(3) {
                let len = if number == 2 { 100_000 } else { 1 };
                node.endpoint.send(Message::new(vec![0; len]).to(peer).data(number)).unwrap();
                node.endpoint.recv(Receive::pooled(len).from(peer).context(number)).unwrap();
                sent[side] += 1;
            } else {
                node.queue.read(&mut entries[side], usize::MAX).unwrap();
            }
            entries.iter().all(|entries| entries.len() as u64 == 2 * COUNT)
        });
        eventually(|| {
            nodes.iter().for_each(|node| assert_eq!(node.queue.read(&mut Vec::new(), 1), Ok(0)));
            connections_to(&nodes) == 1
        });
        for entry in entries.iter().flatten() {
            assert_eq!(entry.error(), None, "seed {seed}");
            assert!(entry.data().is_none_or(|number| number == entry.context()), "seed {seed}");
        }
    }
}

#[test]
fn a_thousand_peers_reach_one_endpoint() {
    const PEERS: usize = 1000;
    allow_many_fds();
    let (server, clients) = (Node::new(Tcp::new().key("k")), Node::new(Tcp::new().key("k")));
    let to = clients.know(server.endpoint.address());
    let start = |number: usize| {
        let options = EndpointOptions::new(&clients.queue).peers(clients.endpoint.peers());
        let endpoint = clients.domain.endpoint(options).unwrap();
        for len in [8, 50_000] {
            endpoint
                .send(Message::new(vec![number as u8; len]).to(to).data(number as u64))
                .unwrap();
        }
        endpoint
    };
    let endpoints: Vec<_> = (0..PEERS).map(start).collect();
    let mut seen = HashSet::new();
    for entry in (0..2 * PEERS).map(|_| server.receive()) {
        let number = entry.data().unwrap() as usize;
        assert_eq!(entry.unknown_sender(), Some(endpoints[number].address()));
        assert!(entry.bytes().iter().all(|byte| *byte == number as u8));
        assert!(seen.insert((number, entry.len())));
    }
    (0..2 * PEERS).for_each(|_| drop(clients.next().into_result().unwrap()));
}

#[test]
fn addresses_may_be_ipv6_names_or_wildcards() {
    for kind in [EndpointType::Rdm, EndpointType::Dgram] {
        let open =
            |address| Node::open(Tcp::new().insecure(), kind, Some(address)).map(Node::driven);
        let [near, far] = [0; 2].map(|_| open("tcp://[::1]:0").unwrap());
        assert!(far.place().is_ipv6() && far.place().port() > 0);
        near.assert_reaches(&far);

        let [near, far] = [0; 2].map(|_| open("tcp://localhost:0").unwrap());
        let by_name = format!("tcp://localhost:{}", far.place().port());
        assert_eq!(near.know(&by_name), near.know(far.endpoint.address()));
        near.assert_reaches(&far);

        for bad in ["tcp://127.0.0.1", "tcp://127.0.0.1:70000", "tcp://203.0.113.77:1", "shm://x"] {
            assert!(matches!(open(bad), Err(Error::BadAddress { .. })), "{bad}");
        }
        assert!(open("tcp://:7411").err().unwrap().to_string().contains("the host is missing"));
    }
    assert!(Node::manual(Tcp::new()).place().ip().is_loopback());
}

#[test]
fn a_dialer_that_was_busy_past_the_deadline_starts_again() {
    let (server, client) =
        (Node::manual(Tcp::new().timeout(Duration::from_millis(200))), Node::manual(Tcp::new()));
    client.endpoint.send(Message::new(vec![7]).to(client.know(server.endpoint.address()))).unwrap();
    let server = [server.driven()];
    eventually(|| connections_to(&server) == 0);
    client.next().into_result().unwrap();
    assert_eq!(server[0].receive().bytes(), [7]);
    assert!(client.endpoint.statistics().unwrap().retries > 0);
}

#[test]
fn a_peer_that_is_slow_to_read_is_not_taken_for_dead() {
    let timeout = Duration::from_millis(500);
    let (writer, target) =
        (Node::new(Tcp::new().timeout(timeout)), Node::manual(Tcp::new().timeout(timeout)));
    let peer = writer.know(target.endpoint.address());
    writer.endpoint.inject(Message::borrowed(&[]).to(peer)).unwrap();
    target.receive();
    target.domain.stop_progress().unwrap();
    let region = target.domain.register(Memory::new(64 << 20).unwrap(), Access::WRITE).unwrap();
    writer.endpoint.write(Rma::new(vec![1; region.len()], region.token().at(0)).to(peer)).unwrap();
    assert!(writer.queue.next(Some(6 * timeout)).unwrap().is_none());
    eventually(|| {
        target.queue.next(Some(Duration::ZERO)).unwrap();
        writer.queue.wait_pending(Some(Duration::ZERO)).unwrap()
    });
    writer.next().into_result().unwrap();
    assert_eq!(region.load::<u8>(region.len() - 1), Ok(1));
}

#[test]
fn a_listener_that_never_answers_is_given_up() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = Node::manual(Tcp::new().answer_timeout(Duration::from_millis(100)));
    let error = node.send(format!("tcp://{}", mute.local_addr().unwrap()), b"x").unwrap_err();
    assert_gone(&error, "did not answer within 100ms (SELVEDGE_TCP_ANSWER_TIMEOUT_MS)");
    assert!(Node::open(Tcp::new().timeout(Duration::ZERO), EndpointType::Rdm, None).is_err());
}

#[test]
fn a_peer_that_restarts_is_reached_again() {
    let (client, mut server) = (Node::new(Tcp::new()), Node::new(Tcp::new()));
    let address = server.endpoint.address().to_string();
    for _ in 0..3 {
        client.assert_reaches(&server);
        client.endpoint.recv(Receive::pooled(1).from(client.know(&address))).unwrap();
        drop(server);
        assert_gone(client.next().error().unwrap(), "closed");
        server = Node::open(Tcp::new(), EndpointType::Rdm, Some(&address)).unwrap().driven();
    }
}

#[test]
fn a_dialer_that_hears_its_own_greeting_has_found_nobody() {
    let (mirror, node) = (TcpListener::bind("127.0.0.1:0").unwrap(), Node::new(Tcp::new()));
    let peer = node.know(format!("tcp://{}", mirror.local_addr().unwrap()));
    node.endpoint.send(Message::new(vec![1]).to(peer)).unwrap();
    let (mut stream, mut greeting) = (mirror.accept().unwrap().0, [0; GREETING_LEN]);
    stream.read_exact(&mut greeting).unwrap();
    stream.write_all(&greeting).unwrap();
    assert_gone(node.next().error().unwrap(), "nothing listens there");
}
