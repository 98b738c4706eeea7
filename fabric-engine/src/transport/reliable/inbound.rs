//! Puts a peer's packets in order, and joins them into frames.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::mem;

use selvedge_core::provider::Span;

use super::{Header, Marks, WINDOW};

/// No honest peer's frame is longer.
const LONGEST_FRAME: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Inbound {
    expected: u64,
    /// Packets that came early, from `expected` on.
    early: VecDeque<Option<(Marks, Vec<u8>)>>,
    /// The start of a frame.
    partial: Vec<u8>,
}

impl Inbound {
    /// The first packet that is missing, and a bit for each from there on that is not.
    #[inline(always)]
    pub fn arrived(&self) -> (u64, u64) {
        if self.early.is_empty() {
            return (self.expected, 0);
        }
        cold_path();
        (
            self.expected,
            self.early.iter().rev().fold(0, |bits, packet| bits << 1 | u64::from(packet.is_some())),
        )
    }

    /// Returns whether the packet was the next, and none is known to be missing.
    #[inline(always)]
    pub fn receive(
        &mut self,
        header: Header,
        data: Span<'_>,
        mut deliver: impl FnMut(Span<'_>),
    ) -> bool {
        let is_whole = self.partial.is_empty() && !header.marks().contains(Marks::PARTIAL);
        let is_next = header.number() == self.expected && self.early.is_empty();
        if is_next && is_whole {
            self.expected += 1;
            deliver(data);
        } else {
            self.sort(header, data, &mut deliver);
        }
        is_next
    }

    #[inline(never)]
    fn sort(&mut self, header: Header, data: Span<'_>, deliver: &mut dyn FnMut(Span<'_>)) {
        match header.number().wrapping_sub(self.expected) as usize {
            0 => {
                self.early.pop_front();
                self.join(header.marks(), data, deliver);
            }
            place @ 1..WINDOW => {
                self.early.resize(self.early.len().max(place + 1), None);
                self.early[place].get_or_insert_with(|| (header.marks(), data.to_vec()));
            }
            _ => {}
        }
        while let Some(Some((marks, data))) = self.early.pop_front_if(|packet| packet.is_some()) {
            self.join(marks, (&data).into(), deliver);
        }
    }

    /// A frame that is too long is delivered as an empty one, which is malformed.
    fn join(&mut self, marks: Marks, data: Span<'_>, deliver: &mut dyn FnMut(Span<'_>)) {
        self.expected += 1;
        data.append_to(&mut self.partial);
        if self.partial.len() > LONGEST_FRAME {
            mem::take(&mut self.partial);
            deliver(Span::EMPTY);
        } else if !marks.contains(Marks::PARTIAL) {
            deliver((&self.partial).into());
            self.partial.clear();
        }
    }
}
