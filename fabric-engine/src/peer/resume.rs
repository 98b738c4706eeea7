//! Carries a peer's [session](super::session) over to a new connection.

use std::mem;

use selvedge_core::Access;
use selvedge_core::provider::Span;

use super::session::{Keep, Session};
use super::{Agenda, Ops, Peer};
use crate::proto::Regions;
use crate::transport::{LinkId, Transport};
use crate::wire::{Frame, Grant, Received, Violation};
use crate::wireup::Breaks;

impl Peer {
    pub fn session(&self) -> Option<&Session> {
        self.session.as_deref()
    }

    pub fn session_mut(&mut self) -> Option<&mut Session> {
        self.session.as_deref_mut()
    }

    pub fn handle_interrupted(&mut self, agenda: &mut Agenda) {
        self.session.iter_mut().for_each(|session| session.interrupt());
        self.link.unnumbered = 0;
        self.wake(agenda);
    }

    /// Goes on from the breaks of a link that was pending.
    pub fn inherit(&mut self, Breaks { is_broken, unnumbered }: Breaks) {
        self.session.iter_mut().filter(|_| is_broken).for_each(|session| session.interrupt());
        self.link.unnumbered = unnumbered;
    }

    /// Moves to the link on which the peer asks to resume. Returns the old one.
    pub fn move_to(&mut self, link: LinkId) -> LinkId {
        (self.link.unnumbered, self.link.is_ready) = (0, false);
        mem::replace(&mut self.link.id, link)
    }

    /// Takes the peer's count, from its `Resume` or `Resumed`.
    pub fn handle_count(
        &mut self,
        agenda: &mut Agenda,
        received: Received,
    ) -> Result<(), Violation> {
        self.session_mut().ok_or("an answer to no request")?.handle_count(received)?;
        self.link.rewind(received.frames);
        self.wake(agenda);
        Ok(())
    }

    /// Sends what a new connection needs. Returns whether new frames may follow.
    pub fn catch_up(
        &mut self,
        transport: &mut impl Transport,
        ops: &Ops,
        regions: &Regions,
    ) -> bool {
        let (Some(session), link) = (&mut self.session, self.link.id) else { return true };
        let mut send = |frame: Frame, grant: Grant, body: Span<'_>| {
            frame.encode(grant, body, |frame| transport.send(link, frame))
        };
        if let Some(opening) = session.opening()
            && send(opening, Grant::default(), Span::EMPTY)
        {
            session.opened();
            self.link.unnumbered += 1;
        }
        while let Some((kept, copy)) = session.next_repeat() {
            let body = match kept.place {
                Keep::Copy => Ok(Some(copy)),
                Keep::InOp { op, at } => Ok(ops.get(op).map(|op| op.span_at(at))),
                Keep::InRegion { range, at } => {
                    regions.span(range, Access::READ).map(|all| Some(all.skip(at)))
                }
            };
            let has_gone = match body {
                Ok(Some(body)) => send(kept.frame, kept.grant, body.take(kept.len)),
                // Its operation or its region is gone. Only its number and its grant are still needed.
                Ok(None) | Err(_) => send(Frame::Credit, kept.grant, Span::EMPTY),
            };
            if let (Err(fault), Frame::Reply { op, .. }) = (body, kept.frame) {
                session.spoil_read(op, fault);
            }
            if !has_gone {
                break;
            }
            session.repeated();
        }
        session.is_caught_up()
    }
}
