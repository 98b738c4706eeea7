//! A daemon that forks for each connection, and takes and serves files through 10 MiB windows.
//!
//! Every window is at offset 0. They don't collide, since each endpoint has its own offset space.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, Subcommand};
use selvedge::scif::{
    Connection, Initiator, Node, Port, PortAddress, Protection, Ready, Signal, Token, Transfer,
    Window,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const WINDOW: usize = 10 << 20;
/// A window starts with a count of pieces, which the peer signals. Two pieces follow, so that one
/// is read or written while the other moves.
const HEAD: usize = 4096;
const PIECE: usize = WINDOW / 2 - HEAD;
/// So that an error which lasts, such as a lack of fds, does not make the daemon spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Parser)]
struct Arguments {
    /// Gives up on a peer that is silent for this many seconds
    #[arg(long, global = true, default_value_t = 120)]
    patience: u64,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Keeps files in FOLDER, and prints its address
    Serve { folder: PathBuf, port: Option<u16> },
    /// Sends FILE to the daemon at node:port, as NAME
    Put { daemon: PortAddress, file: PathBuf, name: String },
    /// Fetches NAME from the daemon at node:port, into FILE
    Get { daemon: PortAddress, name: String, file: PathBuf },
}

#[derive(Serialize, Deserialize)]
enum Request {
    Put { name: String, size: u64 },
    Get { name: String },
}

/// The daemon's word before a transfer, and again after it: the file's size, or what went wrong.
type Answer = Result<u64, String>;

/// A connection whose stream never waits for longer than `patience`.
struct Line {
    connection: Connection,
    patience: Duration,
}

impl Line {
    fn await_ready(&self, wanted: Ready) -> Result<()> {
        let ready = self.connection.poll(wanted, Some(self.patience))?;
        ensure!(!ready.is_empty(), "the peer was silent for {:?}", self.patience);
        Ok(())
    }

    fn send(&self, bytes: &[u8]) -> Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            self.await_ready(Ready::SEND)?;
            done += self.connection.try_send(&bytes[done..])?;
        }
        Ok(())
    }

    fn recv(&self, room: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < room.len() {
            self.await_ready(Ready::RECV)?;
            done += self.connection.try_recv(&mut room[done..])?;
        }
        Ok(())
    }
}

struct Session {
    window: Window,
    peer: Token,
    line: Line,
}

impl Session {
    fn open(line: Line) -> Result<Self> {
        let window =
            line.connection.register_at(0, WINDOW, Protection::READ | Protection::WRITE)?;
        line.send(&window.token().to_bytes())?;
        let mut token = [0; Token::LEN];
        line.recv(&mut token)?;
        Ok(Self { window, peer: Token::from_bytes(&token)?, line })
    }

    fn say(&self, message: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(message)?;
        let len = u16::try_from(text.len()).context("the name is too long")?;
        self.line.send(&[&len.to_le_bytes(), &text[..]].concat())
    }

    fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let mut len = [0; 2];
        self.line.recv(&mut len)?;
        let mut text = vec![0; u16::from_le_bytes(len).into()];
        self.line.recv(&mut text)?;
        Ok(serde_json::from_slice(&text)?)
    }

    fn hear_answer(&self) -> Result<u64> {
        self.hear::<Answer>()?.or_else(|reason| bail!("the daemon says: {reason}"))
    }

    fn await_count(&self, count: u64) -> Result<()> {
        self.window.wait_until(0, |signalled| signalled >= count, self.line.patience)?;
        Ok(())
    }

    fn signal_count(&self, count: u64) -> Result<()> {
        Ok(self.line.connection.signal(Initiator::This, Signal::remote(self.peer.at(0), count))?)
    }

    /// Returns once the peer has stored every piece.
    fn send_file(&self, file: &File, size: u64) -> Result<()> {
        for (number, at, len) in pieces(size) {
            // Both windows' places are free once the piece before the last has been stored.
            self.await_count(number.saturating_sub(1))?;
            whole(len, |done| self.window.read_fd(file, at + done, len - done))?;
            self.line.connection.write_to(
                self.window.at(at),
                self.peer.at(at),
                len,
                Transfer::empty(),
            )?;
            self.signal_count(number + 1)?;
        }
        self.await_count(size.div_ceil(PIECE as u64))
    }

    /// The file gets its name only once it is whole.
    fn receive_file(&self, path: &Path, size: u64) -> Result<()> {
        let folder = path.parent().context("the path names no file")?;
        let partial = tempfile::Builder::new().prefix(".partial-").tempfile_in(folder)?;
        for (number, at, len) in pieces(size) {
            self.await_count(number + 1)?;
            whole(len, |done| self.window.write_fd(&partial, at + done, len - done))?;
            self.signal_count(number + 1)?;
        }
        partial.as_file().sync_all()?;
        partial.persist(path).map(drop).map_err(|failed| failed.error.into())
    }
}

