//! Messages of mixed sizes between two processes, whose threads poll, block and sleep on the fd.
//!
//! Steady traffic would hide a lost wake-up, since the next message brings another. So messages go
//! in volleys. In each, a thread must take a fixed number of entries itself, with no time-out, and
//! then makes no call. The next volley starts only once both processes have said, outside the
//! fabric, that they are through. A wake-up that is lost at a volley's end therefore stops the run.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use selvedge::{
    Completion, CompletionKind, CompletionQueue, Domain, DomainOptions, Endpoint, EndpointType,
    Message, PeerId, Receive,
};

use crate::payload::{Source, Stamp};
use crate::process::{self, Line, Peer};
use crate::site::{Side, Site};
use crate::{dice, seed, setting, spread};

const TEST: &str = "soak::no_wake_up_is_lost_or_empty";
const THREADS: usize = 4;
const LONGEST_VOLLEY: usize = 256;
/// Each domain's spin, and whether its wait fds are taken, which starts its progress thread.
const DOMAINS: [(Duration, bool); 4] = {
    let usual = Duration::from_micros(50);
    [(usual, true), (Duration::ZERO, true), (usual, false), (Duration::ZERO, false)]
};

#[test]
fn no_wake_up_is_lost_or_empty() {
    let lead = |site: &Site| {
        let mut peer = Peer::start(TEST, site, "peer");
        conduct(site, &mut peer.line);
        peer.await_finish();
    };
    process::run(TEST, lead, |site, _, mut line| conduct(site, &mut line));
}

#[derive(Clone, Copy, Debug)]
enum Style {
    Poll,
    Block,
    Level,
    Edge,
}

/// One thread's work in one volley.
#[derive(Clone, Copy, Debug)]
struct Turn {
    domain: usize,
    /// Whether the volley's threads all read one queue.
    is_shared: bool,
    style: Style,
    sends: usize,
    receives: usize,
    /// Before sending, so that the other side is now still spinning and now asleep.
    pause: Duration,
    batch: usize,
    is_batched: bool,
    side: Side,
    /// The same on both sides.
    seed: u64,
}

/// The turns of one side's threads. Thread `n` talks to thread `n` of the other side.
fn volley(number: u64, side: Side) -> Vec<Turn> {
    let mut dice = dice(number);
    let (domain, is_shared) = (dice.usize(..DOMAINS.len()), dice.bool());
    let styles = [Style::Poll, Style::Block, Style::Block, Style::Level, Style::Level, Style::Edge];
    let styles = if DOMAINS[domain].1 { &styles[..] } else { &styles[..3] };
    let turn = |dice: &mut fastrand::Rng| {
        let (counts, seed) = ([0; 2].map(|_| spread(dice, 0, LONGEST_VOLLEY)), dice.u64(..));
        let both = [0, 1].map(|own| Turn {
            domain,
            is_shared,
            style: styles[dice.usize(..styles.len())],
            sends: counts[own],
            receives: counts[1 - own],
            pause: Duration::from_micros(spread(dice, 0, 200) as u64),
            batch: spread(dice, 1, 64),
            is_batched: dice.bool(),
            side,
            seed,
        });
        both[side as usize]
    };
    (0..dice.usize(1..=THREADS)).map(|_| turn(&mut dice)).collect()
}

/// An endpoint with a queue of its own, and its counterpart in the other process.
struct Lane {
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
    peer: PeerId,
}

/// A domain's lanes: one for each thread, and then the one that they share.
fn open_lanes(site: &Site, spin: Duration, line: &mut Line) -> Vec<Lane> {
    let offer = site.offer(EndpointType::Rdm).unwrap();
    let domain = offer.open_with(&DomainOptions::new().spin(spin)).unwrap();
    let lane = |_| {
        let queue = domain.completion_queue(usize::MAX).unwrap();
        let endpoint = domain.endpoint(site.options(&queue)).unwrap();
        line.tell(&[endpoint.address().to_string()]);
        let peer = endpoint.peers().insert(&line.hear()[0].parse().unwrap()).unwrap();
        Lane { domain: domain.clone(), queue, endpoint, peer }
    };
    (0..=THREADS).map(lane).collect()
}

