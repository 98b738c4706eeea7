//! Reads and writes of a peer's memory, and the rules that guard it.

use selvedge::{Access, AccessFault, Atomic, AtomicOp, Buffer, CompletionKind, Error, Rma, Token};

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

fn death_fails_remote_accesses(rig: &Rig) {
    let span = rig.bulk() + 16;
    rig.pair(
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
