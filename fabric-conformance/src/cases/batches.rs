//! Posts in batches, and messages that arrive in runs. Each must fare as it would alone.

use selvedge::{Counted, EndpointOptions, Error, Message, Receive};

use crate::node::{Node, assert_holds, next, parse_address, room};
use crate::rig::{Rig, Setup};
use crate::watcher::Watcher;

cases! {
    odd_posts_in_a_run_fare_as_they_would_alone: RELIABLE, TAGGED;
    a_run_shows_on_the_fd / triggered: RELIABLE;
    a_batch_reaches_each_of_its_peers: RDM;
}

/// Enough rounds that credit has to come back, and a ring to wrap.
const ROUNDS: u64 = 8;
const RUN: u64 = 150;

fn seeds(round: u64) -> impl Iterator<Item = u64> + Clone {
    round * RUN..(round + 1) * RUN
}

/// Mostly short enough for one cache line.
fn len_of(seed: u64) -> usize {
    if seed % 47 == 46 { 100 } else { seed as usize % 33 }
}

fn send_all(node: &Node, messages: impl Iterator<Item = Message>) {
    let mut batch = messages.collect();
    node.endpoint.send_batch(&mut batch).unwrap();
    assert!(batch.is_empty());
}

fn post_all(node: &Node, receives: impl Iterator<Item = Receive>) {
    let mut batch = receives.collect();
    node.endpoint.recv_batch(&mut batch).unwrap();
    assert!(batch.is_empty());
}

fn odd_posts_in_a_run_fare_as_they_would_alone(rig: &Rig) {
    let (is_cut, is_silent) = (|seed| seed % 66 == 20, |seed| seed % 53 == 52);
    // In the last round, two receives have changed places.
    let swapped = |seed: u64| if seed / 2 == (ROUNDS * RUN - 50) / 2 { seed ^ 1 } else { seed };
    let total = |lens: &dyn Fn(u64) -> usize| (0..ROUNDS * RUN).map(lens).sum::<usize>() as u64;
    rig.pair_with(
        Setup { counted: &[Counted::Sends, Counted::Receives], ..Setup::USUAL },
        |node| {
            for round in 0..ROUNDS {
                let receive = |seed| match seed {
                    _ if is_cut(seed) => room(4),
                    _ if seed / 40 % 3 == 2 => Receive::pooled(100),
                    _ => room(100),
                };
                let source = |seed| node.peer.filter(|_| seed / 25 % 2 == 1);
                post_all(
                    node,
                    seeds(round)
                        .map(swapped)
                        .map(|seed| receive(seed).tag(seed).from(source(seed)).context(seed)),
                );
                // This side does not drive until the whole run has been posted.
                (0..2).for_each(|_| node.partner.sync());
                for (entry, seed) in node.sorted(RUN as usize).iter().zip(seeds(round)) {
                    assert_eq!(
                        (entry.context(), entry.tag(), entry.peer()),
                        (seed, Some(seed), node.peer)
                    );
                    assert_eq!(entry.data(), (seed % 5 == 0).then_some(!seed));
                    if is_cut(seed) {
                        assert!(
                            matches!(entry.error(), Some(Error::Truncated { .. })),
                            "{entry:?}"
                        );
                    } else {
                        assert_holds(entry, len_of(seed), seed);
                    }
                }
                node.sync();
            }
            let cut = (0..ROUNDS * RUN).filter(|seed| is_cut(*seed)).count() as u64;
            let (counter, counts) = (&node.counters[1], node.endpoint.statistics().unwrap());
            assert_eq!((counter.value(), counter.take_errors()), (Ok(ROUNDS * RUN - cut), Ok(cut)));
            let placed = total(&|seed| if is_cut(seed) { 4 } else { len_of(seed) });
            assert_eq!((counts.messages_received, counts.bytes_received), (ROUNDS * RUN, placed));
        },
        |node| {
            for round in 0..ROUNDS {
                node.partner.sync();
                let message = |seed| {
                    let message = node
                        .message(len_of(seed), seed)
                        .tag(seed)
                        .data((seed % 5 == 0).then_some(!seed));
                    if is_silent(seed) { message.silent() } else { message }
                };
                send_all(node, seeds(round).map(message));
                node.partner.sync();
                let reported = seeds(round).filter(|seed| !is_silent(*seed));
                for (entry, seed) in node.sorted(reported.clone().count()).iter().zip(reported) {
                    assert_eq!((entry.context(), entry.tag()), (seed, Some(seed)));
                    assert_holds(entry, len_of(seed), seed);
                }
                node.sync();
            }
            assert_eq!(node.counters[0].wait(ROUNDS * RUN, None), Ok(ROUNDS * RUN));
            let counts = node.endpoint.statistics().unwrap();
            assert_eq!((counts.messages_sent, counts.bytes_sent), (ROUNDS * RUN, total(&len_of)));
        },
    );
}

fn a_run_shows_on_the_fd(rig: &Rig) {
    let take_all = |node: &Node, watcher: &Watcher| {
        let entries = watcher.collect(&*node.queue, RUN as usize);
        assert!(entries.iter().all(|entry| entry.error().is_none()) && !watcher.fires_now());
    };
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            for round in 0..3 {
                post_all(node, seeds(round).map(|_| room(8)));
                node.partner.sync();
                take_all(node, &watcher);
            }
        },
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            for round in 0..3 {
                node.partner.sync();
                send_all(node, seeds(round).map(|seed| node.message(8, seed)));
                take_all(node, &watcher);
            }
        },
    );
}

fn a_batch_reaches_each_of_its_peers(rig: &Rig) {
    let is_for_second = |seed: &u64| seed % 7 > 3;
    rig.pair(
        |node| {
            let queue = node.domain.completion_queue(1 << 10).unwrap();
            let second = node.domain.endpoint(EndpointOptions::new(&queue)).unwrap();
            node.partner.tell(second.address().as_str().as_bytes());
            for seed in 0..2 * RUN {
                if is_for_second(&seed) {
                    second.recv(room(8)).unwrap();
                    assert_holds(&next(&queue), 8, seed);
                } else {
                    node.expect_message(8, seed);
                }
            }
            node.sync();
        },
        |node| {
            let second =
                node.endpoint.peers().insert(&parse_address(&node.partner.hear())).unwrap();
            let first = node.peer;
            let peer_of = |seed| if is_for_second(&seed) { Some(second) } else { first };
            // The first round makes the links.
            for round in 0..2 {
                send_all(node, seeds(round).map(|seed| node.message(8, seed).to(peer_of(seed))));
                let entries = node.sorted(RUN as usize);
                assert!(
                    entries
                        .iter()
                        .map(|entry| (entry.error(), entry.peer()))
                        .eq(seeds(round).map(|seed| (None, peer_of(seed))))
                );
            }
            node.sync();
        },
    );
}
