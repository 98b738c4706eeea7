//! Rendezvous at the receiver: an announced message that has matched, on its way in.

use selvedge_core::Error;
use selvedge_core::provider::Span;

use super::link::Standing;
use super::receive::{Envelope, Landing};
use super::underway::Job;
use super::{Protocol, Violation};
use crate::table::Id;
use crate::transport::{Caching, Subject};
use crate::wire::Frame;
use crate::{Direction, Far, LinkId, Move, Offer, Ticket, Transport};

/// Bytes to copy directly before other peers and threads get their turn.
pub(super) const PULL_BURST: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct Announcement {
    pub link: LinkId,
    pub op: u64,
    pub offer: Option<Offer>,
}

pub(super) struct Transfer {
    /// Its offer is cleared once that is of no more use.
    announcement: Announcement,
    serial: u64,
    landing: Landing,
    envelope: Envelope,
    /// How the payload has been asked for in frames, if it has.
    fetched: Option<Caching>,
    /// The bytes before `at`, and those from `end` on, have come.
    at: usize,
    end: usize,
    /// The message's length, or the buffer's if that is less.
    len: usize,
}

impl Job for Transfer {
    fn link(&self) -> LinkId {
        self.announcement.link
    }

    fn context(&self) -> u64 {
        self.landing.context
    }

    fn serial(&self) -> u64 {
        self.serial
    }
}

/// How far a transfer has got, while its offer can be pulled and its link lives.
#[derive(Clone, Copy)]
pub(super) struct Headway {
    pub link: LinkId,
    pub len: usize,
    pub left: usize,
    pub fetched: Option<Caching>,
}

impl Protocol {
    pub(super) fn start_transfer(
        &mut self,
        announcement: Announcement,
        landing: Landing,
        envelope: Envelope,
    ) {
        let len = envelope.len.min(landing.buffer.len());
        self.links[announcement.link].transfers += 1;
        let serial = self.next_serial();
        let id = self.transfers.insert(Transfer {
            announcement,
            serial,
            landing,
            envelope,
            fetched: None,
            at: 0,
            end: len,
            len,
        });
        match announcement.offer {
            _ if len == 0 => self.end_transfer(id, None),
            Some(_) => self.pulls.push_back(id),
            None => self.fetch(id),
        }
    }

    /// Gives up on the offer, and asks for the payload in frames.
    fn fetch(&mut self, id: Id<Transfer>) {
        self.transfers[id].announcement.offer = None;
        self.fetch_too(id, Caching::Usual);
    }

    /// Asks for the payload in frames, unless that has been done.
    pub(super) fn fetch_too(&mut self, id: Id<Transfer>, caching: Caching) {
        let Transfer { announcement, fetched, end, .. } = &mut self.transfers[id];
        if fetched.is_none() {
            *fetched = Some(caching);
            let frame =
                Frame::Fetch { op: announcement.op, transfer: id.word(), len: *end, caching };
            self.links.tell(announcement.link, frame, Vec::new());
        }
    }

    pub(super) fn is_over(&self, id: Id<Transfer>) -> bool {
        self.transfers.get(id).is_none()
    }

    pub(super) fn headway(&self, id: Id<Transfer>) -> Option<Headway> {
        let &Transfer {
            announcement: Announcement { link, offer, .. }, fetched, at, end, len, ..
        } = self.transfers.get(id)?;
        (offer.is_some() && self.links[link].standing == Standing::Open).then_some(Headway {
            link,
            len,
            left: end - at,
            fetched,
        })
    }

    /// Pulls up to `most` bytes from the back, where frames come last.
    pub(super) fn pull_tail(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Transfer>,
        most: usize,
    ) {
        let Transfer { announcement: Announcement { link, offer, .. }, landing, at, end, .. } =
            &mut self.transfers[id];
        let start = end.saturating_sub(most).max(*at);
        let mut next = start;
        while next < *end {
            match offer.and_then(|offer| {
                transport.pull(*link, offer, next, *end - next, &mut landing.buffer)
            }) {
                Some(copied @ 1..) => next += copied,
                _ => return self.fetch(id),
            }
        }
        *end = start;
        if start == *at {
            self.end_transfer(id, None);
        }
    }

    pub(super) fn run_pulls(&mut self, transport: &mut impl Transport) {
        let mut budget = PULL_BURST;
        while budget > 0
            && let Some(id) = self.pulls.pop_front()
        {
            let Some(Transfer {
                announcement: Announcement { link, offer: Some(offer), .. },
                landing,
                end,
                len,
                ..
            }) = self.transfers.get_mut(id)
            else {
                continue;
            };
            let (ticket, far, left) =
                (Ticket(Subject::Transfer(id.word())), Far::Offered(*offer), *end);
            let job = Move {
                ticket,
                direction: Direction::Read,
                far,
                len: *len,
                buffer: &mut landing.buffer,
            };
            if transport.pulls_slowly(*link, *offer) {
                self.races.push_back(id);
            } else if left < *len || !transport.start(*link, job) {
                self.pull_tail(transport, id, PULL_BURST);
                budget = budget.saturating_sub(left);
                if self.transfers.get(id).is_some_and(|rest| rest.fetched.is_none()) {
                    self.pulls.push_back(id);
                }
            }
        }
    }

    pub(super) fn on_pulled(&mut self, id: Id<Transfer>, succeeded: bool) {
        if succeeded {
            self.end_transfer(id, None);
        } else if self.transfers.get(id).is_some() {
            self.fetch(id);
        }
    }

    pub(super) fn room_for_chunk(&mut self, link: LinkId, id: u64, at: usize) -> Option<*mut [u8]> {
        let is_next =
            |transfer: &&mut Transfer| transfer.announcement.link == link && transfer.at == at;
        let transfer = self.transfers.get_mut(Id::from_word(id)).filter(is_next)?;
        let room = transfer.landing.buffer.room_at(at);
        Some(std::ptr::slice_from_raw_parts_mut(room.cast(), room.len().min(transfer.len - at)))
    }

    pub(super) fn on_chunk(
        &mut self,
        link: LinkId,
        id: u64,
        at: usize,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let id = Id::from_word(id);
        // A pull has overtaken these.
        if self.is_over(id) && self.links[link].races.is_some() {
            return Ok(());
        }
        let was_asked_for = |transfer: &&mut Transfer| {
            transfer.announcement.link == link
                && transfer.fetched.is_some()
                && transfer.at == at
                && body.len() <= transfer.len - at
        };
        let transfer = self
            .transfers
            .get_mut(id)
            .filter(was_asked_for)
            .ok_or("bytes that nobody asked for")?;
        transfer.landing.buffer.write_at(at, body);
        transfer.at += body.len();
        if transfer.at >= transfer.end {
            self.end_transfer(id, None);
        }
        Ok(())
    }

    fn end_transfer(&mut self, id: Id<Transfer>, error: Option<Error>) {
        let Some(Transfer { announcement, landing, envelope, .. }) = self.transfers.remove(id)
        else {
            return;
        };
        let link = &mut self.links[announcement.link];
        link.transfers -= 1;
        let endpoint = link.endpoint;
        if error.is_some() {
            return self.end_landing(endpoint, landing, envelope, 0, error);
        }
        self.links.answer(announcement.link, announcement.op, None);
        self.received(endpoint, landing, envelope);
    }

    pub(super) fn fail_transfers(&mut self, link: LinkId, error: &Error) {
        if self.links[link].transfers > 0 {
            for id in self.transfers.on_link(link) {
                self.end_transfer(id, Some(error.clone()));
            }
        }
    }
}
