use std::fmt::Debug;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::thread::JoinHandleExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, mem, process, ptr};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};
use selvedge_scif::*;

pub const PAGE: usize = 4096;
pub const MIB: usize = 1 << 20;
pub const NOW: Option<Duration> = Some(Duration::ZERO);
pub const WATCHDOG: Duration = Duration::from_secs(120);
/// How long a test watches for something that must not happen.
pub const BRIEFLY: Duration = Duration::from_millis(50);

/// A test's node. Tests take turns, since they share a device's ports, and some fork.
pub struct Rig {
    node: Node,
    _turn: MutexGuard<'static, ()>,
    _watchdog: Sender<()>,
}

impl Deref for Rig {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|software| software.land_late(false))
    }

    pub fn with(settings: impl FnOnce(SoftwareNode) -> SoftwareNode) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (_watchdog, ended) = mpsc::channel();
        thread::spawn(move || {
            if ended.recv_timeout(WATCHDOG) == Err(RecvTimeoutError::Timeout) {
                process::abort();
            }
        });
        let software = settings(software_node());
        let node = Some(Node::open().unwrap()).filter(|node| node.driver().is_some());
        Self { node: node.unwrap_or(software.into()), _turn, _watchdog }
    }

    pub fn is_software(&self) -> bool {
        self.driver().is_none()
    }

    /// The software node follows MPSS 3 where the drivers differ.
    pub fn is_mpss4(&self) -> bool {
        self.driver() == Some(Driver::Mpss4)
    }

    pub fn at(&self, port: u16) -> PortAddress {
        PortAddress { node: self.id(), port: Port(port) }
    }

    pub fn listener(&self, backlog: u16) -> Listener {
        self.bind(Port::ANY).unwrap().listen(backlog).unwrap()
    }

    pub fn dial(&self, listener: &Listener) -> JoinHandle<Result<Connection>> {
        let (node, address) = (self.node.clone(), listener.address());
        thread::spawn(move || node.connect(address))
    }

    /// The connector's end, and the acceptor's.
    pub fn pair_at(&self, listener: &Listener) -> (Connection, Connection) {
        let (dial, accepted) = (self.dial(listener), listener.accept().unwrap());
        (dial.join().unwrap().unwrap(), accepted)
    }

    pub fn pair(&self) -> (Connection, Connection) {
        self.pair_at(&self.listener(1))
    }

    /// A connection to a forked child, which runs `body` on its end.
    pub fn forked_peer(&self, body: impl FnOnce(Connection)) -> (Connection, Child) {
        let listener = self.listener(1);
        let child = Child::fork(|| body(self.connect(listener.address()).unwrap()));
        (listener.accept().unwrap(), child)
    }
}

pub fn software_node() -> SoftwareNode {
    SoftwareNode::new().name(format!("test-{}", process::id()))
}

pub struct Child(Pid);

impl Child {
    pub fn fork(body: impl FnOnce()) -> Self {
        // SAFETY: the other tests wait for their turn, and hold no lock that a child needs.
        let pid = unsafe { libc::fork() };
        Self(Pid::from_raw(pid).unwrap_or_else(|| {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let outcome = panic::catch_unwind(AssertUnwindSafe(body));
            // SAFETY: ending the process is always allowed.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }))
    }

    fn wait(self) -> WaitStatus {
        waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap().1
    }

    #[track_caller]
    pub fn succeeds(self) {
        assert_eq!(self.wait().exit_status(), Some(0), "the child failed");
    }

    pub fn stop(&self) {
        kill_process(self.0, Signal::STOP).unwrap();
        waitpid(Some(self.0), WaitOptions::UNTRACED).unwrap();
    }

    pub fn kill(self) {
        self.kill_and_before_reaping(|| ());
    }

    pub fn kill_and_before_reaping(self, body: impl FnOnce()) {
        kill_process(self.0, Signal::KILL).unwrap();
        body();
        self.wait();
    }
}

/// Leaves root behind, in a child.
pub fn become_ordinary() {
    if rustix::process::geteuid().is_root() {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
    }
}

/// Signals `thread`, with no `SA_RESTART`, until it ends.
pub fn interrupt<T>(thread: JoinHandle<T>) -> T {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: the handler does nothing, and the thread has not been joined.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: ignore as *const () as usize, ..mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut());
        while !thread.is_finished() {
            libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1);
            thread::sleep(Duration::from_millis(5));
        }
    }
    thread.join().unwrap()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < WATCHDOG / 2, "it never came about");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn assert_stays_blocked(is_finished: impl Fn() -> bool) {
    thread::sleep(BRIEFLY);
    assert!(!is_finished(), "the call returned");
}

pub fn await_sleep(thread: Pid) {
    let status = format!("/proc/self/task/{}/status", thread.as_raw_pid());
    eventually(|| fs::read_to_string(&status).expect("the call returned").contains("(sleeping)"));
}

/// Runs `call` on a thread, and returns once that sleeps.
pub fn blocked<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let (tell, told) = mpsc::channel();
    let thread = thread::spawn(move || {
        tell.send(rustix::thread::gettid()).unwrap();
        call()
    });
    await_sleep(told.recv().unwrap());
    thread
}

/// Checks the error's number, and returns its text.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, errno: i32) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.errno(), errno, "{error}");
    error.to_string()
}

/// What the raw fd shows now.
pub fn shown(fd: impl AsFd, wanted: PollFlags) -> PollFlags {
    let mut watched = [PollFd::new(&fd, wanted)];
    rustix::event::poll(&mut watched, Some(&Timespec::default())).unwrap();
    watched[0].revents()
}

pub fn await_hang_up(connection: &Connection) {
    eventually(|| connection.poll(Ready::empty(), NOW).unwrap() == Ready::HUNG_UP);
}

pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 ^ seed).collect()
}

pub fn open_window(connection: &Connection, len: usize) -> Window {
    connection.register(len, Protection::all()).unwrap()
}

pub fn window_at(connection: &Connection, offset: usize, len: usize) -> Window {
    connection.register_at(offset as u64, len, Protection::all()).unwrap()
}

pub fn filled(window: Window, seed: u8) -> Window {
    window.copy_in(0, &pattern(window.len(), seed)).unwrap();
    window
}

pub fn contents(pages: &Pages) -> Vec<u8> {
    let mut bytes = vec![0; pages.len()];
    pages.copy_out(0, &mut bytes).unwrap();
    bytes
}

pub fn is_blank(pages: &Pages) -> bool {
    contents(pages).iter().all(|byte| *byte == 0)
}

pub fn take(connection: &Connection, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    connection.recv_exact(&mut bytes).unwrap();
    bytes
}

pub fn take_token(connection: &Connection) -> Token {
    Token::from_bytes(&take(connection, Token::LEN)).unwrap()
}

/// A rig, and a connection on it.
pub fn paired() -> (Rig, (Connection, Connection)) {
    let rig = Rig::new();
    let pair = rig.pair();
    (rig, pair)
}
