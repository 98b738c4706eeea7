use libc::{EADDRINUSE, EINVAL, ENXIO, EPERM};
use selvedge_scif::*;

use crate::rig::*;

#[test]
fn stores_are_seen_both_ways() {
    let (_rig, (left, right)) = paired();
    let chosen = open_window(&right, 3 * PAGE);
    let part = left.map(chosen.token().at(PAGE), 100).unwrap();
    part.store(8, 1).unwrap();
    chosen.store(PAGE, 2).unwrap();
    assert_eq!((chosen.load(PAGE + 8), part.load(0), part.len()), (Ok(1), Ok(2), 100));
    assert!(fails(part.store(4, 1), EINVAL).contains("multiple of 8"));
    assert!(fails(part.store(96, 1), EINVAL).contains("outside"));

    let adjacent = [0, 1].map(|page| filled(window_at(&right, page * PAGE, PAGE), page as u8));
    let both = left.map(adjacent[0].token().at(0), 2 * PAGE).unwrap();
    assert_eq!(contents(&both), [pattern(PAGE, 0), pattern(PAGE, 1)].concat());
}

#[test]
fn a_mapping_needs_a_whole_range_from_a_page_boundary() {
    let (_rig, (left, right)) = paired();
    let (window, _own) = (window_at(&right, 0, PAGE), window_at(&left, MIB, PAGE));
    fails(left.map(window.token().at(0), 2 * PAGE), ENXIO);
    fails(left.map(RemoteOffset::from_raw(MIB as u64), PAGE), ENXIO);
    fails(left.map(window.token().at(8), 8), EINVAL);
    fails(left.map(window.token().at(0), 0), EINVAL);
}

#[test]
fn a_mapping_has_at_most_its_windows_protection() {
    let (_rig, (left, right)) = paired();
    let window = filled(right.register(PAGE, Protection::READ).unwrap(), 1);
    fails(left.map(window.token().at(0), PAGE), EPERM);
    let (mapping, mut bytes) = (left.map_read_only(window.token().at(0), PAGE).unwrap(), [0; PAGE]);
    mapping.copy_out(0, &mut bytes).unwrap();
    assert_eq!(bytes[..], contents(&window));
    fails(mapping.copy_out(1, &mut bytes), EINVAL);
}

#[test]
fn a_mapped_window_outlives_its_unregistering() {
    let (_rig, (left, right)) = paired();
    let window = filled(window_at(&right, 0, PAGE), 1);
    let at = window.token().at(0);
    let first = left.map(at, PAGE).unwrap();
    window.unregister().unwrap();
    assert_eq!(contents(&first), pattern(PAGE, 1));
    left.vwrite_to(&7u64.to_le_bytes(), at, Transfer::SYNC).unwrap();
    let second = left.map(at, PAGE).unwrap();
    drop(first);
    assert_eq!(second.load(0), Ok(7));
    fails(right.register_at(0, PAGE, Protection::all()), EADDRINUSE);
    drop(second);
    eventually(|| {
        left.vwrite_to(b"x", at, Transfer::SYNC).is_err_and(|error| error.errno() == ENXIO)
    });
    eventually(|| right.register_at(0, PAGE, Protection::all()).is_ok());
}

#[test]
fn a_mapping_keeps_the_connection_open() {
    let (_rig, (left, right)) = paired();
    let window = open_window(&right, PAGE);
    let mapping = left.map(window.token().at(0), PAGE).unwrap();
    drop(left);
    mapping.store(0, 1).unwrap();
    assert_eq!(
        (window.load(0), right.poll(Ready::RECV, Some(BRIEFLY))),
        (Ok(1), Ok(Ready::empty()))
    );
    drop(mapping);
    await_hang_up(&right);
}

#[test]
fn a_mapping_outlives_its_owners_close() {
    let (_rig, (left, right)) = paired();
    let window = filled(open_window(&right, PAGE), 1);
    let mapping = left.map(window.token().at(0), PAGE).unwrap();
    drop((right, window));
    await_hang_up(&left);
    assert_eq!(contents(&mapping), pattern(PAGE, 1));
}
