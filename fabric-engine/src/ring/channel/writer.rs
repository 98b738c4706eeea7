//! Writes a ring.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use selvedge_core::provider::Span;

use super::cursor::Cursor;
use super::{Channel, LAP, LEAD, LINE, RESERVE, RING, SHORT, WRAP, lead};
use crate::ring::prefetch::{self, LONGER_LEADS, SHORT_LEADS, Spoke};
use crate::ring::{Bell, uncached};
use crate::wire::{Caching, Outgoing};

/// Frames of up to this size come in bursts, as short ones do.
const FEW_LINES: usize = 8 * LINE;

/// Writes frames of one line each, while the ring is clear for them. The channel learns of them when it is dropped.
pub(in crate::ring) struct ShortWriter<'a> {
    channel: &'a mut Channel,
    cursor: Cursor,
    clear_until: u64,
}

impl ShortWriter<'_> {
    /// Copies a frame in, or returns false if that takes [`Channel::push`].
    #[inline(always)]
    pub fn push(&mut self, frame: Outgoing<'_>) -> bool {
        let Cursor { position, line } = self.cursor;
        if frame.payload_len() > SHORT || position >= self.clear_until {
            return false;
        }
        Channel::write(line, line.wrapping_add(LEAD), frame);
        self.cursor.publish(frame.payload_len() as u32);
        self.cursor = self.cursor.after(1);
        self.channel.rhythm.spoke(Spoke::Briefly);
        self.channel.rhythm.wrote(line, SHORT_LEADS);
        true
    }
}

impl Drop for ShortWriter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        (self.channel.written, self.channel.write_line) = (self.cursor.position, self.cursor.line);
    }
}

