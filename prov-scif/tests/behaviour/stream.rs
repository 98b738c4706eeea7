use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use libc::{ECONNRESET, EINTR};
use rustix::event::epoll::{self, EventFlags};
use rustix::io::Errno;
use selvedge_scif::*;

use crate::rig::*;

const CAPACITY: usize = 4095;

fn await_full(connection: &Connection) {
    eventually(|| connection.poll(Ready::SEND, NOW).unwrap().is_empty());
}

fn await_drained(connection: &Connection) {
    eventually(|| connection.poll(Ready::RECV, NOW).unwrap().is_empty());
}

/// Sends `len` bytes to a peer that takes `taken` of them, and closes once the send has blocked.
fn send_until_closed(rig: &Rig, len: usize, taken: usize) -> Result<usize> {
    let ((left, right), sender) = (rig.pair(), rustix::thread::gettid());
    thread::scope(|scope| {
        scope.spawn(|| {
            take(&left, taken);
            await_full(&right);
            // The software node shows a full queue while the last bytes are on their way in.
            await_sleep(sender);
            drop(left);
        });
        right.send(&vec![0; len])
    })
}

#[test]
fn bytes_have_no_boundaries_and_nothing_is_no_end() {
    let (_rig, (left, right)) = paired();
    let mut room = [0; 100];
    assert_eq!(
        (right.try_recv(&mut room), right.recv(&mut []), left.send(&[])),
        (Ok(0), Ok(0), Ok(0))
    );
    assert_eq!((left.send(b"abc"), left.send(b"defg")), (Ok(3), Ok(4)));
    assert_eq!(take(&right, 5), b"abcde");
    assert_eq!((right.try_recv(&mut room), &room[..2]), (Ok(2), &b"fg"[..]));
}

#[test]
fn a_blocking_recv_waits_for_every_byte() {
    let (_rig, (left, right)) = paired();
    left.send_all(b"abc").unwrap();
    let reader = thread::spawn(move || right.recv(&mut [0; 8]));
    assert_stays_blocked(|| reader.is_finished());
    left.send_all(b"defgh").unwrap();
    assert_eq!(reader.join().unwrap(), Ok(8));
}

#[test]
fn only_mpss3_leaves_bytes_queued_until_a_blocked_recv_can_finish() {
    let (rig, (left, right)) = paired();
    let right = Arc::new(right);
    let reading = right.clone();
    let reader = blocked(move || reading.recv(&mut [0; 8]));
    left.send_all(b"abc").unwrap();
    assert_stays_blocked(|| reader.is_finished());
    match rig.driver() {
        Some(Driver::Mpss3) => assert_eq!(right.poll(Ready::RECV, NOW), Ok(Ready::RECV)),
        _ => await_drained(&right),
    }
    left.send_all(b"defgh").unwrap();
    assert_eq!(reader.join().unwrap(), Ok(8));
}

#[test]
fn each_direction_holds_4095_bytes() {
    let (_rig, (left, right)) = paired();
    let many = [0; 65536];
    assert_eq!(left.poll(Ready::all(), NOW), Ok(Ready::SEND));
    assert_eq!((left.try_send(&many), left.try_send(&many)), (Ok(CAPACITY), Ok(0)));
    assert_eq!(left.poll(Ready::all(), Some(BRIEFLY)), Ok(Ready::empty()));
    assert_eq!(right.poll(Ready::all(), NOW), Ok(Ready::RECV | Ready::SEND));
    assert_eq!(right.try_send(&many), Ok(CAPACITY));
    take(&right, 1);
    assert_eq!(left.poll(Ready::SEND, None), Ok(Ready::SEND));
    assert_eq!(left.try_send(&many), Ok(1));
}

#[test]
fn a_blocking_send_returns_once_all_is_queued() {
    let (rig, (left, right)) = paired();
    left.send_all(&[0; CAPACITY]).unwrap();
    thread::scope(|scope| {
        let sender = scope.spawn(|| left.send(&[1; 100]));
        assert_stays_blocked(|| sender.is_finished());
        take(&right, 50);
        assert_stays_blocked(|| sender.is_finished());
        // Only MPSS 3 waits until the whole rest fits.
        match rig.driver() {
            Some(Driver::Mpss3) => assert_eq!(left.poll(Ready::SEND, NOW), Ok(Ready::SEND)),
            _ => await_full(&left),
        }
        take(&right, 50);
        assert_eq!(sender.join().unwrap(), Ok(100));
    });
}

