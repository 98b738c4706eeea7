#![allow(unsafe_code)]

/// A span of about a millisecond. Telling which it is now takes two instructions, where the
/// cheapest clock takes thirty.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Moment(u32);

impl Moment {
    #[inline(always)]
    #[cfg(target_arch = "x86_64")]
    pub fn now() -> Self {
        let cycles;
        // SAFETY: it only reads the processor's cycle counter.
        unsafe {
            std::arch::asm!("rdtsc", "shrd eax, edx, 21", out("eax") cycles, out("edx") _, options(nomem, nostack))
        };
        Self(cycles)
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn now() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        Self((now.tv_sec * 1000 + now.tv_nsec / 1_000_000) as u32)
    }
}
