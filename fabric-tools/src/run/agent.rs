//! The process on each host that starts its ranks, and passes on what they say and how they end.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, PipeReader, Read, Write, stdin, stdout};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope};
use std::{env, iter};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, getrlimit, kill_process_group,
    set_parent_process_death_signal, setrlimit, waitid,
};

use super::messages::{self, End, GREETING, News, Order, Program, Stream};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;
const LONGEST_REQUEST: u64 = 4096;
/// Another launcher's, which a rank would take for its own.
const STALE_VARIABLES: [&str; 2] = ["RANK", "WORLD_SIZE"];

/// If the launcher has gone, so have its orders, and that ends everything.
fn tell(news: &News) {
    let _ = messages::write(stdout().lock(), news);
}

/// It leads a process group, whose id stays its own because it is reaped only when this is dropped.
struct Rank {
    child: Child,
    pmi: UnixStream,
}

impl Rank {
    fn start(program: &Program, rank: usize, size: usize, open_files: Rlimit) -> Result<Self> {
        env::set_current_dir(&program.folder)
            .with_context(|| format!("there is no folder {:?}", program.folder))?;
        let ((pmi, theirs), (name, arguments)) =
            (UnixStream::pair()?, program.command.split_first().context("no program was named")?);
        // Ranks start one at a time, so no other inherits it.
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut command = Command::new(name);
        command.args(arguments).envs(program.variables.iter().cloned()).process_group(0);
        STALE_VARIABLES.into_iter().fold(&mut command, Command::env_remove);
        let numbers =
            [("PMI_RANK", rank), ("PMI_SIZE", size), ("PMI_FD", theirs.as_raw_fd() as usize)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command
            .stdin(if rank == 0 { Stdio::piped() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        #[allow(unsafe_code)]
        // SAFETY: the closure makes only system calls, which are allowed after a fork.
        unsafe {
            command.pre_exec(move || {
                setrlimit(Resource::Nofile, open_files)?;
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        Ok(Self {
            child: command.spawn().with_context(|| format!("could not start {name:?}"))?,
            pmi,
        })
    }

    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    fn watch<'a>(
        &mut self,
        rank: usize,
        scope: &'a Scope<'a, '_>,
        over: &'a PipeReader,
    ) -> Result<()> {
        let (output, error) = self
            .child
            .stdout
            .take()
            .zip(self.child.stderr.take())
            .context("a rank has no pipes")?;
        let (pid, pmi) = (Pid::from_child(&self.child), self.pmi.try_clone()?);
        thread::Builder::new()
            .spawn_scoped(scope, move || pass_on_lines(output, over, rank, Stream::Output))?;
        thread::Builder::new()
            .spawn_scoped(scope, move || pass_on_lines(error, over, rank, Stream::Error))?;
        thread::Builder::new().spawn(move || pass_on_requests(pmi, rank))?;
        thread::Builder::new().spawn(move || {
            if let Ok(Some(status)) = retry_on_intr(|| {
                waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
            }) {
                let end = status
                    .terminating_signal()
                    .map_or(End::Exited(status.exit_status().unwrap_or(1) as u8), End::Killed);
                tell(&News::Ended { rank, end });
            }
        })?;
        Ok(())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        // It may have left its group.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Ends with the pipe, or once that is empty and the job is `over`: a daemon that the rank started may hold it for ever.
fn pass_on_lines(mut pipe: impl Read + AsFd, over: &PipeReader, rank: usize, stream: Stream) {
    let (mut pending, mut space) = (Vec::new(), [0; 1 << 16]);
    loop {
        let mut fds = [PollFd::new(&pipe, PollFlags::IN), PollFd::new(over, PollFlags::IN)];
        let has_more =
            retry_on_intr(|| poll(&mut fds, None)).is_ok() && !fds[0].revents().is_empty();
        let count = if has_more { pipe.read(&mut space).unwrap_or(0) } else { 0 };
        pending.extend_from_slice(&space[..count]);
        let end = match pending.iter().rposition(|byte| *byte == b'\n') {
            Some(last) => last + 1,
            None if count == 0 || pending.len() >= LONGEST_LINE => pending.len(),
            None => continue,
        };
        if end == 0 {
            return;
        }
        tell(&News::Lines { rank, stream, bytes: pending.drain(..end).collect() });
    }
}

fn pass_on_requests(socket: UnixStream, rank: usize) {
    let (mut requests, mut line) = (BufReader::new(socket), String::new());
    while let Ok(1..) = (&mut requests).take(LONGEST_REQUEST).read_line(&mut line) {
        tell(&News::PmiRequest { rank, line: std::mem::take(&mut line) });
    }
}

fn pass_on_input(chunks: Receiver<Vec<u8>>, mut pipe: ChildStdin) {
    for chunk in chunks.iter().take_while(|chunk| !chunk.is_empty()) {
        if pipe.write_all(&chunk).is_err() {
            return;
        }
        tell(&News::InputTaken);
    }
}

pub fn serve() -> Result<()> {
    writeln!(stdout(), "\n{GREETING}")?;
    // Each rank takes four fds here. The ranks get the limit as it was.
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
    let (over, running) = io::pipe()?;
    thread::scope(|scope| {
        // Dropped in reverse: the ranks end, and then those who read from them.
        let (_running, mut ranks, mut input) = (running, BTreeMap::new(), None::<Sender<Vec<u8>>>);
        for line in stdin().lines() {
            match serde_json::from_str(&line?)
                .context("an agent takes its orders from selvedge run")?
            {
                Order::Start { program, ranks: numbers, size } => {
                    for number in numbers.clone() {
                        let started = Rank::start(&program, number, size, open_files)
                            .and_then(|mut rank| rank.watch(number, scope, &over).map(|()| rank));
                        match started {
                            Ok(rank) => drop(ranks.insert(number, rank)),
                            Err(error) => {
                                let ends = iter::repeat(End::Mishap(format!("{error:#}")));
                                (number..numbers.end)
                                    .zip(ends)
                                    .for_each(|(rank, end)| tell(&News::Ended { rank, end }));
                                break;
                            }
                        }
                    }
                    if let Some(pipe) = ranks.get_mut(&0).and_then(|first| first.child.stdin.take())
                    {
                        let (sender, chunks) = mpsc::channel();
                        input = Some(sender);
                        thread::spawn(|| pass_on_input(chunks, pipe));
                    }
                }
                Order::Signal(number) => {
                    let signal = Signal::from_named_raw(number).context("no such signal")?;
                    ranks.values().for_each(|rank| rank.signal(signal));
                }
                // A rank that has gone needs neither.
                Order::PmiAnswer { rank, line } => drop(
                    ranks
                        .get(&rank)
                        .map(|rank| (&rank.pmi).write_all(format!("{line}\n").as_bytes())),
                ),
                Order::Input(bytes) => drop(input.as_ref().map(|input| input.send(bytes))),
            }
        }
        Ok(())
    })
}
