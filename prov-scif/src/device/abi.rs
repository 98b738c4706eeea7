//! The drivers' ioctls. MPSS 4 and mainline Linux share theirs; MPSS 3 differs in the size that a
//! request's number encodes, and in one layout.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use rustix::io::{Errno, Result, retry_on_intr};
use selvedge_core::Memory;
use selvedge_core::provider::Mapping;

use super::Driver;
use crate::backend::{Near, Patience, Store};
use crate::descriptor::Descriptor;
use crate::window::whole_pages;
use crate::{Initiator, NodeId, Port, PortAddress, Protection, Transfer};

#[derive(Clone, Copy)]
enum Request {
    Bind = 1,
    Listen,
    Connect,
    Accept,
    Adopt,
    Send,
    Recv,
    Register,
    Unregister,
    ReadFrom,
    WriteTo,
    VreadFrom,
    VwriteTo,
    NodeIds,
    FenceMark,
    FenceWait,
    FenceSignal,
    Version = 23,
}

impl Request {
    /// Its number, for an argument of `size` bytes.
    fn number(self, driver: Driver, size: usize) -> u32 {
        let (direction, size) = match self {
            Self::Version => (0, 0),
            Self::Listen => (1, 4),
            Self::FenceWait => (3, 4),
            Self::Bind => (3, 8),
            _ if driver == Driver::Mpss3 => (3, 8),
            _ => (3, size as u32),
        };
        direction << 30 | size << 16 | u32::from(b's') << 8 | self as u32
    }
}

const MAP_FIXED: i32 = 0x10;
const SIGNAL_LOCAL: i32 = 0x10;
const SIGNAL_REMOTE: i32 = 0x20;
const MOST_NODES: usize = 256;

fn fence_flag(initiator: Initiator) -> i32 {
    match initiator {
        Initiator::This => 1,
        Initiator::Peer => 2,
    }
}

#[repr(C)]
struct Connect {
    own: [u16; 2],
    to: [u16; 2],
}

#[repr(C)]
struct Accept {
    flags: i32,
    peer: [u16; 2],
    token: u64,
}

#[repr(C)]
struct Message {
    bytes: *const u8,
    len: i32,
    flags: i32,
    moved: i32,
}

#[repr(C)]
struct Register {
    memory: *mut u8,
    len: u64,
    wanted: u64,
    protection: i32,
    flags: i32,
    offset: u64,
}

#[repr(C)]
struct Unregister {
    offset: u64,
    len: u64,
}

#[repr(C)]
struct Copy {
    local: u64,
    len: u64,
    remote: u64,
    memory: *const u8,
    flags: i32,
}

#[repr(C)]
struct FenceMark {
    flags: i32,
    mark: *mut i32,
}

#[repr(C)]
struct FenceSignal {
    local: [u64; 2],
    remote: [u64; 2],
    flags: i32,
}

#[repr(C)]
struct Mpss3NodeIds {
    ids: *mut u16,
    count: i32,
    own: *mut u16,
}

#[repr(C)]
struct Mpss4NodeIds {
    ids: *mut u16,
    own: *mut u16,
    count: i32,
}

/// An open device file, which is one endpoint.
pub(super) struct File {
    pub fd: Descriptor,
    pub driver: Driver,
}

impl File {
    /// Only MPSS 3 knows the version request.
    pub fn identify(fd: Descriptor) -> Self {
        let file = Self { fd, driver: Driver::Mpss3 };
        let is_old = file.by_value(Request::Version, 0).is_ok();
        Self { driver: if is_old { Driver::Mpss3 } else { Driver::Mpss4 }, ..file }
    }

    /// # Safety
    /// `argument` is what the request takes, and its pointers are valid for what the request does.
    unsafe fn call<T>(&self, request: Request, argument: *mut T) -> Result<()> {
        let number = request.number(self.driver, size_of::<T>());
        // SAFETY: the caller's promise.
        if unsafe { libc::ioctl(self.as_fd().as_raw_fd(), number as _, argument) } < 0 {
            return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
        }
        Ok(())
    }

    fn by_value(&self, request: Request, value: i32) -> Result<()> {
        // SAFETY: these requests read their argument as a number.
        unsafe { self.call(request, ptr::without_provenance_mut::<i32>(value as usize)) }
    }

    pub fn bind(&self, port: Port) -> Result<Port> {
        let mut port = i32::from(port.0);
        // SAFETY: the request takes an `i32`.
        unsafe { self.call(Request::Bind, &raw mut port) }?;
        Ok(Port(port as u16))
    }

    pub fn listen(&self, backlog: u16) -> Result<()> {
        self.by_value(Request::Listen, backlog.into())
    }

