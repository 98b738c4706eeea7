//! Buffers and registered memory, through their public methods.

use std::io::{Read, Write};

use selvedge_core::provider::Carver;
use selvedge_core::{AtomicOp, Buffer, Error, Memory, SharedBuffer};

fn text(bytes: &str) -> Buffer {
    bytes.as_bytes().into()
}

#[test]
fn a_buffer_is_one_word_even_when_optional() {
    assert_eq!(size_of::<Option<Buffer>>(), size_of::<usize>());
}

#[test]
fn a_range_is_selected_within_the_whole() {
    let mut buffer = text("abcdef");
    buffer.select(2..5).unwrap();
    assert_eq!(&*buffer, b"cde");
    assert!(buffer.select(2..7).is_err() && buffer.select(..=usize::MAX).is_err());
    buffer.select(1..).unwrap();
    assert_eq!(buffer.into_vec(), b"bcdef");
}

#[test]
fn changing_a_view_leaves_the_shared_bytes_alone() {
    let shared = SharedBuffer::new(text("abcd"));
    let mut view = shared.slice(1..3).unwrap();
    view.write_at(0, b"??".into());
    view[0] = b'X';
    assert_eq!((&*view, &*shared), (&b"Xc"[..], &b"abcd"[..]));
    assert!(shared.into_inner().is_ok());
}

#[test]
fn a_chain_scatters_over_its_parts() {
    let inner = Buffer::chain([text(""), text("cd")]);
    assert_eq!(&*inner, b"cd");
    let mut chain = Buffer::chain([text("ab"), inner, text("efg")]);
    assert_eq!(&*chain, b"abcdefg");
    chain.select(1..6).unwrap();
    chain.write_at(0, b"1234567".into());
    assert_eq!(&*chain, b"12345");
    let parts: Vec<_> = chain.into_parts().iter().map(|part| part.to_vec()).collect();
    assert_eq!(parts, [&b"a1"[..], b"23", b"45g"]);
}

#[test]
fn carved_pieces_are_apart_and_rejoin() {
    let mut carver = Carver::new(Buffer::zeroed(5));
    let (mut first, mut second) = (carver.cut(2), carver.cut(9));
    first.fill(1);
    second.fill(2);
    drop(carver);
    let second = second.into_whole().unwrap_err();
    drop(first);
    assert_eq!(&*second.into_whole().unwrap(), [1, 1, 2, 2, 2]);
}

#[test]
fn memory_checks_range_and_alignment() {
    let memory = Memory::new(16).unwrap();
    assert_eq!(memory.atomic(8, AtomicOp::Diff, 2i32), Ok(0));
    assert_eq!(memory.load::<i32>(8), Ok(-2));
    assert!(memory.load::<u64>(4).is_err() && memory.load::<u8>(16).is_err());
    assert!(memory.copy_in(usize::MAX, b"ab").is_err());
}

#[test]
fn memory_moves_to_and_from_an_fd() {
    let (memory, (mut reader, mut writer)) = (Memory::new(8).unwrap(), std::io::pipe().unwrap());
    writer.write_all(b"abc").unwrap();
    assert_eq!(memory.read_fd(&reader, 1, 7), Ok(3));
    assert_eq!(memory.write_fd(&writer, 0, 3), Ok(3));
    let mut back = [9; 3];
    reader.read_exact(&mut back).unwrap();
    assert_eq!(&back, b"\0ab");
}

#[test]
fn a_local_swap_needs_its_comparison() {
    let memory = Memory::new(8).unwrap();
    assert!(matches!(memory.atomic(0, AtomicOp::SwapIfEq, 5u64), Err(Error::Invalid(_))));
    let swap =
        |operand: u64, compare| memory.compare_atomic(0, AtomicOp::SwapIfEq, operand, compare);
    assert_eq!([swap(5, 1), swap(6, 0), memory.load(0)], [Ok(0), Ok(0), Ok(6)]);
}

#[test]
fn copies_and_atomics_of_every_size_can_race() {
    const ROUNDS: u64 = 50_000;
    let memory = Memory::new(4096).unwrap();
    std::thread::scope(|scope| {
        // Both add to the word's lower half, in turns that neither may lose.
        let low_half = if cfg!(target_endian = "little") { 0 } else { 4 };
        let add_narrow = || memory.atomic(low_half, AtomicOp::Sum, 1u32).unwrap();
        scope.spawn(|| (0..ROUNDS).map(|_| memory.atomic(0, AtomicOp::Sum, 1u64).unwrap()).max());
        scope.spawn(|| {
            for round in 0..ROUNDS {
                memory.copy_in(8, &[if round % 2 == 0 { 0xff } else { 0 }; 4088]).unwrap();
            }
        });
        for round in 0..ROUNDS as usize {
            add_narrow();
            let seen = memory.span(0, 8 + round % 4088).unwrap().to_vec();
            assert!(seen[8..].iter().all(|byte| [0, 0xff].contains(byte)));
        }
    });
    assert_eq!(memory.load(0), Ok(2 * ROUNDS));
}
