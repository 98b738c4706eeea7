//! The Unix sockets under shm and the software node, for tests that stand in for a peer.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, *};
use selvedge::Address;
use selvedge::scif::Port;

const MOST_FDS: usize = 8;

#[derive(Clone)]
pub struct Place(SocketType, SocketAddrUnix);

impl Place {
    fn named(kind: SocketType, name: String) -> Self {
        Self(kind, SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
    }

    pub fn of_shm(address: &Address) -> Self {
        match address.location() {
            path if path.starts_with('/') => {
                Self(SocketType::SEQPACKET, SocketAddrUnix::new(path).unwrap())
            }
            name => Self::named(SocketType::SEQPACKET, format!("selvedge/{name}")),
        }
    }

    pub fn of_software_node(user: u32, name: &str, Port(port): Port) -> Self {
        Self::named(SocketType::STREAM, format!("selvedge-scif/{user}/{name}/{port}"))
    }

    fn socket(&self, at: Option<&Self>) -> OwnedFd {
        let socket = socket_with(AddressFamily::UNIX, self.0, SocketFlags::CLOEXEC, None).unwrap();
        at.into_iter().for_each(|at| bind(&socket, &at.1).unwrap());
        socket
    }

    pub fn listen(&self) -> Door {
        let socket = self.socket(Some(self));
        listen(&socket, 8).unwrap();
        Door(socket)
    }

    pub fn dial(&self, from: Option<&Self>) -> Socket {
        let socket = self.socket(from);
        connect(&socket, &self.1).unwrap();
        Socket(socket)
    }
}

pub struct Door(OwnedFd);

impl Door {
    pub fn accept(&self) -> Socket {
        Socket(accept_with(&self.0, SocketFlags::CLOEXEC).unwrap())
    }
}

pub struct Socket(OwnedFd);

impl Socket {
    /// It may be lost, if the other side has hung up or does not read.
    pub fn send(&self, bytes: &[u8], fds: &[OwnedFd]) {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(&fds)));
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let _ = net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags);
    }

    /// What waits: `AGAIN` if nothing does, and `PIPE` at the end.
    pub fn receive(&self) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
        let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; 64]);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        match recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
            Err(Errno::CONNRESET) => self.receive(),
            Ok(RecvMsg { bytes: 0, .. }) => Err(Errno::PIPE),
            received => {
                let fds = control.drain().flat_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(fds) => fds.collect(),
                    _ => Vec::new(),
                });
                Ok((bytes[..received?.bytes].to_vec(), fds.collect()))
            }
        }
    }
}

/// The bytes of an shm note.
pub fn note(kind: u64, word: u64) -> Vec<u8> {
    [kind, word].map(u64::to_ne_bytes).concat()
}

/// The first note of an shm link, which comes with the channel.
pub fn channel_note() -> Vec<u8> {
    note(1, 5)
}
