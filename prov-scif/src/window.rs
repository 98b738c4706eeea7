//! Memory that the peer can reach.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::Resource;
use selvedge_core::provider::{Mapping, Origin};

use crate::backend::Connected;
use crate::error::limit;
use crate::software::MOST_WINDOWS;
use crate::witness::Witness;
use crate::{Connection, Error, LocalOffset, Pages, Ready, Result, Token};

bitflags::bitflags! {
    /// What transfers may do to a window. It binds both sides: the source of a transfer needs
    /// `READ` and its destination `WRITE`, whoever starts it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Protection: u8 {
        /// It can be a source.
        const READ = 1;
        /// It can be a destination, or take a signal.
        const WRITE = 1 << 1;
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// A wait for a signal only yields for this long, and then naps for up to `LONGEST_NAP` at a time.
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Zeroed [`Pages`] at an offset of one connection. Dropping it unregisters.
pub struct Window {
    pages: Pages,
    token: Token,
    /// Weak, so that dropping the connection closes it.
    endpoint: Option<Weak<dyn Connected>>,
    origin: Origin,
}

pub(crate) fn register_error(
    errno: Errno,
    len: usize,
    at: Option<u64>,
    rights: Protection,
) -> Error {
    let action = format_args!("register a window of {len} bytes");
    let reason = match (errno, at) {
        (Errno::INVAL, _) if !Protection::all().contains(rights) => {
            format!("protection {:#x} has bits other than READ and WRITE", rights.bits())
        }
        (Errno::ADDRINUSE, Some(at)) => {
            format!(
                "the range at offset {at:#x} overlaps a window or offsets that register has used, \
                 or reaches beyond 2^62"
            )
        }
        (Errno::INVAL, Some(at)) => format!("offset {at:#x} is not a page boundary below 2^63"),
        (Errno::NOMEM | Errno::AGAIN, _) => format!(
            "there is not enough memory to pin; RLIMIT_MEMLOCK (ulimit -l) is {}",
            limit(Resource::Memlock)
        ),
        (Errno::NOSPC, _) => {
            format!(
                "the software node allows {MOST_WINDOWS} windows on an endpoint, \
                 and one at a fixed offset counts twice"
            )
        }
        _ => return Error::plain(errno, action),
    };
    Error::new(errno, action, reason)
}

pub(crate) fn whole_pages(len: usize) -> Option<usize> {
    len.max(1).checked_next_multiple_of(page_size()).filter(|len| isize::try_from(*len).is_ok())
}

impl Connection {
    /// Makes a window of `len` bytes, at an offset that no window has had, and that touches no other.
    pub fn register(&self, len: usize, protection: Protection) -> Result<Window> {
        let place =
            |size| self.offsets.place(size, |at| self.endpoint.register(size, at, protection));
        let (mapping, offset) = (whole_pages(len).ok_or(Errno::NOMEM).and_then(place))
            .map_err(|errno| register_error(errno, len, None, protection))?;
        self.window(mapping, offset, len, protection)
    }

    /// Makes a window at `offset`, a page boundary below 2<sup>62</sup>. Each end of each connection
    /// has its own offset space, so equal offsets never collide.
    ///
    /// The page at `0x3fff_ffff_0000_0000` is taken, and so are the offsets that
    /// [`register`](Self::register) has used, which run down from there.
    ///
    /// Since this offset can be used again, each access by the window's token first reads a byte
    /// from this side, to learn that the window is still there. That and the access are two calls
    /// to the driver, so let the peer's calls return before you put another window at its offset.
    pub fn register_at(&self, offset: u64, len: usize, protection: Protection) -> Result<Window> {
        let failed = |errno| register_error(errno, len, Some(offset), protection);
        let size = whole_pages(len).ok_or_else(|| failed(Errno::NOMEM))?;
        if self.offsets.has_given(offset, size) {
            return Err(failed(Errno::ADDRINUSE));
        }
        let mapping = self.endpoint.register(size, offset, protection).map_err(failed)?;
        let mut window = self.window(mapping, offset, len, protection)?;
        window.token.witness =
            Some(Witness::register(&*self.endpoint, self.offsets).map_err(failed)?);
        Ok(window)
    }

    fn window(
        &self,
        pages: Mapping,
        offset: u64,
        len: usize,
        protection: Protection,
    ) -> Result<Window> {
        let owner = self.identities.own;
        Ok(Window {
            pages: Pages::over(pages, len)?,
            token: Token { owner, offset, len: len as u64, protection, witness: None },
            endpoint: Some(Arc::downgrade(&self.endpoint)),
            origin: Origin::current(),
        })
    }
}

impl Window {
    /// What the peer needs to reach it.
    pub fn token(&self) -> Token {
        self.token
    }

    /// The place `within` bytes from its start.
    pub fn at(&self, within: usize) -> LocalOffset<'_> {
        LocalOffset { window: self, within }
    }

    /// Waits until the word at `within` holds `value`, as a [signal](Connection::signal) leaves it.
    ///
    /// It fails with `ETIMEDOUT`, or with `ECONNRESET` if the connection ends first.
    pub fn wait_for(&self, within: usize, value: u64, timeout: Duration) -> Result<()> {
        self.wait_until(within, |found| found == value, timeout).map(drop)
    }

    /// Like [`wait_for`](Self::wait_for), until the word passes `test`. Returns the word.
    pub fn wait_until(
        &self,
        within: usize,
        test: impl Fn(u64) -> bool,
        timeout: Duration,
    ) -> Result<u64> {
        // A signal raises no event, so all that can be done is to look again.
        let (start, action) = (Instant::now(), format_args!("wait for a signal at {within}"));
        loop {
            let (waited, is_over) = (start.elapsed(), self.is_disconnected());
            let found = self.load(within)?;
            if test(found) {
                return Ok(found);
            } else if is_over {
                return Err(Error::plain(Errno::CONNRESET, action));
            } else if waited >= timeout {
                let reason = format!("after {timeout:?} the word still holds {found}");
                return Err(Error::new(Errno::TIMEDOUT, action, reason));
            } else if waited < SPIN {
                thread::yield_now();
            } else {
                thread::sleep((waited / 8).min(LONGEST_NAP));
            }
        }
    }

    fn is_disconnected(&self) -> bool {
        self.endpoint.as_ref().and_then(Weak::upgrade).is_none_or(|endpoint| {
            endpoint.poll(Ready::empty(), Some(Duration::ZERO)) == Ok(Ready::HUNG_UP)
        })
    }

    /// Like dropping it, but reports failure. While the peer has the window mapped, it stays
    /// reachable and its offsets stay taken.
    pub fn unregister(mut self) -> Result<()> {
        self.release().map_err(|errno| Error::plain(errno, "unregister a window"))
    }

    /// Leaves the window to end with its connection.
    pub(crate) fn into_pages(mut self) -> Pages {
        self.endpoint = None;
        Pages(self.pages.0.clone())
    }

    fn release(&mut self) -> Result<(), Errno> {
        let endpoint =
            self.endpoint.take().and_then(|weak| weak.upgrade()).ok_or(Errno::CONNRESET)?;
        // A child shares the endpoint, and must leave its parent's window alone.
        if self.origin.is_inherited() {
            return Err(Errno::PERM);
        }
        let size = whole_pages(self.len()).ok_or(Errno::INVAL)?;
        // First, so that it never outlives its window.
        let witness = self.token.witness.map_or(Ok(()), |witness| witness.unregister(&*endpoint));
        endpoint.unregister(self.token.offset, size).and(witness)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // This fails once the connection is over, and the window has gone with it.
        let _ = self.release();
    }
}

impl Deref for Window {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        &self.pages
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes at {:#x})", self.len(), self.token.offset)
    }
}
