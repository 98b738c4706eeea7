//! What is sent arrives, from every kind of buffer and in every way of sending.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use selvedge::{
    Buffer, CompletionKind, CompletionLevel, EndpointOptions, Error, Message, Peek, Receive,
    SharedBuffer,
};

use crate::node::{Node, assert_holds, next, pattern, room};
use crate::rig::Rig;

cases! {
    every_size_arrives_from_the_heap: ALL;
    every_size_arrives_from_the_pool: ALL;
    every_size_arrives_before_its_receive: ALL;
    inject_copies_and_has_a_limit: ALL;
    entries_describe_their_operations: ALL, TAGGED, REMOTE_CQ_DATA;
    mixed_sizes_match_in_the_order_sent: RELIABLE;
    truncation_names_both_lengths: ALL;
    chains_gather_and_scatter: ALL;
    one_buffer_serves_many_sends: ALL;
    raw_buffers_may_overlap: ALL;
    batches_and_hints_hold_nothing_back: ALL;
    silent_posts_complete_only_on_failure: ALL;
    completion_levels_mean_what_they_say: RELIABLE;
    a_match_completes_only_once_it_is_received: RELIABLE;
    either_queue_drives_both_directions: RELIABLE;
    statistics_count_the_traffic: ALL;
    an_oversized_datagram_is_refused: DATAGRAM;
}

fn sweep(rig: &Rig, buffer: fn(&Node, usize) -> Buffer, receive_first: bool) {
    rig.pair(
        |node| {
            for (seed, len) in (0..).zip(node.sizes()) {
                node.sync();
                if !receive_first {
                    node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
                }
                node.post(Receive::new(buffer(node, len)));
                if receive_first {
                    node.sync();
                }
                assert_holds(&node.next(), len, seed);
            }
            node.expect_nothing();
        },
        |node| {
            for (seed, len) in (0..).zip(node.sizes()) {
                (0..=u8::from(receive_first)).for_each(|_| node.sync());
                let mut payload = buffer(node, len);
                payload.copy_from_slice(&pattern(len, seed));
                node.send(Message::new(payload).to(node.peer));
                assert_holds(&node.next(), len, seed);
            }
            node.expect_nothing();
        },
    );
}

fn every_size_arrives_from_the_heap(rig: &Rig) {
    sweep(rig, |_, len| Buffer::zeroed(len), true);
}

fn every_size_arrives_from_the_pool(rig: &Rig) {
    sweep(rig, |node, len| node.domain.alloc(len).unwrap(), true);
}

fn every_size_arrives_before_its_receive(rig: &Rig) {
    sweep(rig, |_, len| Buffer::zeroed(len), false);
}

fn inject_copies_and_has_a_limit(rig: &Rig) {
    let limit = rig.info().limits.max_inject;
    rig.pair(
        |node| [0, 1, limit].into_iter().for_each(|len| drop(node.expect_message(len, 3))),
        |node| {
            let refused =
                node.endpoint.inject(Message::borrowed(&vec![0; limit + 1]).to(node.peer));
            assert!(matches!(refused, Err(Error::TooLarge { limit: named, .. }) if named == limit));
            [0, 1, limit].into_iter().for_each(|len| node.inject(len, 3));
            node.expect_nothing();
        },
    );
}

fn entries_describe_their_operations(rig: &Rig) {
    let labels = [(None, None), (Some(0), Some(0)), (Some(u64::MAX), None), (None, Some(u64::MAX))];
    let part = |node: &mut Node| {
        for ((tag, data), len) in
            labels.into_iter().flat_map(|label| [5, node.large()].map(|len| (label, len)))
        {
            node.post(room(len + 9).tag(tag).context(u64::MAX));
            let message = node.message(len, 1).tag(tag).data(data);
            let place = message.payload.as_ptr();
            node.send(message);
            let [mut sent, mut received] = <[_; 2]>::try_from(node.sorted(2)).unwrap();
            assert_eq!((sent.kind(), sent.context(), sent.len()), (CompletionKind::Send, 1, len));
            assert_eq!(sent.take_buffer().unwrap().as_ptr(), place, "another buffer came back");
            assert_holds(&received, len, 1);
            assert_eq!((received.kind(), received.context()), (CompletionKind::Recv, u64::MAX));
            assert_eq!((received.tag(), received.data(), received.peer()), (tag, data, node.peer));
            assert!(received.is_last() && received.unknown_sender().is_none());
            assert_eq!(received.take_buffer().unwrap().len(), len + 9, "the buffer lost its range");
        }
    };
    rig.pair(part, part);
}

