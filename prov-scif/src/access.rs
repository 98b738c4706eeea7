//! Checks an access through windows, and explains its failure.

use crate::{Connection, Error, Protection, Result};
use crate::{LocalOffset, RemoteOffset};
use rustix::io::Errno;
use std::fmt;

/// An access through windows, with what it takes to check it and to explain its failure.
pub(crate) struct Access<'a> {
    pub verb: &'static str,
    pub len: usize,
    /// Each side that it touches, with the protection that it needs there.
    pub local: Option<(LocalOffset<'a>, Protection)>,
    pub remote: Option<(RemoteOffset, Protection)>,
}

impl fmt::Display for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} bytes", self.verb, self.len)
    }
}

impl Access<'_> {
    /// Calls `body` with the raw local and remote offsets, if they belong to `connection`.
    pub fn run<T>(
        &self,
        connection: &Connection,
        body: impl FnOnce(u64, u64) -> Result<T, Errno>,
    ) -> Result<T> {
        let Connection { endpoint, identities, .. } = connection;
        let foreign = |reason| Err(Error::new(Errno::XDEV, self, reason));
        let local = self.local.map(|(at, _)| at.window.token().at(at.within));
        if self.local.is_some_and(|(at, _)| at.window.token().owner != identities.own) {
            return foreign("the local window belongs to another connection");
        }
        match self.remote.and_then(|(at, _)| at.token).map(|token| token.owner) {
            Some(owner) if owner == identities.own => {
                return foreign("the token is of this side's own window, not the peer's");
            }
            Some(owner)
                if !identities.is_peer(&**endpoint, owner).map_err(|e| self.explain(e))? =>
            {
                return foreign("the token belongs to another connection");
            }
            _ => {}
        }
        let places = [local, self.remote.map(|(at, _)| at)];
        if places.iter().flatten().any(|at| at.touches_padding(self.len)) {
            return Err(self.explain(Errno::NXIO));
        }
        let [local, remote] = places.map(|at| at.map_or(0, |at| at.offset));
        // The drivers add these up as signed numbers.
        if local.max(remote).saturating_add(self.len as u64) > i64::MAX as u64 {
            return Err(self.explain(Errno::NXIO));
        }
        let witness = self.remote.filter(|_| self.len > 0).and_then(|(at, _)| at.token?.witness);
        witness
            .map_or(Ok(()), |witness| witness.check(&**endpoint))
            .and_then(|()| body(local, remote))
            .map_err(|errno| self.explain(errno))
    }

    fn explain(&self, errno: Errno) -> Error {
        let local = self.local.map(|(at, needs)| ("local", at.window.token().at(at.within), needs));
        let remote = self.remote.map(|(at, needs)| ("peer's", at, needs));
        let by_token = local.into_iter().chain(remote).find_map(|(side, at, needs)| {
            let (token, len) = (at.token?, self.len);
            let (within, size) = (at.offset - token.offset, token.len);
            match errno {
                Errno::NXIO if within.saturating_add(len as u64) > size => Some(format!(
                    "{len} bytes at {within} run past the end of the {side} window of {size} bytes"
                )),
                Errno::PERM if !token.protection.contains(needs) => {
                    Some(format!("the {side} window was registered without {needs}"))
                }
                _ => None,
            }
        });
        let reason = match (by_token, errno, self.remote) {
            (Some(reason), ..) => reason,
            (_, Errno::NXIO, Some((RemoteOffset { token: Some(_), offset }, _))) => {
                format!("offset {offset:#x} lies in no window of the peer; it has unregistered it")
            }
            (_, Errno::NXIO, Some((RemoteOffset { offset, .. }, _))) => format!(
                "offset {offset:#x} lies in no window of the peer; offsets come from its register call"
            ),
            (_, Errno::PERM, Some((_, needs))) => {
                format!("a window in the range was registered without {needs}")
            }
            _ => return Error::plain(errno, self),
        };
        Error::new(errno, self, reason)
    }

    /// Refuses offsets that are not multiples of `unit`.
    pub fn check_alignment(&self, unit: usize) -> Result<()> {
        let (local, remote) = (self.local.map(|(at, _)| at.within as u64), self.remote);
        let mut offsets = local.into_iter().chain(remote.map(|(at, _)| at.offset));
        offsets.find(|offset| !offset.is_multiple_of(unit as u64)).map_or(Ok(()), |offset| {
            let reason = format!("offset {offset:#x} is not a multiple of {unit}");
            Err(Error::new(Errno::INVAL, self, reason))
        })
    }
}
