//! Limits hold, name themselves and lose nothing.

use std::collections::VecDeque;
use std::time::Duration;
use std::{fs, thread};

use selvedge::{Backpressure, Completion, CompletionKind, EndpointOptions, Error, Message, Peek};

use crate::node::{Node, assert_holds, next, room};
use crate::rig::{Rig, Setup};
use crate::watcher::Watcher;

cases! {
    a_full_queue_refuses_posts_and_drops_nothing: ALL;
    waiting_receives_hold_no_room: ALL;
    depths_are_named_and_followed_by_room / triggered: RELIABLE;
    room_entries_leave_room_for_the_retry: RDM;
    a_stalled_peer_does_not_use_up_the_send_depth: RDM;
    late_receives_get_four_times_their_depth_in_order: RELIABLE;
    a_flood_is_bounded_and_a_wanted_message_gets_past: RELIABLE, TAGGED;
    small_sends_complete_without_receives_under_the_cap: RELIABLE;
    a_flood_of_datagrams_is_dropped_whole: DATAGRAM;
    a_send_that_has_not_left_can_be_cancelled: RELIABLE, FENCE;
}

fn a_full_queue_refuses_posts_and_drops_nothing(rig: &Rig) {
    rig.pair_with(
        Setup { queue_size: 8, ..Setup::USUAL },
        |node| {
            let second = node.another(EndpointOptions::new(&node.queue));
            let endpoints = [(node.endpoint.clone(), node.peer), second];
            let mut accepted = Vec::new();
            for (seed, (endpoint, peer)) in (0..1000).zip(endpoints.iter().cycle()) {
                match endpoint.send(node.message(8, seed).to(*peer)) {
                    Ok(()) => accepted.push(seed),
                    Err(refused) => {
                        assert!(refused.error.is_would_block() && refused.buffer.is_some())
                    }
                }
            }
            let sent = || {
                endpoints
                    .iter()
                    .map(|(endpoint, _)| endpoint.statistics().unwrap().messages_sent)
                    .sum::<u64>()
            };
            node.drive_until(|| sent() == accepted.len() as u64);
            let mut batch = VecDeque::from([node.message(8, 0)]);
            assert_eq!(
                node.endpoint.send_batch(&mut batch),
                Err(Error::WouldBlock(Backpressure::QueueSize(8)))
            );
            assert_eq!(batch.len(), 1, "a refused batch lost its message");
            assert!(node.sorted(accepted.len()).iter().map(Completion::context).eq(accepted));
            node.expect_nothing();
            node.sync();
        },
        |node| {
            let _second = node.another(EndpointOptions::new(&node.queue));
            node.sync();
        },
    );
}

fn waiting_receives_hold_no_room(rig: &Rig) {
    rig.pair_with(
        Setup { queue_size: 4, ..Setup::USUAL },
        |node| {
            (0..3000).for_each(|_| node.post(room(8)));
            node.sync();
            node.drive_until(|| node.endpoint.statistics().unwrap().messages_received >= 4);
            (0..50).for_each(|seed| assert_holds(&node.next(), 8, seed));
        },
        |node| {
            node.sync();
            (0..50).for_each(|seed| node.send_whole(node.message(8, seed)));
        },
    );
}

fn depths_are_named_and_followed_by_room(rig: &Rig) {
    let kinds = |entries: Vec<Completion>| {
        entries.iter().filter(|entry| entry.kind() == CompletionKind::Room).count()
    };
    let limited = |node: &Node, depth| {
        let options = EndpointOptions::new(&node.queue).room_entries().recv_depth(1);
        match depth {
            Backpressure::SendDepth(depth) => options.send_depth(depth),
            _ => options.peer_depth(2),
        }
    };
    let depths = [Backpressure::SendDepth(2), Backpressure::PeerDepth(2)];
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            for depth in depths {
                let (endpoint, peer) = node.another(limited(node, depth));
                let send = |node: &Node| {
                    endpoint.send(node.message(node.large(), 0).to(peer)).map_err(Error::from)
                };
                assert_eq!(
                    [0; 4].map(|_| send(node).err()),
                    [None, None, Some(depth), Some(depth)]
                        .map(|limit| limit.map(Error::WouldBlock))
                );
                assert!(endpoint.statistics().unwrap().stalls >= 2);
                watcher.assert_quiet();
                node.partner.sync();
                assert_eq!(kinds(watcher.collect(&*node.queue, 3)), 1);
                endpoint.recv(room(8).context(1)).unwrap();
                assert_eq!(
                    endpoint.recv(room(8)).unwrap_err().error,
                    Error::WouldBlock(Backpressure::RecvDepth(1))
                );
                endpoint.cancel(1).unwrap();
                assert_eq!(kinds(watcher.collect(&*node.queue, 2)), 1);
                watcher.assert_quiet();
                node.partner.sync();
            }
        },
        |node| {
            for _ in depths {
                let (endpoint, _) = node.another(EndpointOptions::new(&node.queue));
                node.sync();
                (0..2).for_each(|_| endpoint.recv(room(node.large())).unwrap());
                node.expect_successes(2);
                node.sync();
            }
        },
    );
}

