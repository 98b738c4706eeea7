//! Which system calls a container's seccomp rules refuse. Each is tried in a process of its own.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::{env, io};

use anyhow::Result;

use super::{Finding, Verdict};

struct Call {
    name: &'static str,
    number: c_long,
    /// What follows if it is refused with an error.
    verdict: Verdict,
    effect: &'static str,
    /// Keeps the library from making it.
    setting: Option<&'static str>,
}

const NO_CROSS_MEMORY: Option<&str> = Some("SELVEDGE_SHM_CROSS_MEMORY=0");
const CALLS: [Call; 6] = [
    Call {
        name: "memfd_create",
        number: libc::SYS_memfd_create,
        verdict: Verdict::Mend,
        effect: "shm can't work",
        setting: None,
    },
    Call {
        name: "pidfd_open",
        number: libc::SYS_pidfd_open,
        verdict: Verdict::Note,
        effect: "a peer's forked child can hide its death on shm",
        setting: None,
    },
    Call {
        name: "membarrier",
        number: libc::SYS_membarrier,
        verdict: Verdict::Note,
        effect: "each post pays for a lock",
        setting: None,
    },
    Call {
        name: "process_vm_readv",
        number: libc::SYS_process_vm_readv,
        verdict: Verdict::Note,
        effect: "large heap messages on shm are copied twice",
        setting: NO_CROSS_MEMORY,
    },
    Call {
        name: "process_vm_writev",
        number: libc::SYS_process_vm_writev,
        verdict: Verdict::Note,
        effect: "writes to a peer's heap need its progress",
        setting: NO_CROSS_MEMORY,
    },
    Call {
        name: "io_setup",
        number: libc::SYS_io_setup,
        verdict: Verdict::Note,
        effect: "polling makes a system call every few milliseconds",
        setting: Some("SELVEDGE_SHM_AIO=0"),
    },
];

/// Exits with 0 if the kernel looked at the call's arguments.
pub fn probe(name: &str) -> ! {
    let is_refused = |call: &Call| {
        // SAFETY: with only zeroes, each of these does nothing, or fails.
        let has_failed =
            unsafe { libc::syscall(call.number, 0usize, 0usize, 0usize, 0usize, 0usize, 0usize) }
                < 0;
        has_failed
            && !matches!(
                io::Error::last_os_error().raw_os_error(),
                Some(libc::EINVAL | libc::EFAULT | libc::ESRCH)
            )
    };
    process::exit(CALLS.iter().find(|call| call.name == name).is_none_or(is_refused).into())
}

fn is_set(setting: &str) -> bool {
    setting
        .split_once('=')
        .is_some_and(|(name, value)| env::var(name).is_ok_and(|found| found.trim() == value))
}

/// With whether opening a domain could kill this process.
pub fn findings() -> Result<(Vec<Finding>, bool)> {
    let (mut findings, mut is_deadly) = (Vec::new(), false);
    for Call { name, verdict, effect, setting, .. } in
        CALLS.iter().filter(|call| !call.setting.is_some_and(is_set))
    {
        let status =
            Command::new(env::current_exe()?).args(["doctor", "--probe", name]).status()?;
        let allow = format!("Allow {name} in the container's seccomp profile");
        if status.signal().is_some() {
            is_deadly = true;
            let other_way =
                setting.map(|setting| format!(", or set {setting}")).unwrap_or_default();
            findings.push(
                Finding::new(Verdict::Mend, "system calls", format!("{name} kills the process"))
                    .remedy(format!("{allow}{other_way}.")),
            );
        } else if !status.success() {
            findings.push(
                Finding::new(*verdict, "system calls", format!("{name} is refused, so {effect}"))
                    .remedy(format!("{allow}.")),
            );
        }
    }
    if findings.is_empty() {
        findings.push(Finding::new(
            Verdict::Ok,
            "system calls",
            "none that the library uses is refused",
        ));
    }
    Ok((findings, is_deadly))
}
