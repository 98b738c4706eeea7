//! A transport's channels: which are polled, and which have asked their peers to ring.

use std::hint::cold_path;
use std::{iter, mem};

use selvedge_core::provider::Span;

use super::{Bell, Channel, prefetch};
use crate::poller;
use crate::{FrameHeader, LinkId, Outgoing};

/// So few channels are polled even when idle, which is cheaper than their first bell.
const ALWAYS_POLLED: usize = 4;
/// One parked channel is looked at in so many polls, since a spinning caller hears bells only now and then.
const POLLS_PER_GLANCE: usize = 4;

/// Takes what polling [`Rings`] finds.
pub trait Reader {
    /// Frames arrived.
    fn frames<'a>(&mut self, link: LinkId, frames: impl Iterator<Item = (FrameHeader, Span<'a>)>);
    /// A channel that refused a frame has space.
    fn writable(&mut self, link: LinkId);
    /// The peer sleeps until it gets space back, and must be woken.
    fn ring_bell(&mut self, link: LinkId, bell: Bell);
    /// The peer wrote something that is no frame.
    fn corrupt(&mut self, link: LinkId);
}

#[derive(Default)]
struct Ring {
    channel: Option<Channel>,
    /// Higher for a newer link.
    serial: u64,
    /// Whether it is in the list that is polled.
    active: bool,
    /// Whether a frame was refused, and space is awaited. A corrupt channel never has any.
    blocked: bool,
    unflushed: bool,
    /// Whether it has carried anything since the last sweep.
    used: bool,
}

impl Ring {
    /// Asks the peer to ring for any news. Returns whether there is news already.
    fn listen(&mut self, bell: Bell) -> bool {
        let Some(channel) = &mut self.channel else { return false };
        channel.listen_for_frames(bell);
        if self.blocked {
            channel.listen_for_space(bell);
        }
        channel.has_frames() || (self.blocked && channel.has_space()) || self.audit()
    }

    /// Returns whether the channel is corrupt, which the next poll then reports.
    fn audit(&mut self) -> bool {
        let is_corrupt = self.channel.as_mut().is_some_and(Channel::audit);
        self.blocked |= is_corrupt;
        is_corrupt
    }

    #[inline(never)]
    fn look_for_space(&mut self, link: LinkId, reader: &mut impl Reader) -> bool {
        if self.channel.as_ref().is_some_and(|channel| channel.is_corrupt) {
            reader.corrupt(link);
            return true;
        }
        self.blocked = !self.channel.as_mut().is_some_and(Channel::has_space);
        if !self.blocked {
            reader.writable(link);
        }
        !self.blocked
    }

    #[inline(never)]
    fn deliver(&mut self, link: LinkId, reader: &mut impl Reader) {
        let Some(channel) = &mut self.channel else { return };
        self.used = true;
        channel.stop_listening();
        // Apart, since the code for one frame is shorter, and a lone one is what somebody awaits.
        if let Some(first) = { channel.frames().next() } {
            reader.frames(link, iter::once(first));
        }
        if channel.has_more() {
            deliver_rest(channel, link, reader);
        }
        channel.heard();
    }
}

#[inline(never)]
fn deliver_rest(channel: &mut Channel, link: LinkId, reader: &mut impl Reader) {
    // One more than a ring's worth, since the first portion may be nearly used.
    for _ in 0..Channel::PORTIONS + 1 {
        reader.frames(
            link,
            channel.frames().inspect(|(_, payload)| prefetch::read_on(payload.as_ptr())),
        );
        if !channel.has_space_to_give() {
            break;
        }
        if let Some(bell) = channel.give_back() {
            reader.ring_bell(link, bell);
        }
    }
    if channel.is_corrupt {
        reader.corrupt(link);
    }
}

/// The channels of a transport's links. Idle ones cost nothing to poll: their peers ring a bell,
/// which the transport carries some other way.
#[derive(Default)]
pub struct Rings {
    rings: Vec<Ring>,
    /// Oldest first, so that what a peer sent on an earlier link is delivered first.
    active: Vec<usize>,
    serial: u64,
    has_opened: bool,
    full_looks: usize,
    /// The link that was sent to last, if it has not been flushed since, and any others.
    latest: Option<LinkId>,
    unflushed: Vec<usize>,
    glances: usize,
}

impl Rings {
    /// Adds a link, which refuses frames until it is [opened](Self::open).
    pub fn insert(&mut self, LinkId(index): LinkId) {
        self.rings.resize_with(self.rings.len().max(index + 1), Ring::default);
        self.serial += 1;
        self.rings[index].serial = self.serial;
    }

