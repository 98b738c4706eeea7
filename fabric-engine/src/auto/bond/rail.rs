//! One connection of a bond.

use std::collections::VecDeque;

use selvedge_core::provider::Span;

use super::meter::Meter;
use super::note::{Note, RailId};
use super::order::Position;
use crate::auto::member::{Member, MemberLink};
use crate::transport::Ticket;
use crate::wire::Outgoing;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The dialer waits for its answer.
    Joining,
    Joined,
    /// Its connection broke, and the acceptor's transport is finding out whether the peer lives.
    Probing,
    /// It is about to be closed.
    Lost,
}

/// A frame that is coming in parts.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub at: Position,
    pub len: usize,
}

pub(super) struct Rail {
    pub link: MemberLink,
    pub id: RailId,
    /// Its index among the rails of the address that was called.
    pub place: usize,
    pub stage: Stage,
    /// Whether its transport is calling again after a break, and so will tell whether the peer has gone.
    pub is_recalling: bool,
    pub was_stalled: bool,
    /// Each with the frame that it ends, if it is a last fragment.
    notes: VecDeque<(Note, Option<u64>)>,
    /// Where the peer takes this side's next frame to belong.
    outbound: Position,
    /// For all that the transport has taken and not settled, the frame that each is or ends.
    unsettled: VecDeque<Option<u64>>,
    pub meter: Meter,
    pub inbound: Position,
    pub partial: Option<Partial>,
    pub fragments: Vec<u8>,
    /// Stripes that have come since the peer was last told.
    pub untold: usize,
    pub moves: VecDeque<Ticket>,
    pub offers: usize,
}

impl Rail {
    pub fn new(link: MemberLink, id: RailId, place: usize, stage: Stage) -> Self {
        let (is_recalling, was_stalled, notes, outbound, unsettled, meter) = Default::default();
        let (inbound, partial, fragments, untold, moves, offers) = Default::default();
        Self {
            link,
            id,
            place,
            stage,
            is_recalling,
            was_stalled,
            notes,
            outbound,
            unsettled,
            meter,
            inbound,
            partial,
            fragments,
            untold,
            moves,
            offers,
        }
    }

    #[inline]
    pub fn is_joined(&self) -> bool {
        matches!(self.stage, Stage::Joined)
    }

    pub fn tell(&mut self, note: Note) {
        self.notes.push_back((note, None));
    }

    /// Returns whether none is left.
    #[inline]
    pub fn send_notes(&mut self, member: &mut Member) -> bool {
        while let Some((note, ends)) = self.notes.front() {
            let ((header, payload), ends) = (note.encode(), *ends);
            if !member.transport.send(self.link.link, Outgoing::new(header, &[], payload.into())) {
                return false;
            }
            self.notes.pop_front();
            self.await_settling(member, ends);
        }
        true
    }

    #[inline]
    fn await_settling(&mut self, member: &Member, frame: Option<u64>) {
        if member.shape.settles_later {
            self.unsettled.push_back(frame);
        }
    }

    /// Takes the frame that belongs `at` this position, or returns false.
    #[inline]
    pub fn send(&mut self, member: &mut Member, at: Position, frame: Outgoing<'_>) -> bool {
        if self.outbound != at && self.send_notes(member) {
            self.tell(Note::At(at));
            self.outbound = at;
        }
        if !self.send_notes(member) || self.outbound != at {
            return false;
        }
        if frame.payload_len() > member.shape.max_payload() {
            self.send_fragments(member, at, frame);
        } else if member.transport.send(self.link.link, frame) {
            self.await_settling(member, Some(at.frame));
        } else {
            return false;
        }
        self.outbound.advance();
        true
    }

    fn send_fragments(&mut self, member: &mut Member, at: Position, frame: Outgoing<'_>) {
        let mut whole = [&frame.header.to_bytes(), frame.prefix].concat();
        frame.body.append_to(&mut whole);
        let mut rest = Span::from(&whole);
        while !rest.is_empty() {
            let bytes = rest.take(member.shape.max_payload()).to_vec();
            rest = rest.skip(bytes.len());
            let is_last = rest.is_empty();
            self.notes.push_back((Note::Fragment { bytes, is_last }, is_last.then_some(at.frame)));
        }
        self.send_notes(member);
    }

    pub fn handle_settled(&mut self, frames: u64) {
        self.unsettled.drain(..self.unsettled.len().min(frames as usize));
    }

    /// The oldest frame on it that would not survive this process.
    pub fn first_unsettled(&self) -> Option<u64> {
        self.unsettled
            .iter()
            .chain(self.notes.iter().map(|(_, ends)| ends))
            .find_map(|frame| *frame)
    }

    /// The frames on it are of a generation that is over.
    pub fn disown_frames(&mut self) {
        self.unsettled
            .iter_mut()
            .chain(self.notes.iter_mut().map(|(_, ends)| ends))
            .for_each(|frame| *frame = None);
    }
}
