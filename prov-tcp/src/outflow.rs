//! Frames into a stream. Each is its payload's length, any [`padding`], its header and its payload.
//!
//! A frame settles once it has left this host. One that is still in the socket would not survive
//! an exit: a socket that is closed with bytes unread is reset.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::{iter, mem};

use selvedge_core::provider::Span;
use selvedge_engine::Outgoing;
use socket2::Socket;

use crate::inflow::padding;
use crate::records::{self, MAX_PLAIN, Records};
use crate::sys;

/// A body this long is written from where it lies. Shorter ones are gathered.
pub(crate) const LARGE: usize = 16 << 10;
/// Gathered frames are written once they reach this.
const BATCH: usize = 64 << 10;
const ENCRYPTED_BATCH: usize = 4 * MAX_PLAIN;

/// What keeps the frames that have not settled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Holdup {
    #[default]
    None,
    /// The socket has no room for them.
    FullSocket,
    /// The socket has them, and the network has no room.
    FullPath,
}

#[derive(Default)]
pub(crate) struct Outflow {
    gathered: Vec<u8>,
    is_socket_full: bool,
    /// Bytes that the socket has taken.
    written: u64,
    /// Where each unsettled frame ends in the stream.
    ends: VecDeque<u64>,
    encryption: Option<Box<Encryption>>,
}

struct Encryption {
    records: Records,
    /// What the next record will hold, and how many frames end in that.
    plain: Vec<u8>,
    frames: usize,
}

impl Outflow {
    pub fn new(records: Option<Records>) -> Self {
        let encryption =
            records.map(|records| Box::new(Encryption { records, plain: Vec::new(), frames: 0 }));
        Self { encryption, ..Self::default() }
    }
    /// Takes a frame, or returns false if the socket is full.
    #[inline]
    pub fn push(
        &mut self,
        socket: &Socket,
        scratch: &mut [u8],
        frame: Outgoing<'_>,
    ) -> io::Result<bool> {
        let is_large = frame.body.len() >= LARGE;
        if self.is_socket_full && (is_large || self.gathered.len() >= BATCH) {
            return Ok(false);
        }
        let (len, header) = ((frame.payload_len() as u32).to_le_bytes(), frame.header.to_bytes());
        let lead = [&len[..], padding(frame.payload_len()), &header, frame.prefix];
        if self.encryption.is_some() {
            return self
                .push_encrypted(
                    socket,
                    scratch,
                    lead.map(Span::from).into_iter().chain([frame.body]),
                )
                .map(|()| true);
        }
        lead.into_iter().for_each(|part| self.gathered.extend_from_slice(part));
        self.ends.push_back(self.written + (self.gathered.len() + frame.body.len()) as u64);
        if is_large || self.gathered.len() >= BATCH {
            self.write(socket, frame.body)?;
        } else {
            frame.body.append_to(&mut self.gathered);
        }
        Ok(true)
    }

    /// Full records are made in `scratch` and written a few at a time, so that the peer decrypts those while the next are made.
    #[inline(never)]
    fn push_encrypted<'a>(
        &mut self,
        socket: &Socket,
        scratch: &mut [u8],
        parts: impl Iterator<Item = Span<'a>>,
    ) -> io::Result<()> {
        let mut sealed = 0;
        for mut part in parts {
            while let Some(Encryption { records, plain, frames }) = self.encryption.as_deref_mut() {
                let room = MAX_PLAIN - plain.len();
                part.take(room.min(part.len())).append_to(plain);
                if part.len() <= room {
                    break;
                }
                part = part.skip(room);
                sealed += records.encrypt_to(plain, &mut scratch[sealed..]);
                plain.clear();
                self.ends.extend(iter::repeat_n(
                    self.written + (self.gathered.len() + sealed) as u64,
                    mem::take(frames),
                ));
                if sealed >= ENCRYPTED_BATCH {
                    self.write(socket, scratch[..mem::take(&mut sealed)].into())?;
                }
            }
        }
        self.encryption.iter_mut().for_each(|encryption| encryption.frames += 1);
        if sealed > 0 { self.write(socket, scratch[..sealed].into()) } else { Ok(()) }
    }

    fn end_record(&mut self) {
        if let Some(Encryption { records, plain, frames }) = self.encryption.as_deref_mut()
            && !plain.is_empty()
        {
            records.encrypt(plain, &mut self.gathered);
            plain.clear();
            self.ends.extend(iter::repeat_n(
                self.written + self.gathered.len() as u64,
                mem::take(frames),
            ));
        }
    }

    /// Writes what is gathered and then `body`, and keeps what the socket has no room for.
    fn write(&mut self, socket: &Socket, body: Span<'_>) -> io::Result<()> {
        let sent = match sys::send(socket, [(&self.gathered).into(), body]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            sent => sent?,
        };
        let gathered = self.gathered.len();
        self.gathered.drain(..sent.min(gathered));
        body.skip(sent.saturating_sub(gathered)).append_to(&mut self.gathered);
        self.written += sent as u64;
        self.is_socket_full = !self.gathered.is_empty();
        Ok(())
    }

    /// Writes what is gathered. Returns how many more frames have settled, and what keeps the rest.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<(u64, Holdup)> {
        self.end_record();
        if !self.gathered.is_empty() {
            self.write(socket, Span::EMPTY)?;
        }
        let left = self.written.saturating_sub(sys::unsent_bytes(socket));
        let settled = self.ends.partition_point(|end| *end <= left);
        self.ends.drain(..settled);
        let holdup = match (self.is_socket_full, self.ends.is_empty()) {
            (true, _) => Holdup::FullSocket,
            (false, false) => Holdup::FullPath,
            (false, true) => {
                self.gathered.shrink_to(BATCH + records::LEAD);
                Holdup::None
            }
        };
        Ok((settled as u64, holdup))
    }
}
