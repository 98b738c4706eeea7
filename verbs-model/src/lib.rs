//! A software model of RDMA cards, which runs unchanged verbs programs with no device and no privilege.
//!
//! [`Model::run`] starts a program with this crate's shared library in place of libibverbs and librdmacm. The
//! library passes each call to a thread of the starting process, which plays the cards and the kernel. So a card
//! answers while its process is stopped, and a process's objects go when it dies.
//!
//! A [`Profile`] holds what one vendor's driver allows. The model refuses what that driver would, and is stricter
//! than a card in one way: a send that meets no receive fails at once. It has no speed, loss or asynchronous event.

#[path = "../../prov-verbs/src/sys/abi.rs"]
#[allow(dead_code, unexpected_cfgs, unsafe_code)]
mod abi;
mod call;
mod host;
mod library;
mod machine;
mod profile;

use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, ExitStatus};

pub use profile::Profile;

use crate::machine::Machine;

const LIBRARY: &str = "libselvedge_verbs_model.so";

/// A host with two cards of one make. The second's port has the smaller MTU, where the driver lets that differ.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Model {
    profile: &'static Profile,
    locked_memory: usize,
}

impl Model {
    /// With this variable, the kernel has no copy-on-fork for pinned pages, and `ibv_fork_init` makes the file that it names.
    pub const OLD_KERNEL: &str = "VERBS_MODEL_OLD_KERNEL";
    /// With this one, a queue pair gets no more inline bytes than it says, and is made anyway, as on HiSilicon's cards.
    pub const LOWERED_INLINE: &str = "VERBS_MODEL_LOWERED_INLINE";
    /// With no limit on locked memory.
    pub fn new(profile: &'static Profile) -> Self {
        Self { profile, locked_memory: usize::MAX }
    }

    /// Lets each process lock so many bytes, in queues and registered memory.
    pub fn locked_memory(self, locked_memory: usize) -> Self {
        Self { locked_memory, ..self }
    }

    /// Runs a program on the model. `build` is the folder in which Cargo has put this crate's shared library.
    pub fn run(self, command: &mut Command, build: &Path) -> io::Result<ExitStatus> {
        let (folder, library) = (tempfile::tempdir()?, build.join(LIBRARY).canonicalize()?);
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            symlink(&library, folder.path().join(name))?;
        }
        let socket = folder.path().join("machine");
        let (machine, listener) =
            (Machine::new(self.profile, self.locked_memory), call::listen(&socket)?);
        let (ended, running) = io::pipe()?;
        command.env(call::SOCKET, socket).env(call::PROFILE, self.profile.name);
        // Preloaded too, for the host's interfaces.
        command.env("LD_LIBRARY_PATH", folder.path()).env("LD_PRELOAD", library);
        std::thread::scope(|scope| {
            scope.spawn(move || machine.serve(&listener, &ended));
            let _running = running;
            command.status()
        })
    }

    /// The profile of the model that this process runs on, if it does.
    pub fn current() -> Option<&'static Profile> {
        Profile::named(&std::env::var(call::PROFILE).ok()?)
    }
}
