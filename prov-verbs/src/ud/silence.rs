//! Asks a silent peer's kernel whether the peer lives, and gives up one that nobody vouches for.

use std::net::SocketAddr;
use std::time::Instant;

use selvedge_engine::cause::ENDED;
use selvedge_engine::{Cause, CauseKind, LinkId, Sink};

use super::{UdTransport, Way};
use crate::fabric::Label;
use crate::sys::{CmEvent, CmId};

/// A lookup that is made only to see how it is turned down.
pub(super) struct Inquiry {
    link: usize,
    id: CmId,
}

impl UdTransport {
    /// Repeats a link's lost frames, and probes its peer.
    pub(super) fn tend(
        &mut self,
        index: usize,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Result<(), Cause> {
        let link = &mut self.links[index];
        let before = link.session.unanswered_probes();
        let repeats =
            link.session.on_timer(now, || sink.is_awaited(LinkId(index))).map_err(|_| {
                Cause::new(
                    CauseKind::Unreachable,
                    format_args!("it was silent for {:?}", self.patience),
                )
            })?;
        (0..repeats).for_each(|_| sink.retried(LinkId(index)));
        match (link.session.unanswered_probes(), link.peer) {
            // A peer that runs answers the first, so its kernel is spared.
            (0 | 1, _) => self.end_inquiries(index),
            (probes, Some(peer)) if probes > before => {
                let witness = peer.witness(link.testimonies);
                self.inquire(index, witness);
            }
            _ => {}
        }
        let session = &self.links[index].session;
        let (is_due, deadline) = (session.has_packets_due(), session.deadline());
        if is_due {
            self.touch(index);
        }
        self.wake_by(deadline);
        Ok(())
    }

    /// An inquiry that can't be made counts as lost. Earlier ones stay open, since they may be slow.
    pub(super) fn inquire(&mut self, link: usize, to: SocketAddr) {
        if let Ok(id) = self.fabric.seek(Label::Inquiry(self.inquiries.vacant_key()), to) {
            self.links[link].inquiries.push(self.inquiries.insert(Inquiry { link, id }));
        }
    }

    pub(super) fn end_inquiries(&mut self, link: usize) {
        for inquiry in self.links[link].inquiries.drain(..) {
            self.inquiries.remove(inquiry);
        }
    }

    pub(super) fn on_inquiry_event(&mut self, inquiry: usize, event: CmEvent) {
        let Inquiry { link: index, ref id } = self.inquiries[inquiry];
        let is_witness = match event {
            CmEvent::AddressResolved => return drop(id.resolve_route()),
            CmEvent::RouteResolved => return drop(id.connect(self.outbox.pair.number, 0, &[])),
            CmEvent::Refused { .. } => true,
            CmEvent::Ended(cause) if cause.kind() == CauseKind::Absent => false,
            // Some other listener has its port.
            CmEvent::Established { .. } => false,
            _ => return,
        };
        self.end_inquiries(index);
        let link = &mut self.links[index];
        match &mut link.way {
            Way::Seeking(search) => search.handle_host_answer(),
            Way::Known(_) if is_witness => {
                link.testimonies += 1;
                link.session.vouch();
                self.stir();
            }
            Way::Known(_) => self.dying.push((index, ENDED)),
        }
    }
}
