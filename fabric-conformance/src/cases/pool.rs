//! The pool's memory moves between sizes, and goes back to the system.

use selvedge::{Message, Receive};

use crate::node::{Node, assert_holds, pattern};
use crate::rig::{Rig, Setup};

cases! {
    memory_moves_between_sizes: ALL;
    a_message_as_long_as_the_cap_follows_a_small_one: RELIABLE;
    neither_side_keeps_the_memory_of_a_huge_message: RELIABLE;
}

const MIB: usize = 1 << 20;

/// Sends one message of each length, and drops it before it receives the next.
fn pass_one_by_one(rig: &Rig, setup: Setup, lengths: fn(&Node) -> Vec<usize>) {
    rig.pair_with(
        setup,
        |node| {
            for (seed, len) in (0..).zip(lengths(node)) {
                node.post(Receive::pooled(usize::MAX));
                node.sync();
                assert_holds(&node.next(), len, seed);
            }
        },
        |node| {
            for (seed, len) in (0..).zip(lengths(node)) {
                let mut buffer = node.domain.alloc(len).unwrap();
                buffer.copy_from_slice(&pattern(len, seed));
                node.sync();
                node.send_whole(Message::new(buffer).to(node.peer));
            }
        },
    );
}

fn memory_moves_between_sizes(rig: &Rig) {
    let setup = Setup { domain: |usual| usual.pool_cap(MIB), ..Setup::USUAL };
    pass_one_by_one(rig, setup, |node| {
        (6..=20).map(|power| node.limits.max_message.min(1 << power)).collect()
    });
}

fn a_message_as_long_as_the_cap_follows_a_small_one(rig: &Rig) {
    const CAP: usize = 600 << 10;
    let setup = Setup { domain: |usual| usual.pool_cap(CAP), ..Setup::USUAL };
    // Each takes the place of the last, which a peer must not mistake it for.
    pass_one_by_one(rig, setup, |_| [64, CAP].repeat(4));
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn neither_side_keeps_the_memory_of_a_huge_message(rig: &Rig) {
    let len = rig.load(96 * MIB);
    let settles_after = |node: &mut Node, part: &dyn Fn(&Node)| {
        let before = resident_bytes();
        part(node);
        node.sync();
        node.drive_until(|| resident_bytes() < before + len * 3 / 4);
        // An exit would free the memory too.
        node.sync();
    };
    let receive = |node: &Node| {
        node.post(Receive::pooled(len));
        let entry = node.expect_ok();
        assert!(entry.len() == len && entry.bytes().iter().all(|byte| *byte == 7));
    };
    let send = |node: &Node| {
        let mut buffer = node.domain.alloc(len).unwrap();
        buffer.fill(7);
        node.send_whole(Message::new(buffer).to(node.peer));
    };
    rig.pair(|node| settles_after(node, &receive), |node| settles_after(node, &send));
}
