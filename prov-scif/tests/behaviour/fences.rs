use libc::{EINVAL, ENXIO, EPERM, ETIMEDOUT};
use selvedge_scif::*;

use crate::rig::*;

const BOTH: [Initiator; 2] = [Initiator::This, Initiator::Peer];

#[test]
fn a_mark_can_be_awaited_again() {
    let (_rig, (left, _right)) = paired();
    for mark in BOTH.map(|initiator| left.mark(initiator).unwrap()) {
        assert_eq!((left.wait(mark), left.wait(mark)), (Ok(()), Ok(())));
    }
}

#[test]
fn a_signal_lands_on_the_side_named_whoever_initiated() {
    let (_rig, (left, right)) = paired();
    for initiator in BOTH {
        let (ours, theirs) = (open_window(&left, PAGE), open_window(&right, PAGE));
        let (token, last) = (theirs.token(), PAGE - 8);
        left.signal(initiator, Signal::local(ours.at(0), 1)).unwrap();
        left.signal(initiator, Signal::remote(token.at(8), 2)).unwrap();
        left.signal(
            initiator,
            Signal::local(ours.at(last), u64::MAX).and_remote(token.at(last), 4),
        )
        .unwrap();
        ours.wait_for(last, u64::MAX, WATCHDOG).unwrap();
        assert_eq!(theirs.wait_until(last, |word| word > 0, WATCHDOG), Ok(4));
        let words = |window: &Window| [0, 8].map(|at| window.load(at).unwrap());
        assert_eq!((words(&ours), words(&theirs)), ([1, 0], [0, 2]));
    }
    assert_eq!(right.poll(Ready::RECV, NOW), Ok(Ready::empty()));
}

#[test]
fn a_signal_needs_an_aligned_word_in_a_writable_window() {
    let (_rig, (left, right)) = paired();
    let (theirs, read_only) =
        (window_at(&right, 0, 2 * PAGE), right.register(PAGE, Protection::READ).unwrap());
    let signal = |at| left.signal(Initiator::This, Signal::remote(at, u64::MAX));
    for misaligned in [2, 4, PAGE - 4, 2 * PAGE - 4] {
        assert!(fails(signal(theirs.token().at(misaligned)), EINVAL).contains("multiple of 8"));
    }
    fails(signal(theirs.token().at(2 * PAGE)), ENXIO);
    fails(signal(RemoteOffset::from_raw(0x7f00_1234_5000)), ENXIO);
    assert!(fails(signal(read_only.token().at(0)), EPERM).contains("without WRITE"));
    let ours = left.register(PAGE, Protection::READ).unwrap();
    let refusal = fails(left.signal(Initiator::This, Signal::local(ours.at(0), 1)), EPERM);
    assert!(refusal.contains("local window was registered without WRITE"));
    assert!(is_blank(&theirs) && is_blank(&read_only) && is_blank(&ours));
}

#[test]
fn half_of_a_double_signal_may_land() {
    let (_rig, (left, right)) = paired();
    let (ours, theirs) = (open_window(&left, PAGE), open_window(&right, PAGE));
    let signal =
        |local, remote| Signal::local(ours.at(local), 1).and_remote(theirs.token().at(remote), 2);
    fails(left.signal(Initiator::This, signal(0, PAGE)), ENXIO);
    fails(left.signal(Initiator::Peer, signal(PAGE, 0)), ENXIO);
    assert_eq!((ours.load(0), theirs.load(0)), (Ok(1), Ok(2)));
}

#[test]
fn a_wait_for_a_signal_times_out_and_is_woken() {
    let (_rig, (left, right)) = paired();
    let window = open_window(&right, 8);
    assert!(fails(window.wait_for(0, 7, BRIEFLY), ETIMEDOUT).contains("still holds 0"));
    fails(window.wait_for(8, 7, WATCHDOG), EINVAL);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| window.wait_for(0, 7, WATCHDOG));
        assert_stays_blocked(|| waiter.is_finished());
        left.signal(Initiator::This, Signal::remote(window.token().at(0), 7)).unwrap();
        drop(left);
        waiter.join().unwrap().unwrap();
    });
}

/// A driver's loopback has no DMA, so there the transfers have landed before the fence too.
#[test]
fn late_transfers_land_at_any_fence_that_covers_them() {
    let rig = Rig::with(|software| software.land_late(true));
    let (left, right) = rig.pair();
    let (ours, theirs) =
        (filled(open_window(&left, PAGE), 1), filled(open_window(&right, PAGE), 1));
    let flag = open_window(&right, 8);
    let fences: [&dyn Fn() -> Result<()>; 4] = [
        &|| left.fence(Initiator::This),
        &|| right.fence(Initiator::Peer),
        &|| left.signal(Initiator::This, Signal::remote(flag.token().at(0), 1)),
        &|| right.signal(Initiator::Peer, Signal::local(flag.at(0), 2)),
    ];
    for fence in fences {
        let landings = [&right, &right, &left].map(|side| open_window(side, PAGE));
        let dma = Transfer::empty();
        left.write_to(ours.at(0), landings[0].token().at(0), PAGE, dma).unwrap();
        left.vwrite_to(&pattern(PAGE, 1), landings[1].token().at(0), dma).unwrap();
        left.read_from(landings[2].at(0), theirs.token().at(0), PAGE, dma).unwrap();
        right.fence(Initiator::This).and(left.fence(Initiator::Peer)).unwrap();
        assert!(landings.iter().all(|window| is_blank(window) == rig.is_software()));
        fence().unwrap();
        assert!(landings.iter().all(|window| contents(window) == pattern(PAGE, 1)));
    }
}

#[test]
fn no_late_transfer_is_lost_to_a_full_queue_or_a_close() {
    let rig = Rig::with(|software| software.land_late(true));
    let (left, right) = rig.pair();
    let (window, bytes) = (open_window(&right, 3000), pattern(3000, 1));
    for (at, byte) in bytes.iter().enumerate() {
        left.vwrite_to(&[*byte], window.token().at(at), Transfer::empty()).unwrap();
    }
    drop(left);
    assert!(contents(&window) == bytes);
}

#[test]
fn a_fence_finishes_what_a_process_killed_in_its_own_fence_began() {
    let rig = Rig::with(|software| software.land_late(true));
    let (left, right) = rig.pair();
    let (ours, theirs) = (filled(open_window(&left, MIB), 1), open_window(&right, MIB));
    let [landed, sign] = [0, PAGE].map(|at| window_at(&right, at, 1));
    let write = |to: &Window| {
        left.write_to(ours.at(0), to.token().at(0), to.len(), Transfer::empty()).unwrap()
    };
    // The newest lands first: once `sign` changes, `landed` is done with and the rest are not.
    (0..200).for_each(|_| write(&theirs));
    [&sign, &landed].into_iter().for_each(write);
    let child = Child::fork(|| {
        left.fence(Initiator::This).unwrap();
        take(&left, 1);
    });
    eventually(|| !is_blank(&sign));
    child.kill_and_before_reaping(|| left.fence(Initiator::This).unwrap());
    assert!(contents(&theirs) == contents(&ours));
    landed.unregister().unwrap();
    right.register_at(0, 1, Protection::all()).unwrap();
}