    /// Gives a link its channel.
    pub fn open(&mut self, link: LinkId, channel: Channel) {
        (self.rings[link.0].channel, self.has_opened) = (Some(channel), true);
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
        mem::take(&mut self.rings[index]).channel.iter().for_each(Channel::close);
        self.active.retain(|other| *other != index);
        self.unflushed.retain(|other| *other != index);
    }

    /// A link's channel, if it is open.
    #[inline(always)]
    pub fn channel(&self, link: LinkId) -> Option<&Channel> {
        self.rings[link.0].channel.as_ref()
    }

    /// Notes that the link's bell may have rung.
    pub fn hear_bell(&mut self, link: LinkId) {
        self.activate(link);
    }

    #[inline]
    fn activate(&mut self, LinkId(index): LinkId) {
        let ring = &mut self.rings[index];
        ring.used = true;
        if !mem::replace(&mut ring.active, true) {
            self.enlist(index);
        }
    }

    #[cold]
    fn enlist(&mut self, index: usize) {
        let is_older = |other: &usize| self.rings[*other].serial < self.rings[index].serial;
        self.active.insert(self.active.partition_point(is_older), index);
    }

    /// Whether any frame would now fit. If not, [`Reader::writable`] follows.
    pub fn has_space(&mut self, link: LinkId) -> bool {
        let fits = |channel: &mut Channel| {
            channel.want_any_frame();
            channel.has_space()
        };
        self.rings[link.0].channel.as_mut().is_some_and(fits) || self.block(link)
    }

    #[cold]
    fn block(&mut self, link: LinkId) -> bool {
        self.rings[link.0].blocked = true;
        self.activate(link);
        false
    }

    /// Copies a frame in, or returns false and later reports [`Reader::writable`].
    #[inline(always)]
    pub fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        let ring = &mut self.rings[link.0];
        if !ring.channel.as_mut().is_some_and(|channel| channel.push(frame)) {
            return self.block(link);
        }
        self.owe_flush(link);
        true
    }

    /// [Sends](Self::send) frames until one is refused, and returns how many went.
    #[inline(never)]
    pub fn send_all<'a>(
        &mut self,
        link: LinkId,
        mut frames: impl Iterator<Item = Outgoing<'a>>,
    ) -> usize {
        let mut sent = 0;
        self.owe_flush(link);
        if let Some(channel) = &mut self.rings[link.0].channel {
            loop {
                let Some(frame) = frames.next() else { return sent };
                if !channel.push(frame) {
                    break;
                }
                sent += 1;
            }
        }
        self.block(link);
        sent
    }

    #[inline(always)]
    fn owe_flush(&mut self, link: LinkId) {
        if let Some(other) = self.latest.replace(link)
            && other != link
        {
            cold_path();
            self.leave_unflushed(other);
        }
    }

    #[inline(never)]
    fn leave_unflushed(&mut self, LinkId(index): LinkId) {
        if !mem::replace(&mut self.rings[index].unflushed, true) {
            self.unflushed.push(index);
        }
    }

    /// Calls `ring_bell` for each peer that would not otherwise notice the frames sent to it.
    #[inline(always)]
    pub fn flush(&mut self, mut ring_bell: impl FnMut(LinkId, Bell)) {
        let Some(mut link) = self.latest.take() else { return };
        loop {
            if let Some(bell) = self.channel(link).and_then(Channel::must_wake_reader) {
                ring_bell(link, bell);
            }
            let Some(index) = self.unflushed.pop() else { return };
            cold_path();
            (self.rings[index].unflushed, link) = (false, LinkId(index));
        }
    }

    /// Reports the news of the channels that are not parked. Returns whether there was any.
    #[inline(always)]
    pub fn poll(&mut self, reader: &mut impl Reader) -> bool {
        if self.active.len() < self.rings.len() {
            self.glance();
        }
        let mut busy = false;
        for &index in &self.active {
            let ring = &mut self.rings[index];
            if ring.blocked {
                cold_path();
                busy |= ring.look_for_space(LinkId(index), reader);
            }
            if ring.channel.as_ref().is_some_and(Channel::has_frames) {
                ring.deliver(LinkId(index), reader);
                busy = true;
            }
        }
        busy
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
        for &index in &self.active {
            self.rings[index].audit();
        }
        if self.active.len() > ALWAYS_POLLED {
            self.active.retain(|index| {
                let ring = &mut self.rings[*index];
                ring.active = mem::take(&mut ring.used) || ring.listen(Bell::Named);
                ring.active
            });
        }
    }

    /// Asks every peer to ring for any news. Returns whether there is news already.
    pub fn listen(&mut self) -> bool {
        self.active.iter().any(|index| self.rings[*index].listen(Bell::Any))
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
