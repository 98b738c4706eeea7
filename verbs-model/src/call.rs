//! What the library asks of the machine. As with a system call, longer arguments and results are in the caller's memory.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::AtomicU64;

use socket2::{Domain, SockAddr, Socket, Type};

use crate::abi::AhAttr;
use crate::host::Card;

pub(crate) const SOCKET: &str = "SELVEDGE_VERBS_MODEL_SOCKET";
pub(crate) const PROFILE: &str = "SELVEDGE_VERBS_MODEL_PROFILE";

/// Names an object of the machine's. A file is a connection to it.
pub(crate) type Handle = usize;
/// An address in the caller's memory.
pub(crate) type Pointer = usize;
pub(crate) type Errno = i32;
pub(crate) type Answer = Result<usize, Errno>;

/// An address of the connection manager's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// `None` if no port has the address.
    pub card: Option<Card>,
    pub port: u16,
    /// For an address that is a GID: its partition, and the upper bits of its service id.
    pub native: Option<(u16, u64)>,
}

#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// Names the connection that it comes on. What is made for that file goes when it closes.
    OpenFile,
    Register {
        file: Handle,
        start: Pointer,
        len: usize,
        known_as: u64,
        access: u32,
    },
    Deregister(Handle),
    CreateQueue {
        file: Handle,
        entries: usize,
        ring: Pointer,
        slots: Pointer,
        channel: Handle,
    },
    Notify(Handle),
    DestroyQueue(Handle),
    CreatePair {
        file: Handle,
        card: Card,
        queue: Handle,
        attributes: Pointer,
    },
    ModifyPair {
        pair: Handle,
        attributes: Pointer,
        mask: i32,
    },
    PostSends {
        pair: Handle,
        first: Pointer,
    },
    PostReceives {
        pair: Handle,
        first: Pointer,
    },
    DestroyPair(Handle),
    CreateId {
        file: Handle,
        own: Pointer,
        space: u32,
    },
    Id(Handle, IdCall),
    /// A request's new id is put at `spare`.
    NextEvent {
        file: Handle,
        event: Pointer,
        spare: Pointer,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum IdCall {
    Bind(Place),
    Listen(i32),
    ResolveAddress { from: Place, to: Place },
    ResolveRoute,
    Connect(Pointer),
    Accept(Pointer),
    Reject { data: Pointer, len: u8 },
    Establish,
    PairAttributes(Pointer),
    Destroy,
}

/// The counts of a completion queue. The machine writes the first, as a card would.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Ring {
    pub produced: AtomicU64,
    pub consumed: AtomicU64,
}

/// What an `ibv_ah` points to.
pub(crate) type AddressHandle = AhAttr;

/// An `rdma_cm_event`, and what the library needs to finish it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Event {
    pub public: crate::abi::IdEvent,
    pub data: [u8; 256],
    pub listener: Pointer,
    pub handle: Handle,
    pub card: Card,
}

pub(crate) fn listen(path: &Path) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(i32::MAX).map(|()| socket)
}

fn uninterrupted(mut attempt: impl FnMut() -> isize) -> isize {
    loop {
        let result = attempt();
        if result >= 0 || io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            return result;
        }
    }
}

/// Sends a value as it lies in memory. Both ends are built from this crate.
pub(crate) fn send<T: Copy>(socket: &impl AsRawFd, value: T) {
    let (fd, flags): (RawFd, _) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    // SAFETY: the value is readable.
    uninterrupted(|| unsafe { libc::send(fd, (&raw const value).cast(), size_of::<T>(), flags) });
}

/// `None` at the connection's end, or if the socket does not block and has nothing.
///
/// # Safety
/// The other end sends only this type.
pub(crate) unsafe fn receive<T: Copy>(socket: &impl AsRawFd) -> Option<T> {
    let (fd, mut value) = (socket.as_raw_fd(), MaybeUninit::<T>::uninit());
    // SAFETY: the value has that room, and the caller vouches for what fills it.
    unsafe {
        let len = uninterrupted(|| libc::recv(fd, value.as_mut_ptr().cast(), size_of::<T>(), 0));
        (len == size_of::<T>() as isize).then(|| value.assume_init())
    }
}