#[derive(Debug, Default)]
struct Totals {
    received: u64,
    bytes: u64,
    /// The contexts posted less those completed, which is 0 if each completed once.
    balance: u64,
    polls: u64,
    blocking_waits: u64,
    shared_fd_wake_ups: u64,
    /// Each of these was checked not to be empty.
    sole_fd_wake_ups: u64,
}

impl Totals {
    fn add(&mut self, more: Self) {
        self.received += more.received;
        self.bytes += more.bytes;
        self.balance = self.balance.wrapping_add(more.balance);
        self.polls += more.polls;
        self.blocking_waits += more.blocking_waits;
        self.shared_fd_wake_ups += more.shared_fd_wake_ups;
        self.sole_fd_wake_ups += more.sole_fd_wake_ups;
    }
}

fn conduct(site: &Site, line: &mut Line) {
    process::begin("starting".into());
    let domains = Arc::new(DOMAINS.map(|(spin, _)| open_lanes(site, spin, line)));
    let (report, reports) = mpsc::channel();
    let start = |thread| {
        let ((give, turns), report, domains) =
            (mpsc::channel::<Turn>(), report.clone(), domains.clone());
        let lane = move |turn: &Turn| if turn.is_shared { THREADS } else { thread };
        thread::spawn(move || {
            for turn in turns {
                let totals = play(&domains[turn.domain][lane(&turn)], thread as u64, turn);
                report.send(totals).unwrap();
            }
        });
        give
    };
    let threads: Vec<_> = (0..THREADS).map(start).collect();
    let (mut left, mut volleys) = (setting("FAULTS_MESSAGES", 300_000usize), 0);
    while left > 0 {
        let turns = volley(volleys, site.side);
        left = left.saturating_sub(turns.iter().map(|turn| turn.sends + turn.receives).sum());
        volleys += 1;
    }

    // The other side may need this one's progress to get through, so this one waits in the fabric.
    let idle = domains.each_ref().map(|lanes| lanes[0].domain.completion_queue(1).unwrap());
    let (mut heard, side, to_wake) = (line.duplicate(), site.side, idle.clone());
    thread::spawn(move || {
        for number in 0..volleys {
            heard.hear();
            to_wake[volley(number, side)[0].domain].push(number).unwrap();
        }
    });
    let mut totals = Totals::default();
    for number in 0..volleys {
        let turns = volley(number, site.side);
        process::begin(format!("volley {number}, of {turns:?}"));
        turns.iter().zip(&threads).for_each(|(turn, thread)| thread.send(*turn).unwrap());
        reports.iter().take(turns.len()).for_each(|more| totals.add(more));
        assert_eq!(totals.balance, 0, "a post completed twice, and another not at all");
        line.tell(&[]);
        assert_eq!(idle[turns[0].domain].next(None).unwrap().unwrap().context(), number);
    }
    for lane in domains.iter().flatten() {
        assert_eq!(lane.queue.read(&mut Vec::new(), 1), Ok(0), "more entries than posts");
    }
    // In one write, since both processes print.
    let (provider, seed) = (&site.provider, seed());
    let text =
        format!("soak on {provider}, seed {seed}, {volleys} volleys, {side:?}: {totals:?}\n");
    eprint!("{text}");
}

/// The messages that `side` sends in a turn: mostly small, some eager, a few by rendezvous.
fn stamps(turn: &Turn, side: Side, count: usize) -> impl Iterator<Item = Stamp> {
    let mut dice = fastrand::Rng::with_seed(turn.seed ^ side as u64);
    (0..count).map(move |_| {
        let len = match dice.u8(..) {
            0 => spread(&mut dice, 8 << 10, 512 << 10),
            1..32 => spread(&mut dice, 256, 16 << 10),
            _ => spread(&mut dice, 0, 256),
        };
        Stamp { number: dice.u32(..), len }
    })
}

