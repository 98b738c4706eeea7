//! A server stays bounded, fair and able to recover, whatever its clients do.

use std::sync::Arc;
use std::time::Duration;

use selvedge::{
    Backpressure, Buffer, CompletionQueue, Endpoint, EndpointOptions, Error, Message, Peek, PeerId,
    Receive,
};

use crate::node::{Node, assert_holds, assert_peer_gone, next, pattern, room};
use crate::rig::{Rig, Setup};

cases! {
    clients_that_leave_are_forgotten: RDM, SOURCE, DIRECTED_RECV;
    clients_that_leave_add_nothing_past_the_cap: RDM, TAGGED;
    a_client_that_never_receives_is_bounded_in_bytes: RELIABLE;
    a_stalled_client_holds_up_no_pooled_receive: RDM;
    a_stalled_client_that_fills_the_pool_holds_up_no_whole_message: RDM;
a_backlog_is_fetched_ahead_of_its_receives: RELIABLE, TAGGED;
a_cancelled_pooled_receive_leaves_its_message_in_place: RELIABLE;
    a_full_pool_delays_a_receive: RELIABLE;
}

/// An endpoint in the node's domain, and its id for the node's own.
struct Client {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    server: PeerId,
}

impl Client {
    fn of(node: &Node) -> Self {
        let queue = node.domain.completion_queue(1024).unwrap();
        let endpoint = node.domain.endpoint(EndpointOptions::new(&queue)).unwrap();
        Self { server: endpoint.peers().insert(node.endpoint.address()).unwrap(), endpoint, queue }
    }

    fn send(&self, len: usize, seed: u64) {
        self.endpoint.send(Message::new(pattern(len, seed)).to(self.server).data(seed)).unwrap();
    }
}

fn clients_that_leave_are_forgotten(rig: &Rig) {
    rig.pair(
        |node| {
            for seed in 0..rig.load(80) {
                let client = Client::of(node);
                client.send(8, seed);
                let id =
                    node.endpoint.insert_sender(&node.expect_message(8, seed)).unwrap().unwrap();
                assert_eq!(id.index(), 1, "an earlier client still has its place");
                node.post(room(8).from(id));
                drop(client);
                assert_peer_gone(&node.next());
                node.drive_until(|| node.endpoint.peers().lookup(id).is_err());
                node.post(room(8).from(id));
                node.send(node.message(8, 0).to(id));
                node.sorted(2).iter().for_each(assert_peer_gone);
                assert_eq!(node.endpoint.peers().remove(id), Ok(()));
            }
        },
        |_| {},
    );
}

fn clients_that_leave_add_nothing_past_the_cap(rig: &Rig) {
    const CAP: usize = 4096;
    const EACH: usize = 8;
    rig.pair_with(
        Setup { endpoint: |usual| usual.unexpected_cap(CAP), ..Setup::USUAL },
        |node| {
            let held = || node.endpoint.statistics().unwrap().unexpected_bytes as usize;
            let (mut completed, mut seeds) = (Vec::new(), 0..);
            for _ in 0..12 {
                let client = Client::of(node);
                let sent: Vec<_> =
                    seeds.by_ref().take(EACH).inspect(|seed| client.send(300, *seed)).collect();
                // Behind the others, so they have all come once this has.
                client.endpoint.inject(Message::borrowed(&[]).to(client.server).tag(1)).unwrap();
                node.post(room(0).tag(1));
                node.expect_ok();
                let _ = client.endpoint.close(Duration::from_millis(20));
                completed.extend(
                    sent.into_iter()
                        .take((0..EACH).filter(|_| next(&client.queue).error().is_none()).count()),
                );
            }
            node.drive_until(|| held() <= CAP + 3 * EACH * 512);
            assert!((1..6 * EACH).contains(&completed.len()), "{} were taken", completed.len());
            for seed in completed {
                // A message that was only announced may fail its receive.
                let mut entries = std::iter::repeat_with(|| {
                    node.post(room(300));
                    node.next()
                });
                assert_holds(&entries.find(|entry| entry.error().is_none()).unwrap(), 300, seed);
            }
            // With room again, a message no longer waits for its receive.
            node.drive_until(|| held() <= CAP);
            let client = Client::of(node);
            client.send(300, 0);
            next(&client.queue).into_result().unwrap();
        },
        |_| {},
    );
}

fn a_client_that_never_receives_is_bounded_in_bytes(rig: &Rig) {
    const LIMIT: usize = 1 << 20;
    rig.pair_with(
        Setup { endpoint: |usual| usual.peer_bytes(LIMIT), ..Setup::USUAL },
        |node| {
            let accepted = LIMIT.div_ceil(node.large());
            (0..accepted).for_each(|_| node.send(node.message(node.large(), 0)));
            let refused = node.endpoint.send(node.message(node.large(), 0)).unwrap_err();
            assert_eq!(refused.error, Error::WouldBlock(Backpressure::PeerBytes(LIMIT)));
            node.send_whole(node.message(8, 2));
            node.sync();
            node.expect_successes(accepted);
            // Any one message may be longer.
            node.send_whole(node.message(2 * LIMIT, 1));
        },
        |node| {
            node.sync();
            (0..LIMIT.div_ceil(node.large()))
                .for_each(|_| drop(node.expect_message(node.large(), 0)));
            node.expect_message(8, 2);
            node.expect_message(2 * LIMIT, 1);
        },
    );
}

