use std::{fmt, io};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed: the driver's error number, and what it means for this call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("could not {action}: {reason} (os error {})", self.errno())]
pub struct Error {
    errno: Errno,
    action: String,
    reason: String,
}

impl Error {
    pub(crate) fn new(errno: Errno, action: impl fmt::Display, reason: impl Into<String>) -> Self {
        Self { errno, action: action.to_string(), reason: reason.into() }
    }

    /// An error whose number means the same in every call.
    pub(crate) fn plain(errno: Errno, action: impl fmt::Display) -> Self {
        let reason = match errno {
            Errno::CONNRESET => "the connection is closed, or the peer's process ended".into(),
            Errno::NODEV => "the node is lost, or the driver's queue to it stayed full".into(),
            Errno::PROTO => "the peer has overwritten the connection's shared state".into(),
            Errno::INTR => "a signal interrupted the call".into(),
            Errno::MFILE | Errno::TOOMANYREFS => {
                format!("RLIMIT_NOFILE is {}; raise it with ulimit -n", limit(Resource::Nofile))
            }
            Errno::FBIG => "the software node needs RLIMIT_FSIZE (ulimit -f) unlimited".into(),
            other => other.kind().to_string(),
        };
        Self::new(errno, action, reason)
    }

    /// The error number, such as `libc::ENXIO`.
    pub fn errno(&self) -> i32 {
        self.errno.raw_os_error()
    }

    /// Whether the connection is over: the peer closed it, or its process ended.
    pub fn is_disconnected(&self) -> bool {
        self.errno == Errno::CONNRESET
    }

    pub(crate) fn is(&self, errno: Errno) -> bool {
        self.errno == errno
    }

    pub(crate) fn reason(&self) -> &str {
        &self.reason
    }
}

/// A resource's soft limit, for a message.
pub(crate) fn limit(resource: Resource) -> String {
    getrlimit(resource).current.map_or("unlimited".into(), |limit| limit.to_string())
}

/// The number nearest in meaning to a failure in the core's memory types.
pub(crate) fn errno_of(error: &selvedge_core::Error) -> Errno {
    match error {
        selvedge_core::Error::Os { errno, .. } => Errno::from_raw_os_error(*errno),
        _ => Errno::INVAL,
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.errno.kind(), error)
    }
}

impl From<Error> for selvedge_core::Error {
    fn from(error: Error) -> Self {
        let action = format!("{} ({})", error.action, error.reason);
        Self::os(action, error.errno())
    }
}