#[test]
fn one_call_moves_megabytes() {
    let (_rig, (left, right)) = paired();
    let sender = thread::spawn(move || left.send(&pattern(5 * MIB, 0)));
    let mut room = vec![0; 5 * MIB];
    assert_eq!((right.recv(&mut room), sender.join().unwrap()), (Ok(5 * MIB), Ok(5 * MIB)));
    assert!(room == pattern(5 * MIB, 0));
}

/// The drivers work in pieces of 4 MiB.
#[test]
fn a_close_between_two_pieces_of_a_long_call_keeps_the_count() {
    let (rig, (left, right)) = paired();
    let reader = thread::spawn(move || right.recv(&mut vec![0; 5 * MIB]));
    left.send_all(&vec![0; 4 * MIB]).unwrap();
    drop(left);
    assert_eq!(reader.join().unwrap(), Ok(4 * MIB));
    assert_eq!(send_until_closed(&rig, 5 * MIB, 4 * MIB - CAPACITY), Ok(4 * MIB));
}

#[test]
fn a_signal_gives_the_short_count_or_an_error() {
    let (_rig, (left, right)) = paired();
    let right = Arc::new(right);
    let start = |call: fn(&Connection) -> Result<usize>| {
        let right = right.clone();
        thread::spawn(move || call(&right))
    };
    fails(interrupt(start(|right| right.recv(&mut [0; 8]))), EINTR);
    left.send_all(b"abc").unwrap();
    let reader = start(|right| right.recv(&mut [0; 8]));
    await_drained(&right);
    assert_eq!(interrupt(reader), Ok(3));
    let sender = start(|right| right.send(&[0; 10000]));
    await_full(&right);
    assert_eq!(interrupt(sender), Ok(CAPACITY));
}

#[test]
fn a_driver_queues_a_try_behind_a_blocked_call() {
    let (rig, (left, right)) = paired();
    left.send_all(b"a").unwrap();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| right.recv(&mut [0; 2]));
        await_drained(&right);
        let trying = scope.spawn(|| right.try_recv(&mut [0; 1]));
        match rig.is_software() {
            true => eventually(|| trying.is_finished()),
            false => assert_stays_blocked(|| trying.is_finished()),
        }
        left.send_all(b"b").unwrap();
        assert_eq!((blocked.join().unwrap(), trying.join().unwrap()), (Ok(2), Ok(0)));
    });
}

#[test]
fn a_driver_queues_a_try_behind_a_blocked_send() {
    let (rig, (left, right)) = paired();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| right.send(&[0; 2 * CAPACITY]));
        await_full(&right);
        let trying = scope.spawn(|| right.try_send(b"x"));
        match rig.is_software() {
            true => eventually(|| trying.is_finished()),
            false => assert_stays_blocked(|| trying.is_finished()),
        }
        take(&left, CAPACITY);
        assert_eq!((blocked.join().unwrap(), trying.join().unwrap()), (Ok(2 * CAPACITY), Ok(0)));
    });
}

#[test]
fn the_bytes_of_one_blocking_call_stay_together() {
    const RECORD: usize = 3 * CAPACITY;
    const RECORDS: usize = 100;
    let (_rig, (left, right)) = paired();
    let send = |seed| (0..RECORDS).for_each(|_| left.send_all(&pattern(RECORD, seed)).unwrap());
    let receive = || Vec::from_iter((0..RECORDS).map(|_| take(&right, RECORD)));
    let records = thread::scope(|scope| {
        let _senders = [1, 2].map(|seed| scope.spawn(move || send(seed)));
        [0; 2].map(|_| scope.spawn(receive)).map(|receiver| receiver.join().unwrap()).concat()
    });
    for seed in [1, 2] {
        let sent = pattern(RECORD, seed);
        assert_eq!(records.iter().filter(|record| **record == sent).count(), RECORDS);
    }
}

fn assert_ends_after_ten_bytes(connection: &Connection) {
    await_hang_up(connection);
    assert_eq!(connection.poll(Ready::all(), NOW), Ok(Ready::RECV | Ready::HUNG_UP));
    assert_eq!((connection.recv(&mut [0; 4]), connection.recv(&mut [0; 100])), (Ok(4), Ok(6)));
    assert_eq!(connection.poll(Ready::all(), NOW), Ok(Ready::HUNG_UP));
    for outcome in [
        connection.recv(&mut [0]),
        connection.try_recv(&mut [0]),
        connection.send(b"x"),
        connection.try_send(b"x"),
    ] {
        assert!(outcome.unwrap_err().is_disconnected());
    }
    assert_eq!(connection.send(&[]), Ok(0));
}

