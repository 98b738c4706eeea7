use libc::{EADDRINUSE, EAGAIN, ECONNRESET, EINVAL, ENOMEM, ENXIO, EPERM, EXDEV};
use rustix::process::{Resource, Rlimit, setrlimit};
use selvedge_scif::*;

use crate::rig::*;

fn offset(window: &Window) -> u64 {
    window.token().raw_offset()
}

#[test]
fn a_window_has_any_length_and_starts_blank() {
    let (_rig, (left, _right)) = paired();
    for len in [0, 1, 1024, PAGE, PAGE + 1, 1, MIB + 7] {
        let window = open_window(&left, len);
        assert_eq!((window.len(), window.token().size()), (len, len as u64));
        assert!(is_blank(&window));
        assert!(fails(window.copy_in(len, b"x"), EINVAL).contains("outside"));
        filled(window, 1);
    }
    fails(left.register(usize::MAX, Protection::all()), ENOMEM);
}

#[test]
fn chosen_offsets_are_apart_and_pass_over_a_fixed_window() {
    let (_rig, (left, _right)) = paired();
    let first = open_window(&left, PAGE);
    let in_the_way = window_at(&left, offset(&first) as usize - 10 * MIB, 10 * MIB);
    let [second, third] = [0; 2].map(|_| open_window(&left, PAGE));
    assert!(offset(&second) < offset(&in_the_way));
    assert!(offset(&third) + (PAGE as u64) < offset(&second));
}

#[test]
fn a_fixed_offset_is_given_or_refused() {
    let (rig, (left, right)) = paired();
    let at = |offset, len| left.register_at(offset, len, Protection::all());
    let page = PAGE as u64;
    let _theirs = window_at(&right, 0, PAGE);
    let _kept = [0, 2 * page, 0x7f00_1234_5000, (1 << 62) - 2 * page].map(|wanted| {
        let window = at(wanted, 2 * PAGE).unwrap();
        assert_eq!(offset(&window), wanted);
        window
    });
    assert!(fails(at(0, 2 * PAGE), EADDRINUSE).contains("overlaps a window"));
    fails(at(3 * page, 2 * PAGE), EADDRINUSE);
    assert!(fails(at(MIB as u64 + 1, PAGE), EINVAL).contains("page boundary"));
    fails(at(1 << 63, PAGE), EINVAL);
    match rig.is_mpss4() {
        true => drop(at(1 << 62, PAGE).unwrap()),
        false => drop(fails(at(1 << 62, PAGE), EADDRINUSE)),
    }
}

#[test]
fn a_window_with_no_protection_takes_offsets_and_allows_nothing() {
    let (_rig, (left, right)) = paired();
    let window = right.register_at(0, PAGE, Protection::empty()).unwrap();
    let at = window.token().at(0);
    fails(right.register_at(0, PAGE, Protection::all()), EADDRINUSE);
    fails(left.vwrite_to(b"x", at, Transfer::SYNC), EPERM);
    fails(left.vread_from(&mut [0], at, Transfer::SYNC), EPERM);
    fails(left.signal(Initiator::This, Signal::remote(at, 1)), EPERM);
    fails(left.map_read_only(at, PAGE), EPERM);
}

#[test]
fn only_mpss4_holds_windows_to_the_limit_on_locked_memory() {
    let rig = Rig::new();
    let child = Child::fork(|| {
        let limit = Some(64 << 10);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        become_ordinary();
        let (left, _right) = rig.pair();
        let registered = left.register(MIB, Protection::all());
        match rig.is_mpss4() {
            true => {
                assert!(fails(registered, EAGAIN).contains("RLIMIT_MEMLOCK (ulimit -l) is 65536"))
            }
            false => drop(registered.unwrap()),
        }
    });
    child.succeeds();
}

