//! The accesses in assembly.

use std::arch::asm;

use super::Width;

/// # Safety
/// `len` bytes are readable at `from` and writable at `to`. They may overlap.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // The C library has the fastest loop for each processor.
    // SAFETY: the caller's promise. Without `nostack`, the stack is fit for a call.
    unsafe {
        asm!(
            "call qword ptr [rip + {}@GOTPCREL]", sym libc::memmove,
            in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"),
        );
    }
}

/// Copies from the first line to the last, and so in the order in which another core's lines arrive.
///
/// # Safety
/// As for [`copy`], with at least 256 bytes, which do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_forward(from: *const u8, to: *mut u8, len: usize) {
    /// Copies a block of four vectors, and goes on to aligned places. The last block ends at the last byte.
    macro_rules! in_blocks {
        ($width:literal, $load:literal, $store:literal) => {{
            let (last, step) = (len - 4 * $width, 4 * $width - to.addr() % $width);
            asm!(
                "2:", ".irp i, 0, 1, 2, 3", $load, $store, ".endr",
                "add rsi, rcx", "add rdi, rcx", "mov ecx, {block}", "cmp rdi, rdx", "jb 2b",
                "mov rsi, rax", "mov rdi, rdx",
                ".irp i, 0, 1, 2, 3", $load, $store, ".endr",
                "vzeroupper",
                in("rsi") from, in("rdi") to, in("rcx") step, in("rax") from.add(last), in("rdx") to.add(last),
                block = const 4 * $width, clobber_abi("C"), options(nostack),
            )
        }};
    }
    // SAFETY: the processor has these vectors, and no block starts past the last.
    unsafe {
        // Processors that have AVX-512 but not this part of it slow their clock for wide vectors.
        if is_x86_feature_detected!("avx512vbmi2") {
            in_blocks!(64, r"vmovdqu64 zmm\i, [rsi + 64 * \i]", r"vmovdqu64 [rdi + 64 * \i], zmm\i")
        } else if is_x86_feature_detected!("avx") {
            in_blocks!(32, r"vmovdqu ymm\i, [rsi + 32 * \i]", r"vmovdqu [rdi + 32 * \i], ymm\i")
        } else {
            copy(from, to, len)
        }
    }
}

/// # Safety
/// As for [`copy`], with at most [`SHORT`](super::SHORT) bytes, and nobody else uses those at `to`.
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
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

/// A sequentially consistent load.
///
/// # Safety
/// The bytes are readable, and aligned to their width.
#[inline]
pub(crate) unsafe fn load(at: *mut u8, width: Width) -> u64 {
    let value;
    macro_rules! load {
        ($instruction:literal) => {
            asm!($instruction, out(reg) value, in(reg) at, options(nostack, preserves_flags))
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            Width::One => load!("movzx {:e}, byte ptr [{}]"),
            Width::Two => load!("movzx {:e}, word ptr [{}]"),
            Width::Four => load!("mov {:e}, [{}]"),
            Width::Eight => load!("mov {}, [{}]"),
        }
    }
    value
}

/// Stores `new` if `expected` is there, and returns what was. It is sequentially consistent.
///
/// # Safety
/// The bytes are writable, and aligned to their width, which `expected` fits.
#[inline]
pub(crate) unsafe fn compare_exchange(at: *mut u8, width: Width, expected: u64, new: u64) -> u64 {
    let found;
    macro_rules! exchange {
        ($instruction:literal) => {
            asm!($instruction, in(reg) at, in(reg) new, inout("rax") expected => found, options(nostack))
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            Width::One => exchange!("lock cmpxchg [{}], {:l}"),
            Width::Two => exchange!("lock cmpxchg [{}], {:x}"),
            Width::Four => exchange!("lock cmpxchg [{}], {:e}"),
            Width::Eight => exchange!("lock cmpxchg [{}], {}"),
        }
    }
    found
}

/// Stores eight bytes in one piece, with no fence.
///
/// # Safety
/// They are writable and aligned.
#[inline]
pub(crate) unsafe fn store_word(at: *mut u8, value: u64) {
    // SAFETY: the caller's promise.
    unsafe { asm!("mov [{}], {}", in(reg) at, in(reg) value, options(nostack, preserves_flags)) }
}
