//! One link's channel, as its transport polls it.

use selvedge_core::provider::Span;

use super::channel::{Found, ShortFrame};
use super::{Bell, Channel, Deaths};
use crate::transport::cause::CORRUPT_RING;
use crate::transport::{LinkId, Sink};
use crate::wire::FrameHeader;

/// A sink that has left so many runs alone in a row is given single frames, until the next poll.
const RUN_TRIES: u8 = 4;

/// What [`Rings`](super::Rings) need of their transport.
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

#[derive(Default)]
pub(super) struct Ring {
    /// Only a look and a short frame may use it without asking whether it is [open](Self::open).
    pub channel: Channel,
    /// Its link's number, so that a send need not keep that.
    pub index: usize,
    /// Higher for a newer link.
    pub serial: u64,
    /// Whether it is in the list that is polled.
    pub active: bool,
    /// Whether a frame was refused, and space is awaited. A corrupt channel never has any.
    pub blocked: bool,
    /// If it is among those to flush, which comes after it.
    pub unflushed: Option<Option<usize>>,
    pub is_down: bool,
    /// The link that carries the other direction of its traffic, if it does not carry both.
    pub partner: Option<usize>,
    /// How far it had been read at the last sweep, unless its bell has rung since.
    pub swept_at: Option<u64>,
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
fn deliver_run(sink: &mut impl Sink, link: LinkId, channel: &mut Channel) -> usize {
    channel.take_run(
        #[inline(always)]
        |frames| sink.frames(link, frames),
    )
}

impl Ring {
    pub fn open(&mut self) -> Option<&mut Channel> {
        Some(&mut self.channel).filter(|channel| channel.is_open())
    }

    /// Asks the peer to ring for any news. Returns whether there is news already.
    pub fn listen(&mut self, bell: Bell) -> bool {
        let is_blocked = self.blocked;
        let Some(channel) = self.open() else { return false };
        channel.listen_for_frames(bell);
        if is_blocked {
            channel.listen_for_space(bell);
        }
        channel.has_frames() || (is_blocked && channel.has_space()) || self.audit()
    }

    #[inline(always)]
    pub fn owe_flush(&mut self, first: &mut Option<usize>) {
        self.unflushed.get_or_insert_with(|| first.replace(self.index));
    }

    /// Returns whether the channel is corrupt, which the next poll then reports.
    pub fn audit(&mut self) -> bool {
        let is_corrupt = self.open().is_some_and(Channel::audit);
        self.blocked |= is_corrupt;
        is_corrupt
    }

    /// Returns whether there is news.
    #[inline(never)]
    pub fn look_for_space(
        &mut self,
        link: LinkId,
        sink: &mut impl Sink,
        deaths: &mut Deaths,
    ) -> bool {
        if self.channel.is_corrupt {
            deaths.0.push((link, CORRUPT_RING));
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
    pub fn poll(
        &mut self,
        link: LinkId,
        sink: &mut impl Sink,
        carrier: &mut impl Carrier,
        is_lone: &mut bool,
    ) -> bool {
        let channel = &mut self.channel;
        channel.look_ahead(channel);
        // A lone short frame is what a reader that keeps up finds, and it needs no loop.
        match channel.look() {
            Found::Nothing => {
                channel.idle();
                return false;
            }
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
        channel.fetch_payload();
        channel.stop_listening();
        // One more than a ring's worth, since the first portion may be nearly used.
        let mut portions = Channel::PORTIONS + 1;
        let mut tries = RUN_TRIES;
        loop {
            if channel.has_space_to_give() {
                channel.give_back().into_iter().for_each(|bell| carrier.ring_bell(link, bell));
                portions -= 1;
                if portions == 0 {
                    break;
                }
            }
            match channel.look() {
                Found::Nothing => break,
                Found::Short(frame) => {
                    channel.is_corrupt |= !deliver_short(carrier, sink, link, frame);
                    if tries > 0 {
                        tries = if deliver_run(sink, link, channel) > 0 {
                            RUN_TRIES
                        } else {
                            tries - 1
                        };
                    }
                }
                Found::Other => {
                    if let Some((header, payload)) = channel.take_frame() {
                        channel.is_corrupt |= !carrier.deliver(sink, link, header, payload);
                    } else if channel.is_corrupt {
                        break;
                    }
                    channel.fetch_payload();
                }
            }
        }
        channel.heard();
        self.blocked |= self.channel.is_corrupt;
    }
}