#[test]
fn an_unregistered_window_is_out_of_reach_and_its_offset_free() {
    let (_rig, (left, right)) = paired();
    for round in 0..100 {
        let window = window_at(&right, 0, 4 * PAGE);
        let at = window.token().at(0);
        assert!(is_blank(&window));
        left.vwrite_to(b"x", at, Transfer::SYNC).unwrap();
        if round % 2 == 0 {
            window.unregister().unwrap()
        } else {
            drop(window)
        }
        assert!(fails(left.vwrite_to(b"x", at, Transfer::SYNC), ENXIO).contains("unregistered"));
    }
}

#[test]
fn everything_fails_once_the_peer_has_closed() {
    let (_rig, (left, right)) = paired();
    let (ours, theirs) = (open_window(&left, PAGE), open_window(&right, PAGE));
    let (at, mark) = (theirs.token().at(0), left.mark(Initiator::This).unwrap());
    left.write_to(ours.at(0), at, 8, Transfer::SYNC).unwrap();
    drop(right);
    await_hang_up(&left);
    fails(left.register(PAGE, Protection::all()), ECONNRESET);
    fails(left.write_to(ours.at(0), at, 8, Transfer::SYNC), ECONNRESET);
    fails(left.read_from(ours.at(0), at, 8, Transfer::SYNC), ECONNRESET);
    fails(left.mark(Initiator::This), ECONNRESET);
    fails(left.wait(mark), ECONNRESET);
    fails(left.signal(Initiator::This, Signal::local(ours.at(0), 1)), ECONNRESET);
    fails(left.map(at, PAGE), ECONNRESET);
    fails(ours.wait_for(0, 1, WATCHDOG), ECONNRESET);
    fails(ours.unregister(), ECONNRESET);
}

#[test]
fn a_token_is_refused_on_a_later_connection_between_the_same_ports() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    let (left, right) = rig.pair_at(&listener);
    let (old, ports) = (window_at(&right, 0, PAGE), (left.address(), left.peer()));
    let (old_local, old_mark) = (window_at(&left, 0, PAGE), left.mark(Initiator::This).unwrap());
    drop((left, right));
    let (left, right) = rig.pair_at(&listener);
    assert_eq!((left.address(), left.peer()), ports);
    let (ours, theirs) = (filled(window_at(&left, 0, PAGE), 1), window_at(&right, 0, PAGE));

    let write =
        |from: &Window, to: &Window| left.write_to(from.at(0), to.token().at(0), 8, Transfer::SYNC);
    assert!(fails(write(&ours, &old), EXDEV).contains("token belongs to another connection"));
    assert!(fails(write(&old_local, &theirs), EXDEV).contains("local window belongs to another"));
    assert!(fails(write(&ours, &ours), EXDEV).contains("this side's own window"));
    fails(left.map(old.token().at(0), PAGE), EXDEV);
    fails(left.signal(Initiator::This, Signal::remote(old.token().at(0), 1)), EXDEV);
    fails(left.wait(old_mark), EXDEV);
    assert!(is_blank(&theirs));
    write(&ours, &theirs).unwrap();
}

#[test]
fn a_token_survives_serialising_and_damage_is_named() {
    let (_rig, (left, _right)) = paired();
    let token = left.register(100, Protection::READ).unwrap().token();
    let mut bytes = token.to_bytes();
    assert_eq!(Token::from_bytes(&bytes), Ok(token));
    assert!(fails(Token::from_bytes(&bytes[..5]), EINVAL).contains("not 5"));
    bytes[0] = 9;
    assert!(fails(Token::from_bytes(&bytes), EINVAL).contains("format 9"));
}

#[test]
fn a_stopped_peer_holds_nothing_up() {
    let rig = Rig::new();
    let (connection, child) = rig.forked_peer(|connection| {
        let (window, theirs) = (open_window(&connection, MIB), take_token(&connection));
        connection.send_all(&window.token().to_bytes()).unwrap();
        while connection.write_to(window.at(0), theirs.at(0), MIB, Transfer::SYNC).is_ok() {}
    });
    let window = open_window(&connection, MIB);
    connection.send_all(&window.token().to_bytes()).unwrap();
    let theirs = take_token(&connection);
    child.stop();
    window.unregister().unwrap();
    let window = open_window(&connection, MIB);
    connection.read_from(window.at(0), theirs.at(0), MIB, Transfer::SYNC).unwrap();
    drop(connection.map(theirs.at(0), MIB).unwrap());
    child.kill();
}

