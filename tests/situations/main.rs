//! What is too heavy for the suite, or needs a process with limits of its own.

mod churn;
#[path = "../common/mod.rs"]
mod common;
mod descriptors;
#[cfg(feature = "root-tests")]
mod group_namespaces;
#[cfg(all(feature = "root-tests", feature = "guest-tests"))]
mod guest;
mod heap;
#[cfg(feature = "root-tests")]
mod hosts;
mod idle;
#[cfg(feature = "root-tests")]
mod isolation;
mod large_collectives;
mod mapping;
#[cfg(feature = "root-tests")]
mod namespaces;
#[cfg(feature = "root-tests")]
#[path = "../common/ordeal.rs"]
mod ordeal;
#[cfg(feature = "root-tests")]
mod path_namespaces;
mod paths;
mod polling;
mod process;
mod restrictions;
#[cfg(feature = "tokio")]
mod service;
#[path = "../common/workers.rs"]
mod sharing;
mod steady;
mod top;
mod why_not;
mod workers;

use std::sync::Arc;
use std::{fs, thread};

use process::{Node, alone, await_ready, await_success, count, part, say_ready, start, status};
use selvedge::*;

/// Receives one message of `len` bytes from another process, which runs `send`.
fn receive_from_child(
    node: Node,
    test: &str,
    len: usize,
    send: impl FnOnce() -> Buffer,
) -> Option<Completion> {
    if let Some(address) = part() {
        let peer = node.endpoint.peers().insert(&address.parse().unwrap()).unwrap();
        node.endpoint.send(Message::new(send()).to(peer)).unwrap();
        assert_eq!(node.next().into_result().unwrap().len(), len);
        return None;
    }
    let child = start(&[], test, node.endpoint.address().as_str());
    node.endpoint.recv(Receive::new(vec![0; len])).unwrap();
    let entry = node.next().into_result().unwrap();
    await_success(child);
    Some(entry)
}

#[test]
fn a_message_past_4_gib_arrives() {
    const LEN: usize = (4 << 30) + 4099;
    let marks = || (0..LEN).step_by(99_999_989).chain([(4 << 30) - 1, 4 << 30, LEN - 1]).zip(1u8..);
    let marked = || {
        let mut bytes = vec![0; LEN];
        marks().for_each(|(at, mark)| bytes[at] = mark);
        bytes.into()
    };
    if let Some(entry) =
        receive_from_child(Node::new(), "a_message_past_4_gib_arrives", LEN, marked)
    {
        assert!(entry.len() == LEN && marks().all(|(at, mark)| entry.bytes()[at] == mark));
    }
}

