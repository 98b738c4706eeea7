//! Addresses, and the sockets that peers meet on.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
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
    let name = format!("{}-{:012x}", std::process::id(), random_u64()? >> 16);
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
        let door = Self { socket, file: path.map(Path::to_owned) };
        net::listen(&door.socket, i32::MAX).os(format_args!("listen on {address}"))?;
        Ok(door)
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
