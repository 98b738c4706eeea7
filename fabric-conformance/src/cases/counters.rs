//! Counters, which keep the readiness contract too.

use selvedge::Counted::*;
use selvedge::{Access, Atomic, AtomicOp, Rma};

use crate::node::{Node, room};
use crate::rig::{Rig, Setup};
use crate::watcher::{QUIET, Watcher};

cases! {
    the_fd_follows_the_threshold_and_errors / triggered: ALL;
    each_class_is_counted_apart: RELIABLE, RMA, ATOMIC;
}

fn the_fd_follows_the_threshold_and_errors(rig: &Rig) {
    rig.pair_with(
        Setup { counted: &[Receives], ..Setup::USUAL },
        |node| {
            let counter = node.counters[0].clone();
            let watcher = Watcher::new(&*counter, rig.trigger());
            counter.set_threshold(Some(2)).unwrap();
            [8, 8, 4].into_iter().for_each(|len| node.post(room(len).silent()));
            node.partner.sync();
            assert_eq!(counter.wait(1, None), Ok(1));
            assert_eq!(counter.wait(2, Some(QUIET)), Ok(1));
            watcher.assert_quiet();
            node.partner.sync();
            watcher.sleep();
            assert_eq!(counter.value(), Ok(2));
            counter.set_threshold(Some(3)).unwrap();
            watcher.assert_quiet();
            node.partner.sync();
            watcher.sleep();
            assert_eq!(counter.wait(3, None), Ok(2), "an error ends a wait");
            assert_eq!((counter.take_errors(), counter.take_errors()), (Ok(1), Ok(0)));
            watcher.assert_quiet();
            counter.add(1).unwrap();
            assert!(watcher.fires_now());
            counter.set(0).unwrap();
            watcher.assert_quiet();
        },
        |node| {
            for seed in 0..3 {
                node.sync();
                node.send_whole(node.message(8, seed));
            }
        },
    );
}

fn each_class_is_counted_apart(rig: &Rig) {
    let await_values = |node: &Node, expected: [u64; 6]| {
        node.counters
            .iter()
            .zip(expected)
            .for_each(|(counter, value)| drop(counter.wait(value, None)));
        node.expect_nothing();
        assert!(node.counters.iter().map(|counter| counter.value().unwrap()).eq(expected));
    };
    rig.pair_with(
        Setup {
            counted: &[Sends, Receives, Reads, Writes, RemoteReads, RemoteWrites],
            ..Setup::USUAL
        },
        |node| {
            (0..2).for_each(|_| node.post(room(node.large()).silent()));
            let _region = node.expose(node.large(), Access::all());
            await_values(node, [0, 2, 0, 0, 3, 4]);
            node.sync();
        },
        |node| {
            let (remote, endpoint) = (node.token().at(0), &node.endpoint);
            let rma = || Rma::new(vec![0; node.large()], remote).to(node.peer).silent();
            let atomic = || Atomic::new(AtomicOp::Sum, &[1u32], remote).to(node.peer).silent();
            node.inject(8, 0);
            node.send(node.message(node.large(), 0).silent());
            (0..2).for_each(|_| endpoint.read(rma()).unwrap());
            (0..3).for_each(|_| endpoint.write(rma()).unwrap());
            [atomic(), atomic().fetch(vec![0; 4])]
                .into_iter()
                .for_each(|atomic| endpoint.atomic(atomic).unwrap());
            await_values(node, [2, 0, 3, 4, 0, 0]);
            node.sync();
        },
    );
}
