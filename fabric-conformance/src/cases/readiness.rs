//! The four clauses of the readiness contract, level- and edge-triggered.

use std::time::{Duration, Instant};
use std::{fs, thread};

use selvedge::{Access, Completion, CompletionKind, Error, Peek, Rma, WaitObject};

use crate::node::{Node, assert_holds, contents, pattern, room};
use crate::rig::{Rig, exit_abruptly};
use crate::watcher::{QUIET, Trigger, Watcher};

cases! {
    clause1_quiet_after_each_read / triggered: ALL;
    clause1_unmatched_messages_are_silent / triggered: ALL;
    clause1_a_peer_leaving_is_silent / triggered: ALL;
    clause1_injects_and_credits_are_silent / triggered: RELIABLE;
    clause2_readable_when_first_taken / triggered: ALL;
    clause2_no_need_to_drain / triggered: ALL;
    clause2_a_racing_sender_is_never_missed / triggered: RELIABLE;
    clause2_pushed_entries_and_errors_wake / triggered: ALL;
    clause3_a_large_send_goes_on_asleep / triggered: RELIABLE;
    clause3_a_backlog_goes_on_asleep / triggered: RELIABLE;
    clause3_a_program_may_spin_and_then_sleep / triggered: RELIABLE;
    clause3_rma_is_served_asleep_and_silently / triggered: RELIABLE, RMA;
    clause4_idle_is_free / triggered: ALL;
    every_way_of_reading_sees_all_32_sends / triggered: ALL;
    a_wait_times_out_and_is_woken: ALL;
    every_wait_object_has_an_fd: ALL;
}

fn clause1_quiet_after_each_read(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            for round in 0..rig.load(1000) {
                node.post(room(8));
                node.partner.tell(&[]);
                assert_holds(&watcher.collect(&*node.queue, 1)[0], 8, round);
                assert!(!watcher.fires_now(), "the fd stays readable after its entry was read");
            }
            watcher.assert_quiet();
        },
        |node| {
            for round in 0..rig.load(1000) {
                node.partner.await_driving(&node.domain);
                node.partner.hear();
                node.send_whole(node.message(8, round));
            }
        },
    );
}

fn clause1_unmatched_messages_are_silent(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            node.partner.sync();
            for (seed, len) in [(0, 8), (1, node.large())] {
                watcher.assert_quiet();
                node.post(room(len));
                assert_holds(&watcher.collect(&*node.queue, 1)[0], len, seed);
            }
            watcher.assert_quiet();
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.send(node.message(node.large(), 1));
            node.sync();
            node.expect_ok();
        },
    );
}

fn clause1_a_peer_leaving_is_silent(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            node.post(room(8));
            watcher.collect(&*node.queue, 1);
            node.partner.sync();
            node.partner.await_exit();
            (0..3).for_each(|_| watcher.assert_quiet());
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            exit_abruptly();
        },
    );
}

fn clause1_injects_and_credits_are_silent(rig: &Rig) {
    let count: u64 = rig.load(5000);
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            (0..count).for_each(|seed| node.inject(32, seed));
            node.partner.sync();
            watcher.assert_quiet();
        },
        |node| {
            (0..count).for_each(|seed| drop(node.expect_message(32, seed)));
            node.sync();
        },
    );
}

fn clause2_readable_when_first_taken(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8));
            node.drive_until(|| node.endpoint.statistics().unwrap().messages_received == 1);
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            assert!(watcher.fires_now(), "an entry is pending, but a new fd is not readable");
            assert_holds(&node.next(), 8, 0);
            watcher.assert_quiet();
        },
        |node| node.send_whole(node.message(8, 0)),
    );
}

fn clause2_no_need_to_drain(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            let level = Watcher::new(&*node.queue, Trigger::Level);
            for round in 1..=3 {
                (0..3).for_each(|_| node.post(room(8)));
                node.partner.sync();
                watcher.sleep();
                node.drive_until(|| {
                    node.endpoint.statistics().unwrap().messages_received == 3 * round
                });
                for _ in 0..3 {
                    assert!(level.fires_now(), "an entry is pending, but the fd is not readable");
                    assert_eq!(node.queue.read(&mut Vec::new(), 1), Ok(1));
                }
                assert_eq!(node.queue.read(&mut Vec::new(), 1), Ok(0));
                assert!(
                    !level.fires_now() && !watcher.fires_now(),
                    "the fd is readable on an empty queue"
                );
            }
        },
        |node| {
            for _ in 0..3 {
                node.sync();
                (0..3).for_each(|seed| node.send_whole(node.message(8, seed)));
            }
        },
    );
}

