//! Two peers that give the same address.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

const CLAIMED: &str = "another endpoint claimed";

/// Carries one connection to `server`. The caller's address is changed on the way.
fn tunnel(server: SocketAddr, rename: [&Address; 2]) -> String {
    let [from, to] = rename.map(|address| address.as_str().as_bytes().to_vec());
    assert_eq!(from.len(), to.len());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let entrance = format!("tcp://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = io::copy(&mut &far, &mut &near);
                near.shutdown(Shutdown::Both)
            });
            let mut room = [0; 4096];
            while let Ok(count @ 1..) = io::Read::read(&mut &near, &mut room) {
                if let Some(at) = room[..count].windows(from.len()).position(|part| part == from) {
                    room[at..][..to.len()].copy_from_slice(&to);
                }
                let _ = io::Write::write_all(&mut &far, &room[..count]);
            }
            let _ = far.shutdown(Shutdown::Both);
        });
    });
    entrance
}

#[test]
fn the_later_of_two_namesakes_takes_the_address_and_the_earlier_is_told() {
    for server_calls_first in [false, true] {
        let [server, first, second] = [0; 3].map(|_| Node::new(Tcp::new()));
        let name = first.endpoint.address();
        if server_calls_first {
            server.assert_reaches(&first);
        }
        first.assert_reaches(&server);
        first
            .endpoint
            .recv(Receive::pooled(64).from(first.know(server.endpoint.address())))
            .unwrap();
        server.endpoint.recv(Receive::pooled(64).tag(1).from(server.know(name))).unwrap();

        second.send(tunnel(server.place(), [second.endpoint.address(), name]), b"ask").unwrap();
        assert_gone(server.next().error().unwrap(), CLAIMED);
        assert_gone(first.next().error().unwrap(), CLAIMED);
        assert_eq!(server.receive().bytes(), b"ask");
        server.send(name, b"answer").unwrap();
        assert_eq!(second.receive().bytes(), b"answer");
    }
}

#[test]
fn a_namesake_need_not_wait_for_a_peer_that_makes_no_progress() {
    let (server, first, second) =
        (Node::new(Tcp::new()), Node::manual(Tcp::new()), Node::new(Tcp::new()));
    for number in 0..100 {
        first.send(server.endpoint.address(), &[number; 4000]).unwrap();
    }
    let rename = [second.endpoint.address(), first.endpoint.address()];
    second.send(tunnel(server.place(), rename), &[100]).unwrap();
    (0..=100).for_each(|number| assert_eq!(server.receive().bytes()[0], number));
}

#[test]
fn strangers_that_share_an_address_each_get_their_own_reply() {
    let [server, first, second] = [0; 3].map(|_| Node::new(Tcp::new()));
    first.send(server.endpoint.address(), b"first").unwrap();
    let early = server.receive();
    let rename = [second.endpoint.address(), first.endpoint.address()];
    second.send(tunnel(server.place(), rename), b"second").unwrap();
    let late = server.receive();
    assert_eq!(early.unknown_sender(), late.unknown_sender());
    for (request, client) in [(late, &second), (early, &first)] {
        let sender = server.endpoint.insert_sender(&request).unwrap();
        server.endpoint.inject(Message::borrowed(request.bytes()).to(sender)).unwrap();
        assert_eq!(client.receive().bytes(), request.bytes());
    }
}
