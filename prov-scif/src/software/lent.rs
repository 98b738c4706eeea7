//! Windows over memory that exists already. Their pages stay in the owner's file, which the peer opens through `/proc`.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{self, Mode, OFlags, SealFlags};
use rustix::io::{Errno, Result};
use selvedge_core::Memory;
use selvedge_core::provider::Credentials;

use super::endpoint::{Endpoint, write_all};
use super::slot::{Backing, Entry};
use crate::Protection;
use crate::backend::Near;
use crate::descriptor::{Descriptor, OnFork};
use crate::window::whole_pages;

/// A driver's transfer can't stall, but a process can be stopped in the middle of one of these.
const PATIENCE: Duration = Duration::from_millis(100);

/// The file behind the peer's lent windows.
pub(super) struct PeerFile {
    inode: u64,
    file: Descriptor,
}

fn backing(file: BorrowedFd<'_>, offset: u64) -> Result<Backing> {
    Ok(Backing { fd: file.as_raw_fd(), inode: fs::fstat(file)?.st_ino, offset })
}

impl Endpoint {
    pub fn lend_pages(&self, memory: &Memory, at: u64, rights: Protection) -> Result<()> {
        let ((file, offset), len) =
            memory.shared_place().zip(whole_pages(memory.len())).ok_or(Errno::INVAL)?;
        self.ours.open(len, at, (rights, Some(backing(file, offset)?)), || Ok(()))
    }

    pub fn recall_pages(&self, offset: u64) -> bool {
        let Some(window) = self.ours.window_at(offset) else { return true };
        if window.retire() {
            self.ours.free(&window);
        }
        let start = Instant::now();
        while !window.is_freed() && self.check_connected().is_ok() {
            if start.elapsed() > PATIENCE {
                self.ours.ledger.registering.with(|| window.cut());
                return false;
            }
            thread::yield_now();
        }
        true
    }

    fn open_peer_file(&self, Backing { fd, inode, .. }: Backing) -> Result<PeerFile> {
        let peer = Credentials::of_peer(&self.socket).map_err(|_| Errno::SRCH)?;
        let path = format!("/proc/{}/fd/{fd}", peer.pid);
        // Opening anything else, such as a pipe, could have effects.
        if fs::stat(&path)?.st_ino != inode {
            return Err(Errno::NXIO);
        }
        let file = Descriptor::new(
            fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?,
            OnFork::Withhold,
        );
        let is_it = fs::fstat(&file)?.st_ino == inode
            && fs::fcntl_get_seals(&file)?.contains(SealFlags::GROW);
        if is_it { Ok(PeerFile { inode, file }) } else { Err(Errno::NXIO) }
    }

    /// Makes a transfer with a lent window of the peer. It has landed on return.
    pub fn reach_lent(
        &self,
        window: &Entry<'_>,
        backing: Backing,
        near: Near<'_>,
        far: u64,
    ) -> Result<()> {
        let (len, needs) = match &near {
            Near::ReadToMemory(room) => (room.len(), Protection::READ),
            Near::WriteFromMemory(bytes) => (bytes.len(), Protection::WRITE),
            _ => return Err(Errno::OPNOTSUPP),
        };
        if !window.protection.contains(needs) {
            return Err(Errno::PERM);
        }
        let mut known = self.peer_file.lock();
        let PeerFile { file, .. } = match known.take().filter(|file| file.inode == backing.inode) {
            Some(file) => known.insert(file),
            None => known.insert(self.open_peer_file(backing)?),
        };
        if far + len as u64 > window.range.end || !window.hold() {
            return Err(Errno::NXIO);
        }
        let offset = backing.offset.wrapping_add(far - window.range.start);
        let outcome = match near {
            _ if window.is_retired() => Err(Errno::NXIO),
            Near::ReadToMemory(room) => room.fill_from(&*file, offset),
            Near::WriteFromMemory(bytes) => write_all(&*file, offset, bytes),
            _ => Err(Errno::OPNOTSUPP),
        };
        let outcome = if window.is_cut() { Err(Errno::NXIO) } else { outcome };
        if window.release() {
            self.theirs.free(window);
        }
        outcome
    }
}
