//! The back end on a real driver.

mod abi;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use selvedge_core::Memory;
use selvedge_core::provider::Mapping;

use self::abi::File;
use crate::backend::{Connected, Hold, Near, Patience, Store, Unconnected, poll};
use crate::descriptor::{Descriptor, OnFork};
use crate::error::errno_of;
use crate::window::whole_pages;
use crate::{Error, Initiator, NodeId, Port, PortAddress, Protection, Ready, Transfer};

const PATHS: [&str; 2] = ["/dev/mic/scif", "/dev/scif"];
/// The drivers split a longer send or receive, and forget the count if a later piece fails.
const LONGEST_PIECE: usize = 4 << 20;

/// A family of SCIF drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Driver {
    /// MPSS 3, for Xeon Phi x100.
    Mpss3,
    /// MPSS 4, for x200, or mainline Linux up to 5.9. They share one interface.
    Mpss4,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    path: &'static str,
    pub driver: Driver,
    pub id: NodeId,
}

fn open(path: &str, on_fork: OnFork) -> Result<Descriptor> {
    Ok(Descriptor::new(fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?, on_fork))
}

impl Device {
    pub fn path() -> Option<&'static str> {
        PATHS.into_iter().find(|path| Path::new(path).exists())
    }

    pub fn open() -> crate::Result<Self> {
        let path = Self::path().ok_or_else(|| {
            let reason = format!("there is no {}; load the driver", PATHS.join(" or "));
            Error::new(Errno::NOENT, "open the SCIF device", reason)
        })?;
        let action = format_args!("open {path}");
        let fd = open(path, OnFork::Share).map_err(|errno| Error::plain(errno, action))?;
        let file = File::identify(fd);
        let (id, online) = file.node_ids().map_err(|errno| Error::plain(errno, action))?;
        if online.is_empty() {
            return Err(Error::new(Errno::NODEV, action, "no node is online; boot a card"));
        }
        Ok(Self { path, driver: file.driver, id })
    }

    fn file(self, on_fork: OnFork) -> Result<File> {
        Ok(File { fd: open(self.path, on_fork)?, driver: self.driver })
    }

    pub fn online(self) -> crate::Result<Vec<NodeId>> {
        let found = self.file(OnFork::Share).and_then(|file| file.node_ids());
        Ok(found.map_err(|errno| Error::plain(errno, "list the nodes"))?.1)
    }

    pub fn endpoint(self, on_fork: OnFork) -> Result<Box<dyn Unconnected>> {
        Ok(Box::new(Endpoint {
            file: self.file(on_fork)?,
            device: self,
            on_fork,
            has_asked: false,
        }))
    }
}

