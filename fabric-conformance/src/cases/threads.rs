//! Many endpoints on one queue, many threads on one endpoint, many readers of one queue.

use std::thread;

use selvedge::{CompletionKind, EndpointOptions};

use crate::node::{Node, assert_holds, next, room};
use crate::rig::{Rig, Setup};
use crate::watcher::{Trigger, Watcher};

cases! {
    many_endpoints_share_a_queue: ALL;
    many_threads_post_and_read: RELIABLE, TAGGED;
    waiters_on_different_queues_all_wake: RELIABLE;
}

fn many_endpoints_share_a_queue(rig: &Rig) {
    let part = |node: &mut Node| {
        let endpoints: Vec<_> =
            (0..12).map(|_| node.another(EndpointOptions::new(&node.queue))).collect();
        for (seed, (endpoint, peer)) in (0..).zip(&endpoints) {
            endpoint.recv(room(100).context(seed)).unwrap();
            endpoint.send(node.message(100, seed).to(*peer)).unwrap();
        }
        (0..).zip(node.sorted(24)).for_each(|(index, entry)| assert_holds(&entry, 100, index / 2));
        node.sync();
    };
    rig.pair(part, part);
}

fn many_threads_post_and_read(rig: &Rig) {
    const THREADS: u64 = 4;
    let each: u64 = rig.load(1500);
    let part = |node: &mut Node| {
        let node = &*node;
        let len = |seed: u64| if seed.is_multiple_of(100) { node.large() } else { 40 };
        let (sender, seen) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            for number in 0..THREADS {
                scope.spawn(move || {
                    for seed in number * each..(number + 1) * each {
                        node.post(room(len(seed)).tag(number).context(seed));
                        node.send(node.message(len(seed), seed).tag(number));
                    }
                });
                let sender = sender.clone();
                scope.spawn(move || {
                    let watcher =
                        (number % 2 == 0).then(|| Watcher::new(&*node.queue, Trigger::Level));
                    loop {
                        let mut entries = Vec::new();
                        match &watcher {
                            Some(watcher) => {
                                watcher.sleep();
                                node.queue.read(&mut entries, 1).unwrap()
                            }
                            None => node.queue.wait(&mut entries, 1, None).unwrap(),
                        };
                        let Some(entry) = entries.pop() else { continue };
                        if entry.kind() == CompletionKind::User {
                            return;
                        }
                        assert_holds(&entry, len(entry.context()), entry.context());
                        sender.send(entry.context()).unwrap();
                    }
                });
            }
            let mut contexts: Vec<_> = seen.iter().take(2 * (THREADS * each) as usize).collect();
            (0..THREADS).for_each(|_| node.queue.push(0).unwrap());
            contexts.sort_unstable();
            assert!(contexts.into_iter().eq((0..2 * THREADS * each).map(|index| index / 2)));
        });
        node.expect_nothing();
    };
    rig.pair(part, part);
}

/// With no fd taken, the waiters must pass the driving of the domain among themselves.
fn waiters_on_different_queues_all_wake(rig: &Rig) {
    let part = |node: &mut Node, serves: bool| {
        let queues = [0; 4].map(|_| node.domain.completion_queue(8).unwrap());
        let endpoints = queues.each_ref().map(|queue| node.another(EndpointOptions::new(queue)));
        thread::scope(|scope| {
            for (rounds, (queue, (endpoint, peer))) in (1..).zip(queues.iter().zip(&endpoints)) {
                let node = &*node;
                scope.spawn(move || {
                    for turn in 0..200 * rounds {
                        match (turn % 2 == 0) == serves {
                            true => endpoint.recv(room(8)).unwrap(),
                            false => endpoint.send(node.message(8, turn).to(*peer)).unwrap(),
                        }
                        assert_holds(&next(queue), 8, turn);
                    }
                });
            }
        });
        node.sync();
    };
    rig.pair_with(
        Setup { domain: |usual| usual.spin(std::time::Duration::ZERO), ..Setup::USUAL },
        |node| part(node, true),
        |node| part(node, false),
    );
}