/// Posts a turn's operations, each with its stamp as its context. Returns the sum of those.
fn post(lane: &Lane, tag: u64, turn: &Turn) -> u64 {
    let other = if turn.side == Side::Lead { Side::Peer } else { Side::Lead };
    let (mut dice, mut sum) = (fastrand::Rng::with_seed(!turn.seed), 0u64);
    let mut buffer = |stamp: Stamp| {
        sum = sum.wrapping_add(stamp.word());
        Source::Either.alloc(&*lane.domain, stamp.len, &mut dice)
    };
    let receive = |stamp: Stamp| Receive::new(buffer(stamp)).tag(tag).context(stamp.word());
    let mut receives: VecDeque<_> = stamps(turn, other, turn.receives).map(receive).collect();
    lane.endpoint.recv_batch(&mut receives).unwrap();
    let message = |stamp: Stamp| {
        let message = Message::new(stamp.fill(buffer(stamp))).to(lane.peer).tag(tag);
        message.data(stamp.word()).context(stamp.word())
    };
    let mut messages: VecDeque<_> = stamps(turn, turn.side, turn.sends).map(message).collect();
    let start = Instant::now();
    while start.elapsed() < turn.pause {
        thread::yield_now();
    }
    if turn.is_batched {
        lane.endpoint.send_batch(&mut messages).unwrap();
    }
    messages.into_iter().for_each(|message| lane.endpoint.send(message).unwrap());
    sum
}

fn watch(lane: &Lane, flags: EventFlags) -> OwnedFd {
    let epoll = epoll::create(CreateFlags::CLOEXEC).unwrap();
    let fd = lane.queue.wait_fd().unwrap();
    epoll::add(&epoll, fd, EventData::new_u64(0), EventFlags::IN | flags).unwrap();
    epoll
}

fn play(lane: &Lane, tag: u64, turn: Turn) -> Totals {
    let epoll = match turn.style {
        Style::Level => Some(watch(lane, EventFlags::empty())),
        Style::Edge => Some(watch(lane, EventFlags::ET)),
        Style::Poll | Style::Block => None,
    };
    let mut totals = Totals { balance: post(lane, tag, &turn), ..Totals::default() };
    let (mut left, mut entries, mut must_sleep) = (turn.sends + turn.receives, Vec::new(), true);
    while left > 0 {
        let wanted = left.min(turn.batch);
        let epoll = epoll.as_ref().filter(|_| must_sleep);
        if let Some(epoll) = epoll {
            let sleep = || epoll::wait(epoll, &mut [MaybeUninit::uninit()], None).map(drop);
            rustix::io::retry_on_intr(sleep).unwrap();
        }
        let count = match turn.style {
            Style::Block => lane.queue.wait(&mut entries, wanted, None).unwrap(),
            _ => lane.queue.read(&mut entries, wanted).unwrap(),
        };
        match turn.style {
            Style::Poll if count == 0 => {
                totals.polls += 1;
                thread::yield_now();
            }
            Style::Block => {
                assert_ne!(count, 0, "a wait with no time-out returned nothing");
                totals.blocking_waits += 1;
            }
            _ if epoll.is_none() => {}
            _ if turn.is_shared => totals.shared_fd_wake_ups += 1,
            _ => {
                assert_ne!(count, 0, "an empty wake-up");
                totals.sole_fd_wake_ups += 1;
            }
        }
        must_sleep = matches!(turn.style, Style::Level) || count < wanted;
        left -= count;
        entries.drain(..).for_each(|entry| check(&entry, &mut totals));
    }
    totals
}

fn check(entry: &Completion, totals: &mut Totals) {
    assert_eq!(entry.error(), None);
    totals.balance = totals.balance.wrapping_sub(entry.context());
    if entry.kind() == CompletionKind::Recv {
        assert_eq!(Stamp::of(entry, entry.bytes()).word(), entry.context(), "out of order");
        (totals.received, totals.bytes) = (totals.received + 1, totals.bytes + entry.len() as u64);
    }
}
