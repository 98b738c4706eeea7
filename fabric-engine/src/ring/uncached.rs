//! A copy that leaves nothing in this core's cache.
#![allow(unsafe_code)]

use selvedge_core::provider::Span;

/// Its stores are done before any that follow.
///
/// # Safety
/// As for [`Span::copy_to_raw`], and the two do not overlap.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(bytes: Span<'_>, to: *mut u8) {
    use std::arch::asm;
    use std::arch::x86_64::_mm_sfence;

    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(bytes.len());
    let end = start + (bytes.len() - start) / LINE * LINE;
    // SAFETY: every access lies within the length, and the streamed ones are whole, aligned lines.
    unsafe {
        for at in (start..end).step_by(LINE) {
            // In assembly, since others may be changing the bytes.
            asm!(
                ".irp part, 0, 16, 32, 48",
                "movups {word}, [{from} + \\part]",
                "movntps [{to} + \\part], {word}",
                ".endr",
                from = in(reg) bytes.as_ptr().add(at),
                to = in(reg) to.add(at),
                word = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
        }
        bytes.take(start).copy_to_raw(to);
        bytes.skip(end).copy_to_raw(to.add(end));
        _mm_sfence();
    }
}

/// # Safety
/// As for [`Span::copy_to_raw`].
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn copy(bytes: Span<'_>, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { bytes.copy_to_raw(to) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_copies_those_bytes_and_no_others_at_any_alignment() {
        let bytes: Vec<_> = (1..=255).collect();
        for (len, at) in (0..=bytes.len()).flat_map(|len| (0..64).map(move |at| (len, at))) {
            let (mut copied, mut expected) = ([0; 400], [0; 400]);
            expected[at..at + len].copy_from_slice(&bytes[..len]);
            // SAFETY: the array has room, and is not the source.
            unsafe { super::copy((&bytes[..len]).into(), copied[at..].as_mut_ptr()) };
            assert_eq!(copied, expected, "{len} bytes to {at}");
        }
    }
}