/// Each piece's number, place in the window and length.
fn pieces(size: u64) -> impl Iterator<Item = (u64, usize, usize)> {
    (0..size.div_ceil(PIECE as u64)).map(move |number| {
        let len = (size - number * PIECE as u64).min(PIECE as u64);
        (number, HEAD + number as usize % 2 * PIECE, len as usize)
    })
}

fn whole(len: usize, mut step: impl FnMut(usize) -> selvedge::scif::Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < len {
        let moved = step(done)?;
        ensure!(moved > 0, "the file ended early");
        done += moved;
    }
    Ok(())
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains('/');
    ensure!(is_plain, "{name:?} is not a plain file name");
    Ok(folder.join(name))
}

fn open_plain_file(path: &Path, flags: i32) -> Result<(File, u64)> {
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK | flags).open(path);
    let file = opened.with_context(|| format!("could not open {}", path.display()))?;
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "{} is not a plain file", path.display());
    Ok((file, metadata.len()))
}

fn obey(session: &Session, folder: &Path) -> Result<u64> {
    match session.hear()? {
        Request::Put { name, size } => {
            let path = inside(folder, &name)?;
            session.say(&Answer::Ok(size))?;
            session.receive_file(&path, size).map(|()| size)
        }
        Request::Get { name } => {
            // A link could lead out of the folder.
            let (file, size) = open_plain_file(&inside(folder, &name)?, libc::O_NOFOLLOW)?;
            session.say(&Answer::Ok(size))?;
            session.send_file(&file, size).map(|()| size)
        }
    }
}

fn serve_one(line: Line, folder: &Path) -> Result<()> {
    let session = Session::open(line)?;
    let outcome = obey(&session, folder);
    let said = session.say(&outcome.as_ref().map_err(|error| format!("{error:#}")));
    outcome.and(said)
}

#[allow(unsafe_code)]
fn serve(folder: &Path, port: Port, patience: Duration) -> Result<()> {
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());
    let listener = Node::open()?.bind(port)?.listen(64)?;
    println!("{}", listener.address());
    // SAFETY: ignoring a signal runs no code. The kernel then reaps the children.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    loop {
        let connection = match listener.accept() {
            Ok(connection) => connection,
            Err(error) => {
                eprintln!("{error}");
                std::thread::sleep(ACCEPT_PAUSE);
                continue;
            }
        };
        // SAFETY: this program has one thread.
        match unsafe { libc::fork() } {
            0 => {
                drop(listener);
                let peer = connection.peer();
                return serve_one(Line { connection, patience }, folder)
                    .with_context(|| format!("client {peer}"));
            }
            -1 => eprintln!("could not fork: {}", std::io::Error::last_os_error()),
            _ => {}
        }
    }
}

fn ask(
    daemon: PortAddress,
    patience: Duration,
    request: Request,
    work: impl FnOnce(&Session, u64) -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    let session = Session::open(Line { connection: Node::open()?.connect(daemon)?, patience })?;
    session.say(&request)?;
    let size = session.hear_answer()?;
    let worked = work(&session, size);
    // If the daemon broke off, its last word says why.
    let is_cut = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(selvedge::scif::Error::is_disconnected)
    };
    if worked.as_ref().err().is_none_or(is_cut) {
        session.hear_answer()?;
    }
    worked?;
    let seconds = start.elapsed().as_secs_f64();
    println!("{size} bytes in {seconds:.2} s, {:.0} MB/s", size as f64 / 1e6 / seconds);
    Ok(())
}

fn main() -> Result<()> {
    let Arguments { patience, command } = Arguments::parse();
    let patience = Duration::from_secs(patience);
    match command {
        Command::Serve { folder, port } => serve(&folder, port.map_or(Port::ANY, Port), patience),
        Command::Put { daemon, file, name } => {
            let (file, size) = open_plain_file(&file, 0)?;
            ask(daemon, patience, Request::Put { name, size }, |session, _| {
                session.send_file(&file, size)
            })
        }
        Command::Get { daemon, name, file } => {
            ask(daemon, patience, Request::Get { name }, |session, size| {
                session.receive_file(&file, size)
            })
        }
    }
}
