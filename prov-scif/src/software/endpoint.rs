//! One end of a connection.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Result;
use rustix::param::page_size;
use selvedge_core::Memory;
use selvedge_core::provider::{Mapping, Origin, Span};

use super::late::{Direction, Job, Route};
use super::lent::PeerFile;
use super::space::Space;
use crate::backend::{Connected, Hold, Near, Patience, Store};
use crate::descriptor::Descriptor;
use crate::error::errno_of;
use crate::{Initiator, Protection, Ready, Transfer, word};

pub(super) struct Endpoint {
    pub socket: Descriptor,
    pub ours: Space,
    pub theirs: Space,
    pub peer_file: Mutex<Option<PeerFile>>,
    lands_late: bool,
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) fn write_all(file: &impl AsFd, offset: u64, bytes: Span<'_>) -> Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let written = bytes.skip(done).write_at(file, offset + done as u64);
        done += written.map_err(|error| errno_of(&error))?;
    }
    Ok(())
}

fn range(start: u64, len: usize) -> Range<u64> {
    start..start + len as u64
}

/// A transfer as two, parted where its destination's last cache line starts, and that place.
fn split_off_last_line<'a>(near: &Near<'a>, far: u64) -> Option<(Near<'a>, usize, Near<'a>)> {
    const LINE: u64 = 64;
    let place = |to: u64, len: usize| {
        let in_last_line = (to.wrapping_add(len as u64).wrapping_sub(1) % LINE) as usize + 1;
        len.checked_sub(in_last_line).filter(|at| *at > 0)
    };
    match *near {
        Near::ReadToWindow { offset, len } => place(offset, len).map(|at| {
            (
                Near::ReadToWindow { offset, len: at },
                at,
                Near::ReadToWindow { offset: offset + at as u64, len: len - at },
            )
        }),
        Near::WriteFromWindow { offset, len } => place(far, len).map(|at| {
            (
                Near::WriteFromWindow { offset, len: at },
                at,
                Near::WriteFromWindow { offset: offset + at as u64, len: len - at },
            )
        }),
        Near::WriteFromMemory(bytes) => place(far, bytes.len()).map(|at| {
            (Near::WriteFromMemory(bytes.take(at)), at, Near::WriteFromMemory(bytes.skip(at)))
        }),
        // Nobody else can look at it meanwhile.
        Near::ReadToMemory(_) => None,
    }
}

/// Runs `body` while the windows of `range` are held.
fn holding(
    space: &Space,
    range: Range<u64>,
    needs: Protection,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    space.hold(range.clone(), needs)?;
    let outcome = body();
    space.release(range);
    outcome
}

/// Stores through a mapping, since a write to the file could be seen in parts.
fn store(space: &Space, Store { offset, value }: Store) -> Result<()> {
    holding(space, range(offset, size_of::<u64>()), Protection::WRITE, || {
        let within = offset as usize % page_size();
        let page = space.map(offset - within as u64, page_size(), true)?;
        Memory::over(page, page_size())
            .and_then(|page| word::store(&page, within, value))
            .map_err(|error| errno_of(&error))
    })
}

impl Endpoint {
    pub fn new(socket: Descriptor, ours: Space, theirs: Space, lands_late: bool) -> Self {
        Self { socket, ours, theirs, peer_file: Mutex::default(), lands_late }
    }

    fn route(&self, initiator: Initiator) -> Route<'_> {
        match initiator {
            Initiator::This => Route { near: &self.ours, far: &self.theirs },
            Initiator::Peer => Route { near: &self.theirs, far: &self.ours },
        }
    }

    fn between_windows(&self, job: Job, is_late: bool) -> Result<()> {
        let (near_needs, far_needs) = match job.direction {
            Direction::Read => (Protection::WRITE, Protection::READ),
            Direction::Write => (Protection::READ, Protection::WRITE),
        };
        let (near, route) = (job.near..job.near + job.len, self.route(Initiator::This));
        self.ours.hold(near.clone(), near_needs)?;
        self.theirs
            .hold(job.far..job.far + job.len, far_needs)
            .inspect_err(|_| self.ours.release(near))?;
        if is_late { route.defer(job, None) } else { route.land(job) }
    }
}

impl Connected for Endpoint {
    fn send(&self, bytes: &[u8], patience: Patience) -> Result<usize> {
        self.send_bytes(bytes, patience)
    }

