//! Lines for standard error, which a server and its client often share.

use std::fmt::Display;
use std::io::{Write, stderr};

/// `eprintln!` writes a line in pieces, between which another process's pieces can fall.
pub fn say(line: impl Display) {
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}
