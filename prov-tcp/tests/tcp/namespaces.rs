//! Two hosts, each a thread in a network namespace of its own, with a cable between them.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};
use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

const SERVER: &str = "tcp://192.0.2.1:7000";
const TIMEOUT: Duration = Duration::from_secs(2);

type Part<'a> = Box<dyn FnOnce(&dyn Fn()) + 'a>;

fn ip(line: &str) {
    assert!(Command::new("ip").args(line.split(' ')).status().unwrap().success(), "ip {line}");
}

/// Each host gets a call that waits for the other's.
fn two_hosts(server: impl FnOnce(&dyn Fn()) + Send, client: impl FnOnce(&dyn Fn()) + Send) {
    let (barrier, client_thread) = (Barrier::new(2), OnceLock::new());
    let sync = || _ = barrier.wait();
    let host = |number: u8, body: Part<'_>| {
        // SAFETY: a network namespace of its own leaves the thread's fds shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        match number {
            1 => ip(&format!(
                "link add cable type veth peer name cable netns {}",
                client_thread.wait()
            )),
            _ => client_thread.set(gettid()).unwrap(),
        }
        sync();
        for line in [
            "link set lo up",
            &format!("address add 192.0.2.{number}/24 dev cable"),
            "link set cable up",
        ] {
            ip(line);
        }
        sync();
        // A failure would leave the other host waiting.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&sync)))
            .unwrap_or_else(|_| std::process::exit(1));
        sync();
    };
    thread::scope(|scope| {
        scope.spawn(|| host(1, Box::new(server)));
        scope.spawn(|| host(2, Box::new(client)));
    });
}

#[test]
fn a_client_on_loopback_is_known_by_its_hosts_address() {
    two_hosts(
        |sync| {
            let server =
                Node::open(Tcp::new().insecure(), EndpointType::Rdm, Some("tcp://0.0.0.0:7000"))
                    .unwrap();
            sync();
            let client = server.receive().unknown_sender().unwrap().clone();
            assert!(client.as_str().starts_with("tcp://192.0.2.2:"), "{client}");
            server.send(client, b"answer").unwrap();
            sync();
        },
        |sync| {
            let client = Node::manual(Tcp::new().insecure());
            sync();
            client.send(SERVER, b"question").unwrap();
            assert_eq!(client.receive().peer(), Some(client.know(SERVER)));
            sync();
        },
    );
}

#[test]
fn a_client_on_loopback_keeps_its_name_on_its_own_host() {
    let on_one_host = |_: &dyn Fn()| {
        let server =
            Node::open(Tcp::new().insecure(), EndpointType::Rdm, Some(SERVER)).unwrap().driven();
        let client = Node::new(Tcp::new().insecure());
        client.send(SERVER, b"question").unwrap();
        assert_eq!(server.receive().unknown_sender(), Some(client.endpoint.address()));
    };
    two_hosts(on_one_host, |_| {});
}

/// The server falls silent between `before` and `after`, and the one operation they post must fail.
fn assert_silence_fails(before: fn(&Node, PeerId), after: fn(&Node, PeerId)) {
    two_hosts(
        |sync| {
            let server =
                Node::open(Tcp::new().insecure(), EndpointType::Rdm, Some(SERVER)).unwrap();
            sync();
            server.receive();
            sync();
            ip("address flush dev cable");
            sync();
            sync();
        },
        |sync| {
            let client = Node::new(Tcp::new().insecure().timeout(TIMEOUT));
            sync();
            client.send(SERVER, b"hello").unwrap();
            before(&client, client.know(SERVER));
            assert!(
                client.queue.next(Some(2 * TIMEOUT)).unwrap().is_none(),
                "a live host was given up"
            );
            sync();
            sync();
            after(&client, client.know(SERVER));
            // The server has sent nothing since "hello", so the client can't know that it came.
            let (doubt, mut entry) = (client.next(), client.next());
            assert!(matches!(doubt.error(), Some(Error::Undelivered { .. })), "{doubt:?}");
            assert_gone(entry.error().unwrap(), "its host was silent for 2s");
            assert!(entry.take_buffer().is_some());
            sync();
        },
    );
}

fn write_much(node: &Node, peer: PeerId) {
    let token = Token::new(1, 64 << 20, Access::WRITE);
    node.endpoint.write(Rma::new(vec![0; 64 << 20], token.at(0)).to(peer)).unwrap();
}

#[test]
fn silence_fails_a_waiting_receive() {
    assert_silence_fails(
        |node, peer| node.endpoint.recv(Receive::new(vec![0]).from(peer)).unwrap(),
        |_, _| {},
    );
}

#[test]
fn silence_fails_a_send_in_flight() {
    let send = |node: &Node, peer| {
        node.endpoint
            .send(Message::new(vec![0]).to(peer).level(CompletionLevel::Delivery))
            .unwrap();
    };
    assert_silence_fails(|_, _| {}, send);
}

#[test]
fn silence_fails_a_write_that_fills_the_path() {
    assert_silence_fails(|_, _| {}, write_much);
}

#[test]
fn silence_fails_a_write_behind_a_full_window() {
    assert_silence_fails(write_much, |_, _| {});
}

#[test]
fn a_dial_that_meets_itself_fails_and_leaves_the_port_free() {
    const ABSENT: &str = "tcp://127.0.0.1:50000";
    let on_one_host = |_: &dyn Fn()| {
        let client = Node::open(Tcp::new().insecure(), EndpointType::Rdm, Some(SERVER)).unwrap();
        // This is the thread's own namespace, where every dial now comes from that port.
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "50000 50000").unwrap();
        assert_gone(&client.send(ABSENT, b"x").unwrap_err(), "nothing listens there");
        Node::open(Tcp::new().insecure(), EndpointType::Rdm, Some(ABSENT)).unwrap();
    };
    two_hosts(on_one_host, |_| {});
}