    pub fn connect(&self, to: PortAddress) -> Result<()> {
        // SAFETY: the request's own argument, which holds no pointer.
        unsafe {
            self.call(Request::Connect, &mut Connect { own: [0; 2], to: [to.node.0, to.port.0] })
        }
    }

    /// Makes `fresh` the endpoint of the oldest request.
    pub fn accept(&self, fresh: &Self, patience: Patience) -> Result<PortAddress> {
        let flags = (patience == Patience::Block).into();
        let mut accept = Accept { flags, peer: [0; 2], token: 0 };
        // SAFETY: the requests' own arguments. The token is the driver's, and is checked by it.
        unsafe {
            self.call(Request::Accept, &raw mut accept)?;
            fresh.call(Request::Adopt, &raw mut accept.token)?;
        }
        Ok(PortAddress { node: NodeId(accept.peer[0]), port: Port(accept.peer[1]) })
    }

    pub fn send(&self, bytes: &[u8], patience: Patience) -> Result<usize> {
        // SAFETY: a send only reads the slice.
        unsafe { self.message(Request::Send, bytes, patience) }
    }

    pub fn recv(&self, room: &mut [u8], patience: Patience) -> Result<usize> {
        // SAFETY: the slice is exclusive.
        unsafe { self.message(Request::Recv, ptr::from_mut(room), patience) }
    }

    /// # Safety
    /// `bytes` is valid for what the request does.
    unsafe fn message(
        &self,
        request: Request,
        bytes: *const [u8],
        patience: Patience,
    ) -> Result<usize> {
        let (len, flags) =
            (bytes.len().try_into().unwrap_or(i32::MAX), patience == Patience::Block);
        let mut message = Message { bytes: bytes.cast(), len, flags: flags.into(), moved: 0 };
        // SAFETY: the caller's promise.
        unsafe { self.call(request, &raw mut message) }?;
        Ok(message.moved as usize)
    }

    pub fn register(&self, pages: &Mapping, at: u64, rights: Protection) -> Result<u64> {
        // SAFETY: a mapping is whole pages, and is never lent as a slice.
        unsafe { self.register_pages(pages.as_ptr(), pages.size(), at, rights) }
    }

    /// The same, for memory that local peers could map.
    pub fn lend(&self, memory: &Memory, at: u64, rights: Protection) -> Result<u64> {
        let len = memory.shared_place().and(whole_pages(memory.len())).ok_or(Errno::INVAL)?;
        // SAFETY: such memory owns whole pages, and is never lent as a slice.
        unsafe {
            self.register_pages(ptr::with_exposed_provenance_mut(memory.addr()), len, at, rights)
        }
    }

    /// # Safety
    /// The peer may reach every byte of these pages for as long as they stay mapped.
    unsafe fn register_pages(
        &self,
        start: *mut u8,
        len: usize,
        at: u64,
        rights: Protection,
    ) -> Result<u64> {
        let mut register = Register {
            memory: start,
            len: len as u64,
            wanted: at,
            protection: rights.bits().into(),
            flags: MAP_FIXED,
            offset: 0,
        };
        // SAFETY: the caller's promise. The driver holds the pages themselves,
        // so the peer can't reach whatever is mapped there later.
        unsafe { self.call(Request::Register, &raw mut register) }?;
        Ok(register.offset)
    }

    pub fn unregister(&self, offset: u64, len: usize) -> Result<()> {
        // SAFETY: the request's own argument, which holds no pointer.
        unsafe { self.call(Request::Unregister, &mut Unregister { offset, len: len as u64 }) }
    }

    pub fn transfer(&self, near: Near<'_>, remote: u64, mut how: Transfer) -> Result<()> {
        let fills_memory = matches!(near, Near::ReadToMemory(_));
        let (request, local, memory, len) = match near {
            Near::ReadToWindow { offset, len } => (Request::ReadFrom, offset, ptr::null(), len),
            Near::WriteFromWindow { offset, len } => (Request::WriteTo, offset, ptr::null(), len),
            Near::WriteFromMemory(bytes) => (Request::VwriteTo, 0, bytes.as_ptr(), bytes.len()),
            Near::ReadToMemory(room) => {
                how |= Transfer::SYNC;
                (Request::VreadFrom, 0, room.start().cast_const(), room.len())
            }
        };
        let mut copy = Copy { local, len: len as u64, remote, memory, flags: how.bits().into() };
        // SAFETY: the memory is borrowed for the call. A read into it is over on return, by `SYNC`
        // or by the fence below, and a write that goes on only reads pages that the driver has pinned.
        let outcome = unsafe { self.call(request, &raw mut copy) };
        if fills_memory && outcome.is_err() {
            // The drivers apply `SYNC` only to the last piece, so earlier ones may be in flight.
            // The fence fails once the connection is over, but its windows' end drains the DMA.
            let _ = retry_on_intr(|| self.wait(self.mark(Initiator::This)?));
        }
        outcome
    }

