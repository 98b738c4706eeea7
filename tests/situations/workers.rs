//! Several threads in one domain, with a worker each or on one.

use std::thread;
use std::time::Instant;

use selvedge::{Access, EndpointOptions, Memory, Message, Receive, Rma};

use crate::common::WATCHDOG;
use crate::process::{Node, Trial, alone, count, on_each_provider};
use crate::sharing::{beside, share_peers_and_buffers, share_regions};

on_each_provider!(workers_share_peers_and_buffers: shm "shm", scif "scif", tcp "tcp", auto "auto");
on_each_provider!(workers_share_regions: shm "shm", scif "scif", tcp "tcp", auto "auto");
on_each_provider!(strangers_of_two_workers_get_different_ids);

fn workers_share_peers_and_buffers(trial: Trial) {
    share_peers_and_buffers(&trial.node(), [&trial.node().driven(), &trial.node().driven()]);
}

fn workers_share_regions(trial: Trial) {
    share_regions(trial.node(), &trial.node());
}

fn strangers_of_two_workers_get_different_ids(trial: Trial) {
    let first = trial.node();
    let (second, clients) = (beside(&first), [0; 2].map(|_| trial.node().driven()));
    let ids = [(&first, &clients[0]), (&second, &clients[1])].map(|(worker, client)| {
        client.endpoint.inject(Message::borrowed(b"ask").to(client.know(worker))).unwrap();
        [worker, client].iter().for_each(|node| node.endpoint.recv(Receive::pooled(8)).unwrap());
        let id = worker.endpoint.insert_sender(&worker.next()).unwrap();
        worker.endpoint.send(Message::new(b"answer").to(id)).unwrap();
        worker.next().into_result().unwrap();
        assert_eq!(client.next().bytes(), b"answer");
        id
    });
    assert_eq!(ids.map(|id| id.unwrap().index()), [0, 1]);
    drop(second);
    assert_eq!(
        first.know(&trial.node()).index(),
        1,
        "a worker that has ended kept its stranger's index"
    );
}

#[test]
fn a_post_returns_in_the_middle_of_another_threads_long_copy() {
    const LEN: usize = 64 << 20;
    let (owner, node, start) = (Node::new(), Node::new(), Instant::now());
    let (region, peer) = (
        owner.domain.register(Memory::new(LEN).unwrap(), Access::READ).unwrap(),
        node.know(&owner),
    );
    [0, LEN - 1].into_iter().for_each(|at| region.copy_in(at, &[1]).unwrap());
    let gets_in = || {
        let landing = Memory::new(LEN).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                node.endpoint
                    .read(Rma::new(landing.view(..).unwrap(), region.token().at(0)).to(peer))
                    .unwrap();
                node.next().into_result().unwrap();
            });
            while landing.load(0) == Ok(0u8) {
                assert!(start.elapsed() < WATCHDOG);
                thread::yield_now();
            }
            node.endpoint.recv(Receive::pooled(8)).unwrap();
            landing.load(LEN - 1) == Ok(0u8)
        })
    };
    // The first read makes the link, and so goes in frames.
    gets_in();
    while !gets_in() {}
}

#[test]
fn endpoints_of_one_worker_share_their_strangers_ids() {
    let (first, client) = (Node::new(), Node::new());
    let second = beside(&first);
    let other = second
        .domain
        .endpoint(EndpointOptions::new(&second.queue).peers(first.endpoint.peers()))
        .unwrap();
    client.endpoint.inject(Message::borrowed(b"ask").to(client.know(&second))).unwrap();
    second.endpoint.recv(Receive::pooled(8)).unwrap();
    let id = second.endpoint.insert_sender(&second.next()).unwrap().unwrap();
    assert_eq!(other.peers().lookup(id).as_ref(), Ok(client.endpoint.address()));
}

#[test]
fn a_domain_whose_progress_is_stopped_starts_no_thread_in_any_worker() {
    alone("workers::a_domain_whose_progress_is_stopped_starts_no_thread_in_any_worker", || {
        let (node, before) = (Node::new(), count("/proc/self/task"));
        let earlier = node.domain.worker().unwrap();
        node.domain.stop_progress().unwrap();
        let _region = earlier.register(Memory::new(1).unwrap(), Access::READ).unwrap();
        let _later = node.domain.worker().unwrap();
        assert_eq!(count("/proc/self/task"), before);
    });
}
