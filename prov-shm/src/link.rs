//! One connection: its socket, its channel, and the handshake between them.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SocketAddrUnix};
use rustix::process::{Pid, PidfdFlags, geteuid, getpid, pidfd_open};
use selvedge_core::Error;
use selvedge_core::provider::{Credentials, EventFd, Mapping, OsContext};
use selvedge_engine::cause::{ABSENT, ENDED, cut_off, local, other_version};
use selvedge_engine::ring::{Channel, Side};
use selvedge_engine::{Cause, CauseKind, PortId};

use crate::bell::QuickBell;
use crate::chunks::PeerChunks;
use crate::note::{Note, VERSION};
use crate::regions::{PeerRegions, Seats};
use crate::{ALLOW_USERS, Shm};

pub(crate) enum Phase {
    /// The connector has yet to get through to the listener.
    Dialing {
        place: Box<SocketAddrUnix>,
        channel: Channel,
        memfd: OwnedFd,
    },
    /// The acceptor awaits the channel. The engine does not know the link yet.
    Arriving(PortId),
    Up,
}

/// Why a step did not finish.
pub(crate) enum Setback {
    /// The socket will say when to go on.
    Wait,
    /// A limit was hit that only time can lift.
    Retry(Error),
    Fatal(Cause),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error {
            Error::Os {
                errno: libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS,
                ..
            } => Self::Retry(error),
            other => Self::Fatal(local(other)),
        }
    }
}

/// Notes from one peer before the others get their turn.
const BURST: usize = 64;

pub(crate) struct Link {
    pub phase: Phase,
    /// Shared with the pool's chunks, which ring the peer when they are retired.
    pub socket: Arc<OwnedFd>,
    /// A forked child can keep the socket open, so death is also watched here.
    pub pidfd: Option<OwnedFd>,
    pub watching_pidfd: bool,
    /// Whether the peer was dead before a pidfd could be opened.
    pub exited: bool,
    /// Whether the peer runs as another user. It then gets no pool, address or eventfd.
    pub is_foreign: bool,
    /// The peer's pid, if that can be seen.
    pub pid: Option<Pid>,
    /// The same, while `process_vm_readv` and `process_vm_writev` are worth trying.
    pub readable_pid: Cell<Option<Pid>>,
    /// Whether the peer's port was past its cap on unmatched messages when this side dialed.
    pub found_full: bool,
    /// Whether this side has taken its offers back. It then makes no more.
    pub has_revoked: bool,
    pub quick_bell: Option<QuickBell>,
    pub rings_heard: u32,
    pub peer_chunks: PeerChunks,
    /// There once the channel is.
    pub seats: Option<Seats>,
    pub peer_regions: Option<PeerRegions>,
}

impl Link {
    pub fn new(socket: OwnedFd, phase: Phase) -> Self {
        Self {
            phase,
            socket: Arc::new(socket),
            pidfd: None,
            watching_pidfd: false,
            exited: false,
            is_foreign: false,
            pid: None,
            readable_pid: Cell::new(None),
            found_full: false,
            has_revoked: false,
            quick_bell: None,
            rings_heard: 0,
            peer_chunks: PeerChunks::default(),
            seats: None,
            peer_regions: None,
        }
    }

