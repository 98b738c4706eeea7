//! Frames out of a stream: many short ones in one read, and a long one straight to its buffer.

use std::io::{self, ErrorKind, Read};

use selvedge_core::provider::Span;
use selvedge_engine::{FrameHeader, LinkId, Remainder, Sink};
use socket2::Socket;

use crate::outflow::LARGE;
use crate::records::{self, Records};

pub(crate) const MAX_PAYLOAD: usize = 1 << 20;
/// The longest that goes before a payload.
const LEAD: usize = 64;
/// On AMD's processors, the kernel copies 18 times slower to a place in a page that is 1 to 31 bytes past the source's.
/// Buffers mostly start at a page or 16 bytes into one, so both this and a long frame's padding keep clear of that.
pub(crate) const SCRATCH_OFFSET: usize = 2048;
/// Enough for the longest message that is sent at once.
const READ: usize = 65 << 10;
/// After a long frame only this much is read, since another is likely to follow.
const READ_AHEAD: usize = 256;
/// Room for an unfinished frame and one more read or record.
const PLAIN_SCRATCH: usize = LEAD + MAX_PAYLOAD + READ;
/// That, and room for ciphertext. All of a domain's links share it.
pub(crate) const SCRATCH: usize = PLAIN_SCRATCH + 4 * READ;
/// Reads of one link before the others get their turn.
const BURST: usize = 8;

/// What lies between a frame's length and its header.
pub(crate) fn padding(payload_len: usize) -> &'static [u8] {
    if payload_len < LARGE { &[] } else { &[0; LEAD - size_of::<u32>() - FrameHeader::LEN] }
}

/// The last frame through a relay, whose own end looks the same as the peer's.
pub(crate) fn farewell() -> FrameHeader {
    FrameHeader::private([u64::from_le_bytes(*b"farewell"), 0])
}

#[derive(Default)]
pub(crate) struct Inflow {
    /// The start of a frame that must be given whole.
    unfinished: Vec<u8>,
    /// A frame that is being taken in parts.
    long: Option<Remainder>,
    /// Whether the peer has said that it is closing.
    pub has_farewell: bool,
    records: Option<Records>,
    /// The start of a record.
    ciphertext: Vec<u8>,
}

impl Inflow {
    pub fn new(records: Option<Records>) -> Self {
        Self { records, ..Self::default() }
    }
    /// Delivers what the socket holds. Returns whether there was anything.
    pub fn drain(
        &mut self,
        link: LinkId,
        socket: &Socket,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        for round in 0..BURST {
            let read = if self.records.is_some() { Self::read_encrypted } else { Self::read };
            match read(self, link, socket, scratch, sink) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(round > 0),
                Ok(true) => {}
                ended => return ended.map(|_| true),
            }
        }
        Ok(true)
    }

    /// One read. Returns whether more is likely to wait.
    fn read(
        &mut self,
        link: LinkId,
        mut socket: &Socket,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        let kept = self.unfinished.len();
        let (read, fresh, room) = match &mut self.long {
            Some(rest) => {
                let mut outcome = Ok((0, 0));
                sink.resume_frame(link, rest, |blank| {
                    outcome = blank.read(socket, &mut scratch[..READ_AHEAD])
                });
                self.long.take_if(|rest| rest.is_empty());
                outcome.map(|(read, beyond)| (read, beyond, READ_AHEAD))?
            }
            None => socket.read(&mut scratch[kept..kept + READ]).map(|read| (read, read, READ))?,
        };
        if read == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        scratch[..kept].copy_from_slice(&self.unfinished);
        self.unfinished = self.deliver(link, &scratch[..kept + fresh], sink)?.to_vec();
        Ok(fresh == room)
    }

    /// The same with a key. No byte is passed on before its record has been checked.
    #[inline(never)]
    fn read_encrypted(
        &mut self,
        link: LinkId,
        mut socket: &Socket,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> io::Result<bool> {
        let (scratch, wire) = scratch.split_at_mut(PLAIN_SCRATCH);
        let end = match socket.read(&mut wire[self.ciphertext.len()..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            read => self.ciphertext.len() + read,
        };
        wire[..self.ciphertext.len()].copy_from_slice(&self.ciphertext);
        let mut left = &wire[..end];
        while let Some((sealed, after)) = records::split(left)
            && let Some(records) = &mut self.records
        {
            let kept = self.unfinished.len();
            let len = records.decrypt(sealed, &mut scratch[kept..])?;
            scratch[..kept].copy_from_slice(&self.unfinished);
            let mut plain = &scratch[..kept + len];
            while let Some(rest) = self.long.as_mut().filter(|_| !plain.is_empty()) {
                sink.resume_frame(link, rest, |blank| plain = blank.copy(plain));
                self.long.take_if(|rest| rest.is_empty());
            }
            self.unfinished = self.deliver(link, plain, sink)?.to_vec();
            left = after;
        }
        self.ciphertext = left.to_vec();
        Ok(end == wire.len())
    }

    /// Returns the bytes that must wait for more.
    fn deliver<'a>(
        &mut self,
        link: LinkId,
        mut bytes: &'a [u8],
        sink: &mut impl Sink,
    ) -> io::Result<&'a [u8]> {
        while let Some((len, rest)) = bytes.split_first_chunk()
            && let len = u32::from_le_bytes(*len) as usize
            && let Some(rest) = rest.get(padding(len).len()..)
            && let Some((header, payload)) = FrameHeader::split_off(Span::from(rest))
        {
            if len > MAX_PAYLOAD {
                return Err(ErrorKind::InvalidData.into());
            }
            if payload.len() < len {
                self.long = sink.begin_frame(link, header, payload, len);
                return Ok(if self.long.is_some() { &[] } else { bytes });
            }
            if header == farewell() {
                self.has_farewell = true;
            } else {
                sink.frame(link, header, payload.take(len));
            }
            bytes = &rest[FrameHeader::LEN + len..];
        }
        Ok(bytes)
    }
}
