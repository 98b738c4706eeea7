//! A transport's channels: which are polled, and which have asked their peers to ring.

use std::hint::cold_path;
use std::mem;

use super::link::Ring;
use super::{Bell, Carrier, Channel};
use crate::transport::{Cause, CauseKind, LinkId, Sink, poller};
use crate::util::OneOrMore;
use crate::wire::Outgoing;

/// So few channels are polled even when idle, which is cheaper than their first bell.
const ALWAYS_POLLED: usize = 4;
/// One parked channel is looked at in so many polls, since a spinning caller hears bells only now and then.
const POLLS_PER_GLANCE: usize = 4;

/// Links that have died, and have yet to be [reported](Rings::report_deaths).
#[derive(Default)]
pub struct Deaths(pub(super) Vec<(LinkId, Cause)>);

/// The channels of a transport's links. Idle ones cost nothing to poll: their peers ring a bell,
/// which the transport carries some other way.
#[derive(Default)]
pub struct Rings {
    rings: OneOrMore<Ring>,
    /// How many of them have a link.
    links: usize,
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

/// Polls a ring whose frames answer those that this side sends on its partner.
#[inline(never)]
fn poll_paired(
    rings: &mut OneOrMore<Ring>,
    (index, partner): (usize, usize),
    sink: &mut impl Sink,
    carrier: &mut impl Carrier,
    is_lone: &mut bool,
) -> bool {
    rings[index].channel.look_ahead(&rings[partner].channel);
    let has_heard = rings[index].poll(LinkId(index), sink, carrier, is_lone);
    if has_heard {
        rings[partner].channel.take_turn();
    }
    has_heard
}

impl Rings {
    /// Adds a link, which refuses frames until it is [opened](Self::open).
    pub fn insert(&mut self, LinkId(index): LinkId) {
        self.rings.reach(index);
        self.serial += 1;
        self.links += 1;
        self.is_lone = false;
        (self.rings[index].index, self.rings[index].serial) = (index, self.serial);
    }

    /// Gives a link its channel.
    pub fn open(&mut self, link: LinkId, channel: Channel) {
        (self.rings[link.0].channel, self.has_opened) = (channel, true);
        self.activate(link);
    }

    /// Notes that each of two links carries one direction of the same traffic.
    pub fn pair(&mut self, [LinkId(one), LinkId(other)]: [LinkId; 2]) {
        (self.rings[one].partner, self.rings[other].partner) = (Some(other), Some(one));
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
        if let Some(partner) = ring.partner {
            self.rings[partner].partner = None;
        }
        self.is_lone = false;
        self.links -= 1;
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

    /// Why a link has died, until that is reported.
    pub fn death_of(&self, link: LinkId) -> Option<Cause> {
        self.deaths.0.iter().find(|(dead, _)| *dead == link).map(|(_, cause)| cause.clone())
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
                if let Some(channel) =
                    self.channel(link).filter(|_| cause.kind() == CauseKind::Ended)
                {
                    channel.unread(|header, payload| sink.unread(link, header, payload));
                }
                sink.down(link, cause);
            }
        }
    }

    /// A number that changes whenever frames come or go on the channels that are not parked.
    pub fn odometer(&self) -> u64 {
        self.active
            .iter()
            .map(|index| self.rings[*index].channel.odometer())
            .fold(0, u64::wrapping_add)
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
        self.is_lone = false;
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
            && ring.channel.short_writer().is_some_and(
                #[inline(always)]
                |mut writer| writer.push(frame),
            )
        {
            if !frame.handling.is_last || ring.channel.is_reader_listening() {
                ring.owe_flush(&mut self.unflushed);
            }
            return true;
        }
        cold_path();
        !frame.handling.is_hurried && self.send_any(link, frame)
    }

    /// Lends a link for one short frame after another. With `None`, it would take none.
    #[inline(always)]
    pub fn lend(&mut self, link: LinkId) -> Option<impl FnMut(Outgoing<'_>) -> bool> {
        let ring = self.rings.get_mut(link.0)?;
        ring.owe_flush(&mut self.unflushed);
        let mut writer = ring.channel.short_writer()?;
        Some(
            #[inline(always)]
            move |frame: Outgoing<'_>| writer.push(frame),
        )
    }

    #[inline(always)]
    fn send_any(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        let ring = &mut self.rings[link.0];
        if !(ring.channel.is_open() && ring.channel.push(frame)) {
            return self.block(link);
        }
        if !frame.handling.is_last || ring.channel.may_need_bell() {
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
        if self.active.len() < self.links {
            self.glance();
        }
        self.is_lone = self.links == 1 && self.active == [0] && !self.has_deaths();
        let mut is_busy = false;
        for &index in &self.active {
            let mut ring = &mut self.rings[index];
            if let Some(partner) = ring.partner {
                cold_path();
                is_busy |= poll_paired(
                    &mut self.rings,
                    (index, partner),
                    sink,
                    carrier,
                    &mut self.is_lone,
                );
                ring = &mut self.rings[index];
            } else {
                is_busy |= ring.poll(LinkId(index), sink, carrier, &mut self.is_lone);
            }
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
