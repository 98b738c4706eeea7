//! A transport's channels: which are polled, and which have asked their peers to ring.

use std::hint::cold_path;
use std::mem;

use selvedge_core::provider::Span;

use super::channel::{Found, ShortFrame};
use super::{Bell, Channel};
use crate::transport::cause::CORRUPT_RING;
use crate::transport::{Cause, LinkId, Sink, poller};
use crate::util::OneOrMore;
use crate::wire::{FrameHeader, Handling, Outgoing};

/// So few channels are polled even when idle, which is cheaper than their first bell.
const ALWAYS_POLLED: usize = 4;
/// One parked channel is looked at in so many polls, since a spinning caller hears bells only now and then.
const POLLS_PER_GLANCE: usize = 4;

/// What [`Rings`] need of their transport.
pub trait Carrier {
    /// Wakes a peer that sleeps.
    fn ring_bell(&mut self, link: LinkId, bell: Bell);

    /// Hands on a frame, which may be one of the transport's own. Returns whether it made sense.
    #[inline(always)]
    fn deliver(
        &mut self,
        sink: &mut impl Sink,
        link: LinkId,
        header: FrameHeader,
        payload: Span<'_>,
    ) -> bool {
        sink.frame(link, header, payload);
        true
    }
}

/// Links that have died, and have yet to be [reported](Rings::report_deaths).
#[derive(Default)]
pub struct Deaths(Vec<(LinkId, Cause)>);

#[derive(Default)]
struct Ring {
    /// Only a look and a short frame may use it without asking whether it is [open](Self::open).
    channel: Channel,
    /// Its link's number, so that a send need not keep that.
    index: usize,
    /// Higher for a newer link.
    serial: u64,
    /// Whether it is in the list that is polled.
    active: bool,
    /// Whether a frame was refused, and space is awaited. A corrupt channel never has any.
    blocked: bool,
    /// If it is among those to flush, which comes after it.
    unflushed: Option<Option<usize>>,
    is_down: bool,
    /// How far it had been read at the last sweep, unless its bell has rung since.
    swept_at: Option<u64>,
}

/// A call of its own, so that the frame's way to its entry has every register.
#[inline(never)]
fn deliver_short(
    carrier: &mut impl Carrier,
    sink: &mut impl Sink,
    link: LinkId,
    frame: ShortFrame<'_>,
) -> bool {
    carrier.deliver(sink, link, frame.header(), frame.payload())
}

#[inline(never)]
fn deliver_run(
    carrier: &mut impl Carrier,
    sink: &mut impl Sink,
    link: LinkId,
    channel: &mut Channel,
) {
    while let Found::Short(frame) = channel.look() {
        frame.read_on();
        channel.is_corrupt |= !carrier.deliver(sink, link, frame.header(), frame.payload());
    }
}

impl Ring {
    fn open(&mut self) -> Option<&mut Channel> {
        Some(&mut self.channel).filter(|channel| channel.is_open())
    }
    /// Asks the peer to ring for any news. Returns whether there is news already.
    fn listen(&mut self, bell: Bell) -> bool {
        let is_blocked = self.blocked;
        let Some(channel) = self.open() else { return false };
        channel.listen_for_frames(bell);
        if is_blocked {
            channel.listen_for_space(bell);
        }
        channel.has_frames() || (is_blocked && channel.has_space()) || self.audit()
    }

    #[inline(always)]
    fn owe_flush(&mut self, first: &mut Option<usize>) {
        self.unflushed.get_or_insert_with(|| first.replace(self.index));
    }

    /// Returns whether the channel is corrupt, which the next poll then reports.
    fn audit(&mut self) -> bool {
        let is_corrupt = self.open().is_some_and(Channel::audit);
        self.blocked |= is_corrupt;
        is_corrupt
    }

    /// Returns whether there is news.
    #[inline(never)]
    fn look_for_space(&mut self, link: LinkId, sink: &mut impl Sink, deaths: &mut Deaths) -> bool {
        if self.channel.is_corrupt {
            deaths.0.push((link, CORRUPT_RING.into()));
            return true;
        }
        self.blocked = !self.open().is_some_and(Channel::has_space);
        if !self.blocked {
            sink.writable(link);
        }
        !self.blocked
    }