impl Channel {
    /// `None` if it would take no frame.
    #[inline(always)]
    pub(in crate::ring) fn short_writer(&mut self) -> Option<ShortWriter<'_>> {
        let (position, clear_until) = (self.written, self.clear_until);
        if position >= clear_until || self.seems_closed() {
            return None;
        }
        Some(ShortWriter {
            cursor: Cursor { position, line: self.write_line },
            clear_until,
            channel: self,
        })
    }

    /// Copies any frame in, or returns false if the ring is too full or the peer has closed.
    ///
    /// # Panics
    /// If the payload is longer than any frame of this channel holds.
    #[inline(always)]
    pub(in crate::ring) fn push(&mut self, frame: Outgoing<'_>) -> bool {
        let len = frame.payload_len();
        let size =
            self.ours.footprint(len).expect("the frame is no larger than the transport's shape");
        let at = self.written as usize % RING;
        let skipped = if at + size > LAP { RING - at } else { 0 };
        let (position, end) =
            (self.written + skipped as u64, self.written + (skipped + size) as u64);
        let wanted = end + if frame.handling.is_answer { 0 } else { RESERVE as u64 };
        if (wanted > self.write_limit && wanted > self.refresh_limit()) || self.seems_closed() {
            self.wanted = wanted;
            return false;
        }
        if skipped > 0 {
            self.fence_if_across_bus();
            self.commit(self.line(self.ours, self.written), self.written, WRAP, skipped);
        }
        if size > LINE {
            self.payload_until = end + RING as u64;
        }
        self.vacate(end);
        let line = self.line(self.ours, position);
        let is_wide = len > Self::MAX_PAYLOAD;
        let payload = if is_wide { self.ours.bay(position) } else { line.wrapping_add(lead(len)) };
        Self::write(line, payload, frame);
        self.fence_if_across_bus();
        self.commit(line, position, len as u32, size);
        self.write_line = self.line(self.ours, end);
        self.prepare_next(position, size, is_wide);
        let lap_end = end - end % RING as u64 + LAP as u64;
        let clear = lap_end.min(self.write_limit - RESERVE as u64).min(self.rhythm.sample_end());
        self.clear_until = if self.is_across_bus || end < self.payload_until { 0 } else { clear };
        true
    }

    /// Claims the lines that are likely to be written after a frame of this size.
    #[inline(always)]
    fn prepare_next(&mut self, position: u64, size: usize, is_wide: bool) {
        let end = position + size as u64;
        if size <= FEW_LINES {
            self.rhythm.review(position);
            if self.rhythm.is_burst() {
                let leads = if size == LINE { SHORT_LEADS } else { LONGER_LEADS };
                (position..end)
                    .step_by(LINE)
                    .for_each(|line| self.rhythm.wrote(self.line(self.ours, line), leads));
            }
            return self.rhythm.spoke(if size == LINE {
                Spoke::Briefly
            } else {
                Spoke::InFewLines
            });
        }
        if !is_wide && !self.rhythm.awaits_answer() {
            self.rhythm.expect(size / LINE);
        }
        self.rhythm.spoke(Spoke::AtLength);
    }

    /// Uses a look that found nothing.
    #[inline(always)]
    pub(in crate::ring) fn idle(&mut self) {
        if let Some(lines) = self.rhythm.idle() {
            self.claim_next(lines);
        }
    }

    /// The reader watches the first of them.
    #[cold]
    #[inline(never)]
    fn claim_next(&self, lines: usize) {
        (1..lines).for_each(|index| {
            prefetch::claim(self.line(self.ours, self.written + (index * LINE) as u64))
        });
    }

    /// Writes all of a frame but its mark. The reader has given its lines back, and they end within the ring.
    #[inline(always)]
    fn write(line: *mut u8, payload: *mut u8, frame: Outgoing<'_>) {
        // SAFETY: the frame lies before the ring's end, or its payload in a bay, and the sources are readable.
        unsafe {
            let body = payload.add(frame.prefix.len());
            // The reader is watching the first line, and would take it back if that were written first.
            let shared = if payload == line.add(LEAD) { SHORT } else { 0 };
            let (front, back) = (frame.body.take(shared), frame.body.skip(shared));
            match frame.handling.caching {
                Caching::Usual => back.copy_to_raw(body.add(front.len())),
                Caching::Bypass => uncached::copy(back, body.add(front.len())),
            }
            for (index, word) in frame.header.0.into_iter().enumerate() {
                (*line.cast::<AtomicU64>().add(1 + index)).store(word, Relaxed);
            }
            front.copy_to_raw(body);
            if !frame.prefix.is_empty() {
                Span::from(frame.prefix).copy_to_raw(payload);
            }
        }
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, line: *mut u8, position: u64, len: u32, size: usize) {
        Cursor { position, line }.publish(len);
        self.written = position + size as u64;
    }

    fn refresh_limit(&mut self) -> u64 {
        let consumed = self.theirs().consumed.0.load(Acquire).min(self.written);
        self.write_limit = self.write_limit.max(consumed + RING as u64);
        self.write_limit
    }

    /// Makes [`has_space`](Self::has_space) ask about any frame, rather than the one last refused.
    pub(in crate::ring) fn want_any_frame(&mut self) {
        self.wanted = self.written + (RING / 2 + (RING - LAP) + RESERVE) as u64;
    }

    /// Whether the frame that was last refused would now fit.
    pub(in crate::ring) fn has_space(&mut self) -> bool {
        self.wanted <= self.refresh_limit() && !self.seems_closed()
    }

    /// Whether [`must_wake_reader`](Self::must_wake_reader) has to be asked, after a short frame.
    #[inline(always)]
    pub(in crate::ring) fn is_reader_listening(&self) -> bool {
        self.theirs().wants_frames.0.is_awaited()
    }

    /// The same, after any frame.
    #[inline(always)]
    pub(in crate::ring) fn may_need_bell(&self) -> bool {
        self.is_across_bus || self.is_reader_listening()
    }

    /// How the peer must be woken for the frames pushed so far, if it must.
    #[inline]
    pub(in crate::ring) fn must_wake_reader(&self) -> Option<Bell> {
        self.fence_if_across_bus();
        self.theirs().wants_frames.0.must_ring()
    }

    /// Asks to be woken when space comes back. Check [`has_space`](Self::has_space) afterwards.
    pub(in crate::ring) fn listen_for_space(&self, bell: Bell) {
        self.ours().wants_space.0.listen(bell);
        self.fence_if_across_bus();
    }
}