fn late_receives_get_four_times_their_depth_in_order(rig: &Rig) {
    const DEPTH: u64 = 64;
    rig.pair_with(
        Setup { endpoint: |usual| usual.recv_depth(DEPTH as usize), ..Setup::USUAL },
        |node| {
            node.expect_message(8, 0);
            node.sync();
            node.partner.sync();
            thread::sleep(Duration::from_millis(50));
            for seeds in (0..4).map(|round| round * DEPTH..(round + 1) * DEPTH) {
                seeds.clone().for_each(|_| node.post(room(100)));
                seeds.for_each(|seed| assert_holds(&node.next(), 100, seed));
            }
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            node.partner.sync();
            (0..4 * DEPTH).for_each(|seed| node.send(node.message(100, seed)));
            node.expect_successes(4 * DEPTH as usize);
        },
    );
}

/// The bytes of this process's private memory that are resident.
fn private_memory() -> u64 {
    // Or the kernel may round what is resident up to huge pages, at any moment.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    kib.unwrap().trim().parse::<u64>().unwrap() << 10
}

fn a_flood_is_bounded_and_a_wanted_message_gets_past(rig: &Rig) {
    const COUNT: u64 = 2000;
    let len = rig.info().limits.max_eager.min(4000);
    rig.pair_with(
        Setup {
            endpoint: |usual| usual.unexpected_cap(64 << 10).peer_depth(COUNT as usize),
            ..Setup::USUAL
        },
        |node| {
            node.expect_message(8, 0);
            let before = private_memory();
            node.sync();
            node.post(room(8).tag(1));
            assert_holds(&node.next(), 8, 1);
            node.sync();
            // A receiver that kept every payload would grow by twice this.
            let grown = private_memory().saturating_sub(before);
            assert!(grown < COUNT * 2000, "it grew by {grown} bytes for a cap of 64 KiB");
            let held = node.endpoint.statistics().unwrap().unexpected_bytes;
            assert!(held < (1 << 20) + 256 * COUNT, "{held} bytes are held for a cap of 64 KiB");
            let sent = u64::from_le_bytes(node.partner.hear().try_into().unwrap());
            (0..sent).for_each(|seed| drop(node.expect_message(len, seed)));
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            (0..COUNT - 1).for_each(|seed| node.send(node.message(len, seed).silent()));
            node.send_whole(node.message(8, 1).tag(1));
            let refused = (COUNT - 1..2 * COUNT)
                .find(|seed| node.endpoint.send(node.message(len, *seed).silent()).is_err());
            node.sync();
            node.partner.tell(&refused.expect("the sender was never held back").to_le_bytes());
        },
    );
}

fn small_sends_complete_without_receives_under_the_cap(rig: &Rig) {
    let count: u64 = rig.load(10_000);
    rig.pair(
        |node| {
            node.partner.sync();
            node.sync();
            (0..count).for_each(|seed| drop(node.expect_message(64, seed)));
        },
        |node| {
            (0..count).for_each(|seed| node.send(node.message(64, seed)));
            node.sync();
            node.expect_successes(count as usize);
            node.sync();
        },
    );
}

fn a_flood_of_datagrams_is_dropped_whole(rig: &Rig) {
    rig.pair_with(
        Setup { endpoint: |usual| usual.unexpected_cap(16 << 10), ..Setup::USUAL },
        |node| {
            node.sync();
            node.drive_until(|| node.endpoint.statistics().unwrap().drops > 0);
            assert!(node.endpoint.statistics().unwrap().unexpected_bytes <= 16 << 10);
            assert!(node.endpoint.peek(Peek::new()).unwrap().is_some());
            while node.endpoint.peek(Peek::new()).unwrap().is_some() {
                node.post(room(400));
                let entry = node.next();
                assert_holds(&entry, 400, entry.data().unwrap());
            }
        },
        |node| {
            (0..2000).for_each(|seed| node.send_whole(node.message(400, seed).data(seed)));
            node.sync();
        },
    );
}

fn a_send_that_has_not_left_can_be_cancelled(rig: &Rig) {
    rig.pair(
        |node| {
            node.sync();
            node.expect_message(node.large(), 0);
            node.expect_message(8, 2);
        },
        |node| {
            node.send(node.message(node.large(), 0));
            node.send(node.message(8, 1).fence());
            node.send(node.message(8, 2));
            assert_eq!(node.endpoint.cancel(1), Ok(true));
            let mut cancelled = node.next();
            assert_eq!((cancelled.context(), cancelled.error()), (1, Some(&Error::Cancelled)));
            assert!(cancelled.take_buffer().is_some());
            node.sync();
            node.expect_successes(2);
        },
    );
}

fn room_entries_leave_room_for_the_retry(rig: &Rig) {
    let domain = rig.open();
    let queue = domain.completion_queue(1).unwrap();
    let [sender, first, second] =
        [0; 3].map(|_| domain.endpoint(EndpointOptions::new(&queue).room_entries()).unwrap());
    let send = |peer| sender.inject(Message::borrowed(&[]).to(peer));
    queue.push(0).unwrap();
    for other in [&first, &second] {
        assert!(send(sender.peers().insert(other.address()).ok()).unwrap_err().is_would_block());
    }
    assert_eq!(next(&queue).kind(), CompletionKind::User);
    (0..2).for_each(|_| send(next(&queue).peer()).unwrap());
}

fn a_stalled_peer_does_not_use_up_the_send_depth(rig: &Rig) {
    rig.pair_with(
        Setup { endpoint: |usual| usual.send_depth(2), ..Setup::USUAL },
        |node| {
            (0..2).for_each(|seed| node.send(node.message(node.large(), seed)));
            let own = node.endpoint.peers().insert(node.endpoint.address()).unwrap();
            node.send_whole(node.message(8, 2).to(own));
            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
        },
        |_| {},
    );
}
