//! What this process holds of the system's: fds, mappings, threads and files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::process::patience;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Everything,
    /// Leaves out this process's own pools and shm's AIO ring, which stay mapped while a domain lives.
    BesidePools,
}

pub struct Census {
    scope: Scope,
    amounts: BTreeMap<String, u64>,
}

fn listing(folder: &str) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

impl Census {
    pub fn take(scope: Scope) -> Self {
        let mut census = Self { scope, amounts: BTreeMap::new() };
        let pools = census.count_mappings();
        for fd in listing("/proc/self/fd") {
            let (Ok(target), Ok(file)) = (fs::read_link(&fd), fs::metadata(&fd)) else { continue };
            let target = target.to_string_lossy();
            if !(target.starts_with("/memfd:") && pools.contains(&file.ino())) {
                let kind = target.replace(|letter: char| letter.is_ascii_digit(), "");
                census.add(format!("fds of {kind}"), 1);
            }
        }
        census.add("threads".into(), listing("/proc/self/task").len() as u64);
        // The working folder is the run's own, and stands for every temporary one.
        let shared = listing("/dev/shm").into_iter();
        let ours = shared.filter(|file| file.to_string_lossy().contains("selvedge"));
        for file in ours.chain(listing(".")) {
            census.add(format!("file {}", file.display()), 1);
        }
        census
    }

    fn add(&mut self, what: String, amount: u64) {
        *self.amounts.entry(what).or_default() += amount;
    }

    /// Returns the inodes of the pools that it left out.
    fn count_mappings(&mut self) -> Vec<u64> {
        let (text, mut pools) = (fs::read_to_string("/proc/self/smaps").unwrap(), Vec::new());
        let mut heading = Vec::new();
        for line in text.lines() {
            let Some(flags) = line.strip_prefix("VmFlags:") else {
                if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
                    heading = line.split_whitespace().collect();
                }
                continue;
            };
            let (rights, name) = (heading[1], heading.get(5).copied().unwrap_or("no file"));
            // The library marks its private pages "don't copy", unlike the heap and the stacks.
            if !rights.ends_with('s') && !flags.contains(" dc") {
                continue;
            }
            let is_own_pool = rights == "rw-p" || rights == "rw-s" && name.ends_with("-pool");
            if self.scope == Scope::BesidePools && (is_own_pool || name == "/[aio]") {
                pools.push(heading[4].parse().unwrap());
                continue;
            }
            let (start, end) = heading[0].split_once('-').unwrap();
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            self.add(format!("bytes mapped {rights} of {name}"), end - start);
        }
        pools
    }

    /// Calls `pause` until the process holds just what it did then.
    pub fn await_return(&self, mut pause: impl FnMut(Duration)) {
        let deadline = Instant::now() + patience() / 2;
        loop {
            pause(Duration::from_millis(1));
            let now = Self::take(self.scope);
            if now.amounts == self.amounts {
                return;
            }
            let (before, after) = (&self.amounts, now.amounts);
            assert!(Instant::now() < deadline, "a leak: from {before:#?} to {after:#?}");
        }
    }
}
