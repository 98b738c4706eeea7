//! An encrypted stream is a row of records: a length, and that many bytes of ciphertext and tag.
//!
//! A record's place in its stream is its nonce, so one that is repeated, moved or left out fails its check.

use std::{error, fmt, io};

use crate::key::{Session, TAG_LEN};

pub(crate) const LEAD: usize = size_of::<u16>();
/// The most plain text in one.
pub(crate) const MAX_PLAIN: usize = u16::MAX as usize - TAG_LEN;

/// One direction of a connection.
pub(crate) struct Records {
    session: Session,
    count: u64,
}

#[derive(Debug)]
pub(crate) struct Forged;

impl fmt::Display for Forged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its encrypted stream was changed, replayed or reflected on the way")
    }
}

impl error::Error for Forged {}

/// The first record's contents and what follows it, if all of it is there.
pub(crate) fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_le_bytes(*len).into())
}

impl Records {
    pub fn new(session: Session) -> Self {
        Self { session, count: 0 }
    }

    /// Appends the next record.
    pub fn encrypt(&mut self, plain: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + LEAD + plain.len() + TAG_LEN, 0);
        self.encrypt_to(plain, &mut out[start..]);
    }

    /// Puts it at the start of `out`, and returns its length.
    pub fn encrypt_to(&mut self, plain: &[u8], out: &mut [u8]) -> usize {
        let len = self.session.encrypt_to(self.count, plain, &mut out[LEAD..]);
        out[..LEAD].copy_from_slice(&(len as u16).to_le_bytes());
        self.count += 1;
        LEAD + len
    }

    /// Takes the next record's contents, and returns the length of what it put in `plain`.
    pub fn decrypt(&mut self, sealed: &[u8], plain: &mut [u8]) -> io::Result<usize> {
        let len = self
            .session
            .decrypt(self.count, sealed, plain)
            .ok_or_else(|| io::Error::other(Forged))?;
        self.count += 1;
        Ok(len)
    }
}
