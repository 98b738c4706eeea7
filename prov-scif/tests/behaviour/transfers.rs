use libc::{ENXIO, EPERM};
use selvedge_scif::*;

use crate::rig::*;

const SYNC: Transfer = Transfer::SYNC;

#[test]
fn each_form_changes_exactly_its_bytes_with_any_flags() {
    let (_rig, (left, right)) = paired();
    let (len, from, to) = (2 * PAGE + 13, 7, 61);
    let source = &pattern(3 * PAGE, 1)[from..from + len];
    let expected = [&vec![0; to], source, &vec![0; 3 * PAGE - to - len]].concat();
    let (ours, theirs) =
        (filled(open_window(&left, 3 * PAGE), 1), filled(open_window(&right, 3 * PAGE), 1));
    // The drivers refuse an unknown flag only if it comes alone, so the API drops it.
    let unknown = [16, 17].map(Transfer::from_bits_retain);
    for how in Transfer::all().iter().chain([Transfer::empty(), Transfer::all()]).chain(unknown) {
        let [written, vwritten] = [0; 2].map(|_| open_window(&right, 3 * PAGE));
        let (read, mut vread) = (open_window(&left, 3 * PAGE), vec![0; 3 * PAGE]);
        left.write_to(ours.at(from), written.token().at(to), len, how).unwrap();
        left.vwrite_to(source, vwritten.token().at(to), how).unwrap();
        left.read_from(read.at(to), theirs.token().at(from), len, how).unwrap();
        left.vread_from(&mut vread[to..to + len], theirs.token().at(from), how).unwrap();
        left.fence(Initiator::This).unwrap();
        for landed in [contents(&written), contents(&vwritten), contents(&read), vread] {
            assert!(landed == expected, "with {how:?}");
        }
    }
    assert_eq!(right.poll(Ready::RECV, NOW), Ok(Ready::empty()));
}

#[test]
fn no_bytes_and_read_only_memory_can_be_written() {
    let (_rig, (left, right)) = paired();
    let window = open_window(&right, 8);
    left.vwrite_to(b"", window.token().at(8), SYNC).unwrap();
    left.vread_from(&mut [], window.token().at(8), SYNC).unwrap();
    left.vwrite_to(b"constant", window.token().at(0), SYNC).unwrap();
    assert_eq!(contents(&window), b"constant");
}

#[test]
fn a_raw_offset_works_and_a_pointer_is_explained() {
    let (_rig, (left, right)) = paired();
    let (ours, theirs) = (filled(open_window(&left, PAGE), 1), open_window(&right, PAGE));
    let write = |offset| left.write_to(ours.at(0), RemoteOffset::from_raw(offset), PAGE, SYNC);
    for wrong in [(&raw const theirs).addr() as u64, -4096i64 as u64] {
        let explanation = format!(
            "offset {wrong:#x} lies in no window of the peer; offsets come from its register call"
        );
        assert!(fails(write(wrong), ENXIO).contains(&explanation));
    }
    assert!(is_blank(&theirs));
    write(theirs.token().raw_offset()).unwrap();
    assert_eq!(contents(&theirs), contents(&ours));
}

#[test]
fn a_range_may_cross_adjacent_windows_but_no_gap() {
    let (_rig, (left, right)) = paired();
    let ours = [0, 1].map(|page| filled(window_at(&left, page * PAGE, PAGE), page as u8));
    let theirs = [0, 1, 3].map(|page| window_at(&right, page * PAGE, PAGE));
    let write =
        |from: &Window, to: &Window, len| left.write_to(from.at(0), to.token().at(0), len, SYNC);
    let past = |side| format!("run past the end of the {side} window of 4096 bytes");
    assert!(fails(write(&ours[1], &theirs[0], PAGE + 1), ENXIO).contains(&past("local")));
    fails(write(&ours[0], &theirs[1], 2 * PAGE), ENXIO);
    assert!(
        fails(left.vwrite_to(&[1; 3 * PAGE], theirs[1].token().at(0), SYNC), ENXIO)
            .contains(&past("peer's"))
    );
    fails(left.vread_from(&mut [0; 2], theirs[2].token().at(PAGE - 1), SYNC), ENXIO);
    fails(left.read_from(ours[0].at(usize::MAX), theirs[0].token().at(0), 1, SYNC), ENXIO);
    assert!(theirs.iter().all(|window| is_blank(window)));
    write(&ours[0], &theirs[0], 2 * PAGE).unwrap();
    assert_eq!(
        [0, 1].map(|page| contents(&theirs[page])),
        [0, 1].map(|page| contents(&ours[page]))
    );
}

#[test]
fn a_driver_copies_part_of_a_long_misaligned_transfer_that_fails() {
    let (rig, (left, right)) = paired();
    let (ours, mut memory) = (filled(open_window(&left, 8 * MIB + 1), 1), vec![1; 9 * MIB]);
    let line = memory.as_ptr().align_offset(64);
    for from in [0, 1] {
        let [written, vwritten] = [0, 16 * MIB].map(|at| window_at(&right, at, 4 * MIB));
        let memory = &mut memory[line + from..][..8 * MIB];
        fails(left.write_to(ours.at(from), written.token().at(0), 8 * MIB, SYNC), ENXIO);
        fails(left.vwrite_to(&*memory, vwritten.token().at(0), SYNC), ENXIO);
        let is_untouched = from == 0 || rig.is_software();
        assert_eq!([is_blank(&written), is_blank(&vwritten)], [is_untouched; 2]);

        // What a failed read does copy is there on return, with no fence.
        let blank = window_at(&right, 32 * MIB, 4 * MIB);
        fails(left.vread_from(memory, blank.token().at(0), Transfer::empty()), ENXIO);
        let copied = memory.iter().take_while(|byte| **byte == 0).count();
        assert_eq!(copied, if is_untouched { 0 } else { 4 * MIB });
    }
}

#[test]
fn a_source_needs_read_and_a_destination_write_on_both_sides() {
    let (_rig, (left, right)) = paired();
    let rights = [Protection::READ, Protection::WRITE];
    let [[our_source, our_sink], [their_source, their_sink]] =
        [&left, &right].map(|side| rights.map(|rights| side.register(PAGE, rights).unwrap()));
    let write = |from: &Window, to: &Window| left.write_to(from.at(0), to.token().at(0), 8, SYNC);
    let read = |to: &Window, from: &Window| left.read_from(to.at(0), from.token().at(0), 8, SYNC);
    write(&our_source, &their_sink).unwrap();
    read(&our_sink, &their_source).unwrap();
    for (outcome, side, lacking) in [
        (write(&our_sink, &their_sink), "local", "READ"),
        (write(&our_source, &their_source), "peer's", "WRITE"),
        (read(&our_source, &their_source), "local", "WRITE"),
        (read(&our_sink, &their_sink), "peer's", "READ"),
        (left.vwrite_to(b"x", their_source.token().at(0), SYNC), "peer's", "WRITE"),
        (left.vread_from(&mut [0], their_sink.token().at(0), SYNC), "peer's", "READ"),
    ] {
        let explanation = format!("the {side} window was registered without {lacking}");
        assert!(fails(outcome, EPERM).contains(&explanation));
    }
}

#[test]
fn the_loopback_lands_at_once_and_so_hides_a_missing_fence() {
    let (_rig, (left, right)) = paired();
    let window = open_window(&right, 1);
    left.vwrite_to(b"x", window.token().at(0), Transfer::empty()).unwrap();
    assert_eq!(contents(&window), b"x");
}
