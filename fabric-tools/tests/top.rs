//! `selvedge top`, on this process. It has one test, since a fork would hold the pipes of any other.
#![allow(unsafe_code)]

use std::process::{self, Command};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

#[test]
fn a_forked_child_is_not_shown_as_a_worker() {
    let domain = selvedge::open(&selvedge::Hints::new().provider("shm")).unwrap();
    domain.start_progress().unwrap();
    // SAFETY: the child makes only system calls.
    let child = unsafe {
        match libc::fork() {
            0 => libc::_exit(libc::sleep(300) as i32),
            child => Pid::from_raw(child).unwrap(),
        }
    };
    let shown = Command::new(env!("CARGO_BIN_EXE_selvedge"))
        .args(["top", &process::id().to_string()])
        .output();
    kill_process(child, Signal::KILL)
        .and_then(|()| waitpid(Some(child), WaitOptions::empty()))
        .unwrap();
    let text = String::from_utf8(shown.unwrap().stdout).unwrap();
    let headings = Vec::from_iter(text.lines().filter(|line| line.starts_with("process ")));
    assert!(matches!(headings[..], [own] if own.contains(&process::id().to_string())), "{text}");
}
