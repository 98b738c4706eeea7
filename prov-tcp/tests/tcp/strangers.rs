use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use selvedge_core::*;
use selvedge_tcp::Tcp;
use sha2::{Digest, Sha256};

use crate::node::*;

const PROOF_LEN: usize = 48;
const GREETING: &[u8; GREETING_LEN] = b"selvedge\x03\x01sixteen bytes...the path\0\0";

/// What the other side says until it closes.
fn hear_out(mut stream: TcpStream) -> Vec<u8> {
    let mut heard = Vec::new();
    stream.set_read_timeout(Some(WATCHDOG)).unwrap();
    let ending = stream.read_to_end(&mut heard).err().map(|error| error.kind());
    assert_ne!(ending, Some(std::io::ErrorKind::WouldBlock), "the caller was never turned away");
    heard
}

fn noise(roll: &mut impl FnMut() -> u64) -> Vec<u8> {
    (0..roll() % 5000).map(|_| roll() as u8).collect()
}

/// Connects and proves the key, as a dialer does.
fn admitted(server: &Node, key: &[u8]) -> (TcpStream, Vec<u8>) {
    let (mut stream, mut theirs, mut verdict) =
        (TcpStream::connect(server.place()).unwrap(), [0; GREETING_LEN], [9; 1 + PROOF_LEN]);
    stream.read_exact(&mut theirs).unwrap();
    let (key, greetings, mut proof) =
        (Sha256::digest(key).into(), [*GREETING, theirs].concat(), [0; PROOF_LEN]);
    let noise = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let noise = noise.psk(0, &key).unwrap().prologue(&greetings).unwrap();
    noise.build_initiator().unwrap().write_message(&[], &mut proof).unwrap();
    let said = [GREETING, &proof[..]].concat();
    stream.write_all(&said).unwrap();
    stream.read_exact(&mut verdict).unwrap();
    assert_eq!(verdict[0], 0);
    (stream, said)
}

#[test]
fn noise_a_trickle_and_a_wrong_key_leave_other_peers_undisturbed() {
    let keyed = || Tcp::new().key("right");
    let (server, friend) = (Node::new(keyed().timeout(Duration::from_secs(2))), Node::new(keyed()));
    let call = || TcpStream::connect(server.place()).unwrap();
    thread::scope(|scope| {
        let noisy = scope.spawn(|| {
            let mut roll = dice(1);
            for round in 0..300 {
                let (mut stream, lead) = match round % 3 {
                    0 => (call(), &b"x"[..]),
                    1 => (call(), &[&GREETING[..], &[0; PROOF_LEN]].concat()[..]),
                    _ => (admitted(&server, b"right").0, &[round as u8, 0, 0, 0][..]),
                };
                let _ = stream.write_all(&[lead, &noise(&mut roll), &[0xff; 100]].concat());
                let _ = stream.shutdown(std::net::Shutdown::Write);
                hear_out(stream);
            }
        });
        let trickling = scope.spawn(|| {
            let mut stream = call();
            stream.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
            stream.read_exact(&mut [0; GREETING_LEN]).ok();
            let is_dismissed = |byte: &u8| {
                stream.write(&[*byte]).is_err()
                    || stream.read(&mut [0; 64]).is_ok_and(|count| count <= 1)
            };
            assert!(
                GREETING.iter().chain(&[0; PROOF_LEN - 1]).any(is_dismissed),
                "a trickle kept its place"
            );
        });
        let mistaken = scope.spawn(|| {
            for (provider, because) in
                [(Tcp::new().key("wrong"), "a different key"), (Tcp::new(), "asks for a key")]
            {
                assert_gone(
                    &Node::manual(provider).send(server.endpoint.address(), b"x").unwrap_err(),
                    because,
                );
            }
        });
        while [&noisy, &trickling, &mistaken].iter().any(|thread| !thread.is_finished()) {
            friend.assert_reaches(&server);
        }
    });
    friend.assert_reaches(&server);
    assert_eq!(friend.endpoint.statistics().unwrap().retries, 0);
    assert_eq!(server.endpoint.statistics().unwrap().unexpected_bytes, 0);
}

#[test]
fn a_recorded_handshake_is_not_admitted_again() {
    let server = Node::new(Tcp::new().key("right"));
    let (mut replay, (_, said)) =
        (TcpStream::connect(server.place()).unwrap(), admitted(&server, b"right"));
    replay.write_all(&said).unwrap();
    assert_eq!(hear_out(replay)[GREETING_LEN..], [1]);
}

