//! One side's connected endpoint, and its ways of waiting.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{Timespec, epoll};
use rustix::io::retry_on_intr;
use selvedge::{
    Address, Buffer, Candidate, Completion, CompletionLevel, CompletionQueue, Domain,
    DomainOptions, Endpoint, EndpointOptions, EndpointType, EventKind, Hints, Message, Path,
    PeerId, Receive, WaitFd,
};

use super::args::{Args, Buffers, Mode, Wait};
use super::control::{Control, Role};
use super::report::Figures;
use super::stopwatch::Stopwatch;
use crate::stderr::say;

const TAG: u64 = 1;
const QUEUE_SIZE: usize = 1 << 16;
const ENTRIES_PER_READ: usize = 128;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A datagram that is not answered in this time counts as lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(500);

enum Waiter {
    Spin,
    Block,
    Fd { epoll: OwnedFd, _watched: WaitFd },
}

/// One side's part in a run.
#[derive(Default)]
pub struct Lap {
    pub elapsed: Duration,
    pub lost: u64,
}

/// The other side, and the tag that both use.
#[derive(Clone, Copy)]
pub struct Route {
    pub peer: Option<PeerId>,
    tag: Option<u64>,
}

impl Route {
    #[inline]
    pub fn message<P>(self, message: Message<P>) -> Message<P> {
        message.to(self.peer).tag(self.tag)
    }

    /// A receive that names the peer, so that it fails if the peer dies.
    #[inline]
    pub fn receive(self, buffer: Buffer) -> Receive {
        Receive::new(buffer).from(self.peer).tag(self.tag)
    }
}

pub struct Session {
    pub domain: Arc<dyn Domain>,
    pub endpoint: Arc<dyn Endpoint>,
    pub route: Route,
    pub control: Control,
    pub check: bool,
    pub is_lossy: bool,
    /// As it was at the end of the last lap, when the other side was sure to be there.
    pub path: Option<Path>,
    pub stopwatch: Stopwatch,
    buffers: Buffers,
    queue: Arc<dyn CompletionQueue>,
    waiter: Waiter,
    figures: Figures,
    _idle_peers: Vec<Arc<dyn Endpoint>>,
}

impl Session {
    pub fn open(args: &Args, candidate: &Candidate, mut control: Control) -> Result<Self> {
        let options = DomainOptions::new().pool_cap(usize::MAX);
        let options =
            args.spin.map(Duration::from_micros).into_iter().fold(options, DomainOptions::spin);
        let domain = candidate.open_with(&options)?;
        let queue = domain.completion_queue(QUEUE_SIZE)?;
        let (endpoint, peer) = if args.endpoint_type == EndpointType::Msg {
            (connect(&domain, &queue, &mut control)?, None)
        } else {
            let endpoint = domain.endpoint(options_on(&queue))?;
            let theirs: Address = control.exchange(&endpoint.address().to_string())?.parse()?;
            let peer = endpoint.peers().insert(&theirs)?;
            (endpoint, Some(peer))
        };
        if args.verbose {
            say(format_args!(
                "{} endpoint {} on domain {}",
                args.endpoint_type,
                endpoint.address(),
                candidate.info.domain
            ));
        }
        let waiter = match args.wait {
            Wait::Spin => Waiter::Spin,
            Wait::Block => Waiter::Block,
            Wait::Fd => {
                let (epoll, fd) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, queue.wait_fd()?);
                epoll::add(&epoll, &fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
                Waiter::Fd { epoll, _watched: fd }
            }
        };
        Ok(Self {
            _idle_peers: idle_peers(args.idle_peers, &endpoint, &queue)?,
            domain,
            endpoint,
            route: Route { peer, tag: (args.mode == Mode::Tagged).then_some(TAG) },
            control,
            check: args.check,
            is_lossy: args.endpoint_type == EndpointType::Dgram,
            path: None,
            stopwatch: Stopwatch::default(),
            buffers: args.buffers,
            queue,
            waiter,
            figures: Figures::default(),
        })
    }

