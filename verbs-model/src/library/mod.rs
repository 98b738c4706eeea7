//! The functions of libibverbs and librdmacm, as far as the provider calls them.
//!
//! Each one's safety requirements are those of its manual page. An object is a box whose first field is the C structure.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

mod cm;
mod interfaces;
mod verbs;

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::LazyLock;
use std::{env, process, ptr};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::call::{self, Answer, Call, Errno, Handle};
use crate::{Model, Profile};

fn profile() -> &'static Profile {
    static PROFILE: LazyLock<&Profile> =
        LazyLock::new(|| Model::current().expect("the model started this process"));
    &PROFILE
}

fn connect() -> Result<Socket, Errno> {
    let path = env::var_os(call::SOCKET).ok_or(libc::ENODEV)?;
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None);
    let connected =
        socket.and_then(|socket| socket.connect(&SockAddr::unix(path)?).map(|()| socket));
    connected.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO))
}

fn ask_on(socket: &Socket, call: Call) -> Answer {
    call::send(socket, call);
    // SAFETY: the machine answers each call.
    unsafe { call::receive(socket) }.unwrap_or(Err(libc::EIO))
}

/// Each thread has a connection for its calls, so a fork leaves no lock held.
fn ask(call: Call) -> Answer {
    thread_local!(static LINE: RefCell<Option<(u32, Socket)>> = const { RefCell::new(None) });
    let on_line = |line: &RefCell<Option<(u32, Socket)>>| {
        let (_, socket) = match line.take().filter(|(owner, _)| *owner == process::id()) {
            Some(known) => known,
            None => (0, connect()?),
        };
        let answer = ask_on(&socket, call);
        line.replace(Some((process::id(), socket)));
        answer
    };
    // A thread that is ending has lost it.
    LINE.try_with(on_line).unwrap_or_else(|_| ask_on(&connect()?, call))
}

/// An fd that the machine makes readable, with one byte for each event.
struct File {
    socket: Socket,
    handle: Handle,
}

impl File {
    fn open() -> Result<Self, Errno> {
        let socket = connect()?;
        Ok(Self { handle: ask_on(&socket, Call::OpenFile)?, socket })
    }

    fn take_byte(&self) -> Result<(), Errno> {
        // SAFETY: after its first answer, the machine sends only bytes.
        unsafe { call::receive::<u8>(&self.socket) }.map(drop).ok_or(libc::EAGAIN)
    }
}

fn set_errno(errno: Errno) {
    // SAFETY: it is this thread's.
    unsafe { *libc::__errno_location() = errno };
}

/// The result of a call that makes something.
fn boxed<T>(made: Result<T, Errno>) -> *mut T {
    made.map_err(set_errno).map_or(ptr::null_mut(), |made| Box::into_raw(Box::new(made)))
}

/// The result of a call that returns an error's number.
fn code<T>(result: Result<T, Errno>) -> c_int {
    result.err().unwrap_or(0)
}

/// The result of a call that returns -1.
fn status<T>(result: Result<T, Errno>) -> c_int {
    result.map_err(set_errno).map_or(-1, |_| 0)
}
