//! What hosts and containers commonly withhold: ptrace, locked memory and large files.

use std::fs;

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use selvedge::*;

use crate::process::{Node, Trial, alone, count, on_each_provider, status};
use crate::receive_from_child;

on_each_provider!(a_large_message_arrives_without_ptrace, a_low_memlock_is_harmless_or_named);

const MIB: usize = 1 << 20;

/// Takes root's exemptions from this thread and those that it starts. Other tests keep theirs.
pub fn become_ordinary() {
    let mut rights = capabilities(None).unwrap();
    rights.effective = CapabilitySet::empty();
    set_capabilities(None, rights).unwrap();
}

pub fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
}

fn a_large_message_arrives_without_ptrace(trial: Trial) {
    let bytes = || (0..8 << 20).map(|index: u32| (index / 3) as u8).collect::<Vec<_>>();
    become_ordinary();
    let unreadable = || {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        bytes().into()
    };
    let entry = receive_from_child(trial.node(), trial.name(), 8 * MIB, unreadable);
    assert!(entry.is_none_or(|entry| entry.bytes() == bytes()));
}

/// Only the verbs providers pin memory.
pub fn a_low_memlock_is_harmless_or_named(trial: Trial) {
    let steps: [fn(&Node) -> Result<()>; 3] = [
        |node| node.domain.alloc(MIB).map(drop),
        |node| node.domain.register(Memory::new(MIB)?, Access::all()).map(drop),
        |node| node.pass(Buffer::zeroed(MIB)),
    ];
    let try_each = || {
        for step in steps {
            let outcome = Node::open(trial.provider, None).and_then(|node| step(&node));
            if !trial.provider.starts_with("verbs") {
                outcome.unwrap();
                continue;
            }
            let error = outcome.unwrap_err().to_string();
            let needed = error.split("register ").nth(1).and_then(|rest| rest.split_once(" bytes"));
            assert!(
                needed.is_some_and(|(len, _)| len.parse().is_ok_and(|len: u64| len > 64 << 10)),
                "{error}"
            );
            assert!(error.contains("RLIMIT_MEMLOCK is 65536 bytes"), "{error}");
        }
    };
    let usage = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        (count("/proc/self/fd"), maps.matches(" rw-s ").count(), status("VmPin:"))
    };
    alone(trial.name(), || {
        become_ordinary();
        limit(Resource::Memlock, 64 << 10);
        // Once first, for whatever a library keeps open once loaded.
        try_each();
        let before = usage();
        try_each();
        assert_eq!(usage(), before, "fds, shared mappings or pinned pages leaked");
    });
}

#[test]
fn a_low_limit_on_file_size_is_harmless_or_named() {
    alone("restrictions::a_low_limit_on_file_size_is_harmless_or_named", || {
        limit(Resource::Fsize, 64 << 10);
        Node::open("tcp", None).and_then(|node| node.pass(Buffer::zeroed(8))).unwrap();
        let refusal = Node::open("shm", None).and_then(|node| node.domain.alloc(MIB)).unwrap_err();
        assert!(refusal.to_string().contains("ulimit -f"), "{refusal}");
    });
}
