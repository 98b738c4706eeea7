//! The kernel, and this process's limits.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Finding, Verdict};

/// Under these, a job of 64 peers fails, and one of 1,000.
const FEW_FDS: u64 = 256;
const ENOUGH_FDS: u64 = 4096;

pub fn findings() -> Vec<Finding> {
    let system = rustix::system::uname();
    let [release, machine] =
        [system.release(), system.machine()].map(|text| text.to_string_lossy());
    let version = Finding::new(
        Verdict::Ok,
        "version",
        format!("selvedge {} on Linux {release}, {machine}", env!("CARGO_PKG_VERSION")),
    );
    vec![version, fds(), ptrace()]
}

fn fds() -> Finding {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let finding = |verdict| {
        Finding::new(verdict, "fd limit", format!("{limit}, for about {} peers on shm", limit / 3))
    };
    let remedy = "Raise it with ulimit -n, or with LimitNOFILE in a systemd unit.";
    match limit {
        ..FEW_FDS => finding(Verdict::Mend).remedy(remedy),
        FEW_FDS..ENOUGH_FDS => finding(Verdict::Note).remedy(remedy),
        _ => finding(Verdict::Ok),
    }
}

fn ptrace() -> Finding {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .map_or(0, |text| text.trim().parse().unwrap_or(0));
    ptrace_under(
        scope,
        capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_PTRACE)),
    )
}

fn ptrace_under(scope: u8, is_privileged: bool) -> Finding {
    if scope == 0 || scope < 3 && is_privileged {
        return Finding::new(
            Verdict::Ok,
            "ptrace scope",
            format!("{scope}, so local peers can copy from the heap"),
        );
    }
    Finding::new(Verdict::Note, "ptrace scope", format!("{scope}, so large heap messages on shm are copied twice"))
        .remedy("Use Domain::alloc and Memory::new, which need no ptrace. Or run: sysctl kernel.yama.ptrace_scope=0")
}

#[test]
fn only_the_highest_scope_binds_the_privileged() {
    let is_ok = |is_privileged| {
        [0, 1, 2, 3].map(|scope| ptrace_under(scope, is_privileged).verdict == Verdict::Ok)
    };
    assert_eq!(
        [is_ok(false), is_ok(true)],
        [[true, false, false, false], [true, true, true, false]]
    );
}
