//! Takes what comes on a bond's rails.

use std::mem;
use std::time::Instant;

use selvedge_core::provider::Span;

use super::note::{Nonce, Note, RailId};
use super::rail::{Partial, Stage};
use super::{Bond, WIDEST};
use crate::auto::member::MemberLink;
use crate::transport::cause::{cut_off, other_version};
use crate::transport::{Blank, Cause, CauseKind, LinkId, Remainder, Sink};
use crate::wire::{FrameHeader, Role, VERSION, Violation};

const STRANGER: Cause = Cause::fixed(CauseKind::Absent, "another endpoint listens there");
const FORGOTTEN: Cause = Cause::fixed(
    CauseKind::Restarted,
    "the connection broke, and it has since restarted or given it up",
);
/// The engine throws away what comes on a link that it does not know.
pub(in crate::auto) const NO_LINK: LinkId = LinkId(usize::MAX);

impl Bond {
    #[inline]
    pub fn handle_frame(
        &mut self,
        link: MemberLink,
        header: FrameHeader,
        payload: Span<'_>,
        sink: &mut dyn Sink,
    ) {
        let Some(index) = self.index_of(link).filter(|_| !self.is_down) else { return };
        let outcome = match (&self.rails[index].stage, Note::is_one(header)) {
            (Stage::Joined, false) => return self.handle_numbered(index, header, payload, sink),
            (Stage::Joined, true) => Note::decode(header, payload)
                .ok_or("a malformed note")
                .and_then(|note| self.handle_note(index, note, sink)),
            (Stage::Joining, _) => return self.handle_answer(index, Note::decode(header, payload)),
            (Stage::Probing | Stage::Lost, _) => return,
        };
        if let Err(violation) = outcome {
            self.end(cut_off(violation), sink);
        }
    }

    #[inline]
    fn handle_numbered(
        &mut self,
        index: usize,
        header: FrameHeader,
        payload: Span<'_>,
        sink: &mut dyn Sink,
    ) {
        let at = self.rails[index].inbound.advance();
        self.count_arrival(index, payload.len());
        if at == self.order.next() {
            sink.frame(self.link, header, payload);
            self.advance(sink);
        } else if !self.order.hold(at, header, payload) {
            // No rail has this id. The session repeats the frame in the next generation.
            self.announce(RailId::default());
        }
    }

    #[inline]
    fn advance(&mut self, sink: &mut dyn Sink) {
        self.order.advance(|header, payload| sink.frame(self.link, header, payload));
    }

    #[inline]
    fn count_arrival(&mut self, index: usize, len: usize) {
        if self.is_stripe(len) {
            self.rails[index].untold += 1;
            self.is_dirty = true;
        }
    }

    fn handle_answer(&mut self, index: usize, answer: Option<Note>) {
        let is_ours = |nonce: Nonce| self.acceptor.is_none_or(|known| known == nonce);
        let cause = match answer {
            Some(Note::Joined(nonce)) if is_ours(nonce) => {
                (self.acceptor, self.is_dirty) = (Some(nonce), true);
                return self.handle_joined(index);
            }
            Some(Note::Refused { version }) if u64::from(version) != VERSION => {
                other_version("protocol", version, VERSION)
            }
            _ if self.places[self.rails[index].place].has_worked => FORGOTTEN,
            _ => STRANGER,
        };
        self.fail_rail(index, cause.clone(), cause.kind() == CauseKind::Restarted);
    }

    fn handle_note(
        &mut self,
        index: usize,
        note: Note,
        sink: &mut dyn Sink,
    ) -> Result<(), Violation> {
        let rail = &mut self.rails[index];
        match note {
            Note::At(at) => {
                rail.inbound = at;
                self.follow(at.generation, sink)?;
            }
            Note::Got(stripes) => {
                rail.meter
                    .handle_arrived(stripes, Instant::now())
                    .then_some(())
                    .ok_or("word of stripes that were never sent")?;
                self.choose_primary();
                self.report_writable(sink);
            }
            Note::Lost(generation, lost) if lost != rail.id => {
                self.handle_lost(generation, lost, sink)?
            }
            Note::Fragment { bytes, is_last }
                if rail.fragments.len() + bytes.len() <= FrameHeader::LEN + WIDEST =>
            {
                rail.fragments.extend(bytes);
                if is_last {
                    let whole = mem::take(&mut rail.fragments);
                    let (header, payload) =
                        FrameHeader::split_off((&whole).into()).ok_or("too short a frame")?;
                    self.handle_numbered(index, header, payload, sink);
                }
            }
            _ => return Err("a note that is out of place"),
        }
        Ok(())
    }

    /// Only the frame that is due goes straight to its buffer.
    pub fn begin_frame(
        &mut self,
        link: MemberLink,
        (header, start, len): (FrameHeader, Span<'_>, usize),
        sink: &mut dyn Sink,
    ) -> Option<Remainder> {
        let index = self.index_of(link).filter(|_| !self.is_down && !Note::is_one(header))?;
        let rail = Some(&mut self.rails[index])
            .filter(|rail| rail.is_joined() && rail.inbound == self.order.next())?;
        let rest = sink.begin_frame(self.link, header, start, len)?;
        rail.partial = Some(Partial { at: rail.inbound.advance(), len });
        Some(rest)
    }

    pub fn fill_frame(
        &mut self,
        link: MemberLink,
        rest: &mut Remainder,
        fill: &mut dyn FnMut(&mut Blank<'_>),
        sink: &mut dyn Sink,
    ) {
        let index =
            self.index_of(link).filter(|index| !self.is_down && self.rails[*index].is_joined());
        let partial = index.and_then(|index| Some((index, self.rails[index].partial?)));
        let is_due = partial.is_some_and(|(_, partial)| partial.at == self.order.next());
        sink.fill_frame(if is_due { self.link } else { NO_LINK }, rest, fill);
        if let Some((index, Partial { len, .. })) = partial.filter(|_| rest.is_empty()) {
            self.rails[index].partial = None;
            self.count_arrival(index, len);
            if is_due {
                self.advance(sink);
            }
        }
    }

    /// Whether a rail that has yet to join, or to be done with, is worth probing.
    pub fn is_awaited(&self, link: MemberLink, sink: &mut dyn Sink) -> bool {
        let is_joining = self.index_of(link).is_some_and(|index| !self.rails[index].is_joined());
        is_joining && self.role == Role::Dialer || sink.is_awaited(self.link)
    }
}
