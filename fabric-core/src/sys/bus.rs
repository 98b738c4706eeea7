#![allow(unsafe_code)]

/// A full fence that also orders write-combining memory, such as a window across PCIe.
#[inline]
pub fn fence_bus() {
    // There `fence` is a locked instruction, which loads from such memory may pass.
    // SAFETY: every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_mfence()
    };
    // There `fence` orders accesses only as other processors see them, and a device is none.
    // SAFETY: it only waits.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dsb sy", options(nostack, preserves_flags))
    };
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}
