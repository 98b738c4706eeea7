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
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}
