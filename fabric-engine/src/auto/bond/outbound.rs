//! Chooses the rail for each frame, and tells the engine what has settled.

use std::mem;
use std::time::Instant;

use super::meter::WINDOW;
use super::order::cost;
use super::rail::Rail;
use super::{Bond, MAX_EAGER, STRIPE, WIDEST};
use crate::auto::member::{Member, MemberLink};
use crate::transport::Sink;
use crate::wire::{MAX_EXTRA, Outgoing, Role};

/// Small frames leave the first rail only for one that is so many times as fast.
const MUCH_FASTER: f64 = 2.0;

impl Bond {
    #[inline]
    pub(super) fn is_stripe(&self, payload_len: usize) -> bool {
        payload_len > MAX_EAGER + MAX_EXTRA && self.has_choice()
    }

    /// Both ends prefer the first rail of the address, so that answers ride on the same connection.
    pub(super) fn choose_primary(&mut self) {
        let joined =
            || self.rails.iter().enumerate().filter(|(_, rail)| rail.is_joined() && !self.is_down);
        // Of two rails to one place, the later has replaced the earlier.
        self.primary = joined().rev().min_by_key(|(_, rail)| rail.place).map(|(index, _)| index);
        let Some(first) = self.primary.and_then(|index| self.rails[index].meter.speed()) else {
            return;
        };
        let is_better = |(_, rail): &(usize, &Rail)| {
            self.is_active(rail) && rail.meter.speed() > Some(MUCH_FASTER * first)
        };
        self.primary = joined().find(is_better).map(|(index, _)| index).or(self.primary);
    }

    /// The rail on which a stripe would arrive first, unless it must wait.
    fn rail_for_stripe(&self, len: usize, now: Instant) -> Option<usize> {
        let active = self.rails.iter().enumerate().filter(|(_, rail)| self.is_active(rail));
        let delays = active.map(|(index, rail)| (index, rail.meter.delay(len, now)));
        delays
            .filter(|(_, delay)| delay.is_finite())
            .min_by(|one, other| one.1.total_cmp(&other.1))
            .map(|(index, _)| index)
    }

    /// Whether the peer may be holding too much behind a stripe that has not arrived.
    #[inline]
    fn is_window_full(&self) -> bool {
        self.joined()
            .filter_map(|rail| rail.meter.oldest())
            .any(|oldest| self.offset - oldest >= WINDOW as u64)
    }

    /// After a loss, the acceptor's first frame must answer the dialer's.
    #[inline]
    fn takes_frames(&self) -> bool {
        self.outage.is_none() && (self.role == Role::Dialer || self.order.next().frame > 0)
    }

    #[inline]
    pub fn send(&mut self, members: &mut [Member], frame: Outgoing<'_>) -> bool {
        let len = frame.payload_len();
        let now = self.is_stripe(len).then(Instant::now);
        let chosen = now.map_or(self.primary, |now| self.rail_for_stripe(len, now));
        if let Some(index) = chosen.filter(|_| self.takes_frames() && !self.is_window_full())
            && let rail = &mut self.rails[index]
            && rail.send(&mut members[rail.link.member], self.next_out, frame)
        {
            if let Some(now) = now {
                rail.meter.handle_sent(len, self.offset, now);
                self.places[rail.place].bytes_striped += len as u64;
            }
            // Such a transport will report nothing.
            self.is_dirty |= !members[rail.link.member].shape.settles_later;
            self.next_out.advance();
            self.offset += cost(len) as u64;
            self.has_sent = true;
            return true;
        }
        self.is_blocked = true;
        false
    }

    /// With one rail, frames are as long as it takes them.
    pub fn widen(&self, members: &[Member]) -> Option<usize> {
        let rail = self.joined().next().filter(|_| !self.has_choice())?;
        Some(members[rail.link.member].shape.max_payload().clamp(STRIPE + MAX_EXTRA, WIDEST))
    }

    pub fn handle_settled(&mut self, link: MemberLink, frames: u64, sink: &mut dyn Sink) {
        if let Some(index) = self.index_of(link) {
            self.rails[index].handle_settled(frames);
            self.report_settled(sink);
        }
    }

    /// A frame counts once all before it do, on every rail.
    pub(super) fn report_settled(&mut self, sink: &mut dyn Sink) {
        let on_lost_rails = self.outage.as_ref().and_then(|outage| outage.first_unsettled);
        let first = self.rails.iter().filter_map(Rail::first_unsettled).chain(on_lost_rails).min();
        let settled = first.unwrap_or(self.next_out.frame);
        if settled > self.settled {
            sink.settled(self.link, settled - mem::replace(&mut self.settled, settled));
        }
    }

    pub(super) fn report_writable(&mut self, sink: &mut dyn Sink) {
        if self.takes_frames() && mem::take(&mut self.is_blocked) {
            sink.writable(self.link);
        }
    }
}
