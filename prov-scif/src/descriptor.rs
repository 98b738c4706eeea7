//! The fds behind endpoints, and whether a forked child gets them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use selvedge_core::provider::Uninherited;

/// What a forked child gets of an endpoint, and of those accepted on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnFork {
    Share,
    /// Nothing: a child's copy would hide this process's death, and keep its windows' memory.
    Withhold,
}

pub(crate) enum Descriptor {
    Shared(OwnedFd),
    Withheld(Uninherited<OwnedFd>),
}

impl Descriptor {
    pub fn new(fd: OwnedFd, on_fork: OnFork) -> Self {
        match on_fork {
            OnFork::Share => Self::Shared(fd),
            OnFork::Withhold => Self::Withheld(Uninherited::new(fd)),
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Shared(fd) => fd.as_fd(),
            Self::Withheld(fd) => fd.as_fd(),
        }
    }
}
