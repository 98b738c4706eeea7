//! Well-formed frames with wrong ids, lengths, offsets and credits, or in the wrong state.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use selvedge_core::Error;

use crate::forger::{EDGES, Kind, Lie, MAX_BODY, ONE_CREDIT, SUM_OF_U64, TAG, words};
use crate::link::Frame;
use crate::node::REGION;
use crate::scene::{Act, Face, Scene, Work};

fn act() -> impl Strategy<Value = Act> {
    let len = || prop_oneof![0..17usize, 380..390usize, 0..=REGION];
    let work = || select(&[Work::Eager, Work::Announced, Work::Write, Work::Read, Work::Atomic]);
    prop_oneof![
        6 => (work(), len()).prop_map(|(work, len)| Act::Post(work, len)),
        3 => len().prop_map(Act::Recv),
        2 => any::<u8>().prop_map(Act::Gather),
        1 => (0..2u64).prop_map(Act::Greet),
        8 => (work(), len(), any::<u64>()).prop_map(|(work, len, flags)| Act::Start(work, len, flags)),
        12 => Just(Act::Answer),
        1 => prop_oneof![any::<usize>().prop_map(Act::Echo), Just(Act::HangUp)],
        1 => len().prop_map(Act::Chat),
        12 => Just(Act::Read),
    ]
}

