//! Takes the transport's news, and sorts its frames.

use selvedge_core::provider::Span;
use selvedge_core::{Address, EndpointType};

use super::endpoint::MAX_PEER_DEPTH;
use super::link::{Standing, cost};
use super::ports::Tenant;
use super::posting::MAX_INJECTED_BYTES;
use super::receive::Envelope;
use super::stored::Body;
use super::transfer::Announcement;
use super::{Protocol, Violation};
use crate::wire::{Frame, Label};
use crate::{Blank, Cause, FrameHeader, LinkId, PortId, Remainder, Sink, Ticket};

impl Sink for Protocol {
    fn accepted(&mut self, link: LinkId, port: PortId) {
        self.lobby.enter(link, port);
    }

    #[inline(always)]
    fn frames<'a>(
        &mut self,
        id: LinkId,
        mut frames: impl Iterator<Item = (FrameHeader, Span<'a>)>,
    ) {
        while let Some((header, payload)) = self.deliver_run(id, &mut frames) {
            std::hint::cold_path();
            self.take_frame(id, header, payload);
        }
    }

    fn met(&mut self, link: LinkId, port: PortId, address: Address) {
        if let Some(Tenant::Endpoint(id)) = self.tenant(port, 0) {
            self.attach(link, id, address);
        }
    }

    fn begin_frame(
        &mut self,
        link: LinkId,
        header: FrameHeader,
        start: Span<'_>,
        len: usize,
    ) -> Option<Remainder> {
        self.begin_parts(link, header, start, len)
    }

    fn resume_frame(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: impl FnOnce(&mut Blank<'_>),
    ) {
        self.take_part(link, rest, fill);
    }

    fn writable(&mut self, link: LinkId) {
        self.links.wake(link);
    }

    fn settled(&mut self, link: LinkId, frames: u64) {
        self.on_settled(link, frames);
    }

    fn retried(&mut self, link: LinkId) {
        if let Some(link) = self.links.get_mut(link) {
            self.endpoints[link.endpoint].statistics.retries += 1;
        }
    }

    fn moved(&mut self, ticket: Ticket, succeeded: bool) {
        self.on_moved(ticket, succeeded);
    }

    fn is_awaited(&mut self, link: LinkId) -> bool {
        self.awaits(link)
    }

    fn down(&mut self, link: LinkId, cause: Cause) {
        self.doom(link, cause);
    }
}

impl Protocol {
    #[cold]
    pub(super) fn doom_faulty(&mut self, id: LinkId, violation: Violation) {
        tracing::warn!(address = %self.links[id].address, violation, "cutting off a faulty peer");
        self.doom(id, format!("it was cut off, having sent {violation}").into());
    }

    #[inline(never)]
    fn take_frame(&mut self, id: LinkId, header: FrameHeader, payload: Span<'_>) {
        let Some(link) = self.links.get_mut(id) else { return self.greet(id, header, payload) };
        let outcome = match (link.standing, Frame::decode_plain_eager(header)) {
            (Standing::Open, Some((label, grant))) => self
                .links
                .take_grant(id, grant, self.shape.share)
                .and_then(|()| self.on_eager(id, label, payload)),
            (Standing::Doomed, _) => Ok(()),
            _ => self.take_other_frame(id, header, payload),
        };
        outcome.unwrap_or_else(|violation| self.doom_faulty(id, violation));
    }

    #[inline(never)]
    fn take_other_frame(
        &mut self,
        id: LinkId,
        header: FrameHeader,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        let (frame, grant, body) = Frame::decode(header, payload).ok_or("a malformed frame")?;
        self.links.take_grant(id, grant, self.shape.share)?;
        let link = &mut self.links[id];
        link.reached = true;
        let unanswered = link.announced + link.held + link.streams.len() + link.control.len() / 2;
        if unanswered > 2 * MAX_PEER_DEPTH || link.control_bytes > 2 * MAX_INJECTED_BYTES {
            return Err("more operations than any peer may have outstanding");
        }
        let kind = self.endpoints[link.endpoint].kind;
        let (is_open, is_reliable) = (link.standing == Standing::Open, kind != EndpointType::Dgram);
        match frame {
            Frame::TurnAway => {
                (link.reached, link.refused) = (false, true);
                // It goes to logs and terminals.
                let reason = String::from_utf8_lossy(&body.take(200).to_vec())
                    .replace(char::is_control, "\u{fffd}");
                self.doom(id, reason.into());
                Ok(())
            }
            Frame::Accept if kind == EndpointType::Rdm => self.on_confirmed(id, body),
            Frame::Reject if kind == EndpointType::Rdm => Err("an answer to no request"),
            Frame::Accept | Frame::Reject => self.on_answer(id, frame, body),
            Frame::Hello { .. } => Err("a second greeting"),
            _ if !is_open => Err("traffic before its answer"),
            Frame::Credit => Ok(()),
            _ if !is_reliable => Err("more than datagrams"),
            Frame::Eager { label, ack } => {
                self.on_eager(id, label, body)?;
                ack.into_iter().for_each(|op| self.links.answer(id, op, None));
                Ok(())
            }
            Frame::Announce { label, op, len, offer } => {
                self.on_announce(label, len, Announcement { link: id, op, offer });
                Ok(())
            }
            Frame::Fetch { op, transfer, len, caching } => {
                self.on_fetch(id, op, transfer, len, caching)
            }
            Frame::Chunk { transfer, at } => self.on_chunk(id, transfer, at, body),
            Frame::Reply { op, at } => self.on_reply(id, op, at, body),
            Frame::Done { op, fault } => self.on_done(id, op, fault),
            Frame::Write { op, reach, at, data } => self.on_write(id, op, reach, at, data, body),
            Frame::Read { op, reach } => {
                self.on_read(id, op, reach);
                Ok(())
            }
            Frame::Atomic { op, reach, action, element, fetches } => {
                self.on_atomic(id, op, reach, (action, element, fetches), body)
            }
        }
    }

    pub(super) fn envelope(&self, link: LinkId, label: Label, len: usize) -> Envelope {
        let link = &self.links[link];
        let is_stranger =
            link.peer.is_none() && self.endpoints[link.endpoint].kind != EndpointType::Msg;
        Envelope {
            label,
            len,
            sender: link.peer,
            stranger: is_stranger.then(|| link.address.clone()),
        }
    }

    fn on_eager(&mut self, id: LinkId, label: Label, bytes: Span<'_>) -> Result<(), Violation> {
        self.links[id].charge(cost(bytes.len()), self.shape.share)?;
        self.match_eager(id, label, bytes);
        if self.links[id].owes_grant(self.shape.share) {
            self.links.wake(id);
        }
        Ok(())
    }

    fn match_eager(&mut self, id: LinkId, label: Label, bytes: Span<'_>) {
        let (endpoint, envelope) = (self.links[id].endpoint, self.envelope(id, label, bytes.len()));
        match self.match_posted(endpoint, &envelope) {
            Some(mut landing) => {
                landing.buffer.write_at(0, bytes);
                self.received(endpoint, landing, envelope);
            }
            None => self.store_eager(id, envelope, bytes),
        }
    }

    fn on_announce(&mut self, label: Label, len: usize, announcement: Announcement) {
        let link = announcement.link;
        let (endpoint, envelope) = (self.links[link].endpoint, self.envelope(link, label, len));
        match self.match_posted(endpoint, &envelope) {
            Some(landing) => self.start_transfer(announcement, landing, envelope),
            None => {
                self.links[link].announced += 1;
                self.store(link, envelope, Body::Announced(announcement));
            }
        }
    }
}