/// Sends a chain, which moves only while its sender makes calls, and a short message behind it. Then stands still
/// until the other process syncs.
fn stall_in_a_message(node: &mut Node) {
    let bytes = pattern(node.large(), 0);
    let (front, back) = bytes.split_at(bytes.len() / 2);
    node.send(
        Message::new(Buffer::chain([front, back].map(|half| Buffer::from(half.to_vec()))))
            .to(node.peer),
    );
    node.send_whole(node.message(8, 1));
    node.sync();
    node.expect_ok();
}

/// Leaves that process stopped, with both messages announced or here.
fn await_stall(node: &mut Node) {
    node.partner.await_driving(&node.domain);
    node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
    node.partner.stop();
}

fn a_stalled_client_holds_up_no_pooled_receive(rig: &Rig) {
    rig.pair(
        |node| {
            await_stall(node);
            let (other, len) = (Client::of(node), node.large());
            for (seed, len) in [(2, 8), (3, len), (4, 8)] {
                node.post(Receive::pooled(len.max(100)));
                other.send(len, seed);
                assert_holds(&node.next(), len, seed);
            }
            node.partner.resume();
            node.sync();
            (0..2).for_each(|_| node.post(Receive::pooled(len)));
            assert_holds(&node.next(), len, 0);
            assert_holds(&node.next(), 8, 1);
        },
        stall_in_a_message,
    );
}

fn a_stalled_client_that_fills_the_pool_holds_up_no_whole_message(rig: &Rig) {
    const CAP: usize = 4 << 20;
    rig.pair_with(
        Setup { domain: |usual| usual.pool_cap(CAP), ..Setup::USUAL },
        |node| {
            await_stall(node);
            let (len, [starved, other]) = (node.large(), [0; 2].map(|_| Client::of(node)));
            let post = || node.post(Receive::pooled(len));
            post();
            // With the stalled message, this leaves no room at all.
            let domain = &node.domain;
            let held: Vec<_> = [len, 4096, 64]
                .into_iter()
                .flat_map(|len| std::iter::from_fn(move || domain.alloc(len).ok()))
                .collect();
            starved.send(len, 2);
            node.expect_nothing();
            other.send(8, 3);
            assert_holds(&node.next(), 8, 3);
            post();
            drop(held);
            assert_holds(&node.next(), len, 2);
            node.partner.resume();
            node.sync();
            node.expect_message(len, 0);
        },
        stall_in_a_message,
    );
}

fn a_backlog_is_fetched_ahead_of_its_receives(rig: &Rig) {
    const COUNT: u64 = 100;
    let announced = |node: &Node| node.endpoint.peek(Peek::new().tag(2)).unwrap().is_some();
    rig.pair_with(
        Setup { endpoint: |usual| usual.unexpected_cap(0), ..Setup::USUAL },
        |node| {
            node.drive_until(|| announced(node));
            node.expect_message(8, 0);
            // The sender's answers to this come behind all the payloads that it was asked for.
            node.post(room(8).tag(2));
            node.expect_ok();
            node.partner.stop();
            (1..COUNT).for_each(|seed| drop(node.expect_message(8, seed)));
            node.partner.resume();
        },
        |node| {
            // These use up all the credit that a provider is likely to give.
            (0..(1 << 20) / 256).for_each(|_| node.send(node.message(64, 0).tag(1).unreported()));
            (0..COUNT).for_each(|seed| node.send(node.message(8, seed)));
            node.send(node.message(8, 0).tag(2));
            node.expect_successes(COUNT as usize + 1);
            let _ = node.endpoint.close(Duration::ZERO);
        },
    );
}

fn a_cancelled_pooled_receive_leaves_its_message_in_place(rig: &Rig) {
    rig.pair(
        |node| {
            await_stall(node);
            (0..2).for_each(|context| node.post(Receive::pooled(node.large()).context(context)));
            node.expect_nothing();
            assert_eq!([1, 0].map(|context| node.endpoint.cancel(context)), [Ok(true), Ok(true)]);
            assert!(node.sorted(2).iter().all(|entry| entry.error() == Some(&Error::Cancelled)));
            node.partner.resume();
            node.sync();
            node.expect_message(node.large(), 0);
            node.expect_message(8, 1);
        },
        stall_in_a_message,
    );
}

fn a_full_pool_delays_a_receive(rig: &Rig) {
    const CAP: usize = 4 << 20;
    rig.pair_with(
        Setup { domain: |usual| usual.pool_cap(CAP), ..Setup::USUAL },
        |node| {
            let held = node.domain.alloc(CAP).unwrap();
            (0..3).for_each(|_| node.post(Receive::pooled(CAP)));
            node.sync();
            node.expect_nothing();
            drop(held);
            for (seed, len) in [(0, 8), (1, node.large()), (2, 8)] {
                assert_holds(&node.next(), len, seed);
            }
        },
        |node| {
            for (seed, len) in [(0, 8), (1, node.large()), (2, 8)] {
                node.send(node.message(len, seed));
            }
            node.expect_successes(2);
            node.sync();
            node.expect_ok();
        },
    );
}