    /// Returns whether there were frames. A channel that turns out corrupt clears `is_lone`.
    #[inline(always)]
    fn poll(
        &mut self,
        link: LinkId,
        sink: &mut impl Sink,
        carrier: &mut impl Carrier,
        is_lone: &mut bool,
    ) -> bool {
        let channel = &mut self.channel;
        channel.look_ahead();
        // A lone short frame is what a reader that keeps up finds, and it needs no loop.
        match channel.look() {
            Found::Nothing => return false,
            Found::Short(frame) => {
                if !deliver_short(carrier, sink, link, frame) {
                    channel.is_corrupt = true;
                } else if !channel.has_frames() {
                    channel.heard();
                    return true;
                }
            }
            Found::Other => {}
        }
        self.drain(link, sink, carrier);
        *is_lone &= !self.blocked;
        true
    }

    #[cold]
    #[inline(never)]
    fn drain(&mut self, link: LinkId, sink: &mut impl Sink, carrier: &mut impl Carrier) {
        let Some(channel) = self.open() else { return };

        channel.stop_listening();
        // One more than a ring's worth, since the first portion may be nearly used.
        let mut portions = Channel::PORTIONS + 1;
        loop {
            if channel.has_space_to_give() {
                let Some(left) = portions.checked_sub(1) else { break };
                portions = left;
                channel.give_back().into_iter().for_each(|bell| carrier.ring_bell(link, bell));
            }
            match channel.look() {
                Found::Nothing => break,
                Found::Short(frame) => {
                    channel.is_corrupt |= !deliver_short(carrier, sink, link, frame);
                    deliver_run(carrier, sink, link, channel);
                }
                Found::Other => {
                    if let Some((header, payload)) = channel.take_frame() {
                        channel.is_corrupt |= !carrier.deliver(sink, link, header, payload);
                    } else if channel.is_corrupt {
                        break;
                    }
                }
            }
        }
        channel.heard();
        self.blocked |= self.channel.is_corrupt;
    }
}

/// The channels of a transport's links. Idle ones cost nothing to poll: their peers ring a bell,
/// which the transport carries some other way.
#[derive(Default)]
pub struct Rings {
    rings: OneOrMore<Ring>,
    /// Oldest first, so that what a peer sent on an earlier link is delivered first.
    active: Vec<usize>,
    serial: u64,
    has_opened: bool,
    full_looks: usize,

    /// The first of the rings to flush. With the list in the rings, a send has nothing to grow.
    unflushed: Option<usize>,
    deaths: Deaths,
    glances: usize,
    /// Whether a poll has only to look for the frames of the first ring.
    is_lone: bool,
}

impl Rings {
    /// Adds a link, which refuses frames until it is [opened](Self::open).
    pub fn insert(&mut self, LinkId(index): LinkId) {
        self.rings.reach(index);
        self.serial += 1;
        self.is_lone = false;
        (self.rings[index].index, self.rings[index].serial) = (index, self.serial);
    }

    /// Gives a link its channel.
    pub fn open(&mut self, link: LinkId, channel: Channel) {
        (self.rings[link.0].channel, self.has_opened) = (channel, true);
        self.activate(link);
    }

    /// After a look that served so many fds, whether a poll must wait for another look. A new link's
    /// peer may have rung for an earlier one meanwhile, and a full look may have left that bell out.
    pub fn must_look_again(&mut self, served: usize) -> bool {
        let has_opened = mem::take(&mut self.has_opened);
        // Ready fds take turns, so this many looks reach them all even if some never fall quiet.
        let has_missed =
            served == poller::SPACE.len() && self.full_looks <= 2 * self.rings.len() / served;
        self.full_looks = if has_missed && !has_opened { self.full_looks + 1 } else { 0 };
        has_opened || has_missed
    }

