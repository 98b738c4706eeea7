//! What an adapter for another interface, such as libfabric's, builds on.
#![allow(unsafe_code)]

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use selvedge::{
    Access, AccessFault, Atomic, AtomicOp, Completion, CompletionKind, Counted, EndpointOptions,
    Error, EventKind, KeyChoice, Memory, Message, Peek, PeerId, Receive, RegionOptions, Rma, Token,
};

use crate::node::{Node, assert_holds, contents, next_event, pattern, room};
use crate::rig::{Rig, Setup};
use crate::watcher::{QUIET, Watcher};

cases! {
    failures_are_read_apart_and_keep_the_fd_exact / triggered: ALL;
    an_event_that_is_put_back_is_the_oldest / triggered: ALL;
    awaiting_an_event_leaves_it_pending: ALL;
    added_errors_end_a_wait: ALL;
    a_stopped_progress_thread_is_gone: ALL;
    first_ids_are_known_by_index: CONNECTIONLESS;
    a_copied_send_completes: ALL;
    a_passive_peek_sees_what_has_been_taken_in: ALL;
    entries_of_a_multi_receive_are_marked: ALL, MULTI_RECV;
    an_unreported_failure_is_only_counted: RELIABLE, RMA;
    abandoning_flushes_injects_and_leaves_no_trace: RELIABLE;
    a_connected_endpoint_can_be_named: CONNECTED;
    a_given_key_reaches_a_callers_memory: RELIABLE, RMA, ATOMIC;
    a_short_key_and_a_first_offset_reach_a_region: RELIABLE, RMA;
}

fn alone(rig: &Rig, part: impl FnOnce(&mut Node)) {
    rig.pair(part, |_| {});
}

fn failures_are_read_apart_and_keep_the_fd_exact(rig: &Rig) {
    alone(rig, |Node { queue, .. }| {
        let (watcher, mut entries) = (Watcher::new(&**queue, rig.trigger()), Vec::new());
        assert_eq!(queue.wait_pending(Some(QUIET)), Ok(false));
        let failure =
            Completion::new(CompletionKind::Peek, 2, 0, None).with_error(Error::Cancelled);
        queue.push(1).and(queue.push_entry(failure)).and(queue.push(3)).unwrap();
        assert_eq!(queue.wait_pending(None), Ok(true));
        assert!(watcher.fires_now() && queue.read_failure().unwrap().is_none());
        assert_eq!(queue.read_successes(&mut entries, 0), Ok(Some(0)));
        assert_eq!(queue.read_successes(&mut entries, 8), Ok(Some(1)));
        assert!(watcher.fires_now(), "a short read hid the failure behind it");
        assert_eq!(queue.read_successes(&mut entries, 8), Ok(None));
        entries.extend(queue.read_failure().unwrap());
        assert_eq!(queue.read_successes(&mut entries, 8), Ok(Some(1)));
        assert!(entries.iter().map(Completion::context).eq([1, 2, 3]));
        watcher.assert_quiet();
    });
}

fn an_event_that_is_put_back_is_the_oldest(rig: &Rig) {
    let events = rig.open().event_queue().unwrap();
    let watcher = Watcher::new(&*events, rig.trigger());
    events.push(1).unwrap();
    let first = events.read().unwrap().unwrap();
    watcher.assert_quiet();
    events.put_back(first).unwrap();
    assert!(watcher.fires_now());
    events.push(2).unwrap();
    events.put_back(events.read().unwrap().unwrap()).unwrap();
    assert!(std::iter::from_fn(|| events.read().unwrap()).map(|event| event.context).eq([1, 2]));
    watcher.assert_quiet();
}

fn awaiting_an_event_leaves_it_pending(rig: &Rig) {
    let events = rig.open().event_queue().unwrap();
    assert_eq!(events.wait_pending(Some(QUIET)), Ok(false));
    std::thread::scope(|scope| {
        scope.spawn(|| events.push(1).unwrap());
        assert_eq!(events.wait_pending(None), Ok(true));
    });
    assert_eq!(events.read().unwrap().map(|event| event.context), Some(1));
}

fn added_errors_end_a_wait(rig: &Rig) {
    let counter = rig.open().counter().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| counter.add_errors(3).unwrap());
        assert_eq!(counter.wait(1, None), Ok(0));
    });
    assert_eq!(counter.take_errors(), Ok(3));
}

