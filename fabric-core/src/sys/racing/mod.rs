//! Accesses to bytes that another thread or process may be changing.
//!
//! In Rust, such an access is undefined if it is plain or volatile, and also if it is atomic and
//! meets one of another size. The processor defines them all, so each of these is machine code that
//! the compiler can't see into. A copy gives each byte a value that its source had during the call.
#![allow(unsafe_code)]

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(not(target_arch = "x86_64"))]
use portable as machine;
#[cfg(target_arch = "x86_64")]
use x86_64 as machine;

pub(crate) use machine::{compare_exchange, copy, load, store_word};
pub(super) use machine::{copy_forward, copy_short};

/// The most that [`copy_short`] takes. So few bytes are not worth a call, and the registers that it would spill.
pub(super) const SHORT: usize = 32;

/// The size of an atomic access. Values are in the low bits of a word.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Width {
    One = 1,
    Two = 2,
    Four = 4,
    Eight = 8,
}

impl Width {
    pub fn of(size: usize) -> Self {
        match size {
            1 => Self::One,
            2 => Self::Two,
            4 => Self::Four,
            _ => Self::Eight,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_copy_is_a_move_at_every_length_and_overlap() {
        let bytes: [u8; 3 * SHORT] = std::array::from_fn(|at| at as u8);
        for (len, to) in (0..=SHORT).flat_map(|len| (0..=2 * SHORT).map(move |to| (len, to))) {
            for copy in [copy_short, portable::copy_short, copy] {
                let (mut copied, mut expected) = (bytes, bytes);
                expected.copy_within(SHORT..SHORT + len, to);
                let start = copied.as_mut_ptr();
                // SAFETY: both ranges lie within the array.
                unsafe { copy(start.add(SHORT), start.add(to), len) };
                assert_eq!(copied, expected, "{len} bytes to {to}");
            }
        }
    }

    #[test]
    fn a_forward_copy_writes_just_its_bytes_at_every_length_and_alignment() {
        let bytes: Vec<u8> = (0..1024).map(|at| (at % 251 + 1) as u8).collect();
        for (len, to) in (256..=800).flat_map(|len| (0..64).map(move |to| (len, to))) {
            for copy in [copy_forward, portable::copy_forward] {
                let (from, mut copied, mut expected) = (&bytes[len % 7..], [0; 1024], [0; 1024]);
                expected[to..to + len].copy_from_slice(&from[..len]);
                // SAFETY: both ranges lie within their own arrays.
                unsafe { copy(from.as_ptr(), copied.as_mut_ptr().add(to), len) };
                assert!(copied == expected, "{len} bytes to {to}");
            }
        }
    }

    #[test]
    fn an_atomic_touches_only_its_own_bytes() {
        type Machine = (
            unsafe fn(*mut u8, u64),
            unsafe fn(*mut u8, Width) -> u64,
            unsafe fn(*mut u8, Width, u64, u64) -> u64,
        );
        let machines: [Machine; 2] = [
            (store_word, load, compare_exchange),
            (portable::store_word, portable::load, portable::compare_exchange),
        ];
        for (store_word, load, compare_exchange) in machines {
            for size in [1, 2, 4, 8] {
                let (mut word, width, ones) = (0u64, Width::of(size), u64::MAX >> (64 - 8 * size));
                let at = (&raw mut word).cast();
                // SAFETY: the word is aligned, and as wide as any access.
                unsafe {
                    store_word(at, u64::MAX);
                    assert_eq!([compare_exchange(at, width, 1, 2), load(at, width)], [ones; 2]);
                    assert_eq!([compare_exchange(at, width, ones, 0), load(at, width)], [ones, 0]);
                }
                assert_eq!(word.count_zeros() as usize, 8 * size);
            }
        }
    }
}
