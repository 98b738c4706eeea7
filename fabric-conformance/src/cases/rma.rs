//! Reads and writes of a peer's memory, and the rules that guard it.

use selvedge::{
    Access, AccessFault, Atomic, AtomicOp, Buffer, CompletionKind, Counted, Error, Memory, Message,
    Rma, Token,
};

use crate::node::{Node, assert_holds, assert_peer_gone, contents, pattern, room};
use crate::rig::{Rig, Setup, hang};
use crate::watcher::Watcher;

cases! {
    every_size_is_written_and_read_back: RELIABLE, RMA;
    an_empty_region_takes_empty_accesses: RELIABLE, RMA;
    a_write_with_data_wakes_the_target / triggered: RELIABLE, RMA, REMOTE_CQ_DATA;
    writes_with_data_wait_for_room: RELIABLE, RMA, REMOTE_CQ_DATA;
    a_wrong_key_range_or_right_is_named: RELIABLE, RMA, ATOMIC;
    deregistered_memory_is_never_touched: RELIABLE, RMA;
    a_stale_key_costs_no_message_and_no_other_access: RELIABLE, RMA;
    a_fence_waits_for_what_went_before: RELIABLE, RMA, FENCE;
    death_fails_remote_accesses: RELIABLE, RMA;
    a_list_of_ranges_completes_once: RELIABLE, RMA;
    a_list_with_a_closed_region_fails_once: RELIABLE, RMA;
    a_buffer_becomes_a_region_and_a_region_a_buffer: RELIABLE, RMA;
}

fn write(node: &Node, rma: Rma) {
    node.endpoint.write(rma.to(node.peer)).unwrap();
}

fn read(node: &Node, rma: Rma) {
    node.endpoint.read(rma.to(node.peer)).unwrap();
}

fn every_size_is_written_and_read_back(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair(
        |node| {
            let (region, mut expected) = (node.expose(span, Access::all()), pattern(span, 0));
            for (seed, len) in (1..).zip(node.sizes()) {
                node.sync();
                expected[3..3 + len].copy_from_slice(&pattern(len, seed));
                assert!(contents(&region) == expected, "a write of {len} bytes went wrong");
                node.sync();
            }
            node.expect_nothing();
        },
        |node| {
            let remote = node.token().at(3);
            for (seed, len) in (1..).zip(node.sizes()) {
                write(node, Rma::new(pattern(len, seed), remote).context(1));
                let written = node.expect_ok();
                assert_eq!(
                    (written.kind(), written.context(), written.len()),
                    (CompletionKind::Write, 1, len)
                );
                let halves =
                    Buffer::chain([Buffer::zeroed(len / 2), Buffer::zeroed(len - len / 2)]);
                for buffer in [node.domain.alloc(len).unwrap(), halves] {
                    read(node, Rma::new(buffer, remote));
                    let entry = node.next();
                    assert_eq!(entry.kind(), CompletionKind::Read);
                    assert_holds(&entry, len, seed);
                }
                node.sync();
                node.sync();
            }
        },
    );
}

fn an_empty_region_takes_empty_accesses(rig: &Rig) {
    rig.pair(
        |node| {
            let _region = node.expose(0, Access::all());
            node.sync();
        },
        |node| {
            let remote = node.token().at(0);
            write(node, Rma::new(Vec::new(), remote));
            read(node, Rma::new(Vec::new(), remote));
            node.expect_successes(2);
            node.expect_nothing();
            node.sync();
        },
    );
}

fn a_write_with_data_wakes_the_target(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair(
        |node| {
            let (watcher, region) =
                (Watcher::new(&*node.queue, rig.trigger()), node.expose(span, Access::WRITE));
            let entry = watcher.collect(&*node.queue, 1).remove(0);
            assert!(contents(&region) == pattern(span, 1), "the entry came before the bytes");
            assert_eq!(
                (entry.kind(), entry.data(), entry.len(), entry.peer()),
                (CompletionKind::RemoteWrite, Some(9), span, node.peer)
            );
            watcher.assert_quiet();
        },
        |node| {
            let remote = node.token().at(0);
            write(node, Rma::new(pattern(span, 1), remote).data(9));
            node.expect_ok();
        },
    );
}

fn writes_with_data_wait_for_room(rig: &Rig) {
    rig.pair_with(
        Setup { queue_size: 4, ..Setup::USUAL },
        |node| {
            let _region = node.expose(8, Access::WRITE);
            node.sync();
            let mut entries = Vec::new();
            assert!(
                node.queue.wait(&mut entries, 100, None).unwrap() <= 4,
                "the queue grew past its size"
            );
            entries.extend((entries.len()..100).map(|_| node.next()));
            assert!(entries.iter().map(|entry| entry.data().unwrap()).eq(0..100));
        },
        |node| {
            let remote = node.token().at(0);
            (0..100).for_each(|data| write(node, Rma::new(vec![0; 8], remote).data(data).silent()));
            node.expect_nothing();
            node.sync();
        },
    );
}

