//! Runs the halves of a case in their own processes.

use std::io::{self, Read, Write};
use std::ops::Div;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use selvedge::{Counted, Domain, DomainOptions, EndpointOptions, Info, Provider};

use crate::Trial;
use crate::launch::{FINISHED, Launcher, Order, Role};
use crate::node::Node;
use crate::watcher::Trigger;

/// How a case's domain and endpoint differ from the usual.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub queue_size: usize,
    pub counted: &'static [Counted],
    pub domain: fn(DomainOptions) -> DomainOptions,
    pub endpoint: fn(EndpointOptions) -> EndpointOptions,
}

impl Setup {
    pub const USUAL: Self =
        Self { queue_size: 1 << 20, counted: &[], domain: |usual| usual, endpoint: |usual| usual };
}

/// Every process of a case runs the case's function, and takes its own half from the rig.
pub(crate) struct Rig<'a> {
    provider: &'a Arc<dyn Provider>,
    trial: &'a Trial,
    role: Role,
    launcher: &'a Launcher,
}

impl<'a> Rig<'a> {
    pub fn new(
        provider: &'a Arc<dyn Provider>,
        trial: &'a Trial,
        role: Role,
        launcher: &'a Launcher,
    ) -> Self {
        Self { provider, trial, role, launcher }
    }

    pub fn info(&self) -> &Info {
        &self.trial.info
    }

    pub fn trigger(&self) -> Trigger {
        self.trial.trigger
    }

    /// So many rounds or bytes, or a quarter as many in a brief run.
    pub fn load<N: Div<Output = N> + From<u8>>(&self, full: N) -> N {
        if self.trial.is_brief { full / N::from(4) } else { full }
    }

    /// A length that takes any provider many frames.
    pub fn bulk(&self) -> usize {
        self.load(4 << 20)
    }

    pub fn open(&self) -> Arc<dyn Domain> {
        self.open_with(&DomainOptions::new())
    }

    pub fn open_with(&self, options: &DomainOptions) -> Arc<dyn Domain> {
        self.provider.open(self.info(), options).unwrap()
    }

    /// Runs `lead` here and `helper` in each of `count` other processes, which get their numbers.
    pub fn crowd(
        &self,
        count: usize,
        lead: impl FnOnce(&mut [Partner]),
        helper: impl FnOnce(usize, &mut Partner),
    ) {
        if let Role::Helper(number) = self.role {
            let line = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
            return helper(number, &mut Partner { line, process: None });
        }
        let start = |number| {
            let (line, theirs) = UnixStream::pair().unwrap();
            let mut command =
                self.launcher.command(&Order::new(Role::Helper(number), self.trial)).unwrap();
            Partner { line, process: Some(command.stdin(OwnedFd::from(theirs)).spawn().unwrap()) }
        };
        let mut partners: Vec<_> = (1..=count).map(start).collect();
        lead(&mut partners);
        partners.iter_mut().for_each(Partner::await_exit);
    }

    /// Runs `lead` and `helper` in two processes, with no endpoints made for them.
    pub fn bare_pair(&self, lead: impl FnOnce(&mut Partner), helper: impl FnOnce(&mut Partner)) {
        self.crowd(1, |partners| lead(&mut partners[0]), |_, partner| helper(partner));
    }

    /// Runs `lead` and `helper` in two processes whose endpoints know each other.
    pub fn pair(&self, lead: impl FnOnce(&mut Node), helper: impl FnOnce(&mut Node)) {
        self.pair_with(Setup::USUAL, lead, helper);
    }

    pub fn pair_with(
        &self,
        setup: Setup,
        lead: impl FnOnce(&mut Node),
        helper: impl FnOnce(&mut Node),
    ) {
        self.bare_pair(
            |partner| self.play(setup, partner, lead),
            |partner| self.play(setup, partner, helper),
        );
    }

    fn play(&self, setup: Setup, partner: &mut Partner, part: impl FnOnce(&mut Node)) {
        let domain = self.open_with(&(setup.domain)(DomainOptions::new()));
        let mut node = Node::meet(domain, setup, self.role == Role::Lead, self.bulk(), partner);
        part(&mut node);
        node.linger();
    }
}

/// The other process, and a line to it that does not use the fabric.
pub(crate) struct Partner {
    line: UnixStream,
    /// Held by the lead, until the helper has ended.
    process: Option<Child>,
}

impl Partner {
    pub fn tell(&mut self, bytes: &[u8]) {
        self.line
            .write_all(&[&bytes.len().to_le_bytes(), bytes].concat())
            .expect("the other process ended early");
    }

    /// Makes no fabric call while it waits.
    pub fn hear(&mut self) -> Vec<u8> {
        let mut len = [0; size_of::<usize>()];
        self.line.read_exact(&mut len).expect("the other process ended early");
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        self.line.read_exact(&mut bytes).expect("the other process ended early");
        bytes
    }

    pub fn swap(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.tell(bytes);
        self.hear()
    }

    /// Waits until the other process calls this too, making no fabric call.
    pub fn sync(&mut self) {
        self.swap(&[]);
    }

    pub fn has_spoken(&self) -> bool {
        poll(&mut [PollFd::new(&self.line, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Keeps `domain` moving until the other process speaks or ends.
    pub fn await_driving(&self, domain: &Arc<dyn Domain>) {
        let idle = domain.completion_queue(1).unwrap();
        while !self.has_spoken() {
            idle.next(Some(Duration::from_micros(200))).unwrap();
        }
    }

    /// Like [`sync`](Self::sync), but keeps `domain` moving.
    pub fn sync_driving(&mut self, domain: &Arc<dyn Domain>) {
        self.tell(&[]);
        self.await_driving(domain);
        self.hear();
    }

    /// Says that this process has no more to say.
    pub fn hang_up(&self) {
        let _ = self.line.shutdown(std::net::Shutdown::Write);
    }

    fn signal(&self, signal: Signal) -> Pid {
        let pid = Pid::from_child(self.process.as_ref().expect("only the lead signals"));
        kill_process(pid, signal).unwrap();
        pid
    }

    pub fn stop(&self) {
        waitpid(Some(self.signal(Signal::STOP)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.process.take().unwrap().wait().unwrap();
    }

    pub fn await_exit(&mut self) {
        if let Some(mut process) = self.process.take() {
            assert_eq!(
                process.wait().unwrap().code(),
                Some(FINISHED),
                "the peer did not finish its part"
            );
        }
    }
}

/// Ends a helper's part at once, with no destructor run.
pub(crate) fn exit_abruptly() -> ! {
    std::process::exit(FINISHED)
}

/// For a helper that is to be killed.
pub(crate) fn hang() -> ! {
    loop {
        std::thread::park();
    }
}
