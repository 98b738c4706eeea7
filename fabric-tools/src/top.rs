//! `selvedge top`

use std::collections::HashSet;
use std::fmt::Write as _;
use std::io::{ErrorKind, IsTerminal, Write, stdout};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use selvedge_core::provider::Viewer;

/// The time over which rates are taken.
const INTERVAL: Duration = Duration::from_secs(1);
/// A worker that is being driven answers within a tick of the kernel's clock, once it has a core.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(10);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SILENT: &str = "a worker does not answer: the program is computing, stopped, or waiting for something other than selvedge\n";

#[derive(clap::Args)]
pub struct Args {
    /// Print one report and exit, as it does when the output is no terminal
    #[arg(long)]
    once: bool,
    /// A process, such as `selvedge run`. Those below it are shown too
    pid: u32,
}

struct Process {
    pid: u32,
    parent: u32,
    name: String,
}

impl Process {
    fn read(pid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field =
            |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some(Self { pid, parent: field("PPid:")?.parse().ok()?, name: field("Name:")?.to_owned() })
    }

    /// A process and its descendants, parents first.
    fn family(pid: u32) -> Result<Vec<Self>> {
        let entries = fs::read_dir("/proc")?.filter_map(Result::ok);
        let mut others = Vec::from_iter(
            entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?)),
        );
        let mut family = Vec::from_iter(others.extract_if(.., |process| process.pid == pid));
        ensure!(!family.is_empty(), "there is no process {pid}");
        let mut next = 0;
        while let Some(&Self { pid, .. }) = family.get(next) {
            family.extend(others.extract_if(.., |process| process.parent == pid));
            next += 1;
        }
        Ok(family)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let is_live = !args.once && stdout().is_terminal();
    // The first look only gives the rates their start.
    look(args.pid)?;
    loop {
        thread::sleep(INTERVAL);
        let text = look(args.pid)?;
        write!(stdout(), "{}{text}", if is_live { CLEAR_SCREEN } else { "" })?;
        if !is_live {
            return Ok(());
        }
    }
}

fn look(pid: u32) -> Result<String> {
    let (family, mut workers) = (Process::family(pid)?, Vec::new());
    // Parents come first, and so are shown in place of their forked children.
    let mut seen = HashSet::new();
    for process in &family {
        match Viewer::ask_all(process.pid) {
            Ok(viewers) => {
                for viewer in viewers {
                    if seen.insert(viewer.worker()?) {
                        workers.push((process, viewer, None));
                    }
                }
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied && process.pid == pid => {
                bail!("only the user of process {pid} can look into it")
            }
            // Such as ssh, which lets nobody in, or one that has just ended.
            Err(error)
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {}
            Err(error) => return Err(error.into()),
        }
    }
    ensure!(
        !workers.is_empty(),
        "neither process {pid} nor any below it has a selvedge domain open"
    );
    let start = Instant::now();
    while workers.iter().any(|(.., report)| report.is_none()) && start.elapsed() < PATIENCE {
        thread::sleep(PAUSE);
        for (_, viewer, report) in workers.iter_mut().filter(|(.., report)| report.is_none()) {
            *report = viewer.poll()?;
        }
    }
    let mut text = String::new();
    for workers in workers.chunk_by(|a, b| a.0.pid == b.0.pid) {
        writeln!(text, "process {} ({})", workers[0].0.pid, workers[0].0.name)?;
        for line in
            workers.iter().flat_map(|(.., report)| report.as_deref().unwrap_or(SILENT).lines())
        {
            writeln!(text, "  {line}")?;
        }
    }
    // Peers choose their own addresses.
    Ok(text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}"))
}