#[test]
fn a_listener_cannot_turn_a_callers_proof_on_the_caller() {
    let (listener, node) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Node::new(Tcp::new().key("right")));
    let (mut back, mut greeting) = (TcpStream::connect(node.place()).unwrap(), [0; GREETING_LEN]);
    back.read_exact(&mut greeting).unwrap();
    let peer = node.know(format!("tcp://{}", listener.local_addr().unwrap()));
    node.endpoint.send(Message::new(vec![1]).to(peer)).unwrap();
    let (mut called, _) = listener.accept().unwrap();
    called.write_all(&greeting).unwrap();
    assert_gone(node.next().error().unwrap(), "relayed this domain's own greeting");
    assert!(hear_out(called).len() <= GREETING_LEN, "a proof was given");

    node.assert_reaches(&node.beside());
}

#[test]
fn silent_callers_make_way_for_new_ones() {
    allow_many_fds();
    let server = Node::new(Tcp::new().timeout(10 * WATCHDOG));
    let mut silent: Vec<_> =
        (0..300).map(|_| TcpStream::connect(server.place()).unwrap()).collect();
    Node::new(Tcp::new()).assert_reaches(&server);
    for oldest in silent.drain(..40) {
        assert_eq!(hear_out(oldest)[GREETING_LEN..], [2]);
    }
}

#[test]
fn a_listener_that_dismisses_every_call_is_given_up() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let node = Node::manual(Tcp::new().key("right").answer_timeout(Duration::from_millis(500)));
    let peer = node.know(format!("tcp://{}", listener.local_addr().unwrap()));
    node.endpoint.send(Message::new(vec![1]).to(peer)).unwrap();
    let (mut calls, mut entries) = (Vec::new(), Vec::new());
    eventually(|| {
        if let Ok((mut stream, _)) = listener.accept() {
            let _ = stream.write_all(&[&GREETING[..], &[2]].concat());
            calls.push(stream);
            assert!(calls.len() <= 12, "the calls are not paced");
        }
        node.queue.read(&mut entries, 1).unwrap() == 1
    });
    assert_gone(entries[0].error().unwrap(), "did not answer within 500ms");
}

#[test]
fn a_listener_that_is_not_ours_is_named() {
    let (listener, node) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Node::new(Tcp::new().key("right")));
    let peer = node.know(format!("tcp://{}", listener.local_addr().unwrap()));
    for (answer, because) in [
        (&b"SSH-2.0-x\r\n"[..], "not a selvedge endpoint"),
        (b"selvedge\x07", "tcp version 7, not 3"),
        (b"selvedge\x03\x00", "it has no key"),
        (&[&GREETING[..], &[0; 1 + PROOF_LEN]].concat(), "could not prove"),
    ] {
        node.endpoint.send(Message::new(b"secret".to_vec()).to(peer)).unwrap();
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(answer).unwrap();
        assert_gone(node.next().error().unwrap(), because);
        assert!(
            hear_out(stream).len() <= GREETING_LEN + PROOF_LEN,
            "more than the handshake was sent"
        );
    }
}

#[test]
fn strangers_datagrams_are_dropped() {
    let open = |provider| Node::open(provider, EndpointType::Dgram, None).unwrap();
    for provider in [Tcp::new(), Tcp::new().key("right")] {
        let (server, friend, mut roll) = (open(provider.clone()), open(provider), dice(2));
        for round in 0..5000 {
            let lead = [&b"s\x03\xff"[..], b"x", b"S\x03", b"O\x03", b"A\x03"][round % 5];
            let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
            stranger.send_to(&[lead, &noise(&mut roll)].concat(), server.place()).unwrap();
            assert_eq!(server.queue.read(&mut Vec::new(), 1), Ok(0));
        }
        friend.assert_reaches(&server);
    }
    let server = open(Tcp::new().key("right"));
    for provider in [Tcp::new(), Tcp::new().key("wrong")] {
        open(provider).send(server.endpoint.address(), b"forged").unwrap();
    }
    open(Tcp::new().key("right")).assert_reaches(&server);

    let keyless = open(Tcp::new());
    server.send(keyless.endpoint.address(), b"keyed").unwrap();
    open(Tcp::new()).assert_reaches(&keyless);
}

#[test]
fn datagrams_from_ever_new_senders_all_arrive() {
    let open = || Node::open(Tcp::new(), EndpointType::Dgram, None).unwrap();
    let (server, clients) = (open(), open());
    let to = clients.know(server.endpoint.address());
    for number in 0..10_000 {
        let options = EndpointOptions::new(&clients.queue).peers(clients.endpoint.peers());
        let sender = clients.domain.endpoint(options).unwrap();
        sender.inject(Message::borrowed(&[]).to(to).data(number)).unwrap();
        let entry = server.receive();
        assert_eq!((entry.data(), entry.unknown_sender()), (Some(number), Some(sender.address())));
    }
}