    /// Forgets a link, and tells its peer that buffers offered to it may change from now on.
    pub fn remove(&mut self, LinkId(index): LinkId) {
        let unflushed = self.rings[index].unflushed;
        let mut ring = mem::replace(&mut self.rings[index], Ring { unflushed, ..Ring::default() });
        ring.open().into_iter().for_each(|channel| channel.close());
        self.is_lone = false;
        self.active.retain(|other| *other != index);

        self.deaths.0.retain(|(other, _)| other.0 != index);
    }

    /// Notes that a link has died.
    pub fn fail(&mut self, link: LinkId, cause: Cause) {
        self.deaths.0.push((link, cause));
        self.is_lone = false;
    }

    #[inline(always)]
    pub fn has_deaths(&self) -> bool {
        !self.deaths.0.is_empty()
    }

    /// The deaths so far. Before it reports them, the transport must take in the links that their
    /// peers were still opening.
    pub fn take_deaths(&mut self) -> Deaths {
        mem::take(&mut self.deaths)
    }

    /// Reports dead links, after all that their peers sent, on any link.
    pub fn report_deaths(
        &mut self,
        deaths: Deaths,
        sink: &mut impl Sink,
        carrier: &mut impl Carrier,
    ) {
        deaths.0.iter().for_each(|(link, _)| self.hear_bell(*link));
        self.poll(sink, carrier);
        for (link, cause) in deaths.0 {
            if !mem::replace(&mut self.rings[link.0].is_down, true) {
                sink.down(link, cause);
            }
        }
    }

    /// Whether the link has been reported dead.
    pub fn is_down(&self, link: LinkId) -> bool {
        self.rings[link.0].is_down
    }

    /// A link's channel, if it is open.
    #[inline(always)]
    pub fn channel(&self, link: LinkId) -> Option<&Channel> {
        Some(&self.rings[link.0].channel).filter(|channel| channel.is_open())
    }

    /// Notes that the link's bell may have rung.
    pub fn hear_bell(&mut self, link: LinkId) {
        self.activate(link);
    }

    #[inline]
    fn activate(&mut self, LinkId(index): LinkId) {
        let ring = &mut self.rings[index];
        ring.swept_at = None;
        if !mem::replace(&mut ring.active, true) {
            self.enlist(index);
        }
    }

    #[cold]
    fn enlist(&mut self, index: usize) {
        let is_older = |other: &usize| self.rings[*other].serial < self.rings[index].serial;
        self.active.insert(self.active.partition_point(is_older), index);
    }

    /// Whether any frame would now fit. If not, [`Sink::writable`] follows.
    pub fn has_space(&mut self, link: LinkId) -> bool {
        let fits = |channel: &mut Channel| {
            channel.want_any_frame();
            channel.has_space()
        };
        self.rings[link.0].open().is_some_and(fits) || self.block(link)
    }

    #[cold]
    fn block(&mut self, link: LinkId) -> bool {
        (self.rings[link.0].blocked, self.is_lone) = (true, false);
        self.activate(link);
        false
    }