fn a_wrong_key_range_or_right_is_named(rig: &Rig) {
    const LEN: u64 = 100_000;
    rig.pair(
        |node| {
            let regions = [Access::all(), Access::READ, Access::WRITE]
                .map(|access| node.expose(LEN as usize, access));
            node.sync();
            assert!(
                regions.iter().all(|region| contents(region) == pattern(LEN as usize, 0)),
                "a refused access did harm"
            );
            node.expect_nothing();
        },
        |node| {
            let [both, readable, writable] = [0; 3].map(|_| node.token());
            write(node, Rma::new(pattern(64, 0), both.at(0)));
            node.expect_ok();
            // A forged token passes the initiator's check, so the target's is tested too.
            let forged = |token: Token| {
                Token::new(token.key(), u64::MAX, Access::all()).with_device_key(token.device_key())
            };
            let unknown =
                Token::new(!both.key(), LEN, Access::all()).with_device_key(both.device_key());
            let mut trials = vec![(unknown.at(0), Access::all(), AccessFault::Key)];
            for change in [|token| token, forged] {
                trials.push((change(both).at(LEN / 2 + 8), Access::all(), AccessFault::Range));
                trials.push((change(both).at(u64::MAX - 7), Access::all(), AccessFault::Range));
                trials.push((change(readable).at(0), Access::WRITE, AccessFault::Rights));
                trials.push((change(writable).at(0), Access::READ, AccessFault::Rights));
            }
            for (remote, tried, fault) in trials {
                let rma = || Rma::new(vec![1; LEN as usize / 2], remote);
                for access in tried {
                    if access == Access::WRITE {
                        write(node, rma().data(1))
                    } else {
                        read(node, rma())
                    }
                    let mut entry = node.next();
                    assert_eq!(entry.error(), Some(&Error::Access(fault)));
                    assert!(entry.take_buffer().is_some());
                }
                let remote =
                    if fault == AccessFault::Range { remote.token.at(LEN) } else { remote };
                node.endpoint
                    .atomic(
                        Atomic::new(AtomicOp::Sum, &[1u64], remote).fetch(vec![0; 8]).to(node.peer),
                    )
                    .unwrap();
                assert_eq!(node.next().error(), Some(&Error::Access(fault)));
            }
            read(node, Rma::new(vec![0; 64], both.at(0)));
            assert_holds(&node.next(), 64, 0);
            node.sync();
        },
    );
}

fn deregistered_memory_is_never_touched(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair(
        |node| {
            let region = node.expose(span, Access::all());
            node.drive_until(|| region.load::<u64>(0) == Ok(u64::MAX));
            let memory = region.deregister();
            memory.copy_in(0, &pattern(span, 2)).unwrap();
            node.sync();
            assert!(contents(&memory) == pattern(span, 2), "memory changed after deregistration");
        },
        |node| {
            let remote = node.token().at(0);
            let failed = loop {
                write(node, Rma::new(vec![0xff; span], remote));
                if let Err(refused) = node.next().into_result() {
                    break refused.error;
                }
            };
            assert_eq!(failed, Error::Access(AccessFault::Key));
            read(node, Rma::new(vec![0; 8], remote));
            assert!(node.next().error().is_some());
            node.sync();
        },
    );
}

fn a_fence_waits_for_what_went_before(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair(
        |node| {
            let region = node.expose(span, Access::all());
            node.post(room(8));
            node.expect_ok();
            assert!(contents(&region) == pattern(span, 1), "a fenced send overtook a write");
        },
        |node| {
            let remote = node.token().at(0);
            read(node, Rma::new(vec![0; span], remote).context(0));
            write(node, Rma::new(pattern(span, 1), remote).context(1).fence());
            node.send(node.message(8, 2).fence());
            let entries = [0; 3].map(|_| node.expect_ok());
            assert_eq!(entries.each_ref().map(|entry| entry.context()), [0, 1, 2]);
            assert_holds(&entries[0], span, 0);
        },
    );
}

/// The target counts them, so none can complete without it.
fn death_fails_remote_accesses(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair_with(
        Setup { counted: &[Counted::RemoteReads], ..Setup::USUAL },
        |node| {
            let remote = node.token().at(0);
            node.partner.stop();
            read(node, Rma::new(vec![0; span], remote));
            write(node, Rma::new(vec![0; span], remote).data(1));
            node.partner.kill();
            node.sorted(2).iter().for_each(assert_peer_gone);
        },
        |node| {
            let _region = node.expose(span, Access::all());
            hang();
        },
    );
}