struct Endpoint {
    file: File,
    device: Device,
    on_fork: OnFork,
    has_asked: bool,
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Unconnected for Endpoint {
    fn bind(&self, port: Port) -> Result<Port> {
        self.file.bind(port)
    }

    fn listen(&self, backlog: u16) -> Result<()> {
        self.file.listen(backlog)
    }

    fn accept(&self, patience: Patience) -> Result<(Box<dyn Connected>, PortAddress)> {
        // Opened first, so that running out of fds can't strand a connection.
        let fresh = self.device.file(self.on_fork)?;
        let peer = self.file.accept(&fresh, patience)?;
        Ok((Box::new(fresh), peer))
    }

    fn start_connect(&mut self, to: PortAddress) -> Result<()> {
        fs::fcntl_setfl(&self.file, OFlags::NONBLOCK)?;
        self.has_asked = true;
        match self.file.connect(to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    fn poll_answer(&self, timeout: Option<Duration>) -> Result<bool> {
        Ok(!poll(self.as_fd(), PollFlags::OUT, timeout)?.is_empty())
    }

    fn connect(self: Box<Self>, to: PortAddress) -> Result<Box<dyn Connected>> {
        if self.has_asked {
            rustix::io::retry_on_intr(|| self.poll_answer(None))?;
        }
        self.file.connect(to)?;
        Ok(Box::new(self.file))
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl File {
    /// A call that meets the peer's death half way fails in many ways, which all mean that.
    fn blame_peer(&self, errno: Errno) -> Errno {
        let has_hung_up = || self.poll(Ready::empty(), Some(Duration::ZERO)) == Ok(Ready::HUNG_UP);
        if errno == Errno::NOTCONN || has_hung_up() { Errno::CONNRESET } else { errno }
    }
}

/// Moves `len` bytes until a piece comes short. It reports an error only if none have moved.
fn in_pieces(len: usize, mut step: impl FnMut(Range<usize>) -> Result<usize>) -> Result<usize> {
    let mut done = 0;
    while done < len {
        let end = len.min(done + LONGEST_PIECE);
        match step(done..end) {
            Err(_) if done > 0 => break,
            moved => done += moved?,
        }
        if done < end {
            break;
        }
    }
    Ok(done)
}

impl File {
    /// Mainline Linux moves a window that overlaps another.
    fn check_placed(&self, placed: Result<u64>, at: u64, len: usize) -> Result<()> {
        let offset = placed.map_err(|errno| self.blame_peer(errno))?;
        if offset != at {
            File::unregister(self, offset, len).map_err(|errno| self.blame_peer(errno))?;
            return Err(Errno::ADDRINUSE);
        }
        Ok(())
    }
}

impl Connected for File {
    fn send(&self, bytes: &[u8], patience: Patience) -> Result<usize> {
        in_pieces(bytes.len(), |piece| File::send(self, &bytes[piece], patience))
            .map_err(|errno| self.blame_peer(errno))
    }

    fn recv(&self, room: &mut [u8], patience: Patience) -> Result<usize> {
        in_pieces(room.len(), |piece| File::recv(self, &mut room[piece], patience))
            .map_err(|errno| self.blame_peer(errno))
    }

    fn poll(&self, wanted: Ready, timeout: Option<Duration>) -> Result<Ready> {
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, wanted.contains(Ready::RECV));
        events.set(PollFlags::OUT, wanted.contains(Ready::SEND));
        let (shown, mut ready) = (poll(self.as_fd(), events, timeout)?, Ready::empty());
        let has_hung_up = shown.intersects(PollFlags::HUP | PollFlags::ERR);
        ready.set(Ready::HUNG_UP, has_hung_up);
        ready.set(Ready::RECV, shown.contains(PollFlags::IN));
        // MPSS 4 goes on showing room after a hang-up.
        ready.set(Ready::SEND, shown.contains(PollFlags::OUT) && !has_hung_up);
        Ok(ready)
    }

    fn register(&self, len: usize, at: u64, rights: Protection) -> Result<Mapping> {
        let pages = Mapping::anonymous(len).map_err(|error| errno_of(&error))?;
        self.check_placed(File::register(self, &pages, at, rights), at, len).map(|()| pages)
    }

    fn lend(&self, memory: &Memory, at: u64, rights: Protection) -> Result<()> {
        let len = whole_pages(memory.len()).ok_or(Errno::INVAL)?;
        self.check_placed(File::lend(self, memory, at, rights), at, len)
    }

    /// The driver waits for the peer's transfers. It fails only once the connection is over, which has ended them too.
    fn recall(&self, offset: u64, len: usize) -> bool {
        let _ = retry_on_intr(|| File::unregister(self, offset, len));
        true
    }

    fn unregister(&self, offset: u64, len: usize) -> Result<()> {
        File::unregister(self, offset, len).map_err(|errno| self.blame_peer(errno))
    }

    fn transfer(&self, near: Near<'_>, remote: u64, how: Transfer) -> Result<()> {
        File::transfer(self, near, remote, how).map_err(|errno| self.blame_peer(errno))
    }

    fn mark(&self, initiator: Initiator) -> Result<i32> {
        File::mark(self, initiator).map_err(|errno| self.blame_peer(errno))
    }

    fn wait(&self, mark: i32) -> Result<()> {
        File::wait(self, mark).map_err(|errno| self.blame_peer(errno))
    }

    fn signal(&self, after: Initiator, local: Option<Store>, remote: Option<Store>) -> Result<()> {
        File::signal(self, after, local, remote).map_err(|errno| self.blame_peer(errno))
    }

    fn map(
        self: Arc<Self>,
        offset: u64,
        len: usize,
        rights: Protection,
    ) -> Result<(Mapping, Hold)> {
        let mapped = Mapping::of_range(&self, offset, len, rights.contains(Protection::WRITE));
        // The mapping itself holds the endpoint.
        Ok((mapped.map_err(|error| self.blame_peer(errno_of(&error)))?, Box::new(())))
    }
}