fn mixed_sizes_match_in_the_order_sent(rig: &Rig) {
    let len = |node: &Node, seed: u64| {
        [0, node.large(), 8, node.limits.max_eager, node.limits.max_eager + 1]
            [seed as usize * 7 % 5]
    };
    rig.pair(
        |node| {
            (0..50).for_each(|seed| node.post(room(node.large()).context(seed)));
            node.sync();
            node.sync();
            (50..100).for_each(|seed| node.post(room(node.large()).context(seed)));
            (0..)
                .zip(node.sorted(100))
                .for_each(|(seed, entry)| assert_holds(&entry, len(node, seed), seed));
        },
        |node| {
            node.sync();
            (0..100).for_each(|seed| node.send(node.message(len(node, seed), seed)));
            node.sync();
            node.expect_successes(100);
        },
    );
}

fn truncation_names_both_lengths(rig: &Rig) {
    let runs = |node: &Node| {
        [(8, 4), (8, 0), (node.large(), 4), (node.large(), 0), (node.large(), node.large() - 1)]
    };
    rig.pair(
        |node| {
            for ((len, room), early) in
                runs(node).into_iter().flat_map(|run| [(run, false), (run, true)])
            {
                if early {
                    node.sync();
                    node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
                }
                let mut buffer = Buffer::from(vec![0xee; room + 16]);
                buffer.select(8..8 + room).unwrap();
                node.post(Receive::new(buffer));
                if !early {
                    node.sync();
                }
                let mut entry = node.next();
                assert_eq!(
                    (entry.error(), entry.len()),
                    (Some(&Error::truncated(len, room)), room)
                );
                let mut buffer = entry.take_buffer().unwrap();
                buffer.select(..).unwrap();
                assert!(*buffer == [&[0xee; 8], &pattern(len, 1)[..room], &[0xee; 8]].concat());
                node.expect_message(16, 2);
            }
        },
        |node| {
            for (len, _) in runs(node).into_iter().flat_map(|run| [run; 2]) {
                node.sync();
                node.send_whole(node.message(len, 1));
                node.send_whole(node.message(16, 2));
            }
        },
    );
}

fn chains_gather_and_scatter(rig: &Rig) {
    rig.pair(
        |node| {
            for len in node.sizes() {
                let lens = [len / 5, 0, len / 2, len - len / 5 - len / 2];
                node.post(Receive::new(Buffer::chain(
                    lens.map(|len| node.domain.alloc(len).unwrap()),
                )));
                let parts = node.expect_ok().take_buffer().unwrap().into_parts();
                assert!(parts.iter().map(Buffer::len).eq(lens));
                assert!(parts.iter().flat_map(|part| part.iter().copied()).eq(pattern(len, 1)));
            }
        },
        |node| {
            for (index, len) in node.sizes().into_iter().enumerate() {
                let bytes = pattern(len, 1);
                let (front, back) = bytes.split_at(len / 3);
                let chain = Buffer::chain([front.into(), Buffer::zeroed(0), back.into()]);
                node.send_whole(
                    Message::new(if index % 2 == 0 { chain } else { bytes.into() }).to(node.peer),
                );
            }
        },
    );
}

fn one_buffer_serves_many_sends(rig: &Rig) {
    rig.pair(
        |node| (0..8).for_each(|_| drop(node.expect_message(node.large(), 4))),
        |node| {
            let mut buffer = node.domain.alloc(node.large() + 3).unwrap();
            buffer[3..].copy_from_slice(&pattern(node.large(), 4));
            let shared = SharedBuffer::new(buffer);
            (0..8).for_each(|_| node.send(Message::new(shared.slice(3..).unwrap()).to(node.peer)));
            let refused = node.endpoint.recv(Receive::new(shared.view())).unwrap_err();
            assert!(matches!(refused.error, Error::Invalid(_)) && refused.buffer.is_some());
            drop(refused);
            node.expect_successes(8);
            assert!(shared.into_inner().is_ok(), "a view was kept after its completion");
        },
    );
}

#[allow(unsafe_code)]
fn raw_buffers_may_overlap(rig: &Rig) {
    let part = |node: &mut Node| {
        let len = node.large();
        // A faulty provider may go on using them after a failure here.
        let (mut outgoing, mut incoming) =
            (ManuallyDrop::new(pattern(len, 5)), ManuallyDrop::new(vec![0; len]));
        let (from, to) = (outgoing.as_mut_ptr(), incoming.as_mut_ptr());
        for _ in 0..4 {
            // SAFETY: both vectors are left alone until all eight entries have been dropped.
            let (from, to) = unsafe { (Buffer::from_raw(from, len), Buffer::from_raw(to, len)) };
            node.post(Receive::new(to));
            node.send(Message::new(from).to(node.peer));
        }
        node.expect_successes(8);
        assert!(ManuallyDrop::into_inner(incoming) == ManuallyDrop::into_inner(outgoing));
    };
    rig.pair(part, part);
}