#[test]
fn unknown_protection_bits_are_refused() {
    let (_rig, (left, _right)) = paired();
    for bits in [4, 7] {
        let refusal = fails(left.register(PAGE, Protection::from_bits_retain(bits)), EINVAL);
        assert!(refusal.contains("other than READ and WRITE"));
    }
}

#[test]
fn the_rest_of_a_windows_last_page_is_out_of_reach() {
    let (_rig, (left, right)) = paired();
    let [short, whole] = [100, PAGE].map(|len| filled(open_window(&left, len), 1));
    let [their_short, their_whole] = [100, PAGE].map(|len| open_window(&right, len));
    let (token, sync) = (their_short.token(), Transfer::SYNC);
    for (outcome, side) in [
        (left.write_to(whole.at(0), token.at(0), 101, sync), "peer's"),
        (left.write_to(short.at(0), their_whole.token().at(0), 101, sync), "local"),
        (left.read_from(short.at(100), their_whole.token().at(0), 1, sync), "local"),
        (left.vwrite_to(b"x", token.at(PAGE - 1), sync), "peer's"),
        (left.vread_from(&mut [0; 2], token.at(99), sync), "peer's"),
        (left.signal(Initiator::This, Signal::remote(token.at(96), 1)), "peer's"),
        (left.signal(Initiator::This, Signal::local(short.at(96), 1)), "local"),
        (left.map(token.at(0), 101).map(drop), "peer's"),
    ] {
        assert!(fails(outcome, ENXIO).contains(&format!("end of the {side} window of 100 bytes")));
    }
    assert!(is_blank(&their_short) && is_blank(&their_whole));
    fails(left.map_read_only(token.at(0), 100).unwrap().copy_out(100, &mut [0]), EINVAL);
    left.write_to(short.at(0), token.at(0), 100, sync).unwrap();
}

fn assert_reaches_nothing(connection: &Connection, stale: Token) {
    let (own, at, sync) = (filled(open_window(connection, 8), 1), stale.at(0), Transfer::SYNC);
    for outcome in [
        connection.vwrite_to(b"x", at, sync),
        connection.vread_from(&mut [0], at, sync),
        connection.write_to(own.at(0), at, 8, sync),
        connection.read_from(own.at(0), at, 8, sync),
        connection.signal(Initiator::This, Signal::remote(at, 1)),
        connection.map(at, 8).map(drop),
        connection.map_read_only(at, 8).map(drop),
    ] {
        assert!(fails(outcome, ENXIO).contains("unregistered"));
    }
}

#[test]
fn a_stale_token_reaches_no_later_window() {
    let (_rig, (left, right)) = paired();
    let makers: [&dyn Fn() -> Window; 2] =
        [&|| open_window(&right, PAGE), &|| window_at(&right, 0, PAGE)];
    for make in makers {
        let stale = Token::from_bytes(&make().token().to_bytes()).unwrap();
        let next = make();
        assert_reaches_nothing(&left, stale);
        assert!(is_blank(&next));
        left.vwrite_to(b"x", next.token().at(0), Transfer::SYNC).unwrap();
    }
}

#[test]
fn a_stale_token_reaches_no_window_of_another_process() {
    let (_rig, (left, right)) = paired();
    let child = Child::fork(|| {
        take(&right, 1);
        let window = open_window(&right, PAGE);
        right.send_all(b".").unwrap();
        take(&right, 1);
        assert!(is_blank(&window));
    });
    let stale = open_window(&right, PAGE).token();
    left.send_all(b".").unwrap();
    take(&left, 1);
    assert_reaches_nothing(&left, stale);
    left.send_all(b".").unwrap();
    child.succeeds();
}

#[test]
fn an_offset_that_was_chosen_once_cannot_be_asked_for() {
    let (_rig, (left, _right)) = paired();
    let spent = offset(&open_window(&left, PAGE));
    fails(left.register_at(spent, PAGE, Protection::all()), EADDRINUSE);
}