fn lie() -> impl Strategy<Value = Lie> {
    prop_oneof![
        4 => (1..8usize, select(&EDGES)).prop_map(|(word, value)| Lie::Set { word, value }),
        4 => (1..8usize, -9..10i8).prop_map(|(word, amount)| Lie::Add { word, amount }),
        2 => prop_oneof![8..48usize, 0..512usize].prop_map(|bit| Lie::Flip { bit }),
        2 => (0..23u8).prop_map(Lie::Kind),
        2 => prop_oneof![0..50usize, 0..2000usize].prop_map(Lie::Resize),
        2 => select(&[Lie::Omit, Lie::Repeat]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_liar_harms_only_itself(
        face in select(&[Face::Rdm, Face::Rdm, Face::Rdm, Face::Dgram, Face::Connector, Face::Acceptor]),
        (confirms, pullable, pulls_slowly) in (any::<bool>(), select(&[0, 2000, 1 << 20]), any::<bool>()),
        script in prop::collection::vec((act(), prop::option::weighted(0.15, (lie(), 0..16usize))), 0..150),
    ) {
        let mut scene = Scene::new(face, confirms);
        scene.liar.network.allow_pulls(pullable, pulls_slowly);
        if face == Face::Acceptor {
            scene.play(Act::Greet(0), None);
        }
        script.into_iter().for_each(|(act, lie)| scene.play(act, lie));
        scene.conclude();
    }
}

/// The ids of what the victim has under way.
struct Pending {
    send: u64,
    read: u64,
    transfer: u64,
}

/// With a send, a read and a receive of 1000 bytes each under way, the liar sends `forge`'s frames.
#[track_caller]
fn assert_cut_off(violation: &str, forge: impl FnOnce(Pending) -> Vec<Frame>) {
    let mut scene = Scene::new(Face::Rdm, false);
    let opening = [
        Act::Chat(REGION),
        Act::Post(Work::Announced, 1000),
        Act::Post(Work::Read, 1000),
        Act::Recv(1000),
        Act::Start(Work::Announced, 1000, 0),
    ];
    opening.into_iter().chain([Act::Read; 3]).for_each(|act| scene.play(act, None));
    let heard = |kind: Kind| words(scene.heard.iter().find(|frame| kind.is_of(frame)).unwrap());
    let (send, read, transfer) = (heard(Kind::Rts)[3], heard(Kind::Read)[1], heard(Kind::Cts)[2]);
    let (link, _) = scene.liar.links()[0];
    forge(Pending { send, read, transfer }).into_iter().for_each(|it| scene.liar.put(link, it));
    scene.play(Act::Read, None);
    assert!(scene.liar.links().is_empty(), "the link outlived {violation}");
    for context in scene.lent.keys() {
        let error = scene.nodes[0].entries[context].error();
        let expected = format!("it was cut off, having sent {violation}");
        assert!(
            matches!(error, Some(Error::PeerGone { cause, .. }) if **cause == *expected),
            "{error:?}"
        );
    }
    scene.conclude();
}

#[test]
fn each_violation_is_named_by_all_that_waits_on_the_peer() {
    let one = |kind: Kind, words: &[u64], len| vec![kind.frame(0, words, &vec![0; len])];
    let malformed = "a malformed frame";
    assert_cut_off(malformed, |_| one(Kind::Read, &[0, 0, 0, 0], 7));
    assert_cut_off(malformed, |_| one(Kind::Rts, &[0, 0, 0, 1 << 63, 0, 0, 0], 0));
    assert_cut_off(malformed, |ids| one(Kind::Ack, &[ids.send, 4], 0));
    assert_cut_off("a second greeting", |_| one(Kind::Hello, &[1, 0, 0, 0, 0], 0));
    assert_cut_off("an answer to no request", |_| vec![Kind::Accept.frame(0, &[0, 0], &[0; 8]); 2]);
    assert_cut_off("an answer to no request", |_| one(Kind::Reject, &[0, 0], 0));

    let grant = Kind::Credit.frame(ONE_CREDIT, &[0, 0], &[]);
    assert_cut_off("more credit than it was given", |_| vec![grant]);
    let eager = Kind::Eager.frame(TAG, &[1, 0], &[0; MAX_BODY]);
    assert_cut_off("more than its credit", |_| vec![eager; 3]);

    let unknown = "an answer to no operation";
    assert_cut_off(unknown, |ids| one(Kind::Ack, &[ids.send + (1 << 32), 0], 0));
    assert_cut_off(unknown, |_| one(Kind::Reply, &[u64::MAX, 0], 1));
    // The first operation is a send to the friend.
    assert_cut_off(unknown, |_| one(Kind::Cts, &[0, 0, 1], 0));
    assert_cut_off("too short a reply", |ids| one(Kind::Ack, &[ids.read, 0], 0));
    let misfit = "a reply that does not fit its request";
    assert_cut_off(misfit, |ids| one(Kind::Reply, &[ids.read, 1], 1));
    assert_cut_off(misfit, |ids| one(Kind::Reply, &[ids.read, 0], 1001));
    assert_cut_off(misfit, |ids| one(Kind::Reply, &[ids.send, 0], 1));
    let unannounced = "a request for bytes that were not announced";
    assert_cut_off(unannounced, |ids| one(Kind::Cts, &[ids.send, 0, 1001], 0));
    assert_cut_off(unannounced, |ids| one(Kind::Cts, &[ids.read, 0, 1], 0));
    let unasked = "bytes that nobody asked for";
    assert_cut_off(unasked, |ids| one(Kind::Chunk, &[ids.transfer, 1], 1));
    assert_cut_off(unasked, |ids| one(Kind::Chunk, &[ids.transfer, 0], 1001));
    assert_cut_off(unasked, |ids| one(Kind::Chunk, &[ids.transfer ^ 1, 0], 1));

    assert_cut_off("more bytes than its write holds", |_| one(Kind::Write, &[0, 0, 0, 0, 8, 1], 8));
    for (len, body) in [(8, 7), (8, 16), (4, 4), (1 << 40, 8)] {
        let atomic = one(Kind::Atomic, &[0, SUM_OF_U64, 0, 0, len], body);
        assert_cut_off("a malformed atomic", |_| atomic);
    }
}

#[test]
fn the_reason_for_a_refusal_cannot_forge_lines_in_a_log() {
    let mut scene = Scene::new(Face::Rdm, false);
    scene.play(Act::Recv(1), None);
    let (link, _) = scene.liar.links()[0];
    scene.liar.put(link, Kind::TurnAway.frame(0, &[0, 0], b"no\n\x1b[2J\xff"));
    scene.play(Act::Read, None);
    let error = scene.nodes[0].entries[&1].error().unwrap().to_string();
    assert!(error.contains("no\u{fffd}\u{fffd}[2J\u{fffd}"), "{error:?}");
}