#[test]
fn bytes_outlive_a_close() {
    let (_rig, (left, right)) = paired();
    left.send_all(&[0; 10]).unwrap();
    right.send_all(&[0; CAPACITY]).unwrap();
    drop(left);
    assert_ends_after_ten_bytes(&right);
}

#[test]
fn a_kill_is_a_close() {
    let rig = Rig::new();
    let (connection, child) = rig.forked_peer(|connection| {
        let window = open_window(&connection, PAGE);
        connection.send_all(&[&window.token().to_bytes()[..], &[0; 10]].concat()).unwrap();
        take(&connection, 1);
    });
    let token = take_token(&connection);
    child.kill();
    assert_ends_after_ten_bytes(&connection);
    fails(connection.vwrite_to(b"x", token.at(0), Transfer::SYNC), ECONNRESET);
}

#[test]
fn a_close_ends_blocked_calls() {
    let rig = Rig::new();
    for (sent, expected) in [(&b""[..], Err(ECONNRESET)), (b"abc", Ok(3))] {
        let (left, right) = rig.pair();
        left.send_all(sent).unwrap();
        let reader = thread::spawn(move || right.recv(&mut [0; 8]));
        assert_stays_blocked(|| reader.is_finished());
        drop(left);
        assert_eq!(reader.join().unwrap().map_err(|error| error.errno()), expected);
    }
    assert_eq!(send_until_closed(&rig, 10000, 0), Ok(CAPACITY));
}

#[test]
fn a_driver_reports_a_hang_up_to_a_poll_for_nothing_only_at_its_end() {
    let (rig, (left, right)) = paired();
    let timeout = if rig.is_software() { WATCHDOG / 2 } else { Duration::from_secs(5) };
    let start = Instant::now();
    let poller = blocked(move || right.poll(Ready::empty(), Some(timeout)));
    drop(left);
    assert_eq!(poller.join().unwrap(), Ok(Ready::HUNG_UP));
    assert_eq!(start.elapsed() < timeout, rig.is_software());
}

#[test]
fn the_fd_works_in_epoll() {
    let (rig, (left, right)) = paired();
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    epoll::add(&set, &right, epoll::EventData::new_u64(0), EventFlags::IN | EventFlags::ET)
        .unwrap();
    let next =
        || epoll::wait(&set, &mut [std::mem::MaybeUninit::uninit()], None).unwrap().0[0].flags;
    left.send_all(b"x").unwrap();
    assert_eq!(next(), EventFlags::IN);
    take(&right, 1);
    drop(left);
    let input = if rig.is_software() { EventFlags::IN } else { EventFlags::empty() };
    assert_eq!(next(), EventFlags::HUP | input);
}

#[test]
fn a_poll_shows_room_for_as_long_as_single_bytes_fit() {
    let (rig, (left, right)) = paired();
    let mut sent = 0;
    while left.poll(Ready::SEND, NOW) == Ok(Ready::SEND) {
        assert_eq!(left.try_send(b"x"), Ok(1));
        sent += 1;
        // Each send takes a place in a driver's queue to the node, which on one CPU empties only
        // while this thread sleeps. Registering waits for an answer through that queue.
        if sent % 256 == 0 {
            open_window(&left, 1);
        }
    }
    assert_eq!(left.try_send(b"x"), Ok(0), "after {sent} sends");
    assert!(sent == CAPACITY || rig.is_software() && sent > 200, "only {sent} sends fit");
    take(&right, 1);
    assert_eq!(left.poll(Ready::SEND, None), Ok(Ready::SEND));
}

#[test]
fn a_driver_refuses_plain_reads_and_writes_and_the_stream_survives_them() {
    let (rig, (left, right)) = paired();
    let expected = if rig.is_software() { Ok(1) } else { Err(Errno::INVAL) };
    assert_eq!(rustix::io::write(&left, b"x"), expected);
    assert_eq!(right.try_recv(&mut [0; 8]), Ok(expected.unwrap_or(0)));
    assert_eq!(left.try_send(&[0; 2 * CAPACITY]), Ok(CAPACITY));
    assert_eq!(rustix::io::read(&right, &mut [0]), expected);
}
