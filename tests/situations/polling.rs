//! What a program that only polls must still notice, and in which order.
#![allow(unsafe_code)]

use std::fs;
use std::time::Duration;

use selvedge::{Completion, EndpointOptions, Error, Message, PeerId, Provider, Receive, Shm};

use crate::common::WATCHDOG;
use crate::process::{Node, Trial, alone, on_each_provider};

on_each_provider!(an_idle_links_last_message_comes_before_a_new_links_first: shm "shm", scif "scif");

fn spin(node: &Node) -> Completion {
    loop {
        if let Some(entry) = node.read().pop() {
            return entry;
        }
    }
}

fn pass(from: &Node, peer: PeerId, to: &Node) {
    to.endpoint.recv(Receive::new(vec![0])).unwrap();
    from.endpoint.inject(Message::borrowed(&[7]).to(peer)).unwrap();
    assert_eq!(spin(to).bytes(), [7]);
}

fn aio_rings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().matches("/[aio]").count()
}

/// Ends the process if this thread makes one of these system calls from now on.
fn forbid(calls: &[libc::c_long]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let forbid = |&call| {
        [step(BPF_JMP | BPF_JEQ, call as u32, 1), step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0)]
    };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    steps.extend(calls.iter().flat_map(forbid));
    steps.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` describes `steps`, which the kernel copies.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}

#[test]
fn a_long_spin_makes_no_system_call_and_still_meets_and_loses_peers() {
    alone("polling::a_long_spin_makes_no_system_call_and_still_meets_and_loses_peers", || {
        let [server, client] = [0; 2].map(|_| Node::new());
        let (itself, to_client) = (server.know(&server), server.know(&client));
        pass(&client, client.know(&server), &server);
        while aio_rings() == 0 {
            pass(&server, itself, &server);
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                forbid(&[libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2, libc::SYS_io_submit]);
                for _ in 0..100 {
                    pass(&server, itself, &server);
                    (0..5000).for_each(|_| assert!(server.read().is_empty()));
                }
            });
        });

        let newcomer = Node::new();
        pass(&newcomer, newcomer.know(&server), &server);
        server.endpoint.recv(Receive::new(vec![0]).from(to_client)).unwrap();
        drop(client);
        assert!(matches!(spin(&server).error(), Some(Error::PeerGone { .. })));
        drop(server);
        assert_eq!(aio_rings(), 0);
    });
}

#[test]
fn a_spin_with_aio_turned_off_lives_under_a_filter_that_forbids_it() {
    alone("polling::a_spin_with_aio_turned_off_lives_under_a_filter_that_forbids_it", || {
        let provider = Shm::new().aio(false);
        let domain = provider.open(&provider.offers().unwrap()[0], &Default::default()).unwrap();
        let queue = domain.completion_queue(1).unwrap();
        std::thread::scope(|scope| {
            let spinner = scope.spawn(|| {
                forbid(&[libc::SYS_io_setup]);
                while queue.read(&mut Vec::new(), 1).unwrap() == 0 {}
            });
            // By then a domain that may use AIO has done so twice over.
            for node in [0; 2].map(|_| Node::new()) {
                let before = aio_rings();
                while aio_rings() == before {
                    assert!(node.read().is_empty() && !spinner.is_finished());
                }
            }
            queue.push(0).unwrap();
        });
    });
}

fn an_idle_links_last_message_comes_before_a_new_links_first(trial: Trial) {
    let server = trial.node();
    let clients: Vec<_> = (0..8).map(|_| trial.node().driven()).collect();
    let peers: Vec<_> = clients.iter().map(|client| client.know(&server)).collect();
    clients.iter().zip(&peers).for_each(|(client, peer)| pass(client, *peer, &server));
    for (mut client, peer) in clients.into_iter().zip(peers) {
        // Waits that give up leave the quiet links unpolled.
        (0..3).for_each(|_| assert!(server.queue.next(Some(Duration::ZERO)).unwrap().is_none()));
        // This one's call is heard first, and the new link is accepted along with it.
        let bystander = trial.node().driven();
        bystander
            .endpoint
            .inject(Message::borrowed(&[]).to(bystander.know(&server)).tag(1))
            .unwrap();

        client.endpoint.inject(Message::borrowed(&[1]).to(peer)).unwrap();
        client.endpoint.abandon(WATCHDOG).unwrap();
        let options =
            EndpointOptions::new(&client.queue).address(client.endpoint.address().clone());
        client.endpoint = client.domain.endpoint(options).unwrap();
        client.endpoint.inject(Message::borrowed(&[2]).to(client.know(&server))).unwrap();
        (0..2).for_each(|_| server.endpoint.recv(Receive::new(vec![0])).unwrap());
        assert_eq!([0; 2].map(|_| server.next().bytes()[0]), [1, 2]);
        server.endpoint.recv(Receive::pooled(0).tag(1)).unwrap();
        server.next();
    }
}