/// Each message waits for the answer to the last, so one lost wake-up stops everything.
fn clause2_a_racing_sender_is_never_missed(rig: &Rig) {
    let rounds: u64 = rig.load(1000);
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            for round in 0..rounds {
                (0..2).for_each(|_| node.post(room(8)));
                watcher
                    .collect(&*node.queue, 2)
                    .iter()
                    .for_each(|entry| assert_holds(entry, 8, round));
                node.inject(0, 0);
            }
        },
        |node| {
            for round in 0..rounds {
                node.inject(8, round);
                // The second message lands at a different point of the reader's cycle each time.
                let until = Instant::now() + Duration::from_nanos(round * 37 % 2000 * 25);
                while Instant::now() < until {}
                node.inject(8, round);
                node.expect_message(0, 0);
            }
        },
    );
}

fn clause2_pushed_entries_and_errors_wake(rig: &Rig) {
    rig.pair(
        |node| {
            let (watcher, queue) = (Watcher::new(&*node.queue, rig.trigger()), node.queue.clone());
            thread::spawn(move || queue.push(7).unwrap());
            let pushed = watcher.collect(&*node.queue, 1).remove(0);
            assert_eq!((pushed.kind(), pushed.context()), (CompletionKind::User, 7));
            node.post(room(4));
            node.partner.sync();
            assert_eq!(watcher.collect(&*node.queue, 1)[0].error(), Some(&Error::truncated(8, 4)));
            watcher.assert_quiet();
        },
        |node| {
            node.sync();
            node.send_whole(node.message(8, 0));
        },
    );
}

fn clause3_a_large_send_goes_on_asleep(rig: &Rig) {
    let len = rig.info().limits.max_message.min(rig.load(64 << 20));
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            let (endpoint, message) = (node.endpoint.clone(), node.message(len, 1));
            thread::spawn(move || {
                thread::sleep(QUIET);
                endpoint.send(message).unwrap();
            });
            assert_holds(&watcher.collect(&*node.queue, 1)[0], len, 1);
            watcher.assert_quiet();
        },
        |node| {
            // It is slow to post its receive and slow to begin, and then sleeps too.
            node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
            node.post(room(len));
            thread::sleep(QUIET);
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            assert_holds(&watcher.collect(&*node.queue, 1)[0], len, 1);
        },
    );
}

fn clause3_a_backlog_goes_on_asleep(rig: &Rig) {
    let count: u64 = rig.load(4000);
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            (0..count).for_each(|seed| node.send(node.message(1000, seed).silent().more()));
            node.partner.sync();
            node.partner.sync();
            assert!(!watcher.fires_now(), "silent sends made the fd readable");
        },
        |node| {
            node.partner.sync();
            (0..count).for_each(|seed| drop(node.expect_message(1000, seed)));
            node.sync();
        },
    );
}

fn clause3_rma_is_served_asleep_and_silently(rig: &Rig) {
    const LEN: usize = 1 << 20;
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            let region = node.expose(LEN, Access::all());
            node.partner.sync();
            watcher.assert_quiet();
            assert!(contents(&region) == pattern(LEN, 1));
        },
        |node| {
            let remote = node.token().at(0);
            node.endpoint.read(Rma::new(vec![0; LEN], remote).to(node.peer)).unwrap();
            assert_holds(&node.next(), LEN, 0);
            node.endpoint.write(Rma::new(pattern(LEN, 1), remote).to(node.peer)).unwrap();
            node.expect_ok();
            node.sync();
        },
    );
}

/// The time that every other thread of this process has run, and how often.
fn activity_of_other_threads() -> Vec<String> {
    let own = rustix::thread::gettid().as_raw_pid().to_string();
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap());
    let activity = |task: fs::DirEntry| {
        let [status, stat] =
            ["status", "stat"].map(|file| fs::read_to_string(task.path().join(file)).unwrap());
        let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
        let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
        switches.chain(ticks).collect::<Vec<_>>().join(" ")
    };
    tasks.filter(|task| task.file_name() != *own).map(activity).collect()
}

fn clause3_a_program_may_spin_and_then_sleep(rig: &Rig) {
    let rounds = rig.load(500);
    rig.pair(
        |node| {
            let (watcher, mut entries) = (Watcher::new(&*node.queue, rig.trigger()), Vec::new());
            for round in 0..rounds {
                node.post(room(8));
                node.inject(8, round);
                // Now and then it gives up its spin before the answer can have come.
                for _ in 0..if round % 10 == 0 { 0 } else { 1000 } {
                    if node.queue.read(&mut entries, 8).unwrap() > 0 {
                        break;
                    }
                }
                let entry =
                    entries.pop().unwrap_or_else(|| watcher.collect(&*node.queue, 1).remove(0));
                assert_holds(&entry, 8, round);
            }
        },
        |node| {
            for round in 0..rounds {
                node.expect_message(8, round);
                node.inject(8, round);
            }
        },
    );
}

