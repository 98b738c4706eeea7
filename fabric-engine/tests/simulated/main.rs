//! The engine on a simulated link, under seeded schedules.

mod forged;
mod forger;
mod link;
mod node;
mod peers;
mod rule;
mod scene;
mod unsteady;

use std::time::Duration;

use link::Network;
use node::{Node, REGION, bytes, run_until};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selvedge_core::*;
use selvedge_engine::FrameHeader;

#[derive(Clone, Debug)]
enum Step {
    Send {
        len: usize,
        tag: u64,
        level: CompletionLevel,
    },
    Recv {
        room: usize,
        tag: u64,
    },
    /// A write, then a fenced read of the same bytes and an atomic.
    Remote {
        len: usize,
    },
    Read,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let len = || prop_oneof![0..8usize, 380..390usize, 0..REGION - 8];
    let level = prop::sample::select(vec![
        CompletionLevel::Inject,
        CompletionLevel::Transmit,
        CompletionLevel::Delivery,
        CompletionLevel::Match,
    ]);
    let step = prop_oneof![
        4 => (len(), 0..3u64, level).prop_map(|(len, tag, level)| Step::Send { len, tag, level }),
        3 => (prop_oneof![len(), Just(REGION)], 0..3u64).prop_map(|(room, tag)| Step::Recv { room, tag }),
        1 => len().prop_map(|len| Step::Remote { len }),
        4 => Just(Step::Read),
    ];
    prop::collection::vec((0..2usize, step), 0..150)
}

/// What each side has asked for, by side and tag.
#[derive(Default)]
struct Ledger {
    sent: [[Vec<Vec<u8>>; 3]; 2],
    posted: [[Vec<(u64, usize)>; 3]; 2],
    read_back: [Vec<(u64, Vec<u8>)>; 2],
}

impl Ledger {
    fn apply(&mut self, nodes: &mut [Node; 2], side: usize, step: Step) {
        let token = nodes[1 - side].region.token();
        let node = &mut nodes[side];
        let seed = node.accepted as usize;
        match step {
            Step::Read => node.read(),
            Step::Send { len, tag, level } => {
                node.send(bytes(len, seed), tag, level);
                self.sent[side][tag as usize].push(bytes(len, seed));
            }
            Step::Recv { room, tag } => {
                self.posted[side][tag as usize].push((node.recv(room, tag), room))
            }
            Step::Remote { len } => {
                let [write, read, add] = [0; 3].map(|_| node.context());
                let peer = node.peer;
                let rma = |buffer, context| {
                    Rma::new(buffer, token.at(8)).to(peer).context(context).fence()
                };
                node.post(write, node.endpoint.write(rma(bytes(len, seed), write)));
                node.post(read, node.endpoint.read(rma(vec![0; len], read)));
                let sum = Atomic::new(AtomicOp::Sum, &[1u64], token.at(0)).fetch(vec![0; 8]);
                node.post(add, node.endpoint.atomic(sum.to(peer).context(add)));
                self.read_back[side].push((read, bytes(len, seed)));
            }
        }
    }

