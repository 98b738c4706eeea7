#![allow(unsafe_code)]

/// Has the compiler read `value` again when it is next used, rather than keep its parts in registers.
/// Unlike `black_box`, it takes no instruction.
#[inline(always)]
pub(crate) fn reload<T>(value: &mut T) {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", in(reg) value, options(nostack, preserves_flags)) };
}
