//! What the launcher and an agent tell each other, as lines of JSON on the agent's standard input and output.
//!
//! Arguments and the key travel here, where no shell reads them and no other user can.

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// An agent's first line. A shell's start-up files may have printed others before it.
pub const GREETING: &str = "selvedge agent, protocol 1";

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<OsString>,
    pub folder: OsString,
    pub variables: Vec<(OsString, OsString)>,
}

/// From the launcher. When these end, the agent kills all that is left.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Start {
        program: Program,
        ranks: Range<usize>,
        size: usize,
    },
    Signal(i32),
    PmiAnswer {
        rank: usize,
        line: String,
    },
    /// For rank 0's standard input, which no bytes end.
    Input(Vec<u8>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stream {
    Output,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    Exited(u8),
    Killed(i32),
    /// It could not be started, or its host was lost.
    Mishap(String),
}

/// From an agent.
#[derive(Serialize, Deserialize)]
pub enum News {
    /// Whole lines, unless one is very long or the last.
    Lines {
        rank: usize,
        stream: Stream,
        bytes: Vec<u8>,
    },
    PmiRequest {
        rank: usize,
        line: String,
    },
    /// Rank 0 has taken its input, and can have more.
    InputTaken,
    Ended {
        rank: usize,
        end: End,
    },
}

pub fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line).and_then(|()| to.flush())
}