    /// Copies a frame in, or returns false and later reports [`Sink::writable`].
    #[inline(always)]
    pub fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        if let Some(ring) = self.rings.get_mut(link.0)
            && let channel = &mut ring.channel
            && channel.is_clear_for(&frame)
        {
            channel.push_short(frame);
            if !frame.handling.is_last || channel.is_reader_listening() {
                ring.owe_flush(&mut self.unflushed);
            }
            return true;
        }
        cold_path();
        let Outgoing { header: FrameHeader([a, b, c]), prefix, body, handling } = frame;
        !handling.is_hurried && self.send_any(link, (a, b), c, prefix, body, handling)
    }

    /// The frame comes in pieces, or every caller would have to build it in memory.
    #[cold]
    #[inline(never)]
    fn send_any(
        &mut self,
        link: LinkId,
        (a, b): (u64, u64),
        c: u64,
        prefix: &[u8],
        body: Span<'_>,
        handling: Handling,
    ) -> bool {
        let frame = Outgoing { header: FrameHeader([a, b, c]), prefix, body, handling };
        let ring = &mut self.rings[link.0];
        if !ring.open().is_some_and(|channel| channel.push(frame)) {
            return self.block(link);
        }
        if !handling.is_last || ring.channel.may_need_bell() {
            ring.owe_flush(&mut self.unflushed);
        }
        true
    }

    #[inline(always)]
    pub fn needs_flush(&self) -> bool {
        self.unflushed.is_some()
    }

    /// Rings for each peer that would not otherwise notice the frames sent to it.
    #[inline(always)]
    pub fn flush(&mut self, carrier: &mut impl Carrier) {
        if self.needs_flush() {
            self.ring_bells(carrier);
        }
    }

    #[cold]
    fn ring_bells(&mut self, carrier: &mut impl Carrier) {
        while let Some(index) = self.unflushed {
            let ring = &mut self.rings[index];
            self.unflushed = ring.unflushed.take().flatten();
            if let Some(bell) = ring.open().and_then(|channel| channel.must_wake_reader()) {
                carrier.ring_bell(LinkId(index), bell);
            }
        }
    }

    /// Does all that [`poll`](Self::poll) would, if there is one link and that has only frames to tell of.
    #[inline(always)]
    pub fn poll_lone(&mut self, sink: &mut impl Sink, carrier: &mut impl Carrier) -> Option<bool> {
        if !self.is_lone {
            cold_path();
            return None;
        }
        Some(self.rings.first.poll(LinkId(0), sink, carrier, &mut self.is_lone))
    }

    /// Reports the news of the channels that are not parked. Returns whether there was any.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink, carrier: &mut impl Carrier) -> bool {
        if self.active.len() < self.rings.len() {
            self.glance();
        }
        self.is_lone = self.rings.len() == 1 && self.active.len() == 1 && !self.has_deaths();
        let mut is_busy = false;
        for &index in &self.active {
            let ring = &mut self.rings[index];
            is_busy |= ring.poll(LinkId(index), sink, carrier, &mut self.is_lone);
            if ring.blocked {
                cold_path();
                is_busy |= ring.look_for_space(LinkId(index), sink, &mut self.deaths);
                self.is_lone = false;
            }
        }
        is_busy
    }

    #[inline(never)]
    fn glance(&mut self) {
        self.glances += 1;
        if self.glances / POLLS_PER_GLANCE >= self.rings.len() {
            self.glances = 0;
        }
        let link = LinkId(self.glances / POLLS_PER_GLANCE);
        if self.glances.is_multiple_of(POLLS_PER_GLANCE)
            && self.channel(link).is_some_and(|channel| !channel.is_quiet())
        {
            self.activate(link);
        }
    }

    /// Stops polling channels that have been quiet since the last call, and looks for damage.
    pub fn park_idle(&mut self) {
        self.is_lone = false;
        for &index in &self.active {
            self.rings[index].audit();
        }
        if self.active.len() > ALWAYS_POLLED {
            self.active.retain(|index| {
                let ring = &mut self.rings[*index];
                let read = ring.channel.read();
                ring.active = ring.swept_at.replace(read) != Some(read) || ring.listen(Bell::Named);
                ring.active
            });
        }
    }

    /// Asks every peer to ring for any news. Returns whether there is news already.
    pub fn listen(&mut self) -> bool {
        self.is_lone = false;
        self.has_deaths() || self.active.iter().any(|index| self.rings[*index].listen(Bell::Any))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_polled_oldest_first_however_their_bells_come() {
        let mut rings = Rings::default();
        [2, 0, 3, 1].into_iter().for_each(|index| rings.insert(LinkId(index)));
        [3, 1, 2, 0].into_iter().for_each(|index| rings.hear_bell(LinkId(index)));
        assert_eq!(rings.active, [2, 0, 3, 1]);
    }

    #[test]
    fn looks_reach_every_fd_and_end_under_a_flood() {
        let (mut rings, full) = (Rings::default(), poller::SPACE.len());
        (0..4 * full).for_each(|index| rings.insert(LinkId(index)));
        for _ in 0..2 {
            assert_eq!((1..100).find(|_| !rings.must_look_again(full)), Some(10));
        }
        assert!(!rings.must_look_again(full - 1));
    }
}