    /// Gives every send a receive, and every receive a send.
    fn balance(&mut self, nodes: &mut [Node; 2]) {
        for (side, tag) in (0..2).flat_map(|side| (0..3).map(move |tag| (side, tag))) {
            while self.sent[side][tag].len() != self.posted[1 - side][tag].len() {
                match self.sent[side][tag].len() > self.posted[1 - side][tag].len() {
                    true => {
                        self.apply(nodes, 1 - side, Step::Recv { room: REGION, tag: tag as u64 })
                    }
                    false => self.apply(
                        nodes,
                        side,
                        Step::Send { len: 1, tag: tag as u64, level: CompletionLevel::Transmit },
                    ),
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn everything_arrives_once_and_in_order(steps in steps()) {
        let (mut nodes, mut ledger) = (Node::pair(&Network::default()), Ledger::default());
        steps.into_iter().for_each(|(side, step)| ledger.apply(&mut nodes, side, step));
        ledger.balance(&mut nodes);
        prop_assert!(run_until(&mut nodes, |nodes| nodes.iter().all(Node::is_done)), "stuck");
        for (side, node) in nodes.iter().enumerate() {
            for (sent, (context, room)) in ledger.sent[1 - side].iter().flatten().zip(ledger.posted[side].iter().flatten()) {
                let (entry, len) = (&node.entries[context], sent.len());
                prop_assert_eq!(entry.error().cloned(), (len > *room).then_some(Error::truncated(len, *room)));
                prop_assert!(entry.bytes() == &sent[..len.min(*room)]);
            }
            prop_assert!(ledger.read_back[side].iter().all(|(context, written)| node.entries[context].bytes() == written));
            prop_assert!(node.entries.values().all(|entry| entry.kind() == CompletionKind::Recv || entry.error().is_none()));
            prop_assert!(node.unasked.is_empty());
            prop_assert_eq!(node.region.load(0), Ok(ledger.read_back[1 - side].len() as u64));
            prop_assert_eq!(node.endpoint.statistics().unwrap().unexpected_bytes, 0);
        }
    }

    #[test]
    fn closing_at_any_point_ends_every_operation_once(steps in steps()) {
        let (mut nodes, mut ledger) = (Node::pair(&Network::default()), Ledger::default());
        steps.into_iter().for_each(|(side, step)| ledger.apply(&mut nodes, side, step));
        let _ = nodes[0].endpoint.close(Duration::ZERO);
        prop_assert!(run_until(&mut nodes, |nodes| nodes.iter().all(Node::is_done)), "stuck");
        for (sent, posted) in ledger.sent[0].iter().zip(&ledger.posted[1]) {
            for (sent, entry) in sent.iter().zip(posted.iter().map(|(context, _)| &nodes[1].entries[context])) {
                prop_assert!(entry.error().is_some() || entry.bytes() == sent, "a gap went unreported");
            }
        }
    }

    #[test]
    fn damaged_frames_never_panic_or_lose_a_buffer(
        steps in steps(),
        damage in prop::collection::vec((0..150usize, any::<usize>(), 0..72usize, any::<u8>()), 1..20),
    ) {
        let network = Network::default();
        let (mut nodes, mut ledger) = (Node::pair(&network), Ledger::default());
        for (number, (side, step)) in steps.into_iter().enumerate() {
            ledger.apply(&mut nodes, side, step);
            for &(_, choice, at, byte) in damage.iter().filter(|(when, ..)| *when == number) {
                network.damage(choice, |(header, payload)| match at.checked_sub(24) {
                    None => header.0[at / 8] ^= u64::from(byte % 16) << (at % 8 * 8),
                    Some(at) if at < payload.len() => payload[at] = byte,
                    Some(_) => payload.truncate(byte.into()),
                });
            }
        }
        (0..50).for_each(|_| nodes.iter_mut().for_each(Node::read));
        for node in &mut nodes {
            let _ = node.endpoint.close(Duration::ZERO);
            let mut entries = Vec::new();
            node.queue.read(&mut entries, usize::MAX).unwrap();
            let contexts = entries.iter().map(Completion::context).chain(node.entries.keys().copied());
            prop_assert_eq!(contexts.filter(|context| *context > 0).count() as u64, node.accepted);
        }
    }
}

#[test]
fn a_send_completes_only_once_the_transport_vouches_for_it() {
    let mut nodes = Node::pair(&Network::default());
    let [early, safe] = [CompletionLevel::Inject, CompletionLevel::Transmit]
        .map(|level| nodes[0].send(vec![1], 0, level));
    (0..10).for_each(|_| nodes[0].read());
    assert!(nodes[0].entries.keys().eq([&early]));
    assert!(run_until(&mut nodes, |nodes| nodes[0].entries.contains_key(&safe)));
}

#[test]
fn another_protocol_version_is_refused_by_name() {
    let network = Network::default();
    let mut nodes = Node::pair(&network);
    let context = nodes[0].recv(1, 0);
    // It may have changed all of its greeting but the kind and the version.
    network.damage(0, |hello| *hello = (FrameHeader([0xff01, 99, u64::MAX]), Vec::new()));
    assert!(run_until(&mut nodes, |nodes| nodes[0].is_done()));
    let error = nodes[0].entries[&context].error().unwrap().to_string();
    assert!(error.contains("protocol version 3, not 99"), "{error}");
}

#[test]
fn a_message_lost_with_its_sender_fails_its_receive_if_a_later_one_arrived() {
    let mut nodes = Node::pair(&Network::default());
    let [_, small, _] =
        [REGION, 1, REGION].map(|len| nodes[0].send(vec![7; len], 0, CompletionLevel::Transmit));
    assert!(run_until(&mut nodes, |nodes| nodes[0].entries.contains_key(&small)));
    (0..10).for_each(|_| nodes.iter_mut().for_each(Node::read));
    assert!(matches!(nodes[0].endpoint.close(Duration::ZERO), Err(Error::TimedOut(_))));
    nodes[1].read();
    let contexts = [0; 2].map(|_| nodes[1].recv(REGION, 0));
    nodes[1].read();
    assert!(matches!(nodes[1].entries[&contexts[0]].error(), Some(Error::PeerGone { .. })));
    assert_eq!(nodes[1].entries[&contexts[1]].bytes(), [7]);
    assert_eq!(nodes[1].endpoint.statistics().unwrap().unexpected_bytes, 0);
}

#[test]
fn the_later_of_two_namesakes_takes_the_address_on_unconfirmed_links() {
    let network = Network::default();
    let (mut nodes, [mut second, _]) = (Node::pair(&network), Node::pair(&network));
    let early = nodes[0].send(vec![1], 1, CompletionLevel::Delivery);
    assert!(run_until(&mut nodes, |nodes| nodes[0].entries.contains_key(&early)));
    nodes[1].send(vec![0], 9, CompletionLevel::Transmit);
    let waiting = nodes[0].recv(1, 0);
    (0..10).for_each(|_| nodes.iter_mut().for_each(Node::read));

    second.peer = second.endpoint.peers().insert(nodes[1].endpoint.address()).ok();
    let answer = second.recv(1, 0);
    network.damage(0, |(_, hello)| *hello.last_mut().unwrap() = b'0');
    (0..10).for_each(|_| nodes[1].read());
    nodes[1].send(vec![2], 0, CompletionLevel::Transmit);
    assert!(run_until(&mut nodes, |nodes| nodes[0].entries.contains_key(&waiting)));
    second.read();
    assert_eq!(second.entries[&answer].bytes(), [2]);
    assert!(nodes[0].entries[&waiting].error().unwrap().to_string().contains("claimed"));
}

#[test]
fn a_message_whose_pulls_fail_midway_arrives_and_spares_its_link() {
    const LEN: usize = 5 << 20;
    for slowly in [false, true] {
        let network = Network::default();
        let mut nodes = Node::pair(&network);
        // The later rounds are races, if pulls are slow.
        for round in 0..4 {
            network.allow_pulls(LEN - (100 << 10), slowly);
            nodes[0].send(bytes(LEN, round), 0, CompletionLevel::Transmit);
            let context = nodes[1].recv(LEN, 0);
            assert!(run_until(&mut nodes, |nodes| nodes.iter().all(Node::is_done)), "stuck");
            assert!(nodes[1].entries[&context].bytes() == bytes(LEN, round));
        }
        assert!(
            nodes
                .iter()
                .flat_map(|node| node.entries.values())
                .all(|entry| entry.error().is_none())
        );
    }
}
