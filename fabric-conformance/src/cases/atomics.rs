//! Atomics, against results worked out here by plain arithmetic.

use std::fmt::Debug;

use selvedge::AtomicOp::{self, *};
use selvedge::{Access, Atomic, CompletionKind, Element, Error, Remote};
use zerocopy::IntoBytes;

use crate::node::Node;
use crate::rig::Rig;

cases! {
    every_operation_on_every_type: RELIABLE, ATOMIC;
    the_longest_array_and_bad_arguments: RELIABLE, ATOMIC;
    remote_and_local_updates_are_atomic: RELIABLE, ATOMIC;
}

const BEFORE: [i8; 4] = [6, 0, 5, 3];
const OPERANDS: [i8; 4] = [3, 9, 0, 2];
const COMPARE: [i8; 4] = [6, 4, 1, 7];
const AFTER: [(AtomicOp, [i8; 4]); 20] = [
    (Min, [3, 0, 0, 2]),
    (Max, [6, 9, 5, 3]),
    (Sum, [9, 9, 5, 5]),
    (Diff, [3, -9, 5, 1]),
    (Prod, [18, 0, 0, 6]),
    (LogicalOr, [1, 1, 1, 1]),
    (LogicalAnd, [1, 0, 0, 1]),
    (LogicalXor, [0, 1, 1, 0]),
    (BitOr, [7, 9, 5, 3]),
    (BitAnd, [2, 0, 0, 2]),
    (BitXor, [5, 9, 5, 1]),
    (Read, BEFORE),
    (Write, OPERANDS),
    (SwapIfEq, [3, 0, 5, 3]),
    (SwapIfNe, [6, 9, 0, 2]),
    (SwapIfLe, [3, 0, 0, 3]),
    (SwapIfLt, [6, 0, 0, 3]),
    (SwapIfGe, [3, 9, 5, 2]),
    (SwapIfGt, [6, 9, 5, 2]),
    (MaskedSwap, [2, 0, 4, 2]),
];

/// Runs an atomic, and returns what it fetched.
fn run(node: &Node, atomic: Atomic) -> Vec<u8> {
    node.endpoint.atomic(atomic.to(node.peer)).unwrap();
    let entry = node.expect_ok();
    assert_eq!(entry.kind(), CompletionKind::Atomic);
    entry.bytes().to_vec()
}

fn check_type<T: Element + Debug>(node: &Node, remote: Remote, convert: fn(i8) -> T) {
    let [before, operands, compare] = [BEFORE, OPERANDS, COMPARE].map(|values| values.map(convert));
    let result = || vec![0; size_of_val(&before)];
    let current = || run(node, Atomic::new(Read, &before, remote).fetch(result()));
    for ((op, after), fetches) in
        AFTER.into_iter().flat_map(|row| [(row, true), (row, row.0 == Read)])
    {
        let mut atomic = Atomic::new(op, &operands, remote);
        atomic = if op.compares() { atomic.compare(&compare) } else { atomic };
        if !op.applies_to(T::TYPE) {
            assert!(matches!(
                node.endpoint.atomic(atomic.to(node.peer)).unwrap_err().error,
                Error::Invalid(_)
            ));
            continue;
        }
        run(node, Atomic::new(Write, &before, remote));
        let fetched = run(node, if fetches { atomic.fetch(result()) } else { atomic });
        assert_eq!(
            fetched,
            if fetches { T::bytes_of(&before) } else { &[] },
            "{op:?} on {:?}",
            T::TYPE
        );
        assert_eq!(current(), T::bytes_of(&after.map(convert)), "{op:?} on {:?}", T::TYPE);
    }
    // Signed and floating types order -1 below 1; unsigned ones see a large number.
    let (minus_one, one) = (convert(-1), convert(1));
    run(node, Atomic::new(Write, &[one; 4], remote));
    run(node, Atomic::new(Min, &[minus_one; 4], remote));
    assert_eq!(current(), T::bytes_of(&[if minus_one < one { minus_one } else { one }; 4]));
}

/// Runs `part` against a region of the other process.
fn against_region(rig: &Rig, len: usize, part: impl FnOnce(&mut Node, selvedge::Token)) {
    rig.pair(
        |node| {
            let _region = node.expose(len, Access::all());
            node.sync();
        },
        |node| {
            let token = node.token();
            part(node, token);
            node.sync();
        },
    );
}

fn every_operation_on_every_type(rig: &Rig) {
    against_region(rig, 64, |node, token| {
        macro_rules! check {
            ($($number:ty)*) => { $(check_type(node, token.at(8), |value| value as $number);)* };
        }
        check!(i8 u8 i16 u16 i32 u32 i64 u64 f32 f64);
    });
}

fn the_longest_array_and_bad_arguments(rig: &Rig) {
    let count = rig.info().limits.max_atomic / 8;
    against_region(rig, 8 * count + 8, |node, token| {
        let (zeroes, values, start) =
            (vec![0u64; count], (0..count as u64).collect::<Vec<_>>(), token.at(0));
        run(node, Atomic::new(Write, &zeroes, start));
        run(node, Atomic::new(SwapIfEq, &values, start).compare(&zeroes));
        assert!(
            run(node, Atomic::new(Read, &zeroes, start).fetch(vec![0; 8 * count]))
                == values.as_bytes()
        );
        assert!(run(node, Atomic::new::<u64>(Sum, &[], start).fetch(vec![0; 8])).is_empty());
        for bad in [
            Atomic::new(Sum, &vec![0u64; count + 1], start).fetch(vec![0; 8 * count + 8]),
            Atomic::new(Sum, &[1u64], token.at(4)).fetch(vec![0; 8]),
            Atomic::new(Sum, &[1u64], start).fetch(vec![0; 7]),
            Atomic::new(SwapIfEq, &[1u64], start).fetch(vec![0; 8]),
            Atomic::new(SwapIfEq, &[1u64], start).compare(&[1.0f64]).fetch(vec![0; 8]),
        ] {
            assert!(node.endpoint.atomic(bad.to(node.peer)).unwrap_err().buffer.is_some());
        }
    });
}

fn remote_and_local_updates_are_atomic(rig: &Rig) {
    let count: u64 = rig.load(5000);
    rig.pair(
        |node| {
            let (_fd, region) = (node.queue.wait_fd().unwrap(), node.expose(8, Access::all()));
            region.copy_in(0, &[0; 8]).unwrap();
            node.partner.sync();
            let mut own = 0;
            while region.atomic(0, Sum, 1u64).unwrap() - own < count {
                own += 1;
            }
            node.sync();
            assert_eq!(region.load(0), Ok(count + own + 1));
        },
        |node| {
            let remote = node.token().at(0);
            node.sync();
            (0..count).for_each(|_| {
                node.endpoint.atomic(Atomic::new(Sum, &[1u64], remote).to(node.peer)).unwrap()
            });
            node.expect_successes(count as usize);
            node.sync();
        },
    );
}
