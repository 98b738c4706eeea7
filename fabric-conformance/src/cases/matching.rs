//! Which message meets which receive: tags, masks, peeks, claims and cancelling.

use selvedge::{CompletionKind, Error, Peek};

use crate::node::{Node, assert_holds, room};
use crate::rig::Rig;
use crate::watcher::Watcher;

cases! {
    tags_select_in_any_order: ALL, TAGGED;
    tagged_and_untagged_never_meet: ALL, TAGGED;
    receives_match_in_the_order_posted: RELIABLE, TAGGED;
    a_cancelled_receive_comes_back_once: ALL, TAGGED;
    peek_sees_without_taking: ALL, TAGGED;
    a_claim_is_received_or_discarded: ALL, TAGGED;
    a_standing_peek_wakes_a_sleeper / triggered: ALL, TAGGED;
}

fn await_tag(node: &Node, tag: u64) {
    node.drive_until(|| node.endpoint.peek(Peek::new().tag(tag)).unwrap().is_some());
}

fn tags_select_in_any_order(rig: &Rig) {
    let len = |node: &Node, tag| if tag % 4 == 0 { node.large() } else { 24 };
    rig.pair(
        |node| {
            (0..10).rev().for_each(|tag| node.post(room(node.large()).tag(tag << 40).context(tag)));
            node.sync();
            await_tag(node, 19 << 40);
            (10..20)
                .rev()
                .for_each(|tag| node.post(room(node.large()).tag(tag << 40).context(tag)));
            (0..)
                .zip(node.sorted(20))
                .for_each(|(tag, entry)| assert_holds(&entry, len(node, tag), tag));
        },
        |node| {
            node.sync();
            (0..20).for_each(|tag| node.send(node.message(len(node, tag), tag).tag(tag << 40)));
            node.expect_successes(20);
        },
    );
}

fn tagged_and_untagged_never_meet(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8).ignore(u64::MAX));
            node.sync();
            assert_holds(&node.next(), 8, 1);
            node.expect_message(8, 0);
            await_tag(node, 0);
            node.post(room(8));
            node.expect_nothing();
        },
        |node| {
            node.sync();
            [None, Some(9), Some(0)]
                .into_iter()
                .zip(0..)
                .for_each(|(tag, seed)| node.send_whole(node.message(8, seed).tag(tag)));
        },
    );
}

fn receives_match_in_the_order_posted(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8).tag(0x99).context(9));
            node.post(room(8).tag(0x1f).ignore(0x0f).context(0));
            node.post(room(8).tag(0x12).from(node.peer).context(1));
            node.post(room(8).tag(0x12).context(2));
            node.post(room(8).tag(0x22).ignore(0x0f).context(9));
            node.post(room(8).ignore(u64::MAX).from(node.peer).context(3));
            node.post(room(8).tag(0x12).from(node.peer).context(4));
            node.sync();
            for (seed, entry) in (0..).zip(node.sorted(5)) {
                assert_eq!((entry.context(), entry.tag()), (seed, Some(0x12)));
                assert_holds(&entry, 8, seed);
            }
        },
        |node| {
            node.sync();
            (0..5).for_each(|seed| node.send_whole(node.message(8, seed).tag(0x12)));
        },
    );
}

fn a_cancelled_receive_comes_back_once(rig: &Rig) {
    rig.pair(
        |node| {
            (1..=2).for_each(|context| node.post(room(8).tag(5).context(context)));
            node.endpoint.watch(Peek::new().context(3)).unwrap();
            for (context, kind) in [(1, CompletionKind::Recv), (3, CompletionKind::Peek)] {
                assert_eq!(
                    (node.endpoint.cancel(context), node.endpoint.cancel(context)),
                    (Ok(true), Ok(false))
                );
                let mut entry = node.next();
                assert_eq!(
                    (entry.context(), entry.kind(), entry.error()),
                    (context, kind, Some(&Error::Cancelled))
                );
                assert_eq!(entry.take_buffer().is_some(), kind == CompletionKind::Recv);
            }
            node.sync();
            assert_eq!(node.expect_ok().context(), 2);
            assert_eq!(node.endpoint.cancel(2), Ok(false));
            node.expect_nothing();
        },
        |node| {
            node.sync();
            node.send_whole(node.message(8, 0).tag(5));
        },
    );
}

fn peek_sees_without_taking(rig: &Rig) {
    rig.pair(
        |node| {
            assert!(node.endpoint.peek(Peek::new().ignore(u64::MAX)).unwrap().is_none());
            node.sync();
            await_tag(node, 2);
            for (tag, len) in [(1, 8), (2, node.large())] {
                for _ in 0..2 {
                    let seen = node.endpoint.peek(Peek::new().ignore(u64::MAX)).unwrap().unwrap();
                    assert_eq!(
                        (seen.tag(), seen.len(), seen.peer(), seen.claim()),
                        (Some(tag), len, node.peer, None)
                    );
                }
                node.post(room(len).tag(tag));
                assert_holds(&node.next(), len, tag);
            }
        },
        |node| {
            node.sync();
            node.send_whole(node.message(8, 1).tag(1));
            node.send_whole(node.message(node.large(), 2).tag(2));
        },
    );
}

fn a_claim_is_received_or_discarded(rig: &Rig) {
    rig.pair(
        |node| {
            for len in [8, node.large()] {
                let [kept, unwanted] = [0; 2].map(|_| {
                    await_tag(node, 1);
                    node.endpoint
                        .peek(Peek::new().tag(1).claim())
                        .unwrap()
                        .unwrap()
                        .claim()
                        .unwrap()
                });
                node.post(room(len).tag(1));
                assert_holds(&node.next(), len, 2);
                node.endpoint.discard(unwanted).unwrap();
                node.post(room(len).claimed(kept));
                assert_holds(&node.next(), len, 0);
                assert!(node.endpoint.discard(unwanted).is_err());
                assert!(node.endpoint.recv(room(len).claimed(kept)).unwrap_err().buffer.is_some());
            }
        },
        |node| {
            for len in [8, node.large()] {
                (0..3).for_each(|seed| node.send(node.message(len, seed).tag(1)));
                node.expect_successes(3);
            }
        },
    );
}

fn a_standing_peek_wakes_a_sleeper(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            node.endpoint.watch(Peek::new().tag(2).claim().context(7)).unwrap();
            node.partner.sync();
            watcher.assert_quiet();
            node.partner.sync();
            let seen = watcher.collect(&*node.queue, 1).remove(0);
            assert_eq!(
                (seen.kind(), seen.context(), seen.len()),
                (CompletionKind::Peek, 7, node.large())
            );
            node.post(room(seen.len()).claimed(seen.claim().unwrap()));
            assert_holds(&watcher.collect(&*node.queue, 1)[0], node.large(), 2);
            node.endpoint.watch(Peek::new().tag(1)).unwrap();
            assert_eq!(
                watcher.collect(&*node.queue, 1)[0].len(),
                8,
                "a waiting message was not seen"
            );
        },
        |node| {
            node.send_whole(node.message(8, 1).tag(1));
            node.sync();
            node.sync();
            node.send_whole(node.message(node.large(), 2).tag(2));
        },
    );
}