    pub fn mark(&self, initiator: Initiator) -> Result<i32> {
        let mut mark = 0;
        let mut argument = FenceMark { flags: fence_flag(initiator), mark: &raw mut mark };
        // SAFETY: the request's own argument, which points to an `i32`.
        unsafe { self.call(Request::FenceMark, &raw mut argument) }?;
        Ok(mark)
    }

    pub fn wait(&self, mark: i32) -> Result<()> {
        self.by_value(Request::FenceWait, mark)
    }

    pub fn signal(
        &self,
        after: Initiator,
        local: Option<Store>,
        remote: Option<Store>,
    ) -> Result<()> {
        // The peer's driver serves a fence on its transfers, and reads the flags from its own side.
        let (local_flag, remote_flag) = match after {
            Initiator::This => (SIGNAL_LOCAL, SIGNAL_REMOTE),
            Initiator::Peer => (SIGNAL_REMOTE, SIGNAL_LOCAL),
        };
        let flags =
            fence_flag(after) | local.map_or(0, |_| local_flag) | remote.map_or(0, |_| remote_flag);
        let [local, remote] =
            [local, remote].map(Option::unwrap_or_default).map(|store| [store.offset, store.value]);
        // SAFETY: the request's own argument, which holds no pointer.
        unsafe { self.call(Request::FenceSignal, &mut FenceSignal { local, remote, flags }) }
    }

    /// This node, and those that are online.
    pub fn node_ids(&self) -> Result<(NodeId, Vec<NodeId>)> {
        let (mut all, mut this) = ([0; MOST_NODES], 0);
        let (ids, own, count) = (all.as_mut_ptr(), &raw mut this, MOST_NODES as i32);
        let (mut old, mut new) =
            (Mpss3NodeIds { ids, count, own }, Mpss4NodeIds { ids, own, count });
        // SAFETY: each driver gets its own layout, and `ids` has room for `count` entries.
        let count = unsafe {
            match self.driver {
                Driver::Mpss3 => self.call(Request::NodeIds, &raw mut old).map(|()| old.count),
                Driver::Mpss4 => self.call(Request::NodeIds, &raw mut new).map(|()| new.count),
            }
        }?;
        Ok((NodeId(this), all.into_iter().take(count as usize).map(NodeId).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_numbers_are_the_drivers() {
        let requests = [
            (Request::Bind, size_of::<i32>(), 0xc0087301, 0xc0087301),
            (Request::Listen, size_of::<i32>(), 0x40047302, 0x40047302),
            (Request::Connect, size_of::<Connect>(), 0xc0087303, 0xc0087303),
            (Request::Accept, size_of::<Accept>(), 0xc0087304, 0xc0107304),
            (Request::Adopt, size_of::<u64>(), 0xc0087305, 0xc0087305),
            (Request::Send, size_of::<Message>(), 0xc0087306, 0xc0187306),
            (Request::Recv, size_of::<Message>(), 0xc0087307, 0xc0187307),
            (Request::Register, size_of::<Register>(), 0xc0087308, 0xc0287308),
            (Request::Unregister, size_of::<Unregister>(), 0xc0087309, 0xc0107309),
            (Request::ReadFrom, size_of::<Copy>(), 0xc008730a, 0xc028730a),
            (Request::WriteTo, size_of::<Copy>(), 0xc008730b, 0xc028730b),
            (Request::VreadFrom, size_of::<Copy>(), 0xc008730c, 0xc028730c),
            (Request::VwriteTo, size_of::<Copy>(), 0xc008730d, 0xc028730d),
            (Request::NodeIds, size_of::<Mpss4NodeIds>(), 0xc008730e, 0xc018730e),
            (Request::FenceMark, size_of::<FenceMark>(), 0xc008730f, 0xc010730f),
            (Request::FenceWait, size_of::<i32>(), 0xc0047310, 0xc0047310),
            (Request::FenceSignal, size_of::<FenceSignal>(), 0xc0087311, 0xc0287311),
            (Request::Version, size_of::<i32>(), 0x00007317, 0x00007317),
        ];
        for (request, size, old, new) in requests {
            let numbers = [Driver::Mpss3, Driver::Mpss4].map(|driver| request.number(driver, size));
            assert_eq!(numbers, [old, new], "request {}", request as u32);
        }
    }
}
