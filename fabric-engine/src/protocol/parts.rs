//! Takes a long frame in parts. Each part is checked as a frame of its own would be.
#![allow(unsafe_code)]

use std::ptr;

use selvedge_core::Access;
use selvedge_core::provider::Span;

use super::link::Standing;
use super::{Protocol, Violation};
use crate::wire::Frame;
use crate::{Blank, FrameHeader, LinkId, Remainder, Sink};

/// Room for bytes that have nowhere to go, such as those of a refused write.
const SPARE: usize = 64 << 10;

impl Protocol {
    pub(super) fn begin_parts(
        &mut self,
        link: LinkId,
        header: FrameHeader,
        start: Span<'_>,
        len: usize,
    ) -> Option<Remainder> {
        let (frame, _, body) = Frame::decode(header, start)?;
        let mut rest = Remainder { frame, len: len.checked_sub(start.len())? + body.len() };
        rest.advance(body.len()).filter(|()| self.is_open(link))?;
        self.frame(link, header, start);
        Some(rest)
    }

    fn is_open(&mut self, link: LinkId) -> bool {
        self.links.get_mut(link).is_some_and(|link| link.standing == Standing::Open)
    }

    pub(super) fn take_part(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: impl FnOnce(&mut Blank<'_>),
    ) {
        let mut spare = Vec::new();
        let room =
            self.room_for(link, rest.frame).filter(|room| !room.is_empty()).unwrap_or_else(|| {
                spare.resize(SPARE, 0);
                ptr::from_mut(&mut spare[..])
            });
        let left = rest.len;
        let take = |bytes: Span<'_>| {
            // The handler's copy of the bytes onto themselves costs nothing.
            if let Err(violation) = self.obey_part(link, rest.frame, bytes) {
                self.doom_faulty(link, violation);
            }
            rest.advance(bytes.len());
        };
        // SAFETY: the room is `spare`, or belongs to an operation or a region. Those are never lent
        // as slices, and their memory is dropped only once the domain is unlocked.
        unsafe { Blank::lend(room, left, fill, take) }
    }

    fn room_for(&mut self, link: LinkId, frame: Frame) -> Option<*mut [u8]> {
        match frame {
            _ if !self.is_open(link) => None,
            Frame::Chunk { transfer, at } => self.room_for_chunk(link, transfer, at),
            Frame::Reply { op, at } => self.room_for_reply(link, op, at),
            Frame::Write { reach, at, .. } if self.links[link].write_fault.is_none() => {
                let room = self.regions.span(reach, Access::WRITE).ok()?.skip(at);
                Some(ptr::slice_from_raw_parts_mut(room.as_ptr().cast_mut(), room.len()))
            }
            _ => None,
        }
    }

    fn obey_part(&mut self, link: LinkId, frame: Frame, bytes: Span<'_>) -> Result<(), Violation> {
        match frame {
            _ if bytes.is_empty() || !self.is_open(link) => Ok(()),
            Frame::Chunk { transfer, at } => self.on_chunk(link, transfer, at, bytes),
            Frame::Reply { op, at } => self.on_reply(link, op, at, bytes),
            Frame::Write { op, reach, at, data } => self.on_write(link, op, reach, at, data, bytes),
            _ => Ok(()),
        }
    }
}
