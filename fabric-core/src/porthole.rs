//! How `selvedge top` asks a worker of another process for a report.
//!
//! Each worker has a memfd and a pipe, which a viewer opens through `/proc/PID/fd`. So the kernel decides who may look.
//! The viewer writes a new question's number to the memfd, which a polling worker reads at each tick with no system call, and
//! a byte to the pipe, which wakes a sleeping one. The worker writes its report to the memfd, and then that number.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Result;
use crate::provider::{Mapping, OsContext};

/// The last word is the version of the layout.
const NAME: &str = "selvedge-top-1";
/// Only what a report fills takes memory.
const SIZE: usize = 1 << 20;
const LONGEST_REPORT: usize = SIZE - size_of::<Header>();

/// What precedes the report.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    asked: u64,
    answered: u64,
    len: u64,
    /// The pipe's fd.
    bell: u64,
}

fn open_both_ways(path: impl AsRef<Path>) -> io::Result<File> {
    OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
}

fn store(file: &File, offset: usize, value: u64) -> io::Result<()> {
    file.write_all_at(value.as_bytes(), offset as u64)
}

/// A worker's side.
#[derive(Debug)]
pub struct Porthole {
    pages: Mapping,
    file: File,
    bell: File,
    answered: u64,
}

impl Porthole {
    /// Fails where there is no `/proc`, and so no viewer either.
    pub fn open() -> Result<Self> {
        let action = "make a pipe for selvedge top";
        let (reader, _writer) = io::pipe().os(action)?;
        // One fd that is both ends never shows a hang-up.
        let bell =
            open_both_ways(format!("/proc/thread-self/fd/{}", reader.as_raw_fd())).os(action)?;
        let (pages, file) = Mapping::share(NAME, SIZE, true)?;
        let file = File::from(file);
        store(&file, offset_of!(Header, bell), bell.as_raw_fd() as u64).os(action)?;
        Ok(Self { pages, file, bell, answered: 0 })
    }

    /// It makes an edge when a viewer asks, and is never to be read.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Answers a viewer, if one has asked.
    pub fn serve(&mut self, report: impl FnOnce() -> String) {
        let Some((asked, _)) =
            self.pages.span().split_off::<u64>().filter(|(asked, _)| *asked != self.answered)
        else {
            return;
        };
        self.answered = asked;
        let report = report();
        let report = &report.as_bytes()[..report.len().min(LONGEST_REPORT)];
        // The viewer reports a worker that has not answered.
        let _ = (self.file.write_all_at(report, size_of::<Header>() as u64))
            .and_then(|()| store(&self.file, offset_of!(Header, len), report.len() as u64))
            .and_then(|()| store(&self.file, offset_of!(Header, answered), asked));
    }
}

/// A viewer's side.
#[derive(Debug)]
pub struct Viewer {
    file: File,
    bell: File,
    asked: u64,
}

impl Viewer {
    /// Asks each worker of a process for a report.
    pub fn ask_all(pid: u32) -> io::Result<Vec<Self>> {
        let (folder, wanted) =
            (PathBuf::from(format!("/proc/{pid}/fd")), format!("/memfd:{NAME} (deleted)"));
        let mut viewers = Vec::new();
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            let asked = match fs::read_link(&path) {
                Ok(target) if target == Path::new(&wanted) => Self::ask(&folder, &path),
                other => other.and(Err(ErrorKind::NotFound.into())),
            };
            match asked {
                // It is no porthole, or has closed meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                asked => viewers.push(asked?),
            }
        }
        Ok(viewers)
    }

    fn ask(folder: &Path, path: &Path) -> io::Result<Self> {
        let file = open_both_ways(path)?;
        // The fd may have been closed and used again since its link was read.
        if !fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?
            .to_string_lossy()
            .contains(NAME)
        {
            return Err(ErrorKind::NotFound.into());
        }
        let Header { asked, bell, .. } = Self::header(&file)?;
        let bell = open_both_ways(folder.join(bell.to_string()))?;
        if !bell.metadata()?.file_type().is_fifo() || fs::read_link(path).is_err() {
            return Err(ErrorKind::NotFound.into());
        }
        let asked = asked.wrapping_add(1);
        store(&file, offset_of!(Header, asked), asked)?;
        Ok(Self { file, bell, asked })
    }

    /// The same for a worker, and for the copy of its fds that a forked child has.
    pub fn worker(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    fn header(file: &File) -> io::Result<Header> {
        let mut header = Header::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0).map(|()| header)
    }

    /// The report, if it has come. Otherwise it rings for the worker.
    pub fn poll(&mut self) -> io::Result<Option<String>> {
        let Header { answered, len, .. } = Self::header(&self.file)?;
        // An answer to another viewer's later question is as good.
        if answered < self.asked {
            let _ = self.bell.read(&mut [0; 64]);
            return self.bell.write_all(&[0]).map(|()| None);
        }
        let mut report = vec![0; LONGEST_REPORT.min(len as usize)];
        self.file.read_exact_at(&mut report, size_of::<Header>() as u64)?;
        Ok(Some(String::from_utf8_lossy(&report).into_owned()))
    }
}