/// On a device, a refused access kills the queue pair that carried it.
fn a_stale_key_costs_no_message_and_no_other_access(rig: &Rig) {
    const LEN: usize = 64 << 10;
    let len = |seed: u64| if seed.is_multiple_of(4) { LEN } else { 100 };
    rig.pair(
        |node| {
            let _live = node.expose(LEN, Access::all());
            drop(node.expose(LEN, Access::all()));
            node.sync();
            (0..40).for_each(|seed| node.post(room(LEN).context(seed)));
            (0..)
                .zip(node.sorted(40))
                .for_each(|(seed, entry)| assert_holds(&entry, len(seed), seed));
            node.post(room(LEN));
            node.sync();
            node.expect_nothing();
            node.sync();
        },
        |node| {
            let [live, stale] = [0; 2].map(|_| node.token().at(0));
            node.sync();
            let rma = |remote, context| {
                Rma::new(node.domain.alloc(LEN).unwrap(), remote).context(context)
            };
            for round in 0..4 {
                if round % 2 == 0 {
                    write(node, rma(stale, 100))
                } else {
                    read(node, rma(stale, 100))
                }
                read(node, rma(live, 101));
                (10 * round..10 * round + 10)
                    .for_each(|seed| node.send(node.message(len(seed), seed)));
                let entries = node.sorted(12);
                assert!(entries[..10].iter().all(|entry| entry.error().is_none()));
                assert_eq!(entries[10].error(), Some(&Error::Access(AccessFault::Key)));
                assert_holds(&entries[11], LEN, 0);
            }
            node.sync();
            node.sync();
        },
    );
}

fn a_list_of_ranges_completes_once(rig: &Rig) {
    const BLOCKS: usize = 300;
    let long = rig.bulk();
    // Backwards through one region, with gaps and with an empty range, and then all of another.
    let places = || (0..BLOCKS).rev().map(|block| (block * 1000, block * 3));
    let total = places().map(|(_, len)| len).sum::<usize>() + long;
    rig.pair(
        |node| {
            let regions = [BLOCKS * 1000, long].map(|len| node.expose(len, Access::all()));
            node.sync();
            let (mut expected, sent, mut taken) = (pattern(BLOCKS * 1000, 0), pattern(total, 1), 0);
            for (at, len) in places() {
                expected[at..][..len].copy_from_slice(&sent[taken..][..len]);
                taken += len;
            }
            assert!(contents(&regions[0]) == expected && contents(&regions[1]) == sent[taken..]);
        },
        |node| {
            let [blocks, whole] = [0; 2].map(|_| node.token());
            let ranges = || {
                places().map(|(at, len)| (blocks.at(at as u64), len)).chain([(whole.at(0), long)])
            };
            write(node, Rma::ranges(pattern(total, 1), ranges()));
            assert_eq!(node.expect_ok().len(), total);
            let halves = Buffer::chain([Buffer::zeroed(777), Buffer::zeroed(total - 777)]);
            for buffer in [node.domain.alloc(total).unwrap(), halves] {
                read(node, Rma::ranges(buffer, ranges()));
                assert_holds(&node.next(), total, 1);
            }
            for wrong in [Rma::ranges(vec![0; total + 1], ranges()), Rma::ranges(Vec::new(), [])] {
                let refused = node.endpoint.read(wrong.to(node.peer)).unwrap_err();
                assert!(matches!(refused.error, Error::Invalid(_)) && refused.buffer.is_some());
            }
            node.expect_nothing();
            node.sync();
        },
    );
}

fn a_list_with_a_closed_region_fails_once(rig: &Rig) {
    const LEN: usize = 100_000;
    rig.pair(
        |node| {
            let _live = node.expose(LEN, Access::all());
            drop(node.expose(LEN, Access::all()));
            node.sync();
            node.sync();
        },
        |node| {
            let [live, closed] = [0; 2].map(|_| (node.token().at(0), LEN));
            node.sync();
            for ranges in [[closed, live, live], [live, closed, live], [live, live, closed]] {
                read(node, Rma::ranges(vec![0; 3 * LEN], ranges));
                write(node, Rma::ranges(pattern(LEN, 0).repeat(3), ranges));
                read(node, Rma::new(vec![0; LEN], live.0).context(1));
                let entries = node.sorted(3);
                assert!(
                    entries[..2]
                        .iter()
                        .all(|entry| entry.error() == Some(&Error::Access(AccessFault::Key)))
                );
                assert_holds(&entries[2], LEN, 0);
            }
            node.expect_nothing();
            node.sync();
        },
    );
}

fn a_buffer_becomes_a_region_and_a_region_a_buffer(rig: &Rig) {
    let len = rig.bulk() + 16;
    rig.pair(
        |node| {
            let mut buffer = node.domain.alloc(len).unwrap();
            buffer.copy_from_slice(&pattern(len, 1));
            let region = node.offer(Memory::from_buffer(buffer), Access::all());
            node.expect_message(64, 1);
            node.expect_message(64, 2);
            node.sync();
            assert!(*region.deregister().into_buffer().unwrap() == *pattern(len, 2));
        },
        |node| {
            let (remote, memory) = (node.token().at(0), Memory::new(len + 5).unwrap());
            read(node, Rma::new(memory.view(5..).unwrap(), remote));
            assert_holds(&node.next(), len, 1);
            assert!(contents(&memory)[5..] == pattern(len, 1));
            // A view that is posted again carries what the memory holds by then.
            node.send(Message::new(memory.view(5..69).unwrap()).to(node.peer));
            let view = node.expect_ok().take_buffer().unwrap();
            assert!(*view == *pattern(64, 1));
            memory.copy_in(5, &pattern(len, 2)).unwrap();
            node.send_whole(Message::new(view).to(node.peer));
            write(node, Rma::new(memory.view(5..).unwrap(), remote));
            node.expect_ok();
            node.sync();
        },
    );
}
