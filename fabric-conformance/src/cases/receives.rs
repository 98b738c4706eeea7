//! Receives that take many messages, or bring no buffer.

use selvedge::{Buffer, Error, Peek, Receive};

use crate::node::{assert_holds, pattern};
use crate::rig::{Rig, Setup};

cases! {
    a_multi_receive_fills_and_marks_the_last: ALL, MULTI_RECV;
    the_last_entry_of_a_multi_receive_comes_last: RELIABLE, MULTI_RECV;
    a_cancelled_multi_receive_ends: ALL, MULTI_RECV;
    a_pooled_receive_fits_any_size_up_to_its_cap: ALL;
    an_exhausted_pool_keeps_the_message: ALL;
}

fn a_multi_receive_fills_and_marks_the_last(rig: &Rig) {
    rig.pair(
        |node| {
            node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
            node.post(Receive::multi(Buffer::zeroed(1000), 150).context(3));
            node.sync();
            let mut entries: Vec<_> = (0..9).map(|_| node.next()).collect();
            for (seed, entry) in (0..).zip(&entries) {
                assert_holds(entry, 100, seed);
                assert_eq!((entry.context(), entry.is_last()), (3, seed == 8));
            }
            let piece = entries[8].take_buffer().unwrap();
            drop(entries);
            assert!(
                piece.into_whole().unwrap()[..900]
                    == *(0..9).flat_map(|seed| pattern(100, seed)).collect::<Vec<_>>()
            );
            node.expect_message(100, 9);
        },
        |node| {
            node.send_whole(node.message(100, 0));
            node.sync();
            (1..10).for_each(|seed| node.send_whole(node.message(100, seed)));
        },
    );
}

fn the_last_entry_of_a_multi_receive_comes_last(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(Receive::multi(Buffer::zeroed(node.large() + 8), 1));
            node.sync();
            let mut entries = [node.next(), node.next()];
            assert_eq!(entries.each_ref().map(|entry| entry.is_last()), [false, true]);
            entries.sort_by_key(|entry| entry.len());
            assert_holds(&entries[0], 8, 1);
            assert_holds(&entries[1], node.large(), 0);
        },
        |node| {
            node.sync();
            [node.message(node.large(), 0), node.message(8, 1)]
                .into_iter()
                .for_each(|message| node.send(message));
            node.expect_successes(2);
        },
    );
}

fn a_cancelled_multi_receive_ends(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(Receive::multi(Buffer::zeroed(1000), 100).context(3));
            assert!(!node.expect_ok().is_last());
            assert_eq!(node.endpoint.cancel(3), Ok(true));
            let mut end = node.next();
            assert_eq!((end.error(), end.is_last()), (Some(&Error::Cancelled), true));
            assert_eq!(end.take_buffer().unwrap().len(), 1000);
        },
        |node| node.send_whole(node.message(100, 0)),
    );
}

fn a_pooled_receive_fits_any_size_up_to_its_cap(rig: &Rig) {
    rig.pair(
        |node| {
            for len in node.sizes() {
                node.post(Receive::pooled(8 << 20));
                let mut entry = node.next();
                assert_holds(&entry, len, 1);
                assert_eq!(entry.take_buffer().unwrap().len(), len);
            }
            node.post(Receive::pooled(10));
            assert_eq!(node.next().error(), Some(&Error::truncated(100, 10)));
        },
        |node| {
            node.sizes()
                .into_iter()
                .chain([100])
                .for_each(|len| node.send_whole(node.message(len, 1)))
        },
    );
}

fn an_exhausted_pool_keeps_the_message(rig: &Rig) {
    rig.pair_with(
        Setup { domain: |usual| usual.pool_cap(1024), ..Setup::USUAL },
        |node| {
            let hog = node.domain.alloc(1024).unwrap();
            node.post(Receive::pooled(100));
            node.sync();
            node.expect_nothing();
            assert_eq!(node.endpoint.cancel(0), Ok(true));
            assert_eq!(node.next().error(), Some(&Error::Cancelled));
            node.expect_message(100, 1);
            drop(hog);
            // One that could never fit costs one receive, and holds up no other message.
            (0..2).for_each(|_| node.post(Receive::pooled(usize::MAX)));
            node.sync();
            let mut entries = node.sorted(2);
            entries.sort_by_key(|entry| entry.len());
            assert_eq!(entries[0].error(), Some(&Error::truncated(1025, 0)));
            assert_holds(&entries[1], 100, 2);
        },
        |node| {
            node.sync();
            node.send_whole(node.message(100, 1));
            node.sync();
            [1025, 100].into_iter().for_each(|len| node.send_whole(node.message(len, 2)));
        },
    );
}