fn batches_and_hints_hold_nothing_back(rig: &Rig) {
    rig.pair(
        |node| {
            let mut receives: VecDeque<_> = (0..42).map(|seed| room(8).context(seed)).collect();
            node.endpoint.recv_batch(&mut receives).unwrap();
            assert!(receives.is_empty());
            node.sync();
            (0..42).for_each(|seed| assert_holds(&node.next(), 8, seed));
            node.inject(0, 0);
        },
        |node| {
            node.sync();
            let mut messages: VecDeque<_> =
                (0..40).map(|seed| node.message(8, seed).more()).collect();
            node.endpoint.send_batch(&mut messages).unwrap();
            assert!(messages.is_empty());
            node.send(node.message(8, 40));
            node.expect_successes(41);
            node.post(room(0));
            // The receiver is asleep by now, and only the wait can flush this.
            node.expect_nothing();
            node.send(node.message(8, 41).more().silent());
            node.expect_ok();
        },
    );
}

fn silent_posts_complete_only_on_failure(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(node.large()).silent().context(1));
            node.post(room(4).silent().context(2));
            let failed = node.next();
            assert!(failed.context() == 2 && failed.error().is_some());
            node.drive_until(|| node.endpoint.statistics().unwrap().messages_received == 2);
            node.expect_nothing();
            node.sync();
        },
        |node| {
            node.send(node.message(node.large(), 1).silent());
            node.send(node.message(8, 2).silent());
            node.sync();
            node.expect_nothing();
        },
    );
}

fn completion_levels_mean_what_they_say(rig: &Rig) {
    rig.pair(
        |node| {
            node.send_whole(node.message(8, 0).level(CompletionLevel::Delivery));
            node.partner.stop();
            node.send_whole(node.message(8, 1).level(CompletionLevel::Inject));
            node.send(node.message(8, 2).level(CompletionLevel::Delivery));
            node.expect_nothing();
            node.partner.resume();
            assert_eq!(node.expect_ok().context(), 2);
            node.sync();
        },
        |node| {
            node.sync();
            (0..3).for_each(|seed| drop(node.expect_message(8, seed)));
        },
    );
}

fn a_match_completes_only_once_it_is_received(rig: &Rig) {
    rig.pair(
        |node| {
            for len in [0, 8, node.large()] {
                node.send(node.message(len, 0).level(CompletionLevel::Match));
                node.send(node.message(8, 1).level(CompletionLevel::Delivery));
                assert_eq!(node.expect_ok().context(), 1);
                node.expect_nothing();
                node.sync();
                assert_eq!(node.expect_ok().context(), 0);
            }
        },
        |node| {
            for len in [0, 8, node.large()] {
                node.sync();
                node.expect_message(len, 0);
                node.expect_message(8, 1);
            }
        },
    );
}

fn either_queue_drives_both_directions(rig: &Rig) {
    let part = |node: &mut Node, sends_first: bool| {
        let (sends, receives) = (node.queue.clone(), node.domain.completion_queue(8).unwrap());
        let (endpoint, peer) = node.another(EndpointOptions::new(&sends).recv_queue(&receives));
        endpoint.recv(room(node.large())).unwrap();
        endpoint.send(node.message(node.large(), 1).to(peer)).unwrap();
        let mut order = [(&sends, CompletionKind::Send), (&receives, CompletionKind::Recv)];
        order.rotate_left(usize::from(!sends_first));
        for (queue, kind) in order {
            let entry = next(queue);
            assert_eq!(entry.kind(), kind);
            assert_holds(&entry, node.large(), 1);
        }
    };
    // Both sides wait on the same direction, so neither finishes unless that drives the other.
    let both_ways =
        |node: &mut Node| [true, false].into_iter().for_each(|sends_first| part(node, sends_first));
    rig.pair(both_ways, both_ways);
}

fn statistics_count_the_traffic(rig: &Rig) {
    rig.pair(
        |node| {
            node.drive_until(|| node.endpoint.statistics().unwrap().unexpected_bytes >= 100);
            node.expect_message(100, 0);
            node.expect_message(node.large(), 1);
            let counts = node.endpoint.statistics().unwrap();
            assert_eq!(
                (counts.messages_received, counts.bytes_received),
                (2, 100 + node.large() as u64)
            );
            assert_eq!((counts.messages_sent, counts.unexpected_bytes, counts.drops), (0, 0, 0));
        },
        |node| {
            node.inject(100, 0);
            node.send_whole(node.message(node.large(), 1));
            let counts = node.endpoint.statistics().unwrap();
            assert_eq!((counts.messages_sent, counts.bytes_sent), (2, 100 + node.large() as u64));
        },
    );
}

fn an_oversized_datagram_is_refused(rig: &Rig) {
    rig.pair(
        |node| {
            let refused =
                node.endpoint.send(node.message(node.limits.max_message + 1, 0)).unwrap_err();
            assert!(matches!(refused.error, Error::TooLarge { .. }) && refused.buffer.is_some());
            node.expect_nothing();
        },
        |_| {},
    );
}