    /// Checks the peer's user and watches its process. Returns its pid, if that can be seen.
    fn identify_peer(&mut self, allowed: &[u32]) -> Result<Option<Pid>, Setback> {
        let peer = Credentials::of_peer(&self.socket).os("identify the peer")?;
        let (theirs, ours, pid) = (peer.user, geteuid().as_raw(), Pid::from_raw(peer.pid));
        self.is_foreign = theirs != ours;
        if self.is_foreign && !allowed.contains(&theirs) {
            if matches!(self.phase, Phase::Arriving(_)) {
                let _ = Note::Denied.send(&self.socket, None);
            }
            let text = format_args!(
                "it runs as user {theirs}, not as user {ours}; see {}",
                ALLOW_USERS.name
            );
            return Err(Setback::Fatal(Cause::new(CauseKind::Denied, text)));
        }
        if let (Some(pid), None) = (pid, &self.pidfd) {
            match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH | Errno::INVAL) => self.exited = true,
                // Sandboxes may forbid the call. The socket still shows most deaths.
                Err(Errno::NOSYS | Errno::PERM) => {}
                opened => self.pidfd = Some(opened.os("watch the peer's process")?),
            }
        }
        Ok(pid.filter(|_| !self.exited))
    }

    fn come_up(&mut self, pid: Option<Pid>, settings: &Shm) {
        if pid.is_none() {
            let _ = Note::WantPidfd.send(&self.socket, None);
        }
        self.pid = pid;
        self.readable_pid.set(pid.filter(|_| settings.cross_memory && !self.is_foreign));
    }

    /// Connects and hands the channel over. Frames may follow before the peer has accepted.
    pub fn dial(&mut self, settings: &Shm) -> Result<Channel, Setback> {
        let Phase::Dialing { place, .. } = &self.phase else { return Err(Setback::Wait) };
        match net::connect(&self.socket, &**place) {
            Err(Errno::ISCONN) => {}
            Err(Errno::CONNREFUSED | Errno::NOENT) => {
                return Err(Setback::Fatal(ABSENT));
            }
            connected => connected.os("connect")?,
        }
        let pid = self.identify_peer(&settings.allowed_users)?;
        if self.exited {
            return Err(Setback::Fatal(ENDED));
        }
        let Phase::Dialing { memfd, .. } = &self.phase else { return Err(Setback::Wait) };
        Note::Channel { version: VERSION }
            .send(&self.socket, Some(memfd.as_fd()))
            .os("pass it a channel")?;
        self.come_up(pid, settings);
        match std::mem::replace(&mut self.phase, Phase::Up) {
            Phase::Dialing { channel, .. } => Ok(channel),
            _ => Err(Setback::Wait),
        }
    }

    /// Takes the connector's channel.
    pub fn welcome(&mut self, settings: &Shm) -> Result<Channel, Setback> {
        let pid = self.identify_peer(&settings.allowed_users)?;
        // Peeking leaves the memfd queued if there is no fd for it now. Frames may be in it already.
        let memfd = match Note::receive(&self.socket, RecvFlags::PEEK) {
            Err(Errno::AGAIN) if !self.exited => return Err(Setback::Wait),
            Err(Errno::AGAIN) => return Err(Setback::Fatal(ENDED)),
            Ok((Note::Channel { version: VERSION }, Some(memfd))) => memfd,
            other => {
                let (note, _) = other.os("take a peer's channel")?;
                let _ = Note::Refused { version: VERSION }.send(&self.socket, None);
                return Err(Setback::Fatal(format!("its first note was {note:?}").into()));
            }
        };
        let (seats, channel) = Seats::with_channel(Mapping::attach(memfd, true)?, Side::Acceptor)?;
        net::recv(&self.socket, &mut [0; 1], RecvFlags::empty()).os("take a peer's channel")?;
        (self.phase, self.seats) = (Phase::Up, Some(seats));
        self.come_up(pid, settings);
        Ok(channel)
    }

    /// Acts on notes, and returns whether more may wait. The error says why the link is over.
    pub fn read_notes(&mut self, own_bell: &EventFd) -> Result<bool, Cause> {
        for _ in 0..BURST {
            match Note::receive(&self.socket, RecvFlags::empty()) {
                Err(Errno::AGAIN) => {
                    self.peer_chunks.unmap_retired();
                    return Ok(false);
                }
                Ok((Note::Bell, _)) => self.count_ring(own_bell),
                Ok((Note::QuickBell, Some(fd))) if !self.is_foreign => {
                    self.quick_bell = QuickBell::keep(fd)
                }
                Ok((Note::Chunk { id }, Some(memfd))) => self.peer_chunks.map(id, memfd),
                Ok((Note::Regions { offset }, Some(memfd))) if !self.is_foreign => {
                    self.peer_regions = PeerRegions::new(memfd, offset)
                }
                Err(Errno::MFILE) => {}
                Ok((Note::WantPidfd, _)) => {
                    let own = pidfd_open(getpid(), PidfdFlags::empty());
                    let _ =
                        own.and_then(|pidfd| Note::Pidfd.send(&self.socket, Some(pidfd.as_fd())));
                }
                Ok((Note::Pidfd, pidfd)) => self.pidfd = self.pidfd.take().or(pidfd),
                Ok((Note::Refused { version }, _)) => {
                    return Err(other_version("shm", version, VERSION));
                }
                Ok((Note::Denied, _)) => {
                    let text = format_args!(
                        "it does not admit user {}; see {}",
                        geteuid().as_raw(),
                        ALLOW_USERS.name
                    );
                    return Err(Cause::new(CauseKind::Denied, text));
                }
                Ok(_) | Err(Errno::PROTO) => {
                    return Err(cut_off("a malformed note"));
                }
                Err(_) => return Err(ENDED),
            }
        }
        Ok(true)
    }
}
