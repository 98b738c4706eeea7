//! Copies of bytes that another thread or process may be changing.
//!
//! A plain access to such bytes is a data race. These are machine code that the compiler can't see
//! into, and act as relaxed atomic accesses of single bytes, in any order.
#![allow(unsafe_code)]

use std::arch::asm;

/// # Safety
/// `len` bytes are readable at `from` and writable at `to`. They may overlap.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let mut memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the caller's promise. The assembly is empty, and only hides which function is called.
    unsafe {
        asm!("/* {} */", inout(reg) memmove, options(nostack, preserves_flags));
        memmove(to.cast(), from.cast(), len);
    }
}

/// The most that [`copy_short`] takes. So few bytes are not worth a call, and the registers that it would spill.
pub(super) const SHORT: usize = 32;

/// # Safety
/// As for [`copy`], with at most [`SHORT`] bytes, and nobody else uses those at `to`.
#[inline(always)]
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first word and the last, for a length from one word to two.
    macro_rules! ends {
        ($word:ty, $class:ident, $load:literal) => {{
            let (front, back): ($word, $word);
            asm!(concat!($load, ", [{}]"), out($class) front, in(reg) from, options(nostack, readonly, preserves_flags));
            asm!(concat!($load, ", [{} + {} - {}]"), out($class) back, in(reg) from, in(reg) len, const size_of::<$word>(), options(nostack, readonly, preserves_flags));
            to.cast::<$word>().write_unaligned(front);
            to.add(len - size_of::<$word>()).cast::<$word>().write_unaligned(back);
        }};
    }
    // SAFETY: each access lies within `len` bytes, and both loads come before the stores.
    unsafe {
        if len == 8 {
            // The commonest message is one word.
            let word: u64;
            asm!("mov {}, [{}]", out(reg) word, in(reg) from, options(nostack, readonly, preserves_flags));
            to.cast::<u64>().write_unaligned(word);
        } else if len >= 16 {
            ends!(std::arch::x86_64::__m128i, xmm_reg, "movups {}");
        } else if len >= 8 {
            ends!(u64, reg, "mov {}");
        } else if len >= 4 {
            ends!(u32, reg, "mov {:e}");
        } else if len >= 2 {
            ends!(u16, reg, "mov {:x}");
        } else if len == 1 {
            ends!(u8, reg_byte, "mov {}");
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use copy as copy_short;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_copy_is_a_move_at_every_length_and_overlap() {
        let bytes: [u8; 3 * SHORT] = std::array::from_fn(|at| at as u8);
        for (len, to) in (0..=SHORT).flat_map(|len| (0..=2 * SHORT).map(move |to| (len, to))) {
            let (mut copied, mut expected) = (bytes, bytes);
            expected.copy_within(SHORT..SHORT + len, to);
            let start = copied.as_mut_ptr();
            // SAFETY: both ranges lie within the array.
            unsafe { copy_short(start.add(SHORT), start.add(to), len) };
            assert_eq!(copied, expected, "{len} bytes to {to}");
        }
    }
}