    /// A buffer whose pages have been touched.
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        check_memory(size)?;
        let mut buffer = if self.buffers == Buffers::Pool {
            self.domain.alloc(size)?
        } else {
            Buffer::zeroed(size)
        };
        buffer.fill(0xa5);
        Ok(buffer)
    }

    /// Waits for entries. With datagrams it gives up after a while, and returns false.
    #[inline]
    pub fn wait(&mut self, entries: &mut Vec<Completion>) -> Result<bool> {
        let timeout = self.is_lossy.then_some(LOSS_TIMEOUT);
        match &self.waiter {
            Waiter::Block => Ok(self.queue.wait(entries, ENTRIES_PER_READ, timeout)? > 0),
            Waiter::Spin => {
                let deadline = timeout.map(|timeout| Instant::now() + timeout);
                while self.queue.read(entries, ENTRIES_PER_READ)? == 0 {
                    if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Waiter::Fd { epoll, .. } => {
                let timeout = timeout.map(Timespec::try_from).transpose()?;
                let sleep = || {
                    epoll::wait(epoll, &mut [MaybeUninit::uninit()], timeout.as_ref())
                        .map(|(ready, _)| ready.len())
                };
                while retry_on_intr(sleep)? > 0 {
                    self.figures.wakeups += 1;
                    if self.queue.read(entries, ENTRIES_PER_READ)? > 0 {
                        return Ok(true);
                    }
                    self.figures.empty_wakeups += 1;
                }
                Ok(false)
            }
        }
    }

    /// Drives the domain once, and takes no entry.
    pub fn progress(&self) -> Result<()> {
        Ok(self.queue.read(&mut Vec::new(), 0).map(drop)?)
    }

    /// Trades a value with the other side, whose last operations may still need this one to work.
    pub fn exchange<T: serde::Serialize + serde::de::DeserializeOwned>(
        &mut self,
        own: &T,
    ) -> Result<T> {
        self.control.send(own)?;
        let idle = self.domain.completion_queue(1)?;
        // It sleeps on the control connection, so that both sides leave together and start level.
        while !self.control.await_news(Duration::from_millis(1))? {
            idle.next(Some(Duration::ZERO))?;
        }
        self.control.receive()
    }

    /// Takes back the receives, and any datagrams, that a lossy run left over.
    pub fn tidy(&mut self) -> Result<()> {
        self.exchange(&())?;
        while self.endpoint.cancel(0)? {}
        while let Some(stray) =
            self.endpoint.peek(selvedge::Peek::new().tag(self.route.tag).claim())?
        {
            stray.claim().into_iter().try_for_each(|claim| self.endpoint.discard(claim))?;
        }
        self.queue.read(&mut Vec::new(), usize::MAX)?;
        Ok(())
    }

    /// Runs `count` iterations, and returns this side's figures for them.
    pub fn lap(
        &mut self,
        count: u64,
        run: impl Fn(&mut Self, u64) -> Result<Lap>,
    ) -> Result<Figures> {
        (self.figures, self.stopwatch) = (Figures::default(), Stopwatch::for_lap(count));
        let lap = run(self, count)?;
        let [median, p99] = self.stopwatch.percentiles([50, 99]);
        self.path = self.endpoint.path(self.route.peer)?;
        self.tidy()?;
        Ok(Figures {
            seconds: lap.elapsed.as_secs_f64(),
            median,
            p99,
            lost: lap.lost,
            ..self.figures
        })
    }
}

/// Refuses what could only end in the out-of-memory killer.
pub fn check_memory(bytes: usize) -> Result<()> {
    let system = rustix::system::sysinfo();
    let memory = system.totalram as usize * system.mem_unit as usize;
    ensure!(
        bytes <= memory / 4,
        "buffers of {bytes} bytes are too large for this machine's {memory} bytes of memory"
    );
    Ok(())
}

/// Endpoints on tcp that have each been sent one message.
fn idle_peers(
    count: usize,
    endpoint: &Arc<dyn Endpoint>,
    queue: &Arc<dyn CompletionQueue>,
) -> Result<Vec<Arc<dyn Endpoint>>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let their_domain = selvedge::open(&Hints::new().provider("tcp"))?;
    let their_queue = their_domain.completion_queue(1)?;
    let meet = |_| {
        let idler = their_domain.endpoint(EndpointOptions::new(&their_queue))?;
        let peer = endpoint.peers().insert(idler.address())?;
        endpoint.send(Message::new(Vec::new()).to(peer).level(CompletionLevel::Delivery))?;
        loop {
            their_queue.next(Some(Duration::ZERO))?;
            if let Some(entry) = queue.next(Some(Duration::ZERO))? {
                return Ok(entry.into_result().map(|_| idler)?);
            }
        }
    };
    (0..count).map(meet).collect()
}

fn connect(
    domain: &Arc<dyn Domain>,
    queue: &Arc<dyn CompletionQueue>,
    control: &mut Control,
) -> Result<Arc<dyn Endpoint>> {
    let events = domain.event_queue()?;
    let endpoint = domain.endpoint(options_on(queue).events(&events))?;
    let listener =
        (control.role == Role::Server).then(|| domain.listen(None, &events)).transpose()?;
    match &listener {
        Some(listener) => control.send(&listener.address().as_str())?,
        None => endpoint.connect(&control.receive::<String>()?.parse()?, &[])?,
    }
    loop {
        match events
            .wait(Some(CONNECT_TIMEOUT))?
            .context("timed out connecting the endpoints")?
            .kind
        {
            EventKind::ConnectRequest(request) => endpoint.accept(request, &[])?,
            EventKind::Connected { .. } => return Ok(endpoint),
            EventKind::ConnectFailed(error) => return Err(error.into()),
            other => bail!("could not connect the endpoints: {other:?}"),
        }
    }
}

/// A stream's window bounds its sends, however long they are.
fn options_on(queue: &Arc<dyn CompletionQueue>) -> EndpointOptions {
    EndpointOptions::new(queue).peer_bytes(usize::MAX)
}
