//! RMA and atomics while the other side computes, or is stopped.

use selvedge::{
    Access, AccessFault, Atomic, AtomicOp, Buffer, Error, KeyChoice, Memory, RegionOptions, Remote,
    Rma,
};

use crate::node::{Node, assert_holds, contents, pattern};
use crate::rig::Rig;

cases! {
    a_computing_target_is_served: RELIABLE, RMA, ATOMIC;
    a_stopped_target_is_served_where_the_path_needs_none: RELIABLE, RMA, ATOMIC;
    a_stopped_initiator_touches_no_deregistered_memory: RELIABLE, RMA;
    atomics_that_need_no_post_end_with_their_target: RELIABLE, ATOMIC;
    atomics_of_peers_and_of_the_owner_lose_no_update: RELIABLE, ATOMIC;
}

/// Memory that local peers can map, and memory that they can't.
fn both_kinds(len: usize) -> [Memory; 2] {
    [Memory::new(len).unwrap(), Memory::from_buffer(vec![0; len])]
}

fn write_and_read_back(node: &Node, remote: Remote, len: usize, seed: u64) {
    let mut buffer = node.domain.alloc(len).unwrap();
    buffer.copy_from_slice(&pattern(len, seed));
    node.endpoint.write(Rma::new(buffer, remote).to(node.peer)).unwrap();
    node.expect_ok();
    node.endpoint.read(Rma::new(node.domain.alloc(len).unwrap(), remote).to(node.peer)).unwrap();
    assert_holds(&node.next(), len, seed);
}

fn post_increment(node: &Node, word: Remote) {
    node.endpoint
        .atomic(Atomic::new(AtomicOp::Sum, &[1u64], word).fetch(vec![0; 8]).to(node.peer))
        .unwrap();
}

fn fetched(node: &Node) -> u64 {
    u64::from_ne_bytes(node.expect_ok().bytes().try_into().unwrap())
}

fn a_computing_target_is_served(rig: &Rig) {
    let len = rig.bulk();
    rig.pair(
        |node| {
            let regions = both_kinds(8 + len).map(|memory| node.offer(memory, Access::all()));
            node.partner.sync();
            assert!(regions.iter().all(
                |region| region.load(0) == Ok(1u64) && contents(region)[8..] == pattern(len, 1)
            ));
        },
        |node| {
            for token in [0; 2].map(|_| node.token()) {
                write_and_read_back(node, token.at(8), len, 1);
                post_increment(node, token.at(0));
                assert_eq!(fetched(node), 0);
            }
            node.partner.sync();
        },
    );
}

/// On shm nothing needs the target, and on InfiniBand and RoCE only atomics do. Whatever needs it completes once it goes on.
fn a_stopped_target_is_served_where_the_path_needs_none(rig: &Rig) {
    let len = rig.bulk();
    rig.pair(
        |node| {
            let token = node.token();
            // A path is opened by both sides.
            write_and_read_back(node, token.at(8), len, 1);
            let path = node.endpoint.path(node.peer).ok().flatten();
            let provider = path.as_ref().and_then(|path| path.provider());
            let is_shm = provider == Some("shm");
            node.partner.stop();
            let has_rdma = rig.info().provider == "verbs" && rig.info().fabric != "iWARP";
            if is_shm || provider == Some("verbs") && has_rdma {
                [8, len].into_iter().for_each(|len| write_and_read_back(node, token.at(8), len, 2));
            }
            post_increment(node, token.at(0));
            if !is_shm {
                node.expect_nothing();
                node.partner.resume();
            }
            assert_eq!(fetched(node), 0);
            let (endpoint, word) = (&node.endpoint, token.at(0));
            let tried = [
                endpoint.try_atomic(node.peer, word, AtomicOp::Sum, 4u64),
                endpoint.try_compare_atomic(node.peer, word, AtomicOp::SwapIfEq, 1, 5),
                endpoint.try_atomic(node.peer, token.at(token.size()), AtomicOp::Sum, 1),
            ];
            assert!(tried == [Some(1), Some(5), None] || tried == [None; 3], "{tried:?}");
            node.partner.resume();
            node.sync();
        },
        |node| {
            let region = node.offer(Memory::new(8 + len).unwrap(), Access::all());
            node.sync();
            assert_eq!(region.load(0), Ok(1u64));
        },
    );
}

/// It writes without a pause, so it is mostly stopped in the middle of a copy.
fn a_stopped_initiator_touches_no_deregistered_memory(rig: &Rig) {
    let (len, rounds) = (rig.bulk() / 4, rig.load(4));
    rig.pair(
        |node| {
            for memory in (0..rounds).flat_map(|_| both_kinds(len)) {
                let region = node.offer(memory, Access::WRITE);
                node.drive_until(|| region.load(len - 1) == Ok(0xffu8));
                node.partner.stop();
                let memory = region.deregister();
                memory.copy_in(0, &pattern(len, 2)).unwrap();
                node.partner.resume();
                node.sync();
                assert!(
                    contents(&memory) == pattern(len, 2),
                    "memory changed after deregistration"
                );
            }
        },
        |node| {
            for _ in 0..2 * rounds {
                let (remote, mut buffer) = (node.token().at(0), Buffer::from(vec![0xff; len]));
                let error = loop {
                    node.endpoint.write(Rma::new(buffer, remote).to(node.peer)).unwrap();
                    match node.next().into_result() {
                        Ok(mut entry) => buffer = entry.take_buffer().unwrap(),
                        Err(failure) => break failure.error,
                    }
                };
                assert_eq!(error, Error::Access(AccessFault::Key));
                node.sync();
            }
        },
    );
}

/// The same word is reached through a region that peers may map, through one that they may not, and by its owner.
fn atomics_of_peers_and_of_the_owner_lose_no_update(rig: &Rig) {
    let rounds: u64 = rig.load(2000);
    rig.pair(
        |node| {
            let memory = Memory::new(8).unwrap();
            let _plain = node.offer(memory.clone(), Access::all());
            let options = RegionOptions::new(Access::all()).key(KeyChoice::Given(7));
            let (counted, counter) = (
                node.domain.register_with(memory.clone(), options).unwrap(),
                node.domain.counter().unwrap(),
            );
            node.domain.count_writes(&counted, &counter).unwrap();
            node.partner.tell(&counted.token().to_bytes());
            let mut own = 0;
            while counter.value().unwrap() < rounds {
                memory.atomic(0, AtomicOp::Sum, 1u64).unwrap();
                own += 1;
                std::thread::yield_now();
            }
            node.sync();
            assert_eq!(memory.load(0), Ok(own + 2 * rounds));
        },
        |node| {
            let tokens = [0; 2].map(|_| node.token());
            for token in (0..rounds).flat_map(|_| tokens) {
                post_increment(node, token.at(0));
                fetched(node);
            }
            node.sync();
        },
    );
}

/// As one does that spins on a lock which the target held.
fn atomics_that_need_no_post_end_with_their_target(rig: &Rig) {
    rig.pair(
        |node| {
            let word = node.token().at(0);
            post_increment(node, word);
            fetched(node);
            node.partner.kill();
            while node.endpoint.try_atomic(node.peer, word, AtomicOp::Sum, 1u64).is_some() {}
        },
        |node| {
            let _region = node.offer(Memory::new(8).unwrap(), Access::all());
            node.sync();
        },
    );
}