fn a_stopped_progress_thread_is_gone(rig: &Rig) {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let (before, domain) = (threads(), rig.open());
    domain.start_progress().and(domain.start_progress()).unwrap();
    assert_eq!(threads(), before + 1);
    domain.stop_progress().unwrap();
    // The kernel lists a thread for a moment after it can be joined.
    while threads() > before {
        std::thread::yield_now();
    }
    let queue = domain.completion_queue(1).unwrap();
    assert!(queue.wait_fd().is_err(), "an fd that nothing would serve");
    assert!(queue.next(Some(QUIET)).unwrap().is_none());
}

fn first_ids_are_known_by_index(rig: &Rig) {
    alone(rig, |node| {
        let second = node.endpoint.peers().insert(node.endpoint.address()).ok();
        let sample = PeerId::word(second).try_into().unwrap();
        assert_eq!(
            [node.peer, second, None],
            [0, 1, PeerId::CAPACITY].map(|index| PeerId::beside(sample, index))
        );
    });
}

fn a_copied_send_completes(rig: &Rig) {
    rig.pair(
        |node| {
            // The first may have to wait for the connection, and the second goes at once.
            for seed in 1..=2 {
                let bytes = pattern(24, seed);
                node.endpoint
                    .send_copy(Message::borrowed(&bytes).to(node.peer).context(seed))
                    .unwrap();
                let entry = node.expect_ok();
                assert_eq!(
                    (entry.kind(), entry.context(), entry.len()),
                    (CompletionKind::Send, seed, 24)
                );
            }
            node.expect_nothing();
        },
        |node| (1..=2).for_each(|seed| drop(node.expect_message(24, seed))),
    );
}

fn a_passive_peek_sees_what_has_been_taken_in(rig: &Rig) {
    rig.pair(
        |node| {
            node.domain.stop_progress().unwrap();
            node.partner.sync();
            std::thread::sleep(QUIET);
            let peek = || node.endpoint.peek(Peek::new().passive()).unwrap();
            assert!(peek().is_none(), "it drove the domain");
            node.drive_until(|| peek().is_some_and(|entry| entry.len() == 8));
        },
        |node| {
            node.partner.sync();
            node.send_whole(node.message(8, 0));
        },
    );
}

fn entries_of_a_multi_receive_are_marked(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(Receive::multi(vec![0; 16], 8));
            node.post(room(8));
            let marks =
                [(); 3].map(|()| node.expect_ok()).map(|entry| (entry.is_multi(), entry.is_last()));
            assert_eq!(marks, [(true, false), (true, true), (false, true)]);
        },
        |node| (0..3).for_each(|seed| node.send_whole(node.message(8, seed))),
    );
}

fn an_unreported_failure_is_only_counted(rig: &Rig) {
    rig.pair_with(
        Setup { counted: &[Counted::Writes], ..Setup::USUAL },
        |node| {
            let nowhere = Token::from_key(1).at(0);
            node.endpoint.write(Rma::new(vec![0; 8], nowhere).to(node.peer).unreported()).unwrap();
            assert_eq!(
                (node.counters[0].wait(1, None), node.counters[0].take_errors()),
                (Ok(0), Ok(1))
            );
            node.expect_nothing();
        },
        |_| {},
    );
}

fn abandoning_flushes_injects_and_leaves_no_trace(rig: &Rig) {
    const INJECTS: u64 = 2000;
    rig.pair_with(
        Setup { counted: &[Counted::Sends, Counted::Receives], ..Setup::USUAL },
        |node| {
            node.post(room(8).tag(1));
            node.send(node.message(node.large(), 0).tag(2));
            (0..INJECTS).for_each(|seed| node.inject(200, seed));
            // The send that nothing matches is not waited for, or the watchdog would end this.
            node.endpoint.abandon(Duration::MAX).unwrap();
            node.expect_nothing();
            assert!(node.counters.iter().all(|counter| counter.take_errors() == Ok(0)));
            assert_eq!(node.endpoint.recv(room(8)).unwrap_err().error, Error::Closed);
        },
        |node| (0..INJECTS).for_each(|seed| drop(node.expect_message(200, seed))),
    );
}

