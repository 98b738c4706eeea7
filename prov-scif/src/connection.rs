//! A connection, and its stream of bytes.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use crate::backend::{Connected, Patience};
use crate::fresh::FreshOffsets;
use crate::identity::Identities;
use crate::{Error, PortAddress, Result};

bitflags::bitflags! {
    /// What a [`Connection`] is ready for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Ready: u8 {
        /// At least one byte waits.
        const RECV = 1;
        /// There is room for at least one byte.
        const SEND = 1 << 1;
        /// The peer has gone. Bytes that it sent can still be received.
        const HUNG_UP = 1 << 2;
    }
}

/// One end of a connection: a stream of bytes, and an offset space of its own for windows.
///
/// The stream has no message boundaries and holds 4095 bytes each way, so move data by
/// [`write_to`](Self::write_to) and its kin. Its fd shows input and hang-up in any event loop.
/// The peer sees the hang-up once every process has dropped its copy, and its mappings.
pub struct Connection {
    pub(crate) endpoint: Arc<dyn Connected>,
    pub(crate) identities: Identities,
    pub(crate) offsets: FreshOffsets,
    address: PortAddress,
    peer: PortAddress,
}

impl Connection {
    pub(crate) fn new(
        endpoint: Box<dyn Connected>,
        address: PortAddress,
        peer: PortAddress,
    ) -> Result<Self> {
        let identities = Identities::publish(&*endpoint)?;
        let offsets = FreshOffsets::shared().map_err(|errno| Error::plain(errno, "map a page"))?;
        Ok(Self { endpoint: endpoint.into(), identities, offsets, address, peer })
    }

    /// This end's node and port.
    pub fn address(&self) -> PortAddress {
        self.address
    }

    /// The other end's node and port.
    pub fn peer(&self) -> PortAddress {
        self.peer
    }

    /// Blocks until all of `bytes` are queued. The count is short only if a signal came, or the
    /// peer went, after some were. No other thread's bytes come between up to 4 MiB of them.
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        self.endpoint.send(bytes, Patience::Block).map_err(|errno| self.failed(errno, "send to"))
    }

    /// Queues as many of `bytes` as there is room for, which may be none.
    pub fn try_send(&self, bytes: &[u8]) -> Result<usize> {
        self.endpoint.send(bytes, Patience::Try).map_err(|errno| self.failed(errno, "send to"))
    }

    /// Blocks until `room` is full. The count is short only if a signal came, or the peer went,
    /// after some bytes had. The end of the stream is [an error](Error::is_disconnected), never 0.
    pub fn recv(&self, room: &mut [u8]) -> Result<usize> {
        self.endpoint
            .recv(room, Patience::Block)
            .map_err(|errno| self.failed(errno, "receive from"))
    }

    /// Takes the bytes that wait, which may be none.
    pub fn try_recv(&self, room: &mut [u8]) -> Result<usize> {
        self.endpoint.recv(room, Patience::Try).map_err(|errno| self.failed(errno, "receive from"))
    }

    /// Sends all of `bytes`, going on after signals.
    pub fn send_all(&self, bytes: &[u8]) -> Result<()> {
        repeat_until(bytes.len(), |done| self.send(&bytes[done..]))
    }

    /// Fills `room`, going on after signals.
    pub fn recv_exact(&self, room: &mut [u8]) -> Result<()> {
        repeat_until(room.len(), |done| self.recv(&mut room[done..]))
    }

    /// Waits up to `timeout` for any of `wanted`. A hang-up is always reported, though a driver
    /// ends the wait for it only if something is wanted.
    pub fn poll(&self, wanted: Ready, timeout: Option<Duration>) -> Result<Ready> {
        self.endpoint.poll(wanted, timeout).map_err(|errno| self.failed(errno, "poll"))
    }

    pub(crate) fn failed(&self, errno: Errno, verb: &str) -> Error {
        Error::plain(errno, format_args!("{verb} {}", self.peer))
    }
}

fn repeat_until(len: usize, mut step: impl FnMut(usize) -> Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Err(error) if error.is(Errno::INTR) => {}
            moved => done += moved?,
        }
    }
    Ok(())
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.endpoint.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.address, self.peer)
    }
}
