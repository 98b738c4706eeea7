//! A copy that leaves nothing in this core's cache.
#![allow(unsafe_code)]

use selvedge_core::provider::Span;

/// Its stores are done before any that follow.
///
/// # Safety
/// As for [`Span::copy_to_raw`], and the two do not overlap.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(bytes: Span<'_>, to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(bytes.len());
    let end = start + (bytes.len() - start) / LINE * LINE;
    // SAFETY: every access lies within the length, and the streamed ones are whole, aligned lines.
    unsafe {
        for at in (start..end).step_by(LINE) {
            let (from, to) =
                (bytes.as_ptr().add(at).cast::<__m128i>(), to.add(at).cast::<__m128i>());
            (0..LINE / size_of::<__m128i>())
                .for_each(|part| _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part))));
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