fn clause4_idle_is_free(rig: &Rig) {
    let part = |node: &mut Node| {
        let watcher = Watcher::new(&*node.queue, rig.trigger());
        node.post(room(node.large()));
        node.send(node.message(node.large(), 0));
        watcher.collect(&*node.queue, 2);
        node.post(room(8));
        // A connected endpoint's receive waits on its one peer, which a provider may probe until that ends.
        let is_named = node.peer.is_none();
        if is_named {
            assert!(node.endpoint.cancel(0).unwrap());
            watcher.wake_and_read(&*node.queue);
        }
        node.partner.sync();
        // The last acknowledgements may take a while; a timer that never stops fails every try.
        let is_idle = || {
            let before = activity_of_other_threads();
            thread::sleep(10 * QUIET);
            before == activity_of_other_threads()
        };
        thread::sleep(QUIET);
        assert!((0..10).any(|_| is_idle()), "a thread keeps waking with no traffic");
        assert!(!watcher.fires_now());
        assert!(is_named || node.endpoint.cancel(0).unwrap());
        node.partner.sync();
    };
    rig.pair(part, part);
}

fn every_way_of_reading_sees_all_32_sends(rig: &Rig) {
    #[derive(Clone, Copy, Debug)]
    enum Way {
        Poll,
        Block,
        Fd,
    }
    let lens = [8, rig.info().limits.max_message.min(rig.load(100_000))];
    let runs = || {
        [Way::Poll, Way::Block, Way::Fd]
            .into_iter()
            .flat_map(|way| [1, 5, 64].map(|batch| (way, batch)))
    };
    rig.pair(
        |node| {
            let mut watcher = None;
            for ((way, batch), len) in runs().flat_map(|run| lens.map(|len| (run, len))) {
                node.sync();
                (0..32).for_each(|seed| node.send(node.message(len, seed)));
                let mut entries = Vec::new();
                while entries.len() < 32 {
                    let taken = match way {
                        Way::Poll => node.queue.read(&mut entries, batch).unwrap(),
                        Way::Block => node.queue.wait(&mut entries, batch, None).unwrap(),
                        Way::Fd => {
                            watcher
                                .get_or_insert_with(|| Watcher::new(&*node.queue, rig.trigger()))
                                .sleep();
                            let taken = node.queue.read(&mut entries, batch).unwrap();
                            assert!(taken > 0, "an empty wake-up");
                            while rig.trigger() == Trigger::Edge
                                && node.queue.read(&mut entries, batch).unwrap() > 0
                            {
                            }
                            taken
                        }
                    };
                    assert!(taken <= batch);
                }
                entries.sort_by_key(Completion::context);
                assert!(
                    entries.iter().map(Completion::context).eq(0..32),
                    "{way:?} in batches of {batch}"
                );
                entries.iter().for_each(|entry| assert_holds(entry, len, entry.context()));
            }
            node.expect_nothing();
        },
        |node| {
            for len in runs().flat_map(|_| lens) {
                (0..32).for_each(|_| node.post(room(len)));
                node.sync();
                node.expect_successes(32);
            }
        },
    );
}

fn a_wait_times_out_and_is_woken(rig: &Rig) {
    let queue = rig.open().completion_queue(1).unwrap();
    for timeout in [Duration::ZERO, QUIET] {
        let start = Instant::now();
        assert!(queue.next(Some(timeout)).unwrap().is_none());
        assert!(start.elapsed() >= timeout, "the wait returned early");
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(QUIET);
            queue.push(1).unwrap();
        });
        assert_eq!(queue.next(Some(Duration::MAX)).unwrap().unwrap().context(), 1);
    });
}

fn every_wait_object_has_an_fd(rig: &Rig) {
    let domain = rig.open();
    let (queue, events) = (domain.completion_queue(1).unwrap(), domain.event_queue().unwrap());
    let counter = domain.counter().unwrap();
    let objects: [&dyn WaitObject; 3] = [&*queue, &*events, &*counter];
    objects.into_iter().for_each(|object| drop(Watcher::new(object, rig.trigger())));
    assert_eq!(domain.info(), rig.info(), "asking for an fd changed the offer");
}
