//! What goes over a link's socket: fds, and wake-ups. Frames never do.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use zerocopy::IntoBytes;

/// The version of these notes and of the layouts of a channel, a chunk and a table of regions.
/// `Channel` and `Refused` never change.
pub(crate) const VERSION: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// The connector's first note, with the channel's memfd.
    Channel { version: u64 },
    /// The acceptor has another version.
    Refused { version: u64 },
    /// The acceptor does not admit the connector's user.
    Denied,
    /// The channel has frames or space, or a chunk has been retired.
    Bell,
    /// Comes with a memfd of the sender's pool.
    Chunk { id: u64 },
    /// The sender can't see the receiver's pid.
    WantPidfd,
    /// Comes with the sender's pidfd.
    Pidfd,
    /// Comes with an eventfd that wakes the sender.
    QuickBell,
    /// Comes with the memfd that holds the sender's regions, and says where their table is.
    Regions { offset: u64 },
}

impl Note {
    pub fn send(self, socket: &OwnedFd, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let words = match self {
            Self::Channel { version } => [1, version],
            Self::Refused { version } => [2, version],
            Self::Bell => [3, 0],
            Self::Chunk { id } => [4, id],
            Self::WantPidfd => [5, 0],
            Self::Pidfd => [6, 0],
            Self::QuickBell => [7, 0],
            Self::Denied => [8, 0],
            Self::Regions { offset } => [9, offset],
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if fd.is_some() {
            control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
        }
        net::sendmsg(socket, &[IoSlice::new(words.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    /// The next note and its fd. `EAGAIN` if none waits, `EPIPE` at the end, `EPROTO` for garbage,
    /// and `EMFILE` if its fd could not be taken.
    pub fn receive(socket: &OwnedFd, flags: RecvFlags) -> Result<(Self, Option<OwnedFd>)> {
        let mut words = [0u64; 2];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let bytes = &mut [IoSliceMut::new(words.as_mut_bytes())];
        let received =
            match net::recvmsg(socket, bytes, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
                // Reported once, ahead of the notes that the peer sent before it closed.
                Err(Errno::CONNRESET) => return Self::receive(socket, flags),
                other => other?,
            };
        let first_two = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => Some((fds.next(), fds.next())),
            _ => None,
        });
        let (fd, second) = first_two.unwrap_or_default();
        let lost_fds = received.flags.contains(ReturnFlags::CTRUNC);
        let has_extra = second.is_some()
            || lost_fds && fd.is_some()
            || received.flags.contains(ReturnFlags::TRUNC);
        let note = match words {
            _ if received.bytes == 0 => return Err(Errno::PIPE),
            _ if has_extra || received.bytes != size_of_val(&words) => return Err(Errno::PROTO),
            _ if lost_fds => return Err(Errno::MFILE),
            [1, version] => Self::Channel { version },
            [2, version] => Self::Refused { version },
            [3, _] => Self::Bell,
            [4, id] => Self::Chunk { id },
            [5, _] => Self::WantPidfd,
            [6, _] => Self::Pidfd,
            [7, _] => Self::QuickBell,
            [8, _] => Self::Denied,
            [9, offset] => Self::Regions { offset },
            _ => return Err(Errno::PROTO),
        };
        Ok((note, fd))
    }
}
