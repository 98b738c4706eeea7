//! A queue pair's sends: which of them are signalled, and what they hold until they complete.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use selvedge_core::Result;
use selvedge_core::provider::Span;

use crate::packets::{Packet, Packets};
use crate::sys::{Action, Chain, QueuePair, Request};
use crate::work::{Work, WorkId};

/// No more unsignalled sends follow each other, however deep the queue.
const LONGEST_RUN: usize = 32;

/// Where a transport's sends are put together. The chain is for one pair at a time.
pub(crate) struct Staging {
    pub chain: Chain,
    pub packets: Packets,
}

/// Counts of a pair's sends, which wrap.
#[derive(Default)]
struct Counts {
    staged: u16,
    /// Those up to the last that was signalled.
    signalled: u16,
    completed: u16,
    /// Where each send is signalled, in any order: the completions so far, and the latest send among them.
    unordered: Option<(u16, u16)>,
}

impl Counts {
    /// Takes the completion of a send, which where they come in order is that of all before it too.
    #[inline(always)]
    fn complete(&mut self, place: u16) {
        let Some((seen, latest)) = &mut self.unordered else { return self.completed = place };
        *seen = seen.wrapping_add(1);
        if place.wrapping_sub(self.completed) > latest.wrapping_sub(self.completed) {
            *latest = place;
        }
        if seen == latest {
            self.completed = *latest;
        }
    }

    #[inline(always)]
    fn is_complete(&self, place: u16) -> bool {
        self.staged.wrapping_sub(place) >= self.staged.wrapping_sub(self.completed)
    }
}

pub(crate) struct Outbox {
    // Declared, and so dropped, before the memory that it uses.
    pub pair: QueuePair,
    /// Each with the place of its send.
    packets: VecDeque<(u16, Packet)>,
    link: usize,
    counts: Counts,
    frames: u16,
    /// So many sends may go unsignalled.
    run: u16,
    needs_signal: bool,
}

impl Outbox {
    /// Unless it `may_skip_signals`, each doorbell's last send is signalled.
    pub fn new(pair: QueuePair, link: usize, may_skip_signals: bool) -> Self {
        let counts =
            Counts { unordered: pair.device().is_efa().then_some((0, 0)), ..Counts::default() };
        let run = if may_skip_signals { LONGEST_RUN.min(pair.depth / 2) as u16 } else { 0 };
        Self { pair, packets: VecDeque::new(), link, counts, frames: 0, run, needs_signal: false }
    }

    /// The sends that are not known to have completed.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.counts.staged.wrapping_sub(self.counts.completed).into()
    }

    /// Whether some will not be known to have completed until a later one is signalled.
    #[inline(always)]
    pub fn has_unsignalled(&self) -> bool {
        self.counts.staged != self.counts.signalled
    }

    pub fn holds_packets(&self) -> bool {
        !self.packets.is_empty()
    }

    /// Has the next doorbell end with a signalled send.
    #[inline(always)]
    pub fn ask_for_signal(&mut self) {
        self.needs_signal = true;
    }

    #[inline(always)]
    fn next_id(&mut self, work: Work) -> u64 {
        self.counts.staged = self.counts.staged.wrapping_add(1);
        self.frames = self.frames.wrapping_add((work == Work::Frame).into());
        WorkId { link: self.link, work, frames: self.frames, place: self.counts.staged }.word()
    }

    /// Adds a send of `parts`, one after another. Both the pair and the chain must have room. It fails for want of a packet.
    #[inline(always)]
    pub fn stage<const N: usize>(
        &mut self,
        staging: &mut Staging,
        work: Work,
        action: Action<'_>,
        parts: [Span<'_>; N],
    ) -> Result<()> {
        if parts.iter().map(|part| part.len()).sum::<usize>() > self.pair.max_inline.into() {
            // Built anew, so that only this branch needs them in memory.
            return self.stage_packet::<N>(
                staging,
                work,
                action,
                std::array::from_fn(|index| parts[index]),
            );
        }
        staging.chain.push_inline(self.next_id(work), action, parts);
        Ok(())
    }

    #[inline(never)]
    fn stage_packet<const N: usize>(
        &mut self,
        staging: &mut Staging,
        work: Work,
        action: Action<'_>,
        parts: [Span<'_>; N],
    ) -> Result<()> {
        let packet = staging.packets.of(parts)?;
        // Other links may be waiting for its memory.
        self.stage_request(staging, work, Request { action, bytes: Some(packet.segment) });
        self.packets.push_back((self.counts.staged, packet));
        Ok(())
    }

    /// Adds a request whose completion is wanted. Its segment must outlive the pair.
    #[inline]
    pub fn stage_request(&mut self, staging: &mut Staging, work: Work, request: Request<'_>) {
        staging.chain.push(self.next_id(work), request, 0);
        self.ask_for_signal();
    }

    /// Posts the chain, which holds only this pair's sends.
    ///
    /// # Safety
    /// Their address handles outlive the pair.
    #[inline(always)]
    pub unsafe fn post(&mut self, chain: &mut Chain) -> Result<()> {
        if chain.len() > 0
            && (self.needs_signal
                || self.counts.staged.wrapping_sub(self.counts.signalled) >= self.run)
        {
            chain.signal_last();
            (self.counts.signalled, self.needs_signal) = (self.counts.staged, false);
        }
        // SAFETY: a packet is kept until its send has completed or the pair is gone, and the caller vouches for the rest.
        unsafe { self.pair.post(chain) }
    }

    /// Takes a send's completion.
    #[inline(always)]
    pub fn complete(&mut self, id: WorkId, packets: &mut Packets) {
        self.counts.complete(id.place);
        while let Some((_, packet)) =
            self.packets.pop_front_if(|(place, _)| self.counts.is_complete(*place))
        {
            packets.recycle(packet);
        }
    }

    /// Gives the pair to `destroy`, and then the packets back.
    pub fn close<'a>(self, destroy: impl FnOnce(QueuePair) -> &'a mut Packets) {
        let packets = destroy(self.pair);
        self.packets.into_iter().for_each(|(_, packet)| packets.recycle(packet));
    }
}

#[test]
fn sends_that_complete_out_of_order_count_only_with_all_before_them() {
    let first = u16::MAX - 1;
    let mut counts =
        Counts { staged: 3, signalled: 3, completed: first, unordered: Some((first, first)) };
    let completed = [0, u16::MAX, 3, 1, 2].map(|place| {
        counts.complete(place);
        (counts.completed, counts.is_complete(0), counts.is_complete(1))
    });
    let early = (0, true, false);
    assert_eq!(completed, [(first, false, false), early, early, early, (3, true, true)]);
}