fn a_connected_endpoint_can_be_named(rig: &Rig) {
    let domain = rig.open();
    let (queue, events) = (domain.completion_queue(8).unwrap(), domain.event_queue().unwrap());
    let [listener, namesake] = [(); 2].map(|()| domain.listen(None, &events).unwrap());
    let options = EndpointOptions::new(&queue).address(namesake.address().clone());
    let endpoint = domain.endpoint(options).unwrap();
    endpoint.connect(listener.address(), &[]).unwrap();
    let EventKind::ConnectRequest(request) = next_event(&events) else { panic!("no request came") };
    assert_eq!([request.peer(), endpoint.address()], [namesake.address(); 2]);
}

fn a_given_key_reaches_a_callers_memory(rig: &Rig) {
    const KEY: u64 = 5;
    rig.pair(
        |node| {
            // Static, since a faulty provider may go on using them.
            static WORDS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];
            // SAFETY: the words last for ever, and are not used until the region is gone.
            let memory =
                unsafe { Memory::from_raw(WORDS.as_ptr().cast_mut().cast::<u8>().add(1), 16) };
            let options = RegionOptions::new(Access::WRITE).key(KeyChoice::Given(KEY));
            let region = node.domain.register_with(memory, options.clone()).unwrap();
            let again = node.domain.register_with(Memory::new(8).unwrap(), options);
            assert_eq!(again.unwrap_err(), Error::KeyInUse(KEY));
            let counter = node.domain.counter().unwrap();
            node.domain.count_writes(&region, &counter).unwrap();
            node.sync();
            node.sync();
            assert_eq!(counter.value(), Ok(2));
            drop(region);
            let bytes = WORDS.each_ref().map(|word| word.load(SeqCst).to_ne_bytes()).concat();
            assert_eq!(bytes, [&[0, 3][..], &[1; 15], &[0; 15]].concat());
        },
        |node| {
            node.sync();
            let (token, endpoint) = (Token::from_key(KEY), &node.endpoint);
            for offset in [0, 1] {
                endpoint
                    .write(Rma::new(vec![1; 16], token.at(offset)).to(node.peer).context(offset))
                    .unwrap();
            }
            endpoint
                .atomic(Atomic::new(AtomicOp::Sum, &[2u8], token.at(0)).to(node.peer).context(2))
                .unwrap();
            endpoint
                .atomic(Atomic::new(AtomicOp::Sum, &[2u64], token.at(0)).to(node.peer).context(3))
                .unwrap();
            let (outside, entries) = (Some(&Error::Access(AccessFault::Range)), node.sorted(4));
            assert!(entries.iter().map(Completion::error).eq([None, outside, None, outside]));
            node.sync();
        },
    );
}

fn a_short_key_and_a_first_offset_reach_a_region(rig: &Rig) {
    const FIRST: u64 = 1 << 40;
    const LEN: usize = 100_000;
    rig.pair(
        |node| {
            let options =
                RegionOptions::new(Access::all()).key(KeyChoice::Short).first_offset(FIRST);
            let region = node.domain.register_with(Memory::new(LEN).unwrap(), options).unwrap();
            node.partner.tell(&region.token().to_bytes());
            node.sync();
            assert!(contents(&region) == pattern(LEN, 1));
        },
        |node| {
            let whole = node.token();
            assert!(u32::try_from(whole.key()).is_ok() && whole.first_offset() == FIRST);
            let token = Token::from_key(whole.key()).with_device_key(whole.device_key());
            node.endpoint.write(Rma::new(pattern(LEN, 1), token.at(FIRST)).to(node.peer)).unwrap();
            node.expect_ok();
            node.endpoint.read(Rma::new(vec![0; LEN], token.at(FIRST)).to(node.peer)).unwrap();
            assert_holds(&node.next(), LEN, 1);
            // With no device to serve the region, a retry is only a packet that was sent again.
            let retries = node.endpoint.statistics().unwrap().retries;
            assert!(whole.device_key().is_none() || retries == 0, "the device missed the region");
            node.endpoint.read(Rma::new(vec![0; 8], token.at(FIRST - 1)).to(node.peer)).unwrap();
            assert_eq!(node.next().error(), Some(&Error::Access(AccessFault::Range)));
            node.sync();
        },
    );
}
