//! What the device and the software node each provide: the driver's calls, with its error numbers.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Result;
use selvedge_core::Memory;
use selvedge_core::provider::{Mapping, Span};

use crate::room::Room;
use crate::{Initiator, Port, PortAddress, Protection, Ready, Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Block,
    Try,
}

/// An endpoint that has no connection.
pub(crate) trait Unconnected: AsFd + Send + Sync {
    fn bind(&self, port: Port) -> Result<Port>;
    fn listen(&self, backlog: u16) -> Result<()>;
    /// `EAGAIN` if it may not block and nobody waits.
    fn accept(&self, patience: Patience) -> Result<(Box<dyn Connected>, PortAddress)>;
    /// Asks without blocking.
    fn start_connect(&mut self, to: PortAddress) -> Result<()>;
    /// Waits up to `timeout`, and returns whether the request has been answered or has timed out.
    fn poll_answer(&self, timeout: Option<Duration>) -> Result<bool>;
    /// Asks, unless that was done already, and blocks until the answer.
    fn connect(self: Box<Self>, to: PortAddress) -> Result<Box<dyn Connected>>;
}

/// This side of a transfer.
pub(crate) enum Near<'a> {
    ReadToWindow {
        offset: u64,
        len: usize,
    },
    WriteFromWindow {
        offset: u64,
        len: usize,
    },
    /// Always finished on return, since the borrow ends there.
    ReadToMemory(Room<'a>),
    WriteFromMemory(Span<'a>),
}

/// A word to store, and where.
#[derive(Clone, Copy, Default)]
pub(crate) struct Store {
    pub offset: u64,
    pub value: u64,
}

/// Keeps a peer's window alive while it is mapped.
pub(crate) type Hold = Box<dyn Send + Sync>;

pub(crate) trait Connected: AsFd + Send + Sync {
    fn send(&self, bytes: &[u8], patience: Patience) -> Result<usize>;
    fn recv(&self, room: &mut [u8], patience: Patience) -> Result<usize>;
    fn poll(&self, wanted: Ready, timeout: Option<Duration>) -> Result<Ready>;
    /// Makes a window of `len` bytes, in whole pages, and returns its memory.
    fn register(&self, len: usize, at: u64, rights: Protection) -> Result<Mapping>;
    fn unregister(&self, offset: u64, len: usize) -> Result<()>;
    /// Makes a window of memory that local peers could map, for transfers to and from ordinary memory only.
    fn lend(&self, memory: &Memory, at: u64, rights: Protection) -> Result<()>;
    /// Unregisters such a window. Returns false if a transfer of the peer has stalled in it.
    fn recall(&self, offset: u64, len: usize) -> bool;
    fn transfer(&self, near: Near<'_>, remote: u64, flags: Transfer) -> Result<()>;
    fn mark(&self, initiator: Initiator) -> Result<i32>;
    fn wait(&self, mark: i32) -> Result<()>;
    fn signal(&self, after: Initiator, local: Option<Store>, remote: Option<Store>) -> Result<()>;
    fn map(self: Arc<Self>, offset: u64, len: usize, rights: Protection)
    -> Result<(Mapping, Hold)>;
}

pub(crate) fn poll(
    fd: BorrowedFd<'_>,
    wanted: PollFlags,
    timeout: Option<Duration>,
) -> Result<PollFlags> {
    let mut watched = [PollFd::from_borrowed_fd(fd, wanted)];
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::event::poll(&mut watched, timeout.as_ref())?;
    Ok(watched[0].revents())
}
