//! libfabric's error code for each of selvedge's errors.

use std::fmt;

use selvedge::{AccessFault, Error, Failure};

pub use crate::abi::Code;
use crate::settings::log;

pub type Result<T, E = Code> = std::result::Result<T, E>;

impl Code {
    pub fn of(error: &Error) -> Self {
        match error {
            Error::WouldBlock(_) => Self::EAGAIN,
            Error::Truncated { .. } => Self::ETRUNC,
            Error::Cancelled | Error::FenceBroken => Self::ECANCELED,
            Error::PeerGone { .. } | Error::Undelivered { .. } => Self::EHOSTUNREACH,
            Error::Access(AccessFault::Key) => Self::ENOKEY,
            Error::Access(_) => Self::EACCES,
            Error::Closed | Error::Forked => Self::EOPBADSTATE,
            Error::NotConnected => Self::ENOTCONN,
            Error::TooLarge { .. } => Self::EMSGSIZE,
            Error::PoolExhausted { .. } => Self::ENOMEM,
            Error::UnknownPeer(_) | Error::BadAddress { .. } | Error::Invalid(_) => Self::EINVAL,
            Error::AddressInUse(_) => Self::EADDRINUSE,
            Error::KeyInUse(_) => Self::ENOKEY,
            Error::NoProvider(_) => Self::ENODATA,
            Error::Unsupported(_) => Self::EOPNOTSUPP,
            Error::TimedOut(_) => Self::ETIMEDOUT,
            Error::Os { errno, .. } => Self(*errno),
            _ => Self::EOTHER,
        }
    }

    /// This code, with its reason logged.
    #[cold]
    pub fn because(self, reason: impl fmt::Display) -> Self {
        log(reason);
        self
    }
}

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        if error.is_would_block() { Self::EAGAIN } else { Self::of(&error).because(error) }
    }
}

impl From<Failure> for Code {
    fn from(refused: Failure) -> Self {
        refused.error.into()
    }
}

/// Fails with `code` unless `holds`.
#[inline]
pub fn require(holds: bool, code: Code, reason: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(code.because(reason)) }
}