#[test]
fn a_killed_owner_frees_its_address_at_once() {
    if let Some(address) = part() {
        let _node = Node::bind(Some(&address.parse().unwrap())).unwrap();
        say_ready();
        loop {
            thread::park();
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let (name, path) = (format!("litter-{}", std::process::id()), folder.path().join("socket"));
    for address in
        [Address::new("shm", name).unwrap(), Address::new("shm", path.display()).unwrap()]
    {
        let mut owner = start(&[], "a_killed_owner_frees_its_address_at_once", address.as_str());
        await_ready(&mut owner);
        assert_eq!(Node::bind(Some(&address)).err(), Some(Error::AddressInUse(address.clone())));
        assert!(
            !fs::read_to_string(format!("/proc/{}/maps", owner.id())).unwrap().contains("/dev/shm")
        );
        owner.kill().and_then(|()| owner.wait()).unwrap();
        Node::bind(Some(&address)).unwrap();
    }
    assert!(!path.exists(), "the socket file outlived its endpoint");
    fs::write(&path, "precious").unwrap();
    assert!(Node::bind(Some(&Address::new("shm", path.display()).unwrap())).is_err());
    assert_eq!(fs::read(&path).unwrap(), b"precious");
}

#[test]
fn only_a_wait_fd_starts_a_thread_and_it_blocks_signals() {
    alone("only_a_wait_fd_starts_a_thread_and_it_blocks_signals", || {
        let tasks = || {
            fs::read_dir("/proc/self/task")
                .unwrap()
                .map(|task| task.unwrap().path())
                .collect::<Vec<_>>()
        };
        let (before, node) = (tasks(), Node::new());
        let own = node.endpoint.peers().insert(node.endpoint.address()).unwrap();
        node.endpoint.recv(Receive::pooled(1)).unwrap();
        node.endpoint.inject(Message::borrowed(b"x").to(own)).unwrap();
        node.next();
        assert_eq!(tasks(), before);

        let (mut poll, mut events) = (mio::Poll::new().unwrap(), mio::Events::with_capacity(1));
        let mut fd = node.queue.wait_fd().unwrap();
        poll.registry().register(&mut fd, mio::Token(5), mio::Interest::READABLE).unwrap();
        node.endpoint.recv(Receive::pooled(1)).unwrap();
        node.endpoint.inject(Message::borrowed(b"y").to(own)).unwrap();
        poll.poll(&mut events, None).unwrap();
        assert_eq!(
            (events.iter().next().unwrap().token(), node.next().bytes()),
            (mio::Token(5), &b"y"[..])
        );

        node.domain.event_queue().unwrap().wait_fd().unwrap();
        let started: Vec<_> = tasks().into_iter().filter(|task| !before.contains(task)).collect();
        assert_eq!(started.len(), 1);
        assert!(
            fs::read_to_string(started[0].join("status"))
                .unwrap()
                .contains("SigBlk:\tfffffffe7ffbfeff")
        );
    });
}

/// Answers clients, of both reliable types, and forgets each as it leaves.
fn serve_clients(node: &Node, events: &Arc<dyn EventQueue>, count: usize) {
    for _ in 0..count {
        node.endpoint.recv(Receive::pooled(1 << 20)).unwrap();
        let request = node.next().into_result().unwrap();
        let peer = node.endpoint.peers().insert(request.unknown_sender().unwrap()).unwrap();
        node.endpoint.inject(Message::borrowed(b"bye").to(peer)).unwrap();
        let (mut connection, mut departures) = (None, 0);
        while departures < 2 {
            match events.wait(None).unwrap().unwrap().kind {
                EventKind::ConnectRequest(request) => {
                    let options = EndpointOptions::new(&node.queue)
                        .endpoint_type(EndpointType::Msg)
                        .events(events);
                    connection
                        .insert(node.domain.endpoint(options).unwrap())
                        .accept(request, &[])
                        .unwrap();
                }
                EventKind::PeerLeft { .. } | EventKind::Shutdown(_) => departures += 1,
                _ => {}
            }
        }
        node.endpoint.peers().remove(peer).unwrap();
    }
}

#[test]
fn ten_thousand_clients_leave_memory_and_fds_flat() {
    const TEST: &str = "ten_thousand_clients_leave_memory_and_fds_flat";
    const CLIENTS: usize = 10_000;
    match part().as_deref().map(|part| part.split_once(' ')) {
        None => await_success(start(&[], TEST, "server")),
        Some(None) => {
            // Or the kernel may round what is resident up to huge pages, at any moment.
            rustix::thread::disable_transparent_huge_pages(true).unwrap();
            let mut node = Node::new();
            let events = node.domain.event_queue().unwrap();
            node.endpoint =
                node.domain.endpoint(EndpointOptions::new(&node.queue).events(&events)).unwrap();
            let listener = node.domain.listen(None, &events).unwrap();
            let clients =
                start(&[], TEST, &format!("{} {}", node.endpoint.address(), listener.address()));
            let usage = || {
                (
                    count("/proc/self/fd"),
                    fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
                    status("VmRSS:"),
                )
            };
            serve_clients(&node, &events, CLIENTS / 10);
            let early = usage();
            serve_clients(&node, &events, CLIENTS - CLIENTS / 10);
            let late = usage();
            // The next client may already have connected when the early figures are taken.
            assert!(
                late.0 <= early.0 && late.1 <= early.1 && late.2 <= early.2 + 128,
                "from {early:?} to {late:?}"
            );
            await_success(clients);
        }
        Some(Some((server, listener))) => (0..CLIENTS).for_each(|_| {
            let node = Node::new();
            let (peer, events) = (
                node.endpoint.peers().insert(&server.parse().unwrap()).unwrap(),
                node.domain.event_queue().unwrap(),
            );
            node.endpoint.recv(Receive::new(vec![0; 3]).from(peer)).unwrap();
            node.endpoint
                .send(Message::new(node.domain.alloc(20_000).unwrap()).to(peer).silent())
                .unwrap();
            assert_eq!(node.next().bytes(), b"bye");
            let options =
                EndpointOptions::new(&node.queue).endpoint_type(EndpointType::Msg).events(&events);
            let connection = node.domain.endpoint(options).unwrap();
            connection.connect(&listener.parse().unwrap(), &[]).unwrap();
            assert!(matches!(
                events.wait(None).unwrap().unwrap().kind,
                EventKind::Connected { .. }
            ));
        }),
    }
}
