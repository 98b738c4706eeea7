//! `selvedge doctor`, on hosts that lack something.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use selvedge::{EndpointOptions, Hints};
use serde_json::Value;

/// The findings, after `restrict` has run in the command's process.
fn examine(
    args: &[&str],
    settings: &[(&str, &str)],
    restrict: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) -> Vec<Value> {
    let mut command = Command::new("timeout");
    command
        .args(["300", env!("CARGO_BIN_EXE_selvedge"), "doctor", "--json"])
        .args(args)
        .envs(settings.iter().copied());
    // SAFETY: each restriction only makes system calls.
    let output = unsafe { command.pre_exec(restrict) }.output().unwrap();
    let lines = String::from_utf8(output.stdout).unwrap();
    let findings =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        output.status.code(),
        Some(findings.iter().any(|finding| finding["verdict"] == "mend").into())
    );
    findings
}

/// The verdict and the remedy of the finding whose topic or detail starts so.
#[track_caller]
fn on<'a>(findings: &'a [Value], start: &str) -> (&'a str, &'a str) {
    let is_it = |finding: &&Value| {
        ["topic", "detail"].iter().any(|field| finding[field].as_str().unwrap().starts_with(start))
    };
    let found = findings.iter().find(is_it).unwrap_or_else(|| panic!("{findings:#?}"));
    (found["verdict"].as_str().unwrap(), found["remedy"].as_str().unwrap_or(""))
}

fn filter(call: libc::c_long, action: u32) -> impl FnMut() -> io::Result<()> {
    move || {
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let (load, equals) =
            (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_JEQ);
        let mut steps = [
            step(load, 0, 0),
            step(equals, call as u32, 1),
            step(libc::BPF_RET, action, 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        rustix::thread::set_no_new_privs(true)?;
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        // SAFETY: the program describes `steps`, which the kernel copies.
        let code = unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() },
            )
        };
        if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

#[test]
fn too_few_fds_must_be_mended() {
    let findings = examine(&[], &[], || {
        Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(100), maximum: Some(100) })?)
    });
    assert!(matches!(on(&findings, "fd limit"), ("mend", remedy) if remedy.contains("ulimit -n")));
    assert_eq!(on(&findings, "shm on"), ("ok", ""));
}

#[test]
fn a_refused_call_is_named_and_a_deadly_one_is_survived() {
    let refused = examine(
        &[],
        &[],
        filter(libc::SYS_process_vm_readv, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    );
    assert!(
        matches!(on(&refused, "process_vm_readv is refused"), ("note", remedy) if remedy.contains("seccomp"))
    );
    let deadly = || filter(libc::SYS_io_setup, libc::SECCOMP_RET_KILL_PROCESS);
    assert!(
        matches!(on(&examine(&[], &[], deadly()), "io_setup kills"), ("mend", remedy) if remedy.contains("SELVEDGE_SHM_AIO=0"))
    );
    assert_eq!(on(&examine(&[], &[("SELVEDGE_SHM_AIO", "0")], deadly()), "shm on"), ("ok", ""));
}

#[test]
fn each_path_to_a_peer_is_tested_and_its_program_sees_nothing() {
    let domain = selvedge::open(&Hints::new().provider("auto")).unwrap();
    let queue = domain.completion_queue(1).unwrap();
    let (endpoint, _drives_it) =
        (domain.endpoint(EndpointOptions::new(&queue)).unwrap(), queue.wait_fd().unwrap());
    let address = endpoint.address().to_string();
    let alive = examine(&[&address], &[], || Ok(()));
    assert_eq!(["path shm://", "path tcp://"].map(|path| on(&alive, path).0), ["ok"; 2]);
    assert!(queue.next(Some(Duration::ZERO)).unwrap().is_none());
    assert_eq!(endpoint.statistics().unwrap().unexpected_bytes, 0);
    drop(endpoint);
    assert!(
        matches!(on(&examine(&[&address], &[], || Ok(())), "path shm://"), ("mend", remedy) if remedy.contains("the peer runs"))
    );
}
