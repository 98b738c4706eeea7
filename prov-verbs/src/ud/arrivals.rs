//! What the device reports.

use std::hint::cold_path;
use std::mem;
use std::time::Instant;

use selvedge_core::provider::Span;
use selvedge_engine::cause::{ABSENT, ENDED, cut_off, other_version};
use selvedge_engine::{FrameHeader, LinkId, Sink};

use super::witness::Introduction;
use super::{Lead, UdTransport, VERSION};
use crate::fabric::local;
use crate::sys::{AddressHandle, WorkCompletion};
use crate::work::{Work, WorkId};

impl UdTransport {
    #[inline(never)]
    pub(super) fn handle_polled(&mut self, sink: &mut impl Sink) {
        let mut next = 0;
        while let Some(done) = self.fabric.polled.get(next) {
            let id = WorkId::of(done);
            if done.has_failed() {
                self.break_down(self.fabric.blame(done));
            } else if id.work == Work::Receive {
                self.inbox.spend(id);
                self.on_received(next, (id, done.byte_len), sink);
            } else {
                self.outbox.complete(id, &mut self.fabric.staging.packets);
            }
            next += 1;
        }
        self.fabric.polled.clear();
        if self.inbox.is_due() {
            self.refill().unwrap_or_else(|error| self.break_down(local(error)));
        }
    }

    /// The link of a packet that is not for the same one as the last.
    #[inline(never)]
    fn find_link(
        &mut self,
        lead: Lead,
        done: WorkCompletion,
        sink: &mut impl Sink,
    ) -> Option<usize> {
        self.last_heard =
            self.names.get(&lead.name.get()).copied().or_else(|| self.greet(lead, done, sink))?;
        if lead.version != VERSION {
            self.dying.push((self.last_heard, other_version("verbs-ud", lead.version, VERSION)));
            return None;
        }
        Some(self.last_heard)
    }

    /// `polled` is the place of its completion.
    #[inline(always)]
    fn on_received(
        &mut self,
        polled: usize,
        (id, len): (WorkId, u32),
        sink: &mut impl Sink,
    ) -> Option<()> {
        let (lead, _) =
            self.inbox.bytes(id, len).skip(AddressHandle::HEADER).split_off::<Lead>()?;
        let index = match self.links.get(self.last_heard) {
            Some(link) if link.name == lead.name.get() && lead.version == VERSION => {
                self.last_heard
            }
            _ => self.find_link(lead, *self.fabric.polled.get(polled)?, sink)?,
        };
        let data = self.inbox.bytes(id, len).skip(AddressHandle::HEADER + size_of::<Lead>());
        let link = self.links.get_mut(index).filter(|link| !link.is_down)?;
        let mut introduction = None;
        let mut settled = link.session.receive(
            Instant::now,
            lead.header,
            data,
            #[inline(always)]
            |frame: Span<'_>| match FrameHeader::split_off(frame) {
                Some((header, rest)) if link.is_introduced => {
                    sink.frame(LinkId(index), header, rest)
                }
                _ => {
                    cold_path();
                    match Introduction::read(frame)
                        .filter(|_| !mem::replace(&mut link.is_introduced, true))
                    {
                        Some(theirs) => introduction = Some(theirs),
                        None => self.dying.push((index, cut_off("a malformed packet"))),
                    }
                }
            },
        );
        if settled > 0 {
            if !link.has_been_answered {
                cold_path();
                (settled, link.has_been_answered, link.door) = (settled - 1, true, 0);
            }
            if settled > 0 {
                sink.settled(LinkId(index), settled);
            }
        }
        if link.blocked {
            link.blocked = false;
            sink.writable(LinkId(index));
        }
        if lead.is_reset != 0 {
            self.dying.push((index, if link.door == 0 { ENDED } else { ABSENT }));
        } else if link.session.has_packets_due() {
            self.touch(index);
        }
        introduction.into_iter().for_each(|theirs| self.take_introduction(index, theirs));
        self.stir();
        Some(())
    }
}
