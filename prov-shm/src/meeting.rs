//! Addresses, and the sockets that peers meet on.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use selvedge_core::provider::{OsContext, Uninherited, random_u64};
use selvedge_core::{Address, Error, Result};

use crate::NAME;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn path_of(address: &Address) -> Option<&Path> {
    Some(Path::new(address.location())).filter(|path| path.is_absolute())
}

pub(crate) fn socket_address(address: &Address) -> Result<SocketAddrUnix> {
    let bad = |reason| Error::bad_address(address.as_str(), reason);
    if address.scheme() != NAME {
        return Err(bad("this domain takes only shm:// addresses"));
    }
    let socket_address = match path_of(address) {
        Some(path) => SocketAddrUnix::new(path),
        None => {
            SocketAddrUnix::new_abstract_name(format!("selvedge/{}", address.location()).as_bytes())
        }
    };
    socket_address.map_err(|_| bad("a name holds at most 98 bytes, and a path 108"))
}

pub(crate) fn fresh_address(folder: Option<&Path>) -> Result<Address> {
    let name = format!("{:012x}", random_u64()? >> 16);
    match folder {
        Some(folder) => Address::new(
            NAME,
            path::absolute(folder.join(name)).os("find the socket folder")?.display(),
        ),
        None => Address::new(NAME, name),
    }
}

pub(crate) fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).os("make a socket")
}

fn new_sign() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None).os("make a socket")
}

/// Whether the address [shows](Door::show_full) that it is full.
pub(crate) fn is_full(address: &Address) -> bool {
    match path_of(address) {
        Some(path) => {
            fs::metadata(path).is_ok_and(|found| found.permissions().mode() & libc::S_ISVTX != 0)
        }
        None => socket_address(address)
            .is_ok_and(|place| new_sign().is_ok_and(|sign| net::connect(sign, &place).is_ok())),
    }
}

/// Removes a socket file that a killed process left. Returns whether there was one.
fn remove_stale(path: &Path, place: &SocketAddrUnix) -> Result<bool> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    if !is_socket {
        return Err(Error::invalid(format!("{} exists and is not a socket", path.display())));
    }
    Ok(net::connect(new_socket()?, place) == Err(Errno::CONNREFUSED)
        && fs::remove_file(path).is_ok())
}

/// A listening socket.
pub(crate) struct Door {
    /// A forked child's copy would keep the address after this process is killed.
    pub socket: Uninherited<OwnedFd>,
    file: Option<PathBuf>,
    place: SocketAddrUnix,
    is_full: bool,
    sign: Option<Uninherited<OwnedFd>>,
}

impl Door {
    pub fn open(address: &Address) -> Result<Self> {
        let socket = Uninherited::new(new_socket()?);
        let (place, path) = (socket_address(address)?, path_of(address));
        let mut bound = net::bind(&socket, &place);
        if let (Err(Errno::ADDRINUSE), Some(path)) = (bound, path)
            && remove_stale(path, &place)?
        {
            bound = net::bind(&socket, &place);
        }
        if bound == Err(Errno::ADDRINUSE) {
            return Err(Error::AddressInUse(address.clone()));
        }
        bound.os(format_args!("bind {address}"))?;
        let door =
            Self { socket, file: path.map(Path::to_owned), place, is_full: false, sign: None };
        net::listen(&door.socket, i32::MAX).os(format_args!("listen on {address}"))?;
        Ok(door)
    }

    /// Tells dialers to wait for credit. They send before this side has heard of them, so the sign must be on the
    /// address itself: a socket file's sticky bit, or a datagram socket beside an abstract name.
    pub fn show_full(&mut self, is_full: bool) -> Result<()> {
        if is_full == self.is_full {
            return Ok(());
        }
        self.sign = None;
        if let Some(file) = &self.file {
            let mode = fs::metadata(file).os("look at the socket file")?.permissions().mode()
                & !libc::S_ISVTX;
            let mode =
                fs::Permissions::from_mode(if is_full { mode | libc::S_ISVTX } else { mode });
            fs::set_permissions(file, mode).os("mark the socket file")?;
        } else if is_full {
            let sign = Uninherited::new(new_sign()?);
            net::bind(&sign, &self.place).os("mark the address")?;
            self.sign = Some(sign);
        }
        self.is_full = is_full;
        Ok(())
    }

    pub fn accept(&self) -> rustix::io::Result<OwnedFd> {
        net::accept_with(&self.socket, FLAGS)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being spawned holds a copy.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        while self.accept().is_ok() {}
        if let Some(file) = &self.file {
            let _ = fs::remove_file(file);
        }
    }
}