    fn recv(&self, room: &mut [u8], patience: Patience) -> Result<usize> {
        self.recv_bytes(room, patience)
    }

    fn poll(&self, wanted: Ready, timeout: Option<Duration>) -> Result<Ready> {
        self.poll_stream(wanted, timeout)
    }

    fn register(&self, len: usize, at: u64, rights: Protection) -> Result<Mapping> {
        self.check_connected()?;
        self.ours.register(len, at, rights)
    }

    fn unregister(&self, offset: u64, _len: usize) -> Result<()> {
        self.ours.unregister(offset)?;
        self.check_connected()
    }

    fn lend(&self, memory: &Memory, at: u64, rights: Protection) -> Result<()> {
        self.check_connected()?;
        self.lend_pages(memory, at, rights)
    }

    fn recall(&self, offset: u64, _len: usize) -> bool {
        self.recall_pages(offset)
    }

    fn transfer(&self, near: Near<'_>, far: u64, how: Transfer) -> Result<()> {
        self.check_connected()?;
        if let Some(window) = self.theirs.window_at(far)
            && let Some(backing) = window.backing
        {
            return self.reach_lent(&window, backing, near, far);
        }
        if how.contains(Transfer::ORDERED)
            && let Some((head, at, last_line)) = split_off_last_line(&near, far)
        {
            self.transfer(head, far, Transfer::SYNC)?;
            fence(SeqCst);
            return self.transfer(last_line, far + at as u64, Transfer::SYNC);
        }
        let is_late = self.lands_late && Transfer::USE_CACHE.contains(how);
        let job = |direction, near, len: usize| Job { direction, near, far, len: len as u64 };
        match near {
            Near::ReadToWindow { offset, len } => {
                self.between_windows(job(Direction::Read, offset, len), is_late)
            }
            Near::WriteFromWindow { offset, len } => {
                self.between_windows(job(Direction::Write, offset, len), is_late)
            }
            Near::ReadToMemory(room) => {
                let far_range = range(far, room.len());
                holding(&self.theirs, far_range, Protection::READ, || {
                    room.fill_from(&self.theirs, far)
                })
            }
            Near::WriteFromMemory(bytes) if is_late => {
                self.theirs.hold(range(far, bytes.len()), Protection::WRITE)?;
                let job = job(Direction::Write, u64::MAX, bytes.len());
                self.route(Initiator::This).defer(job, Some(bytes))
            }
            Near::WriteFromMemory(bytes) => {
                let far_range = range(far, bytes.len());
                holding(&self.theirs, far_range, Protection::WRITE, || {
                    write_all(&self.theirs, far, bytes)
                })
            }
        }
    }

    fn mark(&self, initiator: Initiator) -> Result<i32> {
        self.check_connected().map(|()| initiator as i32)
    }

    fn wait(&self, mark: i32) -> Result<()> {
        self.check_connected()?;
        let is_own = mark == Initiator::This as i32;
        self.route(if is_own { Initiator::This } else { Initiator::Peer }).land_late()
    }

    fn signal(&self, after: Initiator, local: Option<Store>, remote: Option<Store>) -> Result<()> {
        self.wait(after as i32)?;
        let mut stores = [(&self.ours, local), (&self.theirs, remote)];
        if after == Initiator::Peer {
            stores.reverse();
        }
        stores
            .into_iter()
            .try_for_each(|(space, word)| word.map_or(Ok(()), |word| store(space, word)))
    }

    fn map(
        self: Arc<Self>,
        offset: u64,
        len: usize,
        rights: Protection,
    ) -> Result<(Mapping, Hold)> {
        self.check_connected()?;
        self.theirs.hold(range(offset, len), rights)?;
        let hold = Mapped { endpoint: self, range: range(offset, len), origin: Origin::current() };
        let pages = hold.endpoint.theirs.map(offset, len, rights.contains(Protection::WRITE))?;
        Ok((pages, Box::new(hold)))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.ours.ledger.is_mapped() {
            return;
        }
        // A driver's close waits for its DMA too, and has nobody to tell of a failure.
        let _ = self.route(Initiator::This).land_late();
    }
}

/// A mapping's hold on the peer's windows, and on the connection.
struct Mapped {
    endpoint: Arc<Endpoint>,
    range: Range<u64>,
    origin: Origin,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            self.endpoint.theirs.release(self.range.clone());
        }
    }
}
